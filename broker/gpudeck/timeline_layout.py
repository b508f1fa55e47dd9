"""Arranges a timeline's bars in rows, for both the cockpit and the report.

Each card or host has a lane. Bars that overlap in a lane get rows of their own. Bookings lie
behind the bars, since jobs run within them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rich.cells import cell_len

from gpudeck.ansi import one_line
from gpudeck.models.booking import Booking
from gpudeck.models.history import Bar
from gpudeck.models.worker import Worker
from gpudeck.text import natural_sort_key

_MOST_ROWS = 8
_LEAST_LETTERS = 5
_OPEN_END_S = 10 * 365 * 86400
# The forecast starts the next job at the moment that it ends the last, give or take rounding.
_OVERLAP_S = 0.5

LaneKey = tuple[str, int | None]
"""A host and a card; None for the whole host, or for its jobs without a card."""


@dataclass(frozen=True, slots=True, eq=False)
class Span:
    """A bar with its start and end as numbers. A live bar reaches at least to the present."""

    bar: Bar
    start: float
    end: float
    is_open: bool
    """Whether the bar has no end yet, not even an estimated one."""

    @classmethod
    def of(cls, bar: Bar, now: float) -> "Span":
        start = bar.start.timestamp()
        end = max(start, bar.end.timestamp() if bar.end else 0)
        return cls(bar, start, end if bar.state.is_final else max(end, now), bar.end is None)

    @property
    def is_live(self) -> bool:
        return not (self.bar.forecast or self.bar.state.is_final)

    @property
    def key(self) -> tuple[int, int, str]:
        return self.bar.job_id, self.bar.attempt, self.bar.worker


@dataclass(frozen=True, slots=True, eq=False)
class BookedSpan:
    """A booking, or maintenance, on one of its hosts, with its start and end as numbers."""

    booking: Booking
    host: str
    start: float
    end: float

    @property
    def key(self) -> tuple[str, int, str]:
        return "booking", self.booking.id, self.host


@dataclass(slots=True)
class Track:
    """One row of a lane, holding bars that do not overlap."""

    lane: LaneKey
    number: int
    spans: list[Span] = field(default_factory=list)
    free_at: float = -math.inf
    booked: list[BookedSpan] = field(default_factory=list)

    def all_spans(self) -> Sequence[Span | BookedSpan]:
        """Return the row's bars and bookings in order of start."""
        both: list[Span | BookedSpan] = [*self.booked, *self.spans]
        return sorted(both, key=lambda span: span.start) if self.booked else self.spans


def lay_out(
    bars: Iterable[Bar],
    workers: Mapping[str, Worker],
    now: float,
    *,
    by_card: bool,
    bookings: Iterable[Booking] = (),
) -> list[Track]:
    """Return the rows in display order, with an empty one for each idle card or host."""
    lanes: dict[LaneKey, list[Span]] = defaultdict(list)
    for worker in workers.values():
        for key in _lanes(worker.host, [gpu.index for gpu in worker.gpus], by_card):
            lanes[key] = []
    for span in sorted((Span.of(bar, now) for bar in bars), key=lambda s: (s.start, s.key)):
        for key in _lanes(span.bar.worker, span.bar.gpu_indices, by_card):
            lanes[key].append(span)
    tracks = {key: _pack(key, lanes[key]) for key in sorted(lanes, key=_order)}
    for booking in bookings:
        _add_booking(tracks, booking, workers, by_card)
    return [track for lane in tracks.values() for track in lane]


def _add_booking(
    tracks: dict[LaneKey, list[Track]],
    booking: Booking,
    workers: Mapping[str, Worker],
    by_card: bool,
) -> None:
    """Put a booking in the first free row. Bookings must be added in order of start."""
    start = booking.start.timestamp()
    end = booking.end.timestamp() if booking.end else start + _OPEN_END_S
    for place in booking.places if end > start else ():
        span, cards = BookedSpan(booking, place.host, start, end), place.gpu_indices
        keys = _lanes(place.host, cards, by_card)
        if not cards and by_card and place.host in workers:
            keys += [(place.host, gpu.index) for gpu in workers[place.host].gpus]
        for key in filter(tracks.__contains__, keys):
            lane = tracks[key]
            free = [track for track in lane if not track.booked or track.booked[-1].end <= start]
            if not free:
                lane.append(Track(key, len(lane)))
            (free or lane[-1:])[0].booked.append(span)


def _lanes(host: str, cards: Sequence[int], by_card: bool) -> list[LaneKey]:
    return [(host, card) for card in cards] if by_card and cards else [(host, None)]


def _order(key: LaneKey) -> tuple[str, str, float]:
    """Sort lanes by host and card, with node2 before node10."""
    host, card = key
    return natural_sort_key(host), host, math.inf if card is None else card


def _pack(key: LaneKey, spans: list[Span]) -> list[Track]:
    """Put each span in the first row that is free; with too many rows, in the one free soonest."""
    tracks = [Track(key, 0)]
    for span in spans:
        overlap = _OVERLAP_S if span.bar.forecast else 0
        free_tracks = [track for track in tracks if track.free_at <= span.start + overlap]
        if free_tracks:
            track = free_tracks[0]
        elif len(tracks) < _MOST_ROWS:
            track = Track(key, len(tracks))
            tracks.append(track)
        else:
            track = min(tracks, key=lambda each: each.free_at)
        track.spans.append(span)
        track.free_at = max(track.free_at, span.end)
    return tracks


def short_label(bar: Bar, room: int) -> str:
    """Shorten a bar's label to `room` cells.

    Launchers and folders go first, and then the middle, since a sweep's members differ at the end.
    """
    number, whole, kind = str(bar.job_id), one_line(bar.label), one_line(bar.kind)
    rest = room - len(number) - 1
    if rest < min(_LEAST_LETTERS, cell_len(whole)):
        return number if rest >= -1 else ""
    is_command = kind and (f" {kind}" in f" {whole}" or f"/{kind}" in whole)
    text = whole[whole.index(kind) :] if is_command else whole
    head, *words = text.split() or [""]
    options = [text, *(f"{head} …{' '.join(words[n:])}" for n in range(1, min(len(words), 40)))]
    return f"{number} {next((o for o in options if cell_len(o) <= rest), head)}"
