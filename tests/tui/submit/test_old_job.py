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
    async with open_cockpit(broker) as seat:
        await open_form(seat, "r")
        await fill(seat, name="again", cwd="")
        await seat.sees("Rerun job 1", "Starts now", "$ gpudeck rerun 1 --name again --no-cwd")
        await submit(seat)
    order, job = agent.running(2), broker.client.job(2)
    assert (order.cmd, order.env["SECRET"], order.cwd) == (cmd, "hunter2", None)
    assert (job.name, job.vram_gb) == ("again", 1 / 3)


async def test_an_edit_keeps_the_id_and_an_emptied_field_is_reset(broker):
    broker.client.submit(JobRequest(cmd=["train"], gpus=2, name="a\tb"))
    broker.client.hold(1)
    async with open_cockpit(broker) as seat:
        await open_form(seat, "E")
        await fill(seat, " --fast", gpus="")
        await seat.sees("Edit job 1", "Waits: held", "Hold set")
        await submit(seat)
    [job] = broker.client.jobs().jobs
    assert (job.cmd, job.gpus, job.name, job.held) == (["train", "--fast"], None, "a\tb", True)


async def test_an_edit_of_a_job_that_started_meanwhile_is_refused_in_the_form(broker):
    broker.client.submit(JobRequest(cmd=["train"]))
    async with open_cockpit(broker) as seat:
        await open_form(seat, "E")
        await fill(seat, cpus="2")
        broker.agent("atlas").running(1)
        await seat.press("ctrl+s")
        await seat.sees("Not submitted", "--cpus 2")
    assert broker.client.job(1).cpus == 1


async def test_a_job_that_left_a_checkpoint_can_be_resumed(broker):
    agent = broker.agent("atlas")
    broker.client.submit(JobRequest(cmd=["train"]))
    old_folders = agent.running(1).job_key
    agent.finish(1, 1, checkpointed=True)
    async with open_cockpit(broker) as seat:
        await open_form(seat, "r")
        await seat.press("tab", "y")
        await seat.sees("Resume", "$ gpudeck rerun 1 --resume")
        await submit(seat)
        await open_form(seat)
        assert "Resume" not in seat.text()
    assert (agent.running(2).job_key, broker.client.job(2).resumed_from) == (old_folders, 1)


@pytest.mark.parametrize(("value", "is_refused"), [("a; b", False), ("out{i}", True)])
async def test_a_members_changed_command_is_not_filled_in_twice(broker, value, is_refused):
    sweep = [{"key": "x", "values": [value]}]
    broker.client.submit_array(JobRequest(cmd=["bash", "-c", "ls | train {x}"], sweep=sweep))
    async with open_cockpit(broker) as seat:
        await seat.app.push_screen(
            SubmitScreen(seat.app.feed, broker.home, rerun=broker.client.job(1))
        )
        await fill(seat, " --fast")
        if is_refused:
            await seat.sees("comes from a sweep value")
        else:
            await submit(seat)
            assert broker.client.job(2).cmd[2] == "ls | train 'a; b' --fast"
