"""The one table of a job's moves. No other code sets a job's state."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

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


def move(cluster: Cluster, jobs: Iterable[Job], state: State) -> None:
    for (array_id, was), group in groupby(jobs, attrgetter("array_id", "state")):
        alike = list(group)
        if state not in MOVES.get(was, ()):
            raise IllegalMove(f"job {alike[0].id} cannot go from {was} to {state}")
        tallies = [cluster.state_counts]
        if array_id is not None:
            tallies.append(cluster.arrays[array_id].states)
        for tally in tallies:
            tally[was] -= len(alike)
            tally[state] += len(alike)
        _set_state(cluster, alike, state)


def _set_state(cluster: Cluster, jobs: list[Job], state: State) -> None:
    final, now = state not in MOVES, cluster.now
    for job in jobs:
        job.state = state
        cluster.touch(job)
        if final:
            job.finished_at = max(now, job.started_at) if job.started_at else now
            cluster.recent[job.id] = cluster.jobs.pop(job.id)
