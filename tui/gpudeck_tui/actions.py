"""What the user can do to jobs: the actions, the keys that start them, and sending them."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from rich.segment import Segment
from rich.text import Text
from textual.app import App
from textual.binding import Binding

from gpudeck.ansi import one_line
from gpudeck.client.asynchronous import AsyncClient
from gpudeck.display import sweep_text
from gpudeck.errors import GpudeckError
from gpudeck.models.access import Caller
from gpudeck.models.actions import Action, Outcome
from gpudeck.models.job import Job
from gpudeck.models.state import UNSUCCESSFUL_STATES, State
from gpudeck.submitting.shell import show_command
from gpudeck.units import plural
from gpudeck_tui.feed import CachedRow, Feed
from gpudeck_tui.text import as_text, fit, number_ranges, place_text
from gpudeck_tui.theme import current_palette, state_style
from gpudeck_tui.widgets.dialogs import ConfirmDialog, SignalDialog
from gpudeck_tui.widgets.keys import SequentialKeyScreen

_MAX_RANGES_NAMED = 6
_MAX_JOBS_LISTED = 6
# Keys whose Textual action is not named after the `JobAction` that decides whether they work.
_ACTION_ALIASES = {"priority": "edit"}
_BROKER_TIMEOUT_S = 5
EXEC_TOOLTIP = "Open a shell inside the running job"
STACKS_TOOLTIP = "Show the running job's Python stacks"


@dataclass(frozen=True)
class JobAction:
    """Something that the user can do to jobs, with its wording and the jobs that it suits.

    This only decides what the screen offers. The broker checks every request itself.
    """

    name: Action
    applies: Callable[[CachedRow], bool]
    eligible_text: str
    """Names the jobs that the action applies to, for when none of the targets is one."""
    past_tense: str
    effect: str | None = None
    """The consequence, which the question states. An action without one needs no question."""
    applies_for_admin: Callable[[CachedRow], bool] | None = None
    """Takes the place of `applies` for an admin, who may do more."""

    def eligible(self, rows: Sequence[CachedRow], caller: Caller) -> list[CachedRow]:
        """Return the rows that this action applies to and that `caller` may change."""
        applies = (self.applies_for_admin if caller.role == "admin" else None) or self.applies
        return [row for row in rows if applies(row) and caller.may_change(row.owner)]


def _is_queued(row: CachedRow) -> bool:
    return row.state is State.QUEUED


JOB_ACTIONS = {
    "cancel": JobAction(
        "cancel",
        lambda row: not row.state.is_final or row.state is State.ORPHANED,
        "jobs that have not ended",
        "Cancelled",
        "A running job gets SIGTERM, and SIGKILL when its grace time is over.",
    ),
    "preempt": JobAction(
        "preempt",
        lambda row: row.is_active and row.preemptible,
        "running jobs that were submitted as preemptible",
        "Preempted",
        "A preempted job gets SIGTERM and its grace time to save. It is then queued again with "
        "the same id, unless it was submitted with --no-requeue.",
        applies_for_admin=lambda row: row.is_active,
    ),
    "requeue": JobAction(
        "requeue",
        lambda row: row.is_active,
        "running jobs",
        "Requeued",
        "A requeued job gets SIGTERM and its grace time to save. It is then queued again with the "
        "same id, behind the jobs that are already waiting.",
    ),
    "hold": JobAction("hold", lambda row: _is_queued(row) and not row.held, "queued jobs", "Held"),
    "release": JobAction(
        "release", lambda row: _is_queued(row) and row.held, "held jobs", "Released"
    ),
    "edit": JobAction(
        "edit", lambda row: not row.state.is_final, "jobs that have not ended", "Edited"
    ),
    "signal": JobAction("signal", lambda row: row.state is State.RUNNING, "running jobs", "Sent"),
    "rerun": JobAction(
        "rerun",
        lambda row: True,
        "jobs",
        "Queued",
        "Each job is submitted again as a new job, with the same options.",
    ),
}


def jobs_text(ids: Sequence[int]) -> str:
    """Name some jobs, as `job 7` or `4 jobs (3-5, 9)`."""
    if len(ids) == 1:
        return f"job {ids[0]}"
    named = number_ranges(ids)
    more = ", …" if len(named) > _MAX_RANGES_NAMED else ""
    return f"{plural(len(ids), 'job')} ({', '.join(named[:_MAX_RANGES_NAMED])}{more})"


def _job_text(row: CachedRow) -> str:
    """Name a job in a question. Sweep values go before a command, whose end may be cut off."""
    if row.name or not row.sweep_values:
        return row.label if row.name else row.command
    return f"{one_line(sweep_text(row.sweep_values))}  {row.command}"


class JobActionScreen(SequentialKeyScreen[None]):
    """A screen with the keys that act on jobs. A subclass says which jobs, in `targets`.

    A key is offered only where the token and the state of some target allow its action.
    """

    BINDINGS = [
        Binding("x", "cancel", "cancel", tooltip="Cancel the job (asks first)"),
        Binding("r", "rerun", "rerun", tooltip="Rerun the job (opens the form)"),
        Binding("p", "hold", "hold/release", tooltip="Hold or release a queued job"),
        Binding("E", "edit", "edit", tooltip="Edit a job, or extend a running one"),
        Binding("plus,equals_sign", "priority(1)", "sooner", show=False, tooltip="Raise priority"),
        Binding("minus", "priority(-1)", "later", show=False, tooltip="Lower priority"),
        Binding("P", "preempt", "preempt", show=False, tooltip="Preempt the job (asks first)"),
        Binding("R", "requeue", "requeue", show=False, tooltip="Requeue the job (asks first)"),
        Binding("K", "signal", "signal", show=False, tooltip="Send a signal to a running job"),
        Binding("o", "enter('attach')", "attach", tooltip="Attach to the job's terminal"),
        Binding("exclamation_mark", "enter('exec')", "exec", show=False, tooltip=EXEC_TOOLTIP),
        Binding("W", "enter('stacks')", "stacks", show=False, tooltip=STACKS_TOOLTIP),
    ]

    def __init__(self, feed: Feed, sender: ActionSender) -> None:
        super().__init__()
        self._feed = feed
        self._sender = sender

    def targets(self) -> list[CachedRow]:
        """Return the jobs that an action would be for just now."""
        raise NotImplementedError

    def can_offer(self, job_action: JobAction) -> bool:
        """Say whether an action applies to any of the targets."""
        return bool(job_action.eligible(self.targets(), self._feed.caller))

    def after_action(self) -> None:
        """React to an action that the user has confirmed. A subclass may clear its marks here."""

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "enter":
            return self._job_to_enter(str(parameters[0])) is not None
        if action == "hold":
            return self.can_offer(JOB_ACTIONS["hold"]) or self.can_offer(JOB_ACTIONS["release"])
        job_action = JOB_ACTIONS.get(_ACTION_ALIASES.get(action, action))
        return self.can_offer(job_action) if job_action else True

    def selected(self) -> CachedRow | None:
        """Return the one job that a key for a single job would be for."""
        rows = self.targets()
        return rows[0] if len(rows) == 1 else None

    async def action_enter(self, way: str) -> None:
        """Attach to the selected job, open a shell inside it, or show its stacks."""
        row = self._job_to_enter(way)
        if row:
            await self.run_action(f"app.open_{way}({row.id})")

    def _job_to_enter(self, way: str) -> CachedRow | None:
        row = self.selected()
        if not (row and self._feed.caller.may_change(row.owner)):
            return None
        if way == "attach":  # which waits for a job that has yet to start
            return row if row.tty and not row.state.is_final else None
        return row if row.state is State.RUNNING else None

    async def action_cancel(self) -> None:
        await self._confirm_and_send(JOB_ACTIONS["cancel"], self._targets_of("cancel"))

    async def action_preempt(self) -> None:
        await self._confirm_and_send(JOB_ACTIONS["preempt"], self._targets_of("preempt"))

    async def action_requeue(self) -> None:
        await self._confirm_and_send(JOB_ACTIONS["requeue"], self._targets_of("requeue"))

    async def action_signal(self) -> None:
        ids = [row.id for row in self._targets_of("signal")]

        def chosen(name: str | None) -> None:
            if name:
                self._sender.send_signal(ids, name)
                self.after_action()

        if ids:
            await self.app.push_screen(
                SignalDialog(f"Send which signal to {jobs_text(ids)}?"), chosen
            )

    def action_hold(self) -> None:
        """Hold the queued targets, or release them if all are held."""
        name = "hold" if self._targets_of("hold") else "release"
        rows = self._targets_of(name)
        if rows:
            self._sender.send(JOB_ACTIONS[name], rows)

    def action_priority(self, step: int) -> None:
        self._sender.shift_priority(self._targets_of("edit"), step)

    async def action_rerun(self) -> None:
        """Rerun one job through the form, or several after a question.

        Of an array, only the failed members are rerun if there are any, or else the cancelled ones.
        """
        rows = self._targets_of("rerun")
        if len(rows) == 1:
            await self.run_action(f"app.open_rerun_form({rows[0].id})")
            return
        unsuccessful = [row for row in rows if row.state in UNSUCCESSFUL_STATES]
        failed = [row for row in unsuccessful if row.state is not State.CANCELLED]
        # By index, since a member's rerun keeps that but is outside the array.
        are_members = all(row.array_index is not None for row in rows)
        if unsuccessful and are_members:
            rows = failed or unsuccessful
        await self._confirm_and_send(JOB_ACTIONS["rerun"], rows)

    async def action_edit(self) -> None:
        rows = self._targets_of("edit")
        if len(rows) == 1:
            await self.run_action(f"app.open_edit_form({rows[0].id})")
        else:
            self.notify("The form edits one job at a time; `gpudeck edit` takes several.")

    def action_copy_command(self) -> None:
        rows = self.targets()
        if rows:
            self.run_worker(self._copy_command(rows[0].id))

    async def _copy_command(self, job_id: int) -> None:
        job = await self._sender.fetch_job(job_id)
        if job:
            self.app.copy_to_clipboard(show_command(job.cmd))
            self.notify(f"Copied the command of job {job_id}.")

    def _targets_of(self, name: str) -> list[CachedRow]:
        return JOB_ACTIONS[name].eligible(self.targets(), self._feed.caller)

    async def _confirm_and_send(self, job_action: JobAction, rows: list[CachedRow]) -> None:
        """Ask before acting. The answer is for `rows`, whatever is under the cursor by then."""

        def answered(yes: bool | None) -> None:
            if yes:
                self._sender.send(job_action, rows)
                self.after_action()

        if not rows:
            self.notify(
                f"This action applies only to your own {job_action.eligible_text}.",
                severity="warning",
            )
            return
        title = f"{job_action.name.capitalize()} {jobs_text([row.id for row in rows])}?"
        await self.app.push_screen(
            ConfirmDialog(title, self._describe_jobs(rows), job_action.effect or ""), answered
        )

    def _describe_jobs(self, rows: Sequence[CachedRow]) -> list[Text]:
        """Describe the first few jobs, a line each, for the question."""
        palette = current_palette(self.app)
        listed = rows[:_MAX_JOBS_LISTED]
        id_width = max(len(str(row.id)) for row in listed)
        owner_width = min(16, max(len(row.owner) for row in listed))
        lines = []
        for row in listed:
            state = state_style(row.state, held=row.held, stopping=row.stopping)
            start = [
                Segment(f"{row.id:{id_width}}  ", palette.muted),
                Segment(fit(str(state), 12), state.style(palette)),
                Segment(f"{fit(row.owner, owner_width)}  ", palette.muted),
            ]
            lines.append(as_text([*start, Segment(_job_text(row), palette.text)]))
        more = len(rows) - len(listed)
        if more:
            lines.append(Text(f"and {more:,} more", palette.muted))
        return lines


class ActionSender:
    """Sends the user's actions to the broker, and reports each result in a toast.

    Actions are sent in the background, so that keys are still answered, and one at a time, so that
    they take effect in the order of the keys.
    """

    def __init__(self, app: App[Any], client: AsyncClient) -> None:
        self.cancelled: set[int] = set()
        """The jobs cancelled from this cockpit, whose end needs no toast."""
        self._app = app
        self._client = client
        self._lock = asyncio.Lock()
        self._pending: set[asyncio.Task[None]] = set()

    def send(self, job_action: JobAction, rows: Sequence[CachedRow]) -> None:
        """Apply an action to some jobs, in one request."""
        ids = [row.id for row in rows]
        if job_action.name == "cancel":
            self.cancelled.update(ids)
        self._enqueue(self._send_bulk(job_action, ids))

    def shift_priority(self, rows: Sequence[CachedRow], step: int) -> None:
        """Change each job's priority by `step`, with one request for jobs that are alike."""
        ids_by_delta = defaultdict(list)
        for row in rows:
            ids_by_delta[row.priority_delta].append(row.id)
        self._enqueue(self._send_priority(list(ids_by_delta.values()), step))

    def send_signal(self, ids: Sequence[int], name: str) -> None:
        self._enqueue(self._send_signal(ids, name))

    def set_draining(self, host: str, card: int | None, draining: bool) -> None:
        self._enqueue(self._send_drain(host, card, draining))

    async def fetch_job(self, job_id: int) -> Job | None:
        """Return a job in full; or, if the broker does not answer, show a toast and return None."""
        try:
            return await asyncio.wait_for(self._client.job(job_id), _BROKER_TIMEOUT_S)
        except (GpudeckError, TimeoutError) as error:
            message = str(error) or "The broker does not answer; try again."
            self._app.notify(message, severity="error")
            return None

    async def flush(self) -> None:
        """Wait for the actions that are still being sent, so that `x y q` cancels the job."""
        if self._pending:
            await asyncio.wait(self._pending, timeout=_BROKER_TIMEOUT_S)

    def _enqueue(self, request: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(self._run_in_order(request))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)

    async def _run_in_order(self, request: Awaitable[None]) -> None:
        try:
            async with self._lock:
                await request
        except GpudeckError as error:
            self._app.notify(str(error), severity="error")

    async def _send_bulk(self, job_action: JobAction, ids: list[int]) -> None:
        outcome = await self._client.bulk(job_action.name, number_ranges(ids))
        if outcome.job_ids:
            self._app.notify(f"{job_action.past_tense} {jobs_text(outcome.job_ids)}.")
        self._report_skipped(outcome)

    async def _send_priority(self, groups: list[list[int]], step: int) -> None:
        for ids in groups:
            # The rows on screen lag behind a key that is pressed several times.
            delta = (await self._client.job(ids[0])).priority_delta + step
            changes = {"priority_delta": delta}
            self._report_skipped(
                await self._client.bulk("edit", number_ranges(ids), changes=changes)
            )

    async def _send_signal(self, ids: Sequence[int], name: str) -> None:
        outcome = await self._client.bulk("signal", number_ranges(ids), signal=name)
        if outcome.job_ids:
            self._app.notify(f"Sent SIG{name} to {jobs_text(outcome.job_ids)}.")
        self._report_skipped(outcome)

    async def _send_drain(self, host: str, card: int | None, draining: bool) -> None:
        name = place_text(host, None if card is None else [card])
        if draining:
            await self._client.drain(host, gpu=card)
            self._app.notify(f"{name} is drained, and takes no new jobs.")
        else:
            await self._client.undrain(host, gpu=card)
            self._app.notify(f"{name} takes jobs again.")

    def _report_skipped(self, outcome: Outcome) -> None:
        if outcome.skipped:
            others = outcome.skipped_count - 1
            message = outcome.skipped[0].detail
            if others > 0:
                message += f" The action did not apply to {plural(others, 'more job')} either."
            self._app.notify(message, severity="warning")
