"""Only runs that show a job's whole length may get it backfilled."""

import pytest

from tests.support.simulator import CoreSimulator

HOUR, DAY = 3600, 86400


def completed(sim, job):
    sim.end(job)


def cancelled(sim, job):
    sim.act("cancel", job)
    sim.end(job, 143)


def crashed(sim, job):
    sim.end(job, 1)


def submit_into_a_one_hour_gap(sim, **asks):
    sim.submit(cmd=["other"], gpus=1, max_wall_s=HOUR)
    sim.submit(cmd=["wide"], gpus=2)
    return sim.submit(gpus=1, **asks)


def run_for(sim, run_s, ending, **asks):
    job = sim.submit(gpus=1, **asks)
    sim.wait(run_s)
    ending(sim, job)


@pytest.fixture
def sim(sim):
    sim.add_host(cards=[24, 24])
    return sim


@pytest.mark.parametrize("limit_s", [3 * DAY, None])
@pytest.mark.parametrize("runs", [1, 5])
@pytest.mark.parametrize("ending", [cancelled, crashed])
def test_a_run_that_was_cut_short_justifies_no_backfill(sim, ending, runs, limit_s):
    for _ in range(runs):
        run_for(sim, 30, ending, max_wall_s=limit_s)
    job = submit_into_a_one_hour_gap(sim, max_wall_s=limit_s)
    assert job.state == "queued"
    assert sim.eta_fields(job).get("eta_basis") == (limit_s and "time limit")


@pytest.mark.parametrize("ending", [cancelled, crashed])
def test_many_short_ends_do_not_outweigh_one_long_run(sim, ending):
    run_for(sim, 2 * HOUR, completed)
    for _ in range(10):
        run_for(sim, 30, ending)
    assert submit_into_a_one_hour_gap(sim).state == "queued"


@pytest.mark.parametrize(("cut_after_s", "state"), [(5, "running"), (2 * HOUR, "queued")])
def test_a_short_job_is_backfilled_unless_a_cancelled_run_was_long(sim, cut_after_s, state):
    for _ in range(3):
        run_for(sim, 30, completed)
    run_for(sim, cut_after_s, cancelled)
    assert submit_into_a_one_hour_gap(sim).state == state


@pytest.mark.parametrize("limit_s", [3 * DAY, None])
def test_a_run_that_met_a_short_limit_justifies_no_backfill(sim, limit_s):
    sim.run_once(60, {"reason": "wall_timeout"}, gpus=1, max_wall_s=60)
    assert submit_into_a_one_hour_gap(sim, max_wall_s=limit_s).state == "queued"


@pytest.mark.parametrize("meanwhile", [CoreSimulator.settle, CoreSimulator.restart])
def test_the_last_minute_of_a_resumed_job_justifies_no_backfill(sim, meanwhile):
    job = sim.submit(gpus=1, preemptible=True)
    sim.wait(DAY)
    sim.act("preempt", job)
    sim.end(job, checkpointed=True)
    sim.wait(60)
    sim.end(job)
    meanwhile(sim)
    assert submit_into_a_one_hour_gap(sim).state == "queued"
