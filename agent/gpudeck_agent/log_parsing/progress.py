"""Estimates a job's progress and time left from the loops that its output shows.

`ProgressReader` cuts the output into lines and keeps a `TrackedLoop` for each loop that it sees.
`estimate_progress` picks the loop that stands for the whole job, and refines that with the loops
inside it.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from gpudeck_agent.log_parsing.lines import (
    BAR,
    EXPLICIT,
    PERCENT,
    ROUNDS,
    ProgressCount,
    cleared_bar_depth,
    parse_counts,
)

_WINDOW_BYTES = 16 * 1024
_BYTES_PER_SECOND = 32 * 1024
_EXPLICIT_REACH_BYTES = 1024 * 1024
_MAX_LINE_BYTES = 1500
_MAX_LOOPS = 16
_LINE_END = re.compile(rb"[\r\n]+")


_WRAP_UP_SHARE = 0.1

_MAX_POINTS = 48
_MIN_SILENCE_S = 30.0


_Loops = dict[tuple[str, int, float], "TrackedLoop"]


class ProgressReader:
    """Follows one stream of output, within a fixed budget of work.

    Of a flood it reads only the newest bytes, and the newest GPUDECK_PROGRESS line.
    """

    def __init__(self) -> None:
        self._loops: _Loops = {}
        self._unread = bytearray()
        self._explicit_line = b""
        self._open_line = b""
        self._open_line_at = 0.0
        self._arrived_at = 0.0
        self._busy_until = float("-inf")
        self._lines = 0

    def feed(self, data: bytes, at: float) -> None:
        """Take in output that arrived at a monotonic time, and parse it if the budget allows."""
        if not data:
            return
        self._arrived_at = at
        self._unread += data[-_EXPLICIT_REACH_BYTES:]
        if len(self._unread) > 2 * _WINDOW_BYTES:
            self._skip_to_newest()
        if at >= self._busy_until - 1:
            self._busy_until = max(self._busy_until, at) + len(self._unread) / _BYTES_PER_SECOND
            self._parse_unread()

    def reading(self, now: float) -> Progress | None:
        """Return the job's progress, or None if its output shows none."""
        self._parse_unread()
        loops = dict(self._loops)
        # A bar's line stays open until its next update. A number at the very end may be cut.
        self._parse_line(loops, self._open_line.rstrip(b"0123456789.,/ "), self._open_line_at)
        return estimate_progress(loops.values(), now)

    def _skip_to_newest(self) -> None:
        data = self._unread
        start = data.rfind(EXPLICIT.encode())
        end = _LINE_END.search(data, start, start + 100) if start >= 0 else None
        if end:
            self._explicit_line = bytes(data[start : end.start()])
        newest = data[-_WINDOW_BYTES:]
        self._open_line = b""
        self._unread = newest[newest.find(b"\n", 0, _MAX_LINE_BYTES) + 1 :]

    def _parse_unread(self) -> None:
        if not self._unread:
            return
        at = self._arrived_at
        rest, *lines = _LINE_END.split(bytes(self._unread))
        if rest:
            self._open_line = (self._open_line + rest)[-_MAX_LINE_BYTES:]
            self._open_line_at = at
        self._parse_line(self._loops, self._explicit_line, at)
        for line in lines:
            self._parse_line(self._loops, self._open_line, self._open_line_at)
            self._open_line = line[-_MAX_LINE_BYTES:]
            self._open_line_at = at
        self._unread = bytearray()
        self._explicit_line = b""

    def _parse_line(self, loops: _Loops, line: bytes, at: float) -> None:
        """Update `loops` with the counts in one line."""
        text = line.decode(errors="replace")
        depth = cleared_bar_depth(text)
        if depth is not None:
            _mark_bar_cleared(loops, depth)
        for count in parse_counts(text):
            if _closes_an_inner_bar(loops, count):
                continue
            self._lines += 1
            key = (count.source, count.depth, count.total)
            arrival = Arrival(self._lines, at)
            known = loops.pop(key, None)
            loops[key] = (
                known.updated(count, arrival) if known else TrackedLoop.begin(count, arrival)
            )
            if len(loops) > _MAX_LOOPS:
                del loops[_least_useful(loops, at)]


def _closes_an_inner_bar(loops: _Loops, count: ProgressCount) -> bool:
    """Return whether a count is an inner bar's last state, printed in the outer bar's place."""
    if count.source != BAR or count.depth or count.number < count.total:
        return False
    outer, inner = (loops.get((BAR, depth, count.total)) for depth in (0, 1))
    return bool(outer and inner and not inner.cleared and outer.done < count.total - 1)


def _mark_bar_cleared(loops: _Loops, depth: int) -> None:
    key = next((key for key in reversed(loops) if key[:2] == (BAR, depth)), None)
    if key:
        loops[key] = replace(loops[key], cleared=True)


