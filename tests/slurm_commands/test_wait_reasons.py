"""squeue's word for each wait reason, taken from the phrase that the scheduler really gives."""

from datetime import UTC, datetime

import pytest

from gpudeck_slurm.records import reason_for_phrase
from tests.support.scheduler_harness import SchedulerHarness
from tests.support.simulator import CoreSimulator


@pytest.fixture
def sim():
    sim = CoreSimulator()
    sim.add_host(cards=[24, 24], cpus=2)
    return sim


def reason(scheduler, job):
    return reason_for_phrase(scheduler.wait_reason(job))


def test_parents(sim):
    parents = sim.submit_all(count=5, hold=True)
    ids, array = [job.id for job in parents], f"A{parents[0].array_id}"
    for depends_on in (ids[:1], ids, [array], [ids[0], array]):
        assert reason(sim, sim.submit(depends_on=depends_on)) == "Dependency"


def test_delays(sim):
    later = datetime.fromtimestamp(sim.now + 3600, UTC)
    assert reason(sim, sim.submit(not_before=later)) == "BeginTime"
    retried = sim.submit(max_retries=1, retry_delay_s=60)
    sim.end(retried, 1)
    assert reason(sim, retried) == "BeginTime"


def test_an_arrays_own_limits(sim):
    failing = sim.submit_all(count=20, max_failures=2, max_retries=1, retry_delay_s=60)
    sim.end(failing[0], 1)
    sim.end(failing[1], 1)
    assert reason(sim, failing[-1]) == "JobArrayTaskLimit"
    assert reason(sim, sim.submit_all(count=2, max_parallel=1)[-1]) == "JobArrayTaskLimit"


def test_gpu_caps():
    harness = SchedulerHarness(max_gpus_per_owner=2)
    harness.add_host(cards=[24] * 8)
    first, _ = harness.submit_many(2, gpus=1)
    waiting = [harness.submit(gpus=gpus) for gpus in (2, 1, 4)]
    harness.finish(first)
    assert len({harness.wait_reason(job) for job in waiting}) == 3
    assert {reason(harness, job) for job in waiting} == {"AssocGrpGRES"}


def test_the_order_of_the_queue(sim):
    assert [reason(sim, job) for job in sim.queue(count=2, gpus=1)] == ["None", "Priority"]


def test_a_reservation(sim):
    sim.submit(gpus=1, max_wall_s=3600)
    wide, long = sim.submit(gpus=2), sim.submit(gpus=1, max_wall_s=7200)
    assert (reason(sim, wide), reason(sim, long)) == ("Resources", "Priority")


@pytest.mark.parametrize("host", ["A100", "gpu-cap"])
def test_a_hosts_name_is_not_taken_for_a_reason(host):
    sim = CoreSimulator()
    sim.add_host(host, cards=[24])
    job = sim.submit(gpus=1, max_retries=1, retry_delay_s=60)
    sim.end(job, 1, checkpointed=True)
    sim.submit(gpus=1)
    sim.wait(60)
    assert host in sim.wait_reason(job)
    assert reason(sim, job) == "Resources"
