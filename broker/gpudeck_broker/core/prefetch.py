"""Assigns jobs ahead of time to the CPUs of jobs that are about to end.

A CPU that comes free stands idle until its agent has reported, and the broker has committed the
next assignment. That takes milliseconds, which matters only where jobs take no longer. So once an
array's members have shown themselves to be that short, the scheduler counts their CPUs as free,
and gives them out by its usual rules. GPUs and memory are never given out ahead.

The agent keeps the host from running more than it has CPUs for: see `Assignment.host_cpus`. If a
job that was taken for short runs on, its CPUs count as taken again, and the agent hands back the
job that was waiting for them. That job has not run, and returns to its place in the queue.

Nothing here is stored. After a restart, every CPU counts as taken until the arrays show again
that they are short.
"""

from gpudeck.models.agent import MAX_CPU_WAIT_S, PREFETCH, Assignment
from gpudeck.models.state import State
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt, JobArray, Worker
from gpudeck_broker.core.scheduler.budgets import claims_on

_SHORT_RUN_S = 0.1
_SHORT_RUNS_NEEDED = 20
# Less than the agent waits, so that a job that is handed back does not get the same CPUs again.
_OVERDUE_S = MAX_CPU_WAIT_S / 2
# How many times over a host's CPUs are given out ahead.
_DEPTH = 3


def record_end(cluster: Cluster, attempt: Attempt) -> None:
    """Count a closed attempt towards its array's series of short runs, or end that series."""
    array = _array_of(cluster, attempt)
    if array is None:
        return
    started, finished = attempt.started_at, attempt.finished_at or 0
    is_short = started is not None and finished - started < _SHORT_RUN_S
    array.short_runs = array.short_runs + 1 if is_short and attempt.state is State.COMPLETED else 0
    if array.short_runs >= _SHORT_RUNS_NEEDED:
        cluster.prefetching_hosts.add(attempt.task.host)


def review(cluster: Cluster) -> bool:
    """Decide anew which attempts are about to end, and return whether any host has changed."""
    has_changed = False
    for host in sorted(cluster.prefetching_hosts):
        worker = cluster.workers.get(host)
        if worker and _review_host(cluster, worker):
            cluster.scheduler.worker_changed(host)
            has_changed = True
    return has_changed


def stop_at_quiet_hosts(cluster: Cluster) -> None:
    """Review no longer the hosts where no attempt is about to end, until another short run ends."""
    cluster.prefetching_hosts = {
        host
        for host in cluster.prefetching_hosts & cluster.workers.keys()
        if any(attempt.is_about_to_end for attempt in cluster.workers[host].attempts.values())
    }


def make_wait_for_cpus(worker: Worker, assignments: list[Assignment]) -> None:
    """Have an agent hold back new attempts, if its host's attempts claim more CPUs than it has."""
    claimed = sum(claim.cpus for claim in claims_on(worker).values())
    if claimed > worker.facts.cpus and PREFETCH in worker.facts.features:
        for assignment in assignments:
            if assignment.claim.cpus and not assignment.adopt_pid:
                assignment.host_cpus = worker.facts.cpus


def _review_host(cluster: Cluster, worker: Worker) -> bool:
    """Mark a host's oldest short attempts as about to end, and return whether a mark changed."""
    cpus_left = _DEPTH * worker.facts.cpus if PREFETCH in worker.facts.features else 0
    has_changed = False
    for attempt in worker.attempts.values():
        cpus = attempt.task.claim.cpus
        is_about_to_end = cpus <= cpus_left and _is_short(cluster, attempt)
        cpus_left -= cpus if is_about_to_end else 0
        has_changed |= attempt.is_about_to_end != is_about_to_end
        attempt.is_about_to_end = is_about_to_end
    return has_changed


def _is_short(cluster: Cluster, attempt: Attempt) -> bool:
    """Whether an attempt can be expected to end in a moment. One that is overdue ends a series."""
    array = _array_of(cluster, attempt)
    if array is None or array.short_runs < _SHORT_RUNS_NEEDED:
        return False
    if cluster.now - attempt.assigned_at > _OVERDUE_S:
        array.short_runs = 0
        return False
    # Members that wait on a host would start after the array has reached `max_failures`, and
    # would use up `max_parallel` while other hosts stand idle.
    request = attempt.job.spec.request
    return not (attempt.peers or request.max_failures or request.max_parallel)


def _array_of(cluster: Cluster, attempt: Attempt) -> JobArray | None:
    array_id = attempt.job.array_id
    return None if array_id is None else cluster.arrays.get(array_id)