def _least_useful(loops: _Loops, now: float) -> tuple[str, int, float]:
    """Return the key of the loop to forget.

    Inner bars of ever new lengths must not push out the loop around them.
    """

    def usefulness(key: tuple[str, int, float]) -> tuple[bool, bool]:
        return key[0] == EXPLICIT, not loops[key].is_over(now)

    return min(loops, key=usefulness)


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a job has come, and which kind of output says so."""

    fraction: float
    remaining_s: float | None
    source: str


def estimate_progress(loops: Collection[TrackedLoop], now: float) -> Progress | None:
    """Return the job's progress from its loops. A GPUDECK_PROGRESS line overrides all else."""
    explicit = next((loop for loop in loops if loop.last.source == EXPLICIT), None)
    if explicit:
        return Progress(explicit.last.number, _remaining_s(explicit, (), now), EXPLICIT)
    whole = [loop for loop in loops if not loop.repeats]
    live = [loop for loop in whole if not loop.is_over(now)]
    if live:
        outer = min(live, key=lambda loop: _outermost_first(loop, loops))
        return Progress(_fraction(outer, loops), _remaining_s(outer, loops, now), outer.last.source)
    ended = next((loop for loop in whole if _has_just_ended(loop, now)), None)
    return Progress(1.0, None, ended.last.source) if ended else None


def _has_just_ended(loop: TrackedLoop, now: float) -> bool:
    """Return whether a loop ended so recently that the job may be wrapping up.

    A job that goes on for long after its loop had more to do, and we cannot say how much.
    """
    return loop.fraction == 1 and now - loop.advanced.at <= (loop.total_s or 0) * _WRAP_UP_SHARE


def _outermost_first(
    loop: TrackedLoop, loops: Collection[TrackedLoop]
) -> tuple[bool, bool, int, int, float]:
    """Return a sort key: the outer loop began first, and a count that never moved may be stray."""
    holds_a_bar = loop.last.elapsed_s is not None and any(
        other.last.depth > loop.last.depth for other in loops
    )
    is_proven = len(loop.points) > 1 or loop.last.source in ROUNDS or holds_a_bar
    is_vague = loop.last.source == PERCENT
    return not is_proven, is_vague, loop.last.depth, loop.began.line, -loop.total


def _inner_loop(outer: TrackedLoop, loops: Collection[TrackedLoop]) -> TrackedLoop | None:
    """Return the main loop of the outer loop's current step: training, not the validation after."""
    inside = [
        loop
        for loop in loops
        if loop.began.line > outer.advanced.line
        and loop.last.depth >= outer.last.depth
        and (loop.last.source in ROUNDS or not _counts_the_same(loop, outer))
    ]
    return max(inside, key=lambda loop: (loop.last.source in ROUNDS, loop.total), default=None)


def _counts_the_same(loop: TrackedLoop, outer: TrackedLoop) -> bool:
    """Return whether two loops are a step line and a bar of one length, and so the same loop."""
    return loop.total == outer.total and {loop.last.source, outer.last.source} == {"step", "tqdm"}


def _fraction(outer: TrackedLoop, loops: Collection[TrackedLoop]) -> float:
    """Return how much of a loop is done, including the part of its current step."""
    inner = _inner_loop(outer, loops)
    within = _fraction(inner, loops) if inner else 0.0
    return min((outer.done + within) / outer.total, 1.0)


def _step_s(outer: TrackedLoop, loops: Collection[TrackedLoop]) -> float | None:
    """Return the seconds per step of a loop, from its inner loop until a step has been timed."""
    step_s = outer.step_s
    if step_s is not None:
        return step_s
    inner = _inner_loop(outer, loops)
    inner_step_s = _step_s(inner, loops) if inner else None
    return inner_step_s * inner.total if inner and inner_step_s else None


def _remaining_s(outer: TrackedLoop, loops: Collection[TrackedLoop], now: float) -> float | None:
    step_s = _step_s(outer, loops)
    if step_s is None:
        return None
    if outer.step_s is None:
        return (1 - _fraction(outer, loops)) * outer.total * step_s
    # A stalled job's time left stands still; it must not run down to nothing.
    stride = outer.done - outer.points[-2].done if len(outer.points) > 1 else 1
    inner = _inner_loop(outer, loops)
    inner_s = (inner.last.elapsed_s if inner else None) or 0.0
    since_s = min(max(now - outer.advanced.at, inner_s), stride * step_s)
    return max((outer.total - outer.done) * step_s - since_s, 0.0)


class Arrival(NamedTuple):
    """When a line arrived. Lines that arrive together share a time, so their order is kept too."""

    line: int
    at: float


class ProgressPoint(NamedTuple):
    """How many steps of a loop were done when a line arrived."""

    done: float
    arrival: Arrival
    elapsed_s: float | None


