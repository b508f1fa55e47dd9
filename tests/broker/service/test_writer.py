"""What others see while a large array is added in parts."""

import asyncio
import gc
import weakref
from contextlib import suppress

import pytest

from gpudeck import Refused, Unreachable
from gpudeck_broker.core.recovery import recover
from gpudeck_broker.service.writer import Writer
from gpudeck_broker.store import Database, EventFilter


def load(writer):
    writer.install(recover(writer.database.load(), [], 0, str), None)


@pytest.fixture
async def writer(tmp_path):
    writer = Writer(Database(f"sqlite:///{tmp_path}/gpudeck.db"), lambda: 0)
    writer.database.lead()
    load(writer)
    running = asyncio.create_task(writer.run())
    yield writer
    running.cancel()
    writer.close()


async def pause_half_way(writer):
    paused, go_on = asyncio.Event(), asyncio.Event()

    async def change(cluster):
        cluster.emit("job_submitted")
        paused.set()
        await go_on.wait()

    adding = asyncio.create_task(writer.add_jobs(change, many=True))
    await paused.wait()
    return adding, go_on


async def test_readers_go_on_and_those_who_need_all_of_it_wait(writer):
    adding, go_on = await pause_half_way(writer)
    settled = asyncio.create_task(writer.settled())
    assert await asyncio.create_task(writer.readable())
    assert not settled.done()
    go_on.set()
    await settled
    assert len(writer.database.history.events(EventFilter(), 9)) == 1
    await adding


async def test_nothing_is_stored_from_a_state_that_was_replaced_meanwhile(writer):
    adding, go_on = await pause_half_way(writer)
    writer.drop("The database is away.")
    load(writer)
    go_on.set()
    with pytest.raises(Unreachable):
        await adding
    assert writer.database.history.events(EventFilter(), 9) == []


async def test_a_refused_change_is_freed_without_the_cycle_collector(writer):
    def change(cluster):
        raise Refused("The queue is full.")

    watched = weakref.ref(change)
    gc.disable()
    try:
        with suppress(Refused):
            await writer.write(change)
        del change
        await writer.write(lambda cluster: None)
        assert watched() is None
    finally:
        gc.enable()
