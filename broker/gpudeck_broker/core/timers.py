"""What happens to queued jobs as time passes: delayed starts, timeouts and spilling to Slurm.

The core has no clock, so the service calls these functions at regular intervals.
"""

from dataclasses import replace
from itertools import islice

from gpudeck.models.state import Ending, State
from gpudeck.units import format_duration
from gpudeck_broker.core import admission, lifecycle
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.eta import wait_reason
from gpudeck_broker.core.model import Job, RunOutcome
from gpudeck_broker.core.scheduler import Forecast
from gpudeck_broker.core.shape import shape_of

SPILL_CHECKS_PER_TICK = 500


def fire_due_timers(cluster: Cluster) -> None:
    """Unblock the jobs whose start time has come, and end the jobs that have waited too long."""
    due = [cluster.jobs[job_id] for job_id in cluster.waiting.timers.pop_due(cluster.now)]
    admission.unblock(cluster, [job for job in due if _delay_is_over(cluster, job)])
    _end_timed_out(cluster, [job for job in due if _has_timed_out(cluster, job)])


def spill_to_slurm(cluster: Cluster, forecast: Forecast | None) -> None:
    """Open the Slurm partitions to the jobs that allow it and would wait too long elsewhere."""
    spillable = cluster.waiting.spillable
    if not spillable or not any(worker.facts.partition for worker in cluster.workers.values()):
        return
    # Round robin: the jobs that are checked now go to the back.
    batch = list(islice(spillable.values(), SPILL_CHECKS_PER_TICK))
    for job in batch:
        spillable[job.id] = spillable.pop(job.id)
    starts = {job: forecast.soonest_start_at(job) for job in batch} if forecast else {}
    jobs = [job for job in batch if should_spill(cluster, job, starts.get(job))]
    admission.withdraw(cluster, jobs)
    for job in jobs:
        job.adjustments = replace(job.adjustments, spilled=True)
        cluster.mark_job_changed(job)
    admission.admit(cluster, jobs)
    cluster.emit_for_jobs("job_spilled", jobs)


def should_spill(cluster: Cluster, job: Job, local_start_at: float | None) -> bool:
    """Whether no ordinary host can run a job, or its wait for one would reach `spill_after_s`.

    `local_start_at` is the forecast start without Slurm. If it is unknown, the wait so far counts.
    """
    request = job.spec.request
    if not cluster.scheduler.eligible_hosts(shape_of(job), request.max_wall_s):
        return True
    start_at = max(cluster.now, local_start_at or 0)
    return start_at - (job.ready_at or job.submitted_at) >= (request.spill_after_s or 0)


def _delay_is_over(cluster: Cluster, job: Job) -> bool:
    blocked = cluster.waiting.blocked.get(job.id)
    return blocked is not None and blocked.until is not None and blocked.until <= cluster.now


def _has_timed_out(cluster: Cluster, job: Job) -> bool:
    if job.id in cluster.waiting.blocked:
        return False
    deadline = admission.scheduling_deadline(job)
    return deadline is not None and deadline <= cluster.now


def _end_timed_out(cluster: Cluster, jobs: list[Job]) -> None:
    """End each job with its wait reason. Jobs with the same reason end together."""
    by_detail: dict[str, list[Job]] = {}
    for job in jobs:
        timeout = format_duration(job.spec.request.scheduling_timeout_s)
        detail = f"The job did not start within {timeout}: {wait_reason(cluster, job)}."
        by_detail.setdefault(detail, []).append(job)
    for detail, group in by_detail.items():
        outcome = RunOutcome(State.SCHEDULING_TIMEOUT, Ending.SCHEDULING_TIMEOUT, detail)
        lifecycle.finish_jobs(cluster, group, outcome)
