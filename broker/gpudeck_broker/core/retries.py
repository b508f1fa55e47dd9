"""What the end of an attempt means for its job: a final state, or another attempt."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpudeck.models.agent import End
from gpudeck.models.request import JobRequest
from gpudeck.models.state import Ending, State
from gpudeck.units import format_size
from gpudeck_broker.core.model import Adjustments, Attempt, RunOutcome, Shape
from gpudeck_broker.core.shape import shape_of

LOST = {
    Ending.HOST_REBOOTED,
    Ending.SUPERVISOR_KILLED,
    Ending.ATTEMPT_LOST,
    Ending.WORKER_GIVEN_UP,
}
MISSING = {Ending.FOLDER_MISSING, Ending.PROGRAM_MISSING}
_DECIDED_BY_CODE = {None, Ending.EXIT_CODE, Ending.SIGNAL, Ending.CUDA_OUT_OF_MEMORY}

# Bounds on a job that takes its host down each time, or that no card is large enough for.
RERUNS_AFTER_LOSS = 3
RERUNS_AFTER_OOM = 3
VRAM_GROWTH = 1.5
FAILED_HOSTS_KEPT = 8

CouldRun = Callable[[Shape], bool]


@dataclass(frozen=True, slots=True)
class Requeue:
    why: str
    adjustments: Adjustments
    is_retry: bool = False
    keeps_place: bool = False
    """The job has not used up its turn, so its time in the queue still counts."""
    delay_s: float = 0


def attempt_outcome(attempt: Attempt, end: End) -> RunOutcome:
    """How the attempt itself went."""
    request = attempt.job.spec.request
    if end.reason in LOST:
        return RunOutcome(State.ORPHANED, end.reason, end.detail)
    if end.stopped and attempt.stop == "preempted":
        return RunOutcome(State.PREEMPTED, Ending.PREEMPTED, "It was stopped to make room.")
    if end.stopped and attempt.stop == "superseded":
        return RunOutcome(State.CANCELLED, Ending.SUPERSEDED, "A later attempt took its place.")
    if end.stopped and attempt.stop:
        return RunOutcome(State.CANCELLED, Ending.CANCELLED, attempt.job.cancel_wish)
    if end.reason == Ending.ADOPTED_ENDED:
        return RunOutcome(State.COMPLETED, end.reason, end.detail)
    if end.reason in _DECIDED_BY_CODE and end.exit_code in request.success_codes:
        return RunOutcome(State.COMPLETED)
    detail = end.detail or f"It exited with code {end.exit_code}."
    return RunOutcome(State.FAILED, end.reason or Ending.EXIT_CODE, detail)


def next_step(
    attempt: Attempt, end: End, outcome: RunOutcome, could_run: CouldRun
) -> RunOutcome | Requeue:
    """Decide between a final state and another attempt. The job's files are already recorded."""
    job = attempt.job
    requeue = None if job.spec.adopt_pid else _requeue(attempt, end, outcome, could_run)
    if job.cancel_wish and (requeue or outcome.state in (State.ORPHANED, State.PREEMPTED)):
        return RunOutcome(State.CANCELLED, Ending.CANCELLED, job.cancel_wish)
    return requeue or outcome


def _requeue(
    attempt: Attempt, end: End, outcome: RunOutcome, could_run: CouldRun
) -> Requeue | None:
    job, request = attempt.job, attempt.job.spec.request
    learned = job.adjustments
    if outcome.state is State.PREEMPTED:
        return Requeue("preempted", learned, keeps_place=True) if request.requeue else None
    if outcome.state is State.ORPHANED:
        allowed = job.retries < max(RERUNS_AFTER_LOSS, request.max_retries)
        again = Requeue("its attempt was lost", learned, is_retry=True)
        return again if request.requires.idempotent and allowed else None
    if outcome.state is not State.FAILED:
        return None
    if end.reason in MISSING and attempt.started_at is None:
        return _elsewhere(attempt, could_run)
    if end.reason == Ending.WALL_TIMEOUT:
        return _after_time_limit(request, learned)
    others = [host for host in learned.failed_on if host != attempt.task.host]
    learned = replace(learned, failed_on=(*others, attempt.task.host)[-FAILED_HOSTS_KEPT:])
    larger = end.reason == Ending.CUDA_OUT_OF_MEMORY and _more_vram(attempt, learned, could_run)
    if larger or not _may_retry(request, job.retries, end):
        return larger or None
    why = f"retry {job.retries + 1} of {request.max_retries}"
    return Requeue(why, learned, is_retry=True, delay_s=request.retry_delay_s)


def _after_time_limit(request: JobRequest, learned: Adjustments) -> Requeue | None:
    count = learned.timeout_retries + 1
    if count > request.max_timeout_retries:
        return None
    why = f"time limit reached; timeout retry {count} of {request.max_timeout_retries}"
    return Requeue(why, replace(learned, timeout_retries=count))


def _may_retry(request: JobRequest, retries: int, end: End) -> bool:
    if retries >= request.max_retries or end.reason in MISSING:
        return False
    temporary = not request.retry_codes or end.exit_code in request.retry_codes
    return temporary and end.exit_code not in request.fail_codes


def _elsewhere(attempt: Attempt, could_run: CouldRun) -> Requeue | None:
    """A job that is tied to this host fails here instead, and so keeps its files."""
    shape, learned = shape_of(attempt.job), attempt.job.adjustments
    if not could_run(replace(shape, lacking=shape.lacking | {attempt.task.host})):
        return None
    why = f"{attempt.task.host} lacks its folder or program"
    return Requeue(
        why, replace(learned, lacking=learned.lacking | {attempt.task.host}), keeps_place=True
    )


def _more_vram(attempt: Attempt, learned: Adjustments, could_run: CouldRun) -> Requeue | None:
    job, claim = attempt.job, attempt.task.claim
    allowed = job.retries < max(RERUNS_AFTER_OOM, job.spec.request.max_retries)
    if not job.spec.request.retry_on_oom or not claim.gpus or not allowed:
        return None
    had = max(attempt.task.vram_reserved_gb / claim.gpus, claim.vram_gb, attempt.peak_vram_gb or 0)
    # A whole card can only give way to a larger one; a share grows as far as some card allows.
    steps = (1.1,) if claim.exclusive else (VRAM_GROWTH, 1.25, 1.1)
    shape = shape_of(job)
    for vram_gb in (round(max(had, 1) * step, 1) for step in steps):
        if could_run(replace(shape, vram_gb=vram_gb)):
            why = f"out of GPU memory; it now asks for {format_size(vram_gb)}"
            return Requeue(why, replace(learned, vram_gb=vram_gb), is_retry=True)
    return None
