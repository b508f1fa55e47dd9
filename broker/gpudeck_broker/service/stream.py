"""The live stream. A viewer is owed ids, not messages, so a slow one just skips states."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from msgspec import Raw

from gpudeck.models.access import Caller
from gpudeck.models.stream import KEEPALIVE_S
from gpudeck_broker.core.cluster import RECENT_JOBS, Changes, Cluster
from gpudeck_broker.core.model import Array, Job
from gpudeck_broker.service.views import (
    View,
    WorkerViews,
    array_view,
    encode,
    hosts_in,
    moment,
    row_view,
)
from gpudeck_broker.service.wakeups import Wakeups
from gpudeck_broker.service.writer import PAUSE_IN_A_RUSH_S, Writer

ROWS_PER_UPDATE = 1000
# The larger the fleet, the longer changes are gathered, and readings alone longer still.
_LEAST_PAUSE_S, _PAUSE_A_HOST_S, _LONGEST_PAUSE_S = 0.05, 0.001, 0.5
_GATHER_A_HOST_S, _LONGEST_GATHER_S = 0.02, 1.0
_READINGS = "readings"
# Further behind than this and the whole queue, a viewer is better served by a new snapshot.
_MOST_OWED = 300_000
_MOST_ENDED_ROWS = 20_000


@dataclass(eq=False)
class _Viewer:
    hosts: set[str]
    jobs: dict[int, Job]
    backlog: deque[Job]
    """The queue at the snapshot, and large changes since: sent when nothing else is owed."""
    left_to_load: int
    arrays: dict[int, Array] = field(default_factory=dict)
    """Those of the jobs that it is owed, as the cluster may let them go first."""
    dropped: bool = False
    has_news: bool = False
    """More than readings has changed since its last update."""

    @property
    def is_owed(self) -> bool:
        return bool(self.hosts or self.jobs or self.backlog)

    def take_jobs(self, most: int) -> list[Job]:
        jobs = [self.jobs.pop(job_id) for job_id in list(islice(self.jobs, most))]
        more = min(most - len(jobs), len(self.backlog))
        self.left_to_load -= more
        return jobs + [self.backlog.popleft() for _ in range(more)]

    def owe(self, jobs: dict[int, Job]) -> None:
        if len(jobs) > ROWS_PER_UPDATE:
            self.backlog.extend(jobs.values())
        else:
            self.jobs |= jobs


class Stream:
    def __init__(self, writer: Writer, wakeups: Wakeups, workers: WorkerViews) -> None:
        self._writer, self._wakeups, self._workers = writer, wakeups, workers
        self._viewers: set[_Viewer] = set()
        self._rows: dict[int, Raw] = {}
        self._turn = asyncio.Lock()
        self._host_count = 0

    async def follow(self, caller: Caller, allowed: Callable[[], bool]) -> AsyncIterator[bytes]:
        viewer = self._join(await self._writer.settled())
        try:
            most, seq = len(viewer.jobs) + ROWS_PER_UPDATE, 0
            while not viewer.dropped and allowed():
                extra = {"seq": seq, "caller": None if seq else caller}
                yield await self._next_update(viewer, most, extra)
                most, seq = ROWS_PER_UPDATE, seq + 1
                if self._writer.rushes:
                    await _with_the_others(PAUSE_IN_A_RUSH_S)
                elif not viewer.jobs and not viewer.backlog:
                    await self._pause(viewer)
        finally:
            self._drop(viewer)

    def worker_changed(self, host: str) -> None:
        self._workers.changed(host)
        for viewer in self._viewers:
            viewer.hosts.add(host)
        self._wakeups.wake(_READINGS)

    def committed(self, cluster: Cluster, changes: Changes) -> None:
        if not self._viewers:
            return
        for job_id in changes.jobs:
            self._rows.pop(job_id, None)
        hosts, arrays = hosts_in(changes), _arrays_of(changes.jobs.values(), cluster.arrays)
        arrays |= _arrays_of(changes.new_jobs.values(), cluster.arrays)
        for viewer in list(self._viewers):
            viewer.has_news |= bool(hosts or changes.jobs or changes.new_jobs)
            viewer.hosts |= hosts
            viewer.arrays |= arrays
            viewer.owe(changes.jobs)
            viewer.owe(changes.new_jobs)
            if len(viewer.jobs) + len(viewer.backlog) > len(cluster.jobs) + _MOST_OWED:
                self._drop(viewer)
        self._wakeups.wake(self)

    def reset(self) -> None:
        for viewer in list(self._viewers):
            self._drop(viewer)

    async def _pause(self, viewer: _Viewer) -> None:
        pause_s = min(_LONGEST_PAUSE_S, max(_LEAST_PAUSE_S, _PAUSE_A_HOST_S * self._host_count))
        await _with_the_others(pause_s)
        gather_s = min(_LONGEST_GATHER_S, _GATHER_A_HOST_S * self._host_count)
        if not viewer.has_news and not viewer.dropped:
            await self._wakeups.wait(gather_s, self)
        if not viewer.is_owed and not viewer.dropped:
            await self._wakeups.wait(KEEPALIVE_S - gather_s - pause_s, self, _READINGS)

    def _join(self, cluster: Cluster) -> _Viewer:
        recent = list(cluster.recent.values())[-RECENT_JOBS:]
        running = [a.job for a in cluster.attempts.values() if not a.given_up]
        first = {job.id: job for job in (*recent, *running)}
        queue = deque([job for job in cluster.jobs.values() if not job.live])
        viewer = _Viewer(set(cluster.workers), first, queue, len(queue))
        self._viewers.add(viewer)
        return viewer

    def _drop(self, viewer: _Viewer) -> None:
        """A suspended client may keep its request open for weeks, so nothing is kept for it."""
        viewer.dropped, viewer.jobs, viewer.arrays, viewer.backlog = True, {}, {}, deque()
        self._viewers.discard(viewer)
        if not self._viewers:
            self._rows.clear()  # nothing keeps them true while nobody looks

    async def _next_update(self, viewer: _Viewer, most: int, extra: View) -> bytes:
        # One viewer for each turn of the event loop, so that twenty do not add up to a stall.
        async with self._turn:
            await asyncio.sleep(0)
            cluster = await self._writer.readable()
            if viewer.dropped:
                return b""
            self._host_count = len(cluster.workers)
            return b"data: " + encode(extra | self._update(cluster, viewer, most)) + b"\n\n"

    def _update(self, cluster: Cluster, viewer: _Viewer, most: int) -> View:
        jobs = viewer.take_jobs(most)
        hosts, viewer.hosts, viewer.has_news = sorted(viewer.hosts), set(), False
        arrays = _arrays_of(jobs, cluster.arrays) | _arrays_of(jobs, viewer.arrays)
        if not viewer.is_owed:
            viewer.arrays.clear()
        return {
            "now": moment(cluster.now),
            "loading": viewer.left_to_load > 0,
            "jobs": [self._row(cluster, job) for job in jobs],
            "arrays": [array_view(cluster, array, None) for array in arrays.values()],
            "workers": [self._workers.encoded(cluster, h) for h in hosts if h in cluster.workers],
            "removed_workers": [host for host in hosts if host not in cluster.workers],
        }

    def _row(self, cluster: Cluster, job: Job) -> Raw:
        if job.id not in self._rows:
            # Ended jobs stay here only until there are many: each viewer needs them once.
            if len(self._rows) > len(cluster.jobs) + _MOST_ENDED_ROWS:
                self._rows.clear()
            self._rows[job.id] = Raw(encode(row_view(job)))
        return self._rows[job.id]


def _arrays_of(jobs: Iterable[Job], known: dict[int, Array]) -> dict[int, Array]:
    return {n: known[n] for n in {job.array_id for job in jobs} if n in known}


async def _with_the_others(period_s: float) -> None:
    """Viewers wake together, so that a worker is encoded once for them all."""
    await asyncio.sleep(period_s - time.monotonic() % period_s)
