"""Ranks jobs by their sweep values and metrics.

The cockpit, the command line, the MCP server and the report all build their tables here, so that
they show the same numbers in the same order.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpudeck.errors import BadValue, did_you_mean
from gpudeck.metric_names import is_validation_loss
from gpudeck.metric_text import metric_text, ordered_metrics
from gpudeck.models.job import Job

_NAMES_LISTED = 12


class Column(NamedTuple):
    """A column of a leaderboard. A sweep key and a metric may share a name, as `lr` often does."""

    kind: Literal["id", "state", "sweep", "metric"]
    name: str

    def value(self, job: Job) -> str | float | None:
        """Return a job's cell: None if the job has no such value, and NaN for a NaN metric."""
        if self.kind == "sweep":
            return job.sweep_values.get(self.name)
        if self.kind == "metric":
            latest = job.metrics.get(self.name)
            return math.nan if latest is None and self.name in job.metrics else latest
        return job.id if self.kind == "id" else job.state.value

    def text(self, job: Job) -> str:
        """Return a job's cell as text, which is empty if the job has no such value."""
        value = self.value(job)
        if value is None:
            return ""
        return metric_text(float(value)) if self.kind == "metric" else str(value)


ID = Column("id", "id")
STATE = Column("state", "state")


class Leaderboard:
    """Some jobs as a table, with a column for each sweep key and each metric that any job has."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        keys = dict.fromkeys(key for job in jobs for key in job.sweep_values)
        self.sweep_columns = [Column("sweep", key) for key in keys]
        main = next((job.main_metric for job in jobs if job.main_metric), None)
        names = ordered_metrics((name for job in jobs for name in job.metrics), main)
        self.metric_columns = [Column("metric", name) for name in names]

    @property
    def columns(self) -> list[Column]:
        """The sweep keys, and then the metrics."""
        return self.sweep_columns + self.metric_columns

    @property
    def default_column(self) -> Column:
        """What to rank by unless the user chooses: the validation loss, else the training loss."""
        losses = [c for c in self.metric_columns if is_validation_loss(c.name)]
        main_names = {job.main_metric for job in self.jobs}
        losses += [c for c in self.metric_columns if c.name in main_names]
        return losses[0] if losses else ID

    def title(self, column: Column) -> str:
        """Return a column's heading, which tells a metric from a sweep key of the same name."""
        is_shared = column.kind == "metric" and Column("sweep", column.name) in self.sweep_columns
        return f"{column.name} (logged)" if is_shared else column.name

    def column_named(self, name: str) -> Column:
        """Return the metric of that name, or else the sweep key, or raise `BadValue`."""
        columns = {column.name: column for column in self.columns}
        if name in columns:
            return columns[name]
        listed = ", ".join(list(columns)[:_NAMES_LISTED])
        known = f"These jobs have {listed}." if columns else "These jobs have printed none."
        raise BadValue(f"There is no metric {name!r}{did_you_mean(name, columns)}. {known}")

    def ranked(self, column: Column | None = None, *, reverse: bool = False) -> list[Job]:
        """Sort the jobs by a column, ascending unless `reverse`.

        In either direction, jobs whose value is NaN come after those with a number, and jobs with
        no value come last.
        """
        column = column or self.default_column
        valued: list[tuple[tuple[float, str], Job]] = []
        diverged: list[Job] = []
        missing: list[Job] = []
        for job in self.jobs:
            value = column.value(job)
            if value is None:
                missing.append(job)
            elif isinstance(value, float) and math.isnan(value):
                diverged.append(job)
            else:
                valued.append((_sort_key(value), job))
        valued.sort(key=lambda pair: pair[0], reverse=reverse)
        return [*(job for _, job in valued), *diverged, *missing]


def _sort_key(value: str | float) -> tuple[float, str]:
    """Sort a sweep's numbers by size, so that 3e-4 comes before 0.01, and its words after them."""
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    return (math.inf, str(value)) if math.isnan(number) else (number, "")
