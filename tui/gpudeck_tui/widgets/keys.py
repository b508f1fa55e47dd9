"""Keyboard support for every screen: handling keys in order, and the bar that lists the keys."""

from typing import TypeVar

from rich.segment import Segment
from textual import events
from textual.await_complete import AwaitComplete
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import Input

from gpudeck_tui.text import Line, width_of
from gpudeck_tui.widgets.canvas import LineCanvas

T = TypeVar("T")
_ALWAYS_SHOWN = ("help", "quit", "back")
_FIRST_ACTION = "new"
_GAP = 2


class SequentialKeyScreen(Screen[T]):
    """A screen whose keys take effect one after the other, however fast they come.

    Textual hands a key to the focused widget at once, and looks up its binding later. Over a slow
    link `/text` arrives in one piece, and the `x` would then cancel a job instead of going into the
    filter. The app therefore lets these screens finish each key before the next.
    """

    async def process_key(self, event: events.Key) -> bool:
        """Type a key into the focused input, or run its action. Return whether the key was used."""
        if isinstance(self.focused, Input) and event.is_printable and event.character:
            self.focused.replace(event.character, *self.focused.selection)
            return True
        active = self.active_bindings.get(event.key)
        return bool(active and await self.app.run_action(active.binding.action, active.node))

    def dismiss(self, result: T | None = None) -> AwaitComplete:
        """Close this screen once, with any screens over it.

        Textual closes whichever screen is on top. But a reply of the broker, or the message that
        follows Enter, can come after Esc has closed this screen, or after the help has covered it.
        """
        if self not in self.app.screen_stack:
            return AwaitComplete()
        while self.app.screen is not self:
            self.app.pop_screen()
        return super().dismiss(result)


class KeyBar(LineCanvas):
    """The bottom line, which lists the keys that work just now. A click acts as a key press.

    It shows the bindings that have `show`. Those for help, back and quit stand at the right, and
    are kept when the others do not all fit.
    """

    DEFAULT_CSS = "KeyBar { dock: bottom; height: 1; padding: 0 1; }"

    def __init__(self) -> None:
        super().__init__()
        self._click_spans: list[tuple[range, str]] = []

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.redraw())

    def draw(self, width: int, height: int) -> list[Line]:
        active = self.screen.active_bindings.values()
        by_action: dict[str, Binding] = {}
        for _, binding, enabled, _ in active:
            if binding.show and enabled:
                by_action.setdefault(binding.action, binding)
        always_shown = [b for b in by_action.values() if b.description.lower() in _ALWAYS_SHOWN]
        room = width + _GAP - sum(width_of(self._hint(binding)) for binding in always_shown)
        line: Line = []
        self._click_spans = []
        for binding in sorted(by_action.values(), key=lambda b: b.action != _FIRST_ACTION):
            if binding not in always_shown and width_of(line + self._hint(binding)) <= room:
                self._add(line, binding)
        line.append(Segment(" " * (room - width_of(line))))
        for binding in always_shown:
            self._add(line, binding)
        return [line]

    def on_click(self, event: events.Click) -> None:
        for span, key in self._click_spans:
            if event.x - self.gutter.left in span:
                self.app.simulate_key(key)

    def _add(self, line: Line, binding: Binding) -> None:
        start = width_of(line)
        line += self._hint(binding)
        self._click_spans.append((range(start, width_of(line) - _GAP), binding.key))

    def _hint(self, binding: Binding) -> Line:
        return [
            Segment(self.app.get_key_display(binding), self.palette.key),
            Segment(f" {binding.description}{' ' * _GAP}", self.palette.muted),
        ]
