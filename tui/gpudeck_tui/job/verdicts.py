"""What each host and card says to a job, for the preflight and for a job that waits."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from rich.cells import cell_len
from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.models.job import Etas
from gpudeck.models.preflight import CardVerdict, HostVerdict
from gpudeck.units import format_duration
from gpudeck_tui.job.layout import hanging, section
from gpudeck_tui.text import Line, cards, clock_time, fit, place, width_of
from gpudeck_tui.theme import Palette

_GLYPHS = {"now": "✓", "wait": "○", "never": "✗"}
_MOST_HOSTS = 100
_LONGEST_HOST = 24


def host_verdicts(hosts: Sequence[HostVerdict], width: int, ink: Palette) -> list[Line]:
    ordered = sorted(hosts, key=lambda host: list(_GLYPHS).index(host.verdict))
    lines = [line for host in ordered[:_MOST_HOSTS] for line in _host(host, width, ink)]
    if len(hosts) > _MOST_HOSTS:
        lines.append([Segment(f"and {len(hosts) - _MOST_HOSTS:,} more", ink.muted)])
    tally = Counter(host.verdict for host in ordered)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in tally.items())
    return section(f"Hosts: {counts}", lines, width, ink)


def forecast_facts(etas: Etas, now: float) -> list[tuple[str, str | None]]:
    return [
        ("Starts", ahead(etas.eta_start_p50_s, now)),
        ("Takes", _run_time(etas)),
        ("Ends", ahead(etas.eta_finish_p50_s, now)),
    ]


def ahead(seconds: float | None, now: float) -> str | None:
    if seconds is None:
        return None
    if seconds < 1:
        return "now"
    return f"in {format_duration(seconds)}, at {clock_time(now + seconds, now)}"


def _run_time(etas: Etas) -> str | None:
    if etas.eta_p50_s is None:
        return None
    text = f"about {format_duration(etas.eta_p50_s)}"
    if etas.eta_p10_s is not None and etas.eta_p90_s is not None:
        text += f" ({format_duration(etas.eta_p10_s)} to {format_duration(etas.eta_p90_s)})"
    return f"{text}; {etas.eta_basis}" if etas.eta_basis else text


def _host(host: HostVerdict, width: int, ink: Palette) -> list[Line]:
    style = {"now": ink.good, "wait": ink.warn, "never": ink.muted}[host.verdict]
    name = place(host.host, host.gpu_indices)
    name = fit(name, min(cell_len(name), _LONGEST_HOST))
    head = [Segment(f"{_GLYPHS[host.verdict]} ", style), Segment(name, ink.strong)]
    if host.simulated:
        head.append(Segment(" simulated", ink.muted))
    indent, (first, *others) = [Segment("  ")], _sentences(host)
    beside = [*head, Segment(f"  {one_line(first)}", style)]
    lines = [beside] if width_of(beside) <= width else [head, *hanging(indent, first, style, width)]
    for sentence in others:
        lines += hanging(indent, sentence, ink.muted, width)
    # What its cards hold is beside the point for a host that could never run the job.
    return lines + _cards(host.cards * (host.verdict != "never"), width, ink)


def _sentences(host: HostVerdict) -> list[str]:
    """A summary that only strings the reasons together gives way to them."""
    reasons, rest = [reason.text for reason in host.reasons], host.summary
    for reason in reasons:
        rest = rest.replace(reason, "")
    if rest.strip(".; ") or not reasons:
        reasons = [host.summary, *(reason for reason in reasons if reason not in host.summary)]
    return reasons + ["folder and program not checked"] * (host.files == "not checked")


def _cards(verdicts: Sequence[CardVerdict], width: int, ink: Palette) -> list[Line]:
    """Neighbours that say the same share a line."""
    lines = []
    for (model, fits, text), same in groupby(verdicts, lambda c: (c.model, c.fits, c.text)):
        mark = Segment("  ✓ ", ink.good) if fits else Segment("  · ", ink.muted)
        lead = [mark, Segment(f"{cards([card.index for card in same])} ", ink.text)]
        lines += hanging(lead, f"{model}: {text}", ink.muted, width)
    return lines
