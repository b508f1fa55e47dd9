"""Names what is wrong with a job, from what its agent has read in its output.

There are three kinds of trouble: the error that a failed job printed, a loss that stays NaN, and a
silence that is unusual for the job.
"""

import re

from gpudeck.ansi import one_line
from gpudeck.models.agent import End
from gpudeck.units import format_duration
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt, Job

_MAX_ERROR_CHARS = 300
_NAN_WARNING = "NaN loss: "
# A silent job with no rhythm to go by is quiet once it has run this many times its p90.
_OVERDUE_FACTOR = 3

# The first pattern that matches applies: NCCL's errors often quote a more telling one.
_ADVICE = [
    (re.compile(pattern, re.IGNORECASE), advice)
    for pattern, advice in (
        (
            r"shared memory|/dev/shm|\bshm\b|bus error|</torch_",
            "Shared memory ran out; use fewer DataLoader workers, or make /dev/shm larger.",
        ),
        (
            r"No space left on device|Disk quota exceeded"
            r"|PytorchStreamWriter failed|unexpected pos",
            "A disk is full; free some space, or write elsewhere or keep fewer checkpoints.",
        ),
        (
            r"(?:CUDA|HIP|GPU|device).{0,30}out of memory|ResourceExhausted|STATUS_ALLOC_FAILED",
            "The job ran out of GPU memory; lower the batch size, or ask for more with --vram.",
        ),
        (
            r"\bMemoryError|can(?:'t|not) allocate memory|Unable to allocate|bad_alloc|SIGKILL"
            r"|killed by signal: Killed",
            "The job may have run out of RAM; ask for more with --ram, or use less.",
        ),
        (
            r"ModuleNotFoundError|No module named",
            "Install the module, or activate the environment that has it before you submit.",
        ),
        (
            r"ImportError",
            "Check that the job's environment has matching versions of its packages.",
        ),
        (
            r"NCCL|collective operation timeout",
            "A rank died or cannot be reached; read each rank's log, and rerun with "
            "NCCL_DEBUG=INFO.",
        ),
    )
]


def failure_detail(end: End) -> str:
    """Say why a job failed, with the error that it printed and any advice for that error."""
    if not end.error_line:
        return end.detail or f"The job exited with code {end.exit_code}."
    line = one_line(end.error_line[:_MAX_ERROR_CHARS])
    advice = next((advice for pattern, advice in _ADVICE if pattern.search(line)), None)
    sentence = line if line.endswith((".", "!", "?", "…")) else f"{line}."
    more = end.detail or advice
    return f"{sentence} {more}" if more else line


def nan_metric(attempt: Attempt) -> str | None:
    """Return the name of the loss if it is NaN on any rank of a running attempt."""
    names = (rank.usage.nan_metric for rank in attempt.ranks if rank.usage)
    return next(filter(None, names), None)


def flag_nan(cluster: Cluster, job: Job, name: str) -> None:
    """Warn that a job's loss has been NaN or infinite for several steps, unless that is known."""
    if not is_nan_warning(job.warning):
        job.warning = f"{_NAN_WARNING}{one_line(name[:_MAX_ERROR_CHARS])} stays NaN or infinite."
        cluster.mark_job_changed(job)
        cluster.emit("job_nan", job, source="worker", warning=job.warning)


def is_nan_warning(warning: str | None) -> bool:
    """Return whether a job's warning is one that `flag_nan` set."""
    return warning is not None and warning.startswith(_NAN_WARNING)


def quiet_s(attempt: Attempt, now: float, usual_run_s: float | None = None) -> float | None:
    """Return for how long a running job has printed nothing, if that is unusual for the job.

    That is so when it breaks the rhythm of its output, or has run far longer than `usual_run_s`.
    A job that merely prints little keeps its estimate.
    """
    readings = [rank.usage for rank in attempt.ranks if rank.is_live]
    silences = [usage.silent_s for usage in readings if usage and usage.silent_s]
    if not silences or len(silences) < len(readings):
        return None
    elapsed_s = now - (attempt.started_at or now)
    is_overdue = usual_run_s is not None and elapsed_s > _OVERDUE_FACTOR * usual_run_s
    breaks_rhythm = any(usage and usage.quiet_s for usage in readings)
    return min(silences) if breaks_rhythm or is_overdue else None


def quiet_warning(job_id: int, silent_s: float) -> str:
    """Word the warning for a job that has gone quiet."""
    return (
        f"No output for {format_duration(silent_s)}, far longer than usual; "
        f"`gpudeck stack {job_id}` shows what the job is doing."
    )
