"""The workers pane, by keys, against a real broker."""

import re

from tests.support.cockpit import open_cockpit


async def test_a_card_shows_its_memory_readings_and_who_is_on_it(broker, submit):
    outsider = {"pid": 9, "user": "dana", "name": "blender", "vram_gb": 6}
    readings = {"utilization": 55, "temperature_c": 61, "power_w": 210, "model": "NVIDIA L4"}
    shared = {"total_gb": 24, "used_gb": 6, "processes": [outsider], **readings}
    agent = broker.agent("atlas", [shared, {"total_gb": 24, "lost": "fell off the bus"}])
    agent.running(submit("train", vram_gb=8, client=broker.client_as("zoe")))
    async with open_cockpit(broker, size=(200, 40)) as seat:
        await seat.sees("zoe 1 train", "dana blender", "✗ lost: fell off the bus", "1 out")
        assert re.search(r"0 L4 +□+▪+·+ +6/24G .* 55% 61° 210W", seat.line_with("blender"))
        agent.fall_silent()
        broker.let_pass(3600)
        await seat.sees("1 silent", "no readings", "? silent")


async def test_a_card_filters_the_queue_and_is_drained_after_a_question(broker, agent, submit):
    submit("left", gpus=1)
    agent.running(submit("right", gpus=1))
    async with open_cockpit(broker) as seat:
        await seat.burst("2jj ")
        await seat.sees("/on:atlas:1", "1 job")
        assert "left" not in seat.pane("#queue")
        await seat.press("D")
        await seat.sees("Drain card atlas:1?")
        await seat.press("y")
        await seat.sees("‖ drained")
        assert [card.draining for card in broker.client.workers()[0].gpus] == [False, True]
        await seat.press("D")
        await seat.sees_no("‖ drained")
        await seat.burst("gDy")
        await seat.sees("draining")
        await seat.press("enter")
        assert type(seat.app.screen).__name__ == "WorkerScreen"


async def test_thirty_hosts_of_eight_cards_fit_a_small_terminal(broker):
    for number in range(1, 31):
        broker.agent(f"gpu{number}", [80] * 8, listen=False).beat()
    async with open_cockpit(broker, size=(80, 24)) as seat:
        await seat.burst("2z")
        await seat.until(lambda: seat.text().count("8 free") == 30)
        await seat.press("j", "right", "right", "enter")
        await seat.sees("gpu2:1")
        assert seat.app.dashboard.queue.filter_text == "on:gpu2:1"
        await seat.press("v")
        await seat.sees("0/80G", "CPU")
