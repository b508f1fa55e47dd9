"""The cockpit."""

import asyncio
import gc
import os
import sys
from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any

import textual.screen
from textual import events
from textual.app import App, SystemCommand
from textual.binding import Binding
from textual.screen import ModalScreen, Screen
from textual.theme import BUILTIN_THEMES

from gpudeck.ansi import strip_controls
from gpudeck.client.asynchronous import AsyncClient
from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck.models.job import Job
from gpudeck_tui.acting.orders import Orders
from gpudeck_tui.dashboard import Dashboard
from gpudeck_tui.endings import Endings
from gpudeck_tui.feed import Feed
from gpudeck_tui.preferences import load_preferences, save_preferences
from gpudeck_tui.queue.order import ORDERS
from gpudeck_tui.theme import DARK, LIGHT, PLAIN, THEMES, log_colours
from gpudeck_tui.widgets.inorder import InOrder

_CHANGING = ("new", "cancel", "rerun", "hold", "edit", "priority", "preempt", "drain")
_SAVE_EVERY_S = 10
_IN_OTHER_PANES = {
    "Drain a host or card: choose it, then press D": ("2",),
    "Switch the workers between full and compact": ("2", "v"),
    "Search the selected job's log": ("3", "slash"),
    "Wrap the log's long lines, or cut them": ("3", "w"),
}
_FILTERS = {"running": "state:running", "waiting": "state:queued,held", "failed": "state:failed"}


class Cockpit(App[None]):
    TITLE = "gpudeck"
    CSS_PATH = "cockpit.tcss"
    ALLOW_SELECT = False
    BINDINGS = [
        Binding("question_mark,f1", "help", "help", tooltip="Show the keys of this pane"),
        Binding("ctrl+p", "command_palette", "command palette", show=False, priority=True),
        Binding("ctrl+t", "switch_theme", show=False, tooltip="Switch between dark and light"),
        Binding("q", "quit", "quit", tooltip="Quit; jobs go on"),
    ]

    def __init__(self, feed: Feed, home: Home) -> None:
        no_colour = bool(os.environ.get("NO_COLOR"))
        super().__init__(ansi_color=no_colour or None)
        self.feed, self.home = feed, home
        self.preferences = load_preferences(home)
        self._saved = copy(self.preferences)
        self.orders = Orders(self, feed.client)
        Endings(self, feed, self.orders.cancelled)
        self.ansi_theme_dark, self.ansi_theme_light = log_colours(DARK), log_colours(LIGHT)
        for theme in THEMES.values():
            self.register_theme(theme)
        self.theme = PLAIN.name if no_colour else self.preferences.theme or _likely_theme()
        for name in BUILTIN_THEMES:
            self.unregister_theme(name)

    def get_default_screen(self) -> Dashboard:
        self.dashboard = Dashboard(self.feed, self.orders, self.preferences)
        return self.dashboard

    def on_mount(self) -> None:
        self.run_worker(self.feed.run())
        # A closed terminal gives no chance to save.
        self.set_interval(_SAVE_EVERY_S, self._keep_preferences)

    def on_unmount(self) -> None:
        self._keep_preferences()

    async def on_event(self, event: events.Event) -> None:
        is_new_key = isinstance(event, events.Key) and not event.is_forwarded
        screen = self.screen if is_new_key else None
        if isinstance(event, events.Key) and isinstance(screen, InOrder):
            self.app_focus = True
            if await screen.take_key(event):
                return
        await super().on_event(event)

    def notify(self, message: str, **options: Any) -> None:
        """Toasts quote users' text, so they are never markup."""
        options["markup"] = False
        super().notify(strip_controls(message), **options)

    async def open_form(self, *, rerun: Job | None = None, edit: Job | None = None) -> None:
        from gpudeck_tui.submit import SubmitScreen

        def closed(job_id: int | None) -> None:
            if job_id is not None:
                self.dashboard.reveal(job_id)

        await self.push_screen(SubmitScreen(self.feed, self.home, rerun=rerun, edit=edit), closed)

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        from gpudeck_tui.help import commands

        yield from commands(screen)
        if screen is self.dashboard:
            queue = self.dashboard.queue
            for order in ORDERS:
                yield SystemCommand(f"Sort by {order}", "", partial(queue.action_sort, order))
            for word, text in _FILTERS.items():
                yield SystemCommand(f"Show {word} jobs", "", partial(queue.set_filter, text))
            for title, keys in _IN_OTHER_PANES.items():
                if self._allows(title.lower()):
                    yield SystemCommand(title, "", partial(self._press, keys))

    async def action_help(self) -> None:
        from gpudeck_tui.help import HelpScreen

        if not isinstance(self.screen, ModalScreen):
            await self.push_screen(HelpScreen(self.screen, self._allows))

    async def action_quit(self) -> None:
        await self.orders.settle()
        self.exit()

    def action_help_quit(self) -> None:
        self.notify("Esc goes back, and ctrl+q quits. Jobs go on either way.")

    def action_switch_theme(self) -> None:
        if self.theme != PLAIN.name:
            self.preferences.theme = "light" if self.theme == "dark" else "dark"
            self.theme = self.preferences.theme

    def _press(self, keys: tuple[str, ...]) -> None:
        for key in keys:
            self.simulate_key(key)

    def _keep_preferences(self) -> None:
        if self.preferences != self._saved:
            self._saved = copy(self.preferences)
            save_preferences(self.home, self._saved)

    def _allows(self, action: str) -> bool:
        role = self.feed.caller.role
        return not action.startswith({"admin": (), "user": ("drain",)}.get(role, _CHANGING))


def run_cockpit(connection: Connection, home: Home) -> None:
    async def run() -> int | None:
        urls = ",".join(connection.urls)
        async with AsyncClient(urls, connection.token, ca_file=connection.ca_file) as client:
            app = Cockpit(Feed(client), home)
            await app.run_async()
            return app.return_code

    # What is loaded by now stays for good; scanning it again and again would delay keys.
    gc.freeze()
    gc.set_threshold(10_000)
    # Textual writes to the terminal from a thread, which would wait 5 ms for each of its turns.
    sys.setswitchinterval(0.001)
    # After a frame Textual waits up to two of its periods, and a key pressed then waits with it.
    if "TEXTUAL_FPS" not in os.environ:
        textual.screen.UPDATE_PERIOD = 1 / 240  # type: ignore[misc]
    if asyncio.run(run()):
        raise GpudeckError("The cockpit stopped on the fault above. Your jobs go on.")


def _likely_theme() -> str:
    """Some terminals name their background in COLORFGBG."""
    return "light" if os.environ.get("COLORFGBG", "").endswith((";7", ";15")) else "dark"
