"""Joins what agents report of a job's metrics into one set of curves over all its attempts.

A later attempt that prints its steps carries on where those say: if it resumed from an earlier
checkpoint, it replaces the points that it does again. Steps that the agent only counted are
numbered on from the attempt before.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isnan, nan
from typing import Any

from gpudeck import limits
from gpudeck.models.metrics import MetricsReport
from gpudeck.series import Point, Series

TREND_POINTS = 16
# Steps may be fractions, as when a job prints only its epoch.
_FIRST_TREND_WIDTH = 2.0**-10


@dataclass(slots=True)
class Curve:
    """One metric of a job, as it is stored."""

    points: list[Point] = field(default_factory=list)
    attempt: int = -1
    """The latest attempt that has points here."""
    step_offset: float = 0
    """What is added to that attempt's steps."""


Curves = dict[str, Curve]


@dataclass(slots=True)
class UnsavedPoints:
    """What one attempt has reported since its job's curves were last stored."""

    attempt: int
    series: dict[str, Series] = field(default_factory=dict)
    counted: set[str] = field(default_factory=set)
    """The metrics whose steps the agent counted."""

    def add(self, report: MetricsReport, now: float) -> None:
        """Add a report's points, with their ages turned into times on the broker's clock."""
        for name, reported in report.series.items():
            if reported.points and _has_room(self.series, name, report.main):
                points = [
                    (step, value, round(now - age, 3)) for step, value, age in reported.points
                ]
                if name not in self.series:
                    self.series[name] = Series()
                series = self.series[name]
                for point in _union(list(series), points) if report.whole else points:
                    series.add(*point)
                if reported.counted:
                    self.counted.add(name)


class Trend:
    """A metric over a whole attempt, reduced to at most `TREND_POINTS` means for a sparkline.

    The steps are cut into buckets of equal width, which doubles whenever there are too many. The
    latest few values would not do: late in a run they differ only by noise.
    """

    __slots__ = ("_buckets", "_width")

    def __init__(self) -> None:
        self._buckets: list[tuple[int, float, int]] = []
        """Each bucket's index, mean and number of points, in the order of their steps."""
        self._width = _FIRST_TREND_WIDTH

    def clear(self) -> None:
        self._buckets = []
        self._width = _FIRST_TREND_WIDTH

    def add(self, step: float, value: float | None) -> None:
        """Add a point. Any later buckets are dropped, since the job is doing those steps again."""
        index = int(step // self._width)
        while self._buckets and self._buckets[-1][0] > index:
            self._buckets.pop()
        self._append(index, nan if value is None else value, 1)
        while len(self._buckets) > TREND_POINTS:
            self._width *= 2
            narrow, self._buckets = self._buckets, []
            for index, mean, count in narrow:
                self._append(index // 2, mean, count)

    def values(self) -> list[float | None]:
        """Return the means to four significant digits, with None for a bucket that has a NaN."""
        return [None if isnan(mean) else float(f"{mean:.4g}") for _, mean, _ in self._buckets]

    def _append(self, index: int, mean: float, count: int) -> None:
        if self._buckets and self._buckets[-1][0] == index:
            _, old_mean, old_count = self._buckets.pop()
            total = old_count + count
            mean = old_mean * (old_count / total) + mean * (count / total)
            count = total
        self._buckets.append((index, mean, count))


def merge(curves: Curves, unsaved: UnsavedPoints, main: str | None) -> None:
    """Add an attempt's points to a job's curves. Adding the same points twice changes nothing."""
    for name, series in unsaved.series.items():
        if _has_room(curves, name, main):
            curve = curves.setdefault(name, Curve())
            if unsaved.attempt >= curve.attempt:
                _merge_curve(curve, list(series), unsaved.attempt, name in unsaved.counted)


def latest_metrics(
    before: dict[str, Any] | None, report: MetricsReport, trend: Trend
) -> dict[str, Any]:
    """Return a job's fields of the wire model `LatestMetrics` after a report.

    The report's points of the main metric are added to `trend`, which is the attempt's own.
    """
    before = before or {"metrics": {}, "main_metric": None, "trend": []}
    main = report.main or before["main_metric"]
    values = dict(before["metrics"])
    for name, series in report.series.items():
        if series.points and _has_room(values, name, main):
            values[name] = series.points[-1][1]
    shown = before["trend"] if main == before["main_metric"] else []
    if main in report.series:
        if report.whole or main != before["main_metric"]:
            trend.clear()
        for step, value, _ in report.series[main].points:
            trend.add(step, value)
        shown = trend.values()
    return {"metrics": values, "main_metric": main if main in values else None, "trend": shown}


def _has_room(known: dict[str, Any], name: str, main: str | None) -> bool:
    """Whether a name fits within the limit. The main metric takes the last name's place."""
    if name in known or len(known) < limits.METRIC_NAMES:
        return True
    if name == main:
        known.popitem()
    return name == main


def _merge_curve(curve: Curve, points: list[Point], attempt: int, counted: bool) -> None:
    is_new_attempt = attempt > curve.attempt
    if is_new_attempt:
        curve.attempt = attempt
        curve.step_offset = curve.points[-1][0] if counted and curve.points else 0
    new = [(step + curve.step_offset, value, at) for step, value, at in points]
    old = curve.points
    if is_new_attempt:
        old = [point for point in old if point[0] < new[0][0]]
    points = _union(old, new)
    # Passing the points through a `Series` is costly, and only needed to thin them.
    curve.points = points if len(points) <= limits.METRIC_POINTS else list(Series(points))


def _union(old: Sequence[Point], new: Sequence[Point]) -> list[Point]:
    """Return the points of both up to the new last step. A shared step keeps its old time.

    An agent that restarts reads the log again, and cannot tell when each line was printed.
    """
    by_step = {point[0]: point for point in old if point[0] <= new[-1][0]}
    for step, value, at in new:
        by_step[step] = (step, value, by_step[step][2] if step in by_step else at)
    points = []
    next_at = float("inf")
    for step in sorted(by_step, reverse=True):
        _, value, at = by_step[step]
        next_at = min(at, next_at)
        points.append((step, value, next_at))
    return points[::-1]
