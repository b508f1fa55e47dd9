"""The jobs, arrays and workers that the cockpit holds in memory, and how updates change them.

This module does no I/O.
"""

import math
import re
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

import msgspec
from msgspec.structs import replace

from gpudeck.ansi import one_line
from gpudeck.display import name_with_values
from gpudeck.models.job import ArrayStatus, Job
from gpudeck.models.state import State
from gpudeck.models.stream import JobRow, Update
from gpudeck.models.worker import Worker
from gpudeck_tui.text import command_text, strip_interpreter

ENDED_KEPT = 2000
HISTORY_KEPT = 20_000
# An array with more ended members than this loses its own oldest, before any other job is dropped.
_LARGE_ARRAY = 500


class CachedRow(msgspec.Struct, frozen=True, gc=False):
    """One job, in a form so compact that the cockpit can hold 100,000 jobs.

    The garbage collector does not track rows. Their text is safe to draw, and their times are
    seconds on the broker's clock.
    """

    id: int
    state: State
    name: str | None
    command: str
    owner: str
    project: str | None
    priority: int
    priority_delta: int
    preemptible: bool
    held: bool
    stopping: str | None
    gpu_count: int
    whole_gpus: bool
    vram_gb: float | None
    cpus: float
    worker: str | None
    gpu_indices: tuple[int, ...]
    attempt: int
    submitted_at: float
    started_at: float | None
    finished_at: float | None
    exit_code: int | None
    reason: str | None
    ending: str | None
    """The reason as a sentence."""
    array_id: int | None
    array_index: int | None
    array_size: int | None
    sweep_values: dict[str, str] | None
    loss: float | None
    """The latest value of the job's main metric, which may be NaN."""
    trend: tuple[float | None, ...]
    tty: bool = False
    nodes: int = 1
    places: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """For a multi-node job that has hosts, the host and cards of each rank."""

    @classmethod
    def of(cls, job: JobRow | Job) -> Self:
        """Make a row from a job of the stream, or from a full one."""
        return cls(
            id=job.id,
            state=job.state,
            name=_interned(job.name),
            command=job.cmd[0] if job.private else command_text(job.cmd),
            owner=sys.intern(one_line(job.owner)),
            project=_interned(job.project),
            priority=job.priority,
            priority_delta=job.priority_delta,
            preemptible=job.preemptible,
            tty=job.tty,
            nodes=job.nodes,
            places=_places(job) if job.nodes > 1 else (),
            held=job.held,
            stopping=job.stopping,
            gpu_count=job.gpu_count,
            whole_gpus=job.whole_gpus,
            vram_gb=None if isinstance(job.vram_gb, str) else job.vram_gb,
            cpus=job.cpus,
            worker=_interned(job.worker),
            gpu_indices=tuple(job.gpu_indices or ()),
            attempt=job.attempt,
            submitted_at=job.submitted_at.timestamp(),
            started_at=_timestamp(job.started_at),
            finished_at=_timestamp(job.finished_at),
            exit_code=job.exit_code,
            reason=_interned(job.termination_reason),
            ending=_interned(job.termination_detail or job.termination_reason),
            array_id=job.array_id,
            array_index=job.array_index,
            array_size=job.array_size,
            sweep_values=job.sweep_values or None,
            loss=_latest_loss(job),
            trend=tuple(job.trend),
        )

    def equals_apart_from_metrics(self, other: Self | None) -> bool:
        return other is not None and self == replace(other, loss=self.loss, trend=self.trend)

    @property
    def hosts(self) -> list[str]:
        """The host of each rank."""
        return [host for host, _ in self.places] or ([self.worker] if self.worker else [])

    @property
    def label(self) -> str:
        """The job's name with its sweep values, or else its command."""
        if self.name and self.sweep_values:
            return one_line(name_with_values(self.name, self.sweep_values))
        return self.name or strip_interpreter(self.command)

    @property
    def status(self) -> str:
        """The job's state, except that a held job is "held" and not "queued"."""
        return "held" if self.held and self.state is State.QUEUED else self.state

    @property
    def is_active(self) -> bool:
        """Whether the job holds a place on a worker."""
        return self.state is State.RUNNING or self.state is State.ASSIGNED


