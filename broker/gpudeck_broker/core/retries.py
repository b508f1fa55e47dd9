"""Decides whether a job runs again after an attempt, or ends.

`attempt_outcome` classifies the end that an agent reported, and `decide_next_step` applies this
policy to it. Neither changes anything: `lifecycle` carries the decision out.

    the attempt                    the job runs again
    completed or was cancelled     never
    was preempted                  if `requeue`, keeping its place in the queue
    was requeued on request        always, however it ended, at the back of the queue
    was stopped for being idle     never, as it would only hold cards again
    was lost                       if it is idempotent, since the attempt may have done its work
    found no folder or program     if another host could run it, keeping its place
    had a NaN loss                 never, if that failed it (`stop_on_nan`)
    reached its time limit         up to `max_timeout_retries` times
    ran out of GPU memory          if `retry_on_oom` and more VRAM can be had; otherwise as below
    failed on a faulty card        up to `max_retries` times, whatever its exit code
    failed                         up to `max_retries` times, subject to `retry_codes` and
                                   `fail_codes`, after `retry_delay_s`

A job that was adopted, or that a user has cancelled meanwhile, never runs again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpudeck.models.agent import CPUS_STAYED_BUSY, MISSED_START_DEADLINE, End
from gpudeck.models.request import JobRequest
from gpudeck.models.state import Ending, State
from gpudeck.units import format_duration, format_size
from gpudeck_broker.core import diagnosis
from gpudeck_broker.core.model import Adjustments, Attempt, Job, RunOutcome, Shape
from gpudeck_broker.core.shape import shape_of

_LOST = {
    Ending.HOST_REBOOTED,
    Ending.SUPERVISOR_KILLED,
    Ending.ATTEMPT_LOST,
    Ending.WORKER_GIVEN_UP,
}
_MISSING_ON_HOST = {Ending.FOLDER_MISSING, Ending.PROGRAM_MISSING, Ending.ACCOUNT_MISSING}
_DECIDED_BY_EXIT_CODE = {
    None,
    Ending.EXIT_CODE,
    Ending.SIGNAL,
    Ending.CUDA_OUT_OF_MEMORY,
    Ending.PEER_LOST,
    Ending.FAULTY_GPU,
}

_STOPPED_ON_NAN = RunOutcome(
    State.FAILED, Ending.NAN_LOSS, "The loss stayed NaN or infinite, so the job was stopped."
)
_ENDED_ON_NAN = RunOutcome(State.FAILED, Ending.NAN_LOSS, "The loss ended as NaN or infinite.")

# Bounds on a job that takes its host down each time, or that no card is large enough for.
# A larger `max_retries` raises them.
RETRIES_AFTER_LOSS = 3
RETRIES_AFTER_OOM = 3

# The factors by which VRAM is raised, tried in turn. A share grows as far as some card allows,
# and a whole card can only give way to a larger one.
SHARED_VRAM_GROWTH = (1.5, 1.25, 1.1)
EXCLUSIVE_VRAM_GROWTH = (1.1,)

FAILED_HOSTS_KEPT = 8

CouldRun = Callable[[Shape], bool]
"""Tells whether any known host could ever run the job if it had the given shape."""


@dataclass(frozen=True, slots=True)
class Requeue:
    """The decision to put a job back in the queue for another attempt."""

    why: str
    """The reason, in words, for the "job_requeued" event."""
    adjustments: Adjustments
    is_retry: bool = False
    """Whether the new attempt counts towards `max_retries`."""
    keeps_place: bool = False
    """Whether the job's time in the queue still counts, as it has not used up its turn."""
    delay_s: float = 0


