"""The submit form's preflight pane: what would happen, what is in the way, and the fixes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.segment import Segment
from rich.style import Style

from gpudeck.ansi import one_line
from gpudeck.display import hosts_text
from gpudeck.models.base import Offer, Problem
from gpudeck.models.preflight import Preflight
from gpudeck.staging.bundle import Bundle, is_in_work_tree
from gpudeck.submitting.options import value_in
from gpudeck.units import GIB, format_size, plural
from gpudeck_tui.submit.fields import FORM_OPTIONS, FieldTexts, field_text
from gpudeck_tui.text import Line, clip, fact_lines, place_text, section, stack_blocks, wrap_hanging
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.meters import progress_bar
from gpudeck_tui.widgets.placement import forecast_facts, host_verdict_lines

FIX_KEYS = ("f2", "f3", "f4", "f5")
_RECENT_SHOWN = 8
_UNTOUCHED = object()


@dataclass(frozen=True)
class CheckResult:
    """What the preflight pane shows: the problems, the broker's forecast and the fixes on offer."""

    problems: Sequence[Problem] = ()
    preflight: Preflight | None = None
    bundle: Bundle | None = None
    fixes: Sequence[SuggestedFix] = ()
    refused: bool = False
    """This is the answer to a real submit, not to a preflight."""

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]


def result_lines(result: CheckResult, now: float, width: int, palette: Palette) -> list[Line]:
    """Lay out the preflight pane."""
    hosts = result.preflight.hosts if result.preflight else []
    return stack_blocks(
        [
            _headline(result, width, palette) + _forecast_lines(result, now, width, palette),
            _fix_lines(result.fixes, width, palette),
            _problem_lines(_problems_beyond_headline(result), width, palette),
            host_verdict_lines(hosts, width, palette),
        ]
    )


def welcome_lines(history: Sequence[str], width: int, palette: Palette) -> list[Line]:
    """Lay out the preflight pane while there is no command: a hint, and the recent commands."""
    hint = "Type a command to see where and when it would run."
    recent = [
        [Segment(clip(one_line(line), width), palette.muted)] for line in history[:_RECENT_SHOWN]
    ]
    return stack_blocks(
        [wrap_hanging([], hint, palette.text, width), section("Recent ↑", recent, width, palette)]
    )


def progress_lines(sent: int, total: int, width: int, palette: Palette) -> list[Line]:
    """Lay out the preflight pane during an upload."""
    if not total:
        return [[Segment("Reading the files…", palette.strong)]]
    amount = f"{format_size(sent / GIB)} of {format_size(total / GIB)}"
    bar = progress_bar(sent / total, width, palette.accent, palette)
    return [[Segment(f"Sending files: {amount}", palette.strong)], bar]


def _headline(result: CheckResult, width: int, palette: Palette) -> list[Line]:
    preflight = result.preflight
    if result.errors or not preflight:
        glyph = "✗"
        style = palette.bad
        text = "Not submitted" if result.refused else "Cannot be submitted as it is"
    elif preflight.would_use_worker:
        glyph = "✓"
        style = palette.good
        verb = "Keeps running" if preflight.already_running else "Starts now"
        hosts = preflight.would_use_workers
        place = place_text(preflight.would_use_worker, preflight.gpu_indices)
        text = f"{verb} on {hosts_text(hosts) if len(hosts) > 1 else place}"
    else:
        glyph = "○"
        style = palette.warn
        text = f"Waits: {preflight.wait_reason}" if preflight.wait_reason else "Waits"
    return wrap_hanging([Segment(f"{glyph} ", style)], text, style + Style(bold=True), width)


