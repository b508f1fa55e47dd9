import random
from collections import Counter

import pytest

from tests.support.scheduler_harness import SchedulerHarness, running


def test_an_owner_is_capped_and_others_use_the_rest():
    harness = SchedulerHarness(max_gpus_per_owner=2, owner_max_gpus={"ben": 3})
    harness.add_host(cards=[24] * 8)
    ana, ben = (harness.submit_many(5, gpus=1, owner=owner) for owner in ("ana", "ben"))
    assert (len(running(ana)), len(running(ben))) == (2, 3)
    assert harness.wait_reason(ana[2]) == "ana is at the cap of 2 GPUs"
    assert harness.submit().live
    harness.finish(ana[0])
    assert running(ana) == ana[1:3]


def test_a_project_is_capped_across_owners_in_any_case(harness):
    harness.add_host(cards=[24] * 4)
    harness.scheduler.configure(harness.policy, {"Vision": 2})
    jobs = [
        harness.submit(gpus=1, owner=name, project=name) for name in ("vision", "VISION", "Vision")
    ]
    assert running(jobs) == jobs[:2]
    harness.scheduler.configure(harness.policy, {})
    harness.plan()
    assert running(jobs) == jobs


def test_a_share_counts_as_its_part_of_a_card():
    harness = SchedulerHarness(max_gpus_per_owner=1)
    harness.add_host(cards=[24] * 4)
    assert len(running(harness.submit_many(9, vram_gb=6))) == 4


def test_a_job_above_the_cap_says_so_and_keeps_nobody_out():
    harness = SchedulerHarness(max_gpus_per_owner=2)
    harness.add_host(cards=[24] * 4)
    assert harness.wait_reason(harness.submit(gpus=4)) == "needs 4 GPUs, and ana has a cap of 2"
    assert harness.submit(gpus=1).live


def test_small_jobs_do_not_starve_a_large_one_under_the_same_cap():
    harness = SchedulerHarness(max_gpus_per_owner=2)
    harness.add_host(cards=[24] * 8)
    first, second = harness.submit_many(2, gpus=1)
    large, later = harness.submit(gpus=2), harness.submit(gpus=1)
    harness.finish(first)
    assert harness.wait_reason(later) == f"job {large.id} is first in line under the GPU cap"
    assert harness.submit(gpus=1, owner="ben").live
    harness.finish(second)
    assert running([large, later]) == [large]


def test_an_array_runs_at_most_max_parallel(harness):
    harness.add_host()
    jobs = harness.submit_many(5, max_parallel=2)
    assert harness.wait_reason(jobs[2]) == "its array runs at most 2 at a time"
    assert len(running(harness.submit_many(5, max_parallel=3))) == 3
    harness.finish(jobs[1])
    assert running(jobs) == [jobs[0], jobs[2]]


@pytest.fixture(params=["owner", "project"])
def capped(request):
    """Make a harness where ana's jobs in the project `vision` are under a cap of either kind."""

    def capped(gpus, **hosts):
        harness = SchedulerHarness(owner_max_gpus={"ana": gpus} if request.param == "owner" else {})
        harness.scheduler.configure(
            harness.policy, {"vision": gpus} if request.param == "project" else {}
        )
        for name, cards in hosts.items():
            harness.add_host(name, [24] * cards)
        return harness

    return capped


@pytest.mark.parametrize("resources", [{"gpus": 1}, {"vram_gb": 20}])
def test_a_stream_of_shares_does_not_starve_an_urgent_job_under_a_cap(capped, resources):
    harness = capped(1, a=4)
    shares = harness.submit_many(20, vram_gb=6, project="vision")
    urgent = harness.submit(priority=100, project="vision", **resources)
    for job in running(shares):
        harness.finish(job)
    assert harness.started[4:] == [urgent]


@pytest.mark.parametrize("cards", [1, 4])
def test_a_preemptible_job_that_fills_the_cap_is_preempted(capped, cards):
    harness = capped(1, a=cards, b=1)
    bystander = harness.submit(gpus=1, owner="ben", preemptible=True, priority=-5)
    victim = harness.submit(gpus=1, project="vision", preemptible=True)
    urgent = harness.submit(gpus=1, project="vision", priority=5)
    for _ in range(3):
        harness.wait(10)
    assert harness.preempted == [victim]
    harness.finish(victim, requeue=True)
    assert running([bystander, victim, urgent]) == [bystander, urgent]


