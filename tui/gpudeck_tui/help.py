"""The help dialog and the command palette's entries, both made from the key bindings."""

from collections.abc import Callable, Iterator
from functools import partial
from math import ceil
from typing import Any

from rich.table import Table
from rich.text import Text
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.dom import DOMNode
from textual.screen import ModalScreen, Screen
from textual.widgets import Static

from gpudeck_tui.theme import current_palette


class HelpScreen(ModalScreen[None]):
    """A dialog that lists the keys of the focused pane and its screen, with the pane's `HELP`."""

    DEFAULT_CSS = """
    HelpScreen {
        align: center middle;
        VerticalScroll {
            width: 118;
            max-width: 100%;
            height: auto;
            max-height: 100%;
            padding: 0 1;
            border: round $border;
            border-title-style: bold;
            border-subtitle-color: $text-muted;
            background: $background;
            scrollbar-size-vertical: 1;
        }
    }
    """
    BINDINGS = [
        Binding("escape,q,question_mark,f1", "dismiss", "back"),
        Binding("j", "step(1)", show=False),
        Binding("k", "step(-1)", show=False),
    ]

    def __init__(self, screen: Screen[Any], is_allowed: Callable[[str], bool]) -> None:
        super().__init__()
        nodes = screen.focused.ancestors_with_self if screen.focused else [screen, screen.app]
        self._pane_heading = getattr(screen.focused, "heading", "")
        self._text = next((node.HELP for node in nodes if node.HELP), "")
        self._keys = _keys(screen, is_allowed)

    def compose(self) -> ComposeResult:
        with VerticalScroll() as box:
            box.border_title = f"Help: {self._pane_heading}" if self._pane_heading else "Help"
            box.border_subtitle = "esc back"
            yield Static(self._table(columns=2 if self.app.size.width >= 118 else 1))
            yield Static(Text(f"\n{self._text}" if self._text else ""))

    def action_step(self, lines: int) -> None:
        self.query_one(VerticalScroll).scroll_relative(y=lines, animate=False)

    def _table(self, columns: int) -> Table:
        palette = current_palette(self.app)
        table = Table.grid(padding=(0, 1), expand=True)
        for _ in range(columns):
            table.add_column(justify="right", style=palette.key, no_wrap=True)
            table.add_column(ratio=1)
        rows = ceil(len(self._keys) / columns)
        for row in range(rows):
            table.add_row(*(Text(cell) for pair in self._keys[row::rows] for cell in pair))
        return table


def palette_commands(screen: Screen[Any]) -> Iterator[SystemCommand]:
    """Yield a command palette entry for each key that works on `screen` just now."""
    app = screen.app
    seen = set()
    for node, binding, enabled, tooltip in screen.active_bindings.values():
        if enabled and tooltip and tooltip not in seen and binding.key != "ctrl+q":
            seen.add(tooltip)
            key = app.get_key_display(binding)
            yield SystemCommand(
                f"{tooltip}  ({key})", "", partial(_run_binding, app, binding, node)
            )


async def _run_binding(app: App[Any], binding: Binding, node: DOMNode) -> None:
    await app.run_action(binding.action, node)


def _keys(screen: Screen[Any], is_allowed: Callable[[str], bool]) -> list[tuple[str, str]]:
    """List each key and its description.

    The list includes keys that apply only to other jobs, but none that the token may not use.
    """
    nodes = screen.focused.ancestors_with_self if screen.focused else [screen, screen.app]
    keys_by_description: dict[str, list[str]] = {}
    for node in nodes:
        for binding in _own_bindings(node):
            description = binding.tooltip or binding.description.capitalize()
            key = screen.app.get_key_display(binding)
            if description and is_allowed(binding.action):
                keys = keys_by_description.setdefault(description, [])
                if key not in keys:
                    keys.append(key)
    return [(" ".join(keys[:2]), description) for description, keys in keys_by_description.items()]


def _own_bindings(node: DOMNode) -> Iterator[Binding]:
    """Yield the bindings that gpudeck defines on `node`, without Textual's many built-in ones."""
    for kind in type(node).__mro__:
        if kind.__module__.startswith("gpudeck"):
            yield from Binding.make_bindings(vars(kind).get("BINDINGS", ()))
