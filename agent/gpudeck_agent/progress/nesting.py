"""Picks the loop that stands for the whole job, and refines it with those inside it."""

from collections.abc import Collection
from dataclasses import dataclass

from gpudeck_agent.progress.lines import EXPLICIT, PERCENT, ROUNDS
from gpudeck_agent.progress.loop import Loop

_WRAP_UP_SHARE = 0.1


@dataclass(frozen=True, slots=True)
class Progress:
    fraction: float
    remaining_s: float | None
    source: str


def progress_of(loops: Collection[Loop], now: float) -> Progress | None:
    if explicit := next((loop for loop in loops if loop.last.source == EXPLICIT), None):
        return Progress(explicit.last.number, _remaining_s(explicit, (), now), EXPLICIT)
    whole = [loop for loop in loops if not loop.repeats]
    if live := [loop for loop in whole if not loop.is_over(now)]:
        outer = min(live, key=lambda loop: _rank(loop, loops))
        return Progress(_fraction(outer, loops), _remaining_s(outer, loops, now), outer.last.source)
    ended = next((loop for loop in whole if _has_just_ended(loop, now)), None)
    return Progress(1.0, None, ended.last.source) if ended else None


def _has_just_ended(loop: Loop, now: float) -> bool:
    """A job that goes on for long after its loop had more to do, and we cannot say how much."""
    return loop.fraction == 1 and now - loop.advanced.at <= (loop.whole_s or 0) * _WRAP_UP_SHARE


def _rank(loop: Loop, loops: Collection[Loop]) -> tuple[bool, bool, int, int, float]:
    """The outer loop began first; a count that never moved may be a stray line."""
    holds_a_bar = loop.last.elapsed_s is not None and any(
        other.last.depth > loop.last.depth for other in loops
    )
    is_proven = len(loop.marks) > 1 or loop.last.source in ROUNDS or holds_a_bar
    is_vague = loop.last.source == PERCENT
    return not is_proven, is_vague, loop.last.depth, loop.began.line, -loop.total


def _inner(outer: Loop, loops: Collection[Loop]) -> Loop | None:
    """The main loop of the outer loop's current step: training, not the validation after it."""
    inside = [
        loop
        for loop in loops
        if loop.began.line > outer.advanced.line
        and loop.last.depth >= outer.last.depth
        and (loop.last.source in ROUNDS or not _moves_in_step(loop, outer))
    ]
    return max(inside, key=lambda loop: (loop.last.source in ROUNDS, loop.total), default=None)


def _moves_in_step(loop: Loop, outer: Loop) -> bool:
    """A step line and a bar of the same length count the same thing."""
    return loop.total == outer.total and {loop.last.source, outer.last.source} == {"step", "tqdm"}


def _fraction(outer: Loop, loops: Collection[Loop]) -> float:
    inner = _inner(outer, loops)
    within = _fraction(inner, loops) if inner else 0.0
    return min((outer.done + within) / outer.total, 1.0)


def _step_s(outer: Loop, loops: Collection[Loop]) -> float | None:
    if (step_s := outer.step_s) is not None:
        return step_s
    inner = _inner(outer, loops)
    inner_step_s = _step_s(inner, loops) if inner else None
    return inner_step_s * inner.total if inner and inner_step_s else None


def _remaining_s(outer: Loop, loops: Collection[Loop], now: float) -> float | None:
    step_s = _step_s(outer, loops)
    if step_s is None:
        return None
    if outer.step_s is None:
        return (1 - _fraction(outer, loops)) * outer.total * step_s
    # A stalled job's time left stands still; it must not run down to nothing.
    stride = outer.done - outer.marks[-2].done if len(outer.marks) > 1 else 1
    inner = _inner(outer, loops)
    inner_s = (inner.last.elapsed_s if inner else None) or 0.0
    since_s = min(max(now - outer.advanced.at, inner_s), stride * step_s)
    return max((outer.total - outer.done) * step_s - since_s, 0.0)
