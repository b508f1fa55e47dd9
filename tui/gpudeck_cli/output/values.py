"""Formats the small values that several commands print: times, places, ids and estimates."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from gpudeck.models.job import Etas, Timing
from gpudeck.refs import JobRef, consecutive_runs
from gpudeck.units import format_duration

_MAX_RANGES = 12
_TIMING_BAR_WIDTH = 20


def format_time(when: datetime | None) -> str | None:
    """Format a moment in local time."""
    return when.astimezone().strftime("%Y-%m-%d %H:%M:%S") if when else None


def format_time_and_age(when: datetime | None) -> str | None:
    return f"{format_time(when)} ({format_duration(seconds_between(when))} ago)" if when else None


def seconds_between(start: datetime, end: datetime | None = None) -> float:
    """Return the seconds from `start` to `end`, or to now."""
    return ((end or datetime.now(UTC)) - start).total_seconds()


def format_time_until(seconds: float | None) -> str | None:
    """Format a delay as `soon` or like `in 3m`."""
    if seconds is None:
        return None
    return "soon" if seconds < 0.5 else f"in {format_duration(seconds)}"


def format_percent(value: float | None) -> str | None:
    return None if value is None else f"{value:.0f}%"


def format_place(host: str | None, gpu_indices: Iterable[int] | None) -> str | None:
    """Format a host and its cards, like `gpu1:0,1`, or the host alone if there are no cards."""
    if not host:
        return None
    cards = ",".join(map(str, gpu_indices or ()))
    return f"{host}:{cards}" if cards else host


def id_ranges(ids: Iterable[int]) -> list[str]:
    """Collapse ids into references: 3, 4, 5 and 9 become `3-5` and `9`."""
    return [str(JobRef(run[0], run[-1])) for run in consecutive_runs(ids)]


def format_ids(ids: Iterable[int]) -> str:
    """Format ids as ranges on one line, cut short if there are many."""
    ranges = id_ranges(ids)
    return " ".join(ranges[:_MAX_RANGES]) + (" …" if len(ranges) > _MAX_RANGES else "")


def waiting_message(opening: str, reason: str) -> str:
    """Join an opening such as "Job 7 waits" with the broker's wait reason into one sentence.

    Some reasons begin with "waits", which is then not repeated.
    """
    reason = reason.rstrip(".")
    if reason.startswith("waits "):
        return f"{opening} {reason.removeprefix('waits ')}."
    return f"{opening}: {reason}."


def eta_fields(etas: Etas, *, starts_now: bool = False) -> list[tuple[str, str | None]]:
    """Return the forecast for a job as labelled values."""
    return [
        ("Starts", "now" if starts_now else format_time_until(etas.eta_start_p50_s)),
        ("Run time", _format_estimate(etas.eta_p50_s, etas.eta_p90_s)),
        ("Time left", _format_estimate(etas.eta_remaining_p50_s, etas.eta_remaining_p90_s)),
        ("Finishes", format_time_until(etas.eta_finish_p50_s)),
        ("ETA basis", etas.eta_basis),
    ]


def _format_estimate(p50: float | None, p90: float | None) -> str | None:
    """Format the median of a duration, with its 90th percentile where that reads differently."""
    if p50 is None:
        return None
    differs = p90 is not None and format_duration(p90) != format_duration(p50)
    bound = f", 90% chance under {format_duration(p90)}" if differs else ""
    median = "under 1s" if p50 < 0.5 else f"about {format_duration(p50)}"
    return median + bound


def timing_lines(timings: Sequence[Timing]) -> list[str]:
    """Draw nested timers as an indented tree, each with a bar for its share of the longest."""
    rows = list(_flatten_timings(timings, ""))
    name_width = max((len(name) for name, _ in rows), default=0)
    longest_ms = max((ms for _, ms in rows), default=0) or 1
    lines = []
    for name, ms in rows:
        duration = f"{ms:.1f} ms" if ms < 10_000 else format_duration(ms / 1000)
        bar = "█" * round(_TIMING_BAR_WIDTH * ms / longest_ms)
        lines.append(f"{name:{name_width}}  {duration:>9}  {bar}".rstrip())
    return lines


def _flatten_timings(timings: Sequence[Timing], indent: str) -> Iterator[tuple[str, float]]:
    for timing in timings:
        yield indent + timing.name, timing.ms
        yield from _flatten_timings(timing.children, indent + "  ")
