"""Taking booked cards back: which borrowers to stop so that a holder's job can start.

A borrower is another person's preemptible job on booked cards. Unlike preemption, taking back
ignores priority, does not wait, and does not spare a job that was preempted lately. Like
preemption it stops a job only if the holder's job then starts, and stops no more than that takes.
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from gpudeck_broker.core.model import Booking, Job
from gpudeck_broker.core.scheduler.capacity import Allocation, HostCapacity
from gpudeck_broker.core.scheduler.fit import fit, fitting_cards
from gpudeck_broker.core.scheduler.host_groups import select_hosts
from gpudeck_broker.core.scheduler.preemption import unavoidable_victims
from gpudeck_broker.core.scheduler.queue import Subqueue, SubqueueKey
from gpudeck_broker.core.scheduler.queue_index import IndexWhenLong
from gpudeck_broker.core.scheduler.reclaim import caps_may_allow
from gpudeck_broker.core.scheduler.reservations import ClearedHost, host_after_preemption
from gpudeck_broker.core.scheduler.state import SchedulerState
from gpudeck_broker.core.scheduler.timeline import (
    Terms,
    Window,
    terms_after_stopping,
    terms_of,
    with_only,
)

# For the jobs that wait for something other than a lent host, such as a cap.
_RETRY_S = 5


class TakeBack(NamedTuple):
    """The borrowers to stop, and the holder's job that then starts on `hosts`."""

    job: Job
    hosts: tuple[str, ...]
    victims: list[Allocation]
    booking: Booking


class _LentHost(NamedTuple):
    """A host with borrowers, once its stopping jobs have gone, and with no borrowers either."""

    after_preemption: ClearedHost
    without_borrowers: HostCapacity


