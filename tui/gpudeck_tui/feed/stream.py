"""Follows the broker's live stream, and reconnects after an outage."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing

from gpudeck.client.asynchronous import AsyncClient
from gpudeck.errors import GpudeckError, Refused
from gpudeck.models.access import Caller
from gpudeck.models.stream import Update
from gpudeck_tui.feed.cache import ClusterCache, FeedChange

# An update that seems later than this means that one of the two clocks was set.
_LONGEST_DELAY_S = 5
_FIRST_RETRY_S = 0.25
_MAX_RETRY_S = 3.0
_JOBS_PER_PART = 100


class Feed(ClusterCache):
    """A `ClusterCache` that follows the broker's stream and tells its subscribers of each change.

    The stream begins with a snapshot. After an outage the feed reconnects and gets a new one, and
    until then it keeps the last data.
    """

    def __init__(self, client: AsyncClient, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self.client = client
        self.caller = Caller(name="", role="viewer")
        """Until the broker has said who we are, nothing is allowed."""
        self.connected = False
        self.loading = True
        self.problem: str | None = None
        """Why there is no connection."""
        self.refused = False
        """The broker is there, and does not accept our token."""
        self._clock = clock
        self._last_update_at: float | None = None
        self._clock_offset = time.time() - clock()
        self._listeners: list[Callable[[FeedChange], object]] = []

    def now(self) -> float:
        """Return the seconds since 1970 on the broker's clock, whatever this machine's says."""
        return self._clock() + self._clock_offset

    def data_age(self) -> float | None:
        """Return the seconds since the last update, or None before the first."""
        return None if self._last_update_at is None else self._clock() - self._last_update_at

    def data_time(self) -> float:
        """Return the time to draw the data at: `now`, stopped while the broker is away."""
        return self.now() - (0 if self.connected else self.data_age() or 0)

    def subscribe(self, listener: Callable[[FeedChange], object]) -> Callable[[], None]:
        """Call `listener` with each change. Return the function that unsubscribes."""
        self._listeners.append(listener)
        return lambda: self._listeners.remove(listener)

    def publish(self, change: FeedChange) -> None:
        for listener in list(self._listeners):
            listener(change)

    async def run(self) -> None:
        """Follow the stream until cancelled, reconnecting with a growing pause."""
        pause_s = _FIRST_RETRY_S
        while True:
            try:
                async with aclosing(self.client.updates()) as updates:
                    async for update in updates:
                        await self._receive_in_parts(update)
                        pause_s = _FIRST_RETRY_S
            except GpudeckError as error:
                self.connected = False
                self.problem = str(error)
                self.refused = isinstance(error, Refused)
                self.publish(FeedChange())
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _MAX_RETRY_S)

    async def _receive_in_parts(self, update: Update) -> None:
        """Apply a large update in parts, and yield to the event loop after each.

        Buffered updates arrive with no wait, so a long queue would otherwise hold up the keyboard.
        """
        while update.seq and len(update.jobs) > _JOBS_PER_PART:
            jobs = update.jobs[:_JOBS_PER_PART]
            update.jobs = update.jobs[_JOBS_PER_PART:]
            self.receive(Update(seq=update.seq, now=update.now, loading=self.loading, jobs=jobs))
            await asyncio.sleep(0)
        self.receive(update)
        await asyncio.sleep(0)

    def receive(self, update: Update) -> None:
        """Apply one update, adjust to the broker's clock, and tell the subscribers."""
        self._last_update_at = self._clock()
        offset = update.now.timestamp() - self._last_update_at
        # Each update is late by its own delay; following that would make the clocks jitter.
        delay_s = self._clock_offset - offset
        if update.seq == 0 or not 0 <= delay_s < _LONGEST_DELAY_S:
            self._clock_offset = offset
        self.caller = update.caller or self.caller
        self.connected = True
        self.problem = None
        self.refused = False
        self.loading = update.loading
        self.publish(self.apply(update))
