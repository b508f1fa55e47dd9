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
from gpudeck_tui.submit.fields import COMMAND, FieldTexts, field_of, help_line, placeholders
from gpudeck_tui.submit.form import SubmitForm
from gpudeck_tui.submit.preflight import (
    FIX_KEYS,
    CheckResult,
    progress_lines,
    result_lines,
    welcome_lines,
)
from gpudeck_tui.submit.widgets import CommandField, OptionsPanel, SwitchField
from gpudeck_tui.text import clip, literal_text
from gpudeck_tui.widgets.keys import KeyBar, SequentialKeyScreen
from gpudeck_tui.widgets.pages import Page

_TYPING_PAUSE_S = 0.2
_CHECK_EVERY_S = 3.0
_TALL_TERMINAL_ROWS = 48
_MAX_COMMAND_WIDTH = 1000


class SubmitScreen(SequentialKeyScreen[int | None]):
    """The form that submits, reruns or edits a job, with the broker's preflight beside it.

    The screen is dismissed with the job's id, or with None if the user goes back.
    """

    HELP = (
        "The preflight checks the job with the broker as you type; nothing is queued until you "
        "submit. By default the job runs in this shell's folder, with its environment variables. A "
        "grey value is the default of an empty field, and → accepts a grey completion."
    )
    CSS_PATH = "submit.tcss"
    AUTO_FOCUS = "CommandField"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-medium"), (170, "-wide")]
    BINDINGS = [
        Binding("ctrl+s", "send", "submit"),
        Binding("tab", "app.focus_next", "next"),
        Binding("shift+tab", "app.focus_previous", "previous", show=False),
        Binding("ctrl+o", "more", "more", tooltip="Show or hide the other options"),
        Binding("ctrl+y", "copy", "copy", tooltip="Copy the equivalent gpudeck command"),
        Binding("ctrl+n", "reset", "reset", tooltip="Reset all the fields"),
        Binding("escape", "back", "back", tooltip="Close the form; what you typed is kept"),
        *(
            Binding(key, f"apply_fix({n})", "apply a suggested fix", show=False)
            for n, key in enumerate(FIX_KEYS)
        ),
        # Some terminal multiplexers keep the function keys for themselves.
        Binding("ctrl+g", "apply_fix(0)", "apply the first suggested fix", show=False),
        # A letter typed into a switch by mistake must not end the cockpit.
        Binding("q", "app.bell", show=False, system=True),
    ]

    def __init__(
        self,
        feed: Feed,
        home: Home,
        *,
        rerun: Job | None = None,
        edit: Job | None = None,
        shell: bool = False,
    ) -> None:
        super().__init__()
        self._feed = feed
        form = SubmitForm(feed, home, rerun, edit, shell=shell)
        self._form = form
        self._command = CommandField(form.draft.texts.get("cmd", ""), form.history)
        self._command_box = Container(self._command, id="command")
        self._command_box.border_title = form.mode.title
        self._help = Static(id="help")
        self._equivalent = Static(id="equal")
        self._options = OptionsPanel(form.draft.texts, form.mode.omitted_fields)
        self._preflight_page = Page(None, "Preflight")
        self._result = CheckResult()
        self._completions: dict[str, list[str]] = {}
        self._sending = False

    def compose(self) -> ComposeResult:
        yield self._command_box
        with Horizontal():
            yield self._options
            yield self._preflight_page
        yield self._help
        yield self._equivalent
        yield KeyBar()

    def on_mount(self) -> None:
        self._show(self._result)
        self._edited()
        self._load_choices()
        if self.app.size.height >= _TALL_TERMINAL_ROWS:
            self.call_after_refresh(self._options.open, True)

    def on_descendant_focus(self) -> None:
        """Show the help of the focused field."""
        # After a burst of keys these events arrive out of order.
        rows = self._options.rows.values()
        option = next((row.option for row in rows if row.field is self.focused), COMMAND)
        line = help_line(option, self._completions.get(option.field, []))
        self._help.update(literal_text(line), layout=False)

    @on(Input.Changed)
    @on(SwitchField.Changed)
    def _edited(self) -> None:
        """Update what depends on the fields, and ask for a preflight once typing pauses."""
        self._update_draft()
        command = self._form.equivalent_command() or "…"
        self._equivalent.update(literal_text(clip(f"$ {command}", _MAX_COMMAND_WIDTH)))
        self._options.rows["cwd"].disabled = self._form.parse().is_staged
        self._options.update_more_line()
        if not self._sending:
            self._preflight_page.set_status("checking…" if self._form.has_command else "")
            self._keep_checking(_TYPING_PAUSE_S)

    def action_send(self) -> None:
        if not self._sending:
            self._sending = True
            self._update_draft()
            self._send()

    def action_back(self) -> None:
        """Close the form, keeping its draft."""
        self._update_draft()
        self._form.keep_draft()
        if self._sending:
            self.notify("You left before the broker answered; check the queue for the job.")
        self.dismiss(None)

    async def action_more(self) -> None:
        await self._options.toggle()

    def action_copy(self) -> None:
        self._update_draft()
        line = self._form.equivalent_command()
        if line:
            self.app.copy_to_clipboard(line)
        self.notify("Copied the command." if line else "Fix the marked field first.")

    def action_reset(self) -> None:
        self._set_texts(dict.fromkeys(self._update_draft(), "") | self._form.initial_texts())
        self._command.focus()

    def action_apply_fix(self, number: int) -> None:
        """Put one of the suggested fixes into the fields."""
        if number < len(self._result.fixes):
            fix = self._result.fixes[number]
            self._form.remember_fix(fix)
            self._set_texts(fix.texts)
            self._result = replace(self._result, fixes=())

    def _update_draft(self) -> FieldTexts:
        """Copy the widgets' texts into the draft, and return them."""
        self._form.draft.texts |= {"cmd": self._command.value, **self._options.texts()}
        folder = self._form.follow_default_folder()
        self._options.set_texts(folder)
        self._form.draft.texts |= folder
        return self._form.draft.texts

    def _set_texts(self, texts: FieldTexts) -> None:
        self._options.set_texts(texts)
        if "cmd" in texts:
            self._command.set_text(texts["cmd"])
        self._edited()

    @work(exclusive=True)
    async def _keep_checking(self, pause_s: float) -> None:
        """Repeat the preflight. Each edit restarts this, so no stale reply is ever shown."""
        await asyncio.sleep(pause_s)
        while True:
            self._show(await self._form.check())
            await asyncio.sleep(_CHECK_EVERY_S)

    @work(exclusive=True)
    async def _send(self) -> None:
        self._preflight_page.set_status("submitting…")
        try:
            sent = await self._form.send(self._show_upload)
        except GpudeckError as error:
            self._sending = False
            await self._show_refusal(error)
        else:
            self.app.notify(sent.message, timeout=3)
            self.dismiss(sent.job_id)

    @work(group="choices")
    async def _load_choices(self) -> None:
        with suppress(GpudeckError):
            known = await self._feed.client.choices()
            self._completions = {"host_pin": known.hosts, "requires.needs": known.tags}
            self._completions["gpu_model"] = known.gpu_models
            self._completions["gpu_vendor"] = ["nvidia", "amd"]
            self._completions |= {"project": known.projects, "profile": known.profiles}
        self._options.suggest(self._completions)

    def _show_upload(self, sent: int, total: int) -> None:
        self._preflight_page.show(partial(progress_lines, sent, total))

    async def _show_refusal(self, error: GpudeckError) -> None:
        """Show why a submit was refused, and focus the first field at fault.

        The refusal stays until the next edit: a preflight may not meet what the real submit met.
        """
        result = replace(self._form.result_of_error(error), refused=True)
        self._show(result)
        field = next(filter(None, (field_of(problem.field) for problem in result.errors)), None)
        if field and field in self._options.fields:
            await self._options.go_to(field)
        elif field:
            self._command.focus()

    def _annotate_command(self, problems: list[Problem]) -> None:
        faults = [problem.message for problem in problems if problem.severity == "error"]
        shell = "runs through a shell" if needs_shell(self._command.value) else ""
        self._command_box.set_class(bool(faults), "-error")
        self._command_box.border_subtitle = literal_text(f"✗ {faults[0]}" if faults else shell)

    def _show(self, result: CheckResult) -> None:
        """Show a check's result: beside the form, and at each field that it concerns."""
        self._result = result
        by_field = defaultdict(list)
        for problem in result.problems:
            by_field[field_of(problem.field)].append(problem)
        hints = {**placeholders(result.preflight), **self._form.mode.placeholders}
        self._options.annotate(by_field, hints)
        self._annotate_command(by_field["cmd"])
        self._preflight_page.set_status("")
        if result.problems or result.preflight:
            self._preflight_page.show(partial(result_lines, result, self._feed.now()))
        else:
            self._preflight_page.show(partial(welcome_lines, self._form.history))
