"""Reservations: the hosts that a blocked job waits for, and what others may use of them meanwhile.

A reservation takes nothing from a host. It only keeps lower-ranked jobs out, and each pass makes
its reservations afresh in order of rank. So two multi-node jobs can never each hold a part of what
the other needs.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from heapq import nsmallest
from math import inf
from typing import NamedTuple, Self

from gpudeck_broker.core.model import Job, Shape
from gpudeck_broker.core.scheduler.capacity import Allocation, HostCapacity
from gpudeck_broker.core.scheduler.fit import Candidate, Demand, allocation_at, fit
from gpudeck_broker.core.scheduler.host_groups import by_network, select_hosts
from gpudeck_broker.core.scheduler.queue import queue_entry
from gpudeck_broker.core.scheduler.runtime_estimates import ExpectedRuntime
from gpudeck_broker.core.scheduler.state import ReservedHosts, SchedulerState
from gpudeck_broker.core.scheduler.timeline import Terms

# These bounds keep the cost of choosing hosts independent of the size of the fleet.
_HOSTS_COMPARED = 6
_HOST_CHOICE_TTL_S = 60
# After this long a wait, a blocked job takes no more chances on backfilled jobs that may overrun.
_OPTIMISTIC_BACKFILL_S = 86400
# A job of unknown run time is counted on to last at least this fraction of its age again.
_UNKNOWN_TIME_LEFT_FRACTION = 0.25


class BackfillDeadlines(NamedTuple):
    """By when a job must end to be backfilled, for each measure of its run time.

    To meet one of them is enough. The deadline is minus infinity for a measure that will not do.
    """

    by_mean: float = -inf
    by_longest: float = -inf
    by_limit: float = -inf


class Reservation:
    """A blocked job's claim on a host, and what other jobs may use of that host meanwhile.

    A reservation caches its answers, so it holds for one state of the host. Use `refreshed` after
    a start there.

    A multi-node job has one on each of its hosts, made by `reserve`.
    """

    def __init__(
        self,
        state: SchedulerState,
        job: Job,
        demand: Demand,
        host: str,
        now: float,
    ) -> None:
        self.job = job
        self.demand = demand
        self.host = host
        self._state = state
        self._now = now
        self._wait = _WaitForHost(state, job, demand, host, now)
        self._group: Sequence[_WaitForHost] = ()
        """For a multi-node job, what it waits for on each of its hosts."""

    def refreshed(self) -> Self:
        """Return the same reservation for the host's present state."""
        fresh = type(self)(self._state, self.job, self.demand, self.host, self._now)
        fresh._group = self._group
        return fresh

    def allows_backfill(self, runtime: ExpectedRuntime) -> bool:
        """Whether a job with that run time should end before the blocked job can start."""
        if runtime.mean_s == inf:
            return False
        now, deadlines = self._now, self.deadlines
        return (
            now + runtime.mean_s <= deadlines.by_mean
            or now + runtime.longest_s <= deadlines.by_longest
            or now + runtime.limit_s <= deadlines.by_limit
        )

    @cached_property
    def deadlines(self) -> BackfillDeadlines:
        """By when a backfilled job must end.

        A mean run time is good enough only while jobs from before the reservation remain.
        Otherwise each backfilled job that overran would be cover for the next, with no end. After
        that, or after a long wait, even the job's longest run time must end in time.

        A multi-node job starts when the last of its hosts is free, so the others can be used until
        then. An overrun would keep all of them idle, so there only a time limit will do.

        Nothing is backfilled where CPUs are given out ahead of time (see `prefetch`). Some job
        there has always yet to start, and would be cover for the next.
        """
        allocations = self._state.fleet.capacities[self.host].allocations
        is_prefetching = any(each.attempt and each.attempt.is_about_to_end for each in allocations)
        if is_prefetching or self._wait.earliest_fit is None:
            return BackfillDeadlines()
        if self._group:
            return BackfillDeadlines(by_limit=max(each.end_of_earlier_jobs for each in self._group))
        optimistic = self._now - queue_entry(self.job).ready_at < _OPTIMISTIC_BACKFILL_S
        by_mean = self._wait.end_of_earlier_jobs if optimistic else -inf
        return BackfillDeadlines(by_mean, by_longest=self._wait.earliest_fit.time)

    @cached_property
    def spare_capacity(self) -> HostCapacity:
        """What is free on the host now and will not be needed by the blocked job."""
        capacity = self._state.fleet.capacities[self.host]
        earliest = self._wait.earliest_fit
        if earliest is None:
            return capacity
        allocation = self._allocation_at(earliest.candidate, capacity)
        return capacity.intersection(earliest.capacity.add(allocation))

    @property
    def blocking_allocations(self) -> list[Allocation]:
        """What must end on the host before the blocked job can start."""
        return list(self._wait.earliest_fit.ends) if self._wait.earliest_fit else []

    def could_share_host_with(self, demand: Demand) -> bool:
        """Whether the blocked job and another could run on the host at once."""
        capacity = HostCapacity.empty(self._state.fleet.capacities[self.host].inventory)
        candidate = fit(self.demand, capacity)
        if candidate:
            capacity.add(self._allocation_at(candidate, capacity))
        return fit(demand, capacity) is not None

    def _allocation_at(self, candidate: Candidate, capacity: HostCapacity) -> Allocation:
        return allocation_at(candidate, capacity.inventory, self.demand.shape, self.job, self._now)


