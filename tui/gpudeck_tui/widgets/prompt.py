"""The line in which a filter or a search is typed. It lies over the key bar while it is open."""

from collections.abc import Callable
from dataclasses import dataclass

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.geometry import Size
from textual.reactive import Reactive
from textual.widget import Widget
from textual.widgets import Input, Label


@dataclass(frozen=True)
class Ask:
    asker: Widget
    label: str
    example: str
    text: str
    changed: Callable[[str], object]
    accepted: Callable[[], object] = lambda: None


class Prompt(Horizontal):
    DEFAULT_CSS = """
    Prompt {
        dock: bottom;
        layer: prompt;
        height: 1;
        display: none;
        background: $panel;
        Label { padding: 0 1; color: $text-muted; }
        #label { color: $primary; text-style: bold; }
        Input, Input:focus { width: 1fr; background: $panel; background-tint: transparent; }
    }
    """
    BINDINGS = [
        Binding("escape", "clear", "clear"),
        Binding("tab,up,down", "accept", "keep", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._ask: Ask | None = None
        self._label = Label(id="label")
        self._field = _Field(self)

    def compose(self) -> ComposeResult:
        yield self._label
        yield self._field
        yield Label("enter keep  esc clear")

    def open(self, ask: Ask) -> None:
        self._label.update(f"{ask.label} /")
        self._field.placeholder, self._field.value = ask.example, ask.text
        self._field.action_end()
        self._ask, self.display = ask, True
        self.screen.set_focus(self._field, scroll_visible=False)

    def note_change(self) -> None:
        if self._ask:
            self._ask.changed(self._field.value)

    def action_accept(self) -> None:
        if ask := self._close():
            ask.accepted()

    def action_clear(self) -> None:
        if ask := self._close():
            ask.changed("")

    def on_descendant_blur(self) -> None:
        if self.screen.focused not in (self._field, None):
            self._ask, self.display = None, False

    def _close(self) -> Ask | None:
        ask, self._ask = self._ask, None
        if ask:
            self.screen.set_focus(ask.asker, scroll_visible=False)
        self.display = False
        return ask


class _Field(Input):
    """Tells its prompt at once, not by message, so that the next key meets the result."""

    # Its width is fixed, so a letter need not lay the whole screen out again.
    virtual_size = Reactive(Size(0, 0), layout=False)

    def __init__(self, prompt: Prompt) -> None:
        super().__init__(compact=True, select_on_focus=False, max_length=500)
        self._prompt = prompt
        self.cursor_blink = False

    def watch_value(self) -> None:
        self._prompt.note_change()

    async def action_submit(self) -> None:
        self._prompt.action_accept()
