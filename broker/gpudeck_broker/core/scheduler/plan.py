"""One scheduling pass: which queued jobs start now, and where.

The policy is priority order with reservations and backfill. `SchedulingPass.starts` has the steps,
and `Reservation.allows_backfill` decides whether a job may use a host that is reserved for another.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from heapq import heapify, heappop, heappush, nsmallest
from math import inf
from typing import NamedTuple, Self

from gpudeck_broker.core.model import Job, Shape
from gpudeck_broker.core.scheduler.capacity import Allocation, HostCapacity
from gpudeck_broker.core.scheduler.fit import Candidate, Demand, allocation_at, fit, gpu_share_at
from gpudeck_broker.core.scheduler.queue import Subqueue, SubqueueKey, queue_entry, subqueue_key
from gpudeck_broker.core.scheduler.runtime_estimates import UNKNOWN_RUNTIME, ExpectedRuntime
from gpudeck_broker.core.scheduler.state import (
    Cap,
    CapScope,
    GpuChange,
    ReservedHost,
    SchedulerState,
    cap_scopes_of,
    gpus_freed_by,
)

# These bounds keep the cost of a pass independent of the size of the queue and of the fleet.
_MAX_RESERVATIONS = 4
_MAX_BACKFILL_SUBQUEUES = 48
_HOSTS_COMPARED = 6
_HOST_CHOICE_TTL_S = 60
# After this long a wait, a blocked job takes no more chances on backfilled jobs that may overrun.
_OPTIMISTIC_BACKFILL_S = 86400
# A job of unknown run time is counted on to last at least this fraction of its age again.
_UNKNOWN_TIME_LEFT_FRACTION = 0.25

# Heap items are plain tuples, for speed: a subqueue's first job's rank and id, and the subqueue.
_RankedSubqueue = tuple[float, int, Subqueue]


class StartDecision(NamedTuple):
    """The decision to start a job at a candidate."""

    job: Job
    subqueue: Subqueue
    candidate: Candidate


class SchedulingPass:
    """Decides which jobs start at one moment. The live scheduler and simulations both use it."""

    def __init__(self, state: SchedulerState, now: float) -> None:
        self.reservations: dict[str, Reservation] = {}
        """By host; a host has at most one."""
        self.reserved_hosts: dict[Job, ReservedHost] = {}
        """The blocked jobs' choices, for the caller to carry over to the next pass."""
        self.subqueues_ranked = 0
        """A count by which a forecast measures its work."""
        self._state = state
        self._now = now
        self._ranking = state.ranking(now)
        self._needs_ranking = True
        self._first_under_cap: dict[CapScope, Job] = {}
        """The first job in line under each GPU cap that is full."""
        self._blocked: list[Subqueue] = []
        """The subqueues whose first job fits nowhere and has yet to reserve a host."""
        self._backfill_subqueues: list[Subqueue] = []
        """The subqueues whose first job fits only on reserved hosts."""
        self._reservations_left = _MAX_RESERVATIONS
        self._capped_tries_left = _MAX_RESERVATIONS

    def starts(self) -> Iterator[StartDecision]:
        """Yield the jobs to start, in three steps.

        1. A job that has preempted others starts on the host that was cleared for it.
        2. Jobs start in order of rank, on hosts that are not reserved. The first few jobs that fit
           nowhere are blocked, and each reserves the host that should be free for it soonest.
        3. Backfill: the remaining jobs start on reserved hosts, if that delays no reservation.

        So a lower-ranked job is never expected to delay a job that has a reservation, and no start
        exceeds a cap.

        The pass itself starts nothing. Before asking for the next decision, the caller must take
        the job out of the queue and add its allocation to the state.
        """
        for decision in self._decide():
            yield decision
            self._ranking.refresh_owner(decision.subqueue.key.owner)
            reservation = self.reservations.get(decision.candidate.host)
            if reservation:
                self.reservations[reservation.host] = reservation.refreshed()

    def _decide(self) -> Iterator[StartDecision]:
        state = self._state
        if state.nominated_hosts:
            yield from self._start_preempting_jobs()
        any_job_fits = any(map(state.fleet.capacities.candidates, state.queue.by_demand))
        if any_job_fits:
            yield from self._start_in_rank_order()
            yield from self._backfill()

    # Step 1: jobs that have preempted others

    def _start_preempting_jobs(self) -> Iterator[StartDecision]:
        """Start the jobs whose victims have stopped, and reserve the hosts of the others."""
        state, now = self._state, self._now
        for job, host in list(state.nominated_hosts.items()):
            subqueue = state.queue.subqueue_of(job)
            if subqueue is None:
                continue
            candidate = self._candidates(subqueue).get(host)
            if candidate and not state.blocking_cap_at(subqueue.key, candidate):
                yield StartDecision(job, subqueue, candidate)
        for job, host in state.nominated_hosts.items():
            subqueue = state.queue.subqueue_of(job)
            if subqueue is None or host not in state.fleet.capacities or host in self.reservations:
                continue
            if job not in host_after_preemption(state, host, now).jobs_left_out:
                demand = subqueue.key.demand
                self.reservations[host] = PreemptionReservation(state, job, demand, host, now)

    # Step 2: rank order and reservations

    def _start_in_rank_order(self) -> Iterator[StartDecision]:
        """Consider the first job of each subqueue, from the lowest rank up.

        Each demand has a heap of its subqueues, and an outer heap orders those heaps. Once a demand
        fits nowhere, all of its subqueues are dropped in one go.
        """
        groups = self._state.queue.by_demand.values()
        self._needs_ranking = sum(map(len, groups)) > 1
        outer_heap: list[tuple[float, int, list[_RankedSubqueue]]] = []
        for group in groups:
            self.subqueues_ranked += len(group)
            heap = [self._ranked(subqueue) for subqueue in group.values()]
            heapify(heap)
            rank, job_id, _ = heap[0]
            heappush(outer_heap, (rank, job_id, heap))
        while outer_heap:
            _, _, heap = heappop(outer_heap)
            yield from self._consider_next(heap)
            if heap:
                rank, job_id, _ = heap[0]
                heappush(outer_heap, (rank, job_id, heap))

    def _consider_next(self, heap: list[_RankedSubqueue]) -> Iterator[StartDecision]:
        """Start the best-ranked job of one demand, or set the job aside for a later step."""
        old_rank, _, subqueue = heappop(heap)
        rank, job_id, _ = self._ranked(subqueue)
        if rank > old_rank:
            # Another job of the same owner has started since, so it may be someone else's turn.
            heappush(heap, (rank, job_id, subqueue))
            return
        if self._hold_back_for_cap(subqueue):
            return
        if not self._candidates(subqueue):
            self._blocked.append(subqueue)
            heap.clear()
            return
        self._reserve_hosts_for_blocked_jobs()
        candidate = self._unreserved_candidate(subqueue)
        if candidate is None:
            if len(self._backfill_subqueues) >= _MAX_BACKFILL_SUBQUEUES:
                heap.clear()
            self._backfill_subqueues.append(subqueue)
        elif self._admit_under_caps(subqueue, candidate):
            yield StartDecision(subqueue.head, subqueue, candidate)
            if subqueue.entries:
                heappush(heap, self._ranked(subqueue))

    def _reserve_hosts_for_blocked_jobs(self) -> None:
        """Reserve a host for each blocked job, so that backfill cannot delay that job.

        Called only when a lower-ranked job is about to start: until then a reservation has no
        effect.
        """
        state, now = self._state, self._now
        for subqueue in self._blocked:
            job, key = subqueue.head, subqueue.key
            if not self._reservations_left or len(self.reservations) == len(state.fleet.capacities):
                break
            if job in state.nominated_hosts:
                continue
            capped = state.blocking_cap(key) is not None
            if capped:
                if not self._capped_tries_left:
                    continue
                self._capped_tries_left -= 1
            choice = choose_host_to_reserve(state, job, key.demand, now, self.reservations)
            if choice is None:
                continue
            reservation = Reservation(state, job, key.demand, choice.host, now)
            if not capped or self._cap_frees_with_host(key, reservation):
                self._reservations_left -= 1
                self.reserved_hosts[job] = choice
                self.reservations[choice.host] = reservation
        self._blocked.clear()

    def _unreserved_candidate(self, subqueue: Subqueue) -> Candidate | None:
        """Return the best candidate on a host that is not reserved.

        Reserved hosts are left to backfill. But once backfill has all the subqueues that it will
        look at, a job may take spare capacity there at once.
        """
        candidates = self._candidates(subqueue)
        if self.reservations.keys().isdisjoint(candidates.keys()):
            return self._choose_candidate(subqueue, candidates.values())
        if len(self._backfill_subqueues) >= _MAX_BACKFILL_SUBQUEUES:
            return self._backfill_candidate(subqueue, UNKNOWN_RUNTIME)
        unreserved = (each for each in candidates.values() if each.host not in self.reservations)
        return self._choose_candidate(subqueue, unreserved)

    # Step 3: backfill

    def _backfill(self) -> Iterator[StartDecision]:
        """Start jobs on reserved hosts where that delays no reservation.

        Within one priority, short jobs go first.
        """
        heap = [
            self._ranked_for_backfill(subqueue)
            for subqueue in self._backfill_subqueues
            if self._candidates(subqueue)
        ]
        heapify(heap)
        while heap:
            _, old_rank, _, subqueue = heappop(heap)
            reranked = self._ranked_for_backfill(subqueue)
            _, rank, _, _ = reranked
            if rank > old_rank:
                heappush(heap, reranked)
                continue
            runtime = self._state.runtimes.expected_runtime(subqueue.head, self._now)
            candidate = self._backfill_candidate(subqueue, runtime)
            if candidate and self._admit_under_caps(subqueue, candidate):
                yield StartDecision(subqueue.head, subqueue, candidate)
                if subqueue.entries:
                    heappush(heap, self._ranked_for_backfill(subqueue))

    def _backfill_candidate(self, subqueue: Subqueue, runtime: ExpectedRuntime) -> Candidate | None:
        """Return the best candidate that delays no reservation.

        On a reserved host, a job must either end in time or take only spare capacity.
        """
        allowed = []
        for host, candidate in self._candidates(subqueue).items():
            reservation = self.reservations.get(host)
            if reservation is None or reservation.allows_backfill(runtime):
                allowed.append(candidate)
            elif in_spare_capacity := fit(subqueue.key.demand, reservation.spare_capacity):
                allowed.append(in_spare_capacity)
        return self._choose_candidate(subqueue, allowed)

    # Ordering jobs and candidates

    def _ranked(self, subqueue: Subqueue) -> _RankedSubqueue:
        rank = self._ranking.head_rank(subqueue) if self._needs_ranking else 0
        return rank, subqueue.entries[0].job_id, subqueue

    def _ranked_for_backfill(self, subqueue: Subqueue) -> tuple[int, float, int, Subqueue]:
        rank, job_id, _ = self._ranked(subqueue)
        rank += self._ranking.runtime_penalty_s(subqueue.head)
        return -subqueue.key.priority, rank, job_id, subqueue

    def _candidates(self, subqueue: Subqueue) -> dict[str, Candidate]:
        return self._state.fleet.capacities.candidates(subqueue.key.demand)

    def _choose_candidate(
        self, subqueue: Subqueue, candidates: Iterable[Candidate]
    ) -> Candidate | None:
        """Choose the tightest fit, avoiding the hosts where the job failed, above all the latest.

        Those hosts are not part of the job's demand, or each retry would need its own subqueue.
        """
        state, key = self._state, subqueue.key
        shares_cards = key.demand.shape.gpus and not key.demand.shape.exclusive
        if shares_cards and state.lowest_gpu_cap(key) is not None:
            # A share counts for less on a larger card, so a cap may allow only some candidates.
            candidates = list(candidates)
            under_caps = [each for each in candidates if not state.blocking_cap_at(key, each)]
            candidates = under_caps or candidates
        failed_on = subqueue.head.adjustments.failed_on
        if not failed_on:
            return min(candidates, default=None)
        recency = {host: number for number, host in enumerate(failed_on, start=1)}
        return min(candidates, key=lambda each: (recency.get(each.host, 0), each), default=None)

    # Caps

    def job_ahead_under_cap(self, key: SubqueueKey) -> Job | None:
        """Return the job that is first in line under a full GPU cap that applies to a key."""
        if not key.demand.shape.gpus:
            return None
        owners_job = self._first_under_cap.get(CapScope("owner", key.owner))
        return owners_job or self._first_under_cap.get(CapScope("project", key.project))

    def job_reserving_cap(self, job: Job, key: SubqueueKey, candidate: Candidate) -> Job | None:
        """Return a job with a reservation that would lose its part of a cap if `job` started."""
        state = self._state
        if not key.demand.shape.gpus or state.lowest_gpu_cap(key) is None:
            return None
        demands = {other: subqueue_key(other).demand for other in state.nominated_hosts}
        for reservation in self.reservations.values():
            if not reservation.allows_backfill(state.runtimes.expected_runtime(job, self._now)):
                demands[reservation.job] = reservation.demand
        demands.pop(job, None)
        changes = [
            GpuChange(other, state.fleet.gpu_range(demand).most)
            for other, demand in demands.items()
        ]
        inventory = state.fleet.capacities[candidate.host].inventory
        gpus = gpu_share_at(candidate, inventory, key.demand.shape)
        exceeded = set(state.caps_exceeded_after(key, gpus, changes))
        for change in changes:
            if change.gpus and exceeded.intersection(cap_scopes_of(change.job)):
                return change.job
        return None

    def _hold_back_for_cap(self, subqueue: Subqueue) -> bool:
        """Return whether a cap keeps a subqueue's first job from starting anywhere.

        The first job under a full cap counts as blocked if it fits nowhere either.
        """
        if self._first_under_cap and self.job_ahead_under_cap(subqueue.key):
            return True
        cap = self._state.blocking_cap(subqueue.key)
        if cap is None:
            return False
        if self._claim_first_place_under_cap(subqueue, cap) and not self._candidates(subqueue):
            self._blocked.append(subqueue)
        return True

    def _admit_under_caps(self, subqueue: Subqueue, candidate: Candidate) -> bool:
        """Return whether the caps allow a start at a candidate, counting reservations too."""
        cap = self._state.blocking_cap_at(subqueue.key, candidate)
        if cap:
            self._claim_first_place_under_cap(subqueue, cap)
            return False
        return not self.job_reserving_cap(subqueue.head, subqueue.key, candidate)

    def _claim_first_place_under_cap(self, subqueue: Subqueue, cap: Cap) -> bool:
        """Keep later jobs under the same GPU cap from passing this one, if it could ever start.

        Otherwise smaller jobs would take each part of the cap as it came free. Returns whether the
        job is first in line.
        """
        key, job = subqueue.key, subqueue.head
        if not cap.limits_gpus or not self._state.fits_once_cap_is_free(key, cap):
            return False
        return self._first_under_cap.setdefault(cap.scope(key), job) is job

    def _cap_frees_with_host(self, key: SubqueueKey, reservation: Reservation) -> bool:
        """Whether the ends that free a host also free the cap. If not, cards would stand idle."""
        gpus = self._state.fleet.gpu_range(key.demand).least
        freed = gpus_freed_by(reservation.blocking_allocations)
        return not self._state.caps_exceeded_after(key, gpus, freed)


