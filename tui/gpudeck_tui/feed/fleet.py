"""The jobs, arrays and workers in memory, and how updates change them. No I/O."""

import re
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpudeck.models.job import ArrayStatus
from gpudeck.models.state import State
from gpudeck.models.stream import Update
from gpudeck.models.worker import Worker
from gpudeck_tui.feed.row import Row

ENDED_KEPT = 2000
HISTORY_KEPT = 20_000


@dataclass(slots=True)
class Array:
    id: int
    sample: Row
    """Any member: they share an owner and a request."""
    name: str | None
    command: str
    """With a star for what differs between members, like the name."""
    status: ArrayStatus | None = None
    members: int = 0
    """How many of its rows are in memory, as are the sets below."""
    active: set[int] = field(default_factory=set)
    queued: int = 0
    held: int = 0
    started_at: float | None = None
    last_ended: Row | None = None

    @property
    def size(self) -> int:
        return self.sample.array_size or self.members

    @property
    def is_live(self) -> bool:
        return bool(self.active or self.queued)


@dataclass(slots=True)
class Change:
    """The ids of what is new, different or gone."""

    jobs: set[int] = field(default_factory=set)
    arrays: set[int] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    ended: list[Row] = field(default_factory=list)
    """Jobs whose end is news."""
    is_snapshot: bool = False


class Fleet:
    """Holds every live job, the latest that ended, and those paged in from history."""

    def __init__(self) -> None:
        self.jobs: dict[int, Row] = {}
        self.arrays: dict[int, Array] = {}
        self.workers: dict[str, Worker] = {}
        self.live_counts: Counter[str] = Counter()
        """By `Row.standing`."""
        self.owners: set[str] = set()
        self.projects: set[str] = set()
        self._ended: OrderedDict[int, None] = OrderedDict()
        self._history: OrderedDict[int, None] = OrderedDict()
        self._unconfirmed: set[int] = set()

    def apply(self, update: Update) -> Change:
        change = Change(is_snapshot=update.seq == 0)
        if change.is_snapshot:
            self._unconfirmed = set(self.jobs)
            update.removed_workers = list(self.workers.keys() - {w.host for w in update.workers})
        for job in update.jobs:
            row, old = Row.of(job), self.jobs.get(job.id)
            # A quick job may be over before it was ever sent as live.
            if row.state.is_final and (not old.state.is_final if old else not change.is_snapshot):
                change.ended.append(row)
            self._put(row, self._ended, change)
        self.note_arrays(update.arrays, change)
        self._note_workers(update, change)
        # The old rows stay on screen until a new snapshot is whole.
        while self._unconfirmed and not update.loading:
            self._drop(self._unconfirmed.pop(), change)
        self._trim(self._ended, ENDED_KEPT, change)
        return change

    def add_history(self, rows: Iterable[Row]) -> Change:
        change = Change()
        for row in rows:
            if row.state.is_final and row.id not in self.jobs:
                self._put(row, self._history, change)
        self._trim(self._history, HISTORY_KEPT, change)
        return change

    def face(self, array: Array) -> Row:
        """The member that stands for the array: one that runs, else waits, else ended last."""
        if array.active:
            return self.jobs[min(array.active)]
        if array.queued:
            return replace(array.sample, held=array.held == array.queued)
        return array.last_ended or array.sample

    def note_arrays(self, statuses: Iterable[ArrayStatus], change: Change) -> None:
        for status in statuses:
            if array := self.arrays.get(status.array_id):
                array.status = status
                change.arrays.add(array.id)

    def _note_workers(self, update: Update, change: Change) -> None:
        for worker in update.workers:
            self.workers[worker.host] = worker
            change.hosts.add(worker.host)
        for host in update.removed_workers:
            self.workers.pop(host, None)
            change.hosts.add(host)

    def _put(self, row: Row, shelf: OrderedDict[int, None], change: Change) -> None:
        self._unconfirmed.discard(row.id)
        old = self.jobs.get(row.id)
        if row == old:
            return
        self.jobs[row.id] = row
        self.owners.add(row.owner)
        self.projects.add(row.project or "")
        self._count(row, 1, change)
        if old:
            self._count(old, -1, change)
        if row.array_id is not None:
            _note_member(self.arrays[row.array_id], row)
        if row.state.is_final:
            shelf[row.id] = None
        elif old and old.state.is_final:
            self._unshelve(row.id)

    def _drop(self, job_id: int, change: Change) -> None:
        self._unshelve(job_id)
        self._unconfirmed.discard(job_id)
        row = self.jobs.pop(job_id)
        if row.array_id is not None:
            self.arrays[row.array_id].active.discard(job_id)
        self._count(row, -1, change)

    def _unshelve(self, job_id: int) -> None:
        self._ended.pop(job_id, None)
        self._history.pop(job_id, None)

    def _trim(self, shelf: OrderedDict[int, None], most: int, change: Change) -> None:
        while len(shelf) > most:
            self._drop(next(iter(shelf)), change)

    def _count(self, row: Row, step: int, change: Change) -> None:
        change.jobs.add(row.id)
        queued = row.state is State.QUEUED
        if not row.state.is_final:
            self.live_counts[row.standing] += step
        if row.array_id is None:
            return
        if not (array := self.arrays.get(row.array_id)):
            array = self.arrays[row.array_id] = Array(row.array_id, row, row.name, row.command)
        array.members += step
        array.queued += step * queued
        array.held += step * (queued and row.held)
        change.arrays.add(array.id)
        if not array.members:
            del self.arrays[array.id]


def _note_member(array: Array, row: Row) -> None:
    array.command = _common(array.command, row.command)
    array.name = array.name and row.name and _common(array.name, row.name)
    if row.is_active:
        array.active.add(row.id)
    else:
        array.active.discard(row.id)
    if row.state is State.QUEUED:
        array.sample = row
    if row.started_at:
        array.started_at = min(row.started_at, array.started_at or row.started_at)
    last = array.last_ended
    if row.state.is_final and (not last or (row.finished_at or 0) >= (last.finished_at or 0)):
        array.last_ended = row


def _common(pattern: str, text: str) -> str:
    """`train --lr=*` for `train --lr=0.1` and `train --lr=0.01`."""
    if pattern == text:
        return pattern
    ours, theirs = pattern.split(" "), text.split(" ")
    if len(ours) != len(theirs):
        return _starred(pattern, text)
    return " ".join(a if a == b else _starred(a, b) for a, b in zip(ours, theirs, strict=True))


def _starred(pattern: str, text: str) -> str:
    if pattern.endswith("*") and text.startswith(pattern[:-1]):
        return pattern
    same = next((n for n, (a, b) in enumerate(zip(pattern, text, strict=False)) if a != b), None)
    return re.sub(r"[^ =/_-]*$", "*", min(pattern, text, key=len)[:same], count=1)
