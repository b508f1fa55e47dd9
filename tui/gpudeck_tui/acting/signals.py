"""The dialog that asks which signal to send."""

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from gpudeck.errors import BadValue
from gpudeck.signals import parse_signal
from gpudeck_tui.text import plain
from gpudeck_tui.widgets.inorder import InOrder

_HINT = "A job that does not handle the signal usually ends. Enter sends, Esc goes back."


class SignalDialog(ModalScreen[str | None], InOrder[str | None]):
    """Returns the signal's name, or None if the user goes back."""

    DEFAULT_CSS = """
    SignalDialog {
        align: center middle;
        & > Vertical {
            width: 68;
            max-width: 100%;
            height: auto;
            padding: 1 2;
            border: round $warning;
            background: $background;
        }
        #title { text-style: bold; }
        Input { margin: 1 0; }
        #hint { color: $text-muted; }
        #hint.error { color: $error; }
    }
    """
    BINDINGS = [Binding("escape", "dismiss(None)", "back")]

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static(plain(self._title), id="title")
            yield Input(placeholder="USR1, USR2, INT, HUP, STOP, CONT…", compact=True)
            yield Static(_HINT, id="hint")

    @on(Input.Submitted)
    def _send(self, event: Input.Submitted) -> None:
        try:
            name = parse_signal(event.value)
        except BadValue as error:
            self.query_one("#hint", Static).add_class("error").update(plain(f"{error}."))
        else:
            self.dismiss(name)
