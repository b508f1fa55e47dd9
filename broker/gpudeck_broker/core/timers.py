"""What the passing of time does to queued jobs."""

from dataclasses import replace
from itertools import islice

from gpudeck.models.state import Ending, State
from gpudeck.units import format_duration
from gpudeck_broker.core import dependencies
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.eta import wait_reason
from gpudeck_broker.core.lifecycle import emit_each, finish
from gpudeck_broker.core.model import Job, RunOutcome
from gpudeck_broker.core.scheduler import Forecast
from gpudeck_broker.core.shape import shape_of

SPILL_CHECKS_PER_TICK = 500


def pass_time(cluster: Cluster) -> None:
    by_detail: dict[str, list[Job]] = {}
    for job in dependencies.ring_alarms(cluster):
        waited = format_duration(job.spec.request.scheduling_timeout_s)
        detail = f"It did not start within {waited}: {wait_reason(cluster, job)}."
        by_detail.setdefault(detail, []).append(job)
    for detail, jobs in by_detail.items():
        finish(
            cluster, jobs, RunOutcome(State.SCHEDULING_TIMEOUT, Ending.SCHEDULING_TIMEOUT, detail)
        )


def spill(cluster: Cluster, forecast: Forecast | None) -> None:
    """Opens Slurm to the jobs that allow it and would wait too long at home."""
    spillable = cluster.waiting.spillable
    if not spillable or not any(worker.facts.partition for worker in cluster.workers.values()):
        return
    turn = list(islice(spillable.values(), SPILL_CHECKS_PER_TICK))
    for job in turn:
        spillable[job.id] = spillable.pop(job.id)
    starts = {job: forecast.soonest_start_at(job) for job in turn} if forecast else {}
    jobs = [job for job in turn if should_spill(cluster, job, starts.get(job))]
    dependencies.withdraw(cluster, jobs)
    for job in jobs:
        job.adjustments = replace(job.adjustments, spilled=True)
        cluster.touch(job)
    dependencies.admit(cluster, jobs)
    emit_each(cluster, "job_spilled", jobs)


def should_spill(cluster: Cluster, job: Job, start_at_home: float | None) -> bool:
    request = job.spec.request
    if not cluster.scheduler.could_run(shape_of(job), request.max_wall_s):
        return True
    start = max(cluster.now, start_at_home or 0)
    return start - (job.ready_at or job.submitted_at) >= (request.spill_after_s or 0)
