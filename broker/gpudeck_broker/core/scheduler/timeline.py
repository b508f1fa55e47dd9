"""One host's future: the periods in which its cards are booked or under maintenance.

This module holds the one rule of who may use such a card. A job may start on a card if it is sure
to be gone before the first period there that is closed to it:

    the job                      a booking is    maintenance is   it is sure to be gone after
    is the holder's              open            closed           its time limit and grace time
    is preemptible               open            closed           its grace time
    is anybody else's            closed          closed           its time limit and grace time

An estimate never counts, so a job with no time limit is never sure to be gone.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf
from operator import attrgetter
from typing import NamedTuple

from gpudeck_broker.core.model import Attempt, Booking, Job, Shape
from gpudeck_broker.core.scheduler.capacity import Allocation, HostCapacity
from gpudeck_broker.core.scheduler.fit import Candidate, Demand, fit, fitting_cards

MARGIN_S = 5
"""Allowed for a job's process to start, and for a killed one to exit."""
EXIT_MARGIN_S = 2
"""The part of `MARGIN_S` that a slow start may not use up."""

# A preemptible job prefers cards that nobody has booked for this long.
_UNDISTURBED_S = 12 * 3600
# Added to the first term of a candidate's cost, which is 1 for a suspect host and 2 for Slurm.
_BORROWING_COST = 0.5
_OWN_BOOKING_COST = -1.5

_window_end = attrgetter("end")


class Party(NamedTuple):
    """What decides which bookings are open to a job."""

    owner: str | None
    project: str | None
    """With its case folded."""
    preemptible: bool = False


STRANGER = Party(None, None)
"""Stands for every job that is neither preemptible nor a holder's."""
BORROWER = Party(None, None, preemptible=True)
"""Stands for every preemptible job."""


class Terms(NamedTuple):
    """Everything about a job that decides whether it may start on booked cards."""

    party: Party
    hold_s: float
    """How soon after its start the job is sure to be gone, if it has to be."""


def terms_of(job: Job) -> Terms:
    """Return the terms on which a job would take cards."""
    request = job.spec.request
    project = request.project.casefold() if request.project else None
    run_s = 0 if request.preemptible else request.max_wall_s or inf
    party = Party(job.spec.owner, project, request.preemptible)
    return Terms(party, run_s + request.checkpoint_grace_s + MARGIN_S)


def terms_after_stopping(allocations: Iterable[Allocation], terms: Terms | None) -> Terms | None:
    """Return a waiting job's terms, given that it can start only after others' grace times."""
    if terms is None:
        return None
    graces_s = (each.job.spec.request.checkpoint_grace_s for each in allocations if each.job)
    return terms._replace(hold_s=terms.hold_s + max(graces_s, default=0))


def holds(party: Party, booking: Booking) -> bool:
    """Whether a booking is for a job's owner or for its project. Nobody holds maintenance."""
    if booking.is_maintenance:
        return False
    if booking.owner == party.owner:
        return True
    return booking.project is not None and booking.project.casefold() == party.project


def gone_by(attempt: Attempt, now: float) -> float:
    """Return the latest end of an attempt, by its time limit or by a stop under way."""
    request = attempt.job.spec.request
    term_at = (attempt.started_at or now) + (request.max_wall_s or inf)
    return max(min(term_at, now if attempt.stop else inf) + request.checkpoint_grace_s, now)


class Window(NamedTuple):
    """The part of a booking, or of planned maintenance, that lies on one host."""

    start: float
    end: float
    cards: frozenset[str]
    """UUIDs. Empty for maintenance of the whole host."""
    booking: Booking

    def is_held_by(self, party: Party) -> bool:
        """Whether a booking is for a job's owner or for its project."""
        return holds(party, self.booking)

    def is_closed_to(self, party: Party) -> bool:
        """Whether a job must be off the cards throughout this period."""
        return self.booking.is_maintenance or not (party.preemptible or self.is_held_by(party))


