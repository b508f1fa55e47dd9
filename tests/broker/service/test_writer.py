"""The writer's invariants: what readers see, what is stored, and when."""

import asyncio
import gc
import threading
import time
import weakref
from contextlib import suppress
from itertools import count

import pytest

from gpudeck import Refused, Unreachable
from gpudeck_broker.core.recovery import recover
from gpudeck_broker.core.scheduler import Policy
from gpudeck_broker.service.writer import Writer, run_in_db_thread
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


async def start_paused_insert(writer):
    paused, resume = asyncio.Event(), asyncio.Event()

    async def change(cluster):
        cluster.emit("job_submitted")
        paused.set()
        await resume.wait()

    adding = asyncio.create_task(writer.add_jobs(change, large=True))
    await paused.wait()
    return adding, resume


async def test_only_readers_of_committed_state_wait_for_a_large_insert(writer):
    adding, resume = await start_paused_insert(writer)
    committed = asyncio.create_task(writer.read_committed())
    assert await asyncio.create_task(writer.read())
    assert not committed.done()
    resume.set()
    await committed
    assert len(writer.database.history.events(EventFilter(), 9)) == 1
    await adding


async def test_nothing_is_stored_from_a_state_that_was_replaced_meanwhile(writer):
    adding, resume = await start_paused_insert(writer)
    writer.discard("The database is away.")
    load(writer)
    resume.set()
    with pytest.raises(Unreachable):
        await adding
    assert writer.database.history.events(EventFilter(), 9) == []


async def test_a_load_includes_what_the_batch_in_progress_goes_on_to_store(writer):
    adding, resume = await start_paused_insert(writer)
    loading = asyncio.create_task(writer.load())
    asyncio.get_running_loop().call_soon(resume.set)
    await adding
    assert recover(await loading, [], 0, str).next_event_id == 2


@pytest.mark.parametrize(("pass_cpu_s", "passes_at_once"), [(0.005, 2), (0.05, 1)])
async def test_only_a_slow_pass_puts_off_the_next(writer, monkeypatch, pass_cpu_s, passes_at_once):
    monkeypatch.setattr("gpudeck_broker.service.writer._LONG_QUEUE", -1)
    monkeypatch.setattr(time, "thread_time", count(step=pass_cpu_s).__next__)
    passes = asyncio.Queue()
    writer.on_pass = passes.put_nowait
    for _ in range(2):
        writer.request_scheduling()
        await writer.write(lambda cluster: None)
    assert passes.qsize() == passes_at_once
    async with asyncio.timeout(10):
        for _ in range(2):
            await passes.get()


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


async def test_a_volatile_change_applies_at_once_while_the_database_takes_no_writes(writer):
    writer.set_fault("The disk is full.")
    policy = Policy()
    writer.write_volatile(lambda cluster: setattr(cluster, "policy", policy))
    assert writer.peek().policy is policy
    with pytest.raises(Unreachable, match="disk is full"):
        await writer.write(lambda cluster: None)


async def test_a_volatile_change_may_record_nothing_for_the_database(writer):
    with pytest.raises(AssertionError, match="needs a commit"):
        writer.write_volatile(lambda cluster: cluster.emit("job_submitted"))


async def test_a_volatile_change_needs_a_cluster(writer):
    writer.discard("The database is away.")
    with pytest.raises(Unreachable, match="database is away"):
        writer.write_volatile(lambda cluster: None)


async def test_database_work_that_waits_does_not_block_the_event_loop():
    released = threading.Event()
    asyncio.get_running_loop().call_soon(released.set)
    assert await run_in_db_thread(released.wait, 30)


async def test_an_error_in_database_work_reaches_the_caller():
    with pytest.raises(ValueError, match="seven"):
        await run_in_db_thread(int, "seven")


async def test_a_long_series_of_quick_database_calls_lets_other_tasks_run():
    others = []
    asyncio.get_running_loop().call_soon(others.append, "ran")
    for _ in range(10):
        await run_in_db_thread(int, "7")
    assert others == ["ran"]
