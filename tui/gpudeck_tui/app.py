"""The cockpit: the terminal application for watching the queue and acting on jobs."""

import asyncio
import os
from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any

from textual import events
from textual.app import App, SystemCommand
from textual.binding import Binding
from textual.screen import ModalScreen, Screen
from textual.theme import BUILTIN_THEMES

from gpudeck.ansi import strip_controls
from gpudeck.client.asynchronous import AsyncClient, connection_of
from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck.models.job import Job
from gpudeck_tui.actions import JOB_ACTIONS, ActionSender
from gpudeck_tui.dashboard.queue_model import SORT_ORDERS
from gpudeck_tui.dashboard.screen import Dashboard
from gpudeck_tui.feed import Feed
from gpudeck_tui.notifications import JobEndNotifier
from gpudeck_tui.preferences import load_preferences, save_preferences
from gpudeck_tui.theme import DARK, LIGHT, PLAIN, THEMES, log_colours
from gpudeck_tui.widgets.keys import SequentialKeyScreen

_SAVE_INTERVAL_S = 10
_ADMIN_ACTIONS = ("drain", "plan_maintenance")
# The beginnings of the action names that the help and the command palette hide from each role.
_HIDDEN_FROM_ROLE = {
    "admin": (),
    "user": _ADMIN_ACTIONS,
    "viewer": (*_ADMIN_ACTIONS, *JOB_ACTIONS, "new", "priority", "enter"),
}
# Palette commands that belong to a pane without the focus, as the keys that reach them.
_OTHER_PANE_COMMANDS = {
    "Drain a host or GPU: select it, then press D": ("2",),
    "Switch the workers between full and compact view": ("2", "v"),
    "Search the selected job's log": ("3", "slash"),
    "Turn the log's line wrapping on or off": ("3", "w"),
}
_PRESET_FILTERS = {
    "running": "state:running",
    "waiting": "state:queued,held",
    "failed": "state:failed",
}


