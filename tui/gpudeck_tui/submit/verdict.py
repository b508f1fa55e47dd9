"""The preflight pane: what would happen, what stands in the way, and the ways out."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.segment import Segment
from rich.style import Style

from gpudeck.ansi import one_line
from gpudeck.models.base import Problem
from gpudeck.models.preflight import Preflight
from gpudeck.staging.bundle import Bundle
from gpudeck.units import GIB, format_size, plural
from gpudeck_tui.job.layout import facts, hanging, section, stacked
from gpudeck_tui.job.verdicts import forecast_facts, host_verdicts
from gpudeck_tui.submit.offers import KEYS, WayOut
from gpudeck_tui.text import Line, clip, place
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.meters import progress_bar

_RECENT_SHOWN = 8


@dataclass(frozen=True)
class Verdict:
    problems: Sequence[Problem] = ()
    preflight: Preflight | None = None
    bundle: Bundle | None = None
    ways: Sequence[WayOut] = ()
    refused: bool = False
    """It answers a real submit."""

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]


def verdict_lines(verdict: Verdict, now: float, width: int, ink: Palette) -> list[Line]:
    hosts = verdict.preflight.hosts if verdict.preflight else []
    return stacked(
        [
            _headline(verdict, width, ink) + _outlook(verdict, now, width, ink),
            _ways(verdict.ways, width, ink),
            _problems(verdict.problems, width, ink),
            host_verdicts(hosts, width, ink),
        ]
    )


def welcome_lines(history: Sequence[str], width: int, ink: Palette) -> list[Line]:
    hint = "Type a command to see where and when it would run."
    recent = [[Segment(clip(one_line(line), width), ink.muted)] for line in history[:_RECENT_SHOWN]]
    return stacked([hanging([], hint, ink.text, width), section("Recent ↑", recent, width, ink)])


def progress_lines(sent: int, total: int, width: int, ink: Palette) -> list[Line]:
    if not total:
        return [[Segment("Reading the files…", ink.strong)]]
    amount = f"{format_size(sent / GIB)} of {format_size(total / GIB)}"
    bar = progress_bar(sent / total, width, ink.accent, ink)
    return [[Segment(f"Sending files: {amount}", ink.strong)], bar]


def _headline(verdict: Verdict, width: int, ink: Palette) -> list[Line]:
    preflight = verdict.preflight
    if verdict.errors or not preflight:
        glyph, style = "✗", ink.bad
        text = "Not submitted" if verdict.refused else "Cannot be submitted as it is"
    elif preflight.would_use_worker:
        glyph, style = "✓", ink.good
        verb = "Keeps running" if preflight.already_running else "Starts now"
        text = f"{verb} on {place(preflight.would_use_worker, preflight.gpu_indices)}"
    else:
        glyph, style = "○", ink.warn
        text = f"Waits: {preflight.wait_reason}" if preflight.wait_reason else "Waits"
    return hanging([Segment(f"{glyph} ", style)], text, style + Style(bold=True), width)


def _outlook(verdict: Verdict, now: float, width: int, ink: Palette) -> list[Line]:
    preflight, bundle = verdict.preflight, verdict.bundle
    if verdict.errors or not preflight or preflight.already_running:
        return []
    pairs = [
        (label, value)
        for label, value in forecast_facts(preflight, now)
        if label != "Starts" or not preflight.would_use_worker
    ]
    if preflight.array_count > 1:
        pairs.insert(0, ("Array", plural(preflight.array_count, "job")))
    if bundle:
        count = plural(len(bundle.manifest.files), "file")
        pairs.append(("Sends", f"{count}, {format_size(bundle.size / GIB)}"))
    return [[Segment("  "), *line] for line in facts(pairs, width - 2, ink, least=0)]


def _problems(problems: Sequence[Problem], width: int, ink: Palette) -> list[Line]:
    marks = {"error": Segment("✗ ", ink.bad), "warning": Segment("! ", ink.warn)}
    return [
        line
        for problem in sorted(problems, key=lambda problem: problem.severity)
        for line in hanging([marks[problem.severity]], problem.message, ink.text, width)
    ]


def _ways(ways: Sequence[WayOut], width: int, ink: Palette) -> list[Line]:
    lines = []
    for number, (key, way) in enumerate(zip(KEYS, ways, strict=False)):
        click = Style.from_meta({"@click": f"screen.take({number})"})
        lines += hanging([Segment(f"{key} ", ink.key + click)], way.label, ink.text, width)
    return lines
