"""Estimates a job's progress and time left from the loops that its output shows.

`ProgressTracker` keeps a `TrackedLoop` for each loop that the output counts, or that the job's
settings give a length. `estimate_progress` picks the loop that stands for the whole job, and
refines that with the loops inside it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from gpudeck_agent.log_parsing.lines import BAR, EXPLICIT, PERCENT, ROUNDS, ProgressCount
from gpudeck_agent.log_parsing.run_length import RunLength, Unit

SETTINGS = "settings"
"""The source of a loop whose step is printed without a total, which the settings give."""

_MAX_LOOPS = 16
_WRAP_UP_SHARE = 0.1
_MAX_POINTS = 48
_MIN_SILENCE_S = 30.0

_Loops = dict[tuple[str, int, float], "TrackedLoop"]


class ProgressTracker:
    """Follows the loops of one stream of output.

    A wrong claim is worse than none, since the scheduler trusts it. So in a job that has epochs, a
    count stands for the whole job only on evidence: it has run on from one epoch into the next, or
    its total is the one in the settings. Nor does a loop that begins during training and holds no
    training itself, such as an evaluation's bar with no label.
    """

    def __init__(self, run_length: RunLength) -> None:
        self.starts_midway = False
        """Whether the job resumes another job's run, so that its own work starts there."""
        self._run_length = run_length
        self._loops: _Loops = {}
        self._lines = 0
        self._epoch: float | None = None
        self._epoch_line = 0
        """The line at which the current epoch was first named."""
        self._gap_line = 0
        self._loss_line: int | None = None
        """The last line with a count at or before the latest training loss."""
        self._trains_by_batches = False
        self._epochs_are_fractions = False
        self._steps_in_epochs = _StepsInEpochs()
        self._first_numbers: dict[Unit, list[float]] = {"epoch": [], "step": []}

    @property
    def has_loops(self) -> bool:
        return bool(self._loops)

    def add(self, counts: Iterable[ProgressCount], at: float, *, is_overall: bool = False) -> None:
        """Take a line's counts. `is_overall` says that its steps are known to span all epochs."""
        for count in counts:
            self._add_count(self._loops, count, at, is_overall=is_overall)

    def add_epoch(
        self, epoch: float, counts: Iterable[ProgressCount], at: float, *, has_ended: bool
    ) -> None:
        """Take the epoch that a line names, before the line's `counts` are added."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._epoch_line = self._lines
        if not any(count.source == "epoch" for count in counts):
            known = (loop for loop in self._loops.values() if loop.last.source == "epoch")
            if not any(loop.last.label != SETTINGS for loop in known):
                self._add_declared("epoch", "epoch", epoch, at, in_progress=not has_ended)

    def add_fractional_epoch(self, epoch: float, at: float) -> None:
        """Take an epoch like 1.25, which says how much of the run is done."""
        if not self._epochs_are_fractions:
            self._epochs_are_fractions = True
            self._loops = {key: loop for key, loop in self._loops.items() if key[0] != "epoch"}
        if not self._run_length.total("step"):
            self._add_declared("epoch", SETTINGS, epoch, at)

    def add_step(self, step: float, at: float) -> None:
        """Take the step, counted over all epochs, that a line names."""
        self._add_declared("step", SETTINGS, step, at)
        epochs = next((loop for loop in self._loops.values() if loop.last.source == "epoch"), None)
        if epochs:
            self._steps_in_epochs.update(epochs, step)

    def note_loss(self, counts: Iterable[ProgressCount]) -> None:
        """Note that a line had the training loss, after that line's `counts` are added."""
        self._loss_line = self._lines
        self._trains_by_batches |= any(count.label == "batch" for count in counts)

    def note_gap(self) -> None:
        """Note that output was left out, so that a count may have started again unseen."""
        self._gap_line = self._lines

    def clear_bar(self, depth: int) -> None:
        """Note that the bar at a depth was erased."""
        key = next((key for key in reversed(self._loops) if key[:2] == (BAR, depth)), None)
        if key:
            self._loops[key] = replace(self._loops[key], cleared=True)

    def estimate(
        self, now: float, open_counts: Iterable[ProgressCount], open_at: float
    ) -> Progress | None:
        """Return the job's progress, allowing for the counts in a line that has not ended."""
        loops = dict(self._loops)
        for count in open_counts:
            self._add_count(loops, count, open_at)
        whole = [loop for loop in loops.values() if self._may_be_whole_job(loop)]
        by_steps = [loop for loop in whole if loop.last.source == SETTINGS]
        others = [loop for loop in whole if loop.last.source != SETTINGS]
        progress = estimate_progress(others, loops.values(), now)
        if progress and progress.fraction is not None and progress.source == "epoch":
            fraction = max(progress.fraction, self._steps_in_epochs.fraction(progress.fraction))
            progress = replace(progress, fraction=fraction)
        declared = estimate_progress(by_steps, (), now)
        if not (progress and declared):
            return progress or declared
        # With a limit on both epochs and steps, a run ends at whichever comes first.
        is_sooner = (declared.fraction or 0) > (progress.fraction or 0)
        return declared if progress.source == "epoch" and is_sooner else progress

    def _may_be_whole_job(self, loop: TrackedLoop) -> bool:
        source = loop.last.source
        if source in (EXPLICIT, SETTINGS) or loop.spans_epochs:
            return True
        if loop.repeats:
            return False
        steps, epochs = (self._run_length.total(unit) for unit in ("step", "epoch"))
        if source in ROUNDS or (steps and 0 <= steps - loop.total <= 1):
            return True
        if loop.interrupts_training:
            return False
        if self._epochs_are_fractions or self._run_length.bar_covers_run:
            return True
        if self._epoch is not None:
            return epochs == 1 or (loop.total == epochs and loop.began.line <= self._epoch_line)
        if loop.last.label == "batch" and self._trains_by_batches:
            return epochs == 1  # "batch 5/80 loss 0.5" counts within an epoch, named or not
        return epochs in (None, 1, loop.total)

    def _add_declared(
        self, unit: Unit, source: str, number: float, at: float, *, in_progress: bool = False
    ) -> None:
        """Count an epoch or step against the total in the settings, if there is one."""
        total = self._run_length.total(unit)
        if total is None:
            return
        start = self._own_start(unit, number) if self.starts_midway else 0
        if number > total * 1.02 + 1:
            self._run_length.refute(unit)
            self._loops.pop((source, 0, total - (start or 0)), None)
        elif start is not None and start <= number and start < total:
            done = min(number, total) - start
            count = ProgressCount(source, done, total - start, in_progress, label=SETTINGS)
            self._add_count(self._loops, count, at)

    def _own_start(self, unit: Unit, number: float) -> float | None:
        """Return where a resumed run began: one stride before the first number printed."""
        numbers = self._first_numbers[unit]
        if len(numbers) < 2 and (not numbers or number > numbers[0]):
            numbers.append(number)
        return max(0, 2 * numbers[0] - numbers[1]) if len(numbers) == 2 else None

    def _crosses_epochs(self, known: TrackedLoop, count: ProgressCount) -> bool:
        """Return whether a count is the first of its loop to differ since a new epoch began."""
        is_open_question = (
            count.source not in (*ROUNDS, SETTINGS, EXPLICIT) and not known.spans_epochs
        )
        has_moved = count.number != known.last.number or count.number in (0, count.total)
        return is_open_question and has_moved and known.advanced.line <= self._epoch_line

    def _add_count(
        self, loops: _Loops, count: ProgressCount, at: float, *, is_overall: bool = False
    ) -> None:
        if _closes_an_inner_bar(loops, count):
            return
        self._lines += 1
        key = (count.source, count.depth, count.total)
        arrival = Arrival(self._lines, at)
        known = loops.pop(key, None)
        loop = known.updated(count, arrival) if known else TrackedLoop.begin(count, arrival)
        if known and self._crosses_epochs(known, count):
            if known.advanced.line > self._gap_line and known.is_continued_by(count):
                loop = replace(loop, spans_epochs=True)
            elif not self._epochs_are_fractions and (count.source != BAR or not count.number):
                loop = TrackedLoop.begin(count, arrival)
        if is_overall and count.source not in ROUNDS:
            loop = replace(loop, spans_epochs=True)
        interrupts = self._loss_line is not None and self._loss_line < loop.began.line
        if interrupts != loop.interrupts_training:
            loop = replace(loop, interrupts_training=interrupts)
        loops[key] = loop
        if len(loops) > _MAX_LOOPS:
            del loops[_least_useful(loops, at)]


