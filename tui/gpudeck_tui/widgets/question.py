"""The question before a destructive action. Only `y`, or choosing Yes, says yes."""

from collections.abc import Sequence

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.widgets import Button, Static

from gpudeck_tui.text import plain
from gpudeck_tui.widgets.inorder import InOrder


class Question(ModalScreen[bool], InOrder[bool]):
    DEFAULT_CSS = """
    Question {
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
            "title": plain(title),
            "targets": Text("\n").join(targets),
            "effect": plain(effect),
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
