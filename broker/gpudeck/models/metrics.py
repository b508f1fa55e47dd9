"""The named numbers that a job prints, such as its loss: as users read them and agents send them.

A value of null stands for NaN or an infinity, which JSON cannot carry.
"""

from typing import Annotated

from pydantic import Field

from gpudeck import limits
from gpudeck.models.base import Message

MetricName = Annotated[str, Field(min_length=1, max_length=limits.METRIC_NAME_CHARS)]
# Bounds on the union itself would be checked in Python, and a large fleet sends many points.
_STEP_BOUNDS = Field(ge=0, le=limits.LARGEST_ID)
Step = Annotated[int, _STEP_BOUNDS] | Annotated[float, _STEP_BOUNDS]


class MetricPoint(Message):
    """One value of a metric."""

    step: int | float
    value: float | None = Field(description="Null for NaN or an infinity.")
    at: float = Field(description="Seconds since 1970.")


class JobMetrics(Message):
    """A job's curves over all its attempts. A thinned series keeps its first and last point."""

    main: str | None = Field(None, description="The name of the training loss.")
    series: dict[str, list[MetricPoint]] = {}


class SeriesReport(Message):
    """Points of one metric that an agent has read, in the order of their steps."""

    points: list[tuple[Step, float | None, Annotated[float, Field(ge=0, le=limits.SECONDS)]]] = (
        Field(max_length=limits.METRIC_POINTS, description="Step, value, and age in seconds.")
    )
    counted: bool = Field(
        False, description="The job prints no step number, so the agent counted the steps."
    )


class MetricsReport(Message):
    """What an agent has read of an attempt's metrics. Points that are repeated are ignored."""

    main: MetricName | None = None
    series: dict[MetricName, SeriesReport] = Field({}, max_length=limits.METRIC_NAMES)
    whole: bool = Field(
        True, description="False if the report has only the points since the last report."
    )

    @property
    def point_count(self) -> int:
        return sum(len(series.points) for series in self.series.values())
