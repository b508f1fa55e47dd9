"""Follows the broker's live stream, and finds it again after an outage."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing

from gpudeck.client.asynchronous import AsyncClient
from gpudeck.errors import GpudeckError, Refused
from gpudeck.models.access import Caller
from gpudeck.models.stream import Update
from gpudeck_tui.feed.fleet import Change, Fleet

_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 3.0
_JOBS_IN_A_PART = 100


class Feed(Fleet):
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
        self._heard_at: float | None = None
        self._clock_offset = time.time() - clock()
        self._listeners: list[Callable[[Change], object]] = []

    def now(self) -> float:
        """Seconds since 1970 on the broker's clock, whatever this machine's says."""
        return self._clock() + self._clock_offset

    def data_age(self) -> float | None:
        return None if self._heard_at is None else self._clock() - self._heard_at

    def data_time(self) -> float:
        """Like `now`, but it stands still while the broker is away."""
        return self.now() - (0 if self.connected else self.data_age() or 0)

    def subscribe(self, listener: Callable[[Change], object]) -> Callable[[], None]:
        """Returns the function that unsubscribes."""
        self._listeners.append(listener)
        return lambda: self._listeners.remove(listener)

    def publish(self, change: Change) -> None:
        for listener in list(self._listeners):
            listener(change)

    async def run(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                async with aclosing(self.client.updates()) as updates:
                    async for update in updates:
                        await self._receive_in_parts(update)
                        pause_s = _FIRST_PAUSE_S
            except GpudeckError as error:
                self.connected, self.problem = False, str(error)
                self.refused = isinstance(error, Refused)
                self.publish(Change())
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _receive_in_parts(self, update: Update) -> None:
        """Buffered updates arrive with no wait, and a long queue would hold up the keyboard."""
        while update.seq and len(update.jobs) > _JOBS_IN_A_PART:
            jobs, update.jobs = update.jobs[:_JOBS_IN_A_PART], update.jobs[_JOBS_IN_A_PART:]
            self.receive(Update(seq=update.seq, now=update.now, loading=self.loading, jobs=jobs))
            await asyncio.sleep(0)
        self.receive(update)
        await asyncio.sleep(0)

    def receive(self, update: Update) -> None:
        self._heard_at = self._clock()
        offset = update.now.timestamp() - self._heard_at
        # Each update is late by its own delay; following that would make the clocks jitter.
        if update.seq == 0 or not 0 <= self._clock_offset - offset < 5:
            self._clock_offset = offset
        self.caller = update.caller or self.caller
        self.connected, self.problem, self.refused = True, None, False
        self.loading = update.loading
        self.publish(self.apply(update))
