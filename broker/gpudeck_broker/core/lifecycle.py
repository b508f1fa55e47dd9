"""The lifecycle of a job and its attempts, from the queue to a final state.

    queued ──dispatch──▶ assigned ──mark_started──▶ running
     │  ▲                    │                         │
     │  │                    └────────────┬────────────┘
     │  │                    end_attempt, give_up_attempt
     │  │                                 │
     │  └────── requeue ──── retries.decide_next_step
     │                                    │
     └───────────────▶ finish_jobs ◀──────┘

`TRANSITIONS` lists every legal change of state, and no other module sets a job's state. Whether a
job runs again is decided in `retries`, and what its end means for other jobs in `dependencies`.
This module carries those decisions out, and keeps these invariants:

- A job has a live attempt exactly while it is assigned or running, and never more than one.
- A final state never changes, even if a result arrives later.
- An attempt holds its resources until it is closed. A stop order frees nothing, and neither does a
  silent host, because the process may still be running. Only the CPUs of a very short job are given
  out before its end, to a job that its agent holds back until then; see `prefetch`.
- The ranks of a multi-node run are assigned, stopped and requeued together; see `multi_node`.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from gpudeck.models.agent import CPUS_STAYED_BUSY, MISSED_START_DEADLINE, End
from gpudeck.models.state import Ending, State
from gpudeck_broker.core import (
    admission,
    checkpoints,
    diagnosis,
    multi_node,
    prefetch,
    retries,
    run_history,
    transfers,
)
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.dependencies import Resolution
from gpudeck_broker.core.model import (
    NO_ADJUSTMENTS,
    Attempt,
    Job,
    JobArray,
    RunOutcome,
    Shape,
    StopReason,
    Task,
)
from gpudeck_broker.core.retries import Requeue
from gpudeck_broker.core.scheduler import Placement

_AFTER_AN_ATTEMPT = {
    State.QUEUED,
    State.COMPLETED,
    State.FAILED,
    State.CANCELLED,
    State.PREEMPTED,
    State.ORPHANED,
}

TRANSITIONS: dict[State, set[State]] = {
    State.QUEUED: {State.ASSIGNED, State.CANCELLED, State.SCHEDULING_TIMEOUT},
    State.ASSIGNED: {State.RUNNING, *_AFTER_AN_ATTEMPT},
    State.RUNNING: _AFTER_AN_ATTEMPT,
}
"""The states that a job may go to from each live state. A state that is not a key is final."""


class IllegalTransition(Exception):
    """A change of state that `TRANSITIONS` forbids: a fault in the broker, never in a request."""


# From the queue to a running process


def set_held(cluster: Cluster, jobs: Sequence[Job], held: bool, **event_payload: Any) -> None:
    """Hold or release queued jobs. Their time in the queue starts again."""
    admission.withdraw(cluster, jobs)
    for job in jobs:
        job.held = held
        job.ready_at = cluster.now
        cluster.mark_job_changed(job)
    admission.admit(cluster, jobs)
    cluster.emit_for_jobs("job_held" if held else "job_released", jobs, **event_payload)


def schedule(cluster: Cluster, should_stop: Callable[[], bool] | None = None) -> bool:
    """Run one scheduling pass, and carry out the starts and preemptions that it decides on.

    Returns False if `should_stop` ended the pass early, so that another is needed.
    """

    def start(job: Job, *placements: Placement) -> None:
        dispatch(cluster, job, *placements)

    def preempt_for(attempt: Attempt, job: Job) -> None:
        cause = f"job {job.id} ({job.spec.owner}, priority {job.spec.priority})"
        preempt(cluster, attempt, cause, for_job=job.id)

    def plan() -> bool:
        return cluster.scheduler.plan(cluster.now, start, preempt_for, should_stop)

    cluster.scheduler.pause_arrays(admission.paused_arrays(cluster))
    if cluster.prefetching_hosts:
        prefetch.review(cluster)
    if not plan():
        return False
    if cluster.prefetching_hosts:
        # The jobs that have just started may be short too.
        if prefetch.review(cluster) and not plan():
            return False
        prefetch.stop_at_quiet_hosts(cluster)
    if cluster.bookings:
        for attempt, job, booking in cluster.scheduler.take_back_lent_cards(cluster.now):
            cause = f"job {job.id} ({job.spec.owner}), for booking {booking.id}"
            preempt(cluster, attempt, cause, for_job=job.id, booking=booking.id)
    return True


def dispatch(cluster: Cluster, job: Job, *placements: Placement) -> None:
    """Assign a queued job to a host for each of its ranks. `reconcile` later tells the agents."""
    admission.withdraw(cluster, [job])
    ranks = [_new_attempt(cluster, job, *each) for each in enumerate(placements)]
    host, claim = ranks[0].task.host, ranks[0].task.claim
    _transition(cluster, [job], State.ASSIGNED)
    job.live = ranks[0]
    job.worker = host
    job.gpu_indices = tuple(claim.gpu_indices)

    adjustments = job.adjustments
    lost_its_files = adjustments.resumed_key is not None and adjustments.resume_on is None
    if not job.attempt and not lost_its_files:
        job.warning = None  # so far, a warning can only say that no worker could run the job
    keeps_files = adjustments.moves_to or adjustments.rank_hosts
    if adjustments.resume_on not in (None, host) and not keeps_files:
        checkpoints.leave_behind(cluster, job, "where it failed as soon as it started")

    payload = {"worker": host, "gpu_indices": claim.gpu_indices, "attempt": job.attempt}
    if len(ranks) > 1:
        multi_node.link_ranks(ranks)
        job.tasks = multi_node.task_statuses(job.live)
        payload["workers"] = [placement.host for placement in placements]
    else:
        cluster.host_health.record_dispatch(job.live)
    for attempt in ranks:
        cluster.changes.new_attempts[attempt.key] = attempt
        open_attempt(cluster, attempt)
    cluster.emit("job_dispatched", job, source="broker", **payload)


def _new_attempt(cluster: Cluster, job: Job, rank: int, placement: Placement) -> Attempt:
    task = Task(
        placement.host,
        placement.claim,
        placement.card_model,
        placement.gpu_share,
        placement.vram_reserved_gb,
        rank=rank,
    )
    return Attempt(
        key=f"{job.id}.{job.attempt}.{cluster.nonce()}",
        job=job,
        number=job.attempt,
        task=task,
        assigned_at=cluster.now,
        waited_s=max(0, cluster.now - (job.ready_at or job.submitted_at)),
        offered=False,
    )


def open_attempt(cluster: Cluster, attempt: Attempt) -> None:
    """Index a new or reloaded attempt, and take its resources from its host's capacity."""
    cluster.attempts[attempt.key] = attempt
    cluster.workers[attempt.task.host].attempts[attempt.key] = attempt
    cluster.scheduler.attempt_assigned(attempt, cluster.now)


