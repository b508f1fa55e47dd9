"""Flags the running jobs whose loss stays NaN, and stops those that asked for `stop_on_nan`."""

from gpudeck_broker.core import diagnosis, lifecycle
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt, Job, Worker


def needs_review(worker: Worker) -> bool:
    """Return whether a host's latest readings would make `review` change anything."""
    return any(
        _is_new_nan(attempt) or _must_stop(attempt) or _has_recovered(attempt)
        for attempt in worker.attempts.values()
    )


def review(cluster: Cluster, worker: Worker) -> None:
    """Set and clear the NaN warnings of a host's jobs, and order the stops that are due."""
    for attempt in worker.attempts.values():
        job = attempt.job
        if _is_new_nan(attempt):
            diagnosis.flag_nan(cluster, job, diagnosis.nan_metric(attempt) or "")
        elif _has_recovered(attempt):
            job.warning = None
            cluster.mark_job_changed(job)
        if _must_stop(attempt):
            lifecycle.order_stop(cluster, attempt, "nan")


def _is_nan(attempt: Attempt) -> bool:
    return attempt.is_live and diagnosis.nan_metric(attempt) is not None


def _is_new_nan(attempt: Attempt) -> bool:
    return _is_nan(attempt) and not diagnosis.is_nan_warning(attempt.job.warning)


def _must_stop(attempt: Attempt) -> bool:
    return attempt.job.spec.request.stop_on_nan and not attempt.stop and _is_nan(attempt)


def _has_recovered(attempt: Attempt) -> bool:
    """Whether a flagged job prints numbers again. A restarted agent's silence is no evidence."""
    job = attempt.job
    is_flagged = attempt.is_live and diagnosis.is_nan_warning(job.warning)
    return is_flagged and not _is_nan(attempt) and _has_finite_loss(job)


def _has_finite_loss(job: Job) -> bool:
    latest = job.metrics
    return latest is not None and latest["metrics"].get(latest["main_metric"]) is not None
