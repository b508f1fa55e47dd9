"""Lays text out as the lines of a page."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len, chop_cells
from rich.color import Color, blend_rgb
from rich.segment import Segment
from rich.style import Style

from gpudeck.ansi import one_line
from gpudeck_tui.states import Look
from gpudeck_tui.text import Line, clip, fit, fit_line, width_of
from gpudeck_tui.theme import Palette

_LONGEST_TEXT = 20_000


def wrap(text: str, width: int) -> list[str]:
    """Breaks at spaces where it can. Control characters are spelled out."""
    width = max(2, width)
    rows = [""]
    for number, word in enumerate(clip(one_line(text), _LONGEST_TEXT).split(" ")):
        longer = f"{rows[-1]} {word}" if number else word
        if cell_len(longer) <= width:
            rows[-1] = longer
        elif cell_len(word) <= width:
            rows.append(word)
        else:
            rows[-1:] = chop_cells(longer, width)
    return rows


def hanging(lead: Line, text: str, style: Style, width: int) -> list[Line]:
    """`text` after `lead`, with its further lines indented as far."""
    indent = width_of(lead)
    first, *rest = wrap(text, width - indent)
    further = [[Segment(" " * indent), Segment(row, style)] for row in rest]
    return [[*lead, Segment(first, style)], *further]


def facts(
    pairs: Sequence[tuple[str, str | None]], width: int, ink: Palette, least: int = 11
) -> list[Line]:
    """A label and a value on each line; pairs without a value are left out."""
    room = max([least, *(cell_len(label) for label, value in pairs if value)]) + 2
    return [
        line
        for label, value in pairs
        if value
        for line in hanging([Segment(fit(label, room), ink.muted)], value, ink.text, width)
    ]


def section(title: str, lines: list[Line], width: int, ink: Palette) -> list[Line]:
    rule = Segment(" " + "─" * (width - cell_len(title) - 1), ink.faint)
    return [[Segment(title, ink.strong), rule], *lines] if lines else []


def stacked(blocks: Iterable[list[Line]]) -> list[Line]:
    """One under the other, with an empty line between."""
    return [line for block in blocks if block for line in ([], *block)][1:]


def job_line(job_id: int, state: Look, label: str, width: int, ink: Palette) -> Line:
    """A click on its id opens the job."""
    link = Style.from_meta({"@click": f"screen.open_job({job_id})"})
    line = [Segment(str(job_id), ink.strong + link), Segment(f" {state} ", state.style(ink))]
    return fit_line([*line, Segment(one_line(label), ink.text)], width)


def tinted(style: Style, ink: Palette, strength: float) -> Style:
    """The colour, faded towards the screen's background."""
    if not (style.color and (paper := ink.match.color)):
        return style
    blend = blend_rgb(paper.get_truecolor(), style.color.get_truecolor(), strength)
    return Style(color=Color.from_triplet(blend))