class _WaitForHost:
    """What a blocked job waits for on one host. Each answer is worked out when first needed."""

    def __init__(
        self, state: SchedulerState, job: Job, demand: Demand, host: str, now: float
    ) -> None:
        self._state = state
        self._job = job
        self._demand = demand
        self._host = host
        self._now = now

    @cached_property
    def earliest_fit(self) -> EarliestFit | None:
        """When the job fits at the latest, if nothing else starts on the host."""
        capacity = self._state.fleet.capacities[self._host]
        terms = self._state.terms_of(self._job)
        return _earliest_fit_on(self._state, self._demand, terms, capacity, self._now, latest=True)

    @cached_property
    def end_of_earlier_jobs(self) -> float:
        """When the last blocking job that predates the reservation should end."""
        choice = self._state.reserved_hosts.get(self._job)
        reserved_at = choice.first_reserved_at if choice else self._now
        ends = self.earliest_fit.ends if self.earliest_fit else {}
        earlier = (end for allocation, end in ends.items() if allocation.assigned_at < reserved_at)
        return max(earlier, default=-inf)


def reserve(
    state: SchedulerState, job: Job, demand: Demand, hosts: Sequence[str], now: float
) -> list[Reservation]:
    """Return a blocked job's reservation on each of its hosts."""
    reservations = [Reservation(state, job, demand, host, now) for host in hosts]
    group = [each._wait for each in reservations] if len(hosts) > 1 else []
    for reservation in reservations:
        reservation._group = group
    return reservations


class PreemptionReservation(Reservation):
    """A reservation of what preemption is clearing on a host, for one job or several."""

    @cached_property
    def deadlines(self) -> BackfillDeadlines:
        """No job is short enough: running jobs were stopped to free these resources."""
        return BackfillDeadlines()

    @cached_property
    def spare_capacity(self) -> HostCapacity:
        """What is free on the host now and will not be needed by the preempting jobs."""
        later = host_after_preemption(self._state, self.host, self._now).capacity
        return self._state.fleet.capacities[self.host].intersection(later)


class ClearedHost(NamedTuple):
    """A host once its stopping jobs have made way for the jobs that preempted them."""

    capacity: HostCapacity
    jobs_left_out: list[Job]
    """The preempting jobs that would not fit after all."""


def host_after_preemption(state: SchedulerState, host: str, now: float) -> ClearedHost:
    """Work out a host's state once the preemptions under way there are complete."""
    current = state.fleet.capacities[host]
    capacity = current.copy()
    for allocation in current.allocations:
        if allocation.stopping:
            capacity.remove(allocation)
    jobs_left_out = []
    for job, hosts in state.nominated_hosts.items():
        subqueue = state.queue.subqueue_of(job) if host in hosts else None
        if subqueue is None:
            continue
        demand = subqueue.key.demand
        candidate = state.availability.fit(demand, capacity, subqueue.key.terms, now)
        if candidate:
            capacity.add(allocation_at(candidate, capacity.inventory, demand.shape, job, now))
        else:
            jobs_left_out.append(job)
    return ClearedHost(capacity, jobs_left_out)


