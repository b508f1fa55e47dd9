"""A multi-node job in the queue, the log pane and the job screen."""

import pytest

from tests.support.cockpit import open_cockpit


@pytest.fixture
def agents(broker, submit):
    agents = [broker.agent(name, [24, 24], address="127.0.0.1") for name in ("atlas", "boreas")]
    job = submit("train", nodes=2, gpus=2)
    for agent in agents:
        agent.write(job, f"output from {agent.name}\n")
    return agents


async def test_the_queue_names_the_hosts_and_the_log_steps_through_ranks(broker, agents):
    async with open_cockpit(broker, size=(160, 40)) as cockpit:
        await cockpit.wait_for_text("atlas,boreas", "2×2×GPU", "output from atlas")
        await cockpit.press("l")
        await cockpit.wait_for_text("rank 0 on atlas (2 hosts)")
        await cockpit.press("right_curly_bracket")
        await cockpit.wait_for_text("output from boreas", "rank 1 on boreas (2 hosts)")
        await cockpit.press("right_curly_bracket")
        await cockpit.wait_for_text("output from atlas")


async def test_the_job_screen_has_a_row_for_each_task_and_shows_the_one_that_failed(broker, agents):
    agents[1].use(1, gpu_percent=87, vram_gb=20)
    async with open_cockpit(broker, size=(80, 24)) as cockpit:
        await cockpit.press("enter")
        await cockpit.wait_for_text("0  atlas:0,1", "1  boreas:0,1", "GPU 87%  VRAM 20G")
        agents[1].finish(1, 3)
        await cockpit.wait_for_text("Rank 1 on boreas", "failed first", "output from boreas")


async def test_the_queue_names_the_exception_of_the_rank_that_failed(broker, agents):
    agents[1].finish(1, 1, error_line="ValueError: bad batch")
    broker.client.wait(1)
    async with open_cockpit(broker, size=(80, 24)) as cockpit:
        await cockpit.wait_for_text("s ValueError ")
