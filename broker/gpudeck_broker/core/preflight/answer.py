"""A dry run's answer: the real scheduler's view of a job that is not in the queue."""

from dataclasses import replace
from typing import Any

from gpudeck.models.preflight import HostVerdict, Preflight, Validation
from gpudeck_broker.core import checkpoints, dependencies, eta
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.dependencies import doom
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.model import Blocked, Job
from gpudeck_broker.core.presets import shown_request
from gpudeck_broker.core.scheduler import Forecast
from gpudeck_broker.core.timers import should_spill

_ORDER = {"now": 0, "wait": 1, "never": 2}


def stand_in(cluster: Cluster, draft: Draft) -> Job:
    """The draft's first job, as it would be."""
    spec = replace(draft.spec, id=cluster.next_spec_id)
    job = Job(cluster.next_job_id, spec, cluster.now, held=spec.request.hold)
    if draft.is_array:
        job.array_id, job.array_index, job.array_size = job.id, draft.indices[0], len(draft.indices)
    if edited := draft.edit_of:
        job.submitted_at, job.ready_at = edited.submitted_at, edited.ready_at
        job.held = spec.request.hold if "hold" in spec.given else edited.held
        if spec.request.host_pin == "any" and edited.adjustments.resume_on:
            job.adjustments = replace(edited.adjustments, lacking=frozenset(), vram_gb=None)
    if draft.resumes:
        job.adjustments = checkpoints.resumed_adjustments(draft.resumes[0])
    if spec.request.spill_after_s is not None:
        job.adjustments = replace(job.adjustments, spilled=True)
    return job


def check_caps(cluster: Cluster, draft: Draft) -> None:
    """Warn of a job above a GPU cap. It is still accepted, since the cap may be raised."""
    if reason := cluster.scheduler.above_cap(stand_in(cluster, draft)):
        fix = "Ask for fewer GPUs, or have the cap raised."
        draft.warn("gpus", f"The job can never start: it {reason}. {fix}", lasts=True)


def answer(cluster: Cluster, draft: Draft, forecast: Forecast | None) -> Preflight:
    job, request = stand_in(cluster, draft), draft.spec.request
    hosts = _verdicts(cluster, draft, job)
    routes = [verdict.host for verdict in hosts if verdict.verdict != "never"]
    outcome = _outcome(cluster, draft, job, forecast) if draft.ok else {}
    if reason := outcome.get("wait_reason"):
        hold_back(hosts, reason)
    hosts.sort(key=lambda v: (v.host != outcome.get("would_use_worker"), _ORDER[v.verdict], v.host))
    effective = shown_request(request) | {"priority": draft.spec.priority}
    return Preflight(
        ok=draft.ok,
        would_route_to=sorted(routes),
        hosts=hosts,
        array_count=len(draft.indices),
        validation=Validation(
            errors=draft.messages("error"),
            warnings=draft.messages("warning"),
            problems=draft.problems,
            effective=effective,
            sources=dict.fromkeys(effective, "default") | draft.sources,
        ),
        **eta.run_time(cluster, job),
        **outcome,
    )


def hold_back(hosts: list[HostVerdict], reason: str) -> None:
    """For a job that waits for something other than room."""
    for verdict in (verdict for verdict in hosts if verdict.verdict == "now"):
        verdict.verdict, verdict.gpu_indices = "wait", []
        verdict.summary = f"has room, but: {reason}"


def _verdicts(cluster: Cluster, draft: Draft, job: Job) -> list[HostVerdict]:
    hosts = cluster.scheduler.verdicts(job, cluster.now, cards=False)
    refused = not draft.ok
    for verdict in hosts:
        missing = draft.missing.get(verdict.host)
        verdict.files = "missing" if missing else "ok"
        if verdict.host not in draft.answers:
            verdict.files = None if verdict.verdict == "never" else "not checked"
        if missing and (refused or verdict.host in draft.spec.lacking):
            others = [r.text for r in verdict.reasons if r.code != "lacking"]
            also = others if verdict.verdict == "never" else []
            verdict.verdict, verdict.gpu_indices = "never", []
            verdict.summary = "; ".join([*also, missing])
    return hosts


def _outcome(cluster: Cluster, draft: Draft, job: Job, forecast: Forecast | None) -> dict[str, Any]:
    now = cluster.now
    if outcome := doom(job.spec.request, draft.parents):
        return {"wait_reason": outcome.detail}
    if job.held:
        return {"wait_reason": "held"}
    until = dependencies.earliest_start(job)
    parents, arrays = dependencies.live_parents(cluster, job.spec.request)
    blocked = Blocked(job, parents, arrays, until if until and until > now else None)
    if parents or arrays or blocked.until:
        start = _unblocked_at(cluster, blocked, forecast)
        reason = eta.blocked_reason(blocked, now)
        return {"wait_reason": reason, **eta.start_and_finish(cluster, job, start)}
    job = _as_scheduled(cluster, job, forecast)
    if placement := cluster.scheduler.try_out(job, now):
        in_slurm = draft.answers.get(placement.host)
        delay = (in_slurm.start_in_s if in_slurm else 0) or 0
        return {
            "would_use_worker": placement.host,
            "gpu_indices": placement.claim.gpu_indices,
            **eta.start_and_finish(cluster, job, now + delay),
        }
    start = forecast.start_if_added(job, waits=True) if forecast else None
    reason = cluster.scheduler.wait_reason(job, now)
    return {"wait_reason": reason, **eta.start_and_finish(cluster, job, start)}


def _as_scheduled(cluster: Cluster, job: Job, forecast: Forecast | None) -> Job:
    """A stand-in is open to Slurm at once; the real job only if it would wait too long at home."""
    if not job.adjustments.spilled:
        return job
    at_home = replace(job, adjustments=replace(job.adjustments, spilled=False))
    start = forecast.start_if_added(at_home) if forecast else None
    return job if should_spill(cluster, at_home, start) else at_home


def _unblocked_at(cluster: Cluster, blocked: Blocked, forecast: Forecast | None) -> float | None:
    if forecast is None:
        return None
    times = [
        forecast.start_if_added(blocked.job),
        *(forecast.finish_at(cluster.jobs[parent]) for parent in blocked.parents),
        *map(forecast.array_finish_at, blocked.arrays),
    ]
    return None if None in times else max(blocked.until or 0, *(t or 0 for t in times))
