import pytest

from tests.support.lab import Lab, running

LOW = {"preemptible": True, "owner": "ben"}


def test_a_job_that_has_waited_stops_a_lower_one_and_gets_its_card(lab):
    lab.host(cards=[24])
    victim, urgent = lab.submit(gpus=1, **LOW), lab.submit(gpus=1, priority=5)
    lab.wait(5)
    assert not lab.preempted
    lab.wait(5)
    lab.wait(20)
    assert lab.preempted == [victim]
    assert lab.why(urgent) == "waits for preempted jobs to stop on a"
    lab.finish(victim, requeue=True)
    assert running([victim, urgent]) == [urgent]


@pytest.mark.parametrize("holder", [{"preemptible": False}, {"preemptible": True, "priority": 5}])
def test_neither_age_nor_share_lets_a_job_preempt(lab, holder):
    lab.host(cards=[24])
    lab.submit(gpus=1, owner="ben", **holder)
    lab.submit(gpus=1, priority=5)
    lab.wait(30 * 86400)
    assert not lab.preempted


@pytest.mark.parametrize("asks", [{"gpus": 2}, {"gpus": 3}, {"gpus": 1, "cpus": 64}])
def test_nothing_is_stopped_unless_that_lets_the_job_start(lab, asks):
    lab.host(cards=[24, 24])
    lab.submit(gpus=1, **LOW)
    lab.submit(gpus=1)
    lab.submit(priority=5, **asks)
    lab.wait(60)
    assert not lab.preempted


def test_the_lowest_priority_goes_first_then_the_least_work_lost(lab):
    jobs = []
    for host, priority in zip("abc", (0, 0, 1), strict=True):
        lab.host(host, [24])
        jobs.append(lab.submit(gpus=1, priority=priority, **LOW))
        lab.wait(1000)
    for _ in range(3):
        lab.submit(gpus=1, priority=5)
        lab.wait(10)
    assert lab.preempted == [jobs[1], jobs[0], jobs[2]]


def test_only_as_many_are_stopped_as_are_in_the_way(lab):
    lab.host(cards=[24])
    lab.submit_many(3, vram_gb=3, **LOW)
    large = lab.submit(vram_gb=12, **LOW)
    lab.submit(vram_gb=11, priority=5)
    lab.wait(10)
    assert lab.preempted == [large]


def test_a_card_that_is_cleared_early_is_not_lent_out(lab):
    lab.host(cards=[24, 24])
    quick, slow = lab.submit_many(2, gpus=1, **LOW)
    urgent = lab.submit(gpus=2, priority=5)
    lab.wait(10)
    lab.submit(gpus=1, max_wall_s=1)
    lab.finish(quick, requeue=True)
    assert running(lab.started) == [slow]
    lab.finish(slow, requeue=True)
    assert (running(lab.started), len(lab.preempted)) == ([urgent], 2)


def test_each_waiting_job_stops_one_and_no_more(lab):
    lab.host(cards=[24] * 4)
    lab.submit_many(4, gpus=1, **LOW)
    urgent = lab.submit_many(2, gpus=1, priority=5)
    for _ in range(5):
        lab.wait(10)
    assert len(lab.preempted) == 2
    lab.finish(*lab.preempted, requeue=True)
    assert running(urgent) == urgent


def test_a_resumed_job_is_left_in_peace_for_longer_each_time(lab):
    lab.host(cards=[24])
    victim, waits = lab.submit(gpus=1, **LOW), []
    for _ in range(3):
        urgent = lab.submit(gpus=1, priority=5)
        while not victim.live.stop:
            lab.wait(10)
        waits.append(lab.now - urgent.submitted_at)
        lab.finish(victim, requeue=True)
        lab.finish(urgent)
    assert waits == [10, 300, 600]


def test_a_victim_that_is_older_does_not_take_the_card_back(lab):
    lab.host(cards=[24])
    victim = lab.submit(gpus=1, **LOW)
    lab.wait(30 * 86400)
    urgent = lab.submit(gpus=1, priority=1)
    lab.wait(10)
    lab.finish(victim, requeue=True)
    assert running([victim, urgent]) == [urgent]


def test_a_job_at_its_cap_preempts_nothing():
    lab = Lab(owner_max_gpus={"ana": 1})
    lab.host(cards=[24, 24])
    lab.submit(gpus=1, **LOW)
    lab.submit_many(2, gpus=1, priority=5)
    lab.wait(60)
    assert not lab.preempted


def test_the_room_goes_back_if_the_job_is_cancelled_meanwhile(lab):
    lab.host(cards=[24])
    victim, urgent = lab.submit(gpus=1, **LOW), lab.submit(gpus=1, priority=5)
    lab.wait(10)
    lab.scheduler.dequeue([urgent])
    lab.finish(victim, requeue=True)
    assert victim.live


def test_preemption_is_no_way_past_a_higher_job_that_waits(lab):
    lab.host(cards=[24] * 3)
    lab.submit(gpus=1)
    lab.submit(gpus=1, **LOW)
    lab.submit(gpus=3, priority=9)
    lab.submit(gpus=2, priority=5)
    lab.wait(10)
    assert not lab.preempted
