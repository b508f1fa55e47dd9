import pytest

from gpudeck.models.worker import AttemptUsage, Partition
from gpudeck_broker.core.model import Adjustments
from tests.support.scheduler_harness import running


@pytest.fixture(autouse=True)
def partition(harness):
    limits = Partition(name="gpu", gpus_per_node=4, vram_gb=40, max_wall_s=7200, max_pending=2)
    harness.add_host("hpc", partition=limits)


def test_only_a_job_that_asks_goes_there(harness):
    job = harness.submit(gpus=1)
    assert "used only by jobs that are pinned to it or have --spill-after" in harness.wait_reason(
        job
    )
    assert harness.submit(gpus=4, host_pin="hpc").live.task.claim.gpus == 4


@pytest.mark.parametrize(
    ("resources", "code"),
    [({"gpus": 5}, "gpus"), ({"vram_gb": 80}, "vram"), ({"max_wall_s": 9000}, "time")],
)
def test_what_no_node_offers_is_a_permanent_obstacle(harness, resources, code):
    verdict = harness.verdict(harness.make_job(host_pin="hpc", **resources), "hpc")
    assert (verdict.verdict, [reason.code for reason in verdict.reasons]) == ("never", [code])


def test_only_a_few_are_left_pending_there(harness):
    jobs = harness.submit_many(4, gpus=4, cpus=64, host_pin="hpc")
    assert harness.wait_reason(jobs[2]) == "hpc already has 2 jobs pending in Slurm"
    jobs[0].live.started_at = harness.now
    harness.change_worker("hpc")
    harness.plan()
    assert running(jobs) == jobs[:3]


def test_a_spilled_job_still_prefers_our_own_hosts(harness):
    harness.add_host("a", [24])
    jobs = harness.make_jobs(2, gpus=1)
    for job in jobs:
        job.adjustments = Adjustments(spilled=True)
    harness.scheduler.enqueue(jobs)
    harness.plan()
    assert [job.live.task.host for job in jobs] == ["a", "hpc"]


def test_slurms_own_start_time_is_used(harness):
    harness.add_history(100, gpus=1)
    job = harness.submit(gpus=1, host_pin="hpc")
    job.live.usage, job.live.usage_at = AttemptUsage(key="", start_in_s=600), harness.now
    forecast = harness.forecast()
    assert (forecast.start_at(job), forecast.finish_at(job)) == (
        harness.now + 600,
        harness.now + 700,
    )
