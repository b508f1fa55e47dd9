"""Lets a request sleep until the thing that it watches has changed."""

import asyncio
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import repeat

from gpudeck_broker.core.cluster import Changes, Cluster


class Wakeups:
    """Keys are ("job", id), ("log", job id), ("array", id), ("host", name), or any object."""

    def __init__(self) -> None:
        self._sleepers: dict[Hashable, set[asyncio.Future[None]]] = {}

    async def wait(self, timeout_s: float, *keys: Hashable) -> None:
        with self.listening(timeout_s, *keys) as rung:
            await rung

    @contextmanager
    def listening(self, timeout_s: float, *keys: Hashable) -> Iterator[asyncio.Future[None]]:
        """For one who awaits other things between looking and sleeping, and must miss no ring."""
        loop = asyncio.get_running_loop()
        sleeper = loop.create_future()
        timer = loop.call_later(timeout_s, wake, sleeper)
        for key in keys:
            self._sleepers.setdefault(key, set()).add(sleeper)
        try:
            yield sleeper
        finally:
            timer.cancel()
            for key in keys:
                self._sleepers[key].discard(sleeper)
                if not self._sleepers[key]:
                    del self._sleepers[key]

    def wake(self, key: Hashable) -> None:
        for sleeper in self._sleepers.get(key, ()):
            wake(sleeper)

    def committed(self, cluster: Cluster, changes: Changes) -> None:
        for key in self._sleepers.keys() & zip(repeat("job"), changes.jobs):
            self.wake(key)
        for array_id in {job.array_id for job in changes.jobs.values()}:
            self.wake(("array", array_id))
        for attempt in (*changes.new_attempts.values(), *changes.attempts.values()):
            self.wake(("host", attempt.task.host))
            self.wake(("log", attempt.job.id))

    def reset(self) -> None:
        for key in self._sleepers:
            self.wake(key)


def wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)
