import asyncio
import threading

import pytest

from gpudeck_broker.service.threads import promptly


async def test_work_that_waits_leaves_the_loop_to_others():
    let_go = threading.Event()
    asyncio.get_running_loop().call_soon(let_go.set)
    assert await promptly(let_go.wait, 30)


async def test_an_error_reaches_the_caller():
    with pytest.raises(ValueError, match="seven"):
        await promptly(int, "seven")
