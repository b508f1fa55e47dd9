"""The ways to ask the user something: a confirmation, a signal's name, and a line of text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.geometry import Size
from textual.reactive import Reactive
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Button, Input, Label, Static

from gpudeck.errors import BadValue
from gpudeck.signals import parse_signal
from gpudeck_tui.text import literal_text
from gpudeck_tui.widgets.keys import SequentialKeyScreen

T = TypeVar("T")

_SIGNAL_HINT = (
    "A job usually ends if it does not handle the signal. Enter sends the signal; Esc goes back."
)


class ConfirmDialog(ModalScreen[bool], SequentialKeyScreen[bool]):
    """Asks before a destructive action. The only ways to confirm are `y` and the Yes button."""

    DEFAULT_CSS = """
    ConfirmDialog {
        align: center middle;
        & > Vertical {
            width: 68;
            max-width: 100%;
            height: auto;
            padding: 1 2;
            border: round $error;
            background: $background;
        }
        Static { margin-bottom: 1; }
        #title { text-style: bold; }
        #targets { text-wrap: nowrap; text-overflow: ellipsis; }
        #effect { color: $text-muted; }
        Horizontal { height: 1; align-horizontal: right; }
        Button { margin-left: 2; min-width: 11; background: $panel; text-style: none; }
        Button:focus { background: $primary; color: $background; text-style: bold; }
        Button:focus:ansi { text-style: bold reverse; }
    }
    """
    AUTO_FOCUS = "#no"
    BINDINGS = [
        Binding("y", "dismiss(True)", "yes"),
        Binding("n,escape,q", "dismiss(False)", "no"),
        Binding("left,right,h,l", "app.focus_next", show=False),
    ]

    def __init__(self, title: str, targets: Sequence[Text], effect: str) -> None:
        super().__init__()
        self._texts = {
            "title": literal_text(title),
            "targets": Text("\n").join(targets),
            "effect": literal_text(effect),
        }

    def compose(self) -> ComposeResult:
        with Vertical():
            yield from (Static(text, id=name) for name, text in self._texts.items() if text)
            with Horizontal():
                yield Button("y  Yes", id="yes", compact=True)
                yield Button("n  No", id="no", compact=True)

    @on(Button.Pressed)
    def _answer(self, event: Button.Pressed) -> None:
        if self.is_active:
            self.dismiss(event.button.id == "yes")


class InputDialog(ModalScreen[T | None], SequentialKeyScreen[T | None]):
    """A dialog with a `#title`, an input and a `#hint`, which stays open after an error."""

    DEFAULT_CSS = """
    InputDialog {
        align: center middle;
        & > Vertical {
            width: 72;
            max-width: 100%;
            height: auto;
            padding: 1 2;
            border: round $primary;
            background: $background;
        }
        #title { text-style: bold; }
        Input { margin: 1 0; }
        #hint { color: $text-muted; }
        #hint.error { color: $error; }
    }
    """
    BINDINGS = [Binding("escape", "dismiss(None)", "back")]

    def show_error(self, message: str) -> None:
        """Show in place of the hint why the input was not accepted."""
        self.query_one("#hint", Static).add_class("error").update(literal_text(message))


class SignalDialog(InputDialog[str]):
    """Asks which signal to send. Dismissed with its name, or with None if the user goes back."""

    DEFAULT_CSS = "SignalDialog > Vertical { width: 68; border: round $warning; }"

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static(literal_text(self._title), id="title")
            yield Input(placeholder="USR1, USR2, INT, HUP, STOP, CONT…", compact=True)
            yield Static(_SIGNAL_HINT, id="hint")

    @on(Input.Submitted)
    def _send(self, event: Input.Submitted) -> None:
        try:
            name = parse_signal(event.value)
        except BadValue as error:
            self.show_error(f"{error}.")
        else:
            self.dismiss(name)


@dataclass(frozen=True)
class PromptRequest:
    """What a pane wants typed into the prompt, and the callbacks that receive the text."""

    requester: Widget
    label: str
    example: str
    text: str
    changed: Callable[[str], object]
    accepted: Callable[[], object] = lambda: None


class Prompt(Horizontal):
    """The line in which a filter or a search is typed, shown in place of the key bar."""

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
        self._request: PromptRequest | None = None
        self._label = Label(id="label")
        self._field = _PromptInput(self)

    def compose(self) -> ComposeResult:
        yield self._label
        yield self._field
        yield Label("enter keep  esc clear")

    def open(self, request: PromptRequest) -> None:
        """Show the prompt and give it the focus."""
        self._label.update(f"{request.label} /")
        self._field.placeholder = request.example
        self._field.value = request.text
        self._field.action_end()
        self._request = request
        self.display = True
        self.screen.set_focus(self._field, scroll_visible=False)

    def report_change(self) -> None:
        if self._request:
            self._request.changed(self._field.value)

    def action_accept(self) -> None:
        request = self._close()
        if request:
            request.accepted()

    def action_clear(self) -> None:
        request = self._close()
        if request:
            request.changed("")

    def on_descendant_blur(self) -> None:
        if self.screen.focused not in (self._field, None):
            self._request = None
            self.display = False

    def _close(self) -> PromptRequest | None:
        request = self._request
        self._request = None
        if request:
            self.screen.set_focus(request.requester, scroll_visible=False)
        self.display = False
        return request


class _PromptInput(Input):
    """The prompt's input, which reports directly so that the next key meets the result."""

    # Its width is fixed, so a letter need not lay the whole screen out again.
    virtual_size = Reactive(Size(0, 0), layout=False)

    def __init__(self, prompt: Prompt) -> None:
        super().__init__(compact=True, select_on_focus=False, max_length=500)
        self._prompt = prompt
        self.cursor_blink = False

    def watch_value(self) -> None:
        self._prompt.report_change()

    async def action_submit(self) -> None:
        self._prompt.action_accept()
