"""Runs short work on the database in a thread, and lets it go first.

SQLite's driver gives up the interpreter lock for every value that it reads or writes. A busy event
loop takes it each time, and a read of two milliseconds lasts fifty. So the loop stands still for a
moment, and goes on only if the work is waiting for a disk or a network.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_HEAD_START_S = 0.005
_MOST_IN_A_ROW = 4
_calls_of_this_task = ContextVar("calls", default=0)
_READERS = ThreadPoolExecutor(thread_name_prefix="read")


async def promptly(work: Callable[..., T], *args: Any, threads: Executor = _READERS) -> T:
    """Other tasks are sure of a turn only at every few calls."""
    _calls_of_this_task.set(calls := _calls_of_this_task.get() + 1)
    if calls % _MOST_IN_A_ROW == 0:
        await asyncio.sleep(0)
    future = threads.submit(work, *args)
    wait([future], _HEAD_START_S)
    return future.result() if future.done() else await asyncio.wrap_future(future)
