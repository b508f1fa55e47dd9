"""Takes the readings for each heartbeat, in a thread that may hang without stopping one."""

import time
from threading import Event
from typing import NamedTuple

import psutil

from gpudeck.errors import GpudeckError
from gpudeck.models.worker import AttemptUsage, CardReading, HostReading
from gpudeck.units import GIB
from gpudeck_agent.attempt import Attempt, printable
from gpudeck_agent.files.cache import BlobCache
from gpudeck_agent.readings import CardLocks, CardSource, CardsReading
from gpudeck_agent.spool import Spool
from gpudeck_agent.usage.following import Follower
from gpudeck_agent.usage.trees import Trees

_PATIENCE_S = 1.5
_STUCK_AFTER_S = 15
_OFFERED_WITHIN_S = 5
_STUCK = "The agent's readings are stuck, as when a driver or a file system hangs."
_NO_ROOM = "The worker cannot write to its disk"


class Sample(NamedTuple):
    reading: HostReading
    usage: list[AttemptUsage]
    taken_at: float


class Cards(NamedTuple):
    source: CardSource
    locks: CardLocks


class Sampler:
    def __init__(
        self, spool: Spool, cards: Cards | None, trees: Trees, follower: Follower, cache: BlobCache
    ) -> None:
        """Without `cards` the jobs run elsewhere, and this machine's use says nothing."""
        self._spool, self._cards, self._trees = spool, cards, trees
        self._follower, self._cache = follower, cache
        self._wanted, self._taken = Event(), Event()
        self._latest = self._take()

    def cards(self) -> list[CardReading]:
        return self._latest.reading.cards

    def fresh(self) -> Sample:
        self._taken.clear()
        self._wanted.set()
        self._taken.wait(_PATIENCE_S)
        sample = self._latest
        if sample.reading.cards and time.monotonic() > sample.taken_at + _STUCK_AFTER_S:
            return sample._replace(reading=sample.reading.model_copy(update={"gpu_fault": _STUCK}))
        return sample

    def run(self) -> None:
        while self._wanted.wait():
            self._wanted.clear()
            self._latest = self._take()
            self._taken.set()

    def _take(self) -> Sample:
        reading = HostReading(cache_gb=self._cache.size / GIB)
        if self._cards:
            reading.cards, reading.gpu_fault = self._read_cards(self._cards)
            memory = psutil.virtual_memory()
            reading.ram_used_gb = max(0, memory.total - memory.available) / GIB
            reading.cpu_percent = psutil.cpu_percent()
        live = (each for each in self._spool.all() if each.status.ended_at is None)
        usage = [self._usage(attempt, reading.cards) for attempt in live]
        return Sample(reading, [*usage, *self._refused()], time.monotonic())

    def _read_cards(self, cards: Cards) -> CardsReading:
        self._trees.refresh(running := self._spool.running())
        found = cards.source.read()
        # A job may have started while the driver took its time.
        if not self._trees.attribute(found.cards) and running != self._spool.running():
            self._trees.refresh(self._spool.running())
            self._trees.attribute(found.cards)
        for holder in (holder for card in found.cards for holder in card.processes):
            holder.name, holder.user = printable(holder.name), printable(holder.user)
        try:
            cards.locks.hold(found.cards)
        except GpudeckError as error:
            return found._replace(fault=str(error))
        return found

    def _usage(self, attempt: Attempt, cards: list[CardReading]) -> AttemptUsage:
        usage = AttemptUsage(key=attempt.key)
        if not attempt.is_running:
            usage.wait_reason = printable(attempt.wait_reason)
            usage.start_in_s = attempt.start_in_s
            return usage
        self._trees.measure(attempt, cards, usage)
        if progress := self._follower.progress.get(attempt.key):
            usage.progress = min(1, max(0, progress.fraction))
            usage.progress_source = progress.source
            if progress.remaining_s is not None and 0 <= progress.remaining_s < 1e12:
                usage.remaining_s = progress.remaining_s
        return usage

    def _refused(self) -> list[AttemptUsage]:
        since = time.monotonic() - _OFFERED_WITHIN_S
        keys = [key for key, at in list(self._spool.refused.items()) if at > since]
        return [AttemptUsage(key=key, wait_reason=_NO_ROOM) for key in keys]
