"""What a user can do to existing jobs: cancel, hold, release, preempt, requeue, signal and edit.

Each action has a check, which says in a sentence why it is not allowed. A bulk action skips the
jobs that fail the check, and reports those sentences. An edit of a running job is checked here,
since the job keeps its host; an edit of a queued job goes through the preflight like a new request.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from gpudeck.models.access import Caller
from gpudeck.models.preflight import Preflight, Validation
from gpudeck.models.request import JobRequest
from gpudeck.models.state import Ending, State
from gpudeck.units import format_duration
from gpudeck_broker.core import bookings, lifecycle, multi_node, rules
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import JobDraft
from gpudeck_broker.core.model import Attempt, Job, RunOutcome
from gpudeck_broker.core.presets import Presets, redacted_request
from gpudeck_broker.core.workers import why_not_online

EDITABLE_WHILE_RUNNING = frozenset({"max_wall_s", "name", "priority_delta"})


def why_not_allowed(
    action: str, job: Job, fields: Collection[str] = (), caller: Caller | None = None
) -> str | None:
    """Return why a job's state, or the caller's role, rules out an action; None if neither does.

    For an edit, `fields` are the names of the fields that it sets.
    """
    if job.state.is_final:
        return f"Job {job.id} has already ended as {job.state}."
    if action == "edit" and job.live and set(fields) - EDITABLE_WHILE_RUNNING - {"dry_run"}:
        return f"Job {job.id} is {job.state}, so only its time limit, name and priority can change."
    if action in ("hold", "release") and job.state is not State.QUEUED:
        return f"Job {job.id} is {job.state}, and {action} applies only to queued jobs."
    if action == "signal" and job.state is not State.RUNNING:
        return f"Job {job.id} is {job.state}; only a running job can be sent a signal."
    if action == "preempt" and not job.live:
        return f"Job {job.id} is not running; hold or cancel it instead."
    if action == "requeue":
        return _why_cannot_requeue(job)
    return rules.why_only_an_admin_may(caller, action, job, fields) if caller else None


def _why_cannot_requeue(job: Job) -> str | None:
    request = job.spec.request
    if not job.live:
        return f"Job {job.id} is still in the queue."
    if not request.requeue:
        return f"Job {job.id} was submitted with --no-requeue."
    if job.spec.adopt_pid or request.interactive:
        return (
            f"Job {job.id} is an interactive session or an adopted process, and cannot be started "
            "again."
        )
    if job.cancel_wish or job.live.stop not in (None, "preempted", "requeued"):
        return f"Job {job.id} is already stopping; once it has ended, rerun it with --resume."
    return None


def apply_action(
    cluster: Cluster, action: str, jobs: Sequence[Job], caller: Caller, reason: str | None
) -> None:
    """Cancel, preempt, requeue, hold or release jobs in the name of `caller`.

    `why_not_allowed` must have passed each job. Repeating it changes nothing.
    """
    by = caller.name
    if action == "cancel":
        detail = f"Cancelled by {by}: {reason}" if reason else f"Cancelled by {by}."
        cancel_jobs(cluster, jobs, detail, by)
    elif action == "preempt":
        for job in jobs:
            if job.live and not job.live.stop:
                lifecycle.preempt(cluster, job.live, cause=by, by=by)
    elif action == "requeue":
        for job in jobs:
            # A preemption under way already queues the job again, and lets it keep its place.
            if job.live and not job.live.stop:
                lifecycle.preempt(cluster, job.live, cause=by, reason="requeued", by=by)
    else:
        _hold_or_release(cluster, jobs, action == "hold", caller)


def orphaned_jobs(cluster: Cluster) -> list[Job]:
    """Return the jobs that were given up and may still run on their silent hosts."""
    attempts = cluster.attempts.values()
    return [attempt.job for attempt in attempts if attempt.given_up and not attempt.stop]


def stop_orphan(cluster: Cluster, job_id: int, by: str | None = None) -> None:
    """Have an orphaned job's process stopped when its host returns. The job keeps its state."""
    for attempt in cluster.attempts.values():
        if attempt.job.id == job_id and not attempt.stop:
            attempt.stop = "cancelled"
            cluster.mark_attempt_changed(attempt)
            cluster.emit("job_stopping", attempt.job, reason="cancelled", by=by)


def _hold_or_release(cluster: Cluster, jobs: Sequence[Job], held: bool, caller: Caller) -> None:
    """Hold or release jobs. An admin's hold also takes the place of the owner's own."""
    changed = []
    for job in jobs:
        admin = rules.overruling_admin(caller, job.spec.owner) if held else None
        if job.held != held or (admin and not job.held_by):
            job.held_by = admin
            changed.append(job)
    lifecycle.set_held(cluster, changed, held, by=caller.name)


