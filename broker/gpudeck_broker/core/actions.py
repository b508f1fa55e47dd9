"""What a user can do to jobs that exist."""

from collections.abc import Collection, Sequence

from gpudeck.wire.state import Ending, State
from gpudeck_broker.core import attempts
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.ending import Fate, finish, set_held
from gpudeck_broker.core.model import Job
from gpudeck_broker.core.running import EDITABLE_FIELDS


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
                attempts.order_stop(cluster, job.live, "preempted", by=by)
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
    finish(cluster, queued, Fate(State.CANCELLED, Ending.CANCELLED, detail))
    for attempt in live:
        attempt.job.cancel_wish = detail
        if attempt.offered:
            attempts.order_stop(cluster, attempt, "cancelled", detail=detail)
        else:
            attempts.take_back(cluster, attempt)
