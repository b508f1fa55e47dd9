"""Nested timers as a tree."""

from collections.abc import Iterator, Sequence

from gpudeck.models.job import Timing
from gpudeck.units import format_duration

_BAR = 20


def timing_lines(timings: Sequence[Timing]) -> list[str]:
    rows = list(_rows(timings, ""))
    size = max((len(name) for name, _ in rows), default=0)
    longest = max((ms for _, ms in rows), default=0) or 1
    return [
        f"{name:{size}}  {_time(ms):>9}  {'█' * round(_BAR * ms / longest)}".rstrip()
        for name, ms in rows
    ]


def _rows(timings: Sequence[Timing], indent: str) -> Iterator[tuple[str, float]]:
    for timing in timings:
        yield indent + timing.name, timing.ms
        yield from _rows(timing.children, indent + "  ")


def _time(ms: float) -> str:
    return f"{ms:.1f} ms" if ms < 10_000 else format_duration(ms / 1000)
