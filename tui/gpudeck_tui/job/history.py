"""A job's attempts and events, and the tree of where its time went."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.models.job import Attempt, Event, Timing
from gpudeck.units import GIB, format_duration, format_size
from gpudeck_tui.job.dossier import Dossier
from gpudeck_tui.job.layout import hanging, section, stacked
from gpudeck_tui.text import Line, clock_time, fit, place
from gpudeck_tui.theme import Palette

_TIME_WIDTH = 9


def history_lines(dossier: Dossier, now: float, width: int, ink: Palette) -> list[Line]:
    attempts = [line for each in dossier.attempts for line in _attempt(each, now, width, ink)]
    events = [line for each in dossier.events for line in _event(each, now, width, ink)]
    lines = stacked(
        [section("Attempts", attempts, width, ink), section("Events", events, width, ink)]
    )
    return lines or [[Segment("Nothing is recorded.", ink.muted)]]


def timing_lines(timings: Sequence[Timing], width: int, ink: Palette) -> list[Line]:
    """A bar shows a stage's share of the one above it, so that a long wait hides no short stage."""
    rows = list(_tree(timings, sum(timing.ms for timing in timings), None))
    if not rows:
        return [[Segment("Nothing was timed.", ink.muted)]]
    names = min(max(len(lead + timing.name) for lead, timing, _ in rows) + 1, width - _TIME_WIDTH)
    room = min(60, width - names - _TIME_WIDTH - 7)
    lines = []
    for lead, timing, share in rows:
        halves = max(0, round(share * room * 2))
        bar = "━" * (halves // 2) + "╸" * (halves % 2)
        name = fit(one_line(timing.name), names - len(lead))
        lines.append(
            [
                Segment(lead, ink.faint),
                Segment(name, ink.text if lead else ink.strong),
                Segment(fit(_milliseconds(timing.ms), _TIME_WIDTH, right=True), ink.text),
                Segment(f"{share:5.0%} ", ink.muted),
                Segment(bar, ink.info if lead else ink.accent),
            ]
        )
    return lines


def _tree(
    timings: Sequence[Timing], whole_ms: float, lead: str | None
) -> Iterator[tuple[str, Timing, float]]:
    for timing in timings:
        is_last = timing is timings[-1]
        branch, below = ("└ ", "  ") if is_last else ("├ ", "│ ")
        share = min(1, timing.ms / whole_ms) if whole_ms > 0 else 0
        yield "" if lead is None else lead + branch, timing, share
        yield from _tree(timing.children, timing.ms, "" if lead is None else lead + below)


def _milliseconds(ms: float) -> str:
    if ms < 1000:
        return f"{ms:.1f} ms"
    return f"{ms / 1000:.1f} s" if ms < 60_000 else format_duration(ms / 1000)


def _attempt(attempt: Attempt, now: float, width: int, ink: Palette) -> list[Line]:
    parts = [place(attempt.worker, attempt.gpu_indices)]
    if attempt.started_at:
        start = attempt.started_at.timestamp()
        end = attempt.finished_at.timestamp() if attempt.finished_at else now
        parts.append(f"{clock_time(start, now)} for {format_duration(end - start)}")
    if attempt.exit_code is not None:
        parts.append(f"exit code {attempt.exit_code}")
    sizes = {"peak VRAM": attempt.peak_vram_gb, "peak RAM": attempt.peak_ram_gb}
    sizes["log"] = attempt.log_bytes / GIB
    details = [f"pid {attempt.pid}"] * bool(attempt.pid)
    details += [f"{name} {format_size(size)}" for name, size in sizes.items() if size]
    lead = Segment(f"{attempt.number}  ", ink.strong)
    lines = hanging([lead], ", ".join(parts), ink.text, width)
    for note in filter(None, (attempt.termination_detail, ", ".join(details))):
        lines += hanging([Segment(" " * lead.cell_length)], note, ink.muted, width)
    return lines


def _event(event: Event, now: float, width: int, ink: Palette) -> list[Line]:
    at = event.ts.timestamp()
    when = clock_time(at, now)
    if ":" in when:
        when += f":{datetime.fromtimestamp(at).astimezone():%S}"
    name = one_line(event.event.removeprefix("job_").replace("_", " "))
    lead = [Segment(f"{when}  ", ink.muted), Segment(f"{name:10} ", ink.text)]
    return hanging(lead, _told(event.payload), ink.muted, width)


def _told(payload: dict[str, Any]) -> str:
    rest = {key: value for key, value in payload.items() if value not in (None, "", [])}
    if detail := rest.get("detail") or rest.get("warning"):
        return str(detail)
    where = place(rest.pop("worker", None), rest.pop("gpu_indices", None))
    pairs = [
        f"{key.replace('_', ' ')} {' '.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in rest.items()
    ]
    return ", ".join(filter(None, [where, *pairs]))
