"""The slow passes of a long queue are spaced out and cut short, and still do all their work."""

import asyncio
from itertools import count

import pytest

from gpudeck.models.agent import End
from gpudeck_broker.core import lifecycle
from gpudeck_broker.service.pass_pacing import LONG_QUEUE, PassPacer
from tests.support.simulator import CoreSimulator


@pytest.fixture
def sim():
    sim = CoreSimulator()
    sim.add_host("a", [24], cpus=41)
    return sim


def pacer_with(seconds_per_look):
    """Return a pacer whose CPU clock moves whenever it is read, and the event of a due pass."""
    due = asyncio.Event()
    return PassPacer(due.set, count(step=seconds_per_look).__next__), due


async def run_due_pass(pacer, due, cluster):
    await asyncio.wait_for(due.wait(), 10)
    due.clear()
    assert pacer.try_pass(cluster)


async def test_a_short_queue_is_scheduled_at_once_however_slow_its_passes(sim):
    pacer, _ = pacer_with(1)
    sim.queue(count=LONG_QUEUE)
    assert pacer.try_pass(sim.cluster) and len(sim.cluster.attempts) == 41
    assert pacer.try_pass(sim.cluster)


@pytest.mark.parametrize(("pass_s", "is_put_off"), [(0.005, False), (0.02, True)])
async def test_only_a_slow_pass_puts_off_the_next(sim, pass_s, is_put_off):
    sim.submit(count=LONG_QUEUE + 1)
    pacer, due = pacer_with(pass_s)
    assert pacer.try_pass(sim.cluster)
    assert pacer.try_pass(sim.cluster) != is_put_off
    if is_put_off:
        await run_due_pass(pacer, due, sim.cluster)
    assert not pacer.is_pass_owed


async def test_a_pass_that_runs_out_of_time_is_carried_on_by_later_ones(sim):
    jobs = sim.queue(count=LONG_QUEUE + 1)
    pacer, due = pacer_with(0.002)
    pacer.try_pass(sim.cluster)
    assert 0 < len(sim.cluster.attempts) < 20
    while pacer.is_pass_owed:
        await run_due_pass(pacer, due, sim.cluster)
    assert [job for job in jobs if job.live] == jobs[:41]


async def test_preemption_happens_even_if_every_pass_has_many_jobs_to_start(sim):
    victim = sim.submit(gpus=1, preemptible=True)
    sim.add_host("b", cpus=20)
    sim.queue(count=2 * LONG_QUEUE, host_pin="b")
    sim.queue(gpus=1, priority_delta=10, owner="ben")
    sim.cluster.now += 3600
    pacer, due = pacer_with(0.002)
    pacer.try_pass(sim.cluster)
    assert not victim.live.stop
    for _ in range(30):
        for attempt in list(sim.cluster.workers["b"].attempts.values()):
            lifecycle.end_attempt(sim.cluster, attempt, End(exit_code=0))
        await run_due_pass(pacer, due, sim.cluster)
        if not pacer.is_pass_owed:
            break
    assert victim.live.stop == "preempted"
