import pytest

from gpudeck import JobRequest
from tests.support.cockpit import open_cockpit


def submit(broker, *cmd, **fields):
    return broker.client.submit(JobRequest(cmd=list(cmd), **fields)).id


async def test_the_forecast_tells_who_is_next_and_enter_opens_that_job(broker):
    agent = broker.agent("atlas", [24])
    agent.use(submit(broker, "python", "train.py", gpus=1), progress=0.1, remaining_s=25)
    submit(broker, "eval", gpus=1, name="[/data]")
    async with open_cockpit(broker, size=(80, 24)) as cockpit:
        await cockpit.press("t")
        await cockpit.wait_for_text(
            "Timeline by GPU", "▏now", "▶1 train.py", "next is job 2", "[/data]"
        )
        await cockpit.press("right")
        await cockpit.wait_for_text("should start in")
        await cockpit.press("enter")
        await cockpit.wait_for_text("Job 2: [/data]", "Hosts: 1 wait")
        await cockpit.press("escape")
        await cockpit.wait_for_text("should start in")


@pytest.mark.slow
async def test_zoom_and_pan_reach_an_old_job_and_zero_comes_back(broker):
    agent = broker.agent("atlas", [24, 24])
    broker.clock_offset_s = -3600
    agent.finish(submit(broker, "old", gpus=1), 1)
    broker.clock_offset_s = 0
    async with open_cockpit(broker) as cockpit:
        await cockpit.press("t")
        await cockpit.wait_for_text("1  ✗ failed")
        await cockpit.press("plus", "plus", "plus")
        await cockpit.wait_for_text("20m from", "1  ✗ failed")
        await cockpit.press("0")
        await cockpit.wait_for_text("Nothing ran here", "atlas:0 has no jobs")
        await cockpit.press(*"<" * 10)
        await cockpit.wait_for_text("1  ✗ failed")
        await cockpit.press("b")
        await cockpit.wait_for_text("Timeline by host", "1  ✗ failed")


async def test_many_lanes_scroll_and_a_double_click_opens_a_bar(broker):
    for name in ("node10", "node2"):
        broker.agent(name, [24] * 16)
    job_id = submit(broker, "train", gpus=16, host_pin="node10")
    async with open_cockpit(broker, size=(80, 24)) as cockpit:
        await cockpit.press("t")
        await cockpit.wait_for_text("Timeline")
        await cockpit.press("g")
        await cockpit.wait_for_text("node2:0 has no jobs")
        await cockpit.press("G")
        await cockpit.wait_for_text("node10:15 is")
        rows = cockpit.text().splitlines()
        y = next(n for n, row in enumerate(rows) if "▶" in row)
        await cockpit.pilot.double_click(offset=(rows[y].index("▶"), y))
        await cockpit.wait_for_text(f"Job {job_id}: train")


async def test_with_no_worker_it_says_what_to_do(broker):
    async with open_cockpit(broker, size=(80, 24)) as cockpit:
        await cockpit.press("t")
        await cockpit.wait_for_text("Timeline", "No worker has joined yet")
        await cockpit.press("j", "right", "plus", "enter", "b", "t")
        await cockpit.wait_for_no_text("Timeline by")
