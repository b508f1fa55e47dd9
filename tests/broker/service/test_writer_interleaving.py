"""The writer's invariants under random interleavings of writes, reads, failures and reloads.

Each change adds one numbered event to a real database. GPUDECK_FUZZ_SEEDS=500 runs it for longer.
"""

import asyncio
import os
import random
import threading
from collections import Counter
from contextlib import suppress

import pytest

from gpudeck import Refused, Unreachable
from gpudeck_broker.core.recovery import recover
from gpudeck_broker.service.writer import Writer
from gpudeck_broker.store import Database, EventFilter, StoreUnavailable

KINDS = {"plain": 12, "large": 3, "refused": 2, "cancelled": 2, "crashes": 1}


class GatedDatabase(Database):
    """Holds each commit until the test lets it go, and then may fail before or after storing it."""

    def __init__(self, url):
        super().__init__(url)
        self.gate = threading.Semaphore(0)
        self.fails = None

    def commit(self, changes):
        self.gate.acquire(timeout=5)
        if self.fails == "before":
            raise StoreUnavailable("The disk is away.")
        super().commit(changes)
        if self.fails == "after":
            raise StoreUnavailable("The reply was lost.")


class Run:
    """One interleaving. It is also the writer's commit listener."""

    def __init__(self, folder, seed):
        self.rng = random.Random(seed)
        self.database = GatedDatabase(f"sqlite:///{folder}/gpudeck.db")
        self.database.lead()
        self.writer = Writer(self.database, lambda: 0)
        self.writer.listeners.append(self)
        self.arrivals, self.heard, self.too_early = [], [], []
        self.outcomes = {}
        self.reads = 0

    def stored(self):
        events = self.database.history.events(EventFilter(), 1000)
        return [event.payload["number"] for event in sorted(events, key=lambda event: event.id)]

    def on_commit(self, cluster, changes):
        numbers = [event.payload["number"] for event in changes.events]
        self.heard += numbers
        self.too_early += set(numbers) - set(self.stored())

    def reset(self):
        pass

    async def pause(self):
        for _ in range(self.rng.randrange(6)):
            await asyncio.sleep(self.rng.choice([0, 0, 0, 0.001]))

    async def write(self, number, kind):
        def change(cluster):
            if kind == "refused":
                raise Refused("No.")
            cluster.emit("job_submitted", number=number)
            if kind == "crashes":
                raise ZeroDivisionError
            return number

        async def large_change(cluster):
            change(cluster)
            await self.pause()
            return number

        self.arrivals.append(number)
        try:
            if kind == "large":
                assert await self.writer.add_jobs(large_change, large=True) == number
            else:
                assert await self.writer.write(change) == number
        except Refused:
            assert kind == "refused"
            self.outcomes[number] = "refused"
        except Unreachable:
            self.outcomes[number] = "crashed" if kind == "crashes" else "unknown"
        else:
            assert number in self.stored()
            self.outcomes[number] = "acknowledged"

    async def read(self):
        with suppress(Unreachable):
            cluster = await self.writer.read_committed()
            assert cluster.next_event_id == len(self.stored()) + 1
            self.reads += 1

    async def reload_when_discarded(self):
        """Do what `Leadership` does."""
        while True:
            if self.writer.cluster is None:
                stored = await self.writer.load()
                await self.pause()
                self.writer.install(recover(stored, [], 0, str), None)
            await asyncio.sleep(0.001)

    async def let_commits_go(self):
        while True:
            await self.pause()
            await asyncio.sleep(0.008)  # longer than the writer blocks for a quick commit
            self.database.fails = self.rng.choices([None, "before", "after"], [14, 1, 1])[0]
            self.database.gate.release()

    async def call_at_random(self, count):
        calls = []
        for number in range(count):
            while self.writer.fault and self.rng.random() < 0.9:
                await asyncio.sleep(0.001)
            (kind,) = self.rng.choices(list(KINDS), KINDS.values())
            write = asyncio.create_task(self.write(number, kind))
            calls += [write, asyncio.create_task(self.read())]
            await self.pause()
            if kind == "cancelled":
                write.cancel()
            if self.rng.random() < 0.03:
                self.writer.discard("The lease could not be renewed.")
        _, unanswered = await asyncio.wait(calls, timeout=30)
        assert not unanswered
        for call in calls:
            if not call.cancelled():
                call.result()


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUDECK_FUZZ_SEEDS", 4))))
async def test_nobody_hears_of_what_is_not_stored_and_everybody_is_answered(tmp_path, seed):
    run = Run(tmp_path, seed)
    loops = (run.writer.run, run.reload_when_discarded, run.let_commits_go)
    tasks = [asyncio.create_task(loop()) for loop in loops]
    try:
        await run.call_at_random(80)
        assert not any(task.done() for task in tasks)
        stored = run.stored()
    finally:
        for task in tasks:
            task.cancel()
        run.database.gate.release()
        run.writer.close()
    assert stored == [number for number in run.arrivals if number in stored]
    assert not {run.outcomes.get(number) for number in stored} & {"refused", "crashed"}
    acknowledged = {number for number, how in run.outcomes.items() if how == "acknowledged"}
    assert acknowledged <= set(run.heard)
    assert not run.too_early and max(Counter(run.heard).values()) == 1
    assert run.reads
