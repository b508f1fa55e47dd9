"""The stretch of time that is on screen."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from gpudeck_tui.feed import Row

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
SPANS_S = (
    *(10, 30),
    *(n * _MINUTE for n in (1, 2, 5, 10, 20, 40)),
    *(n * _HOUR for n in (1, 2, 4, 8, 16)),
    *(n * _DAY for n in (1, 2, 4, 7, 14, 30, 90)),
)
_PAST_SHARE = 0.6
_JOBS_FITTED = 40


@dataclass(frozen=True)
class Window:
    start: float
    span: float
    lead: float | None = None
    """While it moves with the clock: the share of it that is left of now."""

    @classmethod
    def around_now(cls, now: float, span: float) -> Self:
        return cls(now - _PAST_SHARE * span, span, _PAST_SHARE)

    @classmethod
    def fitting(cls, rows: Iterable[Row], now: float) -> Self:
        """Wide enough for the jobs that started last."""
        starts = heapq.nlargest(_JOBS_FITTED, (row.started_at for row in rows if row.started_at))
        past = now - starts[-1] if starts else _HOUR * _PAST_SHARE
        return cls.around_now(now, _span_for(max(2 * _MINUTE, past / _PAST_SHARE)))

    @property
    def end(self) -> float:
        return self.start + self.span

    def at(self, now: float) -> Self:
        return self if self.lead is None else replace(self, start=now - self.lead * self.span)

    def column(self, moment: float, width: int) -> int:
        """Columns are fixed in time, so that bars keep their widths while the window moves."""
        per_cell = self.span / width
        return math.floor(moment / per_cell) - math.floor(self.start / per_cell)

    def first_moment(self, width: int) -> float:
        per_cell = self.span / width
        return math.floor(self.start / per_cell) * per_cell

    def zoomed(self, step: int, pivot: float, now: float) -> Self:
        """`pivot` keeps its place on screen. A positive step zooms out."""
        span = SPANS_S[max(0, min(len(SPANS_S) - 1, SPANS_S.index(int(self.span)) + step))]
        return self._moved(pivot - (pivot - self.start) * span / self.span, span, now)

    def panned(self, share: float, now: float) -> Self:
        return self._moved(self.start + share * self.span, self.span, now)

    def showing(self, start: float, end: float, now: float) -> Self:
        """Moves only if that stretch is out of sight."""
        margin = self.span / 20
        if start < self.end - margin and end > self.start + margin:
            return self
        near_edge = end if end < self.start + margin else start
        return self._moved(near_edge - self.span / 2, self.span, now)

    def _moved(self, start: float, span: float, now: float) -> Self:
        lead = (now - start) / span
        return type(self)(max(_DAY, start), span, lead if 0 <= lead <= 1 else None)


def _span_for(seconds: float) -> float:
    return next((span for span in SPANS_S if span >= seconds), SPANS_S[-1])
