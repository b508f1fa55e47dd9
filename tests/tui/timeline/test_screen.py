from gpudeck import JobRequest
from tests.support.cockpit import open_cockpit


def submit(broker, *cmd, **fields):
    return broker.client.submit(JobRequest(cmd=list(cmd), **fields)).id


async def test_the_forecast_tells_who_is_next_and_enter_opens_that_job(broker):
    agent = broker.agent("atlas", [24])
    agent.use(submit(broker, "python", "train.py", gpus=1), progress=0.1, remaining_s=25)
    submit(broker, "eval", gpus=1, name="[/data]")
    async with open_cockpit(broker, size=(80, 24)) as seat:
        await seat.press("t")
        await seat.sees("Timeline by card", "▏now", "▶1 train.py", "next is 2", "[/data]")
        await seat.press("right")
        await seat.sees("should start in")
        await seat.press("enter")
        await seat.sees("Job 2: [/data]", "Hosts: 1 wait")
        await seat.press("escape")
        await seat.sees("should start in")


async def test_zoom_and_pan_reach_an_old_job_and_zero_comes_back(broker):
    agent = broker.agent("atlas", [24, 24])
    broker.ahead_s = -3600
    agent.finish(submit(broker, "old", gpus=1), 1)
    broker.ahead_s = 0
    async with open_cockpit(broker) as seat:
        await seat.press("t")
        await seat.sees("1  ✗ failed")
        await seat.press("plus", "plus", "plus")
        await seat.sees("20m from", "1  ✗ failed")
        await seat.press("0")
        await seat.sees("Nothing ran here", "atlas:0 runs no job")
        await seat.press(*"<" * 10)
        await seat.sees("1  ✗ failed")
        await seat.press("b")
        await seat.sees("Timeline by host", "1  ✗ failed")


async def test_many_lanes_scroll_and_a_double_click_opens_a_bar(broker):
    for name in ("node10", "node2"):
        broker.agent(name, [24] * 16)
    job_id = submit(broker, "train", gpus=16, host_pin="node10")
    async with open_cockpit(broker, size=(80, 24)) as seat:
        await seat.press("t")
        await seat.sees("Timeline")
        await seat.press("g")
        await seat.sees("node2:0 runs no job")
        await seat.press("G")
        await seat.sees("node10:15 is")
        rows = seat.text().splitlines()
        y = next(n for n, row in enumerate(rows) if "▶" in row)
        await seat.pilot.double_click(offset=(rows[y].index("▶"), y))
        await seat.sees(f"Job {job_id}: train")


async def test_with_no_worker_it_says_what_to_do(broker):
    async with open_cockpit(broker, size=(80, 24)) as seat:
        await seat.press("t")
        await seat.sees("Timeline", "No worker has joined yet")
        await seat.press("j", "right", "plus", "enter", "b", "t")
        await seat.sees_no("Timeline by")
