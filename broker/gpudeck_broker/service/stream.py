"""The live stream of the queue and the workers: a snapshot, and then numbered updates.

For each subscriber the broker remembers which jobs and hosts have changed, not the messages about
them. An update shows them as they are when it is sent, so a slow subscriber just skips states.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from msgspec import Raw

from gpudeck.models.access import Caller
from gpudeck.models.stream import KEEPALIVE_S
from gpudeck_broker.core.cluster import RECENT_JOBS, Changes, Cluster
from gpudeck_broker.core.model import Job, JobArray
from gpudeck_broker.service.background_queue import BackgroundQueue
from gpudeck_broker.service.privacy import Privacy
from gpudeck_broker.service.views import (
    View,
    WorkerViews,
    array_view,
    changed_hosts,
    encode_json,
    format_timestamp,
    row_view,
    row_without_metrics,
)
from gpudeck_broker.service.wakeups import Wakeups
from gpudeck_broker.service.writer import BULK_BACKOFF_S, Writer

_ROWS_PER_UPDATE = 1000
_ROWS_PER_SLICE = 125
_WORKERS_PER_SLICE = 16
# A slice may have to wait for a slow commit, and a client gives up on a stream that stays silent.
_MAX_SLICING_S = 1
# The larger the fleet, the longer the time between updates.
_MIN_INTERVAL_S = 0.05
_INTERVAL_PER_HOST_S = 0.001
_MAX_INTERVAL_S = 0.5
# An update that would hold nothing but readings waits longer still.
_READINGS_DELAY_PER_HOST_S = 0.02
_MAX_READINGS_DELAY_S = 1.0
_READINGS_KEY = "readings"
# Further behind than this and the whole queue, a subscriber is better served by a new snapshot.
_MAX_UNSENT_JOBS = 300_000
_MAX_CACHED_ENDED_ROWS = 20_000


@dataclass(eq=False)
class _Subscriber:
    """One open stream, and what has yet to be sent on it."""

    privacy: Privacy
    hosts: set[str]
    jobs: dict[int, Job]
    backlog: deque[Job]
    """The queue at the snapshot, and large changes since: sent when `jobs` leaves room."""
    snapshot_rows_left: int
    arrays: dict[int, JobArray] = field(default_factory=dict)
    """The arrays of the unsent jobs, which the cluster may forget before they are sent."""
    dropped: bool = False
    has_committed_changes: bool = False
    """More than readings has changed since the last update."""

    @property
    def has_unsent(self) -> bool:
        return bool(self.hosts or self.jobs or self.backlog)

    def add_jobs(self, jobs: dict[int, Job]) -> None:
        """Mark jobs as unsent. A large change goes to the backlog, so as to delay no small one."""
        if len(jobs) > _ROWS_PER_UPDATE:
            self.backlog.extend(jobs.values())
        else:
            self.jobs |= jobs

    def take_jobs(self, limit: int) -> list[Job]:
        """Remove and return the jobs for the next update."""
        jobs = [self.jobs.pop(job_id) for job_id in list(islice(self.jobs, limit))]
        from_backlog = min(limit - len(jobs), len(self.backlog))
        self.snapshot_rows_left -= from_backlog
        return jobs + [self.backlog.popleft() for _ in range(from_backlog)]


class UpdateStream:
    """Serves every subscriber of the live stream, encoding each change once for them all."""

    def __init__(
        self,
        writer: Writer,
        wakeups: Wakeups,
        background: BackgroundQueue,
        worker_views: WorkerViews,
    ) -> None:
        self._writer = writer
        self._wakeups = wakeups
        self._background = background
        self._worker_views = worker_views
        self._subscribers: set[_Subscriber] = set()
        self._encoded_rows: dict[int, Raw] = {}
        self._rows_without_metrics: dict[int, View] = {}
        """For the running jobs that have metrics, whose rows are encoded again and again."""
        self._encoding_lock = asyncio.Lock()
        self._host_count = 0

    async def follow(
        self, caller: Caller, is_authorized: Callable[[], bool], privacy: Privacy
    ) -> AsyncIterator[bytes]:
        """Yield updates as server-sent events. A client whose stream ends connects again."""
        subscriber = self._subscribe(await self._writer.read_committed(), privacy)
        try:
            seq = 0
            # The first update has all the running and recent jobs, however many they are.
            row_limit = len(subscriber.jobs) + _ROWS_PER_UPDATE
            while not subscriber.dropped and is_authorized():
                header = {"seq": seq, "caller": None if seq else caller}
                yield await self._encode_update(subscriber, row_limit, header)
                seq += 1
                row_limit = _ROWS_PER_UPDATE
                if self._writer.bulk_operations:
                    await _sleep_until_tick(BULK_BACKOFF_S)
                elif not subscriber.jobs and not subscriber.backlog:
                    await self._wait_for_changes(subscriber)
        finally:
            self._drop(subscriber)

    def worker_changed(self, host: str) -> None:
        """Publish a worker's new readings, which come with no commit."""
        self._worker_views.invalidate(host)
        for subscriber in self._subscribers:
            subscriber.hosts.add(host)
        self._wakeups.wake(_READINGS_KEY)

    def rows_changed(self, jobs: Sequence[Job]) -> None:
        """Publish jobs' new metrics, which come with no commit."""
        if not jobs or not self._subscribers:
            return
        for job in jobs:
            self._encoded_rows.pop(job.id, None)
        for subscriber in self._subscribers:
            subscriber.add_jobs({job.id: job for job in jobs})
        self._wakeups.wake(_READINGS_KEY)

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        """Mark what a commit changed as unsent, and drop subscribers that are too far behind."""
        if not self._subscribers:
            return
        for job_id in changes.jobs:
            self._encoded_rows.pop(job_id, None)
            self._rows_without_metrics.pop(job_id, None)
        hosts = changed_hosts(changes)
        arrays = _arrays_of(changes.jobs.values(), cluster.arrays)
        arrays |= _arrays_of(changes.new_jobs.values(), cluster.arrays)
        for subscriber in list(self._subscribers):
            subscriber.has_committed_changes |= bool(hosts or changes.jobs or changes.new_jobs)
            subscriber.hosts |= hosts
            subscriber.arrays |= arrays
            subscriber.add_jobs(changes.jobs)
            subscriber.add_jobs(changes.new_jobs)
            unsent = len(subscriber.jobs) + len(subscriber.backlog)
            if unsent > len(cluster.jobs) + _MAX_UNSENT_JOBS:
                self._drop(subscriber)
        self._wakeups.wake(self)

    def reset(self) -> None:
        """End every stream, so that each client fetches a new snapshot."""
        for subscriber in list(self._subscribers):
            self._drop(subscriber)

    def _subscribe(self, cluster: Cluster, privacy: Privacy) -> _Subscriber:
        recent = list(cluster.recent.values())[-RECENT_JOBS:]
        running = [attempt.job for attempt in cluster.attempts.values() if not attempt.given_up]
        queued = deque([job for job in cluster.jobs.values() if not job.live])
        subscriber = _Subscriber(
            privacy=privacy,
            hosts=set(cluster.workers),
            jobs={job.id: job for job in (*recent, *running)},
            backlog=queued,
            snapshot_rows_left=len(queued),
        )
        self._subscribers.add(subscriber)
        return subscriber

    def _drop(self, subscriber: _Subscriber) -> None:
        """End a stream and free its state: a suspended client may keep its request for weeks."""
        subscriber.dropped = True
        subscriber.jobs = {}
        subscriber.arrays = {}
        subscriber.backlog = deque()
        self._subscribers.discard(subscriber)
        if not self._subscribers:
            # `on_commit` does not keep the rows true without subscribers.
            self._encoded_rows.clear()
            self._rows_without_metrics.clear()

    async def _wait_for_changes(self, subscriber: _Subscriber) -> None:
        """Sleep until the next update is due: soon after a commit, and later for readings alone.

        With no change at all, an empty update serves as the keep-alive. A broker that is falling
        behind sends updates only as often as keep-alives.
        """
        began = time.monotonic()
        interval_s = max(_MIN_INTERVAL_S, _INTERVAL_PER_HOST_S * self._host_count)
        interval_s = min(interval_s, _MAX_INTERVAL_S)
        await _sleep_until_tick(interval_s)
        while self._background.is_behind:
            if time.monotonic() - began >= KEEPALIVE_S - interval_s:
                return
            await _sleep_until_tick(interval_s)
        delay_s = min(_READINGS_DELAY_PER_HOST_S * self._host_count, _MAX_READINGS_DELAY_S)
        if not subscriber.has_committed_changes and not subscriber.dropped:
            await self._wakeups.wait(delay_s, self)
        if not subscriber.has_unsent and not subscriber.dropped:
            await self._wakeups.wait(KEEPALIVE_S - delay_s - interval_s, self, _READINGS_KEY)

    async def _encode_update(self, subscriber: _Subscriber, row_limit: int, header: View) -> bytes:
        # One subscriber for each turn of the event loop, so that twenty do not add up to a stall.
        async with self._encoding_lock:
            await asyncio.sleep(0)
            deadline = time.monotonic() + _MAX_SLICING_S
            await self._encode_rows_in_slices(subscriber, row_limit, deadline)
            await self._encode_workers_in_slices(subscriber, deadline)
            cluster = await self._writer.read()
            if subscriber.dropped:
                return b""
            self._host_count = len(cluster.workers)
            update = header | self._take_update(cluster, subscriber, row_limit)
            return b"".join((b"data: ", encode_json(update), b"\n\n"))

    async def _encode_rows_in_slices(
        self, subscriber: _Subscriber, row_limit: int, deadline: float
    ) -> None:
        """Fill the cache of rows ahead of an update, letting requests in between."""
        due = islice(chain(subscriber.jobs.values(), subscriber.backlog), row_limit)
        hides = subscriber.privacy.hides
        outdated = [j for j in due if j.id not in self._encoded_rows and not hides(j.spec.owner)]
        # The update itself encodes what is left, which in a small fleet is everything.
        while len(outdated) > _ROWS_PER_SLICE and time.monotonic() < deadline:
            await asyncio.sleep(0)
            cluster = await self._writer.read()
            if subscriber.dropped:  # its jobs may be of a cluster that has been discarded
                return
            for job in outdated[-_ROWS_PER_SLICE:]:
                self._encoded_row(cluster, job)
            del outdated[-_ROWS_PER_SLICE:]

    async def _encode_workers_in_slices(self, subscriber: _Subscriber, deadline: float) -> None:
        """Fill the cache of workers' views ahead of an update, letting requests in between."""
        # Twice, since a large commit may come meanwhile. On a busy broker some views always go out
        # of date, and the update itself encodes those.
        for _ in range(2):
            outdated = self._worker_views.outdated(subscriber.hosts)
            while len(outdated) > _WORKERS_PER_SLICE and time.monotonic() < deadline:
                await asyncio.sleep(0)
                cluster = await self._writer.read()
                for host in cluster.workers.keys() & outdated[-_WORKERS_PER_SLICE:]:
                    self._worker_views.encoded(cluster, host)
                del outdated[-_WORKERS_PER_SLICE:]

    def _take_update(self, cluster: Cluster, subscriber: _Subscriber, row_limit: int) -> View:
        """Build a subscriber's next update, and mark its contents as sent."""
        jobs = subscriber.take_jobs(row_limit)
        hosts = sorted(subscriber.hosts)
        subscriber.hosts = set()
        subscriber.has_committed_changes = False
        arrays = _arrays_of(jobs, cluster.arrays) | _arrays_of(jobs, subscriber.arrays)
        if not subscriber.has_unsent:
            subscriber.arrays.clear()
        present_hosts = [host for host in hosts if host in cluster.workers]
        return {
            "now": format_timestamp(cluster.now),
            "loading": subscriber.snapshot_rows_left > 0,
            "jobs": [self._row_for(subscriber, cluster, job) for job in jobs],
            "arrays": [array_view(cluster, array, None) for array in arrays.values()],
            "workers": [self._worker_views.encoded(cluster, host) for host in present_hosts],
            "removed_workers": [host for host in hosts if host not in cluster.workers],
        }

    def _row_for(self, subscriber: _Subscriber, cluster: Cluster, job: Job) -> Raw | View:
        """Return a job's row as a subscriber may see it. Only whole rows are cached."""
        if subscriber.privacy.hides(job.spec.owner):
            return subscriber.privacy.job(row_view(job))
        return self._encoded_row(cluster, job)

    def _encoded_row(self, cluster: Cluster, job: Job) -> Raw:
        if job.id not in self._encoded_rows:
            # Ended jobs stay here only until there are many: each subscriber needs them once.
            if len(self._encoded_rows) > len(cluster.jobs) + _MAX_CACHED_ENDED_ROWS:
                self._encoded_rows.clear()
            self._encoded_rows[job.id] = Raw(encode_json(self._row(job)))
        return self._encoded_rows[job.id]

    def _row(self, job: Job) -> View:
        if not (job.live and job.metrics):
            return row_view(job)
        if job.id not in self._rows_without_metrics:
            self._rows_without_metrics[job.id] = row_without_metrics(job)
        return self._rows_without_metrics[job.id] | job.metrics


def _arrays_of(jobs: Iterable[Job], known: dict[int, JobArray]) -> dict[int, JobArray]:
    array_ids = {job.array_id for job in jobs}
    return {array_id: known[array_id] for array_id in array_ids if array_id in known}


async def _sleep_until_tick(period_s: float) -> None:
    """Sleep until the clock's next multiple of a period.

    Subscribers thus wake together, and a worker is encoded once for them all.
    """
    await asyncio.sleep(period_s - time.monotonic() % period_s)
