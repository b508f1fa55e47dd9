from gpudeck import JobRequest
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
        await fill(seat, name="late")
        broker.agent("atlas").running(1)
        await seat.press("ctrl+s")
        await seat.sees("Not submitted", "--name late")
    assert broker.client.job(1).name is None
