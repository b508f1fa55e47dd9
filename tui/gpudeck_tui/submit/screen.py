"""The submit form, with the broker's preflight beside it."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, Horizontal
from textual.widgets import Input, Static

from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck.models.base import Problem
from gpudeck.models.job import Job
from gpudeck.submitting.shell import needs_shell
from gpudeck_tui.feed import Feed
from gpudeck_tui.job.page import Page
from gpudeck_tui.submit.fields import COMMAND, Texts, field_of
from gpudeck_tui.submit.form import Form
from gpudeck_tui.submit.hints import help_line, placeholders
from gpudeck_tui.submit.inputs import CommandField, SwitchField
from gpudeck_tui.submit.offers import KEYS
from gpudeck_tui.submit.sheet import Sheet
from gpudeck_tui.submit.verdict import Verdict, progress_lines, verdict_lines, welcome_lines
from gpudeck_tui.text import clip, plain
from gpudeck_tui.widgets.inorder import InOrder
from gpudeck_tui.widgets.keybar import KeyBar

_TYPING_PAUSE_S = 0.2
_CHECK_EVERY_S = 3.0
_TALL = 48
_LONGEST_SHOWN = 1000


class SubmitScreen(InOrder[int | None]):
    """Dismissed with the job's id, or with None."""

    HELP = (
        "The preflight asks the broker as you type; nothing is queued until you submit. The job "
        "gets this shell's folder and variables unless you say otherwise. A grey value applies "
        "while its field is empty, and → takes a grey completion."
    )
    CSS_PATH = "submit.tcss"
    AUTO_FOCUS = "CommandField"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-medium"), (170, "-wide")]
    BINDINGS = [
        Binding("ctrl+s", "send", "submit"),
        Binding("tab", "app.focus_next", "next"),
        Binding("shift+tab", "app.focus_previous", "previous", show=False),
        Binding("ctrl+o", "more", "more", tooltip="Show or hide the other options"),
        Binding("ctrl+y", "copy", "copy", tooltip="Copy the equal gpudeck command"),
        Binding("ctrl+n", "reset", "reset", tooltip="Put every field back as it was at first"),
        Binding("escape", "back", "back", tooltip="Close the form; what you typed is kept"),
        *(Binding(key, f"take({n})", "take an offer", show=False) for n, key in enumerate(KEYS)),
        # Some terminal multiplexers keep the function keys for themselves.
        Binding("ctrl+g", "take(0)", "take the first offer", show=False),
        # A letter typed into a switch by mistake must not end the cockpit.
        Binding("q", "app.bell", show=False, system=True),
    ]

    def __init__(
        self, feed: Feed, home: Home, *, rerun: Job | None = None, edit: Job | None = None
    ) -> None:
        super().__init__()
        self._feed = feed
        self._form = form = Form(feed, home, rerun, edit)
        self._command = CommandField(form.draft.texts.get("cmd", ""), form.history)
        self._box = Container(self._command, id="command")
        self._box.border_title = form.purpose.title
        self._help, self._equal = Static(id="help"), Static(id="equal")
        self._sheet = Sheet(form.draft.texts, form.purpose.left_out)
        self._page = Page(None, "Preflight")
        self._verdict = Verdict()
        self._names: dict[str, list[str]] = {}
        self._sending = False

    def compose(self) -> ComposeResult:
        yield self._box
        with Horizontal():
            yield self._sheet
            yield self._page
        yield self._help
        yield self._equal
        yield KeyBar()

    def on_mount(self) -> None:
        self._show(self._verdict)
        self._edited()
        self._load_choices()
        if self.app.size.height >= _TALL:
            self.call_after_refresh(self._sheet.open, True)

    def on_descendant_focus(self) -> None:
        # After a burst of keys these events arrive out of order.
        entries = self._sheet.entries.values()
        option = next((e.option for e in entries if e.field is self.focused), COMMAND)
        line = help_line(option, self._names.get(option.field, []))
        self._help.update(plain(line), layout=False)

    @on(Input.Changed)
    @on(SwitchField.Changed)
    def _edited(self) -> None:
        self._collect()
        self._equal.update(plain(clip(f"$ {self._form.equivalent() or '…'}", _LONGEST_SHOWN)))
        self._sheet.entries["cwd"].disabled = self._form.read().is_staged
        self._sheet.count_hidden()
        if not self._sending:
            self._page.tell("checking…" * self._form.has_command)
            self._keep_checking(_TYPING_PAUSE_S)

    def action_send(self) -> None:
        if not self._sending:
            self._sending = True
            self._collect()
            self._send()

    def action_back(self) -> None:
        self._collect()
        self._form.keep_draft()
        if self._sending:
            self.notify("Left before the broker answered; look for the job in the queue.")
        self.dismiss(None)

    async def action_more(self) -> None:
        await self._sheet.toggle()

    def action_copy(self) -> None:
        self._collect()
        if line := self._form.equivalent():
            self.app.copy_to_clipboard(line)
        self.notify("Copied the command." if line else "Mend the marked field first.")

    def action_reset(self) -> None:
        self._put(dict.fromkeys(self._collect(), "") | self._form.fresh_texts())
        self._command.focus()

    def action_take(self, number: int) -> None:
        for way in self._verdict.ways[number : number + 1]:
            self._form.remember(way)
            self._put(way.texts)
            self._verdict = replace(self._verdict, ways=())

    def _collect(self) -> Texts:
        self._form.draft.texts |= {"cmd": self._command.value, **self._sheet.texts()}
        return self._form.draft.texts

    def _put(self, texts: Texts) -> None:
        self._sheet.put(texts)
        if "cmd" in texts:
            self._command.put(texts["cmd"])
        self._edited()

    @work(exclusive=True)
    async def _keep_checking(self, pause_s: float) -> None:
        """Each edit cancels this and starts it anew, so that a stale reply is never shown."""
        await asyncio.sleep(pause_s)
        while True:
            self._show(await self._form.check())
            await asyncio.sleep(_CHECK_EVERY_S)

    @work(exclusive=True)
    async def _send(self) -> None:
        self._page.tell("submitting…")
        try:
            sent = await self._form.send(self._show_upload)
        except GpudeckError as error:
            self._sending = False
            await self._show_refusal(error)
        else:
            self.app.notify(sent.news, timeout=3)
            self.dismiss(sent.job_id)

    @work(group="choices")
    async def _load_choices(self) -> None:
        with suppress(GpudeckError):
            known = await self._feed.client.choices()
            self._names = {"host_pin": known.hosts, "requires.needs": known.tags}
            self._names |= {"project": known.projects, "profile": known.profiles}
        self._sheet.suggest(self._names)

    def _show_upload(self, sent: int, total: int) -> None:
        self._page.show(partial(progress_lines, sent, total))

    async def _show_refusal(self, error: GpudeckError) -> None:
        """It stays until the next edit: a preflight may not meet what the real submit met."""
        verdict = replace(self._form.verdict_on(error), refused=True)
        self._show(verdict)
        field = next(filter(None, (field_of(problem.field) for problem in verdict.errors)), None)
        if field and field in self._sheet.fields:
            await self._sheet.go_to(field)
        elif field:
            self._command.focus()

    def _note_command(self, problems: list[Problem]) -> None:
        faults = [problem.message for problem in problems if problem.severity == "error"]
        shell = "runs through a shell" * needs_shell(self._command.value)
        self._box.set_class(bool(faults), "-error")
        self._box.border_subtitle = plain(f"✗ {faults[0]}" if faults else shell)

    def _show(self, verdict: Verdict) -> None:
        self._verdict = verdict
        by_field = defaultdict(list)
        for problem in verdict.problems:
            by_field[field_of(problem.field)].append(problem)
        hints = {**placeholders(verdict.preflight), **self._form.purpose.kept}
        self._sheet.annotate(by_field, hints)
        self._note_command(by_field["cmd"])
        self._page.tell("")
        if verdict.problems or verdict.preflight:
            self._page.show(partial(verdict_lines, verdict, self._feed.now()))
        else:
            self._page.show(partial(welcome_lines, self._form.history))
