"""The cached answers about a large fleet are those of asking each host in turn."""

import gc

import pytest

from gpudeck_broker.core.scheduler.fit import fit, permanent_obstacles
from gpudeck_broker.core.scheduler.queue import subqueue_key
from tests.support.random_queue import RandomQueue


def large_lab(seed):
    lab = RandomQueue(seed)
    for number in range(20):
        lab.add_host(f"more{number}")
    return lab


def assert_candidates_are_true(hosts, demand):
    fits = {host: fit(demand, capacity) for host, capacity in hosts.items()}
    assert hosts.candidates(demand) == {host: each for host, each in fits.items() if each}


@pytest.mark.parametrize("seed", [0, 2])
def test_candidates_and_eligible_hosts_match_a_plain_search(seed):
    lab = large_lab(seed)
    fleet = lab.scheduler._state.fleet
    demands = [subqueue_key(job).demand for job in lab.jobs]
    for number in range(12):
        # A copy draws on the original's cache, which has moved on by the time that it is asked.
        earlier = fleet.copy()
        lab.step()
        lab.drain()
        lab.add_host(f"late{number}")
        for demand in lab.rng.sample(demands, 12):
            for each in (fleet, earlier):
                assert_candidates_are_true(each.capacities, demand)
                assert_candidates_are_true(each.when_empty, demand)
            if demand.shape.nodes == 1:
                assert fleet.eligible_hosts(demand) == sorted(
                    host
                    for host, capacity in fleet.capacities.items()
                    if not any(permanent_obstacles(demand, capacity.inventory))
                )


@pytest.mark.parametrize("min_subqueues", [0, 1000], ids=["indexed", "plain"])
def test_passes_and_forecasts_leave_no_cycles_for_the_collector(min_subqueues):
    lab = RandomQueue(7)
    lab.has_bookings, lab.scheduler._index.min_subqueues = True, min_subqueues
    lab.book()
    gc.collect()
    gc.disable()
    try:
        for _ in range(10):
            lab.step()
        lab.harness.forecast()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        modules = {type(each).__module__ for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
    assert not [name for name in modules if name.startswith("gpudeck_broker.core.scheduler")]