def mark_ready(cluster: Cluster, attempt: Attempt, port: int | None) -> None:
    """Note whether a rank is ready to start, and let the whole run start once all its ranks are."""
    attempt.ready_port = port
    if not multi_node.is_ready_to_start(attempt):
        return
    for rank in attempt.peers:
        # The hosts were chosen as if the job started at once, but staging can take minutes.
        if cluster.now > cluster.scheduler.latest_start(rank, cluster.now):
            _call_off_start(cluster, rank, _why_start_is_too_late(cluster, rank))
            return
    for rank in attempt.peers:
        rank.master_port = attempt.peers[0].ready_port
        cluster.mark_attempt_changed(rank)


def _why_start_is_too_late(cluster: Cluster, attempt: Attempt) -> str:
    booking = cluster.scheduler.next_booking_closed_to(attempt, cluster.now)
    named = f"{booking.kind} {booking.id}" if booking else "a booking"
    return f"it would now overlap {named}"


def _why_start_was_stopped(cluster: Cluster, attempt: Attempt, end: End) -> str:
    if end.reason == MISSED_START_DEADLINE:
        return _why_start_is_too_late(cluster, attempt)
    if end.reason == CPUS_STAYED_BUSY:
        return "the jobs whose CPUs it was to get ran for longer than expected"
    return "it was preempted before it started"


