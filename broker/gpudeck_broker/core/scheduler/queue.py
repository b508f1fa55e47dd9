"""The queue of jobs that are ready to start.

Jobs that the scheduler has no reason to treat differently share a subqueue, first in, first out.
A pass looks only at the heads of subqueues, so its cost does not follow the number of jobs. When
there are many subqueues, `queue_index` finds the few that a pass has to look at.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import frexp
from typing import NamedTuple

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduler.fit import Demand, demand_of
from gpudeck_broker.core.scheduler.timeline import Terms, terms_of
from gpudeck_broker.core.shape import shape_of

AGEING_WINDOW = 8
"""Only this many jobs at the front of a subqueue gain rank by waiting."""

# Up to this many entries are added or removed one by one; more are merged in one sweep.
_SMALL_BATCH = 16


class ReadyQueue:
    """The jobs that are ready to start, in subqueues that are grouped by demand.

    No subqueue and no group is ever empty. While there are bookings the queue is `with_terms`: it
    also keeps apart the jobs that bookings treat differently, so that none waits behind another.
    """

    def __init__(self, *, with_terms: bool = False) -> None:
        self.with_terms = with_terms
        self.additions = 0
        """Rises whenever jobs are added."""
        self.by_demand: dict[Demand, dict[SubqueueKey, Subqueue]] = {}
        self.subqueue_count = 0
        self._changed: dict[Subqueue, None] | None = None
        """For an index, the subqueues that have gained or lost jobs."""
        self._in_order_of_addition: dict[Subqueue, None] = {}
        self._subqueue_by_job: dict[int, Subqueue] = {}
        self._entry_by_job: dict[int, QueueEntry] = {}

    def __contains__(self, job: Job) -> bool:
        return job.id in self._subqueue_by_job

    def key_of(self, job: Job) -> SubqueueKey:
        """Return the key of the subqueue that a job belongs in, whether or not it is queued."""
        key = subqueue_key(job)
        return key._replace(terms=terms_of(job)) if self.with_terms else key

    def subqueues(self) -> Iterator[Subqueue]:
        """Yield every subqueue, in no particular order."""
        for group in self.by_demand.values():
            yield from group.values()

    def added_since(self, additions: int) -> Iterator[Subqueue]:
        """Yield the subqueues that jobs have joined since `additions` had a given value."""
        for subqueue in reversed(self._in_order_of_addition):
            if subqueue.added_in <= additions:
                return
            yield subqueue

    def subqueue_of(self, job: Job) -> Subqueue | None:
        """Return the subqueue that a job is in, or None if the job is not queued."""
        return self._subqueue_by_job.get(job.id)

    def find_job(self, job_id: int) -> Job | None:
        """Return the queued job with that id, if there is one."""
        entry = self._entry_by_job.get(job_id)
        return entry.job if entry else None

    def add(self, jobs: Sequence[Job]) -> None:
        """Queue the jobs that are not queued yet."""
        batches: dict[Subqueue, list[QueueEntry]] = {}
        spec = adjustments = None
        for job in jobs:
            if job.id in self._subqueue_by_job:
                continue
            # The members of an array come in a row and share a key, which is worked out once.
            if job.spec is not spec or job.adjustments is not adjustments:
                spec, adjustments = job.spec, job.adjustments
                subqueue = self._get_or_create(self.key_of(job))
                batch = batches.setdefault(subqueue, [])
            entry = queue_entry(job)
            self._subqueue_by_job[job.id] = subqueue
            self._entry_by_job[job.id] = entry
            batch.append(entry)
        for subqueue, batch in batches.items():
            subqueue.add(batch)

    def remove(self, jobs: Sequence[Job]) -> None:
        """Take jobs out of the queue, ignoring any that are not in it."""
        batches: dict[Subqueue, list[QueueEntry]] = {}
        for job in jobs:
            subqueue = self._subqueue_by_job.pop(job.id, None)
            if subqueue:
                batches.setdefault(subqueue, []).append(self._entry_by_job.pop(job.id))
        for subqueue, batch in batches.items():
            subqueue.remove(batch)
            self._discard_if_empty(subqueue)

    def track_changes(self, on: bool = True) -> None:
        """Begin or stop collecting for `take_changes`. Every subqueue starts out as changed."""
        self._changed = dict.fromkeys(self.subqueues()) if on else None

    def take_changes(self) -> list[Subqueue]:
        """Return the subqueues that have gained or lost jobs since the last call, even if empty."""
        if not self._changed:
            return []
        changed, self._changed = list(self._changed), {}
        return changed

    # A simulation uses the next three. They skip the lookups by job, which are costly to copy.

    def add_copy(self, subqueue: Subqueue) -> None:
        """Copy a subqueue of the live queue into a simulation's queue."""
        copy = self._get_or_create(subqueue.key)
        copy.entries = subqueue.entries.copy()
        copy.recent_starts = subqueue.recent_starts
        copy.head_ageing_since = subqueue.head_ageing_since
        copy.head_rank = subqueue.head_rank

    def push(self, job: Job, ready_at: float) -> None:
        """Add a job that becomes ready during a simulation."""
        entries = self._get_or_create(self.key_of(job)).entries
        insort(entries, QueueEntry(ready_at, job.id, job), key=QueueEntry.sort_key)

    def pop_head(self, subqueue: Subqueue) -> None:
        """Remove the first job of a subqueue, which a simulation has started."""
        del subqueue.entries[0]
        self._discard_if_empty(subqueue)

    def _get_or_create(self, key: SubqueueKey) -> Subqueue:
        self.additions += 1
        group = self.by_demand.setdefault(key.demand, {})
        subqueue = group.get(key)
        if subqueue is None:
            subqueue = group[key] = Subqueue(key)
            self.subqueue_count += 1
        if self._changed is not None:
            self._changed[subqueue] = None
        subqueue.added_in = self.additions
        self._in_order_of_addition.pop(subqueue, None)
        self._in_order_of_addition[subqueue] = None
        return subqueue

    def _discard_if_empty(self, subqueue: Subqueue) -> None:
        if self._changed is not None:
            self._changed[subqueue] = None
        if not subqueue.entries:
            self.subqueue_count -= 1
            del self._in_order_of_addition[subqueue]
            group = self.by_demand[subqueue.key.demand]
            del group[subqueue.key]
            if not group:
                del self.by_demand[subqueue.key.demand]


