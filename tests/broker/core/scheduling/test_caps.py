import random
from collections import Counter

import pytest

from tests.support.lab import Lab, running


def test_an_owner_is_capped_and_others_use_the_rest():
    lab = Lab(max_gpus_per_owner=2, owner_max_gpus={"ben": 3})
    lab.host(cards=[24] * 8)
    ana, ben = (lab.submit_many(5, gpus=1, owner=owner) for owner in ("ana", "ben"))
    assert (len(running(ana)), len(running(ben))) == (2, 3)
    assert lab.why(ana[2]) == "ana is at the cap of 2 GPUs"
    assert lab.submit().live
    lab.finish(ana[0])
    assert running(ana) == ana[1:3]


def test_a_project_is_capped_across_owners_in_any_case(lab):
    lab.host(cards=[24] * 4)
    lab.scheduler.configure(lab.policy, {"Vision": 2})
    jobs = [lab.submit(gpus=1, owner=name, project=name) for name in ("vision", "VISION", "Vision")]
    assert running(jobs) == jobs[:2]
    lab.scheduler.configure(lab.policy, {})
    lab.plan()
    assert running(jobs) == jobs


def test_a_share_counts_as_its_part_of_a_card():
    lab = Lab(max_gpus_per_owner=1)
    lab.host(cards=[24] * 4)
    assert len(running(lab.submit_many(9, vram_gb=6))) == 4


def test_a_job_above_the_cap_says_so_and_keeps_nobody_out():
    lab = Lab(max_gpus_per_owner=2)
    lab.host(cards=[24] * 4)
    assert lab.why(lab.submit(gpus=4)) == "needs 4 GPUs, and ana has a cap of 2"
    assert lab.submit(gpus=1).live


def test_small_jobs_do_not_starve_a_large_one_under_the_same_cap():
    lab = Lab(max_gpus_per_owner=2)
    lab.host(cards=[24] * 8)
    first, second = lab.submit_many(2, gpus=1)
    large, later = lab.submit(gpus=2), lab.submit(gpus=1)
    lab.finish(first)
    assert lab.why(later) == f"job {large.id} is first in line under the GPU cap"
    assert lab.submit(gpus=1, owner="ben").live
    lab.finish(second)
    assert running([large, later]) == [large]


def test_an_array_runs_at_most_max_parallel(lab):
    lab.host()
    jobs = lab.submit_many(5, max_parallel=2)
    assert lab.why(jobs[2]) == "its array runs at most 2 at a time"
    assert len(running(lab.submit_many(5, max_parallel=3))) == 3
    lab.finish(jobs[1])
    assert running(jobs) == [jobs[0], jobs[2]]


@pytest.fixture(params=["owner", "project"])
def capped(request):
    """Makes a lab where ana's jobs in the project `vision` are under a cap of either kind."""

    def capped(gpus, **hosts):
        lab = Lab(owner_max_gpus={"ana": gpus} if request.param == "owner" else {})
        lab.scheduler.configure(lab.policy, {"vision": gpus} if request.param == "project" else {})
        for name, cards in hosts.items():
            lab.host(name, [24] * cards)
        return lab

    return capped


@pytest.mark.parametrize("asks", [{"gpus": 1}, {"vram_gb": 20}])
def test_a_stream_of_shares_does_not_starve_an_urgent_job_under_a_cap(capped, asks):
    lab = capped(1, a=4)
    shares = lab.submit_many(20, vram_gb=6, project="vision")
    urgent = lab.submit(priority=100, project="vision", **asks)
    for job in running(shares):
        lab.finish(job)
    assert lab.started[4:] == [urgent]


@pytest.mark.parametrize("cards", [1, 4])
def test_a_preemptible_job_that_fills_the_cap_is_preempted(capped, cards):
    lab = capped(1, a=cards, b=1)
    bystander = lab.submit(gpus=1, owner="ben", preemptible=True, priority=-5)
    victim = lab.submit(gpus=1, project="vision", preemptible=True)
    urgent = lab.submit(gpus=1, project="vision", priority=5)
    for _ in range(3):
        lab.wait(10)
    assert lab.preempted == [victim]
    lab.finish(victim, requeue=True)
    assert running([bystander, victim, urgent]) == [bystander, urgent]


