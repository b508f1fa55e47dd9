"""Pages of text, the group that arranges them, and the banner above them."""

import sys
from collections.abc import Callable, Sequence
from itertools import chain

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.message import Message
from textual.widget import Widget

from gpudeck.ansi import one_line
from gpudeck_tui.text import Line, clip, fit_line, join_parts, justify, literal_text, width_of
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.canvas import LineCanvas
from gpudeck_tui.widgets.pane import Pane, PaneContent

LayOutLines = Callable[[int, Palette], list[Line]]
"""A function that lays out a page's lines for a width and a palette."""

_MIN_SPLIT_WIDTH = 118
_MIN_SPLIT_HEIGHT = 28
_MAX_LOWER_HEIGHT = 18


class Page(Pane):
    """A pane of text that scrolls. Its top border has a tab for each page that shares its place."""

    def __init__(self, digit: int | None, heading: str, *, id: str | None = None) -> None:
        super().__init__(digit, heading, id=id)
        self.tabs: Sequence[Page] = [self]
        self._lay_out: LayOutLines = lambda width, palette: []
        self._status = ""
        self._top = 0

    def show(self, lay_out: LayOutLines) -> None:
        """Set the function that lays out the text for each redraw."""
        self._lay_out = lay_out
        self.redraw()

    def set_status(self, status: str) -> None:
        """Set the few words at the right of the top border."""
        self._status = status
        self.redraw()

    def content_for(self, width: int, height: int) -> PaneContent:
        lines = self._lay_out(width, self.palette)
        top = max(0, min(self._top, len(lines) - height))
        self._top = top
        shown = (top / len(lines), (top + height) / len(lines)) if lines else (0, 1)
        return PaneContent(lines[top : top + height], shown=shown)

    def draw(self, width: int, height: int) -> list[Line]:
        """Draw the pane, with the tabs and the status in place of its top border."""
        palette = self.palette
        edge = palette.accent if self.has_focus else palette.faint
        left = [Segment("╭─", edge), *join_parts(map(self._tab, self.tabs), Segment("─", edge))]
        right = [
            Segment(f" {self._status} " if self._status else "", palette.muted),
            Segment("─╮", edge),
        ]
        rule = Segment("─" * (width - width_of(left + right)), edge)
        return [justify([*left, rule], right, width), *super().draw(width, height)[1:]]

    def _tab(self, page: "Page") -> Line:
        palette = self.palette
        link = Style.from_meta({"tab": page.digit or 0})
        name_style = palette.muted
        if page is self:
            name_style = palette.key if self.has_focus else palette.strong
        if page is self and len(self.tabs) > 1:
            link += palette.cursor
        digit = f" {page.digit}" if page.digit is not None else ""
        return [
            Segment(digit, palette.muted + link),
            Segment(f" {page.heading} ", name_style + link),
        ]

    def action_step(self, rows: int) -> None:
        self._top += rows
        self.redraw()

    def action_first(self) -> None:
        self.action_step(-self._top)

    def action_last(self) -> None:
        self.action_step(sys.maxsize)


class Banner(LineCanvas):
    """A box with one line that sums up a screen's subject."""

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
        self.border_title = literal_text(title)
        self.problem: str | None = None
        self._line: Callable[[Palette], Line] = lambda palette: [Segment("Loading…", palette.muted)]
        self._title = title
        self._has_shown = False

    def show(self, title: str, line: Callable[[Palette], Line]) -> None:
        """Set the title, and the function that draws the line."""
        if title != self._title:
            self._title = title
            self.border_title = literal_text(title)
        self._line = line
        self._has_shown = True
        self.redraw()

    def show_problem(self, problem: str | None) -> None:
        """Show a problem in the lower border, or in place of the line if there is none yet."""
        if problem != self.problem:
            self.problem = problem
            self.border_subtitle = literal_text(problem) if problem and self._has_shown else None
            self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        if self.problem and not self._has_shown:
            return [[Segment(clip(one_line(self.problem), width), self.palette.bad)]]
        return [fit_line(self._line(self.palette), width)]


Slot = Sequence[Page]
"""Pages that share one place on screen, where one of them shows at a time."""


class PageGroup(Widget):
    """Arranges a screen's pages in columns of slots, or in a small terminal all behind tabs."""

    DEFAULT_CSS = "PageGroup { height: 1fr; & Page { height: 1fr; } }"
    BINDINGS = [
        Binding("tab", "step(1)", "pane", tooltip="Next pane"),
        Binding("shift+tab", "step(-1)", "previous pane", show=False),
        *(Binding(n, f"open({n})", "go to a pane by its number", show=False) for n in "012345"),
    ]

    class Opened(Message):
        """Posted when a different set of pages has come into sight."""

    def __init__(self, columns: Sequence[Sequence[Slot]], first_id: str) -> None:
        super().__init__()
        self._columns = columns
        self._slots = list(chain.from_iterable(columns))
        self._order = sorted(chain.from_iterable(self._slots), key=lambda page: page.digit or 0)
        self.current = next(page for page in self._order if page.id == first_id)
        self._front_pages = {slot[0] for slot in self._slots}
        self._boxes = [Vertical(*chain.from_iterable(column)) for column in columns]

    def compose(self) -> ComposeResult:
        yield Horizontal(*self._boxes)

    def on_mount(self) -> None:
        self.open(self.current)

    def on_resize(self) -> None:
        self._lay_out_pages()

    def on_click(self, event: events.Click) -> None:
        if "tab" in event.style.meta:
            self.action_open(event.style.meta["tab"])

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        page = event.widget
        if isinstance(page, Page) and page.has_focus and page is not self.current:
            self.open(page)

    def action_step(self, step: int) -> None:
        self.open(self._order[(self._order.index(self.current) + step) % len(self._order)])

    def action_open(self, digit: int) -> None:
        for page in self._order:
            if page.digit == digit:
                self.open(page)

    def open(self, page: Page) -> None:
        """Show a page and focus it."""
        self.current = page
        self._bring_forward(page)
        self.screen.set_focus(page)

    def prefer(self, page: Page) -> None:
        """Bring a page to the front of its slot, unless the user is looking at another there."""
        if self.current not in self._slot_of(page):
            self._bring_forward(page)

    def _slot_of(self, page: Page) -> Slot:
        return next(slot for slot in self._slots if page in slot)

    def _bring_forward(self, page: Page) -> None:
        self._front_pages = self._front_pages - set(self._slot_of(page)) | {page}
        self._lay_out_pages()

    def _lay_out_pages(self) -> None:
        width, height = self.app.size
        is_split = width >= _MIN_SPLIT_WIDTH and height >= _MIN_SPLIT_HEIGHT
        shown = self._front_pages if is_split else {self.current}
        for page in self._order:
            page.tabs = self._slot_of(page) if is_split else self._order
        if shown != {page for page in self._order if page.display}:
            for page in self._order:
                page.display = page in shown
            self.post_message(self.Opened())
        for box, column in zip(self._boxes, self._columns, strict=True):
            box.display = any(page in shown for page in chain.from_iterable(column))
            for page in chain.from_iterable(column[1:]):
                page.styles.max_height = min(_MAX_LOWER_HEIGHT, height // 3) if is_split else None
