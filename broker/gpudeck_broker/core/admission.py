"""Decides which queued jobs the scheduler may see.

A queued job is always exactly one of these:

- held, until a user releases it;
- blocked, while it waits for a parent, for its start time, for the end of a retry delay or for
  the host that has its inputs;
- ready, and so in the scheduler's queue, where it waits only for free resources.

The indexes are keyed by a job's spec, shape and age. So code that changes a queued job calls
`withdraw` first and `admit` afterwards, and code that takes a job off the queue calls `withdraw`.
"""

from collections.abc import Iterable, Sequence
from math import inf

from gpudeck.models.state import State
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.dependencies import Barrier
from gpudeck_broker.core.id_ranges import NO_IDS
from gpudeck_broker.core.model import BlockedJob, Job


def admit(cluster: Cluster, jobs: Iterable[Job]) -> None:
    """Index queued jobs as held, blocked or ready. The jobs must not be indexed already."""
    ready = []
    spec = None
    barrier = None
    for job in jobs:
        if job.spec is not spec or job.spec.request.after_each:
            spec = job.spec
            barrier = cluster.waiting.dependencies.barrier_for(job)
        if barrier:
            # A held job joins too, since a parent's failure cancels it all the same.
            barrier.children[job.id] = job
        if job.spec.request.input_from:
            track_inputs(cluster, job)
        if job.held:
            continue
        if job.adjustments.failed_on:
            _track_retrying_member(cluster, job)
        if not _block_if_waiting(cluster, job, barrier):
            ready.append(job)
            if job.preemptions and _may_take_files_along(job):
                cluster.waiting.movable[job.id] = job
            _start_queue_timers(cluster, job)
    cluster.scheduler.enqueue(ready)


def withdraw(cluster: Cluster, jobs: Sequence[Job]) -> None:
    """Remove jobs from every index of queued jobs. A job that is in none is left alone."""
    cluster.scheduler.dequeue(jobs)
    waiting = cluster.waiting
    for job in jobs:
        waiting.blocked.pop(job.id, None)
        waiting.timers.cancel(job.id)
        waiting.spillable.pop(job.id, None)
        waiting.movable.pop(job.id, None)
        if job.array_id in waiting.retrying:
            waiting.retrying[job.array_id].pop(job.id, None)
            if not waiting.retrying[job.array_id]:
                del waiting.retrying[job.array_id]
        waiting.dependencies.remove_child(job)


def unblock(cluster: Cluster, jobs: Sequence[Job]) -> None:
    """Admit jobs whose wait is over. Their time in the queue starts now."""
    withdraw(cluster, jobs)
    for job in jobs:
        job.ready_at = cluster.now
        cluster.mark_job_changed(job)
    admit(cluster, jobs)


def paused_arrays(cluster: Cluster) -> dict[int, int]:
    """Return the arrays that must start no untried member, each with its number of failures.

    A member that waits for a retry has not failed for good, so it cannot put the rest on hold.
    But it counts towards `max_failures` until its retry starts. Otherwise every member of a broken
    array would have its first run before any had its last.
    """
    paused = {}
    for array_id, members in cluster.waiting.retrying.items():
        max_failures = next(iter(members.values())).spec.request.max_failures
        failed = cluster.arrays[array_id].states[State.FAILED]
        # Each release of the hold allows as many failures again.
        if max_failures and failed % max_failures + len(members) >= max_failures:
            paused[array_id] = failed + len(members)
    return paused


def earliest_start(job: Job) -> float | None:
    """Return the later of a job's `not_before` and the end of its retry delay, if any."""
    not_before = job.spec.request.not_before
    if not_before is None:
        return job.retry_at
    return max(not_before.timestamp(), job.retry_at or 0)


def scheduling_deadline(job: Job) -> float | None:
    """Return when a ready job times out in the queue. A job that has run once never does."""
    timeout_s = job.spec.request.scheduling_timeout_s
    if timeout_s is None or job.attempt > job.adjustments.starts_called_off:
        return None
    return max(job.ready_at or job.submitted_at, earliest_start(job) or 0) + timeout_s


def track_inputs(cluster: Cluster, job: Job) -> None:
    """Index a live job that has `input_from`, for `transfers` to look after."""
    named = tuple(job.spec.request.input_from)
    cluster.waiting.with_inputs.setdefault(named, {})[job.id] = job


def wait_for_inputs(cluster: Cluster, job: Job) -> str | None:
    """Return the wait reason of a job that cannot get an input, since that input's host is away."""
    for source in sorted(job.adjustments.inputs):
        worker = cluster.workers.get(source.host)
        if worker is None or worker.state != "online":
            state = worker.state if worker else "not a known worker"
            outputs = f"the outputs of job {source.job_id}"
            return f"waits for {source.host}, which has {outputs} but is {state}"
    return None


def _may_take_files_along(job: Job) -> bool:
    adjustments, request = job.adjustments, job.spec.request
    is_tied = adjustments.required_host is not None and not adjustments.move_failed
    return is_tied and request.host_pin == "any" and request.nodes == 1


def _block_if_waiting(cluster: Cluster, job: Job, barrier: Barrier | None) -> bool:
    """Return whether a job waits for a time or a parent, and if so index the job as blocked."""
    until = earliest_start(job)
    if until is not None and until > cluster.now:
        cluster.waiting.timers.set(job.id, until)
    elif barrier:
        until = None
    elif job.adjustments.inputs and (reason := wait_for_inputs(cluster, job)):
        cluster.waiting.blocked[job.id] = BlockedJob(job, NO_IDS, set(), inf, reason)
        return True
    else:
        return False
    parents, arrays = (barrier.jobs, barrier.arrays) if barrier else (NO_IDS, set())
    cluster.waiting.blocked[job.id] = BlockedJob(job, parents, arrays, until)
    return True


def _track_retrying_member(cluster: Cluster, job: Job) -> None:
    if job.array_id is not None and job.spec.request.max_failures:
        cluster.waiting.retrying.setdefault(job.array_id, {})[job.id] = job


def _start_queue_timers(cluster: Cluster, job: Job) -> None:
    """Have `timers` watch a ready job for its scheduling timeout and for its spill to Slurm."""
    deadline = scheduling_deadline(job)
    if deadline:
        cluster.waiting.timers.set(job.id, deadline)
    if job.spec.request.spill_after_s is not None and not job.adjustments.spilled:
        cluster.waiting.spillable[job.id] = job