def test_victims_are_found_for_both_the_cap_and_the_host(capped):
    harness = capped(2, a=2, b=2)
    own = harness.submit_many(2, gpus=1, project="vision", preemptible=True, host_pin="b")
    other = harness.submit(gpus=2, owner="ben", preemptible=True)
    urgent = harness.submit(gpus=1, project="vision", priority=5, host_pin="a")
    harness.wait(10)
    first, second = harness.preempted
    assert (first, second in own) == (other, True)
    harness.finish(second, requeue=True)
    harness.wait(10)
    harness.finish(first, requeue=True)
    assert (running(harness.preempted), bool(urgent.live)) == ([], True)


def test_nothing_is_preempted_if_the_cap_would_still_be_full(capped):
    harness = capped(2, a=4)
    harness.submit(gpus=1, project="vision")
    harness.submit(gpus=1, project="vision", preemptible=True)
    harness.submit(gpus=2, project="vision", priority=5)
    harness.submit(gpus=1, project="vision", priority=3)
    harness.wait(10)
    assert harness.preempted == []


def test_cards_that_are_shared_with_no_vram_count_in_full(capped):
    harness = capped(1, a=4)
    wide = harness.submit(gpus=4, exclusive=False, project="vision")
    assert harness.wait_reason(wide).startswith("needs 4 GPUs, and ")
    assert harness.verdict(wide).verdict == "never"
    assert len(running(harness.submit_many(3, gpus=1, exclusive=False, project="vision"))) == 1


def test_a_capped_job_reserves_the_host_where_the_jobs_under_its_cap_run(capped):
    harness = capped(4, a=4)
    own = harness.submit_many(4, gpus=1, project="vision")
    wide = harness.submit(gpus=4, project="vision", priority=5)
    harness.submit_many(9, gpus=1, owner="ben")
    for job in own:
        harness.finish(job)
    assert running(harness.started) == [wide]


def test_a_job_that_reserves_a_host_keeps_its_part_of_the_cap(capped):
    harness = capped(4, a=4, b=2)
    other = harness.submit(gpus=4, owner="ben", max_wall_s=3600)
    wide = harness.submit(gpus=4, project="vision", priority=5)
    long = harness.submit(gpus=1, project="vision")
    short = harness.submit(gpus=1, project="vision", max_wall_s=60)
    assert running([long, short]) == [short]
    assert harness.wait_reason(long) == f"job {wide.id} is first in line under the GPU cap"
    harness.finish(short, other)
    assert wide.live


def test_a_job_that_waits_for_its_cap_keeps_no_other_host_idle(capped):
    harness = capped(2, a=2, b=2)
    harness.submit(gpus=2, project="vision", host_pin="a")
    harness.submit(gpus=1, owner="ben", max_wall_s=60)
    harness.submit(gpus=2, project="vision", priority=5)
    assert harness.submit(gpus=1, owner="ben").live


def test_a_share_goes_to_larger_cards_if_only_those_keep_it_under_the_cap(capped):
    harness = capped(1, a=2)
    harness.add_host("b", [80, 80])
    assert (
        harness.submit(gpus=2, exclusive=False, vram_gb=20, project="vision").live.task.host == "b"
    )


@pytest.mark.parametrize("seed", range(10))
def test_under_random_load_the_caps_hold_and_every_job_runs(seed):
    chance, harness = (
        random.Random(seed),
        SchedulerHarness(max_gpus_per_owner=3, preempt_shield_s=0),
    )
    harness.scheduler.configure(harness.policy, {"vision": 2})
    harness.add_host("a", [24] * 4)
    harness.add_host("b", [48] * 2)
    sizes = [{}, {"gpus": 1}, {"gpus": 2}, {"vram_gb": 6}, {"vram_gb": 20}, {"vram_gb": 40}]
    for step in range(400):
        if step < 80:
            harness.submit(
                owner=chance.choice(["ana", "ben"]),
                project=chance.choice(["vision", None]),
                priority=chance.randrange(3),
                preemptible=chance.random() < 0.5,
                max_wall_s=chance.choice([None, 60, 600]),
                **chance.choice(sizes),
            )
        harness.wait(7)
        live = list(dict.fromkeys(running(harness.started)))
        held = Counter()
        for job in live:
            held[job.spec.owner] += job.live.task.gpu_share
            held[job.spec.request.project] += job.live.task.gpu_share
        assert max(held["ana"], held["ben"], held["vision"] + 1) < 3.001
        if live and chance.random() < 0.6:
            job = min(live, key=lambda job: (not job.live.stop, chance.random()))
            harness.finish(job, requeue=bool(job.live.stop))
    assert len(set(harness.started)) == 80
    assert harness.preempted
