"""The one table of a job's moves. No other code sets a job's state.

An attempt's life: it is made, starts, is told to stop, and ends or is given up.

Ends jobs, and follows that through to their arrays and their dependants.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any

from gpudeck.models.agent import End
from gpudeck.models.state import Ending, State
from gpudeck_broker.core import checkpoints, dependencies, retries
from gpudeck_broker.core.cluster import Cluster, Gate
from gpudeck_broker.core.dependencies import ended_as, parent_failed
from gpudeck_broker.core.model import (
    NO_ADJUSTMENTS,
    Array,
    Attempt,
    Job,
    RunOutcome,
    Shape,
    StopReason,
    Task,
    Worker,
)
from gpudeck_broker.core.retries import Requeue
from gpudeck_broker.core.scheduler import Placement
from gpudeck_broker.core.shape import traits_of

_AFTER_AN_ATTEMPT = {
    State.QUEUED,
    State.COMPLETED,
    State.FAILED,
    State.CANCELLED,
    State.PREEMPTED,
    State.ORPHANED,
}

MOVES: dict[State, set[State]] = {
    State.QUEUED: {State.ASSIGNED, State.CANCELLED, State.SCHEDULING_TIMEOUT},
    State.ASSIGNED: {State.RUNNING, *_AFTER_AN_ATTEMPT},
    State.RUNNING: _AFTER_AN_ATTEMPT,
}


class IllegalMove(Exception):
    """A fault in the broker, never in a request."""


def move(cluster: Cluster, jobs: Iterable[Job], state: State) -> None:
    for (array_id, was), group in groupby(jobs, attrgetter("array_id", "state")):
        alike = list(group)
        if state not in MOVES.get(was, ()):
            raise IllegalMove(f"job {alike[0].id} cannot go from {was} to {state}")
        tallies = [cluster.state_counts]
        if array_id is not None:
            tallies.append(cluster.arrays[array_id].states)
        for tally in tallies:
            tally[was] -= len(alike)
            tally[state] += len(alike)
        _set_state(cluster, alike, state)


def _set_state(cluster: Cluster, jobs: list[Job], state: State) -> None:
    final, now = state not in MOVES, cluster.now
    for job in jobs:
        job.state = state
        cluster.touch(job)
        if final:
            job.finished_at = max(now, job.started_at) if job.started_at else now
            cluster.recent[job.id] = cluster.jobs.pop(job.id)


# Above this, one event stands for all the jobs of a change.
EVENTS_PER_CHANGE = 1000


def finish(cluster: Cluster, jobs: Sequence[Job], outcome: RunOutcome) -> None:
    """The jobs have no live attempt. A loop, not recursion: chains can be thousands long."""
    work = deque([(jobs, outcome)])
    while work:
        jobs, outcome = work.popleft()
        jobs = [job for job in jobs if job.id in cluster.jobs]
        _close(cluster, jobs, outcome)
        for job in jobs:
            if gates := cluster.waiting.gates_on.pop(("job", job.id), None):
                work.extend(_pass_on(cluster, list(gates.values()), job, outcome))
        for job in {job.array_id: job for job in jobs if job.array_id is not None}.values():
            work.extend(_member_ended(cluster, job, outcome))


def emit_each(cluster: Cluster, event: str, jobs: Sequence[Job], **payload: Any) -> None:
    if len(jobs) > EVENTS_PER_CHANGE:
        cluster.emit(event, jobs[0], count=len(jobs), last_job_id=jobs[-1].id, **payload)
    else:
        for job in jobs:
            cluster.emit(event, job, **payload)


def set_held(cluster: Cluster, jobs: Sequence[Job], held: bool, **payload: Any) -> None:
    dependencies.withdraw(cluster, jobs)
    for job in jobs:
        job.held = held
        job.ready_at = cluster.now
        cluster.touch(job)
    dependencies.admit(cluster, jobs)
    emit_each(cluster, "job_held" if held else "job_released", jobs, **payload)


def _close(cluster: Cluster, jobs: Sequence[Job], outcome: RunOutcome) -> None:
    if queued := [job for job in jobs if job.state is State.QUEUED]:
        dependencies.withdraw(cluster, queued)
        for job in queued:
            # The attempt that it was waiting to make will not happen.
            job.attempt = max(0, job.attempt - 1)
    move(cluster, jobs, outcome.state)
    for job in jobs:
        job.held, job.reason, job.detail = False, outcome.reason, outcome.detail
        if outcome.cause_id is not None:
            job.cause_id, job.warning = outcome.cause_id, outcome.detail
    facts = {"exit_code": jobs[0].exit_code, "worker": jobs[0].worker} if len(jobs) == 1 else {}
    emit_each(
        cluster, f"job_{outcome.state}", jobs, **facts, reason=outcome.reason, detail=outcome.detail
    )


def _pass_on(
    cluster: Cluster,
    gates: list[Gate],
    parent: Job,
    outcome: RunOutcome,
    array: Array | None = None,
) -> Iterator[tuple[list[Job], RunOutcome]]:
    for gate in gates:
        if outcome.state is not State.COMPLETED and not gate.any_exit:
            doomed = list(gate.jobs.values())
            # Out of the queue at once, lest another parent's end wake them before they are closed.
            dependencies.withdraw(cluster, doomed)
            yield doomed, _inherited(parent, outcome)
        elif array is None or not array.is_live:
            (gate.arrays if array else gate.parents).discard(array.id if array else parent.id)
            if not gate.parents and not gate.arrays:
                dependencies.wake(cluster, list(gate.jobs.values()))


def _inherited(parent: Job, outcome: RunOutcome) -> RunOutcome:
    if outcome.cause_id is None:
        return parent_failed(parent.id, ended_as(parent.id, outcome.state))
    detail = f"It depends on job {parent.id}, and so on {outcome.cause}."
    return RunOutcome(
        State.CANCELLED, Ending.DEPENDENCY_FAILED, detail, outcome.cause_id, outcome.cause
    )


def _member_ended(
    cluster: Cluster, job: Job, outcome: RunOutcome
) -> Iterator[tuple[list[Job], RunOutcome]]:
    assert job.array_id is not None
    array = cluster.arrays[job.array_id]
    most = job.spec.request.max_failures
    if most and outcome.state is State.FAILED and array.states[State.FAILED] % most == 0:
        rest = [j for j in cluster.live_members(array) if j.state is State.QUEUED and not j.held]
        set_held(cluster, rest, True, reason="max_failures")
    gates = list(cluster.waiting.gates_on.get(("array", array.id), {}).values())
    if not array.is_live:
        cluster.waiting.gates_on.pop(("array", array.id), None)
        tally = {str(state): count for state, count in array.states.items() if count}
        cluster.emit("array_ended", job, array_id=array.id, states=tally)
    yield from _pass_on(cluster, gates, job, outcome, array)


def schedule(cluster: Cluster) -> None:
    """One pass of the scheduler."""

    def start(job: Job, placement: Placement) -> None:
        dispatch(cluster, job, placement)

    def preempt(attempt: Attempt, beneficiary: Job) -> None:
        order_stop(cluster, attempt, "preempted", for_job=beneficiary.id)

    cluster.scheduler.pause_arrays(dependencies.paused_arrays(cluster))
    cluster.scheduler.plan(cluster.now, start, preempt)


def dispatch(cluster: Cluster, job: Job, placement: Placement) -> Attempt:
    dependencies.withdraw(cluster, [job])
    attempt = Attempt(
        key=f"{job.id}.{job.attempt}.{cluster.nonce()}",
        job=job,
        number=job.attempt,
        task=Task(
            placement.host,
            placement.claim,
            placement.card_model,
            placement.gpu_share,
            placement.vram_reserved_gb,
        ),
        assigned_at=cluster.now,
        waited_s=max(0, cluster.now - (job.ready_at or job.submitted_at)),
        offered=False,
    )
    move(cluster, [job], State.ASSIGNED)
    job.live, job.worker, job.gpu_indices = (
        attempt,
        attempt.task.host,
        tuple(attempt.task.claim.gpu_indices),
    )
    saved = job.adjustments
    lost_its_files = saved.resumed_key is not None and saved.resume_on is None
    if not job.attempt and not lost_its_files:
        job.warning = None  # all that it can say so far is that no worker could run it
    if saved.resume_on not in (None, attempt.task.host):
        checkpoints.leave_behind(cluster, job, "where it failed as soon as it started")
    cluster.changes.new_attempts[attempt.key] = attempt
    attach(cluster, attempt)
    cluster.host_health.dispatched(attempt)
    cards = attempt.task.claim.gpu_indices
    cluster.emit(
        "job_dispatched", job, worker=attempt.task.host, gpu_indices=cards, attempt=job.attempt
    )
    return attempt


def attach(cluster: Cluster, attempt: Attempt) -> None:
    cluster.attempts[attempt.key] = attempt
    cluster.workers[attempt.task.host].attempts[attempt.key] = attempt
    cluster.scheduler.started(attempt, cluster.now)


def mark_started(cluster: Cluster, attempt: Attempt, ago_s: float, pid: int | None) -> None:
    job = attempt.job
    earliest = 0 if job.spec.adopt_pid else attempt.assigned_at
    attempt.started_at, attempt.task.pid = max(earliest, cluster.now - ago_s), pid
    cluster.touch_attempt(attempt)
    if job.live is attempt:
        attempt.state = State.RUNNING
        move(cluster, [job], State.RUNNING)
        job.started_at = attempt.started_at
        cluster.emit("job_started", job, source="worker", worker=attempt.task.host, pid=pid)


def order_stop(cluster: Cluster, attempt: Attempt, reason: StopReason, **payload: object) -> None:
    attempt.stop = reason
    cluster.touch_attempt(attempt)
    cluster.touch(attempt.job)
    cluster.emit("job_stopping", attempt.job, source="broker", reason=reason, **payload)


def end_attempt(cluster: Cluster, attempt: Attempt, end: End) -> None:
    outcome = retries.attempt_outcome(attempt, end)
    never_ran = attempt.started_at is None and not end.log_size
    if outcome.state is State.PREEMPTED and never_ran and not attempt.given_up:
        take_back(cluster, attempt, "it was preempted before it started")
        return
    close(cluster, attempt, end, outcome)
    if attempt.given_up:
        if attempt.job.state is State.ORPHANED and attempt.number == attempt.job.attempt:
            checkpoints.record(cluster, attempt, end)
        facts = {"attempt": attempt.number, "exit_code": end.exit_code, "state": outcome.state}
        cluster.emit("late_result", attempt.job, source="worker", worker=attempt.task.host, **facts)
        return
    _judge_host(cluster, attempt)
    checkpoints.record(cluster, attempt, end)
    learn_from(cluster, attempt)
    _move_on(cluster, attempt, end, outcome)


def give_up(cluster: Cluster, attempt: Attempt, detail: str) -> None:
    """Lets the job move on. The attempt stays open, since it may well be running."""
    if not attempt.offered:
        take_back(cluster, attempt)
        return
    end = End(reason=Ending.WORKER_GIVEN_UP, detail=detail)
    attempt.given_up, attempt.state = True, State.ORPHANED
    attempt.reason, attempt.detail = end.reason, detail
    cluster.touch_attempt(attempt)
    _move_on(cluster, attempt, end, retries.attempt_outcome(attempt, end))
    if attempt.job.state is State.QUEUED:
        attempt.stop = "superseded"


def take_back(cluster: Cluster, attempt: Attempt, why: str | None = None) -> None:
    """Undo an assignment that never ran, leaving the job as if it had not been assigned."""
    job, why = attempt.job, why or f"{attempt.task.host} fell silent before it was told"
    if job.cancel_wish:
        outcome = RunOutcome(State.CANCELLED, Ending.CANCELLED, job.cancel_wish)
    else:
        outcome = RunOutcome(State.ORPHANED, Ending.ATTEMPT_LOST, f"It never started: {why}.")
    close(cluster, attempt, End(), outcome)
    job.live = None
    if job.spec.adopt_pid:
        finish(cluster, [job], outcome)
        return
    attempt.state = State.QUEUED
    _back_to_queue(cluster, job)
    if job.cancel_wish:
        finish(cluster, [job], outcome)
    else:
        cluster.emit("job_requeued", job, attempt=job.attempt, why=why, reason=outcome.reason)
        dependencies.admit(cluster, [job])


def close(cluster: Cluster, attempt: Attempt, end: End, outcome: RunOutcome) -> None:
    """Records the end on the attempt alone, and frees what it held."""
    began = attempt.started_at or attempt.assigned_at
    attempt.finished_at = max(began, cluster.now - end.ended_ago_s)
    attempt.state, attempt.reason, attempt.detail = outcome.state, outcome.reason, outcome.detail
    attempt.exit_code, attempt.task.log_size = end.exit_code, end.log_size
    attempt.peak_vram_gb = peak(attempt.peak_vram_gb, end.peak_vram_gb)
    attempt.peak_ram_gb = peak(attempt.peak_ram_gb, end.peak_ram_gb)
    cluster.touch_attempt(attempt)
    del cluster.attempts[attempt.key]
    del cluster.workers[attempt.task.host].attempts[attempt.key]
    cluster.closed_keys[attempt.key] = None
    cluster.scheduler.ended(attempt, cluster.now)


def peak(old: float | None, new: float | None) -> float | None:
    return old if new is None else max(old or 0, new)


def learn_from(cluster: Cluster, attempt: Attempt) -> None:
    """Add an ended attempt to the history of run times, unless it was preempted or lost."""
    job, started, finished = attempt.job, attempt.started_at, attempt.finished_at
    if started is None or finished is None or attempt.state in (State.PREEMPTED, State.ORPHANED):
        return
    traits = replace(traits_of(job), card_model=attempt.task.card_model)
    completed = attempt.state is State.COMPLETED
    run_s = finished - started
    partial = attempt.state is State.CANCELLED or _may_have_resumed(attempt)
    cluster.estimator.learn(
        traits, run_s, completed, job.submitted_at, finished, attempt.peak_vram_gb, partial=partial
    )


def _may_have_resumed(attempt: Attempt) -> bool:
    """A job that was stopped may also have saved to a folder of its own, which we cannot see."""
    job, saved = attempt.job, attempt.job.adjustments
    interrupted = job.preemptions or saved.timeout_retries or saved.resume_on
    return saved.resumed_from is not None or bool(attempt.number and interrupted)


def _move_on(cluster: Cluster, attempt: Attempt, end: End, outcome: RunOutcome) -> None:
    job = attempt.job

    def could_run(shape: Shape) -> bool:
        return bool(cluster.scheduler.could_run(shape, job.spec.request.max_wall_s))

    step = retries.next_step(attempt, end, outcome, could_run)
    job.live, job.warning = None, end.note or job.warning
    if isinstance(step, Requeue):
        _requeue(cluster, job, step, outcome)
        unreported = end.reason in (Ending.ATTEMPT_LOST, Ending.WORKER_GIVEN_UP)
        if unreported and attempt.started_at is not None and not job.adjustments.resume_on:
            checkpoints.warn_of_unknown_files(cluster, attempt)
    else:
        job.exit_code = end.exit_code
        finish(cluster, [job], step)
        job.finished_at = attempt.finished_at or job.finished_at


def _requeue(cluster: Cluster, job: Job, step: Requeue, outcome: RunOutcome) -> None:
    _back_to_queue(cluster, job)
    cluster.emit("job_requeued", job, attempt=job.attempt, why=step.why, reason=outcome.reason)
    job.attempt += 1
    job.preemptions += outcome.state is State.PREEMPTED
    job.adjustments = NO_ADJUSTMENTS if step.adjustments == NO_ADJUSTMENTS else step.adjustments
    if not step.keeps_place:
        job.ready_at = cluster.now
    if step.is_retry:
        job.retries += 1
        job.retry_at = cluster.now + step.delay_s
    dependencies.admit(cluster, [job])


def _back_to_queue(cluster: Cluster, job: Job) -> None:
    move(cluster, [job], State.QUEUED)
    job.worker, job.gpu_indices, job.started_at = None, (), None


def _judge_host(cluster: Cluster, attempt: Attempt) -> None:
    verdict = cluster.host_health.ended(attempt)
    worker = cluster.workers[attempt.task.host]
    if verdict.reason and worker.drain_reason is None:
        worker.drain_reason = verdict.reason
        cluster.touch_worker(worker)
        cluster.emit("worker_taken_out", host=worker.host, reason=verdict.reason)
        checkpoints.release_crashed(cluster, worker.host)
    for host in {worker.host, *verdict.forgiven} & cluster.workers.keys():
        _set_doubt(cluster, cluster.workers[host])
    for host, reason in verdict.cleared.items():
        if (other := cluster.workers.get(host)) and other.drain_reason == reason:
            other.drain_reason = None
            cluster.touch_worker(other)
            cluster.emit("worker_undrained", host=host, reason="the jobs fail elsewhere too")


def _set_doubt(cluster: Cluster, worker: Worker) -> None:
    if worker.is_suspect != cluster.host_health.doubts(worker.host, cluster.now):
        worker.is_suspect = not worker.is_suspect
        cluster.scheduler.worker_changed(worker.host)
