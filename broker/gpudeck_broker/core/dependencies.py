"""Which queued jobs the scheduler may see: those that are not held and wait for nothing else.

What is known of the jobs and arrays that a new request depends on.
"""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpudeck import limits
from gpudeck.models.request import JobRequest
from gpudeck.models.state import Ending, State
from gpudeck.refs import parse_ref
from gpudeck_broker.core.cluster import Cluster, Gate
from gpudeck_broker.core.model import Array, Blocked, Job, RunOutcome, Spec


def parents_of(request: JobRequest) -> tuple[set[int], set[int]]:
    """The ids of the jobs and of the arrays that it depends on."""
    jobs: set[int] = set()
    arrays: set[int] = set()
    for ref in map(parse_ref, request.depends_on):
        (arrays if ref.is_array else jobs).update(range(ref.first, ref.last + 1))
    return jobs, arrays


def admit(cluster: Cluster, jobs: Iterable[Job]) -> None:
    """Files queued jobs where they belong. They must not be filed already."""
    ready = []
    spec, gate = None, None
    for job in jobs:
        if job.spec is not spec:
            spec, gate = job.spec, _gate_of(cluster, job.spec)
        if gate:
            gate.jobs[job.id] = job
        if job.adjustments.failed_on and not job.held:
            _note_retry(cluster, job)
        if not job.held and not _block(cluster, job, gate):
            ready.append(job)
            _watch(cluster, job)
    cluster.scheduler.enqueue(ready)


def withdraw(cluster: Cluster, jobs: Sequence[Job]) -> None:
    """Undoes `admit`, before a job is changed or leaves the queue."""
    cluster.scheduler.dequeue(jobs)
    waiting = cluster.waiting
    for job in jobs:
        waiting.blocked.pop(job.id, None)
        waiting.spillable.pop(job.id, None)
        if job.array_id in waiting.retrying:
            waiting.retrying[job.array_id].pop(job.id, None)
            if not waiting.retrying[job.array_id]:
                del waiting.retrying[job.array_id]
        if gate := waiting.gates.get(job.spec.id):
            gate.jobs.pop(job.id, None)
            if not gate.jobs:
                waiting.drop_gate(gate)


def wake(cluster: Cluster, jobs: Sequence[Job]) -> None:
    """Files jobs again once what they waited for has come. Their age starts now."""
    withdraw(cluster, jobs)
    for job in jobs:
        job.ready_at = cluster.now
        cluster.touch(job)
    admit(cluster, jobs)


def ring_alarms(cluster: Cluster) -> list[Job]:
    """Wakes the jobs whose time has come, and returns those that have waited too long."""
    waiting, due = cluster.waiting, {}
    while waiting.alarms and waiting.alarms[0][0] <= cluster.now:
        job = cluster.jobs.get(heapq.heappop(waiting.alarms)[1])
        if job and job.state is State.QUEUED and not job.held:
            due[job.id] = job
    blocked = [waiting.blocked[job_id] for job_id in due if job_id in waiting.blocked]
    wake(cluster, [b.job for b in blocked if b.until is not None and b.until <= cluster.now])
    ready = (job for job in due.values() if job.id not in waiting.blocked)
    return [job for job in ready if (limit := _deadline(job)) and limit <= cluster.now]


def paused_arrays(cluster: Cluster) -> dict[int, int]:
    """Return the arrays that must start no untried member, each with its number of failures.

    A member that waits for a retry has not failed for good, so it cannot put the rest on hold.
    But it counts towards `max_failures` until its retry starts. Otherwise every member of a broken
    array would have its first run before any had its last.
    """
    paused = {}
    for array_id, members in cluster.waiting.retrying.items():
        most = next(iter(members.values())).spec.request.max_failures
        failed = cluster.arrays[array_id].states[State.FAILED]
        # Each release of the hold allows as many failures again.
        if most and failed % most + len(members) >= most:
            paused[array_id] = failed + len(members)
    return paused


def earliest_start(job: Job) -> float | None:
    not_before = job.spec.request.not_before
    if not_before is None:
        return job.retry_at
    return max(not_before.timestamp(), job.retry_at or 0)


