"""One loop of a job: where it stands, and how fast it goes."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from gpudeck_agent.progress.lines import BAR, ROUNDS, Count

_MOST_MARKS = 48
_LEAST_SILENCE_S = 30.0


class Moment(NamedTuple):
    """Lines that arrive together share a time, so their order is kept beside it."""

    line: int
    at: float


class Mark(NamedTuple):
    done: float
    moment: Moment
    elapsed_s: float | None


@dataclass(frozen=True, slots=True)
class Loop:
    first: Count
    last: Count
    marks: tuple[Mark, ...]
    """When it advanced, thinned."""
    seen_at: float
    previous_pass_s: float | None = None
    wiped: bool = False

    @classmethod
    def begin(cls, count: Count, moment: Moment, previous_pass_s: float | None = None) -> Self:
        mark = Mark(_done(count, count), moment, count.elapsed_s)
        return cls(count, count, (mark,), moment.at, previous_pass_s)

    def after(self, count: Count, moment: Moment) -> "Loop":
        if self._starts_again(count):
            is_repeat = count.label == self.first.label and (self.wiped or self.fraction >= 0.5)
            pass_s = _between(self.marks[0], self.marks[-1])
            return Loop.begin(count, moment, pass_s if is_repeat else None)
        done, marks = _done(count, self.first), self.marks
        if done > self.done:
            kept = marks if len(marks) < _MOST_MARKS else _thinned(marks)
            marks = (*kept, Mark(done, moment, count.elapsed_s))
        return replace(self, last=count, marks=marks, seen_at=moment.at, wiped=False)

    def _starts_again(self, count: Count) -> bool:
        """A small step back is only another rank of the same job, a little behind."""
        if self.wiped and count.elapsed_s == 0 and count.number == 0:
            return True
        return count.number < self.last.number and count.number <= self.last.number / 2

    @property
    def done(self) -> float:
        return self.marks[-1].done

    @property
    def total(self) -> float:
        return self.last.total

    @property
    def fraction(self) -> float:
        return min(self.done / self.total, 1.0)

    @property
    def began(self) -> Moment:
        return self.marks[0].moment

    @property
    def advanced(self) -> Moment:
        return self.marks[-1].moment

    @property
    def step_s(self) -> float | None:
        """Seconds a step, leaving out the first steps, which pay for compiling and caches."""
        marks, newest = self.marks, self.marks[-1]
        settled = marks[1:-1] if len(marks) > 2 else marks[:-1]
        reach_s = _between(marks[0], newest) * 0.6
        base = next((m for m in reversed(settled) if _between(m, newest) >= reach_s), None)
        base = base or (settled[0] if settled else newest)
        if (span_s := _between(base, newest)) > 0:
            return span_s / (newest.done - base.done)
        if self.last.printed_left_s and self.done < self.total:
            return self.last.printed_left_s / (self.total - self.done)
        return None

    @property
    def whole_s(self) -> float | None:
        step_s = self.step_s
        return None if step_s is None else step_s * self.total

    @property
    def repeats(self) -> bool:
        """It ran before at a like speed, so it is one pass of a larger loop."""
        if self.previous_pass_s is None:
            return False
        return (self.whole_s or 0.0) <= 3 * self.previous_pass_s + 1

    def is_over(self, now: float) -> bool:
        """It ended, or has been silent for as long as the whole of it would take."""
        whole_s, silent_s = self.whole_s, now - self.seen_at
        if self.wiped or self.fraction == 1:
            return True
        if whole_s is None:
            may_hold_others = self.last.source in (*ROUNDS, BAR)
            return not may_hold_others and silent_s > 20 * _LEAST_SILENCE_S
        return silent_s > max(whole_s, _LEAST_SILENCE_S)


def _done(count: Count, first: Count) -> float:
    if count.source not in ROUNDS:
        return count.number
    from_zero = first.number == 0
    return count.number + from_zero - count.under_way


def _between(earlier: Mark, later: Mark) -> float:
    """A bar's own clock has whole seconds only, but is right when output arrives in lumps."""
    arrival_s = later.moment.at - earlier.moment.at
    if earlier.elapsed_s is None or later.elapsed_s is None:
        return arrival_s
    own_s = later.elapsed_s - earlier.elapsed_s
    return arrival_s if abs(arrival_s - own_s) < 1 else own_s


def _thinned(marks: tuple[Mark, ...]) -> tuple[Mark, ...]:
    """Drops the mark that leaves the smallest gap, so that the rest stay evenly spread."""
    index = min(range(2, len(marks) - 1), key=lambda i: marks[i + 1].done - marks[i - 1].done)
    return marks[:index] + marks[index + 1 :]
