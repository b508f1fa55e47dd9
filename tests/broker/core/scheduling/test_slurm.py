import pytest

from gpudeck.models.worker import AttemptUsage, Partition
from gpudeck_broker.core.model import Adjustments
from tests.support.lab import running


@pytest.fixture(autouse=True)
def partition(lab):
    limits = Partition(name="gpu", gpus_per_node=4, vram_gb=40, max_wall_s=7200, max_pending=2)
    lab.host("hpc", partition=limits)


def test_only_a_job_that_asks_goes_there(lab):
    job = lab.submit(gpus=1)
    assert "takes only jobs that are pinned to it or allowed to spill" in lab.why(job)
    assert lab.submit(gpus=4, host_pin="hpc").live.task.claim.gpus == 4


@pytest.mark.parametrize(
    ("asks", "code"),
    [({"gpus": 5}, "gpus"), ({"vram_gb": 80}, "vram"), ({"max_wall_s": 9000}, "time")],
)
def test_what_no_node_offers_is_never(lab, asks, code):
    verdict = lab.verdict(lab.job(host_pin="hpc", **asks), "hpc")
    assert (verdict.verdict, [reason.code for reason in verdict.reasons]) == ("never", [code])


def test_only_a_few_are_left_pending_there(lab):
    jobs = lab.submit_many(4, gpus=4, cpus=64, host_pin="hpc")
    assert lab.why(jobs[2]) == "hpc already has 2 jobs pending in Slurm"
    jobs[0].live.started_at = lab.now
    lab.change("hpc")
    lab.plan()
    assert running(jobs) == jobs[:3]


def test_a_spilled_job_still_prefers_home(lab):
    lab.host("a", [24])
    jobs = lab.jobs(2, gpus=1)
    for job in jobs:
        job.adjustments = Adjustments(spilled=True)
    lab.scheduler.enqueue(jobs)
    lab.plan()
    assert [job.live.task.host for job in jobs] == ["a", "hpc"]


def test_slurms_own_start_time_is_used(lab):
    lab.teach(100, gpus=1)
    job = lab.submit(gpus=1, host_pin="hpc")
    job.live.usage, job.live.usage_at = AttemptUsage(key="", start_in_s=600), lab.now
    forecast = lab.forecast()
    assert (forecast.start_at(job), forecast.finish_at(job)) == (lab.now + 600, lab.now + 700)