@dataclass(slots=True)
class _StepsInEpochs:
    """Places a step that has no total within its epoch, by the length of the epoch before."""

    epochs_done: float = -1
    epochs: float = 1
    epoch_began_at: float | None = None
    steps_per_epoch: float = 0
    step: float = 0

    def update(self, epochs: TrackedLoop, step: float) -> None:
        if epochs.done != self.epochs_done:
            if self.epoch_began_at is not None and epochs.done == self.epochs_done + 1:
                self.steps_per_epoch = self.step - self.epoch_began_at
            self.epoch_began_at = self.step if self.epochs_done >= 0 or not epochs.done else None
        self.epochs_done, self.epochs, self.step = epochs.done, epochs.total, step
        if not epochs.last.in_progress:
            self.steps_per_epoch = 0

    def fraction(self, by_epochs: float) -> float:
        """Return the run's fraction, or 0 if the steps say nothing of the epoch at `by_epochs`."""
        is_current = self.epochs_done == int(by_epochs * self.epochs + 1e-9)
        if self.steps_per_epoch <= 0 or self.epoch_began_at is None or not is_current:
            return 0
        within = min((self.step - self.epoch_began_at) / self.steps_per_epoch, 1)
        return min((self.epochs_done + within) / self.epochs, 1)


def _closes_an_inner_bar(loops: _Loops, count: ProgressCount) -> bool:
    """Return whether a count is an inner bar's last state, printed in the outer bar's place."""
    if count.source != BAR or count.depth or count.number < count.total:
        return False
    outer, inner = (loops.get((BAR, depth, count.total)) for depth in (0, 1))
    return bool(outer and inner and not inner.cleared and outer.done < count.total - 1)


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

    fraction: float | None
    """None if the job prints its time left, but no total."""
    remaining_s: float | None
    source: str