def _forecast_lines(result: CheckResult, now: float, width: int, palette: Palette) -> list[Line]:
    preflight = result.preflight
    bundle = result.bundle
    if result.errors or not preflight or preflight.already_running:
        return []
    pairs = [
        (label, value)
        for label, value in forecast_facts(
            preflight, now, starts_now=bool(preflight.would_use_worker)
        )
        if label != "Starts" or not preflight.would_use_worker
    ]
    if preflight.array_count > 1:
        pairs.insert(0, ("Array", plural(preflight.array_count, "job")))
    if bundle:
        count = plural(len(bundle.manifest.files), "file")
        pairs.append(("Sends", f"{count}, {format_size(bundle.size / GIB)}"))
    return [
        [Segment("  "), *line] for line in fact_lines(pairs, width - 2, palette, min_label_width=0)
    ]


def _problems_beyond_headline(result: CheckResult) -> list[Problem]:
    """Return the problems, without a warning that only repeats the headline's wait reason."""
    reason = result.preflight.wait_reason if result.preflight and not result.errors else None
    return [
        problem
        for problem in result.problems
        if not (reason and problem.message.endswith(f": {reason}."))
    ]


def _problem_lines(problems: Sequence[Problem], width: int, palette: Palette) -> list[Line]:
    marks = {"error": Segment("✗ ", palette.bad), "warning": Segment("! ", palette.warn)}
    lines: list[Line] = []
    for problem in sorted(problems, key=lambda problem: problem.severity):
        lines += wrap_hanging([marks[problem.severity]], problem.message, palette.text, width)
    return lines


def _fix_lines(fixes: Sequence[SuggestedFix], width: int, palette: Palette) -> list[Line]:
    lines = []
    for number, (key, fix) in enumerate(zip(FIX_KEYS, fixes, strict=False)):
        click = Style.from_meta({"@click": f"screen.apply_fix({number})"})
        lines += wrap_hanging(
            [Segment(f"{key} ", palette.key + click)], fix.label, palette.text, width
        )
    return lines


@dataclass(frozen=True)
class SuggestedFix:
    """A way to fix a problem with one key: the texts to put into the form's fields."""

    label: str
    texts: FieldTexts

    @property
    def is_about_folder(self) -> bool:
        return "cwd" in self.texts


def suggested_fixes(problems: Sequence[Problem], folder: str) -> list[SuggestedFix]:
    """Return the broker's offers as fixes, with the snapshots that only the form can offer."""
    offers = {offer.label: offer for problem in problems for offer in problem.offers}
    # Forcing mends nothing, so it comes last.
    fixes = sorted(map(_fix_from_offer, offers.values()), key=lambda fix: "force" in fix.texts)
    can_snapshot = bool(folder) and is_in_work_tree(Path(folder))
    if any(fix.is_about_folder for fix in fixes) and can_snapshot:
        snapshot = SuggestedFix("Send a snapshot of this work tree", {"cwd": "", "snapshot": "yes"})
        fixes.insert(sum("force" not in fix.texts for fix in fixes), snapshot)
    if any(map(_is_about_old_code, problems)) and can_snapshot:
        fixes.insert(0, SuggestedFix("Send a new snapshot of this work tree", {"snapshot": "yes"}))
    return [fix for fix in fixes if fix.texts][: len(FIX_KEYS)]


def undo_folder_fix(folder: str) -> SuggestedFix:
    """Return the fix that undoes a remembered choice of folder."""
    return SuggestedFix(f"Run in {folder} instead", {"cwd": folder, "snapshot": ""})


def _fix_from_offer(offer: Offer) -> SuggestedFix:
    values = {field: value_in(offer.changes, field, _UNTOUCHED) for field in FORM_OPTIONS}
    texts = {f: field_text(FORM_OPTIONS[f], v) for f, v in values.items() if v is not _UNTOUCHED}
    return SuggestedFix(offer.label, texts)


def _is_about_old_code(problem: Problem) -> bool:
    """Say whether a problem is the warning that a rerun reuses the old snapshot.

    The preflight has no other warning about that field.
    """
    return problem.field == "snapshot" and problem.severity == "warning"
