"""Lets a long-polling request sleep until the thing that it watches has changed."""

import asyncio
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import repeat

from gpudeck_broker.core.cluster import Changes, Cluster


class Wakeups:
    """Wakes the tasks that wait on a key.

    A key is ("job", id), ("log", job id), ("array", id), ("host", name), or any object. A wakeup
    carries no data and is not remembered, so a woken task looks at the state again.
    """

    def __init__(self) -> None:
        self._waiters: dict[Hashable, set[asyncio.Future[None]]] = {}

    async def wait(self, timeout_s: float, *keys: Hashable) -> None:
        """Sleep until one of the keys is woken or the time is up."""
        with self.subscribe(timeout_s, *keys) as wakeup:
            await wakeup

    @contextmanager
    def subscribe(self, timeout_s: float, *keys: Hashable) -> Iterator[asyncio.Future[None]]:
        """Yield a future that is done once one of the keys is woken or the time is up.

        A task that awaits other things between looking and sleeping subscribes before it looks,
        so that it misses no wakeup.
        """
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = loop.call_later(timeout_s, resolve_future, waiter)
        for key in keys:
            self._waiters.setdefault(key, set()).add(waiter)
        try:
            yield waiter
        finally:
            timer.cancel()
            for key in keys:
                self._waiters[key].discard(waiter)
                if not self._waiters[key]:
                    del self._waiters[key]

    def wake(self, key: Hashable) -> None:
        """Wake every task that waits on the key now."""
        for waiter in self._waiters.get(key, ()):
            resolve_future(waiter)

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        """Wake the watchers of the jobs, arrays, hosts and logs that a commit changed."""
        # A commit can change many thousands of jobs, few of which are watched.
        changed_job_keys = zip(repeat("job"), changes.jobs)
        for key in self._waiters.keys() & changed_job_keys:
            self.wake(key)
        for array_id in {job.array_id for job in changes.jobs.values()}:
            self.wake(("array", array_id))
        for attempt in (*changes.new_attempts.values(), *changes.attempts.values()):
            self.wake(("host", attempt.task.host))
            self.wake(("log", attempt.job.id))
        for booking in changes.bookings.values():
            for place in booking.places:
                self.wake(("host", place.host))  # its jobs may have new start deadlines

    def reset(self) -> None:
        """Wake every waiter, so that each finds out that the cluster is gone."""
        for key in self._waiters:
            self.wake(key)


def resolve_future(future: asyncio.Future[None]) -> None:
    """Complete a future, unless it is already done or cancelled."""
    if not future.done():
        future.set_result(None)
