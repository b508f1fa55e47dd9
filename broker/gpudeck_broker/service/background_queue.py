"""Lets people's requests go ahead of the steady stream of requests from agents and cockpits.

The event loop runs everything that is ready before it looks at its sockets again. In a large fleet
that can be dozens of heartbeats and reports, and a person's request would wait behind them all at
each of its steps. So such background requests queue here, and in each iteration of the loop only
one goes on: the one that has waited longest, measured against the patience of its kind.

Once a kind has waited beyond its patience, more of it go on at once. So no kind is crowded out, and
an overloaded broker slows down for everybody.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from enum import Enum, auto

from gpudeck_broker.service.wakeups import resolve_future


class Background(Enum):
    """A kind of background request. Each kind queues by itself."""

    REPORT = auto()
    HEARTBEAT = auto()
    LOG = auto()
    ETA = auto()


# One more request of a kind goes on at once for each such time that its oldest has waited. Reports
# are the most urgent, since starts, preflights and tunnels wait for them.
_PATIENCE_S = {
    Background.REPORT: 0.25,
    Background.HEARTBEAT: 0.5,
    Background.LOG: 2,
    Background.ETA: 1,
}
# A later heartbeat could make its worker seem stale, or send its agent to a standby broker.
_MAX_HEARTBEAT_WAIT_S = 2
# Longer than the wait in a burst, as when one commit wakes many hosts.
_BEHIND_AFTER_S = 0.25


class BackgroundQueue:
    """Spreads background requests over the iterations of the event loop."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._waiting: dict[Background, deque[tuple[float, asyncio.Future[None]]]] = {
            kind: deque() for kind in Background
        }
        """By kind, each task's time of arrival and the future for its turn."""
        self._is_turn_taken = False

    @property
    def is_behind(self) -> bool:
        """Whether the broker is falling behind. Forecasts and the live stream then slow down."""
        return any(self._longest_wait_s(kind) > _BEHIND_AFTER_S for kind in Background)

    async def wait_for_turn(self, kind: Background) -> None:
        """Return in this task's turn, which is at once if no other task has the present one."""
        loop = asyncio.get_running_loop()
        if self._is_turn_taken:
            turn = loop.create_future()
            self._waiting[kind].append((self._clock(), turn))
            await turn
        else:
            self._is_turn_taken = True
            loop.call_soon(self._give_next_turn)

    def _give_next_turn(self) -> None:
        self._is_turn_taken = any(self._waiting.values())
        if not self._is_turn_taken:
            return
        urgency = {
            kind: self._longest_wait_s(kind) / _PATIENCE_S[kind]
            for kind, waiting in self._waiting.items()
            if waiting
        }
        most_urgent = max(urgency, key=urgency.__getitem__)
        for kind in urgency:
            waiting, at_once = self._waiting[kind], int(urgency[kind]) + (kind is most_urgent)
            for _ in range(min(at_once, len(waiting))):
                _, turn = waiting.popleft()
                resolve_future(turn)
        while self._longest_wait_s(Background.HEARTBEAT) > _MAX_HEARTBEAT_WAIT_S:
            _, turn = self._waiting[Background.HEARTBEAT].popleft()
            resolve_future(turn)
        asyncio.get_running_loop().call_soon(self._give_next_turn)

    def _longest_wait_s(self, kind: Background) -> float:
        waiting = self._waiting[kind]
        return self._clock() - waiting[0][0] if waiting else 0
