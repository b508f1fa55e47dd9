"""Ends jobs, and follows that through to their arrays and their dependants."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpudeck.wire.state import Ending, State
from gpudeck_broker.core import readiness
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.lifecycle import move
from gpudeck_broker.core.model import Array, Job
from gpudeck_broker.core.waiting import Gate

# Above this, one event stands for all the jobs of a change.
EVENTS_PER_CHANGE = 1000


@dataclass(frozen=True, slots=True)
class Fate:
    state: State
    reason: str | None = None
    detail: str | None = None
    cause_id: int | None = None
    cause: str | None = None
    """How the job that `cause_id` names ended, for those further down the chain."""


def finish(cluster: Cluster, jobs: Sequence[Job], fate: Fate) -> None:
    """The jobs have no live attempt. A loop, not recursion: chains can be thousands long."""
    work = deque([(jobs, fate)])
    while work:
        jobs, fate = work.popleft()
        jobs = [job for job in jobs if job.id in cluster.jobs]
        _close(cluster, jobs, fate)
        for job in jobs:
            if gates := cluster.waiting.gates_on.pop(("job", job.id), None):
                work.extend(_pass_on(cluster, list(gates.values()), job, fate))
        for job in {job.array_id: job for job in jobs if job.array_id is not None}.values():
            work.extend(_member_ended(cluster, job, fate))


def parent_failed(parent_id: int, what_happened: str) -> Fate:
    detail = f"It depends on {what_happened}."
    return Fate(State.CANCELLED, Ending.DEPENDENCY_FAILED, detail, parent_id, what_happened)


def ended_as(job_id: int, state: State) -> str:
    how = {State.FAILED: "failed", State.SCHEDULING_TIMEOUT: "timed out in the queue"}
    return f"job {job_id}, which {how.get(state, f'was {state}')}"


def emit_each(cluster: Cluster, event: str, jobs: Sequence[Job], **payload: Any) -> None:
    if len(jobs) > EVENTS_PER_CHANGE:
        cluster.emit(event, jobs[0], count=len(jobs), last_job_id=jobs[-1].id, **payload)
    else:
        for job in jobs:
            cluster.emit(event, job, **payload)


def set_held(cluster: Cluster, jobs: Sequence[Job], held: bool, **payload: Any) -> None:
    readiness.withdraw(cluster, jobs)
    for job in jobs:
        job.held = held
        job.ready_at = cluster.now
        cluster.touch(job)
    readiness.admit(cluster, jobs)
    emit_each(cluster, "job_held" if held else "job_released", jobs, **payload)


def _close(cluster: Cluster, jobs: Sequence[Job], fate: Fate) -> None:
    if queued := [job for job in jobs if job.state is State.QUEUED]:
        readiness.withdraw(cluster, queued)
        for job in queued:
            # The attempt that it was waiting to make will not happen.
            job.attempt = max(0, job.attempt - 1)
    move(cluster, jobs, fate.state)
    for job in jobs:
        job.held, job.reason, job.detail = False, fate.reason, fate.detail
        if fate.cause_id is not None:
            job.cause_id, job.warning = fate.cause_id, fate.detail
    facts = {"exit_code": jobs[0].exit_code, "worker": jobs[0].worker} if len(jobs) == 1 else {}
    emit_each(cluster, f"job_{fate.state}", jobs, **facts, reason=fate.reason, detail=fate.detail)


def _pass_on(
    cluster: Cluster, gates: list[Gate], parent: Job, fate: Fate, array: Array | None = None
) -> Iterator[tuple[list[Job], Fate]]:
    for gate in gates:
        if fate.state is not State.COMPLETED and not gate.any_exit:
            doomed = list(gate.jobs.values())
            # Out of the queue at once, lest another parent's end wake them before they are closed.
            readiness.withdraw(cluster, doomed)
            yield doomed, _inherited(parent, fate)
        elif array is None or not array.is_live:
            (gate.arrays if array else gate.parents).discard(array.id if array else parent.id)
            if not gate.parents and not gate.arrays:
                readiness.wake(cluster, list(gate.jobs.values()))


def _inherited(parent: Job, fate: Fate) -> Fate:
    if fate.cause_id is None:
        return parent_failed(parent.id, ended_as(parent.id, fate.state))
    detail = f"It depends on job {parent.id}, and so on {fate.cause}."
    return Fate(State.CANCELLED, Ending.DEPENDENCY_FAILED, detail, fate.cause_id, fate.cause)


def _member_ended(cluster: Cluster, job: Job, fate: Fate) -> Iterator[tuple[list[Job], Fate]]:
    assert job.array_id is not None
    array = cluster.arrays[job.array_id]
    most = job.spec.request.max_failures
    if most and fate.state is State.FAILED and array.states[State.FAILED] % most == 0:
        rest = [j for j in cluster.live_members(array) if j.state is State.QUEUED and not j.held]
        set_held(cluster, rest, True, reason="max_failures")
    gates = list(cluster.waiting.gates_on.get(("array", array.id), {}).values())
    if not array.is_live:
        cluster.waiting.gates_on.pop(("array", array.id), None)
        tally = {str(state): count for state, count in array.states.items() if count}
        cluster.emit("array_ended", job, array_id=array.id, states=tally)
    yield from _pass_on(cluster, gates, job, fate, array)
