"""A job's wait reason, progress and estimated times, as the API reports them.

These change as time passes, so they are worked out for each read and never stored. Run times come
from the estimator, and start times from the scheduler's forecast.
"""

import heapq
from collections.abc import Hashable
from itertools import islice
from typing import Any

from gpudeck.models.state import State
from gpudeck.units import format_duration
from gpudeck_broker.core import diagnosis, idle, multi_node
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt, BlockedJob, Job
from gpudeck_broker.core.scheduler import Forecast

EtaFields = dict[str, Any]
"""Fields of the wire model `Outlook`. A field that is not known is left out or None."""

SharedFields = dict[Hashable, EtaFields]
"""The fields that queued jobs have in common, by `Scheduler.wait_group`."""

_PARENTS_NAMED = 3


def eta_fields(
    cluster: Cluster, job: Job, forecast: Forecast | None, shared: SharedFields | None = None
) -> EtaFields:
    """Return the warning, wait reason, progress and estimated times that are known for a job.

    For a list of jobs, pass each the same `shared`, which starts empty. It spares the members of
    an array the same work, and is good only while the cluster and its time stay the same.
    """
    if job.live:
        return _live_attempt_fields(cluster, job.live)
    if job.state is not State.QUEUED:
        return {"warning": job.warning, "progress": 1.0 if job.state is State.COMPLETED else None}
    start_at = forecast.start_at(job) if forecast and not job.held else None
    return {
        "warning": job.warning,
        **_waiting_fields(cluster, job, {} if shared is None else shared),
        **start_and_finish_fields(cluster, job, start_at),
    }


def _waiting_fields(cluster: Cluster, job: Job, shared: SharedFields) -> EtaFields:
    """Return a queued job's wait reason and run time, from `shared` if a job like it is there."""
    group = cluster.scheduler.wait_group(job)
    if group in shared:
        return shared[group]
    fields = {"wait_reason": wait_reason(cluster, job), **run_time_fields(cluster, job)}
    if group is not None:
        shared[group] = fields
    return fields


def wait_reason(cluster: Cluster, job: Job) -> str:
    """Say why a queued job is not running: it is held, blocked, or waiting for the scheduler."""
    if job.held and job.held_by:
        return f"held by the admin {job.held_by}"
    if job.held:
        max_failures = job.spec.request.max_failures
        failed = cluster.arrays[job.array_id].states[State.FAILED] if job.array_id else 0
        if max_failures and failed >= max_failures:
            return f"held: {failed} of its array's members failed"
        return "held"
    blocked = cluster.waiting.blocked.get(job.id)
    if blocked:
        return blocked_reason(blocked, cluster.now)
    if not cluster.workers:
        return "no worker has joined yet"
    return cluster.scheduler.wait_reason(job, cluster.now)


def blocked_reason(blocked: BlockedJob, now: float) -> str:
    """Say which parents a blocked job waits for or, if none, how long its delay still lasts."""
    if blocked.reason:
        return blocked.reason
    count = len(blocked.parents) + len(blocked.arrays)
    if count:
        names = [f"job {n}" for n in islice(blocked.parents, _PARENTS_NAMED)]
        names += [f"A{n}" for n in heapq.nsmallest(_PARENTS_NAMED, blocked.arrays)]
        more = f" and {count - _PARENTS_NAMED} more" if count > _PARENTS_NAMED else ""
        return f"waits for {', '.join(names[:_PARENTS_NAMED])}{more}"
    delay = format_duration((blocked.until or now) - now)
    is_retry = blocked.until == blocked.job.retry_at
    return f"retries in {delay}" if is_retry else f"not before its start time, in {delay}"


def _quiet_s(cluster: Cluster, attempt: Attempt) -> float | None:
    """Return for how long a running job has printed nothing, if that is unusual for the job."""
    if not (attempt.usage and attempt.usage.silent_s):
        return None
    estimate = cluster.scheduler.estimate(attempt.job, cluster.now)
    return diagnosis.quiet_s(attempt, cluster.now, estimate.p90_s if estimate else None)


def run_time_fields(cluster: Cluster, job: Job) -> EtaFields:
    """Return the percentiles of a job's whole run time, and the basis of that estimate."""
    estimate = cluster.scheduler.estimate(job, cluster.now)
    if estimate is None:
        return {}
    return {
        "eta_p10_s": round(estimate.p10_s, 2),
        "eta_p50_s": round(estimate.p50_s, 2),
        "eta_p90_s": round(estimate.p90_s, 2),
        "eta_basis": estimate.basis,
    }


