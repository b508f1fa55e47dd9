"""Hold, cancel and edit, and what time does to queued jobs: delays, timeouts and spilling."""

from datetime import UTC, datetime

import pytest

from gpudeck.models.state import State
from gpudeck.models.worker import Partition
from gpudeck_broker.core import actions, lifecycle, timers


def in_seconds(deck, seconds):
    return datetime.fromtimestamp(deck.now + seconds, UTC)


@pytest.fixture
def blocker(deck):
    deck.host(cpus=1)
    return deck.submit(cmd=["block"])


def test_a_held_job_is_passed_over_until_it_is_released(deck, blocker):
    held, other = deck.submit(), deck.submit()
    deck.act("hold", held)
    deck.act("hold", held)
    deck.end(blocker)
    deck.end(other)
    assert (held.state, deck.wait_reason(held)) == ("queued", "held")
    deck.act("release", held)
    assert deck.events(held)[1:4] == ["job_held", "job_released", "job_dispatched"]


def test_a_delayed_job_starts_on_time(deck):
    deck.host()
    job = deck.submit(not_before=in_seconds(deck, 60))
    assert deck.outlook(job)["eta_start_p50_s"] == 60
    deck.wait(59)
    assert deck.wait_reason(job) == "not before its start time, in 1s"
    deck.wait(1)
    assert job.state is State.RUNNING


def test_a_job_that_waits_too_long_ends_with_the_reason(deck, blocker):
    job = deck.submit(scheduling_timeout_s=30)
    deck.wait(30)
    assert job.state is State.SCHEDULING_TIMEOUT
    assert job.detail == "It did not start within 30s: needs 1 CPU; none free."


def test_only_the_wait_for_room_counts_towards_the_time_out(deck, blocker):
    waits = [{"hold": True}, {"not_before": in_seconds(deck, 1000)}, {"depends_on": [blocker.id]}]
    jobs = [deck.submit(scheduling_timeout_s=30, **each) for each in waits]
    deck.submit(priority_delta=9)
    deck.wait(1000)
    deck.act("release", jobs[0])
    deck.end(blocker)
    deck.wait(29)
    assert {job.state for job in jobs} == {"queued"}
    deck.wait(1)
    assert {job.state for job in jobs} == {"scheduling_timeout"}


@pytest.mark.parametrize(
    ("action", "words"),
    [("hold", "only for queued"), ("edit", "only its time limit"), ("preempt", "not submitted as")],
)
def test_what_does_not_apply_is_explained(deck, blocker, action, words):
    assert words in actions.obstacle(action, blocker, ["gpus"])
    deck.end(blocker)
    assert "already ended as completed" in actions.obstacle(action, blocker)


def test_a_job_that_no_agent_has_heard_of_is_cancelled_at_once(deck):
    deck.host()
    [job] = deck.queue()
    lifecycle.schedule(deck.cluster)
    deck.act("cancel", job)
    assert (job.state, deck.assignments) == ("cancelled", [])


def test_an_edit_changes_what_it_needs_and_keeps_its_place(deck, blocker):
    first = deck.submit(cpus=9, force=True, env={"A": "1"})
    deck.wait(5)
    deck.submit()
    deck.edit([first], cpus=1, cmd=["other"])
    deck.end(blocker)
    assert (first.state, first.warning) == ("running", None)
    assert deck.assignments[-1].cmd == ["other"]
    assert deck.assignments[-1].env == {"A": "1", "OMP_NUM_THREADS": "1"}


def test_an_edit_of_one_member_leaves_the_others(deck, blocker):
    members = deck.array(count=3, cmd=["run", "{i}"])
    deck.edit(members[2:], priority_delta=1)
    deck.end(blocker)
    assert deck.assignments[-1].cmd == ["run", "2"]
    assert [job.spec.priority for job in members] == [0, 0, 1]


def test_an_edit_that_could_never_run_changes_nothing(deck, blocker):
    job = deck.submit()
    assert not deck.edit([job], gpus=2).ok
    assert job.spec.request.gpus is None


def test_an_edit_can_add_or_drop_a_parent_but_make_no_circle(deck):
    deck.host()
    first = deck.submit(hold=True)
    second = deck.submit(depends_on=[first.id])
    assert not deck.edit([first], depends_on=[second.id]).ok
    assert not deck.edit([first], depends_on=[first.id]).ok
    deck.edit([second], depends_on=[])
    assert second.state is State.RUNNING


def test_a_job_spills_to_slurm_once_the_wait_at_home_is_too_long(deck):
    deck.host("a", [24])
    deck.host("hpc", partition=Partition(name="gpu", gpus_per_node=4))
    deck.run_once(1000, gpus=1)
    options = [{}, {"spill_after_s": 5000}, {"spill_after_s": 500}, {}]
    jobs = [deck.submit(gpus=1, **each) for each in options]
    too_wide = deck.submit(gpus=4, spill_after_s=5000)
    timers.spill(deck.cluster, deck.forecast())
    deck.settle()
    assert [job.worker for job in [*jobs, too_wide]] == ["a", None, "hpc", None, "hpc"]


def test_behind_a_job_of_unknown_length_only_the_known_wait_counts_for_a_spill(deck):
    deck.host("a", [24])
    deck.host("hpc", partition=Partition(name="gpu", gpus_per_node=4))
    deck.run_once(1000, gpus=1)
    deck.submit(cmd=["never-seen"], project="other", gpus=1)
    jobs = [deck.submit(gpus=1, spill_after_s=after_s) for after_s in (500, 500, 50_000)]
    assert deck.forecast().start_at(jobs[1]) is None
    timers.spill(deck.cluster, deck.forecast())
    deck.settle()
    assert [job.worker for job in jobs] == [None, "hpc", None]


def test_a_job_that_has_yet_to_spill_says_what_it_waits_for(deck):
    deck.host("a", [24])
    deck.host("hpc", partition=Partition(name="gpu", gpus_per_node=4))
    deck.submit(gpus=1)
    foreseen = deck.dry_run(gpus=1, spill_after_s=5000)
    job = deck.submit(gpus=1, spill_after_s=5000)
    assert (foreseen.would_use_worker, foreseen.wait_reason) == (None, deck.wait_reason(job))
    assert foreseen.would_route_to == ["a", "hpc"]
    assert deck.dry_run(gpus=1, spill_after_s=0).would_use_worker == "hpc"
    assert deck.dry_run(gpus=4, spill_after_s=5000).would_use_worker == "hpc"
