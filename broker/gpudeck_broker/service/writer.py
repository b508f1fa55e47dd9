"""The only writer: it applies changes in batches, schedules, commits, and then tells.

Memory runs ahead of the database only while a commit is in flight, and readers wait that out.

Runs short work on the database in a thread, and lets it go first.

SQLite's driver gives up the interpreter lock for every value that it reads or writes. A busy event
loop takes it each time, and a read of two milliseconds lasts fifty. So the loop stands still for a
moment, and goes on only if the work is waiting for a disk or a network.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import iscoroutine
from typing import Any, Protocol, TypeVar, cast

from gpudeck.errors import GpudeckError, Unreachable
from gpudeck_broker.core import lifecycle
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.service.wakeups import wake
from gpudeck_broker.store import Database, StoreUnavailable

T = TypeVar("T")

_HEAD_START_S = 0.005
_MOST_IN_A_ROW = 4
_calls_of_this_task = ContextVar("calls", default=0)
_READERS = ThreadPoolExecutor(thread_name_prefix="read")


async def run_in_db_thread(work: Callable[..., T], *args: Any, threads: Executor = _READERS) -> T:
    """Other tasks are sure of a turn only at every few calls."""
    _calls_of_this_task.set(calls := _calls_of_this_task.get() + 1)
    if calls % _MOST_IN_A_ROW == 0:
        await asyncio.sleep(0)
    future = threads.submit(work, *args)
    wait([future], _HEAD_START_S)
    return future.result() if future.done() else await asyncio.wrap_future(future)


log = logging.getLogger(__name__)


STARTING = "The broker is starting; try again shortly."
_UNSURE = "The broker is checking that it still leads; try again shortly."
_OWN_FAULT = "The broker met a fault of its own and reloads its state; see its log."
# Less than the silence after which a standby takes over.
_TRUSTED_FOR_S = 2.5

# On a large fleet, changes share a pass, so that passes leave most of the time to requests.
_SLOW_PASS_S, _LONG_QUEUE = 0.002, 1000
_REST_PER_PASS, _LONGEST_REST_S = 15, 0.25
PAUSE_IN_A_RUSH_S = 1.5


class Listener(Protocol):
    def committed(self, cluster: Cluster, changes: Changes) -> None: ...

    def reset(self) -> None:
        """The cluster that it has seen is gone."""


@dataclass(slots=True)
class _Write:
    change: Callable[[Cluster], Any]
    done: asyncio.Future[Any]
    alone: bool
    result: Any = None


class Writer:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self.database = database
        self.clock = clock
        self.listeners: list[Listener] = []
        self.on_pass: Callable[[float], None] = lambda seconds: None
        self.fault: str | None = STARTING
        """Why nothing can be written. Reading goes on for as long as there is a cluster."""
        self.cluster: Cluster | None = None
        self.next_saved_id = 0
        """No job from this id on is in the database yet."""
        self.trusted_until = float("inf")
        """A broker that wakes from a freeze after this may have been replaced."""
        self.rushes = 0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="commit")
        self._pending: deque[_Write] = deque()
        self._called = asyncio.Event()
        self._pass_wanted = self._pass_owed = self._resting = False
        self._committing = self._only_adding = False
        self._readers: list[asyncio.Future[None]] = []

    def peek(self) -> Cluster:
        """Memory as it is, committed or not."""
        if self.cluster is None:
            raise Unreachable(self.fault)
        if time.monotonic() > self.trusted_until:
            raise Unreachable(_UNSURE)
        self.cluster.now = self.clock()
        return self.cluster

    async def settled(self) -> Cluster:
        """Memory as the database has it. It stays so until the caller next awaits."""
        while self._committing:
            self._readers.append(reader := asyncio.get_running_loop().create_future())
            await reader
        return self.peek()

    async def readable(self) -> Cluster:
        """Does not wait for a large array to be stored; hide ids from `next_saved_id` on."""
        return self.peek() if self._only_adding else await self.settled()

    async def write(self, change: Callable[[Cluster], T]) -> T:
        """Returns once committed. `change` may raise a GpudeckError before it changes anything."""
        return cast(T, await self._ask(change, alone=False))

    async def add_jobs(self, change: Callable[[Cluster], Awaitable[T]], *, many: bool) -> T:
        """A write that does nothing else. Only with `many` may it pause; readers then go on."""
        return cast(T, await self._ask(change, alone=many))

    @contextmanager
    def rush(self) -> Iterator[None]:
        """For a long series of writes. Work that can wait looks at `rushes`, and makes way."""
        self.rushes += 1
        try:
            yield
        finally:
            self.rushes -= 1

    def check(self) -> None:
        if self.fault:
            raise Unreachable(self.fault)

    def want_pass(self) -> None:
        self._pass_wanted = True
        self._called.set()

    async def between_commits(self, work: Callable[..., T], *args: Any) -> T:
        """Runs other work on the database's one writing connection."""
        return await run_in_db_thread(work, *args, threads=self._thread)

    async def renew_trust(self) -> None:
        """After a stall or a freeze, asks the database whether this broker still leads."""
        if self.cluster and time.monotonic() > self.trusted_until:
            await self.between_commits(self.database.ping)
        if self.database.shared:
            self.trusted_until = time.monotonic() + _TRUSTED_FOR_S

    def install(self, cluster: Cluster, fault: str | None) -> None:
        self.cluster, self.fault, self.next_saved_id = cluster, fault, cluster.next_job_id

    def drop(self, fault: str) -> None:
        """Memory can no longer be trusted."""
        self.cluster, self.fault = None, fault
        for listener in self.listeners:
            listener.reset()

    async def run(self) -> None:
        while True:
            if not self._pending and not self._pass_wanted:
                self._called.clear()
                await self._called.wait()
            await self._serve(self._next_batch())
            # Those who waited for this commit go first, or a busy broker would starve them.
            await asyncio.sleep(0)

    def close(self) -> None:
        self._thread.submit(self.database.close)
        self._thread.shutdown()

    def _ask(self, change: Callable[[Cluster], Any], *, alone: bool) -> asyncio.Future[Any]:
        self.check()
        done = asyncio.get_running_loop().create_future()
        self._pending.append(_Write(change, done, alone))
        self._called.set()
        return done

    def _next_batch(self) -> list[_Write]:
        if self._pending and self._pending[0].alone:
            return [self._pending.popleft()]
        batch = []
        while self._pending and not self._pending[0].alone:
            batch.append(self._pending.popleft())
        return batch

    async def _serve(self, batch: list[_Write]) -> None:
        alone = any(write.alone for write in batch)
        wanted, self._pass_wanted = self._pass_wanted, alone
        try:
            self.check()
            cluster = self.peek()
            with self._ahead(only_adding=alone):
                for write in batch:
                    await _apply(write, cluster)
                if cluster is not self.cluster:  # it was dropped during a pause
                    raise Unreachable(self.fault or STARTING)
                if not alone and (wanted or cluster.changes):
                    self._schedule(cluster)
                await self._commit(cluster)
        except Unreachable as outage:
            for write in batch:
                write.result = outage
        except StoreUnavailable as error:
            self.drop(str(error))
        except Exception:
            log.exception("A change failed half way.")
            self.drop(_OWN_FAULT)
        self._answer(batch)

    def _schedule(self, cluster: Cluster) -> None:
        if self._resting:
            self._pass_owed = True
            return
        began = time.perf_counter()
        lifecycle.schedule(cluster)
        self.on_pass(spent_s := time.perf_counter() - began)
        if spent_s > _SLOW_PASS_S and len(cluster.jobs) > _LONG_QUEUE:
            self._resting = True
            rest_s = min(_REST_PER_PASS * spent_s, _LONGEST_REST_S)
            asyncio.get_running_loop().call_later(rest_s, self._end_rest)

    def _end_rest(self) -> None:
        if self._pass_owed:
            self.want_pass()
        self._resting = self._pass_owed = False

    @contextmanager
    def _ahead(self, *, only_adding: bool) -> Iterator[None]:
        """While memory may be ahead of the database."""
        self._committing, self._only_adding = True, only_adding
        try:
            yield
        finally:
            self._committing = self._only_adding = False

    async def _commit(self, cluster: Cluster) -> None:
        if not (changes := cluster.take_changes()):
            return
        await run_in_db_thread(self.database.commit, changes, threads=self._thread)
        await self.renew_trust()  # or what was just stored might be answered with a 503
        if cluster is self.cluster:
            self.next_saved_id = cluster.next_job_id
            for listener in self.listeners:
                listener.committed(cluster, changes)
            cluster.forget_old()

    def _answer(self, batch: list[_Write]) -> None:
        for write in batch:
            if write.done.done():
                continue
            if self.fault:
                write.done.set_exception(Unreachable(self.fault))
            elif isinstance(write.result, GpudeckError):
                write.done.set_exception(write.result)
            else:
                write.done.set_result(write.result)
        for reader in self._readers:
            wake(reader)
        self._readers.clear()


async def _apply(write: _Write, cluster: Cluster) -> None:
    try:
        result = write.change(cluster)
        write.result = await result if iscoroutine(result) else result
    except GpudeckError as refusal:
        write.result = refusal.with_traceback(None)  # which would be a cycle