def start_and_finish_fields(cluster: Cluster, job: Job, start_at: float | None) -> EtaFields:
    """Return the seconds until a job's start and its finish, given the expected start."""
    if start_at is None:
        return {}
    wait_s = max(0, start_at - cluster.now)
    estimate = cluster.scheduler.estimate(job, cluster.now)
    finish_s = round(wait_s + estimate.p50_s, 2) if estimate else None
    return {"eta_start_p50_s": round(wait_s, 2), "eta_finish_p50_s": finish_s}


def _live_attempt_fields(cluster: Cluster, attempt: Attempt) -> EtaFields:
    job, ranks = attempt.job, multi_node.live_ranks(attempt)
    usage = attempt.progress_rank.usage
    fields = run_time_fields(cluster, job)
    fields["warning"] = job.warning
    silent = [rank.task.host for rank in ranks if cluster.workers[rank.task.host].state != "online"]
    if silent:
        fields["unreachable"] = True
        fields["warning"] = (
            f"Unreachable: {silent[0]} is not responding. The job may still be running."
        )
    if attempt.started_at is None:
        fields["wait_reason"] = _why_not_started(ranks)
        return fields | start_and_finish_fields(cluster, job, _expected_start(cluster, attempt))
    shown = {} if silent else _inactivity_fields(cluster, attempt)
    shown["progress"] = usage.progress if usage else None
    shown["position"] = usage.position if usage else None
    if "quiet_s" in shown:
        return shown  # without any estimate, since the job may never end
    return fields | shown | _remaining_time_fields(cluster, attempt, attempt.started_at)


def _inactivity_fields(cluster: Cluster, attempt: Attempt) -> EtaFields:
    """Say for how long a running job has been idle, stuck or quiet, ahead of its stored warning."""
    job = attempt.job
    fields = idle.flag_fields(attempt, cluster.now) if attempt.activity else {}
    silent_s = _quiet_s(cluster, attempt)
    if silent_s:
        fields["quiet_s"] = silent_s
        fields.setdefault("warning", diagnosis.quiet_warning(job.id, silent_s))
    if fields and job.warning:
        fields["warning"] += f" {job.warning}"
    return fields


def has_unstored_warning(cluster: Cluster, attempt: Attempt) -> bool:
    """Whether `eta_fields` warns of a live attempt's silence or idleness, which no row records."""
    is_unreachable = cluster.workers[attempt.task.host].state != "online"
    return is_unreachable or bool(_inactivity_fields(cluster, attempt))


def _why_not_started(ranks: list[Attempt]) -> str:
    """Say what an assigned job is doing; for several hosts, on the first that is not ready."""
    attempt = next((rank for rank in ranks if not rank.ready_port), ranks[0])
    reported = attempt.usage.wait_reason if attempt.usage else None
    if reported and attempt.peers:
        return f"{reported} on {attempt.task.host}"
    return reported or f"starting on {attempt.task.host}"


def _remaining_time_fields(cluster: Cluster, attempt: Attempt, started_at: float) -> EtaFields:
    remaining = cluster.scheduler.remaining(attempt, cluster.now)
    if not remaining:
        return {}
    p50_s, p90_s, basis = remaining
    p50_s, p90_s = round(p50_s, 2), round(p90_s, 2)
    fields: EtaFields = {
        "eta_remaining_p50_s": p50_s,
        "eta_remaining_p90_s": p90_s,
        "eta_finish_p50_s": p50_s,
        "eta_basis": basis,
    }
    usage = attempt.progress_rank.usage
    if usage and usage.remaining_s is not None:
        # The job's own progress also replaces the estimate of its whole run time.
        elapsed_s = max(0, cluster.now - started_at)
        fields["eta_p50_s"] = round(elapsed_s + p50_s, 2)
        fields["eta_p90_s"] = round(elapsed_s + p90_s, 2)
        fields["eta_p10_s"] = None
    return fields


def _expected_start(cluster: Cluster, attempt: Attempt) -> float | None:
    """Return when an assigned attempt should start: now, except in Slurm's own queue."""
    if attempt.usage and attempt.usage.start_in_s is not None:
        return attempt.usage_at + attempt.usage.start_in_s
    return None if cluster.workers[attempt.task.host].facts.partition else cluster.now
