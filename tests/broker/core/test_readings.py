"""The scheduler recounts a host's capacity only when it must, and is right all the same."""

import pytest

from gpudeck.models.worker import CardProcess
from gpudeck_broker.core.scheduler.survey import room_of


def read(deck, *processes, **fields):
    beat = deck.heartbeats["a"] = deck.heartbeats["a"].model_copy(deep=True)
    card = beat.reading.cards[0]
    beat.reading.cards[0] = card.model_copy(update={"processes": list(processes)} | fields)
    deck.heartbeat("a")


def is_up_to_date(deck):
    kept = deck.cluster.scheduler._board.fleet.rooms["a"]
    return kept.offers_the_same(room_of(deck.cluster.workers["a"], deck.cluster.policy))


@pytest.mark.parametrize(
    "change",
    [
        {"used_gb": 20},
        {"driver_gb": 2},
        {"processes": [CardProcess(pid=7, vram_gb=20, user="ben")]},
        {"utilization": 99, "temperature_c": 80, "power_w": 300},
    ],
)
def test_each_change_of_a_reading_is_taken_in(deck, change):
    deck.host("a", [24])
    read(deck, **change)
    assert is_up_to_date(deck)


@pytest.mark.parametrize("seen_gb", [2, 15, None])
def test_a_job_that_ends_while_still_on_the_card_gives_back_what_it_held(deck, seen_gb):
    deck.host("a", [24])
    jobs = deck.array(count=2, vram_gb=4)
    processes = [CardProcess(pid=job.id, attempt=job.live.key, vram_gb=seen_gb) for job in jobs]
    read(deck, *processes, used_gb=20)
    deck.end(jobs[0])
    assert is_up_to_date(deck)


def test_a_start_claims_memory_that_no_process_accounts_for(deck):
    deck.host("a", [24])
    read(deck, CardProcess(pid=7), used_gb=3)
    assert deck.submit(vram_gb=4).started_at
    assert is_up_to_date(deck)
