"""Panes that stand side by side where there is room, and otherwise behind tabs."""

from collections.abc import Sequence

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.message import Message
from textual.widget import Widget

from gpudeck_tui.job.page import Page

Slot = Sequence[Page]
"""Panes that share a place; one of them shows."""

_ROOMY = (118, 28)
_TALLEST_LOWER = 18


class Panes(Widget):
    DEFAULT_CSS = "Panes { height: 1fr; & Page { height: 1fr; } }"
    BINDINGS = [
        Binding("tab", "step(1)", "pane", tooltip="Next pane"),
        Binding("shift+tab", "step(-1)", "previous pane", show=False),
        *(Binding(n, f"open({n})", "pane by its number", show=False) for n in "12345"),
    ]

    class Opened(Message):
        """Other panes are in sight now."""

    def __init__(self, columns: Sequence[Sequence[Slot]], first: str) -> None:
        super().__init__()
        panes = (pane for column in columns for slot in column for pane in slot)
        self._order = order = sorted(panes, key=lambda pane: pane.digit or 0)
        self._columns = columns
        self.current = next(pane for pane in order if pane.id == first)
        self._fronts = {slot[0] for column in columns for slot in column}
        self._boxes = [Vertical(*(p for slot in column for p in slot)) for column in columns]

    def compose(self) -> ComposeResult:
        yield Horizontal(*self._boxes)

    def on_mount(self) -> None:
        self.open(self.current)

    def on_resize(self) -> None:
        self._arrange()

    def on_click(self, event: events.Click) -> None:
        if "tab" in event.style.meta:
            self.action_open(event.style.meta["tab"])

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if isinstance(pane := event.widget, Page) and pane.has_focus and pane is not self.current:
            self.open(pane)

    def action_step(self, step: int) -> None:
        self.open(self._order[(self._order.index(self.current) + step) % len(self._order)])

    def action_open(self, digit: int) -> None:
        for pane in self._order[digit - 1 : digit]:
            self.open(pane)

    def open(self, pane: Page) -> None:
        self.current = pane
        self._bring_forward(pane)
        self.screen.set_focus(pane)

    def prefer(self, pane: Page) -> None:
        """Puts it first in its slot, unless the user is looking at another there."""
        if self.current not in self._slot_of(pane):
            self._bring_forward(pane)

    def _slot_of(self, pane: Page) -> Slot:
        return next(slot for column in self._columns for slot in column if pane in slot)

    def _bring_forward(self, pane: Page) -> None:
        self._fronts = self._fronts - set(self._slot_of(pane)) | {pane}
        self._arrange()

    def _arrange(self) -> None:
        width, height = self.app.size
        is_roomy = width >= _ROOMY[0] and height >= _ROOMY[1]
        shown = self._fronts if is_roomy else {self.current}
        for pane in self._order:
            pane.tabs = self._slot_of(pane) if is_roomy else self._order
        if shown != {pane for pane in self._order if pane.display}:
            for pane in self._order:
                pane.display = pane in shown
            self.post_message(self.Opened())
        for box, column in zip(self._boxes, self._columns, strict=True):
            box.display = any(pane in shown for slot in column for pane in slot)
            for pane in (pane for slot in column[1:] for pane in slot):
                pane.styles.max_height = min(_TALLEST_LOWER, height // 3) if is_roomy else None