@dataclass(slots=True)
class ArraySummary:
    """A job array, summarised from the members that are in memory."""

    id: int
    sample: CachedRow
    """Any member: they share an owner and a request."""
    name: str | None
    command: str
    """The name and the command have a star in place of what differs between members."""
    status: ArrayStatus | None = None
    members: int = 0
    """How many members are in memory. The fields below count only those."""
    active: set[int] = field(default_factory=set)
    queued: int = 0
    held: int = 0
    started_at: float | None = None
    last_ended: CachedRow | None = None
    losses: dict[int, float] = field(default_factory=dict)
    """By job id, the latest loss of each member that has one which is a number."""

    @property
    def size(self) -> int:
        return self.sample.array_size or self.members

    @property
    def is_live(self) -> bool:
        return bool(self.active or self.queued)


@dataclass(slots=True)
class FeedChange:
    """What one update changed: the jobs, arrays and hosts that are new, different or gone."""

    jobs: set[int] = field(default_factory=set)
    arrays: set[int] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    ended: list[CachedRow] = field(default_factory=list)
    """The jobs that ended with this update."""
    only_metrics: set[int] = field(default_factory=set)
    """The ids in `jobs` for which nothing has changed but the metrics."""
    is_snapshot: bool = False


class ClusterCache:
    """The jobs, arrays and workers of the broker, as of its last update.

    The cache holds every live job, the latest that ended, and those paged in from the history. The
    last two kinds are each bounded, and the oldest are dropped first.
    """

    def __init__(self) -> None:
        self.jobs: dict[int, CachedRow] = {}
        self.arrays: dict[int, ArraySummary] = {}
        self.workers: dict[str, Worker] = {}
        self.live_counts: Counter[str] = Counter()
        """How many live jobs there are of each `status`."""
        self.owners: set[str] = set()
        self.projects: set[str] = set()
        self._ended: OrderedDict[int, None] = OrderedDict()
        self._ended_by_array: dict[int, OrderedDict[int, None]] = {}
        self._history: OrderedDict[int, None] = OrderedDict()
        self._unconfirmed: set[int] = set()
        """Jobs from before a new snapshot that the snapshot has not listed so far."""

    def apply(self, update: Update) -> FeedChange:
        """Apply a snapshot, or a later update from the stream, and return what changed."""
        change = FeedChange(is_snapshot=update.seq == 0)
        if change.is_snapshot:
            self._unconfirmed = set(self.jobs)
            update.removed_workers = list(self.workers.keys() - {w.host for w in update.workers})
        for job in update.jobs:
            row = CachedRow.of(job)
            old = self.jobs.get(job.id)
            # A quick job may be over before it was ever sent as live.
            was_live = not old.state.is_final if old else not change.is_snapshot
            if row.state.is_final and was_live:
                change.ended.append(row)
            if old and row != old and row.equals_apart_from_metrics(old):
                change.only_metrics.add(row.id)
            self._store(row, self._ended, change)
        self._update_arrays(update.arrays, change)
        self._update_workers(update, change)
        # The old rows stay on screen until a new snapshot is whole.
        while self._unconfirmed and not update.loading:
            self._drop(self._unconfirmed.pop(), change)
        self._trim_largest_array(change)
        self._trim(self._ended, ENDED_KEPT, change)
        return change

    def add_history(self, rows: Iterable[CachedRow]) -> FeedChange:
        """Add ended jobs from a page of the history, and return what changed."""
        change = FeedChange()
        for row in rows:
            if row.state.is_final and row.id not in self.jobs:
                self._store(row, self._history, change)
        self._trim(self._history, HISTORY_KEPT, change)
        return change

    def representative(self, array: ArraySummary) -> CachedRow:
        """Return an array's stand-in: a member that runs, else waits, else ended last."""
        if array.active:
            return self.jobs[min(array.active)]
        if array.queued:
            return replace(array.sample, held=array.held == array.queued)
        return array.last_ended or array.sample

    def _update_arrays(self, statuses: Iterable[ArrayStatus], change: FeedChange) -> None:
        for status in statuses:
            array = self.arrays.get(status.array_id)
            if array:
                array.status = status
                change.arrays.add(array.id)

    def _update_workers(self, update: Update, change: FeedChange) -> None:
        for worker in update.workers:
            self.workers[worker.host] = worker
            change.hosts.add(worker.host)
        for host in update.removed_workers:
            self.workers.pop(host, None)
            change.hosts.add(host)

    def _store(self, row: CachedRow, retained: OrderedDict[int, None], change: FeedChange) -> None:
        """Store a row. An ended job is also listed in `retained`, whose oldest are dropped."""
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
            _update_summary(self.arrays[row.array_id], row)
        if row.state.is_final:
            retained[row.id] = None
            if row.array_id is not None and retained is self._ended:
                self._ended_by_array.setdefault(row.array_id, OrderedDict())[row.id] = None
        elif old and old.state.is_final:
            self._stop_retaining(row)

    def _drop(self, job_id: int, change: FeedChange) -> None:
        row = self.jobs.pop(job_id)
        self._stop_retaining(row)
        self._unconfirmed.discard(job_id)
        if row.array_id is not None:
            self.arrays[row.array_id].active.discard(job_id)
            self.arrays[row.array_id].losses.pop(job_id, None)
        self._count(row, -1, change)

    def _stop_retaining(self, row: CachedRow) -> None:
        self._ended.pop(row.id, None)
        self._history.pop(row.id, None)
        if row.array_id in self._ended_by_array:
            members = self._ended_by_array[row.array_id]
            members.pop(row.id, None)
            if not members:
                del self._ended_by_array[row.array_id]

    def _trim_largest_array(self, change: FeedChange) -> None:
        """Make room among the ended jobs, so that one folded line does not push out all others."""
        excess = len(self._ended) - ENDED_KEPT
        if excess > 0 and self._ended_by_array:
            members = max(self._ended_by_array.values(), key=len)
            self._trim(members, max(len(members) - excess, _LARGE_ARRAY), change)

    def _trim(self, retained: OrderedDict[int, None], limit: int, change: FeedChange) -> None:
        while len(retained) > limit:
            self._drop(next(iter(retained)), change)

    def _count(self, row: CachedRow, step: int, change: FeedChange) -> None:
        """Add a row to the counts (`step` 1), or take it out of them (`step` -1)."""
        change.jobs.add(row.id)
        queued = row.state is State.QUEUED
        if not row.state.is_final:
            self.live_counts[row.status] += step
        if row.array_id is None:
            return
        array = self.arrays.get(row.array_id)
        if not array:
            array = ArraySummary(row.array_id, row, row.name, row.command)
            self.arrays[array.id] = array
        array.members += step
        if queued:
            array.queued += step
        if queued and row.held:
            array.held += step
        change.arrays.add(array.id)
        if not array.members:
            del self.arrays[array.id]


