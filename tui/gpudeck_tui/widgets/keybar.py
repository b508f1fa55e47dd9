"""The bottom line: the keys that work just now. Clicking one presses it."""

from rich.segment import Segment
from textual import events
from textual.binding import Binding

from gpudeck_tui.text import Line, width_of
from gpudeck_tui.widgets.canvas import Canvas

_ALWAYS = ("help", "quit", "back")
_FIRST = "new"
_GAP = 2


class KeyBar(Canvas):
    """Shows the bindings that have `show`; those for help, back and quit are the last to go."""

    DEFAULT_CSS = "KeyBar { dock: bottom; height: 1; padding: 0 1; }"

    def __init__(self) -> None:
        super().__init__()
        self._spans: list[tuple[range, str]] = []

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.redraw())

    def draw(self, width: int, height: int) -> list[Line]:
        active = self.screen.active_bindings.values()
        by_action: dict[str, Binding] = {}
        for _, binding, enabled, _ in active:
            if binding.show and enabled:
                by_action.setdefault(binding.action, binding)
        last = [b for b in by_action.values() if b.description.lower() in _ALWAYS]
        room = width + _GAP - sum(width_of(self._hint(binding)) for binding in last)
        line: Line = []
        self._spans = []
        for binding in sorted(by_action.values(), key=lambda b: b.action != _FIRST):
            if binding not in last and width_of(line + self._hint(binding)) <= room:
                self._add(line, binding)
        line.append(Segment(" " * (room - width_of(line))))
        for binding in last:
            self._add(line, binding)
        return [line]

    def on_click(self, event: events.Click) -> None:
        for span, key in self._spans:
            if event.x - self.gutter.left in span:
                self.app.simulate_key(key)

    def _add(self, line: Line, binding: Binding) -> None:
        start = width_of(line)
        line += self._hint(binding)
        self._spans.append((range(start, width_of(line) - _GAP), binding.key))

    def _hint(self, binding: Binding) -> Line:
        return [
            Segment(self.app.get_key_display(binding), self.palette.key),
            Segment(f" {binding.description}{' ' * _GAP}", self.palette.muted),
        ]