def mark_started(cluster: Cluster, attempt: Attempt, ago_s: float, pid: int | None) -> None:
    """Record that an attempt's process started `ago_s` seconds ago."""
    job = attempt.job
    # Only an adopted process can be older than its attempt.
    earliest = 0 if job.spec.adopt_pid else attempt.assigned_at
    attempt.started_at = max(earliest, cluster.now - ago_s)
    attempt.task.pid = pid
    cluster.mark_attempt_changed(attempt)
    if not attempt.is_live:
        return
    attempt.state = State.RUNNING
    if attempt.peers:
        _update_tasks(cluster, attempt)
    if job.state is State.ASSIGNED:
        _transition(cluster, [job], State.RUNNING)
        job.started_at = attempt.started_at
        if job.adjustments.moves_to:
            transfers.finish_move(cluster, attempt)
        cluster.emit("job_started", job, source="worker", worker=attempt.task.host, pid=pid)


# Stopping and ending an attempt


def order_stop(
    cluster: Cluster, attempt: Attempt, reason: StopReason, **event_payload: object
) -> None:
    """Have the agents stop all ranks of an attempt. No state changes until the agents report."""
    for rank in multi_node.live_ranks(attempt):
        rank.stop = reason
        cluster.scheduler.attempt_stopping(rank)
        cluster.mark_attempt_changed(rank)
    cluster.mark_job_changed(attempt.job)
    cluster.emit("job_stopping", attempt.job, source="broker", reason=reason, **event_payload)


def preempt(
    cluster: Cluster,
    attempt: Attempt,
    cause: str,
    reason: StopReason = "preempted",
    **event_payload: object,
) -> None:
    """Have the agent stop an attempt for `cause`: the job or user that its outcome will name."""
    for rank in multi_node.live_ranks(attempt):
        cluster.preempted_by[rank.key] = cause
    order_stop(cluster, attempt, reason, **event_payload)


def end_attempt(cluster: Cluster, attempt: Attempt, end: End) -> None:
    """Close an attempt whose end the agent has reported, and requeue or finish its job."""
    outcome = retries.attempt_outcome(attempt, end, cluster.preempted_by.get(attempt.key))
    if attempt.peers:
        _end_rank(cluster, attempt, end, outcome)
        return
    # The log of a job that missed its deadline may hold a notice from its supervisor.
    has_output = end.log_size and end.reason != MISSED_START_DEADLINE
    never_ran = attempt.started_at is None and not has_output
    if outcome.state is State.PREEMPTED and never_ran and not attempt.given_up:
        revoke_attempt(cluster, attempt, _why_start_was_stopped(cluster, attempt, end))
        return
    if outcome.state is State.FAILED and attempt.job.adjustments.moves_to and attempt.is_live:
        transfers.abandon_move(cluster, attempt.job, outcome.detail)
        revoke_attempt(cluster, attempt, "its files could not be moved")
        return
    close_attempt(cluster, attempt, end, outcome)
    if attempt.given_up:
        _record_late_result(cluster, attempt, end)
        return
    # The order matters: `checkpoints` looks at whether the host has just been drained, and
    # `retries` at where the job's files are.
    run_history.update_host_health(cluster, attempt)
    checkpoints.record_files(cluster, attempt, end)
    run_history.record_run_time(cluster, attempt)
    prefetch.record_end(cluster, attempt)
    _requeue_or_finish(cluster, attempt, end, outcome)


def give_up_attempt(cluster: Cluster, attempt: Attempt, detail: str) -> None:
    """Requeue or finish the job of an attempt whose host has been silent for too long.

    The attempt stays open, since it may well be running. If the job is requeued, the attempt is
    stopped when its host returns.
    """
    if not attempt.offered or multi_node.is_at_barrier(attempt):
        revoke_attempt(cluster, attempt)
        return
    end = End(reason=Ending.WORKER_GIVEN_UP, detail=detail)
    attempt.given_up = True
    attempt.state = State.ORPHANED
    attempt.reason = end.reason
    attempt.detail = detail
    cluster.mark_attempt_changed(attempt)
    if attempt.peers:
        attempt.stop = "superseded"  # a rank is of no use alone
        _continue_without_rank(cluster, attempt)
        return
    _requeue_or_finish(cluster, attempt, end, retries.attempt_outcome(attempt, end))
    if attempt.job.state is State.QUEUED:
        attempt.stop = "superseded"