def estimate_progress(
    whole: Collection[TrackedLoop], loops: Collection[TrackedLoop], now: float
) -> Progress | None:
    """Return the job's progress, judged by the `loops` that may stand for the `whole` job.

    A GPUDECK_PROGRESS line overrides all else.
    """
    explicit = next((loop for loop in whole if loop.last.source == EXPLICIT), None)
    if explicit:
        return Progress(explicit.last.number, _remaining_s(explicit, (), now), EXPLICIT)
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
        and not (loop.spans_epochs or loop.last.source == SETTINGS)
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
    """The position and speed of one loop of a job."""

    first: ProgressCount
    last: ProgressCount
    points: tuple[ProgressPoint, ...]
    """A thinned history of the times at which the count advanced."""
    seen_at: float
    previous_pass_s: float | None = None
    cleared: bool = False
    spans_epochs: bool = False
    """Whether the loop has run on from one epoch into the next."""
    interrupts_training: bool = False
    """Whether a training loss came before the loop began, and none while it ran."""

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

    def is_continued_by(self, count: ProgressCount) -> bool:
        """Return whether a count follows on from the last by about the loop's usual stride."""
        stride = self.done - (self.points[-2].done if len(self.points) > 1 else 0)
        # A bar may be reset for the next epoch a moment before its label names that epoch.
        is_under_way = self.done > 0 and self.previous_pass_s is None
        return is_under_way and 0 < count.number - self.done <= 3 * stride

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
        """The number of steps. Rounds from 0 may be printed as `0/9`, where 9 is the last."""
        last = self.last
        if last.source not in ROUNDS or self.first.number != 0 or last.label == SETTINGS:
            return last.total
        return last.total + (last.number == last.total or last.total % 5 == 4)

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
        """Return whether the loop has ended, or has been silent for the length of a whole run."""
        total_s = self.total_s
        silent_s = now - self.seen_at
        if self.cleared or self.fraction == 1:
            return True
        if total_s is None:
            may_hold_others = self.last.source in (*ROUNDS, BAR, SETTINGS)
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
