"""The single writer, through which every change to the in-memory cluster goes.

A change is a function of the `Cluster`. The writer takes the changes that have queued up and, as
one batch:

1. applies them to memory, in the order of their arrival;
2. runs one scheduling pass, unless `pass_pacing` puts that off;
3. commits all that changed in one database transaction;
4. tells the listeners, and then answers the callers.

Changes that arrive during a commit form the next batch, so a busy broker makes fewer and larger
commits. Only the event loop's thread changes the cluster, so there are no locks.

The invariants:

- Commit before publish. No caller, listener or agent hears of a change that a crash could undo.
  Memory is ahead of the database only during a batch, and readers wait for the batch to end.
- A change refuses (raises a `GpudeckError`) before it alters anything, since memory cannot be
  rolled back. A refusal reaches its own caller and does not disturb the rest of the batch.
- After any other exception, or a failed commit, memory may differ from the database. The writer
  discards the cluster, the whole batch fails with `Unreachable`, and `Leadership` loads it again.
- Readers do not change the cluster that they are given, apart from the core's own caches of
  derived values. State that needs no commit is changed through `write_volatile`.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import iscoroutine
from typing import Any, Protocol, TypeVar, cast

from gpudeck.errors import GpudeckError, Unreachable
from gpudeck_broker.core import multi_node
from gpudeck_broker.core.cluster import Changes, Cluster, StoredState
from gpudeck_broker.service.pass_pacing import PassPacer
from gpudeck_broker.service.wakeups import resolve_future
from gpudeck_broker.store import Database, StoreUnavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

STARTING = "The broker is starting; try again shortly."
_LEASE_EXPIRED = "The broker is checking that it is still the leader; try again shortly."
_INTERNAL_ERROR = "The broker had an internal error and is reloading its state; see its log."

BULK_BACKOFF_S = 1.5
"""How long work that can wait pauses between its steps while a bulk operation runs."""

# Less than the silence after which a standby takes over.
_LEASE_S = 2.5

# Between the slow passes of a large fleet, agents' reports gather for this long to share a commit.
_GATHER_S = 0.05
_MAX_WAIT_FOR_PASS_S = 1

_DB_WAIT_S = 0.005
_MAX_DB_WAITS = 6
_DB_CALLS_PER_YIELD = 4
_db_calls_of_task = ContextVar("db_calls", default=0)
_READ_THREADS = ThreadPoolExecutor(thread_name_prefix="read")


class CommitListener(Protocol):
    """A part of the broker that follows the cluster's changes. Its methods must not block."""

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        """Take note of changes that the database now holds."""

    def reset(self) -> None:
        """Forget what was derived from the cluster, which the writer has discarded."""


@dataclass(slots=True)
class _PendingWrite:
    """A queued change, and the future on which its caller waits."""

    change: Callable[[Cluster], Any]
    future: asyncio.Future[Any]
    is_large_insert: bool
    """The change only adds jobs, may await, and gets a batch to itself."""
    result: Any = None
    """What the change returned, or the `GpudeckError` that its caller is to get."""


