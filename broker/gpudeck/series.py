"""Holds the points of one metric in bounded memory, for the agent and the broker alike."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from math import isfinite, nan

from gpudeck import limits

Point = tuple[float, float | None, float]
"""A step, a value and a time. A value of None stands for NaN or an infinity."""

_FIRST_BUCKET_WIDTH = 2.0**-10


class Series:
    """Points in the order of their steps, thinned to at most `limits.METRIC_POINTS`.

    A full series cuts its steps into buckets of equal width and keeps the first point of each, so
    the points stay evenly spread however long the run is. The newest point is always kept. Every
    point is one that the job printed: nothing is averaged.
    """

    __slots__ = ("_bucket_width", "_steps", "_times", "_values")

    def __init__(self, points: Iterable[Point] = ()) -> None:
        self._steps = array("d")
        self._values = array("d")
        self._times = array("d")
        self._bucket_width = 0.0
        for point in points:
            self.add(*point)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Point]:
        return self.since(0)

    @property
    def last_step(self) -> float | None:
        return self._steps[-1] if self._steps else None

    def since(self, step: float) -> Iterator[Point]:
        """Yield the points from a step on. A whole step is an int."""
        for index in range(bisect_left(self._steps, step), len(self._steps)):
            at_step, value = self._steps[index], self._values[index]
            yield (
                int(at_step) if at_step.is_integer() else at_step,
                value if isfinite(value) else None,
                self._times[index],
            )

    def add(self, step: float, value: float | None, at: float) -> None:
        """Append a point, replacing any at the same or a later step, which the job has redone."""
        steps = self._steps
        if steps and step <= steps[-1]:
            self._truncate(bisect_left(steps, step))
        elif len(steps) > 1 and not self._begins_bucket(len(steps) - 1):
            self._truncate(len(steps) - 1)
        steps.append(step)
        self._values.append(nan if value is None else value)
        self._times.append(at)
        while len(self._steps) > limits.METRIC_POINTS:
            self._widen_buckets()

    def _begins_bucket(self, index: int) -> bool:
        width = self._bucket_width
        return not width or self._steps[index] // width != self._steps[index - 1] // width

    def _truncate(self, length: int) -> None:
        del self._steps[length:], self._values[length:], self._times[length:]

    def _widen_buckets(self) -> None:
        # A power of two, so that a series which is thinned again keeps the same points.
        width = 2 * self._bucket_width or _FIRST_BUCKET_WIDTH
        while width * limits.METRIC_POINTS < self._steps[-1] - self._steps[0]:
            width *= 2
        self._bucket_width = width
        last = len(self._steps) - 1
        kept = [0, *filter(self._begins_bucket, range(1, last)), last]
        self._steps = array("d", [self._steps[index] for index in kept])
        self._values = array("d", [self._values[index] for index in kept])
        self._times = array("d", [self._times[index] for index in kept])
