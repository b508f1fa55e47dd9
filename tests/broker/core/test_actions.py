"""Hold, cancel and edit, and what time does to queued jobs: delays, timeouts and spilling."""

from datetime import UTC, datetime

import pytest

from gpudeck.models.access import Caller
from gpudeck.models.state import State
from gpudeck.models.worker import Partition
from gpudeck_broker.core import actions, lifecycle, timers


def in_seconds(sim, seconds):
    return datetime.fromtimestamp(sim.now + seconds, UTC)


@pytest.fixture
def blocker(sim):
    sim.add_host(cpus=1)
    return sim.submit(cmd=["block"])


def test_a_held_job_is_passed_over_until_it_is_released(sim, blocker):
    held, other = sim.submit(), sim.submit()
    sim.act("hold", held)
    sim.act("hold", held)
    sim.end(blocker)
    sim.end(other)
    assert (held.state, sim.wait_reason(held)) == ("queued", "held")
    sim.act("release", held)
    assert sim.events(held)[1:4] == ["job_held", "job_released", "job_dispatched"]


def test_a_delayed_job_starts_on_time(sim):
    sim.add_host()
    job = sim.submit(not_before=in_seconds(sim, 60))
    assert sim.eta_fields(job)["eta_start_p50_s"] == 60
    sim.wait(59)
    assert sim.wait_reason(job) == "not before its start time, in 1s"
    sim.wait(1)
    assert job.state is State.RUNNING


def test_a_job_that_waits_too_long_ends_with_the_reason(sim, blocker):
    job = sim.submit(scheduling_timeout_s=30)
    sim.wait(30)
    assert job.state is State.SCHEDULING_TIMEOUT
    assert job.detail == "The job did not start within 30s: needs 1 CPU; none free."


def test_only_the_wait_for_room_counts_towards_the_time_out(sim, blocker):
    waits = [{"hold": True}, {"not_before": in_seconds(sim, 1000)}, {"depends_on": [blocker.id]}]
    jobs = [sim.submit(scheduling_timeout_s=30, **each) for each in waits]
    sim.submit(priority_delta=9)
    sim.wait(1000)
    sim.act("release", jobs[0])
    sim.end(blocker)
    sim.wait(29)
    assert {job.state for job in jobs} == {"queued"}
    sim.wait(1)
    assert {job.state for job in jobs} == {"scheduling_timeout"}


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("hold", "applies only to queued"),
        ("edit", "only its time limit"),
        ("preempt", "not submitted as"),
    ],
)
def test_what_does_not_apply_is_explained(sim, blocker, action, words):
    assert words in actions.why_not_allowed(
        action, blocker, ["gpus"], Caller(name="ana", role="user")
    )
    sim.end(blocker)
    assert "already ended as completed" in actions.why_not_allowed(action, blocker)


def test_a_job_that_no_agent_has_heard_of_is_cancelled_at_once(sim):
    sim.add_host()
    [job] = sim.queue()
    lifecycle.schedule(sim.cluster)
    sim.act("cancel", job)
    assert (job.state, sim.assignments) == ("cancelled", [])


def test_an_edit_changes_what_it_needs_and_keeps_its_place(sim, blocker):
    first = sim.submit(cpus=9, force=True, env={"A": "1"})
    sim.wait(5)
    sim.submit()
    sim.edit([first], cpus=1, cmd=["other"])
    sim.end(blocker)
    assert (first.state, first.warning) == ("running", None)
    assert sim.assignments[-1].cmd == ["other"]
    assert sim.assignments[-1].env == {"A": "1", "OMP_NUM_THREADS": "1"}


def test_an_edit_of_one_member_leaves_the_others(sim, blocker):
    members = sim.submit_all(count=3, cmd=["run", "{i}"])
    sim.edit(members[2:], priority_delta=1)
    sim.end(blocker)
    assert sim.assignments[-1].cmd == ["run", "2"]
    assert [job.spec.priority for job in members] == [0, 0, 1]


def test_an_edit_that_could_never_run_changes_nothing(sim, blocker):
    job = sim.submit()
    assert not sim.edit([job], gpus=2).ok
    assert job.spec.request.gpus is None


def test_an_edit_can_add_or_drop_a_parent_but_make_no_circle(sim):
    sim.add_host()
    first = sim.submit(hold=True)
    second = sim.submit(depends_on=[first.id])
    assert not sim.edit([first], depends_on=[second.id]).ok
    assert not sim.edit([first], depends_on=[first.id]).ok
    sim.edit([second], depends_on=[])
    assert second.state is State.RUNNING


def test_a_job_spills_to_slurm_once_the_wait_at_home_is_too_long(sim):
    sim.add_host("a", [24])
    sim.add_host("hpc", partition=Partition(name="gpu", gpus_per_node=4))
    sim.run_once(1000, gpus=1)
    options = [{}, {"spill_after_s": 5000}, {"spill_after_s": 500}, {}]
    jobs = [sim.submit(gpus=1, **each) for each in options]
    too_wide = sim.submit(gpus=4, spill_after_s=5000)
    timers.spill_to_slurm(sim.cluster, sim.forecast())
    sim.settle()
    assert [job.worker for job in [*jobs, too_wide]] == ["a", None, "hpc", None, "hpc"]


def test_behind_a_job_of_unknown_length_only_the_known_wait_counts_for_a_spill(sim):
    sim.add_host("a", [24])
    sim.add_host("hpc", partition=Partition(name="gpu", gpus_per_node=4))
    sim.run_once(1000, gpus=1)
    sim.submit(cmd=["never-seen"], project="other", gpus=1)
    jobs = [sim.submit(gpus=1, spill_after_s=after_s) for after_s in (500, 500, 50_000)]
    assert sim.forecast().start_at(jobs[1]) is None
    timers.spill_to_slurm(sim.cluster, sim.forecast())
    sim.settle()
    assert [job.worker for job in jobs] == [None, "hpc", None]


def test_a_job_that_has_yet_to_spill_says_what_it_waits_for(sim):
    sim.add_host("a", [24])
    sim.add_host("hpc", partition=Partition(name="gpu", gpus_per_node=4))
    sim.submit(gpus=1)
    foreseen = sim.dry_run(gpus=1, spill_after_s=5000)
    job = sim.submit(gpus=1, spill_after_s=5000)
    assert (foreseen.would_use_worker, foreseen.wait_reason) == (None, sim.wait_reason(job))
    assert foreseen.would_route_to == ["a", "hpc"]
    assert sim.dry_run(gpus=1, spill_after_s=0).would_use_worker == "hpc"
    assert sim.dry_run(gpus=4, spill_after_s=5000).would_use_worker == "hpc"
