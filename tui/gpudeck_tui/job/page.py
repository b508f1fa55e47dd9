"""A pane of lines that scrolls, and the helpers that lay text out in it."""

import sys
from collections.abc import Callable, Iterable, Sequence

from rich.cells import cell_len, chop_cells
from rich.color import Color, blend_rgb
from rich.segment import Segment
from rich.style import Style

from gpudeck.drawn import one_line
from gpudeck_tui.states import Look
from gpudeck_tui.text import Line, clip, fit, fit_line, joined, plain, spread, width_of
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.canvas import Canvas
from gpudeck_tui.widgets.pane import Frame, Pane

Layout = Callable[[int, Palette], list[Line]]
"""Gives the lines for a width."""

_LONGEST_TEXT = 20_000


class Page(Pane):
    """Its top edge names the panes that share its place."""

    def __init__(self, digit: int | None, heading: str, *, id: str | None = None) -> None:
        super().__init__(digit, heading, id=id)
        self.tabs: Sequence[Page] = [self]
        self._lay_out: Layout = lambda width, ink: []
        self._status = ""
        self._top = 0

    def show(self, lay_out: Layout) -> None:
        self._lay_out = lay_out
        self.redraw()

    def tell(self, status: str) -> None:
        self._status = status
        self.redraw()

    def frame(self, width: int, height: int) -> Frame:
        lines = self._lay_out(width, self.palette)
        self._top = top = max(0, min(self._top, len(lines) - height))
        shown = (top / len(lines), (top + height) / len(lines)) if lines else (0, 1)
        return Frame(lines[top : top + height], shown=shown)

    def draw(self, width: int, height: int) -> list[Line]:
        ink = self.palette
        edge = ink.accent if self.has_focus else ink.faint
        left = [Segment("╭─", edge), *joined(map(self._tab, self.tabs), Segment("─", edge))]
        right = [Segment(f" {self._status} " * bool(self._status), ink.muted), Segment("─╮", edge)]
        rule = Segment("─" * (width - width_of(left + right)), edge)
        return [spread([*left, rule], right, width), *super().draw(width, height)[1:]]

    def _tab(self, page: "Page") -> Line:
        ink, link = self.palette, Style.from_meta({"tab": page.digit or 0})
        name = ink.muted if page is not self else ink.key if self.has_focus else ink.strong
        if page is self and len(self.tabs) > 1:
            link += ink.cursor
        digit = f" {page.digit}" if page.digit else ""
        return [Segment(digit, ink.muted + link), Segment(f" {page.heading} ", name + link)]

    def action_step(self, rows: int) -> None:
        self._top += rows
        self.redraw()

    def action_first(self) -> None:
        self.action_step(-self._top)

    def action_last(self) -> None:
        self.action_step(sys.maxsize)


class Banner(Canvas):
    """One line in a box at the top of a view; a problem takes the place of its lower edge."""

    DEFAULT_CSS = """
    Banner {
        height: 3;
        padding: 0 1;
        border: round $border-blurred;
        border-title-color: $foreground;
        border-title-style: bold;
        border-subtitle-color: $error;
    }
    """

    def __init__(self, title: str) -> None:
        super().__init__()
        self.border_title = plain(title)
        self.problem: str | None = None
        self._line: Callable[[Palette], Line] = lambda ink: [Segment("Loading…", ink.muted)]
        self._title = title
        self._has_shown = False

    def show(self, title: str, line: Callable[[Palette], Line]) -> None:
        if title != self._title:
            self._title, self.border_title = title, plain(title)
        self._line, self._has_shown = line, True
        self.redraw()

    def complain(self, problem: str | None) -> None:
        if problem != self.problem:
            self.problem = problem
            self.border_subtitle = plain(problem) if problem and self._has_shown else None
            self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        if self.problem and not self._has_shown:
            return [[Segment(clip(one_line(self.problem), width), self.palette.bad)]]
        return [fit_line(self._line(self.palette), width)]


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
