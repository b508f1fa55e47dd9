"""The one table of a job's moves. No other code sets a job's state."""

from gpudeck.wire.state import State
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Job

_AFTER_AN_ATTEMPT = {
    State.QUEUED,
    State.COMPLETED,
    State.FAILED,
    State.CANCELLED,
    State.PREEMPTED,
    State.ORPHANED,
}

MOVES: dict[State, set[State]] = {
    State.QUEUED: {State.ASSIGNED, State.CANCELLED, State.SCHEDULING_TIMEOUT},
    State.ASSIGNED: {State.RUNNING, *_AFTER_AN_ATTEMPT},
    State.RUNNING: _AFTER_AN_ATTEMPT,
}


class IllegalMove(Exception):
    """A fault in the broker, never in a request."""


def move(cluster: Cluster, job: Job, state: State) -> None:
    if state not in MOVES.get(job.state, ()):
        raise IllegalMove(f"job {job.id} cannot go from {job.state} to {state}")
    tallies = [cluster.state_counts]
    if job.array_id is not None:
        tallies.append(cluster.arrays[job.array_id].states)
    for tally in tallies:
        tally[job.state] -= 1
        tally[state] += 1
    job.state = state
    cluster.touch(job)
    if state not in MOVES:
        job.finished_at = max(cluster.now, job.started_at or 0)
        cluster.recent[job.id] = cluster.jobs.pop(job.id)
