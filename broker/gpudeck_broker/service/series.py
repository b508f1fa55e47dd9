"""Samples over any length of time in a fixed amount of memory."""

from array import array
from collections.abc import Iterable, Sequence
from math import isnan, nan

from gpudeck.wire.history import Sample

FIELDS = tuple(Sample.model_fields)
MOST_POINTS = 240

Point = Sequence[float | None]
"""The fields of a `Sample`, in order."""

_WIDTH = len(FIELDS)


class Series:
    """When it is full, neighbours are averaged and each later point stands for twice as many."""

    def __init__(self, earlier: Iterable[Sample] = ()) -> None:
        self._values = array("d")
        self._stride = 1
        self._gathered: list[Point] = []
        for sample in earlier:
            self.add([getattr(sample, name) for name in FIELDS])

    def add(self, point: Point) -> None:
        self._gathered.append(point)
        if len(self._gathered) >= self._stride:
            self._append(mean(self._gathered))
            self._gathered = []
        if len(self._values) >= MOST_POINTS * _WIDTH:
            points, self._values = self._points(), array("d")
            for at in range(0, len(points), 2):
                self._append(mean(points[at : at + 2]))
            self._stride *= 2

    def samples(self) -> list[Sample]:
        last = [mean(self._gathered)] if self._gathered else []
        return [as_sample(point) for point in (*self._points(), *last)]

    def _append(self, point: Point) -> None:
        self._values.extend(nan if value is None else value for value in point)

    def _points(self) -> list[Point]:
        values = [None if isnan(value) else value for value in self._values]
        return [values[at : at + _WIDTH] for at in range(0, len(values), _WIDTH)]


def mean(points: Sequence[Point]) -> Point:
    if len(points) == 1:
        return points[0]
    return [mean_of(column) for column in zip(*points, strict=True)]


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known) / len(known), 3) if known else None


def as_sample(point: Point) -> Sample:
    return Sample.model_validate(dict(zip(FIELDS, point, strict=True)))