def cancel_jobs(cluster: Cluster, jobs: Sequence[Job], detail: str, by: str) -> None:
    """End queued jobs at once, and order a stop of the jobs that an agent may have started."""
    attempts = [job.live for job in jobs if job.live and not job.cancel_wish]
    queued = [job for job in jobs if not job.live]
    lifecycle.finish_jobs(
        cluster, queued, RunOutcome(State.CANCELLED, Ending.CANCELLED, detail, by=by)
    )
    for attempt in attempts:
        attempt.job.cancel_wish = detail
        if attempt.offered:
            lifecycle.order_stop(cluster, attempt, "cancelled", detail=detail, by=by)
        else:
            lifecycle.revoke_attempt(cluster, attempt)


# Signals and edits for running jobs


def why_cannot_signal(cluster: Cluster, attempt: Attempt) -> str | None:
    """Return why a running attempt cannot be sent a signal now, or None if it can."""
    refusal = why_not_online(cluster.workers[attempt.task.host])
    if refusal:
        return refusal
    if "signal" not in attempt.accepts:
        why = why_order_is_not_accepted(cluster, attempt)
        return f"Job {attempt.job.id} cannot be sent a signal: {why}."
    return None


def draft_running_edit(
    presets: Presets, jobs: Sequence[Job], asked: JobRequest, fields: Collection[str]
) -> JobDraft:
    """Draft an edit of running jobs, by setting `fields` of `asked` on the jobs' shared spec.

    Every other setting stays as it was resolved at submit, because the jobs hold those resources.
    """
    spec = jobs[0].spec
    resolved = presets.resolve(asked)
    changed = EDITABLE_WHILE_RUNNING.intersection(fields)
    values = {name: getattr(resolved.request, name) for name in changed}
    values["env"] = spec.request.env.copy()  # only a stored request has a shared environment
    edited = replace(
        spec,
        request=spec.request.model_copy(update=values),
        given=(spec.given - changed) | (resolved.given & changed),
        priority=resolved.priority if "priority_delta" in changed else spec.priority,
    )
    indices = [job.array_index for job in jobs]
    return JobDraft(
        edited, indices, is_array=len(jobs) > 1, edit_of=jobs[0], revises=spec, edits_running=True
    )


def check_running_edit(cluster: Cluster, draft: JobDraft, jobs: Sequence[Job]) -> None:
    """Refuse a running job's new time limit if it cannot take effect, or has already passed."""
    limit_s = draft.spec.request.max_wall_s
    for job in jobs:
        why_not = bookings.why_limit_cannot_grow(cluster, job, limit_s)
        if why_not:
            draft.refuse("max_wall_s", why_not)
            return
        # An attempt that no agent has been told of gets the new limit with its assignment.
        if not job.live or not job.live.offered or limit_s == job.spec.request.max_wall_s:
            continue
        why_not = _why_time_limit_cannot_change(cluster, job.live, limit_s)
        if why_not:
            draft.refuse("max_wall_s", why_not)
            return
        for rank in multi_node.live_ranks(job.live):
            host = rank.task.host
            if cluster.workers[host].state != "online":
                text = (
                    f"{host} is not responding; the old time limit applies until its agent is back."
                )
                draft.warn("max_wall_s", text)
                return


def preview_running_edit(draft: JobDraft) -> Preflight:
    """Return the dry run of an edit of a running job, which stays on its host."""
    job = draft.edit_of
    assert job and job.worker
    return Preflight(
        ok=draft.ok,
        would_route_to=[job.worker],
        would_use_worker=job.worker,
        gpu_indices=list(job.gpu_indices),
        already_running=True,
        validation=Validation(
            errors=draft.messages("error"),
            warnings=draft.messages("warning"),
            problems=draft.problems,
            effective=redacted_request(draft.spec.request) | {"priority": draft.spec.priority},
        ),
    )


def _why_time_limit_cannot_change(
    cluster: Cluster, attempt: Attempt, limit_s: float | None
) -> str | None:
    job = attempt.job
    ran_s = cluster.now - attempt.started_at if attempt.started_at else 0
    if attempt.stop or ran_s >= (job.spec.request.max_wall_s or math.inf):
        return f"Job {job.id} is already stopping; once it has ended, rerun it with --resume."
    if "time_limit" not in attempt.accepts:
        why = why_order_is_not_accepted(cluster, attempt)
        return f"The time limit of job {job.id} cannot be changed: {why}."
    if limit_s is not None and limit_s <= ran_s:
        return (
            f"Job {job.id} has already run for {format_duration(ran_s)}, and the limit counts from "
            "its start; give a longer limit, or cancel the job."
        )
    return None


def why_order_is_not_accepted(cluster: Cluster, attempt: Attempt) -> str:
    """Return the likeliest reason why an order is missing from `attempt.accepts`, as a clause."""
    worker = cluster.workers[attempt.task.host]
    if attempt.job.spec.adopt_pid:
        return "it was adopted, so gpudeck did not start it"
    if worker.facts.partition:
        return "it runs in Slurm"
    if attempt.started_at is None:
        return "it is just starting, so try again in a moment"
    if worker.state != "online":
        return f"{worker.host} is not responding"
    return f"it was started by an earlier version of the agent on {worker.host}"