def attempt_outcome(attempt: Attempt, end: End, preempted_by: str | None = None) -> RunOutcome:
    """Return how an attempt went, whatever then becomes of its job.

    A stop order counts only if it is what stopped the process: a job that finishes before a cancel
    reaches it has completed. A requeue is the exception, since a job that has asked for one often
    exits at once. `preempted_by` is None if a restart of the broker has lost the cause.
    """
    if attempt.stop == "requeued":
        detail = f"Requeued by {preempted_by}." if preempted_by else "Requeued."
        return RunOutcome(State.PREEMPTED, Ending.REQUEUED, detail)
    if end.reason in _LOST:
        return RunOutcome(State.ORPHANED, end.reason, end.detail)
    if end.stopped and attempt.stop:
        return _outcome_of_stop(attempt, preempted_by)
    if end.reason in (MISSED_START_DEADLINE, CPUS_STAYED_BUSY):
        return RunOutcome(State.PREEMPTED, Ending.PREEMPTED, end.detail)
    if end.reason == Ending.ADOPTED_ENDED:
        return RunOutcome(State.COMPLETED, end.reason, end.detail)
    success_codes = attempt.job.spec.request.success_codes
    if end.reason in _DECIDED_BY_EXIT_CODE and end.exit_code in success_codes:
        ended_on_nan = end.nan_metric and attempt.job.spec.request.stop_on_nan
        return _ENDED_ON_NAN if ended_on_nan else RunOutcome(State.COMPLETED)
    if attempt.peers and attempt.stop not in (None, "peer_ended"):
        # The stop reached another rank first, and this one died of losing that peer.
        return _outcome_of_stop(attempt, preempted_by)
    if attempt.peers and end.stopped:
        # The rank did not fail by itself, so another rank's end tells more about the run.
        detail = "Stopped by an order that the broker has no record of, as after a restore."
        return RunOutcome(State.FAILED, Ending.PEER_ENDED, detail)
    detail = diagnosis.failure_detail(end)
    return RunOutcome(State.FAILED, end.reason or Ending.EXIT_CODE, detail)


def _outcome_of_stop(attempt: Attempt, preempted_by: str | None) -> RunOutcome:
    """Return the outcome of an attempt that the broker's stop order ended."""
    if attempt.stop == "preempted":
        detail = f"Preempted by {preempted_by}." if preempted_by else "Preempted."
        return RunOutcome(State.PREEMPTED, Ending.PREEMPTED, detail)
    if attempt.stop == "idle":
        cause = preempted_by or "a waiting job, because this job's GPUs were idle"
        detail = f"Stopped for {cause}."
        return RunOutcome(State.PREEMPTED, Ending.IDLE_GPUS, detail)
    if attempt.stop == "superseded":
        return RunOutcome(State.CANCELLED, Ending.SUPERSEDED, "A later attempt replaced this one.")
    if attempt.stop == "peer_ended":
        return RunOutcome(
            State.CANCELLED, Ending.PEER_ENDED, "Stopped because another rank had ended."
        )
    if attempt.stop == "silent":
        silence = format_duration(attempt.job.spec.request.idle_timeout_s)
        return RunOutcome(
            State.FAILED, Ending.IDLE_TIMEOUT, f"No rank printed anything for {silence}."
        )
    if attempt.stop == "nan":
        return _STOPPED_ON_NAN
    return RunOutcome(State.CANCELLED, Ending.CANCELLED, attempt.job.cancel_wish)


def decide_next_step(
    attempt: Attempt, end: End, outcome: RunOutcome, could_run: CouldRun
) -> RunOutcome | Requeue:
    """Return a `Requeue` if the attempt's job is to run again, or else the job's final outcome.

    The files that the attempt left must already be recorded in the job's adjustments.
    """
    job = attempt.job
    requeue = None if job.spec.adopt_pid else _decide_requeue(attempt, end, outcome, could_run)
    if job.cancel_wish and (requeue or outcome.state in (State.ORPHANED, State.PREEMPTED)):
        return RunOutcome(State.CANCELLED, Ending.CANCELLED, job.cancel_wish)
    return requeue or outcome


def requeue_before_start(why: str, adjustments: Adjustments) -> Requeue:
    """Return the requeue of a job whose attempt never ran, and which has therefore only waited."""
    count = adjustments.starts_called_off + 1
    return Requeue(why, replace(adjustments, starts_called_off=count), keeps_place=True)