class HostTimeline:
    """The windows of one host, in order of time. Never changed, so that forecasts can share it.

    The windows of one card never overlap. A card of None means the host itself, which is all that
    a job without cards needs.
    """

    def __init__(self, windows: Iterable[Window]) -> None:
        self.windows = sorted(windows, key=attrgetter("start"))
        self._of_host = [window for window in self.windows if not window.cards]
        self._by_card: dict[str | None, list[Window]] = {
            uuid: [each for each in self.windows if uuid in each.cards or not each.cards]
            for uuid in set().union(*(window.cards for window in self.windows))
        }

    def first_card_like(self, card: str) -> str | None:
        """Return one card for all those that have the same windows; None if the host has those."""
        return self._first_like.get(card)

    @cached_property
    def _first_like(self) -> dict[str | None, str | None]:
        first_with: dict[tuple[Window, ...], str | None] = {}
        return {
            card: first_with.setdefault(tuple(windows), card)
            for card, windows in self._by_card.items()
        }

    def upcoming(self, card: str | None, at: float) -> Iterable[Window]:
        """Return a card's windows that have not ended at a given time."""
        windows = self._by_card.get(card, self._of_host)
        if windows and windows[0].end <= at:
            return map(
                windows.__getitem__, range(bisect_right(windows, at, key=_window_end), len(windows))
            )
        return windows

    def first_closed(self, card: str | None, party: Party, at: float) -> Window | None:
        """Return the present or next window of a card that is closed to a party."""
        for window in self.upcoming(card, at):
            if window.is_closed_to(party):
                return window
        return None

    def first_closed_of(self, cards: Sequence[str], party: Party, at: float) -> Window | None:
        """Return the first window that a job on some cards, or on none, must have left for."""
        if not cards:
            return self.first_closed(None, party, at)
        windows = filter(None, (self.first_closed(card, party, at) for card in cards))
        return min(windows, key=attrgetter("start"), default=None)

    def open_until(self, card: str | None, party: Party, at: float) -> float:
        """Return by when a party must have left a card. That may be in the past."""
        window = self.first_closed(card, party, at)
        return window.start if window else inf

    def deadline(self, shape: Shape, capacity: HostCapacity, party: Party, at: float) -> float:
        """Return by when a job that fits must be gone, given the cards that stay open longest."""
        inventory = capacity.inventory
        if not shape.gpus or inventory.spec.slurm:
            return self.open_until(None, party, at)
        like, cards = self._first_like, inventory.cards
        fitting = [like.get(cards[position].uuid) for position in fitting_cards(shape, capacity)]
        open_until = {card: self.open_until(card, party, at) for card in set(fitting)}
        return sorted(map(open_until.__getitem__, fitting))[-shape.gpus]

    def overlapping(self, card: str | None, start: float, end: float) -> Window | None:
        """Return the first window of a card that overlaps a period."""
        window = next(iter(self.upcoming(card, start)), None)
        return window if window and window.start < end else None

    def held_windows(self, party: Party, at: float) -> list[Window]:
        """Return a party's bookings that are in progress at a given time."""
        begun = self.windows[: bisect_right(self.windows, at, key=attrgetter("start"))]
        return [window for window in begun if at < window.end and window.is_held_by(party)]

    def held_cards(self, capacity: HostCapacity, party: Party, at: float) -> set[int]:
        """Return the positions of the cards that are booked for a party at a given time."""
        windows = self.held_windows(party, at)
        if not windows:
            return set()
        uuids = set().union(*(window.cards for window in windows))
        return {n for n, card in enumerate(capacity.inventory.cards) if card.uuid in uuids}

    def open_to(self, capacity: HostCapacity, terms: Terms, at: float) -> HostCapacity:
        """Return a capacity without what a job may not take. The result may be the given object."""
        party, gone_at = terms.party, at + terms.hold_s
        inventory = capacity.inventory
        if self._of_host and self.open_until(None, party, at) < gone_at:
            return replace(capacity.copy(), inventory=inventory._replace(schedulable=False))
        open_cards = [
            position
            for position, card in enumerate(inventory.cards)
            if card.uuid not in self._by_card or self.open_until(card.uuid, party, at) >= gone_at
        ]
        return with_only(capacity, open_cards)

    def fit(
        self, demand: Demand, capacity: HostCapacity, terms: Terms, at: float
    ) -> Candidate | None:
        """Return the best place on the host that the timeline allows a job.

        A holder's job takes its booked cards before any others. A preemptible job borrows cards
        only if it has no others, since it may be stopped there.
        """
        allowed = self.open_to(capacity, terms, at)
        candidate = fit(demand, allowed)
        if candidate is None or not candidate.cards:
            return candidate
        party = terms.party
        held = self.held_cards(capacity, party, at) if party.owner else None
        if held:
            fitting = sorted(fitting_cards(demand.shape, allowed), key=lambda n: n not in held)
            own = held.intersection(fitting)
            chosen = fitting[: max(len(own), demand.shape.gpus)]
            if own and (on_own := fit(demand, with_only(allowed, chosen))):
                return _with_cost(on_own, _OWN_BOOKING_COST)
        if party.preemptible:
            elsewhere = fit(demand, self.open_to(allowed, _undisturbed(party), at))
            return elsewhere or _with_cost(candidate, _BORROWING_COST)
        return candidate

    def choice_holds_until(self, cards: Sequence[str], terms: Terms, at: float) -> float:
        """Return the last time at which `fit` is sure to choose the cards that it chose at `at`.

        That is unless the host changes, or a window begins or ends.
        """
        until = inf
        for each in (terms, _undisturbed(terms.party)) if terms.party.preemptible else (terms,):
            window = self.first_closed_of(cards, each.party, at)
            if window and window.start >= at + each.hold_s:
                until = min(until, window.start - each.hold_s)
        return until

    def fit_booked(
        self, demand: Demand, capacity: HostCapacity, terms: Terms, at: float
    ) -> Candidate | None:
        """Return the best place for a job that takes only the cards booked for that job."""
        held = self.held_cards(capacity, terms.party, at)
        if (
            not 0
            < demand.shape.gpus
            <= len(held.intersection(fitting_cards(demand.shape, capacity)))
        ):
            return None
        return fit(demand, self.open_to(with_only(capacity, held), terms, at))


def with_only(capacity: HostCapacity, positions: Collection[int]) -> HostCapacity:
    """Return a capacity in which only some cards take jobs; for all cards, the given object."""
    inventory = capacity.inventory
    if len(positions) == len(inventory.cards):
        return capacity
    cards = [
        card if position in positions else card._replace(schedulable=False)
        for position, card in enumerate(inventory.cards)
    ]
    narrowed = capacity.copy()
    narrowed.inventory = inventory._replace(cards=tuple(cards))
    return narrowed


def _undisturbed(party: Party) -> Terms:
    """Return the terms that keep a preemptible job off the cards where it may soon be stopped."""
    return Terms(party._replace(preemptible=False), _UNDISTURBED_S)


def _with_cost(candidate: Candidate, extra: float) -> Candidate:
    first, *others = candidate.cost
    return candidate._replace(cost=(first + extra, *others))