class Lender:
    """Looks after each pass for holders' jobs that borrowers keep from starting.

    A job that no lent host could take is looked at again only when one of those hosts changes.
    """

    def __init__(self, state: SchedulerState, index: IndexWhenLong) -> None:
        self._state = state
        self._index = index
        self._fleet_version = 0
        self._queue_additions = 0
        self._lent: dict[str, _LentHost] = {}
        """The booked hosts that have borrowers, as of `_fleet_version`."""
        self._due: dict[Subqueue, None] = {}
        """The subqueues to search for next."""
        self._to_retry: dict[Subqueue, None] = {}
        self._retried_at = -inf

    def take_back(self, now: float) -> Iterator[TakeBack]:
        """Yield what to take back, in order of rank. Act on each before asking for the next."""
        state = self._state
        if self._fleet_version != state.fleet.capacities.version:
            self._note_changed_hosts(now)
        if self._queue_additions != state.queue.additions:
            if self._lent:
                self._due |= dict.fromkeys(state.queue.added_since(self._queue_additions))
            self._queue_additions = state.queue.additions
        if self._to_retry and not 0 <= now - self._retried_at < _RETRY_S:
            self._due, self._to_retry, self._retried_at = self._due | self._to_retry, {}, now
        if not self._due:
            return
        self._due = {
            each: None for each in self._due if each.entries and self._lent_hosts_for(each.key, now)
        }
        for subqueue in state.ranking(now).in_order(self._due):
            yield from self._take_back_for_subqueue(subqueue, now)
            del self._due[subqueue]

    def _note_changed_hosts(self, now: float) -> None:
        state = self._state
        capacities, booked_now = state.fleet.capacities, state.availability.booked_now
        for host in capacities.changed_since(self._fleet_version):
            self._lent.pop(host, None)
            lent = self._lent_host(host, now) if host in booked_now else None
            if lent:
                self._lent[host] = lent
                bookings = [window.booking for window in booked_now[host]]
                self._due |= dict.fromkeys(
                    self._index.may_fit(lent.without_borrowers, holding=bookings)
                )
        self._fleet_version = capacities.version

    def _lent_host(self, host: str, now: float) -> _LentHost | None:
        """Work out what clearing a booked host would free, or return None if it has no borrower."""
        state = self._state
        capacity, windows = state.fleet.capacities.get(host), state.availability.booked_now[host]
        borrowers = [
            each
            for each in (capacity.allocations if capacity else ())
            if each.job
            and _is_preemptible(each)
            and not all(window.is_held_by(terms_of(each.job).party) for window in windows)
        ]
        if not borrowers:
            return None
        after_preemption = host_after_preemption(state, host, now)
        cleared = after_preemption.capacity.copy()
        for allocation in borrowers:
            if not allocation.stopping:
                cleared.remove(allocation)
        return _LentHost(after_preemption, cleared)

    def _lent_hosts_for(self, key: SubqueueKey, now: float) -> set[str]:
        """Return the lent hosts that are booked for a job, and might be cleared for it."""
        held = self._state.availability.hosts_held_now(key.terms.party) if key.terms else ()
        return {host for host in held if host in self._lent and self._may_fit(key, host, now)}

    def _may_fit(self, key: SubqueueKey, host: str, now: float) -> bool:
        """Check quickly whether a job would fit a lent host if every borrower there left."""
        demand, terms, capacity = key.demand, key.terms, self._lent[host].without_borrowers
        if not (terms and demand.shape.gpus and fit(demand, capacity)):
            return False
        timeline = self._state.availability.timelines[host]
        shape, held = demand.shape, timeline.held_cards(capacity, terms.party, now)
        held_cards_needed = shape.gpus if len(held) >= shape.gpus else 1
        if len(held.intersection(fitting_cards(shape, capacity))) < held_cards_needed:
            return False
        return now + terms.hold_s <= timeline.deadline(shape, capacity, terms.party, now)

    def _take_back_for_subqueue(self, subqueue: Subqueue, now: float) -> Iterator[TakeBack]:
        """Yield what to take back for a subqueue's jobs, as far as the lent hosts can take them."""
        state, key = self._state, subqueue.key
        for _, _, job in subqueue.entries:
            if job in state.nominated_hosts:
                continue
            self._note_changed_hosts(now)
            lent_hosts = self._lent_hosts_for(key, now)
            if not lent_hosts:
                return
            if state.blocking_cap(key) or not caps_may_allow(state, key, job):
                break
            victims = self._victims_by_host(key, lent_hosts, now)
            if not victims:
                return
            found = self._take_back_for(job, key, victims, now)
            if found is None:
                break
            yield found
            if job not in state.nominated_hosts:
                break  # the caller has not acted on it, so each later job would get the same
        self._to_retry[subqueue] = None

    def _victims_by_host(
        self, key: SubqueueKey, lent_hosts: set[str], now: float
    ) -> dict[str, list[Allocation]]:
        """Return the jobs to stop on each of a holder's hosts where the job could then start."""
        state, hosts = self._state, lent_hosts
        assert key.terms
        if key.demand.shape.nodes > 1:
            hosts = state.availability.hosts_held_now(key.terms.party)
        victims = {}
        for host in hosts & state.fleet.capacities.keys():
            lent = self._lent.get(host)
            cleared, jobs_left_out = (
                lent.after_preemption if lent else host_after_preemption(state, host, now)
            )
            if jobs_left_out:  # the host is promised to too many jobs until the next pass
                continue
            on_host = _borrowers_in_the_way(state, key, cleared, now)
            if on_host is not None:
                victims[host] = on_host
        return victims

    def _take_back_for(
        self, job: Job, key: SubqueueKey, victims: dict[str, list[Allocation]], now: float
    ) -> TakeBack | None:
        """Choose the hosts that take the fewest stops. None if stops would not help the job."""
        state, shape = self._state, key.demand.shape
        assert key.terms
        best_first = sorted(victims, key=lambda host: (len(victims[host]), host))
        if shape.nodes > 1:
            best_first += sorted(
                state.candidates(key.demand, key.terms, now).keys() - victims.keys()
            )
        capacities = state.fleet.capacities
        hosts = select_hosts(shape, (capacities[host].inventory for host in best_first)) or ()
        booked = [host for host in hosts if host in victims]
        chosen = [allocation for host in booked for allocation in victims[host]]
        is_clearing = any(each.stopping for host in booked for each in capacities[host].allocations)
        if not (chosen or is_clearing):
            return None
        window, *_ = state.availability.timelines[booked[0]].held_windows(key.terms.party, now)
        return TakeBack(job, hosts, chosen, window.booking)