@dataclass(eq=False, slots=True)
class Subqueue:
    """Ready jobs with the same key, in the order in which they will start."""

    key: SubqueueKey
    entries: list[QueueEntry] = field(default_factory=list)
    recent_starts: tuple[float, ...] = ()
    """The times of the last `AGEING_WINDOW` starts from this subqueue."""
    head_ageing_since: float = 0
    """When the first job came within the `AGEING_WINDOW`."""
    head_rank: CachedRank | None = None
    added_in: int = 0
    """The queue's `additions` when jobs last joined."""
    array_members: Counter[int] = field(default_factory=Counter)
    """The number of entries of each array."""
    _last_added: dict[int, tuple[float, int]] = field(default_factory=dict)
    """The highest sort key that each array has had here."""

    @property
    def head(self) -> Job:
        """The job that starts next."""
        return self.entries[0].job

    def record_start(self, now: float) -> None:
        """Note that a job has started, which moves another into the ageing window."""
        self.head_rank = None
        self.recent_starts = (*self.recent_starts[1 - AGEING_WINDOW :], now)
        if len(self.recent_starts) == AGEING_WINDOW:
            self.head_ageing_since = self.recent_starts[0]

    def position(self, entry: QueueEntry) -> int:
        """Return the number of entries ahead of an entry, which need not be in this subqueue."""
        return bisect_left(self.entries, entry.sort_key())

    def last_jobs(self) -> list[Job]:
        """Return the last job of the subqueue, and the last member of each array in it."""
        jobs = [self.entries[-1].job]
        for array_id, sort_key in self._last_added.items():
            position = min(bisect_left(self.entries, sort_key), len(self.entries) - 1)
            # The member that was added last may have been removed since.
            while self.entries[position].job.array_id != array_id:
                position -= 1
            jobs.append(self.entries[position].job)
        return jobs

    def add(self, batch: list[QueueEntry]) -> None:
        """Insert entries, each at its place in the order."""
        if len(batch) <= _SMALL_BATCH:
            for entry in batch:
                insort(self.entries, entry)
        else:
            batch.sort()
            later = slice(self.position(batch[0]), None)
            self.entries[later] = sorted(self.entries[later] + batch)
        for ready_at, job_id, job in batch:
            if job.array_id is not None:
                self.array_members[job.array_id] += 1
                last = self._last_added.get(job.array_id, (0, 0))
                self._last_added[job.array_id] = max(last, (ready_at, job_id))

    def remove(self, batch: list[QueueEntry]) -> None:
        """Remove entries, all of which must be in this subqueue."""
        self.head_rank = None
        if len(batch) <= _SMALL_BATCH:
            for entry in batch:
                del self.entries[self.position(entry)]
        else:
            ids = {entry.job_id for entry in batch}
            span = slice(self.position(min(batch)), self.position(max(batch)) + 1)
            self.entries[span] = [entry for entry in self.entries[span] if entry.job_id not in ids]
        for entry in batch:
            array_id = entry.job.array_id
            if array_id is not None:
                self.array_members[array_id] -= 1
                if not self.array_members[array_id]:
                    del self.array_members[array_id]
                    del self._last_added[array_id]