class Writer:
    """Owns the cluster and the database's writing connection; see the module's invariants."""

    def __init__(
        self,
        database: Database,
        clock: Callable[[], float],
        cpu_clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self.database = database
        self.clock = clock
        self.listeners: list[CommitListener] = []
        self.on_pass: Callable[[float], None] = lambda seconds: None
        """Called with the duration of each scheduling pass."""
        self.cluster: Cluster | None = None
        self.fault: str | None = STARTING
        """Why nothing can be written. Reading goes on for as long as there is a cluster."""
        self.next_saved_id = 0
        """No job from this id on is in the database yet."""
        self.bulk_operations = 0
        """How many `bulk_operation` blocks are open."""

        self._commit_thread = ThreadPoolExecutor(1, thread_name_prefix="commit")
        self._lease_until = float("inf")
        self._pending: deque[_PendingWrite] = deque()
        self._has_work = asyncio.Event()
        self._in_batch = False
        self._in_large_insert = False
        self._waiting_readers: list[asyncio.Future[None]] = []
        self._pass_requested = False
        self._pacer = PassPacer(self.request_scheduling, cpu_clock)

    # Reading

    def peek(self) -> Cluster:
        """Return the cluster at once, with its clock set and possibly with uncommitted changes."""
        if self.cluster is None:
            raise Unreachable(self.fault)
        if time.monotonic() > self._lease_until:
            raise Unreachable(_LEASE_EXPIRED)
        self.cluster.now = self.clock()
        return self.cluster

    async def read_committed(self) -> Cluster:
        """Return the cluster with only committed changes.

        That holds until the caller next awaits.
        """
        await self._wait_for_batch()
        return self.peek()

    async def read(self) -> Cluster:
        """Return the committed cluster, but without waiting for a large array to be stored.

        The array's jobs may already be in memory. Callers hide ids from `next_saved_id` on.
        """
        if self._in_large_insert:
            return self.peek()
        return await self.read_committed()

    async def read_scheduled(self) -> Cluster:
        """Return the cluster as `read` does, after a short wait for any pass that was put off.

        This is for asking where a job would start. While other jobs are about to start, the answer
        takes a simulation of their pass, which in a large fleet holds up all requests.
        """
        if self._is_pass_coming():
            with suppress(TimeoutError):
                async with asyncio.timeout(_MAX_WAIT_FOR_PASS_S):
                    while self._is_pass_coming():
                        await self._end_of_batch()
        return await self.read()

    def _is_pass_coming(self) -> bool:
        """Whether a pass that was put off will run soon. In a bulk operation it may not."""
        return self._pacer.is_pass_owed and not (self.fault or self.bulk_operations)

    async def _wait_for_batch(self) -> None:
        while self._in_batch:
            await self._end_of_batch()

    def _end_of_batch(self) -> asyncio.Future[None]:
        """Return a future for the end of the present batch or, if there is none, of the next."""
        reader = asyncio.get_running_loop().create_future()
        self._waiting_readers.append(reader)
        return reader

    # Writing

    async def write(self, change: Callable[[Cluster], T], *, can_wait: bool = False) -> T:
        """Apply a change in the next batch, and return its result once it is committed.

        Between slow passes, a change that `can_wait` leaves a moment for others to join its batch.
        """
        return cast(T, await self._enqueue(change, is_large_insert=False, can_wait=can_wait))

    async def add_jobs(self, change: Callable[[Cluster], Awaitable[T]], *, large: bool) -> T:
        """Apply and commit a change that does nothing but add jobs.

        Only a `large` change may give the event loop a turn. It is committed by itself, with no
        scheduling pass, so existing jobs stay as they are and `read` need not wait for it.
        """
        return cast(T, await self._enqueue(change, is_large_insert=large))

    def write_volatile(self, change: Callable[[Cluster], T]) -> T:
        """Apply at once a change that needs no commit, and return its result.

        This is for state that a restart recovers from elsewhere: readings and what has been
        offered to agents (from the agents), the scheduling policy (from the config), and what
        maintenance has already erased (from the database). Such changes are frequent, and go on
        while the database takes no writes. They trigger neither a scheduling pass nor the
        listeners, and must record nothing in `cluster.changes`.
        """
        cluster = self.cluster
        if cluster is None:
            raise Unreachable(self.fault)
        had_changes = bool(cluster.changes)
        result = change(cluster)
        assert had_changes or not cluster.changes, "this change needs a commit; use write()"
        return result

    def request_scheduling(self) -> None:
        """Ask for a scheduling pass although no change is queued."""
        self._pass_requested = True
        self._has_work.set()

    def check_writable(self) -> None:
        """Raise `Unreachable` with the cause if nothing can be written now."""
        if self.fault:
            raise Unreachable(self.fault)

    @contextmanager
    def bulk_operation(self) -> Iterator[None]:
        """Mark a long series of writes, during which passes, forecasts and the stream back off."""
        self.bulk_operations += 1
        try:
            yield
        finally:
            self.bulk_operations -= 1

    async def run_between_commits(self, work: Callable[..., T], *args: Any) -> T:
        """Run work on the thread that owns the database's one writing connection."""
        return await run_in_db_thread(work, *args, threads=self._commit_thread)

    # Controlled by `Leadership`

    async def load(self) -> StoredState:
        """Read the database's state, for a cluster that replaces a discarded one.

        A batch that began before the discard may yet commit, so it must end first. Otherwise the
        new cluster could lack a change that the batch's callers are told has been stored.
        """
        await self._wait_for_batch()
        return await self.run_between_commits(self.database.load)

    def install(self, cluster: Cluster, fault: str | None) -> None:
        """Serve a freshly loaded cluster; with a `fault`, for reading only."""
        self.cluster = cluster
        self.set_fault(fault)
        self.next_saved_id = cluster.next_job_id

    def set_fault(self, fault: str | None) -> None:
        """Refuse writes for the given reason, or with None accept them again."""
        self.fault = fault
        if fault is None and self._pacer.is_pass_owed:  # the fault kept that pass from running
            self.request_scheduling()

    def discard(self, fault: str) -> None:
        """Throw away a cluster that can no longer be trusted. Requests fail with `fault`."""
        self.cluster = None
        self.fault = fault
        for listener in self.listeners:
            listener.reset()

    async def renew_lease(self) -> None:
        """Extend this broker's lease as the leader of a shared database.

        A broker that stalled or was frozen past the lease may have been replaced by a standby, so
        it serves nothing until the database has confirmed that it has not.
        """
        if self.cluster and time.monotonic() > self._lease_until:
            await self.run_between_commits(self.database.ping)
        if self.database.shared:
            self._lease_until = time.monotonic() + _LEASE_S

    # The write loop

    async def run(self) -> None:
        """Process batches until the task is cancelled."""
        while True:
            if not self._pending and not self._pass_requested:
                self._has_work.clear()
                await self._has_work.wait()
            await self._process_batch(self._next_batch())
            # Requests that waited for this commit go first, or a busy broker would starve them.
            await asyncio.sleep(0)

    def close(self) -> None:
        """Close the database once the work in progress on its thread has finished."""
        self._commit_thread.submit(self.database.close)
        self._commit_thread.shutdown()

    def _enqueue(
        self, change: Callable[[Cluster], Any], *, is_large_insert: bool, can_wait: bool = False
    ) -> asyncio.Future[Any]:
        self.check_writable()
        loop = asyncio.get_running_loop()
        if not (can_wait and self._pacer.is_cooling_down):
            self._has_work.set()
        elif not self._pending:
            loop.call_later(_GATHER_S, self._has_work.set)
        future = loop.create_future()
        self._pending.append(_PendingWrite(change, future, is_large_insert))
        return future

    def _next_batch(self) -> list[_PendingWrite]:
        """Take one large insert, or else all the writes up to the next large insert."""
        if self._pending and self._pending[0].is_large_insert:
            return [self._pending.popleft()]
        batch = []
        while self._pending and not self._pending[0].is_large_insert:
            batch.append(self._pending.popleft())
        return batch

    async def _process_batch(self, batch: list[_PendingWrite]) -> None:
        """Apply, schedule, commit and answer. The callers are answered whatever goes wrong."""
        is_large_insert = any(write.is_large_insert for write in batch)
        pass_requested = self._pass_requested
        # A large insert gets its scheduling pass in the batch that follows it.
        self._pass_requested = is_large_insert
        try:
            self.check_writable()
            cluster = self.peek()
            with self._holding_readers(is_large_insert=is_large_insert):
                for write in batch:
                    await _apply(write, cluster)
                if cluster is not self.cluster:  # discarded while a large insert awaited
                    raise Unreachable(self.fault or STARTING)
                if not is_large_insert and (pass_requested or cluster.changes):
                    self._schedule(cluster)
                await self._commit(cluster)
        except Unreachable as outage:
            for write in batch:
                write.result = outage
        except StoreUnavailable as error:
            self.discard(str(error))
        except Exception:
            log.exception("A change failed half way.")
            self.discard(_INTERNAL_ERROR)
        self._answer(batch)

    @contextmanager
    def _holding_readers(self, *, is_large_insert: bool) -> Iterator[None]:
        """Make readers wait for as long as memory may be ahead of the database."""
        self._in_batch = True
        self._in_large_insert = is_large_insert
        try:
            yield
        finally:
            self._in_batch = False
            self._in_large_insert = False

    def _schedule(self, cluster: Cluster) -> None:
        began = time.perf_counter()
        if self._pacer.try_pass(cluster, BULK_BACKOFF_S if self.bulk_operations else None):
            self.on_pass(time.perf_counter() - began)

    async def _commit(self, cluster: Cluster) -> None:
        """Store the recorded changes, and only then tell the listeners."""
        changes = cluster.take_changes()
        if not changes:
            return
        await run_in_db_thread(self.database.commit, changes, threads=self._commit_thread)
        await self.renew_lease()  # or what was just stored might be answered with a 503
        if cluster is self.cluster:
            self.next_saved_id = cluster.next_job_id
            for listener in self.listeners:
                listener.on_commit(cluster, changes)
            cluster.evict_old_entries()
            multi_node.unlink_ended_runs(changes.attempts.values())

    def _answer(self, batch: list[_PendingWrite]) -> None:
        """Give each caller its result or error, and release the waiting readers."""
        for write in batch:
            if write.future.done():  # its caller was cancelled
                continue
            if self.fault:
                write.future.set_exception(Unreachable(self.fault))
            elif isinstance(write.result, GpudeckError):
                write.future.set_exception(write.result)
            else:
                write.future.set_result(write.result)
        for reader in self._waiting_readers:
            resolve_future(reader)
        self._waiting_readers.clear()


async def _apply(write: _PendingWrite, cluster: Cluster) -> None:
    try:
        result = write.change(cluster)
        write.result = await result if iscoroutine(result) else result
    except GpudeckError as refusal:
        # The traceback refers to `write`, which would make a reference cycle.
        write.result = refusal.with_traceback(None)


async def run_in_db_thread(
    work: Callable[..., T], *args: Any, threads: Executor = _READ_THREADS
) -> T:
    """Run short database work in a thread, and block the event loop briefly for the result.

    SQLite's driver gives up the interpreter lock for every value that it reads or writes. A busy
    event loop takes the lock each time, and a read of two milliseconds lasts fifty. So the loop
    stands still for a moment. It goes on once the work uses little CPU time, and so is waiting for
    a disk or a network, or once the work has turned out to be long.

    A quick call never suspends its task, so every few calls other tasks are given a turn.
    """
    calls = _db_calls_of_task.get() + 1
    _db_calls_of_task.set(calls)
    if calls % _DB_CALLS_PER_YIELD == 0:
        await asyncio.sleep(0)
    future = threads.submit(work, *args)
    for _ in range(_MAX_DB_WAITS):
        cpu_before_s = time.process_time()
        with suppress(TimeoutError):
            future.exception(_DB_WAIT_S)  # waits, at less cost than `concurrent.futures.wait`
        if future.done():
            return future.result()
        if time.process_time() - cpu_before_s < _DB_WAIT_S / 2:
            break
    return await asyncio.wrap_future(future)
