from gpudeck import JobRequest
from tests.support.cockpit import open_cockpit


async def test_a_worker_shows_who_is_on_each_card_and_its_load(broker):
    colleague = {"pid": 77, "user": "bo", "name": "[/x", "vram_gb": 15}
    cards = [24, {"total_gb": 24, "used_gb": 15, "processes": [colleague]}, {"lost": "fell off"}]
    agent = broker.agent("atlas", cards, tags=["nvlink"])
    agent.reading.cpu_percent = 40
    agent.use(broker.client.submit(JobRequest(cmd=["train"], gpus=1)).id, vram_gb=2)
    async with open_cockpit(broker, size=(80, 24)) as seat:
        await seat.app.action_open_worker("atlas")
        await seat.sees("1 ● running", "outside: [/x of bo, pid 77, 15G", "lost: fell off")
        await seat.press("3")
        await seat.sees("nvlink", "1 of 64 reserved")
        await seat.press("minus")
        await seat.sees("last 1h", "peak 40%")
        broker.client.drain("atlas")
        await seat.sees("draining")