def _gate_of(cluster: Cluster, spec: Spec) -> Gate | None:
    # A parent that ended badly has already cancelled its dependants, so only live ones matter.
    if not spec.request.depends_on or spec.id in cluster.waiting.gates:
        return cluster.waiting.gates.get(spec.id)
    parents, arrays = live_parents(cluster, spec.request)
    if not parents and not arrays:
        return None
    gate = Gate(spec.id, spec.request.depends_on_any_exit, parents, arrays)
    cluster.waiting.add_gate(gate)
    return gate


def live_parents(cluster: Cluster, request: JobRequest) -> tuple[set[int], set[int]]:
    parents, arrays = parents_of(request)
    return (
        {n for n in parents if n in cluster.jobs},
        {n for n in arrays if n in cluster.arrays and cluster.arrays[n].is_live},
    )


def _block(cluster: Cluster, job: Job, gate: Gate | None) -> bool:
    until = earliest_start(job)
    if until is not None and until > cluster.now:
        heapq.heappush(cluster.waiting.alarms, (until, job.id))
    elif gate:
        until = None
    else:
        return False
    parents, arrays = (gate.parents, gate.arrays) if gate else (set(), set())
    cluster.waiting.blocked[job.id] = Blocked(job, parents, arrays, until)
    return True


def _note_retry(cluster: Cluster, job: Job) -> None:
    if job.array_id is not None and job.spec.request.max_failures:
        cluster.waiting.retrying.setdefault(job.array_id, {})[job.id] = job


def _watch(cluster: Cluster, job: Job) -> None:
    if deadline := _deadline(job):
        heapq.heappush(cluster.waiting.alarms, (deadline, job.id))
    if job.spec.request.spill_after_s is not None and not job.adjustments.spilled:
        cluster.waiting.spillable[job.id] = job


def _deadline(job: Job) -> float | None:
    """A job that has had its turn does not time out while it waits for another."""
    timeout = job.spec.request.scheduling_timeout_s
    if timeout is None or job.attempt:
        return None
    return max(job.ready_at or job.submitted_at, earliest_start(job) or 0) + timeout


@dataclass
class Parents:
    """Live parents are held as objects, so that their state is still true when it is next read."""

    jobs: dict[int, Job | State | None] = field(default_factory=dict)
    arrays: dict[int, Array | None] = field(default_factory=dict)

    def unknown(self) -> list[str]:
        jobs = [str(job_id) for job_id, found in sorted(self.jobs.items()) if found is None]
        return jobs + [f"A{n}" for n, found in sorted(self.arrays.items()) if found is None]


def too_many(request: JobRequest) -> bool:
    refs = map(parse_ref, request.depends_on)
    return sum(ref.last - ref.first + 1 for ref in refs) > limits.DEPENDENCIES


def doom(request: JobRequest, parents: Parents) -> RunOutcome | None:
    """The fate of a job with a parent that has already ended badly."""
    if request.depends_on_any_exit:
        return None
    for job_id, found in parents.jobs.items():
        state = found.state if isinstance(found, Job) else found
        if state and _is_bad(state):
            cause_id = found.cause_id if isinstance(found, Job) else None
            return parent_failed(cause_id or job_id, ended_as(job_id, state))
    for array in filter(None, parents.arrays.values()):
        if bad := sum(count for state, count in array.states.items() if _is_bad(state)):
            return parent_failed(array.id, f"A{array.id}, of which {bad} did not complete")
    return None


def _is_bad(state: State) -> bool:
    return state.is_final and state is not State.COMPLETED


def parent_failed(parent_id: int, what_happened: str) -> RunOutcome:
    detail = f"It depends on {what_happened}."
    return RunOutcome(State.CANCELLED, Ending.DEPENDENCY_FAILED, detail, parent_id, what_happened)


def ended_as(job_id: int, state: State) -> str:
    how = {State.FAILED: "failed", State.SCHEDULING_TIMEOUT: "timed out in the queue"}
    return f"job {job_id}, which {how.get(state, f'was {state}')}"
