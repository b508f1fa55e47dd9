"""The stretch of time that the timeline shows, and how zooming and panning move it."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from gpudeck_tui.feed import CachedRow

_MINUTE = 60
_HOUR = 3600
_DAY = 86400
SPANS_S = (
    *(10, 30),
    *(n * _MINUTE for n in (1, 2, 5, 10, 20, 40)),
    *(n * _HOUR for n in (1, 2, 4, 8, 16)),
    *(n * _DAY for n in (1, 2, 4, 7, 14, 30, 90)),
)
_PAST_SHARE = 0.6
_CALENDAR_PAST_SHARE = 0.03
_JOBS_FITTED = 40


@dataclass(frozen=True)
class Viewport:
    """The stretch of time that is on screen: `span` seconds from `start`."""

    start: float
    span: float
    past_share: float | None = None
    """The share of the span that lies before now. None if the viewport ignores the clock."""

    @classmethod
    def around_now(cls, now: float, span: float) -> Self:
        return cls(now - _PAST_SHARE * span, span, _PAST_SHARE)

    @classmethod
    def calendar(cls, now: float) -> Self:
        """Return a viewport of a fortnight, nearly all in the future."""
        span = 14 * _DAY
        return cls(now - _CALENDAR_PAST_SHARE * span, span, _CALENDAR_PAST_SHARE)

    @classmethod
    def for_recent_jobs(cls, rows: Iterable[CachedRow], now: float) -> Self:
        """Return a viewport around now that is wide enough for the jobs that started last."""
        starts = heapq.nlargest(_JOBS_FITTED, (row.started_at for row in rows if row.started_at))
        past = now - starts[-1] if starts else _HOUR * _PAST_SHARE
        return cls.around_now(now, _span_for(max(2 * _MINUTE, past / _PAST_SHARE)))

    @property
    def end(self) -> float:
        return self.start + self.span

    def at(self, now: float) -> Self:
        """Return the viewport moved along to `now`, if it follows the clock."""
        if self.past_share is None:
            return self
        return replace(self, start=now - self.past_share * self.span)

    def column(self, moment: float, width: int) -> int:
        """Return a moment's column. Columns are fixed in time, so moving bars keep their widths."""
        per_cell = self.span / width
        return math.floor(moment / per_cell) - math.floor(self.start / per_cell)

    def first_moment(self, width: int) -> float:
        """Return the moment at which the first column begins."""
        per_cell = self.span / width
        return math.floor(self.start / per_cell) * per_cell

    def zoomed(self, step: int, pivot: float, now: float) -> Self:
        """Zoom out by `step` levels, or in if it is negative. `pivot` keeps its place on screen."""
        span = SPANS_S[max(0, min(len(SPANS_S) - 1, SPANS_S.index(int(self.span)) + step))]
        return self._moved(pivot - (pivot - self.start) * span / self.span, span, now)

    def panned(self, share: float, now: float) -> Self:
        return self._moved(self.start + share * self.span, self.span, now)

    def showing(self, start: float, end: float, now: float) -> Self:
        """Return a viewport that shows part of a period, which may be this viewport."""
        margin = self.span / 20
        # The calendar has now within its left margin, and what is to come counts as shown.
        left_edge = self.start + margin
        if self.start <= now:
            left_edge = min(left_edge, now)
        if start < self.end - margin and end >= left_edge:
            return self
        near_edge = end if end < left_edge else start
        return self._moved(near_edge - self.span / 2, self.span, now)

    def _moved(self, start: float, span: float, now: float) -> Self:
        past_share = (now - start) / span
        return type(self)(max(_DAY, start), span, past_share if 0 <= past_share <= 1 else None)


def _span_for(seconds: float) -> float:
    return next((span for span in SPANS_S if span >= seconds), SPANS_S[-1])
