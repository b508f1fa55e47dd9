"""Records what an attempt shows about its command and its host, for the jobs that come later.

Its peak memory and its run time go to the estimator, and how soon it failed to `host_health`.
"""

from dataclasses import replace

from gpudeck.models.state import State
from gpudeck_broker.core import checkpoints, multi_node
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt, Worker
from gpudeck_broker.core.shape import traits_of


def record_peaks(attempt: Attempt, vram_gb: float | None, ram_gb: float | None) -> None:
    """Raise an attempt's peak memory use to new readings. None means that there is no reading."""
    if vram_gb is not None:
        attempt.peak_vram_gb = max(attempt.peak_vram_gb or 0, vram_gb)
    if ram_gb is not None:
        attempt.peak_ram_gb = max(attempt.peak_ram_gb or 0, ram_gb)


def record_run_time(cluster: Cluster, attempt: Attempt) -> None:
    """Add an ended attempt to the history of run times, unless it was preempted or lost.

    A multi-node run is recorded once, through rank 0, with the length and the end of the whole run.
    """
    job, started = attempt.job, attempt.started_at
    if started is None or attempt.task.rank or multi_node.live_ranks(attempt):
        return
    state = multi_node.deciding_rank(attempt).state if attempt.peers else attempt.state
    if attempt.finished_at is None or state in (State.PREEMPTED, State.ORPHANED):
        return
    finished = max(rank.finished_at or 0 for rank in attempt.ranks)
    traits = replace(traits_of(job), card_model=attempt.task.card_model)
    completed = state is State.COMPLETED
    run_s = finished - started
    partial = state is State.CANCELLED or _may_have_resumed(attempt)
    cluster.estimator.learn(
        traits, run_s, completed, job.submitted_at, finished, attempt.peak_vram_gb, partial=partial
    )


def _may_have_resumed(attempt: Attempt) -> bool:
    """Whether an attempt may have continued earlier work, and so ran only part of the job.

    Any interruption counts, since the job may have saved to a folder that gpudeck does not know.
    """
    job, adjustments = attempt.job, attempt.job.adjustments
    # A job that the first release stored has no `starts_called_off`, but a host for each.
    never_ran = adjustments.starts_called_off or len(adjustments.lacking)
    was_requeued = attempt.number > job.retries + never_ran
    interrupted = (
        was_requeued or job.preemptions or adjustments.timeout_retries or adjustments.resume_on
    )
    return adjustments.resumed_from is not None or bool(attempt.number and interrupted)


def update_host_health(cluster: Cluster, attempt: Attempt) -> None:
    """Tell `host_health` of a closed attempt, and drain or undrain hosts as a result."""
    verdict = cluster.host_health.record_end(attempt)
    worker = cluster.workers[attempt.task.host]
    if verdict.drain_reason and worker.drain_reason is None:
        worker.drain_reason = verdict.drain_reason
        cluster.mark_worker_changed(worker)
        cluster.emit("worker_taken_out", host=worker.host, reason=verdict.drain_reason)
        checkpoints.release_crashed_jobs(cluster, worker.host)
    for host in {worker.host, *verdict.reset_hosts} & cluster.workers.keys():
        _refresh_suspect_flag(cluster, cluster.workers[host])
    for host, reason in verdict.wrongly_drained.items():
        other = cluster.workers.get(host)
        # Another reason means that a user has drained the host since.
        if other and other.drain_reason == reason:
            other.drain_reason = None
            cluster.mark_worker_changed(other)
            cluster.emit("worker_undrained", host=host, reason="the jobs fail elsewhere too")


def _refresh_suspect_flag(cluster: Cluster, worker: Worker) -> None:
    is_suspect = cluster.host_health.is_suspect(worker.host, cluster.now)
    if worker.is_suspect != is_suspect:
        worker.is_suspect = is_suspect
        cluster.scheduler.worker_changed(worker.host)
