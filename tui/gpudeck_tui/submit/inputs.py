"""The widgets that hold one field's text."""

import re
from collections.abc import Sequence
from itertools import pairwise

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.reactive import reactive
from textual.suggester import Suggester
from textual.widget import Widget
from textual.widgets import Input

from gpudeck_tui.submit.fields import printable
from gpudeck_tui.theme import palette

# On each field itself: the scrolling keys that an Input inherits would pass them on out of turn.
FIELD_KEYS: list[BindingType] = [
    Binding("down", "app.focus_next", "next field", show=False),
    Binding("up", "app.focus_previous", "previous field", show=False),
]


class Completer(Suggester):
    """Completes the whole text or, in a list, its last item."""

    def __init__(self, names: Sequence[str], *, listed: bool = False) -> None:
        super().__init__(use_cache=False, case_sensitive=True)
        self._names = [name for name in names if name.isprintable()]
        self._listed = listed

    async def get_suggestion(self, value: str) -> str | None:
        start = re.split(r"[, ]", value)[-1] if self._listed else value
        match = next((name for name in self._names if start and name.startswith(start)), None)
        return match and value + match[len(start) :]


class TextField(Input):
    BINDINGS = FIELD_KEYS

    def __init__(self, value: str) -> None:
        super().__init__(printable(value), compact=True, select_on_focus=False)
        self.cursor_blink = False

    def put(self, text: str) -> None:
        self.value = printable(text)
        self.cursor_position = len(self.value)

    async def action_submit(self) -> None:
        self.screen.focus_next()

    def _on_paste(self, event: events.Paste) -> None:
        """Textual would keep the first line only, and silently lose the rest of a command."""
        event.prevent_default()
        event.stop()
        self.replace(printable(_one_line(event.text)), *self.selection)


class CommandField(TextField):
    BINDINGS = [
        Binding(
            "up,ctrl+r", "recall(1)", "history", tooltip="Earlier commands that hold this text"
        ),
        Binding("down", "recall(-1)", "later command", show=False),
    ]

    def __init__(self, value: str, history: Sequence[str]) -> None:
        super().__init__(value)
        self.placeholder = "python train.py --lr 0.1"
        self.suggester = Completer(history)
        self._history = history
        self._lines = [self.value]
        self._at = 0

    def action_recall(self, step: int) -> None:
        if self._at == 0:
            others = [line for line in self._history if line != self.value]
            self._lines = ["", *([line for line in others if self.value in line] or others)]
        if self._at + step < 0:
            self.screen.focus_next()
        elif self._at + step < len(self._lines):
            self._lines[self._at] = self.value
            self._at += step
            self.put(self._lines[self._at])


class SwitchField(Widget, can_focus=True):
    """Yes, no, or left to the project and the profile."""

    BINDINGS = [
        Binding("space", "turn", "switch"),
        Binding("enter", "app.focus_next", "next field", show=False),
        Binding("y", "put('yes')", "yes", show=False),
        Binding("n", "put('no')", "no", show=False),
        Binding("backspace,delete,ctrl+u", "put('')", "default", show=False),
    ]

    value = reactive("", init=False)
    placeholder = reactive("")

    class Changed(Message):
        pass

    def __init__(self, value: str) -> None:
        super().__init__()
        self.set_reactive(SwitchField.value, value)

    def put(self, text: str) -> None:
        self.value = text

    def render(self) -> Text:
        ink, shown = palette(self.app), self.value or self.placeholder or "no"
        box = "[x]" if shown.startswith("yes") else "[ ]"
        text = Text(f"{box} {shown}", ink.text if self.value else ink.muted)
        if self.has_focus:
            text.stylize("reverse", 1, 2)
        return text

    def watch_value(self) -> None:
        self.post_message(self.Changed())

    def on_click(self) -> None:
        self.action_turn()

    def action_put(self, text: str) -> None:
        self.put(text)

    def action_turn(self) -> None:
        order = ["", "no", "yes"] if self.placeholder.startswith("yes") else ["", "yes", "no"]
        self.put(dict(pairwise(order)).get(self.value, ""))


def _one_line(pasted: str) -> str:
    text = re.sub(r"\r\n?", "\n", pasted).strip("\n")
    text = re.sub(r"[ \t]*\\\n\s*", " ", text)
    return re.sub(r"(&&|\|\|?|;|\bdo|\bthen)?[ \t]*\n\s*", lambda m: f"{m[1] or ';'} ", text)