class Reservation:
    """A blocked job's claim on a host, and what other jobs may use of that host meanwhile.

    A reservation caches its answers, so it holds for one state of the host. Use `refreshed` after
    a start there.
    """

    def __init__(
        self, state: SchedulerState, job: Job, demand: Demand, host: str, now: float
    ) -> None:
        self.job = job
        self.demand = demand
        self.host = host
        self._state = state
        self._now = now

    def refreshed(self) -> Self:
        """Return the same reservation for the host's present state."""
        return type(self)(self._state, self.job, self.demand, self.host, self._now)

    def allows_backfill(self, runtime: ExpectedRuntime) -> bool:
        """Whether a job with that run time should end before the blocked job can start.

        A mean run time is good enough only while jobs from before the reservation remain.
        Otherwise each backfilled job that overran would be cover for the next, with no end. After
        that, or after a long wait, even the job's longest run time must end in time.
        """
        if runtime.mean_s == inf or self._earliest_fit is None:
            return False
        now = self._now
        optimistic = now - queue_entry(self.job).ready_at < _OPTIMISTIC_BACKFILL_S
        if optimistic and now + runtime.mean_s <= self._end_of_earlier_jobs:
            return True
        return now + runtime.longest_s <= self._earliest_fit.time

    @cached_property
    def spare_capacity(self) -> HostCapacity:
        """What is free on the host now and will not be needed by the blocked job."""
        capacity = self._state.fleet.capacities[self.host]
        earliest = self._earliest_fit
        if earliest is None:
            return capacity
        allocation = self._allocation_at(earliest.candidate, capacity)
        return capacity.intersection(earliest.capacity.add(allocation))

    @property
    def blocking_allocations(self) -> list[Allocation]:
        """What must end on the host before the blocked job can start."""
        return list(self._earliest_fit.ends) if self._earliest_fit else []

    def could_share_host_with(self, demand: Demand) -> bool:
        """Whether the blocked job and another could run on the host at once."""
        capacity = HostCapacity.empty(self._state.fleet.capacities[self.host].inventory)
        candidate = fit(self.demand, capacity)
        if candidate:
            capacity.add(self._allocation_at(candidate, capacity))
        return fit(demand, capacity) is not None

    def _allocation_at(self, candidate: Candidate, capacity: HostCapacity) -> Allocation:
        return allocation_at(candidate, capacity.inventory, self.demand.shape, self.job, self._now)

    @cached_property
    def _earliest_fit(self) -> EarliestFit | None:
        capacity = self._state.fleet.capacities[self.host]
        return _earliest_fit_on(self._state, self.demand, capacity, self._now, latest=True)

    @cached_property
    def _end_of_earlier_jobs(self) -> float:
        """When the last blocking job that predates the reservation should end."""
        choice = self._state.reserved_hosts.get(self.job)
        reserved_at = choice.first_reserved_at if choice else self._now
        ends = self._earliest_fit.ends if self._earliest_fit else {}
        earlier = (end for allocation, end in ends.items() if allocation.assigned_at < reserved_at)
        return max(earlier, default=-inf)


