import asyncio

import pytest

from gpudeck import JobRequest
from tests.support.cockpit import open_cockpit

SMALL = (80, 24)


def submit(broker, *cmd, **fields):
    return broker.client.submit(JobRequest(cmd=list(cmd), **fields)).id


async def test_a_failure_shows_its_cause_and_last_lines_at_80x24(broker):
    agent = broker.agent("atlas", [24])
    submit(broker, "train", "[/data]", name="[b x", gpus=1, env={"KEY": "hunter2"})
    agent.finish(1, 3, "1%\r2%\r3%\n\x1b]0;title\x07ValueError: [/\n")
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await cockpit.press("enter")
        await cockpit.wait_for_text(
            "Job 1: [b x", "✗ failed", "exit code 3", "│ 3%", "│ ValueError: [/"
        )
        await cockpit.wait_for_text("train '[/data]'", "KEY")
        assert "hunter2" not in cockpit.text()
        await cockpit.press("4")
        await cockpit.wait_for_text("Attempts", "atlas:0", "submitted", "dispatched", "failed")
        await cockpit.press("tab")
        await cockpit.wait_for_text("├ validate", "queue wait")
        await cockpit.press("escape")
        await cockpit.wait_for_no_text("Timings")


async def test_e_explains_a_wait_by_host_and_card_and_follows_the_job(broker):
    agent = broker.agent("atlas", [24])
    broker.agent("tiny", [8])
    agent.running(submit(broker, "hog", vram_gb=20))
    submit(broker, "train", vram_gb=16)
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await cockpit.press("j", "e")
        await cockpit.wait_for_text("Job 2", "Hosts: 1 wait, 1 never", "✗ tiny", "job 1")
        agent.finish(1)
        await cockpit.wait_for_text("● running")
        await cockpit.wait_for_no_text("Hosts:")


async def test_readings_are_asked_for_only_once_the_plots_are_opened(broker):
    agent = broker.agent("atlas", [24])
    submit(broker, "train", vram_gb=8, max_retries=1)
    agent.use(1, vram_gb=7, cpu_percent=50)
    agent.finish(1, 1)
    agent.use(1, vram_gb=3, cpu_percent=50)
    async with open_cockpit(broker, size=SMALL) as cockpit:
        client, asked = cockpit.feed.client, []
        samples = client.job_samples
        client.job_samples = lambda *a, **k: asked.append(k) or samples(*a, **k)
        await cockpit.press("enter")
        await cockpit.wait_for_text("Request")
        assert not asked
        await cockpit.press("3")
        await cockpit.wait_for_text("attempt 1", "peak 3G of 8G reserved")
        await cockpit.press("[")
        await cockpit.wait_for_text("attempt 0", "peak 7G of 8G reserved")


async def test_a_large_terminal_shows_the_panes_together_until_it_shrinks(broker):
    broker.agent("atlas").use(submit(broker, "train"), ram_gb=2, progress=0.5)
    async with open_cockpit(broker, size=(200, 60)) as cockpit:
        await cockpit.press("enter")
        await cockpit.wait_for_text("Request", "Events", "peak 2G", "50%")
        assert "validate" not in cockpit.text()
        await cockpit.press("5")
        await cockpit.wait_for_text("Request", "validate", "peak 2G")
        await cockpit.press("1")
        await cockpit.pilot.resize_terminal(*SMALL)
        await cockpit.wait_for_no_text("validate")
        await cockpit.wait_for_text("Request", "5 Timings")


async def test_dependants_are_listed_while_they_wait_and_once_they_are_cancelled(broker):
    submit(broker, "prepare", hold=True)
    submit(broker, "evaluate", depends_on=[1])
    async with open_cockpit(broker, size=(200, 60)) as cockpit:
        await cockpit.app.action_open_job(1)
        await cockpit.wait_for_text("Jobs waiting for this job", "queued evaluate")
        broker.client.cancel(1)
        await cockpit.wait_for_text("Jobs cancelled because of this job", "cancelled evaluate")


async def test_parents_are_listed_and_the_keys_act_on_the_job_in_view(broker):
    submit(broker, "prepare", hold=True)
    submit(broker, "train", depends_on=[1])
    async with open_cockpit(broker, size=SMALL) as cockpit:
        await cockpit.app.action_open_job(2)
        await cockpit.wait_for_text("1 ‖ held prepare", "waits for job 1", "x cancel")
        await cockpit.press("x")
        await cockpit.wait_for_text("Cancel")
        await cockpit.press("y")
        await cockpit.wait_for_text("⊘ cancelled")
        await cockpit.wait_for_no_text("x cancel")
    assert [job.state for job in broker.client.jobs().jobs] == ["cancelled", "queued"]


async def test_a_viewer_is_offered_no_action(broker):
    submit(broker, "train")
    token = broker.client.create_token("guest", "viewer").secret
    async with open_cockpit(broker, size=SMALL, token=token) as cockpit:
        await cockpit.press("enter")
        await cockpit.wait_for_text("Request", "l log")
        assert "cancel" not in cockpit.text()


@pytest.mark.slow
async def test_an_outage_keeps_the_data_and_an_unknown_job_is_said_plainly(broker):
    submit(broker, "train")
    async with open_cockpit(broker) as cockpit:
        await cockpit.press("enter")
        await cockpit.wait_for_text("Request")
        await asyncio.to_thread(broker.stop)
        await cockpit.wait_for_text("Request", broker.url)
        await asyncio.to_thread(broker.start)
        await cockpit.wait_for_no_text(broker.url)
        await cockpit.app.action_open_job(99)
        await cockpit.wait_for_text("no job 99")
