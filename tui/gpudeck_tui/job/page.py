"""A pane of lines that scrolls, and the banner above such panes."""

import sys
from collections.abc import Callable, Sequence

from rich.segment import Segment
from rich.style import Style

from gpudeck.ansi import one_line
from gpudeck_tui.text import Line, clip, fit_line, joined, plain, spread, width_of
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.canvas import Canvas
from gpudeck_tui.widgets.pane import Frame, Pane

Layout = Callable[[int, Palette], list[Line]]
"""Gives the lines for a width."""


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
