import subprocess
import time
from contextlib import ExitStack

import pytest

from gpudeck.errors import GpudeckError
from gpudeck_agent.gpus import open_cards
from gpudeck_agent.gpus.simulated import SimulatedCards


@pytest.fixture
def with_job(clock):
    def start(**environ):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        job = jobs.enter_context(subprocess.Popen(["/bin/cat"], env=environ, bufsize=0, **pipes))
        job.stdin.write(b"up\n")
        job.stdout.readline()
        clock.now = time.time()
        return SimulatedCards([24, 24], {}, "host", lambda: [job.pid, 2**22], clock)

    with ExitStack() as jobs:
        yield start


def test_uuids_are_stable_and_differ_between_cards_and_hosts():
    def uuids(name):
        return [card.uuid for card in open_cards([24, 24], {}, name=name).read().cards]

    assert uuids("a") == uuids("a")
    assert len({*uuids("a"), *uuids("b")}) == 4


@pytest.mark.parametrize("declared", [{}, {"GPUDECK_SIMULATE_VRAM_GB": "lots"}])
def test_a_job_that_declares_nothing_readable_uses_nothing(with_job, declared):
    card = with_job(CUDA_VISIBLE_DEVICES="0", **declared).read().cards[0]
    assert (card.model, card.used_gb, card.utilization) == ("Simulated 24G", 0, 0)


def test_declared_use_shows_on_the_jobs_card_after_its_delay_and_warms_it(with_job, clock):
    source = with_job(
        CUDA_VISIBLE_DEVICES="1",
        GPUDECK_SIMULATE_VRAM_GB="10",
        GPUDECK_SIMULATE_UTILIZATION="50",
        GPUDECK_SIMULATE_DELAY_S="30",
    )
    assert [card.used_gb for card in source.read().cards] == [0, 0]
    clock.now += 40
    idle, busy = source.read().cards
    assert (idle.used_gb, busy.used_gb, busy.processes[0].name) == (0, 10, "cat")
    assert 45 <= busy.utilization <= 55
    assert busy.temperature_c > idle.temperature_c
    assert idle.power_w < busy.power_w < busy.power_limit_w


def test_the_agents_environment_declares_outside_processes():
    outside = {"GPUDECK_SIMULATE_OUTSIDE": "0:512M,1:15G:guest:python:0"}
    first, second = open_cards([24, 24], outside).read().cards
    assert (first.used_gb, second.used_gb, second.utilization) == (0.5, 15, 0)
    assert (second.processes[0].user, second.processes[0].name) == ("guest", "python")


@pytest.mark.parametrize("entry", ["15G", "2:1G", "0:big", "0:1G:a:b:nan"])
def test_a_bad_outside_process_is_refused_with_the_right_form(entry):
    with pytest.raises(GpudeckError, match="like 0:15G"):
        open_cards([24, 24], {"GPUDECK_SIMULATE_OUTSIDE": entry})


def test_a_model_and_xids_can_be_declared():
    environ = {"GPUDECK_SIMULATE_MODEL": "AMD MI300X", "GPUDECK_SIMULATE_XIDS": "0:31, 1:79"}
    first, second = open_cards([192, 192], environ).read().cards
    assert (first.model, first.vendor, first.fault) == ("Simulated AMD MI300X", "amd", None)
    assert second.fault.reason == "Xid 79, the GPU fell off the bus"
    with pytest.raises(GpudeckError, match="write CARD:XID"):
        open_cards([24], {"GPUDECK_SIMULATE_XIDS": "1:79"})
