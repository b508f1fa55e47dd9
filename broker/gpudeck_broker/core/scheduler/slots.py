"""Finding cards for a new booking, and working out what the booking would do to the queue."""

from collections.abc import Generator, Iterable
from dataclasses import replace
from math import inf
from typing import NamedTuple

from gpudeck_broker.core.model import Attempt, BookedCards, Booking, Job, Shape
from gpudeck_broker.core.scheduler.capacity import Allocation, HostCapacity
from gpudeck_broker.core.scheduler.card_kinds import suitable_cards
from gpudeck_broker.core.scheduler.fit import EPSILON, Demand
from gpudeck_broker.core.scheduler.host_groups import select_hosts
from gpudeck_broker.core.scheduler.queue import ReadyQueue
from gpudeck_broker.core.scheduler.reasons import (
    NEVER_PREFIX,
    describe_no_eligible_host,
    describe_too_few_hosts,
)
from gpudeck_broker.core.scheduler.simulation import MAX_SIMULATED_STARTS, Simulation
from gpudeck_broker.core.scheduler.state import SchedulerState
from gpudeck_broker.core.scheduler.timeline import Window, gone_by, holds, terms_of

_MAX_JOBS_COMPARED = 5000
_LEAST_DELAY_S = 1


class _Choice(NamedTuple):
    """The best cards that one host has for a booking. Of two choices, the lesser is the better."""

    cost: tuple[float, ...]
    place: BookedCards


class SlotFinder:
    """Finds cards of a given shape that no booking or maintenance has in a period.

    Running jobs make no card unbookable, but cards that are sure to be clear come first. Next come
    cards that have other bookings, since each booked card is lost to jobs without a time limit.
    """

    def __init__(self, state: SchedulerState, shape: Shape, booking: Booking, now: float) -> None:
        self._state = state
        self._shape = shape
        self._booking = booking
        self._now = now
        capacities = state.fleet.capacities
        self._usable = {
            host: positions
            for host in state.fleet.eligible_hosts(Demand(shape))
            if len(positions := _usable_cards(shape, capacities[host])) >= shape.gpus
        }

    def why_never(self) -> str | None:
        """Say why no period would do, as a clause; None if the fleet has such cards."""
        fleet, demand = self._state.fleet, Demand(self._shape)
        if self._select(self._usable):
            return None
        if fleet.eligible_hosts(demand):
            return "too few of those GPUs are in working order and not drained"
        if fleet.able_hosts(demand):
            return describe_too_few_hosts(demand, fleet)
        return describe_no_eligible_host(demand, fleet).removeprefix(NEVER_PREFIX)

    def places(self, start: float, end: float) -> tuple[BookedCards, ...]:
        """Return the best cards for a period, or none if too few are free."""
        choices = sorted(filter(None, (self._choose(host, start, end) for host in self._usable)))
        by_host = {choice.place.host: choice.place for choice in choices}
        return tuple(by_host[host] for host in self._select(by_host))

    def earliest_start(self, start: float, length_s: float) -> float | None:
        """Return the first time from `start` on at which enough cards are free for that long."""
        availability = self._state.availability
        tries = sorted(
            (time, host) for host in self._usable for time in availability.times_to_try(host, start)
        )
        free: list[str] = []
        for time, host in tries:
            free = [
                each
                for each in dict.fromkeys([*free, host])
                if len(self._free_cards(each, time, time + length_s)) >= self._shape.gpus
            ]
            if self._select(free):
                return time
        return None

    def clashes(self, start: float, end: float) -> list[Booking]:
        """Return the bookings and maintenance that have suitable cards in a period."""
        found = {}
        for host, positions in self._usable.items():
            for position in positions:
                window = self._overlapping(host, position, start, end)
                if window:
                    found[window.booking.id] = window.booking
        return sorted(found.values(), key=lambda booking: booking.id)

    def clear_cards(self, host: str, start: float, end: float) -> list[int]:
        """Return the positions of a host's free cards on which no job may still be by `start`."""
        capacity = self._state.fleet.capacities[host]
        taken = self._taken_cards(capacity, start)
        return [n for n in self._free_cards(host, start, end) if n not in taken]

    def _select(self, best_first: Iterable[str]) -> tuple[str, ...]:
        capacities = self._state.fleet.capacities
        return select_hosts(self._shape, (capacities[host].inventory for host in best_first)) or ()

    def _overlapping(self, host: str, position: int, start: float, end: float) -> Window | None:
        timeline = self._state.availability.timelines.get(host)
        uuid = self._state.fleet.capacities[host].inventory.cards[position].uuid
        return timeline.overlapping(uuid, start, end) if timeline else None

    def _free_cards(self, host: str, start: float, end: float) -> list[int]:
        usable = self._usable.get(host, ())
        return [n for n in usable if not self._overlapping(host, n, start, end)]

    def _taken_cards(self, capacity: HostCapacity, start: float) -> set[int]:
        booking = replace(self._booking, start=start)
        staying = (each for each in capacity.allocations if _may_stay(each, booking, self._now))
        return {position for allocation in staying for position in allocation.cards}

    def _choose(self, host: str, start: float, end: float) -> _Choice | None:
        free = self._free_cards(host, start, end)
        if len(free) < self._shape.gpus:
            return None
        capacity = self._state.fleet.capacities[host]
        cards, taken = capacity.inventory.cards, self._taken_cards(capacity, start)

        def cost(n: int) -> tuple[float, ...]:
            is_unbooked = not self._overlapping(host, n, self._now, inf)
            return n in taken, not cards[n].clean, cards[n].size_gb, is_unbooked, capacity.users[n]

        # Jobs fill a host from its first card, so bookings begin at its last.
        chosen = sorted(sorted(free, key=lambda n: (cost(n), -n))[: self._shape.gpus])
        totals = map(sum, zip(*map(cost, chosen), strict=True))
        place = BookedCards(
            host, tuple(cards[n].uuid for n in chosen), tuple(cards[n].gpu_index for n in chosen)
        )
        return _Choice((not capacity.inventory.schedulable, *totals), place)


