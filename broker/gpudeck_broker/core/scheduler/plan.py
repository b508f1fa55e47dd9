"""One scheduling pass: which queued jobs start now, and where.

The policy is priority order with reservations and backfill. `SchedulingPass.starts` has the steps,
and `Reservation.allows_backfill` decides whether a job may use a host that is reserved for another.
A multi-node job is one decision: it starts on all its hosts, or on none.

`turns` says whose turn it is, and `blocked_jobs` makes the reservations. Bookings and maintenance
narrow where each job fits; see `availability`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from heapq import heapify, heappop, heappush
from typing import NamedTuple, cast

from gpudeck_broker.core.model import Job
from gpudeck_broker.core.scheduler.blocked_jobs import BlockedJobs
from gpudeck_broker.core.scheduler.fit import Candidate, Demand, fit
from gpudeck_broker.core.scheduler.queue import Subqueue, SubqueueKey, subqueue_key
from gpudeck_broker.core.scheduler.queue_index import QueueIndex
from gpudeck_broker.core.scheduler.reservations import PreemptionReservation, host_after_preemption
from gpudeck_broker.core.scheduler.runtime_estimates import UNKNOWN_RUNTIME, ExpectedRuntime
from gpudeck_broker.core.scheduler.state import (
    Cap,
    CapScope,
    GpuChange,
    SchedulerState,
    cap_scopes_of,
)
from gpudeck_broker.core.scheduler.timeline import Terms
from gpudeck_broker.core.scheduler.turns import (
    AllTurns,
    BackfillPlace,
    IndexedTurns,
    RankedSubqueue,
    backfill_place,
)

# Backfill estimates the run time of each job in its list. So once the list is this long, or "full",
# only one more subqueue of each demand joins it.
_MAX_BACKFILL_SUBQUEUES = 48


class StartDecision(NamedTuple):
    """The decision to start a job, at a candidate for each of its ranks."""

    job: Job
    subqueue: Subqueue
    candidates: tuple[Candidate, ...]


class SchedulingPass:
    """Decides which jobs start at one moment. The live scheduler and simulations both use it.

    With an index of the queue, a pass makes the same decisions but looks at far fewer subqueues.
    """

    def __init__(self, state: SchedulerState, now: float, index: QueueIndex | None = None) -> None:
        self._blocked = BlockedJobs(state, now)
        self.reservations = self._blocked.reservations
        """By host; a host has at most one."""
        self.reserved_hosts = self._blocked.reserved_hosts
        """The blocked jobs' choices, for the caller to carry over to the next pass."""
        self.subqueues_ranked = 0
        self.turns_taken = 0
        """Two counts by which a forecast measures its work."""
        self._state = state
        self._now = now
        self._index = index
        self._turns: AllTurns | IndexedTurns
        """Set only during steps 2 and 3."""
        self._ranking = state.ranking(now)
        self._needs_ranking = True
        self._first_under_cap: dict[CapScope, Job] = {}
        """The first job in line under each GPU cap that is full."""
        self._backfill_subqueues: list[Subqueue] = []
        """The subqueues whose first job fits only on reserved hosts."""
        self._demands_with_hosts: set[Demand] = set()
        """Under bookings, the demands for which a blocked job has reserved hosts."""
        self._candidates_by_subqueue: dict[Subqueue, tuple[int, dict[str, Candidate]]] = {}
        """Under bookings, the latest answers of `_candidates`, with the fleet's version."""

    def starts(self) -> Iterator[StartDecision]:
        """Yield the jobs to start, in three steps.

        1. A job that has preempted others starts on the host that was cleared for it. Then the
           holders of bookings start on their booked cards, whatever their rank.
        2. Jobs start in order of rank, on hosts that are not reserved. The first few jobs that fit
           nowhere are blocked, and each reserves the hosts that should be free for it soonest.
        3. Backfill: the remaining jobs start on reserved hosts, if that delays no reservation.

        So a lower-ranked job is never expected to delay a job that has a reservation, and no start
        exceeds a cap.

        The pass itself starts nothing. Before asking for the next decision, the caller must take
        the job out of the queue and add its allocation to the state.
        """
        for decision in self._decide():
            yield decision
            self._ranking.refresh_owner(decision.subqueue.key.owner)
            for candidate in decision.candidates:
                reservation = self.reservations.get(candidate.host)
                if reservation:
                    self.reservations[reservation.host] = reservation.refreshed()

    def _decide(self) -> Iterator[StartDecision]:
        """Go through the steps of `starts`, and leave out those in which no job could start."""
        state = self._state
        if state.queue.with_terms:
            state.availability.advance(self._now)
        if state.nominated_hosts:
            yield from self._start_preempting_jobs()
        any_job_fits = self._any_job_fits()
        if any_job_fits and state.availability.booked_now:
            version = state.fleet.capacities.version
            yield from self._start_holders()
            any_job_fits = version == state.fleet.capacities.version or self._any_job_fits()
        if any_job_fits:
            self._turns = self._new_turns()
            try:
                yield from self._start_in_rank_order()
                yield from self._backfill()
            finally:
                del self._turns  # it refers to this pass, and a cycle would not be freed at once

    def _any_job_fits(self) -> bool:
        """Whether some queued job has room, reservations and caps aside.

        A "no" stands until a host changes or a job is queued. Time alone gives no job room, since
        the end of a booking counts as a change to its hosts.
        """
        state, index = self._state, self._index
        versions = state.fleet.capacities.version, state.queue.additions
        if versions == state.stalled_at:
            return False
        if index:
            index.update()
            fits = any(map(self._has_room, index.subqueues_in(index.fitting_now())))
        else:
            fits = any(
                not state.queue.with_terms or any(map(self._has_room, group.values()))
                for demand, group in state.queue.by_demand.items()
                if state.fleet.capacities.has_room_for(demand)
            )
        state.stalled_at = None if fits else versions
        return fits

    # Step 1: jobs that have preempted others, and the holders of bookings

    def _start_preempting_jobs(self) -> Iterator[StartDecision]:
        """Start the jobs whose victims have stopped, and reserve the hosts of the others."""
        state, now = self._state, self._now
        for job, hosts in list(state.nominated_hosts.items()):
            subqueue = state.queue.subqueue_of(job)
            if subqueue is None or not self._fits_each(subqueue.key.demand, hosts):
                continue
            chosen = tuple(filter(None, map(self._candidates(subqueue).get, hosts)))
            if len(chosen) == len(hosts) and not state.blocking_cap_at(subqueue.key, *chosen):
                yield StartDecision(job, subqueue, chosen)
        for job, hosts in state.nominated_hosts.items():
            subqueue = state.queue.subqueue_of(job)
            for host in hosts:
                if not subqueue or host not in state.fleet.capacities or host in self.reservations:
                    continue
                if job not in host_after_preemption(state, host, now).jobs_left_out:
                    demand = subqueue.key.demand
                    self.reservations[host] = PreemptionReservation(state, job, demand, host, now)

    def _fits_each(self, demand: Demand, hosts: tuple[str, ...]) -> bool:
        """Check some hosts alone, and without bookings, which is quicker than `_candidates`."""
        capacities = self._state.fleet.capacities
        return all(host in capacities and fit(demand, capacities[host]) for host in hosts)

    def _start_holders(self) -> Iterator[StartDecision]:
        """Start, in order of rank, the jobs that fit within their holders' bookings."""
        state, index = self._state, self._index
        subqueues = (
            index.subqueues_in(index.fitting_holders()) if index else state.queue.subqueues()
        )
        held_now = state.availability.hosts_held_now
        holders = (each for each in subqueues if held_now(_terms(each).party))
        heap = [self._ranked(each) for each in holders if self._booked_candidates(each)]
        heapify(heap)
        while heap:
            _, _, subqueue = heappop(heap)
            job, key = subqueue.head, subqueue.key
            chosen = self._choose_candidates(subqueue, self._booked_candidates(subqueue))
            if not chosen or job in state.nominated_hosts or state.blocking_cap_at(key, *chosen):
                continue
            if not self.job_reserving_cap(job, key, *chosen):
                yield StartDecision(job, subqueue, chosen)
                if subqueue.entries:
                    heappush(heap, self._ranked(subqueue))

    def _booked_candidates(self, subqueue: Subqueue) -> list[Candidate]:
        """Return the candidates on a holder's booked cards, except cards that are being cleared."""
        state, demand, terms = self._state, subqueue.key.demand, _terms(subqueue)
        availability = state.availability
        hosts = availability.hosts_held_now(terms.party)
        found = []
        for host in hosts & state.fleet.capacities.candidates(demand).keys():
            reservation = self.reservations.get(host)
            capacity = reservation.spare_capacity if reservation else state.fleet.capacities[host]
            candidate = availability.timelines[host].fit_booked(demand, capacity, terms, self._now)
            if candidate:
                found.append(candidate)
        return found

    # Step 2: rank order and reservations

    def _new_turns(self) -> AllTurns | IndexedTurns:
        """Return the order in which this pass considers the subqueues."""
        state = self._state
        if self._index:
            return IndexedTurns(state, self._index, self._ranking, self._blocked, self._now)
        self.subqueues_ranked = state.queue.subqueue_count
        self._needs_ranking = self.subqueues_ranked > 1
        return AllTurns(state, self._ranked)

    def _start_in_rank_order(self) -> Iterator[StartDecision]:
        """Consider the first job of each subqueue, from the lowest rank up."""
        while subqueue := self._turns.next(backfill_is_full=self._is_backfill_full()):
            self.turns_taken += 1
            yield from self._consider(subqueue)
        self._blocked.release_provisional()

    def _consider(self, subqueue: Subqueue) -> Iterator[StartDecision]:
        """Take a subqueue's turn, in which one of four things happens to its first job.

        - A cap holds the job back.
        - The job has no room. It is blocked, and may reserve a host.
        - The job has room only on reserved hosts, and is left to backfill.
        - The job starts, and the next job of the subqueue gets a turn.
        """
        if subqueue.key.terms and self._turns.is_dropped(subqueue) and self._must_wait(subqueue):
            return
        if self._hold_back_for_cap(subqueue):
            return
        if not self._has_room(subqueue):
            if subqueue.key.terms:
                self._set_aside_under_bookings(subqueue)
            else:
                self._blocked.add(subqueue)
                self._turns.drop_demand(subqueue)
            return
        self._blocked.confirm_reservations()
        chosen = self._unreserved_candidates(subqueue)
        if not chosen:
            if subqueue.key.demand.shape.nodes > 1:
                # Later jobs would take the free hosts that it needs beside the reserved ones.
                self._blocked.add(subqueue)
            if self._is_backfill_full():
                self._turns.drop_demand(subqueue)
            self._backfill_subqueues.append(subqueue)
        elif self._admit_under_caps(subqueue, chosen):
            yield StartDecision(subqueue.head, subqueue, chosen)
            self._turns.started(subqueue)

    def _must_wait(self, subqueue: Subqueue) -> bool:
        """Whether a cap, a lack of room or a reservation keeps a job from starting in its turn."""
        is_capped = self.job_ahead_under_cap(subqueue.key) or self._state.blocking_cap(subqueue.key)
        if is_capped or not self._has_room(subqueue):
            return True
        self._blocked.confirm_reservations()
        return not self._unreserved_candidates(subqueue)

    def _set_aside_under_bookings(self, subqueue: Subqueue) -> None:
        """Block a job that has no room, when bookings may yet let others of its demand in.

        A job that bookings would keep off every empty host reserves none: cards would stand idle
        for it until those bookings end. One job of each demand gets a reservation.
        """
        blocked, demand = self._blocked, subqueue.key.demand
        if blocked.can_reserve_more and demand not in self._demands_with_hosts:
            fits_empty = self._state.availability.room(demand, when_empty=True).admits
            if not fits_empty(_terms(subqueue)):
                self._turns.skip_in_demand(subqueue, lambda other: not fits_empty(_terms(other)))
                return
            blocked.add(subqueue)
            blocked.reserve_provisionally()
            if not (
                subqueue.head in self.reserved_hosts or subqueue.head in self._state.nominated_hosts
            ):
                return
            self._demands_with_hosts.add(demand)
        self._turns.skip_those_without_room(subqueue)

    def _is_backfill_full(self) -> bool:
        return len(self._backfill_subqueues) >= _MAX_BACKFILL_SUBQUEUES

    def _unreserved_candidates(self, subqueue: Subqueue) -> tuple[Candidate, ...]:
        """Return the best candidate for each rank, on hosts that are not reserved.

        Reserved hosts are left to backfill. But once backfill has all the subqueues that it will
        look at, a job may take spare capacity there at once.
        """
        candidates = self._candidates(subqueue)
        if self.reservations.keys().isdisjoint(candidates.keys()):
            return self._choose_candidates(subqueue, candidates.values())
        if self._is_backfill_full():
            return self._backfill_candidates(subqueue, UNKNOWN_RUNTIME)
        unreserved = (each for each in candidates.values() if each.host not in self.reservations)
        return self._choose_candidates(subqueue, unreserved)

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
        while True:
            while skipped := self._turns.next_for_backfill(before=heap[0][0] if heap else None):
                heappush(heap, self._ranked_for_backfill(skipped))
            if not heap:
                return
            old_place, subqueue = heappop(heap)
            place, _ = self._ranked_for_backfill(subqueue)
            if place > old_place:
                # Another job of the same owner has started since, so another may now be first.
                heappush(heap, (place, subqueue))
                continue
            runtime = self._state.expected_runtime(subqueue.head, self._now)
            chosen = self._backfill_candidates(subqueue, runtime)
            if chosen and self._admit_under_caps(subqueue, chosen):
                # A multi-node job may have reserved hosts, and can be backfilled after all.
                self._blocked.release(subqueue.head)
                yield StartDecision(subqueue.head, subqueue, chosen)
                self._turns.backfilled(subqueue, place)
                if subqueue.entries:
                    heappush(heap, self._ranked_for_backfill(subqueue))

    def _backfill_candidates(
        self, subqueue: Subqueue, runtime: ExpectedRuntime
    ) -> tuple[Candidate, ...]:
        """Return the best candidate for each rank that delays no other job's reservation.

        On a reserved host, a job must either end in time or take only spare capacity.
        """
        job, key, fit = subqueue.head, subqueue.key, self._state.availability.fit
        allowed = []
        for host, candidate in self._candidates(subqueue).items():
            reservation = self.reservations.get(host)
            if not reservation or reservation.job is job or reservation.allows_backfill(runtime):
                allowed.append(candidate)
            elif spare := fit(key.demand, reservation.spare_capacity, key.terms, self._now):
                allowed.append(spare)
        return self._choose_candidates(subqueue, allowed)

    # Ordering jobs and candidates

    def _ranked(self, subqueue: Subqueue) -> RankedSubqueue:
        rank = self._ranking.head_rank(subqueue) if self._needs_ranking else 0
        return rank, subqueue.entries[0].job_id, subqueue

    def _ranked_for_backfill(self, subqueue: Subqueue) -> tuple[BackfillPlace, Subqueue]:
        rank, _, _ = self._ranked(subqueue)
        return backfill_place(subqueue, rank, self._ranking), subqueue

    def _candidates(self, subqueue: Subqueue) -> dict[str, Candidate]:
        """Return the best candidate on each host that has room for a job, reserved or not."""
        key = subqueue.key
        if key.terms:
            version = self._state.fleet.capacities.version
            cached = self._candidates_by_subqueue.get(subqueue)
            if cached is None or cached[0] != version:
                cached = version, self._state.candidates(key.demand, key.terms, self._now)
                self._candidates_by_subqueue[subqueue] = cached
            return cached[1]
        return self._state.fleet.capacities.candidates(key.demand)

    def _has_room(self, subqueue: Subqueue) -> bool:
        key = subqueue.key
        if key.terms:
            return self._state.has_room(key.demand, key.terms, self._now)
        return self._state.fleet.capacities.has_room_for(key.demand)

    def _choose_candidates(
        self, subqueue: Subqueue, candidates: Iterable[Candidate]
    ) -> tuple[Candidate, ...]:
        """Choose the tightest fit for each rank, or nothing if there are too few candidates.

        The hosts where the job failed come last, above all the latest.
        Those hosts are not part of the job's demand, or each retry would need its own subqueue.
        """
        state, key = self._state, subqueue.key
        shares_cards = key.demand.shape.gpus and not key.demand.shape.exclusive
        if shares_cards and state.lowest_gpu_cap(key) is not None:
            # A share counts for less on a larger card, so a cap may allow only some candidates.
            candidates = list(candidates)
            under_caps = [each for each in candidates if not state.blocking_cap_at(key, each)]
            candidates = under_caps if len(under_caps) >= key.demand.shape.nodes else candidates
        failed_on = subqueue.head.adjustments.failed_on
        order = partial(_avoiding_failures, failed_on) if failed_on else None
        if key.demand.shape.nodes > 1:
            return state.fleet.capacities.select(key.demand.shape, sorted(candidates, key=order))
        best = min(candidates, key=order, default=None)
        return (best,) if best else ()

    # Caps

    def job_ahead_under_cap(self, key: SubqueueKey) -> Job | None:
        """Return the job that is first in line under a full GPU cap that applies to a key."""
        if not (key.demand.shape.gpus and self._first_under_cap):
            return None
        owners_job = self._first_under_cap.get(CapScope("owner", key.owner))
        return owners_job or self._first_under_cap.get(CapScope("project", key.project))

    def job_reserving_cap(self, job: Job, key: SubqueueKey, *candidates: Candidate) -> Job | None:
        """Return a job with a reservation that would lose its part of a cap if `job` started."""
        state = self._state
        if not key.demand.shape.gpus or state.lowest_gpu_cap(key) is None:
            return None
        demands = {other: subqueue_key(other).demand for other in state.nominated_hosts}
        for reservation in self.reservations.values():
            if not reservation.allows_backfill(state.expected_runtime(job, self._now)):
                demands[reservation.job] = reservation.demand
        demands.pop(job, None)
        changes = [
            GpuChange(other, state.fleet.gpu_range(demand).most)
            for other, demand in demands.items()
        ]
        gpus = state.gpus_at(key.demand.shape, candidates)
        exceeded = set(state.caps_exceeded_after(key, gpus, changes))
        for change in changes:
            if change.gpus and exceeded.intersection(cap_scopes_of(change.job)):
                return change.job
        return None

    def _hold_back_for_cap(self, subqueue: Subqueue) -> bool:
        """Return whether a cap keeps a subqueue's first job from starting anywhere.

        The first job under a full cap counts as blocked if it fits nowhere either.
        """
        if self.job_ahead_under_cap(subqueue.key):
            return True
        cap = self._state.blocking_cap(subqueue.key)
        if cap is None:
            return False
        if self._claim_first_place_under_cap(subqueue, cap) and not self._has_room(subqueue):
            self._blocked.add(subqueue)
        return True

    def _admit_under_caps(self, subqueue: Subqueue, chosen: tuple[Candidate, ...]) -> bool:
        """Return whether the caps allow a start at some candidates, counting reservations too."""
        cap = self._state.blocking_cap_at(subqueue.key, *chosen)
        if cap:
            self._claim_first_place_under_cap(subqueue, cap)
            return False
        return not self.job_reserving_cap(subqueue.head, subqueue.key, *chosen)

    def _claim_first_place_under_cap(self, subqueue: Subqueue, cap: Cap) -> bool:
        """Keep later jobs under the same GPU cap from passing this one, if it could ever start.

        Otherwise smaller jobs would take each part of the cap as it came free. Returns whether the
        job is first in line.
        """
        key, job = subqueue.key, subqueue.head
        if not cap.limits_gpus or not self._state.fits_once_cap_is_free(key, cap):
            return False
        self._turns.cap_claimed(cap.scope(key))
        return self._first_under_cap.setdefault(cap.scope(key), job) is job


def _terms(subqueue: Subqueue) -> Terms:
    """Return a subqueue's terms, which always exist while there are bookings."""
    return cast(Terms, subqueue.key.terms)


def _avoiding_failures(failed_on: tuple[str, ...], candidate: Candidate) -> tuple[int, Candidate]:
    """Return a sort key that puts the hosts in `failed_on` last, in their order there."""
    recency = failed_on.index(candidate.host) if candidate.host in failed_on else -1
    return recency, candidate