def revoke_attempt(cluster: Cluster, attempt: Attempt, why: str | None = None) -> None:
    """Undo an attempt that never ran, leaving the job as if it had not been assigned.

    The job ends instead if it is being cancelled, or if it was adopted and so cannot be started.
    """
    job = attempt.job
    if attempt.peers:
        _call_off_start(
            cluster, attempt, why or f"{attempt.task.host} stopped responding before the start"
        )
        return
    why = why or f"{attempt.task.host} stopped responding before it got the job"
    if job.cancel_wish:
        outcome = RunOutcome(State.CANCELLED, Ending.CANCELLED, job.cancel_wish)
    else:
        outcome = RunOutcome(State.ORPHANED, Ending.ATTEMPT_LOST, f"The job never started: {why}.")
    close_attempt(cluster, attempt, End(), outcome)
    job.live = None
    if job.spec.adopt_pid:
        finish_jobs(cluster, [job], outcome)
        return
    attempt.state = State.QUEUED
    _unassign(cluster, job)
    transfers.call_off_move(job)
    if job.cancel_wish:
        finish_jobs(cluster, [job], outcome)
    else:
        cluster.emit("job_requeued", job, attempt=job.attempt, why=why, reason=outcome.reason)
        admission.admit(cluster, [job])


def close_attempt(cluster: Cluster, attempt: Attempt, end: End, outcome: RunOutcome) -> None:
    """Record the end on an attempt and free its resources, without changing its job."""
    began_at = attempt.started_at or attempt.assigned_at
    attempt.finished_at = max(began_at, cluster.now - end.ended_ago_s)
    attempt.state = outcome.state
    attempt.reason = outcome.reason
    attempt.detail = outcome.detail
    attempt.exit_code = end.exit_code
    attempt.task.log_size = end.log_size
    run_history.record_peaks(attempt, end.peak_vram_gb, end.peak_ram_gb)
    cluster.mark_attempt_changed(attempt)
    del cluster.attempts[attempt.key]
    del cluster.workers[attempt.task.host].attempts[attempt.key]
    cluster.preempted_by.pop(attempt.key, None)
    cluster.closed_attempt_keys[attempt.key] = None
    cluster.scheduler.attempt_ended(attempt, cluster.now)


def _requeue_or_finish(cluster: Cluster, attempt: Attempt, end: End, outcome: RunOutcome) -> None:
    """Ask `retries` what becomes of a job whose attempt is over, and do that."""
    job = attempt.job

    def could_run(shape: Shape) -> bool:
        return bool(cluster.scheduler.eligible_hosts(shape, job.spec.request.max_wall_s))

    step = retries.decide_next_step(attempt, end, outcome, could_run)
    job.live = None
    _warn_from_end(cluster, job, end)
    if isinstance(step, Requeue):
        _requeue(cluster, job, step, outcome)
        has_files = job.adjustments.host_with_files(attempt.task.rank)
        unreported = end.reason in (Ending.ATTEMPT_LOST, Ending.WORKER_GIVEN_UP)
        if unreported and attempt.started_at is not None and not has_files:
            checkpoints.warn_of_unknown_files(cluster, attempt)
    else:
        job.exit_code = end.exit_code
        finish_jobs(cluster, [job], step)
        if not any(rank.given_up for rank in attempt.ranks):
            job.finished_at = max(rank.finished_at or 0 for rank in attempt.ranks)


def _warn_from_end(cluster: Cluster, job: Job, end: End) -> None:
    """Put on a job the NaN loss or the note that its agent reported with an end."""
    if end.nan_metric:
        diagnosis.flag_nan(cluster, job, end.nan_metric)
    job.warning = end.note or job.warning


def _requeue(cluster: Cluster, job: Job, step: Requeue, outcome: RunOutcome) -> None:
    _unassign(cluster, job)
    cluster.emit("job_requeued", job, attempt=job.attempt, why=step.why, reason=outcome.reason)
    job.attempt += 1
    # Preemptions shield a job from further ones, which a job must not be able to earn by itself.
    if outcome.state is State.PREEMPTED and outcome.reason != Ending.REQUEUED:
        job.preemptions += 1
    job.adjustments = NO_ADJUSTMENTS if step.adjustments == NO_ADJUSTMENTS else step.adjustments
    if not step.keeps_place:
        job.ready_at = cluster.now
    if step.is_retry:
        job.retries += 1
        job.retry_at = cluster.now + step.delay_s
    admission.admit(cluster, [job])


