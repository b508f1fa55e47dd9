import pytest

from tests.support.scheduler_harness import SchedulerHarness, running

LOW = {"preemptible": True, "owner": "ben"}


def test_a_job_that_has_waited_stops_a_lower_one_and_gets_its_card(harness):
    harness.add_host(cards=[24])
    victim, urgent = harness.submit(gpus=1, **LOW), harness.submit(gpus=1, priority=5)
    harness.wait(5)
    assert not harness.preempted
    harness.wait(5)
    harness.wait(20)
    assert harness.preempted == [victim]
    assert harness.wait_reason(urgent) == "waits for preempted jobs to stop on a"
    harness.finish(victim, requeue=True)
    assert running([victim, urgent]) == [urgent]


@pytest.mark.parametrize("holder", [{"preemptible": False}, {"preemptible": True, "priority": 5}])
def test_neither_age_nor_share_lets_a_job_preempt(harness, holder):
    harness.add_host(cards=[24])
    harness.submit(gpus=1, owner="ben", **holder)
    harness.submit(gpus=1, priority=5)
    harness.wait(30 * 86400)
    assert not harness.preempted


@pytest.mark.parametrize("resources", [{"gpus": 2}, {"gpus": 3}, {"gpus": 1, "cpus": 64}])
def test_nothing_is_stopped_unless_that_lets_the_job_start(harness, resources):
    harness.add_host(cards=[24, 24])
    harness.submit(gpus=1, **LOW)
    harness.submit(gpus=1)
    harness.submit(priority=5, **resources)
    harness.wait(60)
    assert not harness.preempted


def test_the_lowest_priority_goes_first_then_the_least_work_lost(harness):
    jobs = []
    for host, priority in zip("abc", (0, 0, 1), strict=True):
        harness.add_host(host, [24])
        jobs.append(harness.submit(gpus=1, priority=priority, **LOW))
        harness.wait(1000)
    for _ in range(3):
        harness.submit(gpus=1, priority=5)
        harness.wait(10)
    assert harness.preempted == [jobs[1], jobs[0], jobs[2]]


def test_only_as_many_are_stopped_as_are_in_the_way(harness):
    harness.add_host(cards=[24])
    harness.submit_many(3, vram_gb=3, **LOW)
    large = harness.submit(vram_gb=12, **LOW)
    harness.submit(vram_gb=11, priority=5)
    harness.wait(10)
    assert harness.preempted == [large]


def test_a_card_that_is_cleared_early_is_not_backfilled(harness):
    harness.add_host(cards=[24, 24])
    quick, slow = harness.submit_many(2, gpus=1, **LOW)
    urgent = harness.submit(gpus=2, priority=5)
    harness.wait(10)
    harness.submit(gpus=1, max_wall_s=1)
    harness.finish(quick, requeue=True)
    assert running(harness.started) == [slow]
    harness.finish(slow, requeue=True)
    assert (running(harness.started), len(harness.preempted)) == ([urgent], 2)


def test_each_waiting_job_stops_one_and_no_more(harness):
    harness.add_host(cards=[24] * 4)
    harness.submit_many(4, gpus=1, **LOW)
    urgent = harness.submit_many(2, gpus=1, priority=5)
    for _ in range(5):
        harness.wait(10)
    assert len(harness.preempted) == 2
    harness.finish(*harness.preempted, requeue=True)
    assert running(urgent) == urgent


def test_a_resumed_job_is_protected_for_longer_each_time(harness):
    harness.add_host(cards=[24])
    victim, waits = harness.submit(gpus=1, **LOW), []
    for _ in range(3):
        urgent = harness.submit(gpus=1, priority=5)
        while not victim.live.stop:
            harness.wait(10)
        waits.append(harness.now - urgent.submitted_at)
        harness.finish(victim, requeue=True)
        harness.finish(urgent)
    assert waits == [10, 300, 600]


def test_a_victim_that_is_older_does_not_take_the_card_back(harness):
    harness.add_host(cards=[24])
    victim = harness.submit(gpus=1, **LOW)
    harness.wait(30 * 86400)
    urgent = harness.submit(gpus=1, priority=1)
    harness.wait(10)
    harness.finish(victim, requeue=True)
    assert running([victim, urgent]) == [urgent]


def test_a_job_at_its_cap_preempts_nothing():
    harness = SchedulerHarness(owner_max_gpus={"ana": 1})
    harness.add_host(cards=[24, 24])
    harness.submit(gpus=1, **LOW)
    harness.submit_many(2, gpus=1, priority=5)
    harness.wait(60)
    assert not harness.preempted


def test_the_room_goes_back_if_the_job_is_cancelled_meanwhile(harness):
    harness.add_host(cards=[24])
    victim, urgent = harness.submit(gpus=1, **LOW), harness.submit(gpus=1, priority=5)
    harness.wait(10)
    harness.scheduler.dequeue([urgent])
    harness.finish(victim, requeue=True)
    assert victim.live


def test_preemption_is_no_way_past_a_higher_job_that_waits(harness):
    harness.add_host(cards=[24] * 3)
    harness.submit(gpus=1)
    harness.submit(gpus=1, **LOW)
    harness.submit(gpus=3, priority=9)
    harness.submit(gpus=2, priority=5)
    harness.wait(10)
    assert not harness.preempted