class PreemptionReservation(Reservation):
    """A reservation of what preemption is clearing on a host, for one job or several."""

    def allows_backfill(self, runtime: ExpectedRuntime) -> bool:
        """Refuse every job, however short: running jobs were stopped to free these resources."""
        return False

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
    for job, nominated_host in state.nominated_hosts.items():
        subqueue = state.queue.subqueue_of(job)
        if nominated_host != host or subqueue is None:
            continue
        demand = subqueue.key.demand
        candidate = fit(demand, capacity)
        if candidate:
            capacity.add(allocation_at(candidate, capacity.inventory, demand.shape, job, now))
        else:
            jobs_left_out.append(job)
    return ClearedHost(capacity, jobs_left_out)


def choose_host_to_reserve(
    state: SchedulerState, job: Job, demand: Demand, now: float, excluded: Container[str]
) -> ReservedHost | None:
    """Choose the host that a blocked job should reserve, or None if no host can come free for it.

    A job stays with the host that is being emptied for it, unless another is surely free sooner.
    """
    fleet = state.fleet
    previous = state.reserved_hosts.get(job)
    first_reserved_at = previous.first_reserved_at if previous else now
    usable_hosts = fleet.when_empty.candidates(demand)
    if previous and (previous.host in excluded or previous.host not in usable_hosts):
        previous = None
    if previous and (now - previous.chosen_at < _HOST_CHOICE_TTL_S or len(fleet.capacities) == 1):
        return previous
    best = earliest_fit(state, demand, now, excluded)
    if previous:
        current = _earliest_fit_on(state, demand, fleet.capacities[previous.host], now)
        if current and not (best and best.time_is_known and best.time < current.time):
            return ReservedHost(previous.host, now, first_reserved_at)
    return ReservedHost(best.candidate.host, now, first_reserved_at) if best else None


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