def choose_hosts_to_reserve(
    state: SchedulerState, job: Job, demand: Demand, now: float, excluded: Container[str]
) -> ReservedHosts | None:
    """Choose the hosts that a blocked job should reserve, or None if too few can come free for it.

    A job stays with a host that is being emptied for it, unless another is surely free sooner.
    """
    fleet, terms = state.fleet, state.terms_of(job)
    previous = state.reserved_hosts.get(job)
    usable_hosts = state.usable_hosts(demand, terms, now)
    kept = [
        host
        for host in (previous.hosts if previous else ())
        if host in usable_hosts and host not in excluded
    ]
    if previous and len(kept) == len(previous.hosts) == demand.shape.nodes:
        is_fresh = now - previous.chosen_at < _HOST_CHOICE_TTL_S
        if is_fresh and len(kept) > 1:
            # Another host that has come free must be taken at once, before a later job fills it.
            with_room = state.candidates(demand, terms, now)
            is_fresh = all(host in kept or host in excluded for host in with_room)
        if is_fresh or len(fleet.capacities) == 1:
            return previous
    if demand.shape.nodes > 1:
        fits = _earliest_group(state, demand, terms, now, excluded, kept)
        hosts = tuple(found.candidate.host for found in fits)
    else:
        hosts = _soonest_host(state, demand, terms, now, excluded, kept)
    first_reserved_at = previous.first_reserved_at if previous else now
    return ReservedHosts(hosts, now, first_reserved_at) if hosts else None


def _soonest_host(
    state: SchedulerState,
    demand: Demand,
    terms: Terms | None,
    now: float,
    excluded: Container[str],
    kept: list[str],
) -> tuple[str, ...]:
    best = _earliest_fit(state, demand, terms, now, excluded)
    for host in kept:
        current = _earliest_fit_on(state, demand, terms, state.fleet.capacities[host], now)
        if current and not (best and best.time_is_known and best.time < current.time):
            return (host,)
    return (best.candidate.host,) if best else ()


class EarliestFit(NamedTuple):
    """The first moment at which a job fits a host, if nothing else starts there."""

    time: float
    time_is_known: bool
    """If not, `time` is a cautious guess."""
    ends: dict[Allocation, float]
    """What must end first, and when it should."""
    capacity: HostCapacity
    """The host at that moment, without the job."""
    candidate: Candidate


def earliest_start(state: SchedulerState, demand: Demand, terms: Terms | None, now: float) -> float:
    """Return when a job should first fit if nothing else starts; infinite if that is not known.

    With bookings, that is after running jobs end, or after the bookings do, or after both.
    """
    after_jobs = _start_after_running_jobs(state, demand, terms, now)
    if terms is None:
        return after_jobs
    opening = state.availability.first_opening
    start = min(after_jobs, opening(demand, terms, now, when_empty=False))
    if start == inf and not state.fleet.capacities.has_room_for(demand):
        start = _start_after_running_jobs(state, demand, None, now)
        return opening(demand, terms, start, when_empty=True) if start < inf else inf
    return start


def _start_after_running_jobs(
    state: SchedulerState, demand: Demand, terms: Terms | None, now: float
) -> float:
    if demand.shape.nodes > 1:
        fits = _earliest_group(state, demand, terms, now, excluded=(), kept=[])
    else:
        found = _earliest_fit(state, demand, terms, now, excluded=())
        fits = [found] if found else []
    return max((each.time if each.time_is_known else inf for each in fits), default=inf)


def _earliest_fit(
    state: SchedulerState, demand: Demand, terms: Terms | None, now: float, excluded: Container[str]
) -> EarliestFit | None:
    """Find the host of our own where a job should fit soonest.

    To bound the cost, only the few hosts that lack least are looked at closely.
    """
    usable = _usable_hosts(state, demand, terms, now, excluded)
    closest = _closest(demand.shape, usable, _HOSTS_COMPARED)
    fits = [_earliest_fit_on(state, demand, terms, capacity, now) for capacity in closest]
    return min(filter(None, fits), key=_soonest_first, default=None)


