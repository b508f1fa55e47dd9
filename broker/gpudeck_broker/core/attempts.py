"""An attempt's life: it is made, starts, is told to stop, and ends or is given up."""

from dataclasses import replace

from gpudeck.wire.agent import End
from gpudeck.wire.state import Ending, State
from gpudeck_broker.core import outcome, readiness, saved_files
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.ending import Fate, finish
from gpudeck_broker.core.lifecycle import move
from gpudeck_broker.core.model import NO_ADJUSTMENTS, Attempt, Job, StopReason, Worker
from gpudeck_broker.core.outcome import Requeue
from gpudeck_broker.core.scheduling import Placement
from gpudeck_broker.core.shape import Shape, traits_of


def schedule(cluster: Cluster) -> None:
    """One pass of the scheduler."""

    def start(job: Job, placement: Placement) -> None:
        dispatch(cluster, job, placement)

    def preempt(attempt: Attempt, beneficiary: Job) -> None:
        order_stop(cluster, attempt, "preempted", for_job=beneficiary.id)

    cluster.scheduler.pause_arrays(readiness.paused_arrays(cluster))
    cluster.scheduler.plan(cluster.now, start, preempt)


def dispatch(cluster: Cluster, job: Job, placement: Placement) -> Attempt:
    readiness.withdraw(cluster, [job])
    attempt = Attempt(
        key=f"{job.id}.{job.attempt}.{cluster.nonce()}",
        job=job,
        number=job.attempt,
        host=placement.host,
        claim=placement.claim,
        assigned_at=cluster.now,
        waited_s=max(0, cluster.now - (job.ready_at or job.submitted_at)),
        card_model=placement.card_model,
        gpu_share=placement.gpu_share,
        vram_reserved_gb=placement.vram_reserved_gb,
        offered=False,
    )
    move(cluster, [job], State.ASSIGNED)
    job.live, job.worker, job.gpu_indices = attempt, attempt.host, tuple(attempt.claim.gpu_indices)
    saved = job.adjustments
    lost_its_files = saved.resumed_from is not None and saved.resume_on is None
    if not job.attempt and not lost_its_files:
        job.warning = None  # all that it can say so far is that no worker could run it
    if saved.resume_on not in (None, attempt.host):
        saved_files.leave_behind(cluster, job, "where it failed as soon as it started")
    cluster.changes.new_attempts[attempt.key] = attempt
    attach(cluster, attempt)
    cluster.suspects.dispatched(attempt)
    cards = attempt.claim.gpu_indices
    cluster.emit("job_dispatched", job, worker=attempt.host, gpu_indices=cards, attempt=job.attempt)
    return attempt


def attach(cluster: Cluster, attempt: Attempt) -> None:
    cluster.attempts[attempt.key] = attempt
    cluster.workers[attempt.host].attempts[attempt.key] = attempt
    cluster.scheduler.started(attempt, cluster.now)


def mark_started(cluster: Cluster, attempt: Attempt, ago_s: float, pid: int | None) -> None:
    job = attempt.job
    earliest = 0 if job.spec.adopt_pid else attempt.assigned_at
    attempt.started_at, attempt.pid = max(earliest, cluster.now - ago_s), pid
    cluster.touch_attempt(attempt)
    if job.live is attempt:
        attempt.state = State.RUNNING
        move(cluster, [job], State.RUNNING)
        job.started_at = attempt.started_at
        cluster.emit("job_started", job, source="worker", worker=attempt.host, pid=pid)


def order_stop(cluster: Cluster, attempt: Attempt, reason: StopReason, **payload: object) -> None:
    attempt.stop = reason
    cluster.touch_attempt(attempt)
    cluster.touch(attempt.job)
    cluster.emit("job_stopping", attempt.job, source="broker", reason=reason, **payload)


def end_attempt(cluster: Cluster, attempt: Attempt, end: End) -> None:
    fate = outcome.attempt_fate(attempt, end)
    never_ran = attempt.started_at is None and not end.log_size
    if fate.state is State.PREEMPTED and never_ran and not attempt.given_up:
        take_back(cluster, attempt, "it was preempted before it started")
        return
    close(cluster, attempt, end, fate)
    if attempt.given_up:
        if attempt.job.state is State.ORPHANED and attempt.number == attempt.job.attempt:
            saved_files.record(cluster, attempt, end)
        facts = {"attempt": attempt.number, "exit_code": end.exit_code, "state": fate.state}
        cluster.emit("late_result", attempt.job, source="worker", worker=attempt.host, **facts)
        return
    _judge_host(cluster, attempt)
    saved_files.record(cluster, attempt, end)
    learn_from(cluster, attempt)
    _move_on(cluster, attempt, end, fate)


def give_up(cluster: Cluster, attempt: Attempt, detail: str) -> None:
    """Lets the job move on. The attempt stays open, since it may well be running."""
    if not attempt.offered:
        take_back(cluster, attempt)
        return
    end = End(reason=Ending.WORKER_GIVEN_UP, detail=detail)
    attempt.given_up, attempt.state = True, State.ORPHANED
    attempt.reason, attempt.detail = end.reason, detail
    cluster.touch_attempt(attempt)
    _move_on(cluster, attempt, end, outcome.attempt_fate(attempt, end))
    if attempt.job.state is State.QUEUED:
        attempt.stop = "superseded"


