"""The keys that act on jobs."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from rich.segment import Segment
from rich.text import Text
from textual.binding import Binding

from gpudeck.errors import GpudeckError
from gpudeck.models.job import Job
from gpudeck.models.state import State
from gpudeck.submitting.shell import show_command
from gpudeck_tui.acting.signals import SignalDialog
from gpudeck_tui.acting.verbs import VERBS, Verb, naming
from gpudeck_tui.feed import Row
from gpudeck_tui.states import look
from gpudeck_tui.text import as_text, fit
from gpudeck_tui.theme import palette
from gpudeck_tui.widgets.inorder import InOrder
from gpudeck_tui.widgets.question import Question

if TYPE_CHECKING:
    from gpudeck_tui.app import Cockpit

_MOST_LISTED = 6
_PATIENCE_S = 5
_VERB_OF_ACTION = {"priority": "edit"}


class JobKeys(InOrder[None]):
    """A screen gives `targets`. A key is offered only where the token and the job allow it."""

    BINDINGS = [
        Binding("x", "cancel", "cancel", tooltip="Cancel, after a question"),
        Binding("r", "rerun", "rerun", tooltip="Run again, through the form"),
        Binding("p", "hold", "hold/release", tooltip="Hold what is queued, or release it"),
        Binding("E", "edit", "edit", tooltip="Edit a job, or extend a running one"),
        Binding("plus,equals_sign", "priority(1)", "sooner", show=False, tooltip="Raise priority"),
        Binding("minus", "priority(-1)", "later", show=False, tooltip="Lower priority"),
        Binding("P", "preempt", "preempt", tooltip="Preempt, after a question"),
        Binding("K", "signal", "signal", show=False, tooltip="Send a signal to a running job"),
    ]

    @property
    def cockpit(self) -> Cockpit:
        return cast("Cockpit", self.app)

    def targets(self) -> list[Row]:
        raise NotImplementedError

    def offers(self, verb: Verb) -> bool:
        return bool(verb.among(self.targets(), self.cockpit.feed.caller))

    def acted(self) -> None:
        """Called once an action has been sent."""

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "hold":
            return self.offers(VERBS["hold"]) or self.offers(VERBS["release"])
        verb = VERBS.get(_VERB_OF_ACTION.get(action, action))
        return self.offers(verb) if verb else True

    async def action_cancel(self) -> None:
        await self._ask(VERBS["cancel"], self._targets_of("cancel"))

    async def action_preempt(self) -> None:
        await self._ask(VERBS["preempt"], self._targets_of("preempt"))

    async def action_signal(self) -> None:
        ids = [row.id for row in self._targets_of("signal")]

        def chosen(name: str | None) -> None:
            if name:
                self.cockpit.orders.send_signal(ids, name)
                self.acted()

        if ids:
            await self.app.push_screen(SignalDialog(f"Send which signal to {naming(ids)}?"), chosen)

    def action_hold(self) -> None:
        verb = "hold" if self._targets_of("hold") else "release"
        if rows := self._targets_of(verb):
            self.cockpit.orders.act(VERBS[verb], rows)

    def action_priority(self, step: int) -> None:
        self.cockpit.orders.shift_priority(self._targets_of("edit"), step)

    async def action_rerun(self) -> None:
        rows = self._targets_of("rerun")
        if len(rows) == 1:
            await self._open_form(rows[0].id, "rerun")
            return
        bad = [row for row in rows if row.state.is_final and row.state is not State.COMPLETED]
        is_one_array = len({row.array_id or -row.id for row in rows}) == 1
        await self._ask(VERBS["rerun"], bad if bad and is_one_array else rows)

    async def action_edit(self) -> None:
        rows = self._targets_of("edit")
        if len(rows) == 1:
            await self._open_form(rows[0].id, "edit")
        else:
            self.notify("The form edits one job at a time; `gpudeck edit` takes several.")

    def action_copy_command(self) -> None:
        for row in self.targets()[:1]:
            self.run_worker(self._copy_command(row.id))

    async def _open_form(self, job_id: int, purpose: str) -> None:
        """Keys wait meanwhile: those typed ahead are meant for the form."""
        if job := await self._fetch(job_id):
            await self.cockpit.open_form(**{purpose: job})

    async def _copy_command(self, job_id: int) -> None:
        if job := await self._fetch(job_id):
            self.app.copy_to_clipboard(show_command(job.cmd))
            self.notify(f"Copied the command of job {job_id}.")

    async def _fetch(self, job_id: int) -> Job | None:
        try:
            return await asyncio.wait_for(self.cockpit.feed.client.job(job_id), _PATIENCE_S)
        except (GpudeckError, TimeoutError) as error:
            self.notify(str(error) or "The broker does not answer; try again.", severity="error")
            return None

    def _targets_of(self, verb: str) -> list[Row]:
        return VERBS[verb].among(self.targets(), self.cockpit.feed.caller)

    async def _ask(self, verb: Verb, rows: list[Row]) -> None:
        """The answer is for `rows`, whatever is under the cursor by then."""

        def answered(yes: bool | None) -> None:
            if yes:
                self.cockpit.orders.act(verb, rows)
                self.acted()

        if not rows:
            self.notify(f"That is only for your own {verb.only_for}.", severity="warning")
            return
        title = f"{verb.action.capitalize()} {naming([row.id for row in rows])}?"
        await self.app.push_screen(Question(title, self._list(rows), verb.effect or ""), answered)

    def _list(self, rows: Sequence[Row]) -> list[Text]:
        ink, listed = palette(self.app), rows[:_MOST_LISTED]
        id_width = max(len(str(row.id)) for row in listed)
        owner_width = min(16, max(len(row.owner) for row in listed))
        lines = []
        for row in listed:
            state = look(row.state, held=row.held, stopping=row.stopping)
            start = [
                Segment(f"{row.id:{id_width}}  ", ink.muted),
                Segment(fit(str(state), 12), state.style(ink)),
                Segment(f"{fit(row.owner, owner_width)}  ", ink.muted),
            ]
            lines.append(as_text([*start, Segment(row.name or row.command, ink.text)]))
        more = len(rows) - len(listed)
        return lines + [Text(f"and {more:,} more", ink.muted)] * (more > 0)
