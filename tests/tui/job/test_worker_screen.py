from gpudeck import JobRequest
from tests.support.cockpit import open_cockpit


async def test_a_worker_shows_who_is_on_each_card_and_its_load(broker):
    colleague = {"pid": 77, "user": "bo", "name": "[/x", "vram_gb": 15}
    cards = [24, {"total_gb": 24, "used_gb": 15, "processes": [colleague]}, {"lost": "fell off"}]
    agent = broker.agent("atlas", cards, tags=["nvlink"])
    agent.reading.cpu_percent = 40
    agent.use(broker.client.submit(JobRequest(cmd=["train"], gpus=1)).id, vram_gb=2)
    async with open_cockpit(broker, size=(80, 24)) as cockpit:
        await cockpit.app.action_open_worker("atlas")
        await cockpit.wait_for_text(
            "1 ● running", "outside the queue: [/x of bo, pid 77, 15G", "lost: fell off"
        )
        await cockpit.press("3")
        await cockpit.wait_for_text("nvlink", "1 of 64 reserved")
        await cockpit.press("minus")
        await cockpit.wait_for_text("last 1h", "peak 40%")
        broker.client.drain("atlas")
        await cockpit.wait_for_text("draining")


async def test_a_click_on_a_jobs_id_opens_the_job(broker):
    job = broker.client.submit(JobRequest(cmd=["train"], gpus=1))
    broker.agent("atlas", [24]).running(job.id)
    async with open_cockpit(broker, size=(80, 24)) as cockpit:
        await cockpit.app.action_open_worker("atlas")
        await cockpit.click("1 ● running")
        await cockpit.wait_for_text("Job 1: train")