def take_back(cluster: Cluster, attempt: Attempt, why: str | None = None) -> None:
    """Undo an assignment that never ran, leaving the job as if it had not been assigned."""
    job, why = attempt.job, why or f"{attempt.host} fell silent before it was told"
    if job.cancel_wish:
        fate = Fate(State.CANCELLED, Ending.CANCELLED, job.cancel_wish)
    else:
        fate = Fate(State.ORPHANED, Ending.ATTEMPT_LOST, f"It never started: {why}.")
    close(cluster, attempt, End(), fate)
    job.live = None
    if job.spec.adopt_pid:
        finish(cluster, [job], fate)
        return
    attempt.state = State.QUEUED
    _back_to_queue(cluster, job)
    if job.cancel_wish:
        finish(cluster, [job], fate)
    else:
        cluster.emit("job_requeued", job, attempt=job.attempt, why=why, reason=fate.reason)
        readiness.admit(cluster, [job])


def close(cluster: Cluster, attempt: Attempt, end: End, fate: Fate) -> None:
    """Records the end on the attempt alone, and frees what it held."""
    began = attempt.started_at or attempt.assigned_at
    attempt.finished_at = max(began, cluster.now - end.ended_ago_s)
    attempt.state, attempt.reason, attempt.detail = fate.state, fate.reason, fate.detail
    attempt.exit_code, attempt.log_size = end.exit_code, end.log_size
    attempt.peak_vram_gb = peak(attempt.peak_vram_gb, end.peak_vram_gb)
    attempt.peak_ram_gb = peak(attempt.peak_ram_gb, end.peak_ram_gb)
    cluster.touch_attempt(attempt)
    del cluster.attempts[attempt.key]
    del cluster.workers[attempt.host].attempts[attempt.key]
    cluster.closed_keys[attempt.key] = None
    cluster.scheduler.ended(attempt, cluster.now)


def peak(old: float | None, new: float | None) -> float | None:
    return old if new is None else max(old or 0, new)


def learn_from(cluster: Cluster, attempt: Attempt) -> None:
    """Add an ended attempt to the history of run times, unless it was preempted or lost."""
    job, started, finished = attempt.job, attempt.started_at, attempt.finished_at
    if started is None or finished is None or attempt.state in (State.PREEMPTED, State.ORPHANED):
        return
    traits = replace(traits_of(job), card_model=attempt.card_model)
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


def _move_on(cluster: Cluster, attempt: Attempt, end: End, fate: Fate) -> None:
    job = attempt.job

    def could_run(shape: Shape) -> bool:
        return bool(cluster.scheduler.could_run(shape, job.spec.request.max_wall_s))

    step = outcome.next_step(attempt, end, fate, could_run)
    job.live, job.warning = None, end.note or job.warning
    if isinstance(step, Requeue):
        _requeue(cluster, job, step, fate)
        unreported = end.reason in (Ending.ATTEMPT_LOST, Ending.WORKER_GIVEN_UP)
        if unreported and attempt.started_at is not None and not job.adjustments.resume_on:
            saved_files.warn_of_unknown_files(cluster, attempt)
    else:
        job.exit_code = end.exit_code
        finish(cluster, [job], step)
        job.finished_at = attempt.finished_at or job.finished_at


def _requeue(cluster: Cluster, job: Job, step: Requeue, fate: Fate) -> None:
    _back_to_queue(cluster, job)
    cluster.emit("job_requeued", job, attempt=job.attempt, why=step.why, reason=fate.reason)
    job.attempt += 1
    job.preemptions += fate.state is State.PREEMPTED
    job.adjustments = NO_ADJUSTMENTS if step.adjustments == NO_ADJUSTMENTS else step.adjustments
    if not step.keeps_place:
        job.ready_at = cluster.now
    if step.is_retry:
        job.retries += 1
        job.retry_at = cluster.now + step.delay_s
    readiness.admit(cluster, [job])


def _back_to_queue(cluster: Cluster, job: Job) -> None:
    move(cluster, [job], State.QUEUED)
    job.worker, job.gpu_indices, job.started_at = None, (), None


def _judge_host(cluster: Cluster, attempt: Attempt) -> None:
    verdict = cluster.suspects.ended(attempt)
    worker = cluster.workers[attempt.host]
    if verdict.reason and worker.drain_reason is None:
        worker.drain_reason = verdict.reason
        cluster.touch_worker(worker)
        cluster.emit("worker_taken_out", host=worker.host, reason=verdict.reason)
        saved_files.release_crashed(cluster, worker.host)
    for host in {worker.host, *verdict.forgiven} & cluster.workers.keys():
        _set_doubt(cluster, cluster.workers[host])
    for host, reason in verdict.cleared.items():
        if (other := cluster.workers.get(host)) and other.drain_reason == reason:
            other.drain_reason = None
            cluster.touch_worker(other)
            cluster.emit("worker_undrained", host=host, reason="the jobs fail elsewhere too")


def _set_doubt(cluster: Cluster, worker: Worker) -> None:
    if worker.doubted != cluster.suspects.doubts(worker.host, cluster.now):
        worker.doubted = not worker.doubted
        cluster.scheduler.worker_changed(worker.host)