def _update_summary(array: ArraySummary, row: CachedRow) -> None:
    """Update an array's summary with one of its members."""
    array.command = _common_pattern(array.command, row.command)
    array.name = _common_pattern(array.name, row.name) if array.name and row.name else None
    if row.is_active:
        array.active.add(row.id)
    else:
        array.active.discard(row.id)
    if row.state is State.QUEUED:
        array.sample = row
    if row.started_at:
        array.started_at = min(row.started_at, array.started_at or row.started_at)
    if row.loss is None or math.isnan(row.loss):
        array.losses.pop(row.id, None)
    else:
        array.losses[row.id] = row.loss
    last = array.last_ended
    if row.state.is_final and (not last or (row.finished_at or 0) >= (last.finished_at or 0)):
        array.last_ended = row


def _common_pattern(pattern: str, text: str) -> str:
    """Return what two texts share: `train --lr=*` for `train --lr=0.1` and `train --lr=0.01`."""
    if pattern == text:
        return pattern
    ours = pattern.split(" ")
    theirs = text.split(" ")
    if len(ours) != len(theirs):
        return _common_prefix(pattern, text)
    return " ".join(
        a if a == b else _common_prefix(a, b) for a, b in zip(ours, theirs, strict=True)
    )


def _common_prefix(pattern: str, text: str) -> str:
    """Return the common start of two texts, up to a word boundary, followed by a star."""
    if pattern.endswith("*") and text.startswith(pattern[:-1]):
        return pattern
    same = next((n for n, (a, b) in enumerate(zip(pattern, text, strict=False)) if a != b), None)
    return re.sub(r"[^ =/_-]*$", "*", min(pattern, text, key=len)[:same], count=1)


def _latest_loss(job: JobRow | Job) -> float | None:
    if job.main_metric is None or job.main_metric not in job.metrics:
        return None
    value = job.metrics[job.main_metric]
    return math.nan if value is None else value


def _places(job: JobRow | Job) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((one_line(task.worker), tuple(task.gpu_indices)) for task in job.tasks)


def _interned(text: str | None) -> str | None:
    """Make text safe to draw, and share one copy among all the rows with that text."""
    return sys.intern(one_line(text)) if text else None


def _timestamp(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None