@dataclass(frozen=True, slots=True)
class TrackedLoop:
    """One loop of a job: where the loop stands, and how fast it goes."""

    first: ProgressCount
    last: ProgressCount
    points: tuple[ProgressPoint, ...]
    """When it advanced, thinned."""
    seen_at: float
    previous_pass_s: float | None = None
    cleared: bool = False

    @classmethod
    def begin(
        cls, count: ProgressCount, arrival: Arrival, previous_pass_s: float | None = None
    ) -> Self:
        """Return a loop that starts with this count."""
        point = ProgressPoint(_steps_done(count, count), arrival, count.elapsed_s)
        return cls(count, count, (point,), arrival.at, previous_pass_s)

    def updated(self, count: ProgressCount, arrival: Arrival) -> TrackedLoop:
        """Return the loop after a further count, which may begin a new pass."""
        if self._starts_again(count):
            is_repeat = count.label == self.first.label and (self.cleared or self.fraction >= 0.5)
            pass_s = _seconds_between(self.points[0], self.points[-1])
            return TrackedLoop.begin(count, arrival, pass_s if is_repeat else None)
        done = _steps_done(count, self.first)
        points = self.points
        if done > self.done:
            kept = points if len(points) < _MAX_POINTS else _drop_closest_point(points)
            points = (*kept, ProgressPoint(done, arrival, count.elapsed_s))
        return replace(self, last=count, points=points, seen_at=arrival.at, cleared=False)

    def _starts_again(self, count: ProgressCount) -> bool:
        """Return whether a count begins a new pass. A small step back is only a lagging rank."""
        if self.cleared and count.elapsed_s == 0 and count.number == 0:
            return True
        return count.number < self.last.number and count.number <= self.last.number / 2

    @property
    def done(self) -> float:
        return self.points[-1].done

    @property
    def total(self) -> float:
        return self.last.total

    @property
    def fraction(self) -> float:
        return min(self.done / self.total, 1.0)

    @property
    def began(self) -> Arrival:
        return self.points[0].arrival

    @property
    def advanced(self) -> Arrival:
        return self.points[-1].arrival

    @property
    def step_s(self) -> float | None:
        """The seconds per step, leaving out the first steps, which pay for compiling and caches."""
        points = self.points
        newest = self.points[-1]
        settled = points[1:-1] if len(points) > 2 else points[:-1]
        reach_s = _seconds_between(points[0], newest) * 0.6
        base = next((m for m in reversed(settled) if _seconds_between(m, newest) >= reach_s), None)
        base = base or (settled[0] if settled else newest)
        span_s = _seconds_between(base, newest)
        if span_s > 0:
            return span_s / (newest.done - base.done)
        if self.last.printed_left_s and self.done < self.total:
            return self.last.printed_left_s / (self.total - self.done)
        return None

    @property
    def total_s(self) -> float | None:
        step_s = self.step_s
        return None if step_s is None else step_s * self.total

    @property
    def repeats(self) -> bool:
        """Whether the loop ran before at a similar speed, and so is one pass of a larger loop."""
        if self.previous_pass_s is None:
            return False
        return (self.total_s or 0.0) <= 3 * self.previous_pass_s + 1

    def is_over(self, now: float) -> bool:
        """Return whether the loop ended, or has been silent for as long as all of it would take."""
        total_s = self.total_s
        silent_s = now - self.seen_at
        if self.cleared or self.fraction == 1:
            return True
        if total_s is None:
            may_hold_others = self.last.source in (*ROUNDS, BAR)
            return not may_hold_others and silent_s > 20 * _MIN_SILENCE_S
        return silent_s > max(total_s, _MIN_SILENCE_S)


def _steps_done(count: ProgressCount, first: ProgressCount) -> float:
    """Return the finished steps, allowing for rounds that count from 0 or are still running."""
    if count.source not in ROUNDS:
        return count.number
    from_zero = first.number == 0
    return count.number + from_zero - count.in_progress


def _seconds_between(earlier: ProgressPoint, later: ProgressPoint) -> float:
    """Return the time between two points.

    A bar's own clock has whole seconds only, but is right when output arrives in lumps.
    """
    arrival_s = later.arrival.at - earlier.arrival.at
    if earlier.elapsed_s is None or later.elapsed_s is None:
        return arrival_s
    own_s = later.elapsed_s - earlier.elapsed_s
    return arrival_s if abs(arrival_s - own_s) < 1 else own_s


def _drop_closest_point(points: tuple[ProgressPoint, ...]) -> tuple[ProgressPoint, ...]:
    """Drop the point that leaves the smallest gap, so that the rest stay evenly spread."""
    index = min(range(2, len(points) - 1), key=lambda i: points[i + 1].done - points[i - 1].done)
    return points[:index] + points[index + 1 :]
