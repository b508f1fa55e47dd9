"""The workers pane, by keys, against a real broker."""

import re

import pytest

from tests.support.cockpit import open_cockpit


@pytest.mark.slow
async def test_a_card_shows_its_memory_readings_and_who_is_on_it(broker, submit):
    outsider = {"pid": 9, "user": "dana", "name": "blender", "vram_gb": 6}
    readings = {"utilization": 55, "temperature_c": 61, "power_w": 210, "model": "NVIDIA L4"}
    shared = {"total_gb": 24, "used_gb": 6, "processes": [outsider], **readings}
    agent = broker.agent("atlas", [shared, {"total_gb": 24, "lost": "fell off the bus"}])
    agent.running(submit("train", vram_gb=8, client=broker.client_as("zoe")))
    async with open_cockpit(broker, size=(200, 40)) as cockpit:
        await cockpit.wait_for_text(
            "zoe 1 train", "dana blender", "✗ lost: fell off the bus", "1 unavailable"
        )
        assert re.search(r"0 L4 +□+▪+·+ +6/24G .* 55% 61° 210W", cockpit.line_with("blender"))
        agent.fall_silent()
        broker.advance_clock(3600)
        await cockpit.wait_for_text("1 not responding", "no readings", "? no reply")


async def test_a_card_filters_the_queue_and_is_drained_after_a_question(broker, agent, submit):
    submit("left", gpus=1)
    agent.running(submit("right", gpus=1))
    async with open_cockpit(broker) as cockpit:
        await cockpit.send_at_once("2jj ")
        await cockpit.wait_for_text("/on:atlas:1", "1 job")
        assert "left" not in cockpit.pane("#queue")
        await cockpit.press("D")
        await cockpit.wait_for_text("Drain GPU atlas:1?")
        await cockpit.press("y")
        await cockpit.wait_for_text("‖ drained")
        assert [card.draining for card in broker.client.workers()[0].gpus] == [False, True]
        await cockpit.press("D")
        await cockpit.wait_for_no_text("‖ drained")
        await cockpit.send_at_once("gDy")
        await cockpit.wait_for_text("draining")
        await cockpit.press("enter")
        assert type(cockpit.app.screen).__name__ == "WorkerScreen"


async def test_the_cards_of_a_drained_host_are_not_shown_as_free(broker, agent):
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("2 free")
        broker.client.drain("atlas")
        await cockpit.wait_for_text("0 free", "2 unavailable")
        await cockpit.wait_until(
            lambda: len(re.findall(r"0/24G .* drained", cockpit.pane("#workers"))) == 2
        )


async def test_thirty_hosts_of_eight_cards_fit_a_small_terminal(broker):
    for number in range(1, 31):
        broker.agent(f"gpu{number}", [80] * 8, listen=False).beat()
    async with open_cockpit(broker, size=(80, 24)) as cockpit:
        await cockpit.send_at_once("2z")
        await cockpit.wait_until(lambda: cockpit.text().count("8 free") == 30)
        await cockpit.press("j", "right", "right", "enter")
        await cockpit.wait_for_text("gpu2:1")
        assert cockpit.app.dashboard.queue.filter_text == "on:gpu2:1"
        await cockpit.press("v")
        await cockpit.wait_for_text("0/80G", "CPU")


async def test_a_faulty_or_slowed_card_is_shown_with_the_reason_and_the_remedy(broker):
    fault = {"reason": "Xid 79, the GPU fell off the bus", "remedy": "Reboot the host."}
    broker.agent(
        "atlas", [{"total_gb": 24, "fault": fault}, {"total_gb": 24, "slowdown": "too hot"}]
    )
    async with open_cockpit(broker, size=(200, 40)) as cockpit:
        await cockpit.wait_for_text(
            "✗ faulty", "! throttled", "GPU 0 takes no jobs: Xid 79", "1 unavailable"
        )
        await cockpit.send_at_once("2")
        await cockpit.press("enter")
        await cockpit.wait_for_text("Reboot the host.", "throttled: too hot")
