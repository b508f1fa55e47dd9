"""Reclaim: which idle jobs to stop so that a waiting job can start.

Unlike preemption it ignores priority and `preemptible`. Like preemption it stops a job only if
`fit` says that the waiting job then starts, and stops no more jobs than that takes. The
waiting job must be allowed on the cards, and a borrower never stops the holder of a booking.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.core.scheduler.capacity import Allocation, HostCapacity
from gpudeck_broker.core.scheduler.fit import fit
from gpudeck_broker.core.scheduler.host_groups import select_hosts
from gpudeck_broker.core.scheduler.preemption import unavoidable_victims
from gpudeck_broker.core.scheduler.queue import SubqueueKey
from gpudeck_broker.core.scheduler.reservations import (
    Reservation,
    choose_hosts_to_reserve,
    host_after_preemption,
    reserve,
)
from gpudeck_broker.core.scheduler.state import SchedulerState, cap_scopes_of, gpus_freed_by
from gpudeck_broker.core.scheduler.timeline import terms_after_stopping

_MAX_SEARCHES = 32
_MAX_RESERVATIONS = 4


class Reclaim(NamedTuple):
    """The idle attempts to stop, and the job that then starts on `hosts`."""

    job: Job
    hosts: tuple[str, ...]
    victims: list[Attempt]


def find_reclaim(
    state: SchedulerState, idle_s: Mapping[Attempt, float], now: float
) -> Reclaim | None:
    """Return the first waiting job, by rank, that some of the idle attempts keep from starting.

    `idle_s` has the attempts that may be stopped, each with its time of idleness. A job that would
    delay a blocked one of better rank is passed over, as in backfill, except in its holder's
    booking. Nothing is changed.
    """
    search = _Search(state, idle_s, now)
    subqueues = state.ranking(now).in_order(state.queue.subqueues())
    reservations: dict[str, Reservation] = {}
    blocked_jobs = 0
    for subqueue in subqueues[:_MAX_SEARCHES]:
        key = subqueue.key
        waiting = (each.job for each in subqueue.entries if each.job not in state.nominated_hosts)
        job = next(waiting, None)
        if job is None or not caps_may_allow(state, key, job):
            continue
        runtime = state.runtimes.expected_runtime(job, now)
        kept = {host for host, each in reservations.items() if not each.allows_backfill(runtime)}
        if key.terms:
            kept -= state.availability.hosts_held_now(key.terms.party)
        reclaim = search.reclaim_for(job, key, kept)
        if reclaim:
            return reclaim
        if blocked_jobs < _MAX_RESERVATIONS and not state.blocking_cap(key):
            blocked_jobs += 1
            choice = choose_hosts_to_reserve(state, job, key.demand, now, reservations)
            for reservation in reserve(state, job, key.demand, choice.hosts, now) if choice else ():
                reservations[reservation.host] = reservation
    return None


def caps_may_allow(state: SchedulerState, key: SubqueueKey, job: Job) -> bool:
    """Whether no cap rules a job out. Under a cap, hosts are cleared for one job at a time."""
    cap = state.blocking_cap(key)
    if cap and not cap.limits_gpus:
        return False
    if not key.max_parallel and state.lowest_gpu_cap(key) is None:
        return True
    scopes = set(cap_scopes_of(job))
    return not any(scopes.intersection(cap_scopes_of(other)) for other in state.nominated_hosts)


class _Search:
    """The hosts where room is coming or could be made, prepared once for all waiting jobs."""

    def __init__(self, state: SchedulerState, idle_s: Mapping[Attempt, float], now: float) -> None:
        self._state = state
        self._now = now
        self._without_idle: dict[str, HostCapacity] = {}
        self._idle: dict[str, list[Allocation]] = {}
        """By host, the longest idle last, since the first are the first to be spared."""
        self._idle_s = {
            allocation: idle_s[allocation.attempt]
            for host in {attempt.task.host for attempt in idle_s}
            for allocation in state.fleet.capacities[host].allocations
            if allocation.attempt and allocation.attempt in idle_s
        }
        for host, current in state.fleet.capacities.items():
            if any(each.stopping or each in self._idle_s for each in current.allocations):
                capacity = host_after_preemption(state, host, now).capacity
                idle = [each for each in capacity.allocations if each in self._idle_s]
                for allocation in idle:
                    capacity.remove(allocation)
                self._without_idle[host] = capacity
                self._idle[host] = sorted(idle, key=self._idle_s.__getitem__)

    def reclaim_for(self, job: Job, key: SubqueueKey, excluded: Collection[str]) -> Reclaim | None:
        """Choose the hosts that take the fewest stops. None if the job needs none, or more."""
        state = self._state
        victims = self._victims_by_host(key)

        def cost(host: str) -> tuple[int, float, str]:
            longest_s = max(map(self._idle_s.__getitem__, victims[host]), default=0)
            return len(victims[host]), -longest_s, host

        cheapest_first = sorted(victims.keys() - excluded, key=cost)
        hosts = select_hosts(
            key.demand.shape, (state.fleet.capacities[host].inventory for host in cheapest_first)
        )
        chosen = [allocation for host in hosts or () for allocation in victims[host]]
        if not hosts or not chosen:
            return None
        gpus = state.fleet.gpu_range(key.demand).most
        if gpus and state.caps_exceeded_after(key, gpus, gpus_freed_by(chosen)):
            return None
        return Reclaim(job, hosts, [each.attempt for each in chosen if each.attempt])

    def _victims_by_host(self, key: SubqueueKey) -> dict[str, list[Allocation]]:
        """Return the idle allocations that must go, for each host where a job could then start."""
        state, demand, terms = self._state, key.demand, key.terms
        with_room = state.candidates(demand, terms, self._now)
        victims: dict[str, list[Allocation]] = {
            host: [] for host in with_room if host not in self._without_idle
        }
        for host, without_idle in self._without_idle.items():
            capacity = state.availability.open_to(
                without_idle, terms_after_stopping(self._idle[host], terms), self._now
            ).copy()
            stoppable = []
            for allocation in self._idle[host]:
                if state.availability.protects(host, allocation, terms):
                    capacity.add(allocation)
                else:
                    stoppable.append(allocation)
            if fit(demand, capacity):
                victims[host] = unavoidable_victims(demand, capacity, stoppable)
        return victims
