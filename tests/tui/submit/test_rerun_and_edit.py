import pytest

from gpudeck import JobRequest
from gpudeck_tui.submit.screen import SubmitScreen
from tests.support.cockpit import open_cockpit
from tests.support.form import fill, open_form, submit


async def test_a_rerun_changes_only_what_was_touched(broker):
    agent = broker.agent("atlas", [24])
    cmd, env = ["python", "-c", "a\n\tb"], {"SECRET": "hunter2"}
    broker.client.submit(JobRequest(cmd=cmd, env=env, vram_gb=1 / 3, cwd="/data", hold=True))
    broker.client.cancel(1)
    async with open_cockpit(broker) as cockpit:
        await open_form(cockpit, "r")
        await fill(cockpit, name="again", cwd="")
        await cockpit.wait_for_text(
            "Rerun job 1", "Starts now", "$ gpudeck rerun 1 --name again --no-cwd"
        )
        await submit(cockpit)
    order, job = agent.running(2), broker.client.job(2)
    assert (order.cmd, order.env["SECRET"], order.cwd) == (cmd, "hunter2", None)
    assert (job.name, job.vram_gb) == ("again", 1 / 3)


async def test_an_edit_keeps_the_id_and_an_emptied_field_is_reset(broker):
    broker.client.submit(JobRequest(cmd=["train"], gpus=2, name="a\tb"))
    broker.client.hold(1)
    async with open_cockpit(broker) as cockpit:
        await open_form(cockpit, "E")
        await fill(cockpit, " --fast", gpus="")
        await cockpit.wait_for_text("Edit job 1", "Waits: held", "Hold set")
        await submit(cockpit)
    [job] = broker.client.jobs().jobs
    assert (job.cmd, job.gpus, job.name, job.held) == (["train", "--fast"], None, "a\tb", True)


async def test_an_edit_of_a_job_that_started_meanwhile_is_refused_in_the_form(broker):
    broker.client.submit(JobRequest(cmd=["train"]))
    async with open_cockpit(broker) as cockpit:
        await open_form(cockpit, "E")
        await fill(cockpit, cpus="2")
        broker.agent("atlas").running(1)
        await cockpit.press("ctrl+s")
        await cockpit.wait_for_text("Not submitted", "--cpus 2")
    assert broker.client.job(1).cpus == 1


async def test_a_job_that_left_a_checkpoint_can_be_resumed(broker):
    agent = broker.agent("atlas")
    broker.client.submit(JobRequest(cmd=["train"]))
    old_folders = agent.running(1).job_key
    agent.finish(1, 1, checkpointed=True)
    async with open_cockpit(broker) as cockpit:
        await open_form(cockpit, "r")
        await cockpit.press("tab", "y")
        await cockpit.wait_for_text("Resume", "$ gpudeck rerun 1 --resume")
        await submit(cockpit)
        await open_form(cockpit)
        assert "Resume" not in cockpit.text()
    assert (agent.running(2).job_key, broker.client.job(2).resumed_from) == (old_folders, 1)


@pytest.mark.parametrize(("value", "is_refused"), [("a; b", False), ("out{i}", True)])
async def test_a_members_changed_command_is_not_filled_in_twice(broker, value, is_refused):
    sweep = [{"key": "x", "values": [value]}]
    broker.client.submit_array(JobRequest(cmd=["bash", "-c", "ls | train {x}"], sweep=sweep))
    async with open_cockpit(broker) as cockpit:
        await cockpit.app.push_screen(
            SubmitScreen(cockpit.app.feed, broker.home, rerun=broker.client.job(1))
        )
        await fill(cockpit, " --fast")
        if is_refused:
            await cockpit.wait_for_text("comes from a sweep value")
        else:
            await submit(cockpit)
            assert broker.client.job(2).cmd[2] == "ls | train 'a; b' --fast"
