import asyncio
import threading

import pytest

from gpudeck_broker.service.writer import run_in_db_thread


async def test_work_that_waits_leaves_the_loop_to_others():
    let_go = threading.Event()
    asyncio.get_running_loop().call_soon(let_go.set)
    assert await run_in_db_thread(let_go.wait, 30)


async def test_an_error_reaches_the_caller():
    with pytest.raises(ValueError, match="seven"):
        await run_in_db_thread(int, "seven")


async def test_a_long_series_of_quick_calls_lets_others_in():
    others = []
    asyncio.get_running_loop().call_soon(others.append, "ran")
    for _ in range(10):
        await run_in_db_thread(int, "7")
    assert others == ["ran"]
