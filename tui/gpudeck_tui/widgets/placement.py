"""Lays out where and when a job can run, for the form's preflight and for a job that waits."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from rich.cells import cell_len
from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.display import Fact
from gpudeck.models.job import Etas
from gpudeck.models.preflight import CardVerdict, HostVerdict
from gpudeck.units import format_duration
from gpudeck_tui.text import (
    Line,
    cards_text,
    clock_time,
    fit,
    place_text,
    section,
    width_of,
    wrap_hanging,
)
from gpudeck_tui.theme import Palette

_GLYPHS = {"now": "✓", "wait": "○", "never": "✗"}
_MAX_HOSTS_SHOWN = 100
_MAX_HOST_WIDTH = 24


def host_verdict_lines(hosts: Sequence[HostVerdict], width: int, palette: Palette) -> list[Line]:
    """Lay out each host's verdict on a job, beginning with the hosts that can run the job now."""
    ordered = sorted(hosts, key=lambda host: list(_GLYPHS).index(host.verdict))
    lines: list[Line] = []
    for host in ordered[:_MAX_HOSTS_SHOWN]:
        lines += _host_lines(host, width, palette)
    if len(hosts) > _MAX_HOSTS_SHOWN:
        lines.append([Segment(f"and {len(hosts) - _MAX_HOSTS_SHOWN:,} more", palette.muted)])
    verdict_counts = Counter(host.verdict for host in ordered)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts.items())
    return section(f"Hosts: {counts}", lines, width, palette)


def forecast_facts(etas: Etas, now: float, *, starts_now: bool = False) -> list[Fact]:
    """Return a job's expected start, run time and end."""
    return [
        ("Starts", "now" if starts_now else time_ahead_text(etas.eta_start_p50_s, now)),
        ("Takes", _run_time(etas)),
        ("Ends", time_ahead_text(etas.eta_finish_p50_s, now)),
    ]


def time_ahead_text(seconds: float | None, now: float) -> str | None:
    """Write a time in the future both as a duration and as a time of day."""
    if seconds is None:
        return None
    if seconds < 1:
        return "soon"
    return f"in {format_duration(seconds)} ({clock_time(now + seconds, now)})"


def _run_time(etas: Etas) -> str | None:
    if etas.eta_p50_s is None:
        return None
    text = "under 1s" if etas.eta_p50_s < 0.5 else f"about {format_duration(etas.eta_p50_s)}"
    if etas.eta_p10_s is not None and etas.eta_p90_s is not None:
        text += f" ({format_duration(etas.eta_p10_s)} to {format_duration(etas.eta_p90_s)})"
    return f"{text}; based on {etas.eta_basis}" if etas.eta_basis else text


def _host_lines(host: HostVerdict, width: int, palette: Palette) -> list[Line]:
    style = {"now": palette.good, "wait": palette.warn, "never": palette.muted}[host.verdict]
    name = place_text(host.host, host.gpu_indices)
    name = fit(name, min(cell_len(name), _MAX_HOST_WIDTH))
    head = [Segment(f"{_GLYPHS[host.verdict]} ", style), Segment(name, palette.strong)]
    if host.simulated:
        head.append(Segment(" simulated", palette.muted))
    indent = [Segment("  ")]
    first, *others = _sentences(host)
    beside = [*head, Segment(f"  {one_line(first)}", style)]
    if width_of(beside) <= width:
        lines = [beside]
    else:
        lines = [head, *wrap_hanging(indent, first, style, width)]
    for sentence in others:
        lines += wrap_hanging(indent, sentence, palette.muted, width)
    # What its cards hold is beside the point for a host that could never run the job.
    if host.verdict != "never":
        lines += _card_lines(host.cards, width, palette)
    return lines


def _sentences(host: HostVerdict) -> list[str]:
    """Return a host's reasons, and the summary too if that says more than the reasons do."""
    reasons = [reason.text for reason in host.reasons]
    rest = host.summary
    for reason in reasons:
        rest = rest.replace(reason, "")
    if rest.strip(".; ") or not reasons:
        reasons = [host.summary, *(reason for reason in reasons if reason not in host.summary)]
    if host.files == "not checked":
        reasons.append("folder and program not checked")
    return reasons


def _card_lines(verdicts: Sequence[CardVerdict], width: int, palette: Palette) -> list[Line]:
    """Lay out what a host's cards say. Neighbours that say the same share a line."""
    lines = []
    for (model, fits, text), same in groupby(verdicts, lambda c: (c.model, c.fits, c.text)):
        mark = Segment("  ✓ ", palette.good) if fits else Segment("  · ", palette.muted)
        lead = [mark, Segment(f"{cards_text([card.index for card in same])} ", palette.text)]
        lines += wrap_hanging(lead, f"{model}: {text}", palette.muted, width)
    return lines