def holder_start(state: SchedulerState, key: SubqueueKey, now: float) -> float:
    """Return when a job could first start in its holder's bookings; infinite if it could not."""
    if not (key.terms and key.demand.shape.gpus):
        return inf
    availability, party = state.availability, key.terms.party
    hosts = availability.hosts_booked_by(party) & availability.timelines.keys()
    starts = []
    for host in hosts & state.fleet.capacities.keys():
        for window in availability.timelines[host].windows:
            at = max(now, window.start)
            if window.is_held_by(party) and _fits_in(state, key, host, at, now):
                starts.append(at)
                break
    nodes = key.demand.shape.nodes
    return sorted(starts)[nodes - 1] if len(starts) >= nodes else inf


def has_waiting_holder(
    state: SchedulerState, index: IndexWhenLong, booking: Booking, now: float
) -> bool:
    """Whether a queued job of a booking's holder would fit one of its hosts, were that empty."""
    for place in booking.places:
        empty = state.fleet.when_empty[place.host]
        for subqueue in index.may_fit(empty, holding=[booking]):
            demand, terms = subqueue.key.demand, subqueue.key.terms
            if demand.shape.gpus and state.availability.fit(demand, empty, terms, now):
                return True
    return False


def allocations_in(window: Window, capacity: HostCapacity) -> list[Allocation]:
    """Return the allocations on a window's cards or, for a whole host, all of them."""
    cards = capacity.inventory.cards
    return [
        allocation
        for allocation in capacity.allocations
        if not window.cards or any(cards[n].uuid in window.cards for n in allocation.cards)
    ]


def _fits_in(state: SchedulerState, key: SubqueueKey, host: str, at: float, now: float) -> bool:
    """Whether a holder's job fits a host at a time, once what should end by then has ended."""
    capacity = state.fleet.capacities[host].copy()
    for allocation in list(capacity.allocations):
        if (state.expected_end(allocation, now) or inf) <= at:
            capacity.remove(allocation)
    return _borrowers_in_the_way(state, key, capacity, at) is not None


def _borrowers_in_the_way(
    state: SchedulerState, key: SubqueueKey, capacity: HostCapacity, at: float
) -> list[Allocation] | None:
    """Return the jobs to stop for a holder's job on a host, or None if that would not do.

    A job that the booking covers gets the booked cards, and may also stop other preemptible jobs
    for the CPUs and RAM that go with them. A larger job must find its other cards free.
    """
    assert key.terms
    host, demand = capacity.inventory.host, key.demand
    timeline = state.availability.timelines[host]
    held = timeline.held_cards(capacity, key.terms.party, at)
    is_covered = len(held) >= demand.shape.gpus
    stoppable = [
        each
        for each in capacity.allocations
        if _may_stop(state, host, each, key.terms)
        and (is_covered or not each.cards or held.intersection(each.cards))
    ]
    cleared = state.availability.open_to(capacity, terms_after_stopping(stoppable, key.terms), at)
    cleared = (with_only(cleared, held) if is_covered else cleared).copy()
    for allocation in stoppable:
        cleared.remove(allocation)
    if not fit(demand, cleared) or held.isdisjoint(fitting_cards(demand.shape, cleared)):
        return None
    # The first are the first to be spared: those off the booked cards, and then the oldest.
    stoppable.sort(key=lambda each: (not held.isdisjoint(each.cards), each.assigned_at))
    return unavoidable_victims(demand, cleared, stoppable)


def _may_stop(state: SchedulerState, host: str, allocation: Allocation, terms: Terms) -> bool:
    if not (allocation.job and _is_preemptible(allocation)):
        return False
    if allocation.job in state.nominated_hosts:  # room that is kept for a job yet to start
        return False
    timeline, party = state.availability.timelines[host], terms_of(allocation.job).party
    shares_booking = any(
        window.is_held_by(party) and window.is_held_by(terms.party) for window in timeline.windows
    )
    return not shares_booking and not state.availability.protects(host, allocation, terms)


def _is_preemptible(allocation: Allocation) -> bool:
    is_given_up = allocation.attempt is not None and allocation.attempt.given_up
    return bool(allocation.job and allocation.job.spec.request.preemptible and not is_given_up)
