"""Keeps a job that is slow to start from running into a booking or into maintenance.

The scheduler lends cards to a job whose time limit ends before they are needed. That limit counts
from the start of the job's process, which staging, an image or an outage can put off. So the agent
is told by when the process must start, and enforces that by itself, even without the broker. A job
that misses its deadline has not run, and goes back to its place in the queue.
"""

from math import inf

from gpudeck.models.agent import START_DEADLINE
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Attempt

# A report is a little old when it is read, so its time left is a little too long.
_TOLERANCE_S = 1


def time_left_s(cluster: Cluster, attempt: Attempt) -> float | None:
    """Return how soon an attempt's process must start, or None if it may start at any time."""
    if attempt.job.spec.adopt_pid or cluster.workers[attempt.task.host].facts.partition:
        return None  # gpudeck does not start these processes
    latest = cluster.scheduler.latest_start(attempt, cluster.now)
    return max(latest - cluster.now, 0) if latest < inf else None


def is_outdated(cluster: Cluster, attempt: Attempt, reported_s: float | None) -> bool:
    """Whether an agent needs a new deadline, as after a change to a booking or to a time limit."""
    if attempt.started_at is not None or not _agent_enforces_deadline(cluster, attempt):
        return False
    left_s = time_left_s(cluster, attempt)
    if left_s is None or reported_s is None:
        return left_s != reported_s
    return abs(left_s - reported_s) > _TOLERANCE_S


def is_missed_on_older_agent(cluster: Cluster, attempt: Attempt) -> bool:
    """Whether the broker must call off a start, since the attempt's agent knows no deadlines."""
    worker = cluster.workers[attempt.task.host]
    if attempt.started_at is not None or attempt.stop or _agent_enforces_deadline(cluster, attempt):
        return False
    # An agent that has not been heard from may have started the job in good time.
    is_known = worker.state == "online" and not worker.has_unreported_attempts
    return is_known and attempt.is_live and time_left_s(cluster, attempt) == 0


def _agent_enforces_deadline(cluster: Cluster, attempt: Attempt) -> bool:
    return START_DEADLINE in cluster.workers[attempt.task.host].facts.features