def test_victims_are_found_for_both_the_cap_and_the_host(capped):
    lab = capped(2, a=2, b=2)
    own = lab.submit_many(2, gpus=1, project="vision", preemptible=True, host_pin="b")
    other = lab.submit(gpus=2, owner="ben", preemptible=True)
    urgent = lab.submit(gpus=1, project="vision", priority=5, host_pin="a")
    lab.wait(10)
    first, second = lab.preempted
    assert (first, second in own) == (other, True)
    lab.finish(second, requeue=True)
    lab.wait(10)
    lab.finish(first, requeue=True)
    assert (running(lab.preempted), bool(urgent.live)) == ([], True)


def test_nothing_is_preempted_if_the_cap_would_still_be_full(capped):
    lab = capped(2, a=4)
    lab.submit(gpus=1, project="vision")
    lab.submit(gpus=1, project="vision", preemptible=True)
    lab.submit(gpus=2, project="vision", priority=5)
    lab.submit(gpus=1, project="vision", priority=3)
    lab.wait(10)
    assert lab.preempted == []


def test_cards_that_are_shared_with_no_vram_count_in_full(capped):
    lab = capped(1, a=4)
    wide = lab.submit(gpus=4, exclusive=False, project="vision")
    assert lab.why(wide).startswith("needs 4 GPUs, and ")
    assert lab.verdict(wide).verdict == "never"
    assert len(running(lab.submit_many(3, gpus=1, exclusive=False, project="vision"))) == 1


def test_a_capped_job_reserves_the_host_where_the_jobs_under_its_cap_run(capped):
    lab = capped(4, a=4)
    own = lab.submit_many(4, gpus=1, project="vision")
    wide = lab.submit(gpus=4, project="vision", priority=5)
    lab.submit_many(9, gpus=1, owner="ben")
    for job in own:
        lab.finish(job)
    assert running(lab.started) == [wide]


def test_a_job_that_reserves_a_host_keeps_its_part_of_the_cap(capped):
    lab = capped(4, a=4, b=2)
    other = lab.submit(gpus=4, owner="ben", max_wall_s=3600)
    wide = lab.submit(gpus=4, project="vision", priority=5)
    long = lab.submit(gpus=1, project="vision")
    short = lab.submit(gpus=1, project="vision", max_wall_s=60)
    assert running([long, short]) == [short]
    assert lab.why(long) == f"job {wide.id} is first in line under the GPU cap"
    lab.finish(short, other)
    assert wide.live


def test_a_job_that_waits_for_its_cap_keeps_no_other_host_idle(capped):
    lab = capped(2, a=2, b=2)
    lab.submit(gpus=2, project="vision", host_pin="a")
    lab.submit(gpus=1, owner="ben", max_wall_s=60)
    lab.submit(gpus=2, project="vision", priority=5)
    assert lab.submit(gpus=1, owner="ben").live


def test_a_share_goes_to_larger_cards_if_only_those_keep_it_under_the_cap(capped):
    lab = capped(1, a=2)
    lab.host("b", [80, 80])
    assert lab.submit(gpus=2, exclusive=False, vram_gb=20, project="vision").live.task.host == "b"


@pytest.mark.parametrize("seed", range(10))
def test_under_random_load_the_caps_hold_and_every_job_runs(seed):
    chance, lab = random.Random(seed), Lab(max_gpus_per_owner=3, preempt_shield_s=0)
    lab.scheduler.configure(lab.policy, {"vision": 2})
    lab.host("a", [24] * 4)
    lab.host("b", [48] * 2)
    sizes = [{}, {"gpus": 1}, {"gpus": 2}, {"vram_gb": 6}, {"vram_gb": 20}, {"vram_gb": 40}]
    for step in range(400):
        if step < 80:
            lab.submit(
                owner=chance.choice(["ana", "ben"]),
                project=chance.choice(["vision", None]),
                priority=chance.randrange(3),
                preemptible=chance.random() < 0.5,
                max_wall_s=chance.choice([None, 60, 600]),
                **chance.choice(sizes),
            )
        lab.wait(7)
        live = list(dict.fromkeys(running(lab.started)))
        held = Counter()
        for job in live:
            held[job.spec.owner] += job.live.task.gpu_share
            held[job.spec.request.project] += job.live.task.gpu_share
        assert max(held["ana"], held["ben"], held["vision"] + 1) < 3.001
        if live and chance.random() < 0.6:
            job = min(live, key=lambda job: (not job.live.stop, chance.random()))
            lab.finish(job, requeue=bool(job.live.stop))
    assert len(set(lab.started)) == 80
    assert lab.preempted
