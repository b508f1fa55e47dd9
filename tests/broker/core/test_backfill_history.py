"""Only runs that show a job's whole length may get it backfilled."""

import pytest

from tests.support.deck import Deck

HOUR, DAY = 3600, 86400


def completed(deck, job):
    deck.end(job)


def cancelled(deck, job):
    deck.act("cancel", job)
    deck.end(job, 143)


def crashed(deck, job):
    deck.end(job, 1)


def submit_into_a_one_hour_gap(deck, **asks):
    deck.submit(cmd=["other"], gpus=1, max_wall_s=HOUR)
    deck.submit(cmd=["wide"], gpus=2)
    return deck.submit(gpus=1, **asks)


def run_for(deck, run_s, ending, **asks):
    job = deck.submit(gpus=1, **asks)
    deck.wait(run_s)
    ending(deck, job)


@pytest.fixture
def deck(deck):
    deck.host(cards=[24, 24])
    return deck


@pytest.mark.parametrize("limit_s", [3 * DAY, None])
@pytest.mark.parametrize("runs", [1, 5])
@pytest.mark.parametrize("ending", [cancelled, crashed])
def test_a_run_that_was_cut_short_justifies_no_backfill(deck, ending, runs, limit_s):
    for _ in range(runs):
        run_for(deck, 30, ending, max_wall_s=limit_s)
    job = submit_into_a_one_hour_gap(deck, max_wall_s=limit_s)
    assert job.state == "queued"
    assert deck.outlook(job).get("eta_basis") == (limit_s and "time limit")


@pytest.mark.parametrize("ending", [cancelled, crashed])
def test_many_short_ends_do_not_outweigh_one_long_run(deck, ending):
    run_for(deck, 2 * HOUR, completed)
    for _ in range(10):
        run_for(deck, 30, ending)
    assert submit_into_a_one_hour_gap(deck).state == "queued"


@pytest.mark.parametrize(("cut_after_s", "state"), [(5, "running"), (2 * HOUR, "queued")])
def test_a_short_job_is_backfilled_unless_a_cancelled_run_was_long(deck, cut_after_s, state):
    for _ in range(3):
        run_for(deck, 30, completed)
    run_for(deck, cut_after_s, cancelled)
    assert submit_into_a_one_hour_gap(deck).state == state


@pytest.mark.parametrize("limit_s", [3 * DAY, None])
def test_a_run_that_met_a_short_limit_justifies_no_backfill(deck, limit_s):
    deck.run_once(60, {"reason": "wall_timeout"}, gpus=1, max_wall_s=60)
    assert submit_into_a_one_hour_gap(deck, max_wall_s=limit_s).state == "queued"


@pytest.mark.parametrize("meanwhile", [Deck.settle, Deck.restart])
def test_the_last_minute_of_a_resumed_job_justifies_no_backfill(deck, meanwhile):
    job = deck.submit(gpus=1, preemptible=True)
    deck.wait(DAY)
    deck.act("preempt", job)
    deck.end(job, checkpointed=True)
    deck.wait(60)
    deck.end(job)
    meanwhile(deck)
    assert submit_into_a_one_hour_gap(deck).state == "queued"
