"""The ready jobs, in lanes of equals. A pass looks only at the first job of each lane."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import frexp
from typing import NamedTuple

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduler.fit import Need, need_of
from gpudeck_broker.core.shape import shape_of

Entry = tuple[float, int, Job]
"""Ready since, id, job."""

FRONT = 8
"""Only this many jobs of a lane age at a time."""

_FEW = 16


class LaneKey(NamedTuple):
    need: Need
    owner: str
    priority: int
    project: str | None
    array_id: int | None
    """Only of an array with `max_parallel`."""
    max_parallel: int | None
    limit_class: int | None
    """Limits within a factor of two share a lane, so that short jobs are seen for backfill."""
    untried_in: int | None
    """The id of an array with `max_failures` and retries, if the job has not failed yet."""


@dataclass(slots=True)
class Standing:
    """The part of a job's rank that seldom changes."""

    job: Job
    owner: str
    since: float
    rank: float
    pace: float
    """How much faster than others it ages."""
    good_until: float


@dataclass(eq=False, slots=True)
class Lane:
    key: LaneKey
    entries: list[Entry] = field(default_factory=list)
    starts: tuple[float, ...] = ()
    """The times of the latest."""
    front_since: float = 0
    """When the first job came within the `FRONT`."""
    standing: Standing | None = None
    members: Counter[int] = field(default_factory=Counter)
    """By array."""
    _latest: dict[int, tuple[float, int]] = field(default_factory=dict)

    @property
    def head(self) -> Job:
        return self.entries[0][2]

    def note_start(self, now: float) -> None:
        self.standing = None
        self.starts = (*self.starts[1 - FRONT :], now)
        if len(self.starts) == FRONT:
            self.front_since = self.starts[0]

    def position(self, entry: Entry) -> int:
        return bisect_left(self.entries, entry[:2])

    def last_jobs(self) -> list[Job]:
        """The last of all, and the last of each array."""
        jobs = [self.entries[-1][2]]
        for array_id, latest in self._latest.items():
            at = min(bisect_left(self.entries, latest), len(self.entries) - 1)
            while self.entries[at][2].array_id != array_id:
                at -= 1
            jobs.append(self.entries[at][2])
        return jobs

    def add(self, batch: list[Entry]) -> None:
        if len(batch) <= _FEW:
            for entry in batch:
                insort(self.entries, entry)
        else:
            batch.sort()
            later = slice(self.position(batch[0]), None)
            self.entries[later] = sorted(self.entries[later] + batch)
        for entry in batch:
            if (array_id := entry[2].array_id) is not None:
                self.members[array_id] += 1
                self._latest[array_id] = max(self._latest.get(array_id, (0, 0)), entry[:2])

    def remove(self, batch: list[Entry]) -> None:
        self.standing = None
        if len(batch) <= _FEW:
            for entry in batch:
                del self.entries[self.position(entry)]
        else:
            gone = {entry[1] for entry in batch}
            span = slice(self.position(min(batch)), self.position(max(batch)) + 1)
            self.entries[span] = [entry for entry in self.entries[span] if entry[1] not in gone]
        for _, _, job in batch:
            if job.array_id is not None:
                self.members[job.array_id] -= 1
                if not self.members[job.array_id]:
                    del self.members[job.array_id], self._latest[job.array_id]


def entry_of(job: Job) -> Entry:
    return job.ready_at or job.submitted_at, job.id, job


def key_of(job: Job) -> LaneKey:
    spec, request = job.spec, job.spec.request
    limit_s = request.max_wall_s
    max_parallel = request.max_parallel if job.array_id is not None else None
    retries = request.max_retries or request.retry_on_oom
    untried = request.max_failures and retries and not job.adjustments.failed_on
    return LaneKey(
        need_of(shape_of(job), limit_s),
        spec.owner,
        spec.priority,
        project_of(job),
        job.array_id if max_parallel else None,
        max_parallel,
        frexp(limit_s)[1] if limit_s else None,
        job.array_id if untried else None,
    )


def project_of(job: Job) -> str | None:
    project = job.spec.request.project
    return project and project.casefold()


class Queue:
    def __init__(self) -> None:
        self.groups: dict[Need, dict[LaneKey, Lane]] = {}
        self._lanes: dict[int, Lane] = {}
        self._entries: dict[int, Entry] = {}

    def __contains__(self, job: Job) -> bool:
        return job.id in self._lanes

    def lanes(self) -> Iterator[Lane]:
        for group in self.groups.values():
            yield from group.values()

    def lane_of(self, job: Job) -> Lane | None:
        return self._lanes.get(job.id)

    def job(self, job_id: int) -> Job | None:
        entry = self._entries.get(job_id)
        return entry and entry[2]

    def add(self, jobs: Sequence[Job]) -> None:
        batches: dict[Lane, list[Entry]] = {}
        spec = adjustments = None
        for job in jobs:
            if job.id in self._lanes:
                continue
            if job.spec is not spec or job.adjustments is not adjustments:
                spec, adjustments = job.spec, job.adjustments
                lane = self._open(key_of(job))
                batch = batches.setdefault(lane, [])
            self._lanes[job.id] = lane
            self._entries[job.id] = entry = entry_of(job)
            batch.append(entry)
        for lane, batch in batches.items():
            lane.add(batch)

    def remove(self, jobs: Sequence[Job]) -> None:
        batches: dict[Lane, list[Entry]] = {}
        for job in jobs:
            if lane := self._lanes.pop(job.id, None):
                batches.setdefault(lane, []).append(self._entries.pop(job.id))
        for lane, batch in batches.items():
            lane.remove(batch)
            self._close_if_empty(lane)

    def copy_lane(self, lane: Lane) -> Lane:
        """For a simulation, which takes its jobs out again with `pop`."""
        twin = self._open(lane.key)
        twin.entries = lane.entries[:]
        twin.starts, twin.front_since = lane.starts, lane.front_since
        twin.standing = lane.standing
        return twin

    def push(self, job: Job, since: float) -> None:
        """For a simulation too."""
        insort(self._open(key_of(job)).entries, (since, job.id, job), key=lambda entry: entry[:2])

    def pop(self, lane: Lane) -> Entry:
        entry = lane.entries.pop(0)
        self._close_if_empty(lane)
        return entry

    def _open(self, key: LaneKey) -> Lane:
        group = self.groups.setdefault(key.need, {})
        if key not in group:
            group[key] = Lane(key)
        return group[key]

    def _close_if_empty(self, lane: Lane) -> None:
        if not lane.entries:
            group = self.groups[lane.key.need]
            del group[lane.key]
            if not group:
                del self.groups[lane.key.need]