def _unassign(cluster: Cluster, job: Job) -> None:
    _transition(cluster, [job], State.QUEUED)
    job.worker = None
    job.gpu_indices = ()
    job.tasks = ()
    job.started_at = None


def _record_late_result(cluster: Cluster, attempt: Attempt, end: End) -> None:
    """Log the end of an attempt that was given up, and note its files for `rerun --resume`."""
    job = attempt.job
    if job.state is State.ORPHANED and attempt.number == job.attempt:
        checkpoints.record_files(cluster, attempt, end)
    cluster.emit(
        "late_result",
        job,
        source="worker",
        worker=attempt.task.host,
        attempt=attempt.number,
        exit_code=end.exit_code,
        state=attempt.state,
    )


# The ranks of a multi-node run


def _end_rank(cluster: Cluster, attempt: Attempt, end: End, outcome: RunOutcome) -> None:
    """Close one rank.

    Host health is not updated, since a rank's failure says little about its host.
    """
    if attempt.given_up:
        # Its state stays, since the run may yet be judged by it.
        close_attempt(
            cluster, attempt, end, RunOutcome(attempt.state, attempt.reason, attempt.detail)
        )
        if not multi_node.is_at_barrier(attempt):
            _record_late_result(cluster, attempt, end)
        return
    close_attempt(cluster, attempt, end, outcome)
    was_handed_back = end.reason in (MISSED_START_DEADLINE, CPUS_STAYED_BUSY)
    cannot_begin = multi_node.is_at_barrier(attempt) or was_handed_back
    if outcome.state is State.PREEMPTED and cannot_begin:
        _call_off_start(cluster, attempt, _why_start_was_stopped(cluster, attempt, end))
        return
    checkpoints.record_files(cluster, attempt, end)
    _warn_from_end(cluster, attempt.job, end)
    _continue_without_rank(cluster, attempt)


def _continue_without_rank(cluster: Cluster, attempt: Attempt) -> None:
    """Stop the other ranks if the run cannot go on, and after the last, requeue or end the job."""
    _update_tasks(cluster, attempt)
    live = multi_node.live_ranks(attempt)
    if live:
        attempt.job.live = live[0]
        if multi_node.ends_the_run(attempt) and not live[0].stop:
            order_stop(cluster, live[0], "peer_ended", rank=attempt.task.rank)
        return
    deciding = multi_node.deciding_rank(attempt)
    attempt.job.tasks = multi_node.task_statuses(attempt, deciding)
    run_history.record_run_time(cluster, attempt.peers[0])
    _requeue_or_finish(cluster, deciding, *multi_node.result_of_run(deciding))


def _call_off_start(cluster: Cluster, attempt: Attempt, why: str) -> None:
    """Put back in the queue a job whose ranks are at the barrier. That counts as no retry.

    A rank that its agent may know of stays open, like any that is given up, until the agent
    confirms its stop.
    """
    job = attempt.job
    outcome = RunOutcome(State.CANCELLED, Ending.SUPERSEDED, f"The job never started: {why}.")
    for rank in multi_node.live_ranks(attempt):
        if rank.offered:
            rank.given_up = True
            rank.stop = "superseded"
            rank.state, rank.reason, rank.detail = outcome.state, outcome.reason, outcome.detail
            cluster.mark_attempt_changed(rank)
        else:
            close_attempt(cluster, rank, End(), outcome)
    job.live = None
    if job.cancel_wish:
        _update_tasks(cluster, attempt)
        finish_jobs(cluster, [job], RunOutcome(State.CANCELLED, Ending.CANCELLED, job.cancel_wish))
    else:
        _requeue(cluster, job, retries.requeue_before_start(why, job.adjustments), outcome)


def _update_tasks(cluster: Cluster, attempt: Attempt) -> None:
    attempt.job.tasks = multi_node.task_statuses(attempt)
    cluster.mark_job_changed(attempt.job)


