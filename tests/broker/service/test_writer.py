"""The writer's invariants: what readers see, what is stored, and when."""

import asyncio
import gc
import threading
import weakref
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import pytest

from gpudeck import Refused, Unreachable
from gpudeck_broker.core.recovery import recover
from gpudeck_broker.core.scheduler import Policy
from gpudeck_broker.service import pass_pacing
from gpudeck_broker.service.writer import Writer, run_in_db_thread
from gpudeck_broker.store import Database, EventFilter


def load(writer):
    writer.install(recover(writer.database.load(), [], 0, str), None)


@pytest.fixture
async def writer(tmp_path):
    """A running writer, by whose CPU clock every pass of a long queue is slow."""
    database = Database(f"sqlite:///{tmp_path}/gpudeck.db")
    writer = Writer(database, lambda: 0, cpu_clock=count(step=0.02).__next__)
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


async def put_off_a_pass(writer, monkeypatch):
    """Ask for two passes in a row, and return a list that gains an item for each that runs."""
    monkeypatch.setattr(pass_pacing, "LONG_QUEUE", -1)
    passes = []
    writer.on_pass = passes.append
    for _ in range(2):
        writer.request_scheduling()
        await writer.write(lambda cluster: None)
    return passes


async def test_a_preflight_waits_for_a_pass_that_was_put_off_and_a_plain_read_does_not(
    writer, monkeypatch
):
    passes = await put_off_a_pass(writer, monkeypatch)
    await writer.read()
    assert len(passes) == 1
    await writer.read_scheduled()
    assert len(passes) == 2


async def test_a_pass_that_a_fault_has_kept_from_running_follows_the_fault(writer, monkeypatch):
    passes = await put_off_a_pass(writer, monkeypatch)
    writer.set_fault("The disk is full.")
    with pytest.raises(StopIteration):  # the read does not wait at all
        writer.read_scheduled().send(None)
    await writer._end_of_batch()
    assert len(passes) == 1
    writer.set_fault(None)
    await writer.read_scheduled()
    assert len(passes) == 2


async def test_between_slow_passes_changes_that_can_wait_share_a_batch(writer, monkeypatch):
    await put_off_a_pass(writer, monkeypatch)
    batches = []
    listener = SimpleNamespace(
        on_commit=lambda cluster, changes: batches.append(len(changes.events))
    )
    writer.listeners.append(listener)
    writes = []
    for _ in range(3):
        write = writer.write(lambda cluster: cluster.emit("job_started"), can_wait=True)
        writes.append(asyncio.create_task(write))
        for _ in range(5):
            await asyncio.sleep(0)
    await asyncio.gather(*writes)
    assert batches == [3]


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
