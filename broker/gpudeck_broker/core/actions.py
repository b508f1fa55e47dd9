"""What a user can do to jobs that exist.

What may be changed about a job that already has a host, and when it can take a signal.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gpudeck.models.preflight import Preflight, Validation
from gpudeck.models.request import JobRequest
from gpudeck.models.state import Ending, State
from gpudeck.units import format_duration
from gpudeck_broker.core import lifecycle
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.lifecycle import finish, set_held
from gpudeck_broker.core.model import Attempt, Job, RunOutcome
from gpudeck_broker.core.presets import Presets, shown_request

EDITABLE_FIELDS = frozenset({"max_wall_s", "name", "priority_delta"})


def draft_edit(
    presets: Presets, jobs: Sequence[Job], asked: JobRequest, fields: Collection[str]
) -> Draft:
    """Lay `fields` of `asked` over the spec that the running jobs share.

    Every other setting stays as it was resolved at submit, because the jobs hold those resources.
    """
    spec, resolved = jobs[0].spec, presets.resolve(asked)
    changed = EDITABLE_FIELDS.intersection(fields)
    values = {name: getattr(resolved.request, name) for name in changed}
    edited = replace(
        spec,
        request=spec.request.model_copy(update=values),
        given=(spec.given - changed) | (resolved.given & changed),
        priority=resolved.priority if "priority_delta" in changed else spec.priority,
    )
    indices = [job.array_index for job in jobs]
    return Draft(edited, indices, len(jobs) > 1, edit_of=jobs[0], revises=spec, edits_running=True)


def check_edit(cluster: Cluster, draft: Draft, jobs: Sequence[Job]) -> None:
    """Refuse a new time limit that cannot take effect, or that has already passed."""
    limit_s = draft.spec.request.max_wall_s
    for job in jobs:
        # An attempt that no agent has been told of gets the new limit with its assignment.
        if not job.live or not job.live.offered or limit_s == job.spec.request.max_wall_s:
            continue
        if obstacle := _time_limit_obstacle(cluster, job.live, limit_s):
            draft.refuse("max_wall_s", obstacle)
            return
        if cluster.workers[job.live.task.host].state != "online":
            host = job.live.task.host
            text = f"{host} does not answer; the old limit holds until its agent is back."
            draft.warn("max_wall_s", text)
            return


def dry_run_answer(draft: Draft) -> Preflight:
    """Describe an edit of a running job, which stays where it is."""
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
            effective=shown_request(draft.spec.request) | {"priority": draft.spec.priority},
        ),
    )


def signal_obstacle(cluster: Cluster, attempt: Attempt) -> str | None:
    """Return why a running attempt cannot be sent a signal now, or None if it can."""
    job = attempt.job
    if (state := cluster.workers[attempt.task.host].state) != "online":
        return f"{attempt.task.host} is {state}; try again when its agent is back."
    if "signal" not in attempt.accepts:
        return f"Job {job.id} cannot be sent a signal: {_why_not_accepted(cluster, attempt)}."
    return None


def _time_limit_obstacle(cluster: Cluster, attempt: Attempt, limit_s: float | None) -> str | None:
    job = attempt.job
    ran_s = cluster.now - attempt.started_at if attempt.started_at else 0
    if attempt.stop or ran_s >= (job.spec.request.max_wall_s or float("inf")):
        return f"Job {job.id} is already stopping; after its end, rerun it with --resume."
    if "time_limit" not in attempt.accepts:
        why = _why_not_accepted(cluster, attempt)
        return f"The time limit of job {job.id} cannot be changed: {why}."
    if limit_s is not None and limit_s <= ran_s:
        return (
            f"Job {job.id} has already run for {format_duration(ran_s)}, and the limit counts "
            "from its start; give a longer one, or cancel the job."
        )
    return None


def _why_not_accepted(cluster: Cluster, attempt: Attempt) -> str:
    if attempt.job.spec.adopt_pid:
        return "it was adopted, so gpudeck did not start it"
    if cluster.workers[attempt.task.host].facts.partition:
        return "it runs in Slurm"
    if attempt.started_at is None:
        return "it is just starting, so try again in a moment"
    if cluster.workers[attempt.task.host].state != "online":
        return f"{attempt.task.host} does not answer"
    return f"it was started by an earlier version of the agent on {attempt.task.host}"


def obstacle(action: str, job: Job, fields: Collection[str] = ()) -> str | None:
    """Why the action does not apply to the job as it is. `fields` are those that an edit sets."""
    if job.state.is_final:
        return f"Job {job.id} has already ended as {job.state}."
    if action == "edit" and job.live and set(fields) - EDITABLE_FIELDS - {"dry_run"}:
        return f"Job {job.id} is {job.state}, so only its time limit, name and priority can change."
    if action in ("hold", "release") and job.state is not State.QUEUED:
        return f"Job {job.id} is {job.state}, and {action} is only for queued jobs."
    if action == "signal" and job.state is not State.RUNNING:
        return f"Job {job.id} is {job.state}; only a running job can be sent a signal."
    if action == "preempt" and not job.live:
        return f"Job {job.id} is not running; hold or cancel it instead."
    if action == "preempt" and not job.spec.request.preemptible:
        return f"Job {job.id} was not submitted as preemptible; cancel it instead."
    return None


def act(cluster: Cluster, action: str, jobs: Sequence[Job], by: str, reason: str | None) -> None:
    """None of the jobs has an `obstacle`. Doing a thing twice changes nothing."""
    if action == "cancel":
        _cancel(cluster, jobs, f"Cancelled by {by}" + (f": {reason}" if reason else "."))
    elif action == "preempt":
        for job in jobs:
            if job.live and not job.live.stop:
                lifecycle.order_stop(cluster, job.live, "preempted", by=by)
    else:
        held = action == "hold"
        set_held(cluster, [job for job in jobs if job.held != held], held, by=by)


def orphans(cluster: Cluster) -> list[Job]:
    """The jobs that were given up and may still run on their silent hosts."""
    return [a.job for a in cluster.attempts.values() if a.given_up and not a.stop]


def stop_orphan(cluster: Cluster, job_id: int) -> None:
    """It is stopped when its host returns."""
    for attempt in cluster.attempts.values():
        if attempt.job.id == job_id and not attempt.stop:
            attempt.stop = "cancelled"
            cluster.touch_attempt(attempt)


def _cancel(cluster: Cluster, jobs: Sequence[Job], detail: str) -> None:
    live = [job.live for job in jobs if job.live and not job.cancel_wish]
    queued = [job for job in jobs if not job.live]
    finish(cluster, queued, RunOutcome(State.CANCELLED, Ending.CANCELLED, detail))
    for attempt in live:
        attempt.job.cancel_wish = detail
        if attempt.offered:
            lifecycle.order_stop(cluster, attempt, "cancelled", detail=detail)
        else:
            lifecycle.take_back(cluster, attempt)
