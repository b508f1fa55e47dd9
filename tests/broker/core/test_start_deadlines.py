"""A job that is slow to start, or is adopted, does not run into a booking."""

import pytest

from gpudeck.models.agent import FoundProcess
from gpudeck.models.request import JobRequest
from gpudeck.models.worker import Adopt
from gpudeck_broker.core import actions, bookings, submission
from gpudeck_broker.core.errors import Conflict

SHORT_JOB = {"owner": "ben", "gpus": 1, "max_wall_s": 600, "checkpoint_grace_s": 100}


@pytest.fixture
def lab(sim):
    sim.add_host("a", [24], address="a", features=["start_deadline"])
    sim.is_slow_to_stage = True
    return sim


def finish_staging_after(sim, seconds):
    sim.wait(seconds)
    sim.finish_staging()
    sim.settle()


@pytest.mark.parametrize(("staging_s", "state"), [(290, "running"), (299, "queued")])
@pytest.mark.parametrize("booked_first", [True, False])
def test_a_job_starts_only_while_its_limit_and_grace_time_end_first(
    lab, staging_s, state, booked_first
):
    if booked_first:
        lab.book("ana", 1000)
    job = lab.submit(**SHORT_JOB)
    if not booked_first:
        lab.book("ana", 1000)
    finish_staging_after(lab, staging_s)
    assert job.state == state


def test_a_job_that_missed_its_start_loses_nothing_and_runs_after_the_booking(lab):
    lab.book("ana", 1000, 500)
    job = lab.submit(**SHORT_JOB)
    finish_staging_after(lab, 400)
    [requeued] = [event for event in lab.store.events if event.event == "job_requeued"]
    assert requeued.payload["why"] == "it would now overlap booking 1"
    lab.wait(1100)
    assert (job.state, job.attempt, job.retries, job.preemptions) == ("running", 0, 0, 0)


def test_after_a_restart_the_missed_start_is_not_taken_for_a_rank_of_the_next_run(lab):
    lab.book("ana", 1000, 500)
    job = lab.submit(**SHORT_JOB)
    finish_staging_after(lab, 400)
    lab.wait(1100)
    lab.restart()
    job = lab.cluster.jobs[job.id]
    lab.end(job)
    assert job.state == "completed"


def test_a_cancelled_booking_lifts_the_deadline(lab):
    booking = lab.book("ana", 1000)
    attempt = lab.submit(**SHORT_JOB).live
    bookings.close(lab.cluster, booking, "cancelled")
    finish_staging_after(lab, 400)
    assert attempt.state == "running"


def test_a_longer_limit_brings_the_deadline_forward(lab):
    lab.book("ana", 1000)
    job = lab.submit(**SHORT_JOB)
    asked = JobRequest(cmd=["true"], max_wall_s=800)
    draft = actions.draft_running_edit(lab.presets, [job], asked, ["max_wall_s"])
    submission.edit_running(lab.cluster, [job], draft, ["max_wall_s"])
    finish_staging_after(lab, 150)
    assert job.state == "queued"


def test_a_rank_that_gets_its_launch_too_late_puts_the_whole_job_back(lab):
    lab.add_host("b", [24], address="b", features=["start_deadline"])
    lab.book("ana", 1000, host="b")
    [job] = lab.queue(**SHORT_JOB, nodes=2)
    lab.silent.add("b")
    lab.settle()
    lab.report("b")
    lab.report("b", hears=False)
    lab.wait(400)
    lab.silent.clear()
    lab.settle()
    assert (job.state, job.retries) == ("queued", 0)
    assert not any(key in lab.started_at for key in lab.agent_attempts["b"])


def test_the_broker_calls_off_the_late_start_of_an_older_agent(sim):
    sim.add_host("a", [24])
    sim.is_slow_to_stage = True
    sim.book("ana", 1000)
    job = sim.submit(**SHORT_JOB)
    finish_staging_after(sim, 400)
    assert (job.state, job.attempt, sim.started_at) == ("queued", 0, {})


def test_only_the_holder_can_adopt_a_process_that_began_after_the_booking_was_made(lab):
    def adopt(owner, pid, age_s):
        process = FoundProcess(cmd=["train"], cards=["a-0"], age_s=age_s)
        return submission.adopt(lab.cluster, Adopt(host="a", pid=pid), process, owner)

    lab.book("ana", 1000)
    lab.wait(100)
    with pytest.raises(Conflict, match="was started after booking 1"):
        adopt("ben", 11, age_s=50)
    jobs = [adopt("ana", 12, age_s=50), adopt("ben", 13, age_s=500)]
    lab.settle()
    assert [start.start_within_s for start in lab.assignments] == [None, None]
    assert all(job.live for job in jobs)
