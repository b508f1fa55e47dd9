"""What can be said of a live job right now: why it waits, how far it is, when it should end."""

import heapq
from typing import Any

from gpudeck.models.state import State
from gpudeck.units import format_duration
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt, Blocked, Job
from gpudeck_broker.core.scheduler import Forecast

Fields = dict[str, Any]


def outlook(cluster: Cluster, job: Job, forecast: Forecast | None) -> Fields:
    """The fields of the wire's `Outlook` that are known."""
    if job.live:
        return _of_attempt(cluster, job.live)
    if job.state is not State.QUEUED:
        return {"warning": job.warning, "progress": 1.0 if job.state is State.COMPLETED else None}
    start = forecast.start_at(job) if forecast and not job.held else None
    return {
        "warning": job.warning,
        "wait_reason": wait_reason(cluster, job),
        **run_time(cluster, job),
        **start_and_finish(cluster, job, start),
    }


def wait_reason(cluster: Cluster, job: Job) -> str:
    if job.held:
        most = job.spec.request.max_failures
        failed = cluster.arrays[job.array_id].states[State.FAILED] if job.array_id else 0
        return f"held: {failed} of its array failed" if most and failed >= most else "held"
    if blocked := cluster.waiting.blocked.get(job.id):
        return blocked_reason(blocked, cluster.now)
    if not cluster.workers:
        return "no worker has joined yet"
    return cluster.scheduler.wait_reason(job, cluster.now)


def blocked_reason(blocked: Blocked, now: float) -> str:
    count = len(blocked.parents) + len(blocked.arrays)
    if count:
        names = [f"job {n}" for n in heapq.nsmallest(3, blocked.parents)]
        names = [*names, *(f"A{n}" for n in heapq.nsmallest(3, blocked.arrays))][:3]
        return f"waits for {', '.join(names)}" + (f" and {count - 3} more" if count > 3 else "")
    delay = format_duration((blocked.until or now) - now)
    retrying = blocked.until == blocked.job.retry_at
    return f"retries in {delay}" if retrying else f"not before its start time, in {delay}"


def run_time(cluster: Cluster, job: Job) -> Fields:
    estimate = cluster.scheduler.estimate(job, cluster.now)
    if estimate is None:
        return {}
    return {
        "eta_p10_s": round(estimate.p10_s, 2),
        "eta_p50_s": round(estimate.p50_s, 2),
        "eta_p90_s": round(estimate.p90_s, 2),
        "eta_basis": estimate.basis,
    }


def start_and_finish(cluster: Cluster, job: Job, start_at: float | None) -> Fields:
    if start_at is None:
        return {}
    wait_s = max(0, start_at - cluster.now)
    estimate = cluster.scheduler.estimate(job, cluster.now)
    finish_s = round(wait_s + estimate.p50_s, 2) if estimate else None
    return {"eta_start_p50_s": round(wait_s, 2), "eta_finish_p50_s": finish_s}


def _of_attempt(cluster: Cluster, attempt: Attempt) -> Fields:
    job, usage = attempt.job, attempt.usage
    fields = run_time(cluster, job) | {"warning": job.warning}
    if cluster.workers[attempt.task.host].state != "online":
        silent = f"Unreachable: {attempt.task.host} is silent. The job may well be running."
        fields |= {"unreachable": True, "warning": silent}
    if attempt.started_at is None:
        fields["wait_reason"] = (usage and usage.wait_reason) or f"starting on {attempt.task.host}"
        return fields | start_and_finish(cluster, job, _pending_until(cluster, attempt))
    fields["progress"] = usage and usage.progress
    if remaining := cluster.scheduler.remaining(attempt, cluster.now):
        p50, p90, basis = round(remaining[0], 2), round(remaining[1], 2), remaining[2]
        fields |= {"eta_remaining_p50_s": p50, "eta_remaining_p90_s": p90}
        fields |= {"eta_finish_p50_s": p50, "eta_basis": basis}
        if usage and usage.remaining_s is not None:
            elapsed = max(0, cluster.now - attempt.started_at)
            whole = {"eta_p50_s": round(elapsed + p50, 2), "eta_p90_s": round(elapsed + p90, 2)}
            fields |= whole | {"eta_p10_s": None}
    return fields


def _pending_until(cluster: Cluster, attempt: Attempt) -> float | None:
    if attempt.usage and attempt.usage.start_in_s is not None:
        return attempt.usage_at + attempt.usage.start_in_s
    return None if cluster.workers[attempt.task.host].facts.partition else cluster.now
