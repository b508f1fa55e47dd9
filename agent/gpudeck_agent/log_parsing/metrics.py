"""Collects the values read from a job's output into series, and watches its loss for NaN."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from gpudeck import limits
from gpudeck.metric_names import is_loss, is_result, training_loss_rank
from gpudeck.models.metrics import MetricsReport, SeriesReport
from gpudeck.series import Series
from gpudeck_agent.log_parsing.values import Value

# Timings and the like may take only so many names, and results all but a few, so that a loss or a
# GPUDECK_METRIC line that comes late still finds room.
_NAMES_FOR_ANY = limits.METRIC_NAMES - 14
_NAMES_FOR_RESULTS = limits.METRIC_NAMES - 4
_MAX_CANDIDATES = 64
_SIGHTINGS_TO_ADMIT = 3

_NAN_STEPS = 3
# A bar shows one value again at each step, until the job gives it the next.
_NAN_STEPS_OF_A_BAR = 30


class Place(NamedTuple):
    """Where in the run a line's values belong."""

    step: float | None
    """None if the job has named no step or epoch."""
    is_exact: bool = False
    """Whether the line itself names the step. Otherwise the step comes from an earlier line."""
    is_bar: bool = False


@dataclass(slots=True)
class _Metric:
    series: Series = field(default_factory=Series)
    is_counted: bool = False
    is_explicit: bool = False
    sightings: int = 0
    latest: float | None = None
    place: Place | None = None
    nan_steps: int = 0
    unsent_from: float | None = None
    """The first step that has changed since the last report."""

    def mark_unsent(self, step: float) -> None:
        self.unsent_from = step if self.unsent_from is None else min(step, self.unsent_from)


class MetricsCollector:
    """The series of one stream of output."""

    def __init__(self) -> None:
        self._metrics: dict[str, _Metric] = {}
        self._candidates: dict[str, list[tuple[float | None, Place, float]]] = {}

    def __bool__(self) -> bool:
        return bool(self._metrics)

    @property
    def main(self) -> str | None:
        """The name of the training loss: the plainest name, with ties going to the most printed."""
        ranked = [
            (rank, not metric.is_explicit, -metric.sightings, "total" not in name.lower(), i, name)
            for i, (name, metric) in enumerate(self._metrics.items())
            if (rank := training_loss_rank(name)) is not None
        ]
        return min(ranked)[-1] if ranked else None

    @property
    def nan_metric(self) -> str | None:
        """The name of the loss, if that has been NaN or infinite for several steps in a row."""
        name = self.main or next(filter(is_loss, self._metrics), None)
        if name is None:
            return None
        metric = self._metrics[name]
        needed = _NAN_STEPS_OF_A_BAR if metric.place and metric.place.is_bar else _NAN_STEPS
        return name if metric.nan_steps >= needed else None

    def add(self, values: Iterable[Value], place: Place, at: float) -> None:
        """Add the values of a line that is known to hold results."""
        for name, value in values:
            metric = self._metrics.get(name) or self._admit(name, place)
            if metric and not metric.is_explicit:
                self._add_point(metric, value, place, at)

    def add_explicit(self, values: Iterable[Value], place: Place, at: float) -> None:
        """Add the values of a GPUDECK_METRIC line, replacing other values of the same name."""
        for name, value in values:
            metric = self._metrics.get(name)
            has_room = metric is not None or len(self._metrics) < limits.METRIC_NAMES
            if has_room and not (metric and metric.is_explicit):
                metric = _Metric(is_counted=place.step is None, is_explicit=True)
                self._metrics[name] = metric
            if metric:
                self._add_point(metric, value, place, at)

    def add_unknown(self, values: Iterable[Value], place: Place, at: float) -> None:
        """Add values that may be settings.

        A name becomes a metric by recurring with a new value.
        """
        for name, value in values:
            if name in self._metrics:
                self.add([Value(name, value)], place, at)
                continue
            seen = [*self._candidates.pop(name, ()), (value, place, at)][-_SIGHTINGS_TO_ADMIT:]
            distinct = {each for each, _, _ in seen}
            has_fraction = any(each is not None and not each.is_integer() for each in distinct)
            if len(seen) == _SIGHTINGS_TO_ADMIT and len(distinct) > 1 and has_fraction:
                for each, its_place, its_time in seen:
                    self.add([Value(name, each)], its_place, its_time)
                continue
            self._candidates[name] = seen
            if len(self._candidates) > _MAX_CANDIDATES:
                del self._candidates[next(iter(self._candidates))]

    def take_report(self, now: float, *, whole: bool) -> MetricsReport:
        """Return the points since the last report, or all of them."""
        series = {}
        for name, metric in self._metrics.items():
            start = 0 if whole else metric.unsent_from
            metric.unsent_from = None
            if start is not None:
                points = [
                    (step, value, round(min(max(now - at, 0), limits.SECONDS), 3))
                    for step, value, at in metric.series.since(start)
                ]
                series[name] = SeriesReport(points=points, counted=metric.is_counted)
        return MetricsReport(main=self.main, series=series, whole=whole)

    def take_back(self, report: MetricsReport) -> None:
        """Have the next report repeat the points of one that was not delivered."""
        for name, lost in report.series.items():
            metric = self._metrics.get(name)
            if metric and lost.points:
                metric.mark_unsent(lost.points[0][0])

    def _admit(self, name: str, place: Place) -> _Metric | None:
        room = _NAMES_FOR_RESULTS if is_result(name) else _NAMES_FOR_ANY
        if training_loss_rank(name) == 0:
            room = limits.METRIC_NAMES
        if len(self._metrics) >= room:
            return None
        self._metrics[name] = _Metric(is_counted=place.step is None)
        return self._metrics[name]

    def _add_point(self, metric: _Metric, value: float | None, place: Place, at: float) -> None:
        last = metric.series.last_step
        is_same_step = place.step is not None and bool(metric.place) and place == metric.place
        step = place.step
        if step is None:
            step = (last or 0) + 1
        elif last is not None and step <= last:
            if not place.is_exact and value == metric.latest and is_same_step:
                return
            if not place.is_exact:
                step = last + 1
            elif not metric.is_explicit:
                step = last
        step = min(step, limits.LARGEST_ID)
        if value is not None:
            metric.nan_steps = 0
        elif not is_same_step or not metric.nan_steps:
            metric.nan_steps += 1
        metric.series.add(step, value, at)
        metric.sightings += 1
        metric.latest, metric.place = value, place
        metric.mark_unsent(step)
