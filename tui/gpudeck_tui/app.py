"""The cockpit."""

import os
from typing import Any

from textual.app import App
from textual.binding import Binding
from textual.theme import BUILTIN_THEMES

from gpudeck.drawn import strip_controls
from gpudeck.home import Home
from gpudeck_tui.feed import Feed
from gpudeck_tui.theme import PLAIN, THEMES


class Cockpit(App[None]):
    TITLE = "gpudeck"
    BINDINGS = [Binding("q", "quit", "quit")]

    def __init__(self, feed: Feed, home: Home) -> None:
        no_colour = bool(os.environ.get("NO_COLOR"))
        super().__init__(ansi_color=no_colour or None)
        self.feed, self.home = feed, home
        for theme in THEMES.values():
            self.register_theme(theme)
        self.theme = PLAIN.name if no_colour else "dark"
        for name in BUILTIN_THEMES:
            self.unregister_theme(name)

    def on_mount(self) -> None:
        self.run_worker(self.feed.run())

    def notify(self, message: str, **options: Any) -> None:  # type: ignore[override]
        """Toasts quote users' text, so they are never markup."""
        super().notify(strip_controls(message), **options | {"markup": False})