def _decide_requeue(
    attempt: Attempt, end: End, outcome: RunOutcome, could_run: CouldRun
) -> Requeue | None:
    job = attempt.job
    if outcome.reason == Ending.IDLE_GPUS:
        return None
    if outcome.reason == Ending.REQUEUED:
        # A job that kept its place could hold its cards past any time limit.
        return Requeue("requeued on request", job.adjustments)
    if outcome.state is State.PREEMPTED:
        return _after_preemption(job)
    if outcome.state is State.ORPHANED:
        return _after_loss(job)
    if outcome.state is not State.FAILED or outcome.reason == Ending.NAN_LOSS:
        return None
    if end.reason in _MISSING_ON_HOST and attempt.started_at is None:
        return _after_missing_on_host(attempt, end, could_run)
    if end.reason == Ending.WALL_TIMEOUT:
        return _after_time_limit(job)
    return _after_failure(attempt, end, could_run)


def _after_preemption(job: Job) -> Requeue | None:
    if not job.spec.request.requeue:
        return None
    return Requeue("preempted", job.adjustments, keeps_place=True)


def _after_loss(job: Job) -> Requeue | None:
    request = job.spec.request
    if request.requires.idempotent and job.retries < max(RETRIES_AFTER_LOSS, request.max_retries):
        return Requeue("its attempt was lost", job.adjustments, is_retry=True)
    return None


def _after_missing_on_host(attempt: Attempt, end: End, could_run: CouldRun) -> Requeue | None:
    """Send a job to another host. One that is tied to this host fails, and so keeps its files."""
    job, host = attempt.job, attempt.task.host
    shape = shape_of(job)
    if not could_run(shape._replace(lacking=shape.lacking | {host})):
        return None
    adjustments = replace(job.adjustments, lacking=job.adjustments.lacking | {host})
    what = "owner's account" if end.reason == Ending.ACCOUNT_MISSING else "folder or program"
    return requeue_before_start(f"{host} lacks the job's {what}", adjustments)


def _after_time_limit(job: Job) -> Requeue | None:
    count = job.adjustments.timeout_retries + 1
    limit = job.spec.request.max_timeout_retries
    if count > limit:
        return None
    why = f"time limit reached; timeout retry {count} of {limit}"
    return Requeue(why, replace(job.adjustments, timeout_retries=count))


def _after_failure(attempt: Attempt, end: End, could_run: CouldRun) -> Requeue | None:
    """Retry a failed job as its request allows, noting the host so that another is preferred."""
    job, host = attempt.job, attempt.task.host
    request = job.spec.request
    other_hosts = [other for other in job.adjustments.failed_on if other != host]
    adjustments = replace(job.adjustments, failed_on=(*other_hosts, host)[-FAILED_HOSTS_KEPT:])
    if end.reason == Ending.CUDA_OUT_OF_MEMORY:
        vram_gb = _vram_for_oom_retry(attempt, could_run)
        if vram_gb is not None:
            why = f"out of GPU memory; the job now asks for {format_size(vram_gb)}"
            return Requeue(why, replace(adjustments, vram_gb=vram_gb), is_retry=True)
    if job.retries >= request.max_retries or not _is_retryable(request, end):
        return None
    why = f"retry {job.retries + 1} of {request.max_retries}"
    return Requeue(why, adjustments, is_retry=True, delay_s=request.retry_delay_s)


def _is_retryable(request: JobRequest, end: End) -> bool:
    if end.reason == Ending.FAULTY_GPU:
        return True
    if end.reason in _MISSING_ON_HOST or end.exit_code in request.fail_codes:
        return False
    return not request.retry_codes or end.exit_code in request.retry_codes


def _vram_for_oom_retry(attempt: Attempt, could_run: CouldRun) -> float | None:
    """Return the VRAM per card for a retry after running out, or None if there is to be none."""
    job, claim = attempt.job, attempt.task.claim
    has_retries_left = job.retries < max(RETRIES_AFTER_OOM, job.spec.request.max_retries)
    if not job.spec.request.retry_on_oom or not claim.gpus or not has_retries_left:
        return None
    reserved_gb = attempt.task.vram_reserved_gb / claim.gpus
    too_little_gb = max(reserved_gb, claim.vram_gb, attempt.peak_vram_gb or 0, 1)
    shape = shape_of(job)
    for factor in EXCLUSIVE_VRAM_GROWTH if claim.exclusive else SHARED_VRAM_GROWTH:
        vram_gb = round(too_little_gb * factor, 1)
        if could_run(shape._replace(vram_gb=vram_gb)):
            return vram_gb
    return None
