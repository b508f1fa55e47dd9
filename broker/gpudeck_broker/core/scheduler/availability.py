"""The availability timeline of the whole fleet: where a job fits, given bookings and maintenance.

The scheduling pass, reservations, preemption, the preflight and the forecast all ask here, by way
of `SchedulerState`, so they cannot disagree. `timeline` has the rule itself.

Cards that are booked for later often stand empty, and every job that may not use them seems to fit.
So `OpenRoom` keeps one time for each demand and party: by when a job must be gone if it is to fit
anywhere. Turning a subqueue away then takes one comparison, however many bookings there are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, KeysView
from dataclasses import dataclass
from heapq import heappop, heappush, nlargest
from itertools import filterfalse, islice
from math import inf
from weakref import proxy

from gpudeck_broker.core.model import Booking, Shape
from gpudeck_broker.core.scheduler.capacity import Allocation, HostCapacity
from gpudeck_broker.core.scheduler.fit import Candidate, Demand, fit
from gpudeck_broker.core.scheduler.fleet_capacity import CapacityIndex, FleetCapacity
from gpudeck_broker.core.scheduler.timeline import (
    BORROWER,
    STRANGER,
    HostTimeline,
    Party,
    Terms,
    Window,
    terms_of,
)

_MAX_CACHED = 5000


class Availability:
    """The timeline of each host that has bookings or maintenance, with cached answers.

    A change to a host's timeline counts as a change to that host in the fleet's indexes, so that
    one record of changes keeps every cache true.
    """

    def __init__(self, fleet: FleetCapacity) -> None:
        self.timelines: dict[str, HostTimeline] = {}
        self.booked_now: dict[str, list[Window]] = {}
        """By host, the bookings that are in progress."""
        self.in_maintenance: dict[str, list[Window]] = {}
        self.now = 0.0
        self._fleet = fleet
        self._boundaries: list[tuple[float, str]] = []
        """A heap of the times at which a window of a host begins or ends."""
        self._hosts_by_party: dict[Party, set[str]] = {}
        """The answers of `hosts_booked_by`. They only grow, until the last booking has gone."""
        self._parties_by_host: dict[str, set[Party]] = {}
        self._held_now: dict[Party, set[str]] = {}
        """The answers of `hosts_held_now`, until any timeline changes."""
        self._rooms: dict[tuple[Demand, bool], OpenRoom] = {}

    def copy(self, fleet: FleetCapacity) -> Availability:
        """Return the same timelines for a simulation's copy of the fleet."""
        other = Availability(fleet)
        other.timelines = self.timelines.copy()
        other.booked_now = self.booked_now.copy()
        other.in_maintenance = self.in_maintenance.copy()
        other.now = self.now
        other._boundaries = self._boundaries.copy()
        other._hosts_by_party = self._hosts_by_party.copy()
        other._parties_by_host = {host: set(each) for host, each in self._parties_by_host.items()}
        other._rooms = {
            (demand, empty): room.copy(other, fleet.when_empty if empty else fleet.capacities)
            for (demand, empty), room in self._rooms.items()
        }
        return other

    # Changes

    def add(self, booking: Booking) -> None:
        """Put a booking, which must overlap no other, on the timelines of its hosts."""
        for place in booking.places:
            window = Window(booking.start, booking.end or inf, frozenset(place.cards), booking)
            self._set_windows(place.host, [*self._windows(place.host), window])
            for time in (window.start, window.end):
                if time < inf:
                    heappush(self._boundaries, (time, place.host))
            for party in filter(window.is_held_by, self._hosts_by_party):
                # A new set, since simulations share the old one.
                self._hosts_by_party[party] = self._hosts_by_party[party] | {place.host}
                self._parties_by_host.setdefault(place.host, set()).add(party)

    def remove(self, booking: Booking) -> None:
        """Take a booking off the timelines, if it is still there."""
        for place in booking.places:
            others = [each for each in self._windows(place.host) if each.booking is not booking]
            self._set_windows(place.host, others)
        if not self.timelines:
            self._boundaries.clear()
            self._hosts_by_party.clear()
            self._parties_by_host.clear()
            self._rooms.clear()

    def advance(self, now: float) -> None:
        """Move to a time: drop the windows that have ended, and note those that have begun."""
        # A dropped window does not come back, so time does not run backwards while there are any.
        self.now = max(now, self.now) if self.timelines else now
        while self._boundaries and self._boundaries[0][0] <= now:
            _, host = heappop(self._boundaries)
            self._set_windows(host, self._windows(host))

    @property
    def next_boundary(self) -> float:
        """When a window next begins or ends."""
        return self._boundaries[0][0] if self._boundaries else inf

    def _windows(self, host: str) -> list[Window]:
        return self.timelines[host].windows if host in self.timelines else []

    def _set_windows(self, host: str, windows: Iterable[Window]) -> None:
        live = [window for window in windows if window.end > self.now]
        for by_host in (self.timelines, self.booked_now, self.in_maintenance):
            by_host.pop(host, None)
        if live:
            self.timelines[host] = HostTimeline(live)
        for window in live:
            if window.start <= self.now:
                begun = self.in_maintenance if window.booking.is_maintenance else self.booked_now
                begun.setdefault(host, []).append(window)
        self._held_now.clear()
        self._fleet.capacities.mark_changed(host)
        self._fleet.when_empty.mark_changed(host)

    # Questions

    def room(self, demand: Demand, *, when_empty: bool = False) -> OpenRoom:
        """Return where a demand fits at the present time, or would if all our jobs had ended."""
        room = self._rooms.get((demand, when_empty))
        if room is None:
            if len(self._rooms) >= _MAX_CACHED:
                self._rooms.clear()
            index = self._fleet.when_empty if when_empty else self._fleet.capacities
            room = self._rooms[demand, when_empty] = OpenRoom(self, index, demand)
        room.refresh()
        return room

    def open_to(self, capacity: HostCapacity, terms: Terms | None, at: float) -> HostCapacity:
        """Return a host's capacity without what a job may not take.

        The result may be the given object.
        """
        timeline = self.timelines.get(capacity.inventory.host)
        return timeline.open_to(capacity, terms, at) if timeline and terms else capacity

    def fit(
        self, demand: Demand, capacity: HostCapacity, terms: Terms | None, at: float
    ) -> Candidate | None:
        """Return the best place for a job on one host, of those that the timeline allows."""
        timeline = self.timelines.get(capacity.inventory.host)
        if timeline and terms:
            return timeline.fit(demand, capacity, terms, at)
        return fit(demand, capacity)

    def hosts_booked_by(self, party: Party) -> set[str]:
        """Return the hosts where a party has bookings, and perhaps some with only past bookings."""
        hosts = self._hosts_by_party.get(party)
        if hosts is None:
            hosts = self._hosts_by_party[party] = {
                host
                for host, timeline in self.timelines.items()
                if any(window.is_held_by(party) for window in timeline.windows)
            }
            for host in hosts:
                self._parties_by_host.setdefault(host, set()).add(party)
        return hosts

    def hosts_held_now(self, party: Party) -> set[str]:
        """Return the hosts where a party has a booking in progress. Do not change the result."""
        hosts = self._held_now.get(party)
        if hosts is None:
            hosts = self._held_now[party] = {
                host
                for host in self.hosts_booked_by(party) & self.booked_now.keys()
                if any(window.is_held_by(party) for window in self.booked_now[host])
            }
        return hosts

    def parties_on(self, host: str) -> Iterable[Party]:
        """Return the parties for which `hosts_booked_by` has named a host."""
        return self._parties_by_host.get(host, ())

    def protects(self, host: str, allocation: Allocation, terms: Terms | None) -> bool:
        """Whether an allocation uses its holder's booking, and so must not yield to a borrower."""
        if not (terms and allocation.job and host in self.booked_now):
            return False
        cards = self._fleet.capacities[host].inventory.cards
        uuids = {cards[position].uuid for position in allocation.cards}
        party = terms_of(allocation.job).party
        return any(
            uuids & window.cards and window.is_held_by(party) and not window.is_held_by(terms.party)
            for window in self.booked_now[host]
        )

    def first_opening(self, demand: Demand, terms: Terms, at: float, *, when_empty: bool) -> float:
        """Return the first time from `at` on when the timeline lets a job into the fleet's room.

        For a multi-node job this is a lower bound, since its hosts may not be open together.
        """
        index = self._fleet.when_empty if when_empty else self._fleet.capacities
        nodes = demand.shape.nodes
        candidates = index.candidates(demand)
        if len(list(islice(filterfalse(self.timelines.__contains__, candidates), nodes))) == nodes:
            return at
        openings = []
        open_at_once = 0
        for host in candidates:
            openings.append(self._first_opening_on(index[host], demand.shape, terms, at))
            open_at_once += openings[-1] == at
            if open_at_once == nodes:
                return at
        return sorted(openings)[nodes - 1] if len(openings) >= nodes else inf

    def _first_opening_on(
        self, capacity: HostCapacity, shape: Shape, terms: Terms, at: float
    ) -> float:
        host = capacity.inventory.host
        timeline = self.timelines.get(host)
        if timeline is None:
            return at
        for time in self.times_to_try(host, at):
            if time + terms.hold_s <= timeline.deadline(shape, capacity, terms.party, time):
                return time
        return inf

    def times_to_try(self, host: str, at: float) -> Iterator[float]:
        """Yield `at`, and then each later time at which a host's timeline opens up."""
        yield at
        yield from sorted({each.end for each in self._windows(host) if at < each.end < inf})


