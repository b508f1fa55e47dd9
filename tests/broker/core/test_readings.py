"""The scheduler recounts a host's capacity only when it must, and is right all the same."""

import pytest

from gpudeck.models.worker import CardProcess
from gpudeck_broker.core.scheduler.capacity import build_capacity


def read(sim, *processes, **fields):
    beat = sim.heartbeats["a"] = sim.heartbeats["a"].model_copy(deep=True)
    card = beat.reading.cards[0]
    beat.reading.cards[0] = card.model_copy(update={"processes": list(processes)} | fields)
    sim.heartbeat("a")


def is_up_to_date(sim):
    kept = sim.cluster.scheduler._state.fleet.capacities["a"]
    return kept.is_equivalent_to(build_capacity(sim.cluster.workers["a"], sim.cluster.policy))


@pytest.mark.parametrize(
    "change",
    [
        {"used_gb": 20},
        {"driver_gb": 2},
        {"processes": [CardProcess(pid=7, vram_gb=20, user="ben")]},
        {"utilization": 99, "temperature_c": 80, "power_w": 300},
    ],
)
def test_each_change_of_a_reading_is_taken_in(sim, change):
    sim.add_host("a", [24])
    read(sim, **change)
    assert is_up_to_date(sim)


@pytest.mark.parametrize("seen_gb", [2, 15, None])
def test_a_job_that_ends_while_still_on_the_card_gives_back_what_it_held(sim, seen_gb):
    sim.add_host("a", [24])
    jobs = sim.submit_all(count=2, vram_gb=4)
    processes = [CardProcess(pid=job.id, attempt=job.live.key, vram_gb=seen_gb) for job in jobs]
    read(sim, *processes, used_gb=20)
    sim.end(jobs[0])
    assert is_up_to_date(sim)


def test_a_start_claims_memory_that_no_process_accounts_for(sim):
    sim.add_host("a", [24])
    read(sim, CardProcess(pid=7), used_gb=3)
    assert sim.submit(vram_gb=4).started_at
    assert is_up_to_date(sim)