class SubqueueKey(NamedTuple):
    """Everything that can make the scheduler treat one ready job differently from another."""

    demand: Demand
    owner: str
    priority: int
    project: str | None
    array_id: int | None
    """Set only for an array with `max_parallel`."""
    max_parallel: int | None
    time_limit_bucket: int | None
    """Limits within a factor of two share a subqueue, so that short jobs are seen for backfill."""
    pausable_array_id: int | None
    """The id of an array with `max_failures` and retries, if the job has not failed yet."""
    terms: Terms | None = None
    """Set only while there are bookings; see `ReadyQueue.key_of`."""


class QueueEntry(NamedTuple):
    """A job's place in a subqueue. Entries sort by time, and then by id."""

    ready_at: float
    job_id: int
    job: Job

    def sort_key(self) -> tuple[float, int]:
        """Return the entry without its job, since jobs cannot be compared."""
        return self.ready_at, self.job_id


@dataclass(slots=True)
class CachedRank:
    """The part of a job's rank that seldom changes. `fair_share.Ranking` works it out."""

    job: Job
    owner: str
    base_rank: float
    extra_ageing_from: float
    """Infinite for a job that is not wide."""
    extra_ageing_rate: float
    """How much faster than others the job ages, for being wide."""
    expires_at: float
    is_set_back: bool
    """Whether the rank includes a penalty for the job's run time."""

    def at(self, now: float) -> float:
        """Return the rank at a given time, without the penalty for the owner's recent use."""
        if now <= self.extra_ageing_from:
            return self.base_rank
        return self.base_rank - self.extra_ageing_rate * (now - self.extra_ageing_from)


def queue_entry(job: Job) -> QueueEntry:
    """Return the entry that a job has, or would have, in its subqueue."""
    return QueueEntry(job.ready_at or job.submitted_at, job.id, job)


def subqueue_key(job: Job) -> SubqueueKey:
    """Return the key of a job's subqueue, without its terms."""
    spec, request = job.spec, job.spec.request
    time_limit_s = request.max_wall_s
    max_parallel = request.max_parallel if job.array_id is not None else None
    has_retries = request.max_retries or request.retry_on_oom
    pausable = request.max_failures and has_retries and not job.adjustments.failed_on
    _, binary_exponent = frexp(time_limit_s or 0)
    return SubqueueKey(
        demand=demand_of(shape_of(job), time_limit_s),
        owner=spec.owner,
        priority=spec.priority,
        project=project_of(job),
        array_id=job.array_id if max_parallel else None,
        max_parallel=max_parallel,
        time_limit_bucket=binary_exponent if time_limit_s else None,
        pausable_array_id=job.array_id if pausable else None,
    )


def project_of(job: Job) -> str | None:
    """Return a job's project in the case-insensitive form by which caps are kept."""
    project = job.spec.request.project
    return None if project is None else project.casefold()
