"""Background requests take turns, and none is held back for ever."""

import asyncio

import pytest

from gpudeck_broker.service.background_queue import Background, BackgroundQueue

REPORT, HEARTBEAT, LOG = Background.REPORT, Background.HEARTBEAT, Background.LOG


async def iterations_of(queue, kinds, cancelled=()):
    """Let a task of each kind arrive at once, and return in which loop iteration each went on."""
    went_on = {}

    async def request(number, kind):
        await queue.wait_for_turn(kind)
        went_on[number] = iteration

    tasks = [asyncio.create_task(request(*each)) for each in enumerate(kinds)]
    iteration = 0
    while not all(task.done() for task in tasks):
        assert iteration < 1000
        await asyncio.sleep(0)
        iteration += 1
        for number in cancelled:
            tasks[number].cancel()
    return [went_on.get(number) for number in range(len(kinds))]


async def test_a_request_on_an_idle_broker_does_not_wait_at_all():
    queue = BackgroundQueue()
    for _ in range(2):
        with pytest.raises(StopIteration):
            queue.wait_for_turn(LOG).send(None)
        await asyncio.sleep(0)


async def test_requests_of_one_kind_go_on_one_at_a_time_in_order():
    iterations = await iterations_of(BackgroundQueue(lambda: 0), [HEARTBEAT] * 6)
    assert iterations == sorted(set(iterations))


async def test_of_requests_that_came_together_the_most_urgent_kind_goes_first():
    times = iter([0] * 3)
    _, log, heartbeat, report = await iterations_of(
        BackgroundQueue(lambda: next(times, 0.1)), [LOG, LOG, HEARTBEAT, REPORT]
    )
    assert report < heartbeat < log


async def test_after_a_long_wait_every_kind_goes_on_and_most_of_all_reports():
    times = iter([0] * 99)
    queue = BackgroundQueue(lambda: next(times, 2))
    _, *iterations = await iterations_of(queue, [LOG] + [REPORT, HEARTBEAT, LOG] * 33)
    at_once = [iterations[kind::3].count(iterations[0]) for kind in range(3)]
    assert at_once == [9, 4, 1]


async def test_no_heartbeat_waits_for_more_than_two_seconds():
    times = iter([0] * 500)
    queue = BackgroundQueue(lambda: next(times, 2.1))
    _, *iterations = await iterations_of(queue, [HEARTBEAT] * 501)
    assert len(set(iterations)) == 1


async def test_a_cancelled_request_does_not_block_the_queue():
    iterations = await iterations_of(BackgroundQueue(lambda: 0), [REPORT] * 5, cancelled=[2, 3])
    assert [each is None for each in iterations] == [False, False, True, True, False]


async def test_the_broker_is_behind_after_a_long_wait_and_not_after_a_burst():
    now = 0
    queue = BackgroundQueue(lambda: now)
    tasks = [asyncio.create_task(queue.wait_for_turn(LOG)) for _ in range(200)]
    await asyncio.sleep(0)
    assert not queue.is_behind
    now = 1
    assert queue.is_behind
    await asyncio.gather(*tasks)
    assert not queue.is_behind