def _usable_cards(shape: Shape, capacity: HostCapacity) -> list[int]:
    """Return the positions of the sound cards that suit a shape. A MIG slice must be named."""
    spec, cards = capacity.inventory.spec, capacity.inventory.cards
    return [
        position
        for position in suitable_cards(shape, spec)
        if cards[position].schedulable
        and cards[position].size_gb + EPSILON >= shape.vram_gb
        and (shape.gpu_model or position not in spec.mig_slices)
    ]


def _may_stay(allocation: Allocation, booking: Booking, now: float) -> bool:
    return allocation.attempt is None or may_outlast(allocation.attempt, booking, now)


def may_outlast(attempt: Attempt, booking: Booking, now: float) -> bool:
    """Whether an attempt on a booking's cards may still be in its way at the start."""
    party = terms_of(attempt.job).party
    if party.preemptible or holds(party, booking):
        return False
    return gone_by(attempt, now) > booking.start or booking.start <= now


class Delay(NamedTuple):
    """A queued job that a booking would make start later, and by how much if that can be told."""

    job: Job
    delay_s: float | None


def find_delays(
    live: SchedulerState, booking: Booking, now: float
) -> Generator[float, None, list[Delay]]:
    """Play the queue forward with and without a booking, in steps, and return who starts later.

    Behind a job of unknown run time no start can be told. So both are played a second time as if
    such jobs ended at once, which shows who would wait for the booking even then.
    """
    subqueues = list(live.queue.subqueues())
    share = min(MAX_SIMULATED_STARTS, _MAX_JOBS_COMPARED // max(len(subqueues), 1) + 1)
    state = live.copy_without_queue()
    state.queue = ReadyQueue(with_terms=True)
    state.queue.add([entry.job for each in subqueues for entry in each.entries[:share]])
    delays: dict[int, Delay | None] = {}
    for optimistic in (False, True) if subqueues else ():
        before, after = (Simulation(state, now, optimistic=optimistic) for _ in range(2))
        after.state.availability.add(booking)
        for simulation in (before, after):
            yield from simulation.load()
            yield from simulation.warm_caches(state)
            yield from simulation.run()
        for job_id, plan in before.planned.items():
            later = after.planned.get(job_id)
            if later:
                delay_s = later.start - plan.start
                delay = Delay(plan.job, None if optimistic else delay_s)
                delays.setdefault(job_id, delay if delay_s >= _LEAST_DELAY_S else None)
            elif not after.reached_horizon or plan.start < after.now:
                delays.setdefault(job_id, Delay(plan.job, None))
        if None not in before.state.simulated_ends.values():
            break
    return sorted(filter(None, delays.values()), key=lambda delay: delay.job.id)