def _earliest_group(
    state: SchedulerState,
    demand: Demand,
    terms: Terms | None,
    now: float,
    excluded: Container[str],
    kept: list[str],
) -> list[EarliestFit]:
    """Find, by rank, the hosts where a multi-node job should fit soonest, or none.

    The hosts that the job has `kept` from an earlier pass, and those that its ranks are tied to,
    are compared with the ones that lack least in each network.
    """
    shape, capacities = demand.shape, state.fleet.capacities
    usable = [capacity.inventory for capacity in _usable_hosts(state, demand, terms, now, excluded)]
    compared = [capacities[each.host] for each in usable if each.host in shape.rank_hosts]
    compared += [capacities[host] for host in kept]
    for network in by_network(shape, usable).values():
        if len(network) >= shape.nodes:
            members = (capacities[inventory.host] for inventory in network)
            compared += _closest(shape, members, shape.nodes + _HOSTS_COMPARED)
    fits = [_earliest_fit_on(state, demand, terms, each, now) for each in dict.fromkeys(compared)]

    def order(found: EarliestFit) -> tuple[float, bool, int]:
        time, ends = _soonest_first(found)
        return time, found.candidate.host not in kept, ends

    by_host = {found.candidate.host: found for found in sorted(filter(None, fits), key=order)}
    hosts = select_hosts(shape, (capacities[host].inventory for host in by_host))
    return [by_host[host] for host in hosts or ()]


def _usable_hosts(
    state: SchedulerState, demand: Demand, terms: Terms | None, now: float, excluded: Container[str]
) -> list[HostCapacity]:
    """Return the hosts of our own that would fit a job once our jobs there have ended.

    Their order breaks ties. The last name comes first, since jobs that start prefer the first.
    """
    capacities = state.fleet.capacities
    return [
        capacities[host]
        for host in sorted(state.usable_hosts(demand, terms, now), reverse=True)
        if host not in excluded and not capacities[host].inventory.spec.slurm
    ]


def _closest(shape: Shape, capacities: Iterable[HostCapacity], count: int) -> list[HostCapacity]:
    return nsmallest(count, capacities, key=lambda capacity: _shortfall(shape, capacity))


def _soonest_first(found: EarliestFit) -> tuple[float, int]:
    return found.time if found.time_is_known else inf, len(found.ends)


def _shortfall(shape: Shape, capacity: HostCapacity) -> float:
    """Return a quick measure of how far a host is from having room for a job; lower is closer."""
    if not shape.gpus:
        return -capacity.free_cpus
    return -len(capacity.idle_cards) if shape.exclusive else min(capacity.users, default=0)


def _earliest_fit_on(
    state: SchedulerState,
    demand: Demand,
    terms: Terms | None,
    capacity: HostCapacity,
    now: float,
    *,
    latest: bool = False,
) -> EarliestFit | None:
    """Remove a host's allocations in order of their expected ends, until a job fits there."""
    expected = {each: state.expected_end(each, now, latest=latest) for each in capacity.allocations}

    def end_order(allocation: Allocation) -> tuple[float, bool, float]:
        end = expected[allocation]
        return inf if end is None else end, not allocation.cards, allocation.assigned_at

    ending = iter(sorted(capacity.allocations, key=end_order))
    later = capacity.copy()
    ends: dict[Allocation, float] = {}
    time_is_known = True
    time = now
    while True:
        candidate = fit(demand, later)
        if candidate and terms:
            candidate = state.availability.fit(demand, later, terms, time)
        if candidate:
            return EarliestFit(time, time_is_known, ends, later, candidate)
        allocation = next(ending, None)
        if allocation is None:
            return None
        later.remove(allocation)
        end = expected[allocation]
        if end is None:
            time_is_known = False
            # An attempt that this broker does not know has no age to go by.
            age_s = now - allocation.assigned_at if allocation.job else 0
            end = now + _UNKNOWN_TIME_LEFT_FRACTION * age_s
        ends[allocation] = end
        if end > time:
            time = end