@dataclass(slots=True)
class _SharedCandidates:
    """The candidates of jobs that hold no booking, as of one version of the fleet's index."""

    by_host: dict[str, Candidate]
    version: int
    expires_at: float = inf
    """When one of those candidates may come too close to a window."""


class OpenRoom:
    """Where one demand fits under the timelines.

    After `refresh`, each answer is what `Availability.fit` would give for each host in turn. A
    deadline moves only when its host changes, so only changed hosts are looked at again. A choice
    of cards also expires as a window comes near.
    """

    def __init__(self, availability: Availability, index: CapacityIndex, demand: Demand) -> None:
        # Weak, or the two would form a cycle, and each forecast's copy would stay in memory.
        self._availability: Availability = proxy(availability)
        self._index = index
        self._demand = demand
        self._version = -1
        self._fitting: dict[str, Candidate] = {}
        """Where the demand would fit if there were no timelines."""
        self._deadlines: dict[Party, dict[str, float]] = {}
        """By party and host, by when a job must be gone. A holder has only its booked hosts."""
        self._latest: dict[Party, float] = {}
        """The latest of each party's `_deadlines`, where that is known."""
        self._candidates: dict[Terms, _SharedCandidates] = {}

    def copy(self, availability: Availability, index: CapacityIndex) -> OpenRoom:
        """Return the same answers for a simulation."""
        room = OpenRoom(availability, index, self._demand)
        room._version = self._version
        room._fitting = self._fitting
        room._deadlines = {party: hosts.copy() for party, hosts in self._deadlines.items()}
        return room

    def refresh(self) -> None:
        """Take in the changes to hosts since the last call."""
        index = self._index
        if self._version == index.version:
            return
        fitted_before, self._fitting = self._fitting, index.candidates(self._demand).copy()
        for host in index.changed_since(self._version) if self._deadlines else ():
            if host not in self._fitting and host not in fitted_before:
                continue
            for party in (STRANGER, BORROWER, *self._availability.parties_on(host)):
                deadlines = self._deadlines.get(party)
                if deadlines is None:
                    continue
                old = deadlines.pop(host, -inf)
                new = -inf
                if host in self._fitting:
                    new = deadlines[host] = self._deadline_on(host, party)
                if old != new and max(old, new) >= self._latest.get(party, inf):
                    self._latest.pop(party, None)
        self._version = index.version

    def deadline(self, party: Party) -> float:
        """Return by when a party's job must be gone to fit on some host; -inf if no host fits."""
        if party.preemptible:
            return self._latest_deadline(BORROWER)
        return max(self._latest_deadline(STRANGER), self._latest_deadline(party))

    def deciding_host(self, party: Party) -> str | None:
        """Return the host that is open to a party for longest; for several nodes, the last one."""
        deadlines = self._all_deadlines(party)
        best = nlargest(self._demand.shape.nodes, deadlines, key=deadlines.__getitem__)
        return best[-1] if best else None

    def hosts(self, terms: Terms) -> KeysView[str]:
        """Return the hosts that `candidates` would, without the cost of choosing cards."""
        gone_at, deadlines = self._availability.now + terms.hold_s, self._all_deadlines(terms.party)
        return {host: None for host, deadline in deadlines.items() if gone_at <= deadline}.keys()

    def _all_deadlines(self, party: Party) -> dict[str, float]:
        if party.preemptible:
            return self._deadlines_of(BORROWER)
        return self._deadlines_of(STRANGER) | self._deadlines_of(party)

    def admits(self, terms: Terms) -> bool:
        """Whether a job fits as a whole: on one host, or on as many as it needs."""
        if not self._fitting:
            return False
        party, gone_at = terms.party, self._availability.now + terms.hold_s
        # Where any job is let in, the party's own bookings need not be looked at.
        is_open_to_all = gone_at <= self._latest_deadline(STRANGER)
        if not is_open_to_all and gone_at > self.deadline(party):
            return False
        shape = self._demand.shape
        return shape.nodes == 1 or bool(self._index.select(shape, self.candidates(terms).values()))

    def candidates(self, terms: Terms) -> dict[str, Candidate]:
        """Return the best candidate on each host that a job may use. Do not change the result."""
        party = terms.party
        shared = self._shared_candidates(
            Terms(BORROWER if party.preemptible else STRANGER, terms.hold_s)
        )
        availability = self._availability
        own = {
            host: found
            for host, deadline in self._deadlines_of(party).items()
            if availability.now + terms.hold_s <= deadline
            and (host not in shared or host in availability.booked_now)
            and (found := self._fit(host, terms))
        }
        return shared | own if own else shared

    def _latest_deadline(self, party: Party) -> float:
        latest = self._latest.get(party)
        if latest is None:
            latest = self._latest[party] = max(self._deadlines_of(party).values(), default=-inf)
        return latest

    def _deadlines_of(self, party: Party) -> dict[str, float]:
        if party not in self._deadlines:
            hosts: Iterable[str] = self._fitting
            if party.owner is not None:
                hosts = self._availability.hosts_booked_by(party) & self._fitting.keys()
            self._deadlines[party] = {host: self._deadline_on(host, party) for host in hosts}
        return self._deadlines[party]

    def _deadline_on(self, host: str, party: Party) -> float:
        """Return by when a job must be gone from a host, given the cards that stay open longest."""
        timeline, now = self._availability.timelines.get(host), self._availability.now
        if timeline is None:
            return inf
        return timeline.deadline(self._demand.shape, self._index[host], party, now)

    def _shared_candidates(self, terms: Terms) -> dict[str, Candidate]:
        now, version = self._availability.now, self._index.version
        cached = self._candidates.get(terms)
        hosts: Iterable[str]
        if cached is None or now > cached.expires_at:
            if len(self._candidates) >= _MAX_CACHED:
                self._candidates.clear()
            cached = self._candidates[terms] = _SharedCandidates({}, version)
            hosts = self._fitting
        else:
            hosts = self._index.changed_since(cached.version)
        deadlines = self._deadlines_of(terms.party)
        for host in hosts:
            cached.by_host.pop(host, None)
            if now + terms.hold_s <= deadlines.get(host, -inf) and (
                found := self._fit(host, terms)
            ):
                cached.by_host[host] = found
                cached.expires_at = min(cached.expires_at, self._valid_until(found, terms))
        cached.version = version
        return cached.by_host

    def _fit(self, host: str, terms: Terms) -> Candidate | None:
        availability = self._availability
        if host not in availability.timelines:
            return self._fitting[host]
        return availability.fit(self._demand, self._index[host], terms, availability.now)

    def _valid_until(self, candidate: Candidate, terms: Terms) -> float:
        """Return the last time at which a candidate is sure to be the best on its host."""
        timeline, now = self._availability.timelines.get(candidate.host), self._availability.now
        if timeline is None or terms.hold_s == inf:
            return inf
        cards = self._index[candidate.host].inventory.cards
        return timeline.choice_holds_until([cards[n].uuid for n in candidate.cards], terms, now)