class Cockpit(App[None]):
    """The Textual application, which owns the feed and the preferences and opens the screens.

    No screen imports this module or opens another screen itself. A screen is given what it needs
    when it is constructed, and navigates by running one of the `app.open_*` actions. An action is
    awaited, unlike a message, so keys that were typed ahead reach the new screen.

    Each screen is imported when it is first opened, which keeps the start-up short.
    """

    TITLE = "gpudeck"
    CSS_PATH = "cockpit.tcss"
    ALLOW_SELECT = False
    BINDINGS = [
        Binding("question_mark,f1", "help", "help", tooltip="Show the keys of this pane"),
        Binding("ctrl+p", "command_palette", "command palette", show=False, priority=True),
        Binding("ctrl+t", "switch_theme", show=False, tooltip="Switch between dark and light"),
        Binding("q", "quit", "quit", tooltip="Quit (jobs keep running)"),
    ]

    def __init__(self, feed: Feed, home: Home) -> None:
        no_colour = bool(os.environ.get("NO_COLOR"))
        super().__init__(ansi_color=no_colour or None)
        self.feed = feed
        self.home = home
        self.preferences = load_preferences(home)
        self._saved_preferences = copy(self.preferences)
        self.sender = ActionSender(self, feed.client)
        feed.subscribe(JobEndNotifier(self, feed, self.sender.cancelled).collect)
        self.ansi_theme_dark = log_colours(DARK)
        self.ansi_theme_light = log_colours(LIGHT)
        for theme in THEMES.values():
            self.register_theme(theme)
        chosen_theme = self.preferences.theme or _guess_theme()
        self.theme = PLAIN.name if no_colour else chosen_theme
        for name in BUILTIN_THEMES:
            self.unregister_theme(name)

    def get_default_screen(self) -> Dashboard:
        self.dashboard = Dashboard(self.feed, self.sender, self.preferences)
        return self.dashboard

    def on_mount(self) -> None:
        self.run_worker(self.feed.run())
        # A closed terminal gives no chance to save.
        self.set_interval(_SAVE_INTERVAL_S, self._save_changed_preferences)

    def on_unmount(self) -> None:
        self._save_changed_preferences()

    async def on_event(self, event: events.Event) -> None:
        """Let a `SequentialKeyScreen` finish each key before Textual reads the next one."""
        if isinstance(event, events.Key) and not event.is_forwarded:
            screen = self.screen
            if isinstance(screen, SequentialKeyScreen):
                self.app_focus = True
                if await screen.process_key(event):
                    return
        await super().on_event(event)

    def notify(self, message: str, **options: Any) -> None:
        """Show a toast. Toasts quote users' text, so the message is never read as markup."""
        options["markup"] = False
        super().notify(strip_controls(message), **options)

    async def action_open_job(self, job_id: int, tab: str | None = None) -> None:
        from gpudeck_tui.job.screen import JobScreen

        await self.push_screen(JobScreen(self.feed, self.sender, job_id, tab=tab))

    async def action_open_leaderboard(self, array_id: int) -> None:
        from gpudeck_tui.experiments.screen import LeaderboardScreen

        await self.push_screen(LeaderboardScreen(self.feed, self.sender, array_id=array_id))

    async def action_open_comparison(self, job_ids: list[int]) -> None:
        from gpudeck_tui.experiments.screen import LeaderboardScreen

        await self.push_screen(LeaderboardScreen(self.feed, self.sender, job_ids=job_ids))

    async def action_open_log(self, job_id: int) -> None:
        from gpudeck_tui.logs.screen import LogScreen

        await self.push_screen(LogScreen(self.feed, self.sender, self.preferences, job_id))

    async def action_open_worker(self, host: str) -> None:
        from gpudeck_tui.worker.screen import WorkerScreen

        await self.push_screen(WorkerScreen(self.feed, host))

    async def action_open_timeline(self, job_id: int | None) -> None:
        from gpudeck_tui.timeline.screen import TimelineScreen

        await self.push_screen(TimelineScreen(self.feed, job_id=job_id))

    async def action_open_rerun_form(self, job_id: int) -> None:
        job = await self.sender.fetch_job(job_id)
        if job:
            await self.action_open_form(rerun=job)

    async def action_open_edit_form(self, job_id: int) -> None:
        job = await self.sender.fetch_job(job_id)
        if job:
            await self.action_open_form(edit=job)

    async def action_open_form(self, rerun: Job | None = None, edit: Job | None = None) -> None:
        """Open the submit form, and afterwards put the queue's cursor on the submitted job."""
        from gpudeck_tui.submit.screen import SubmitScreen

        def closed(job_id: int | None) -> None:
            if job_id is not None:
                self.dashboard.reveal(job_id)

        await self.push_screen(SubmitScreen(self.feed, self.home, rerun=rerun, edit=edit), closed)

    async def action_open_shell_form(self) -> None:
        """Open the submit form for a shell, and afterwards attach to that shell."""
        from gpudeck_tui.submit.screen import SubmitScreen

        def closed(job_id: int | None) -> None:
            if job_id is not None:
                self.dashboard.reveal(job_id)
                self.call_after_refresh(self.action_open_attach, job_id)

        await self.push_screen(SubmitScreen(self.feed, self.home, shell=True), closed)

    def action_open_attach(self, job_id: int) -> None:
        banner = f"Attaching to job {job_id}; Ctrl+] then d returns to the cockpit."
        self._run_in_terminal(banner, "attach", str(job_id))

    def action_open_exec(self, job_id: int) -> None:
        banner = f"A shell inside job {job_id}; `exit` returns to the cockpit."
        self._run_in_terminal(banner, "exec", str(job_id))

    async def action_open_stacks(self, job_id: int) -> None:
        from gpudeck_tui.job.stacks import StackScreen

        await self.push_screen(StackScreen(self.feed, job_id))

    def _run_in_terminal(self, banner: str, *words: str) -> None:
        from gpudeck_tui.terminal import run_in_terminal

        run_in_terminal(self, connection_of(self.feed.client), banner, *words)

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        """List what the command palette offers on `screen`."""
        from gpudeck_tui.help import palette_commands

        yield from palette_commands(screen)
        if screen is self.dashboard:
            queue = self.dashboard.queue
            for order in SORT_ORDERS:
                yield SystemCommand(f"Sort by {order}", "", partial(queue.action_sort, order))
            for word, text in _PRESET_FILTERS.items():
                yield SystemCommand(f"Show {word} jobs", "", partial(queue.set_filter, text))
            if self.feed.caller.role != "viewer":
                yield SystemCommand("Notify me when my jobs end", "", self._open_notify_dialog)
            for title, keys in _OTHER_PANE_COMMANDS.items():
                if self._is_allowed(title.lower()):
                    yield SystemCommand(title, "", partial(self._simulate_keys, keys))

    async def action_help(self) -> None:
        from gpudeck_tui.help import HelpScreen

        if not isinstance(self.screen, ModalScreen):
            await self.push_screen(HelpScreen(self.screen, self._is_allowed))

    async def action_quit(self) -> None:
        await self.sender.flush()
        self.exit()

    def action_help_quit(self) -> None:
        """Answer ctrl+c on a screen where that key does not quit."""
        self.notify("Press Esc to go back, or ctrl+q to quit. Jobs keep running either way.")

    def action_switch_theme(self) -> None:
        if self.theme != PLAIN.name:
            self.preferences.theme = "light" if self.theme == "dark" else "dark"
            self.theme = self.preferences.theme

    async def _open_notify_dialog(self) -> None:
        from gpudeck_tui.notify_dialog import NotifyDialog

        try:
            target = await self.feed.client.notify_target()
        except GpudeckError as error:
            self.notify(str(error), severity="error")
        else:
            await self.push_screen(NotifyDialog(self.feed.client, target))

    def _simulate_keys(self, keys: tuple[str, ...]) -> None:
        for key in keys:
            self.simulate_key(key)

    def _save_changed_preferences(self) -> None:
        if self.preferences != self._saved_preferences:
            self._saved_preferences = copy(self.preferences)
            save_preferences(self.home, self._saved_preferences)

    def _is_allowed(self, action: str) -> bool:
        return not action.removeprefix("screen.").startswith(
            _HIDDEN_FROM_ROLE[self.feed.caller.role]
        )


def run_cockpit(connection: Connection, home: Home) -> None:
    """Run the cockpit in this terminal until the user quits."""

    async def run() -> int | None:
        urls = ",".join(connection.urls)
        async with AsyncClient(urls, connection.token, ca_file=connection.ca_file) as client:
            app = Cockpit(Feed(client), home)
            await app.run_async()
            return app.return_code

    if asyncio.run(run()):
        raise GpudeckError(
            "The cockpit stopped because of the error above. Your jobs keep running."
        )


def _guess_theme() -> str:
    """Guess the theme from COLORFGBG, in which some terminals name their background."""
    return "light" if os.environ.get("COLORFGBG", "").endswith((";7", ";15")) else "dark"