# Ending a job


def finish_jobs(cluster: Cluster, jobs: Sequence[Job], outcome: RunOutcome) -> None:
    """Give jobs their final state, and follow that through to their arrays and their children.

    The jobs must have no live attempt. Children that are cancelled go on a work list instead of
    into a recursive call, since a chain can be thousands of jobs long.
    """
    work = deque([(jobs, outcome)])
    while work:
        jobs, outcome = work.popleft()
        jobs = [job for job in jobs if job.id in cluster.jobs]
        _set_final_state(cluster, jobs, outcome)
        for children, failure in _propagate_end(cluster, jobs, outcome):
            if failure:
                # Off the queue at once, or another parent's end could unblock them meanwhile.
                admission.withdraw(cluster, children)
                work.append((children, failure))
            else:
                admission.unblock(cluster, children)


def _set_final_state(cluster: Cluster, jobs: Sequence[Job], outcome: RunOutcome) -> None:
    queued = [job for job in jobs if job.state is State.QUEUED]
    if queued:
        admission.withdraw(cluster, queued)
        for job in queued:
            # The attempt that the job was waiting to make will not happen.
            job.attempt = max(0, job.attempt - 1)
    _transition(cluster, jobs, outcome.state)
    for job in jobs:
        job.held = False
        job.reason = outcome.reason
        job.detail = outcome.detail
        if outcome.cause_id is not None:
            job.cause_id = outcome.cause_id
            job.warning = outcome.detail
    payload = {"exit_code": jobs[0].exit_code, "worker": jobs[0].worker} if len(jobs) == 1 else {}
    if outcome.by:
        payload["by"] = outcome.by
    cluster.emit_for_jobs(
        f"job_{outcome.state}", jobs, **payload, reason=outcome.reason, detail=outcome.detail
    )


def _propagate_end(
    cluster: Cluster, jobs: Sequence[Job], outcome: RunOutcome
) -> Iterator[Resolution]:
    """Update the arrays of ended jobs, and yield the children of the jobs and of the arrays."""
    dependencies = cluster.waiting.dependencies
    for job in jobs:
        if outcome.state is State.COMPLETED:
            transfers.parent_completed(cluster, job)
        yield from dependencies.job_ended(job, outcome)
    one_member_each = {job.array_id: job for job in jobs if job.array_id is not None}
    for array_id, member in one_member_each.items():
        array = cluster.arrays[array_id]
        if outcome.state is State.FAILED:
            _hold_array_at_max_failures(cluster, array, member.spec.request.max_failures)
        if not array.is_live:
            counts = {str(state): count for state, count in array.states.items() if count}
            cluster.emit("array_ended", member, array_id=array.id, states=counts)
        yield from dependencies.member_ended(array, member, outcome)


def _hold_array_at_max_failures(
    cluster: Cluster, array: JobArray, max_failures: int | None
) -> None:
    """Hold an array's queued members each time that another `max_failures` have failed."""
    if max_failures and array.states[State.FAILED] % max_failures == 0:
        members = cluster.live_members(array)
        queued = [job for job in members if job.state is State.QUEUED and not job.held]
        set_held(cluster, queued, True, reason="max_failures")


def _transition(cluster: Cluster, jobs: Iterable[Job], new_state: State) -> None:
    """Move jobs to a state that `TRANSITIONS` allows, and keep the counts by state true."""
    is_final = new_state not in TRANSITIONS
    now = cluster.now
    # In groups, so that the counts of a large array are updated once.
    for (array_id, old_state), members in groupby(jobs, attrgetter("array_id", "state")):
        group = list(members)
        if new_state not in TRANSITIONS.get(old_state, ()):
            raise IllegalTransition(f"job {group[0].id} cannot go from {old_state} to {new_state}")
        counters = [cluster.state_counts]
        if array_id is not None:
            counters.append(cluster.arrays[array_id].states)
        for counter in counters:
            counter[old_state] -= len(group)
            counter[new_state] += len(group)
        for job in group:
            job.state = new_state
            cluster.mark_job_changed(job)
            if is_final:
                job.finished_at = max(now, job.started_at) if job.started_at else now
                cluster.recent[job.id] = cluster.jobs.pop(job.id)
