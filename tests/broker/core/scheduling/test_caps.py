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