def earliest_fit(
    state: SchedulerState, demand: Demand, now: float, excluded: Container[str] = ()
) -> EarliestFit | None:
    """Find the host of our own where a job should fit soonest.

    To bound the cost, only the few hosts that lack least are looked at closely.
    """
    capacities = state.fleet.capacities
    usable = [
        capacities[host]
        for host in state.fleet.when_empty.candidates(demand)
        if host not in excluded and not capacities[host].inventory.spec.slurm
    ]
    closest = nsmallest(_HOSTS_COMPARED, usable, key=lambda each: _shortfall(demand.shape, each))
    fits = [_earliest_fit_on(state, demand, capacity, now) for capacity in closest]
    return min(
        filter(None, fits),
        key=lambda found: (found.time if found.time_is_known else inf, len(found.ends)),
        default=None,
    )


def _shortfall(shape: Shape, capacity: HostCapacity) -> float:
    """Return a quick measure of how far a host is from having room for a job; lower is closer."""
    if not shape.gpus:
        return -capacity.free_cpus
    return -len(capacity.idle_cards) if shape.exclusive else min(capacity.users, default=0)


def _earliest_fit_on(
    state: SchedulerState,
    demand: Demand,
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
    while (candidate := fit(demand, later)) is None:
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
    return EarliestFit(max([now, *ends.values()]), time_is_known, ends, later, candidate)
