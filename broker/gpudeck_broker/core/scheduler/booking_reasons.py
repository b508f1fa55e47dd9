"""Why bookings or maintenance keep a job waiting, and the ways in that the job has.

The broker does not know the reader's time zone, so these texts give times from now.
"""

from math import inf
from typing import NamedTuple

from gpudeck.models.base import Offer
from gpudeck.models.preflight import CardVerdict, Reason
from gpudeck.units import format_duration
from gpudeck_broker.core.model import Booking, Job
from gpudeck_broker.core.scheduler.capacity import HostCapacity
from gpudeck_broker.core.scheduler.fit import fit, fitting_cards
from gpudeck_broker.core.scheduler.queue import SubqueueKey
from gpudeck_broker.core.scheduler.state import SchedulerState
from gpudeck_broker.core.scheduler.timeline import MARGIN_S, Window

# A limit that is offered must still fit by the time that the user has taken it.
_OFFER_SHARE = 0.95


class BookingObstacle(NamedTuple):
    """The booking or maintenance that keeps a job off a host, and what would let the job on."""

    host: str
    window: Window
    limit_s: float | None
    """A time limit with which the job would end first."""
    may_borrow: bool
    """Whether the job would be let on if it were preemptible."""

    def reason(self, now: float) -> Reason:
        """Word the obstacle, with the ways in."""
        booking = self.window.booking
        if not booking.is_maintenance:
            text = f"GPUs on {self.host} are booked by {booking.holder}"
        elif self.window.cards:
            text = f"a GPU on {self.host} has maintenance"
        else:
            text = f"{self.host} has maintenance"
        text += f" {describe_period(booking, now)}"
        ways = [f"--max-wall {format_duration(self.limit_s)}"] if self.limit_s else []
        ways += ["--preemptible"] if self.may_borrow else []
        if ways:
            text += f"; the job could run there with {' or '.join(ways)}"
        return Reason(code=booking.kind, text=text)

    def offers(self) -> list[Offer]:
        """Return the ways in as changes to the request."""
        offers = []
        if self.limit_s:
            label = f"Set the time limit to {format_duration(self.limit_s)}"
            offers.append(Offer(label=label, changes={"max_wall_s": self.limit_s}))
        if self.may_borrow:
            offers.append(Offer(label="Make the job preemptible", changes={"preemptible": True}))
        return offers


def describe_period(booking: Booking, now: float) -> str:
    """Say when a future booking begins, or how long an active one still lasts."""
    if booking.start > now:
        return f"in {format_duration(booking.start - now)}"
    if booking.end is None:
        return "until an admin ends it"
    return f"for another {format_duration(booking.end - now)}"


def obstacle_on(
    state: SchedulerState, job: Job, key: SubqueueKey, capacity: HostCapacity, now: float
) -> BookingObstacle | None:
    """Return the booking or maintenance, if any, that keeps a job off a host with room."""
    host, shape, terms = capacity.inventory.host, key.demand.shape, key.terms
    timeline = state.availability.timelines.get(host)
    if not (timeline and terms and fit(key.demand, capacity)):
        return None
    uuids = [capacity.inventory.cards[n].uuid for n in fitting_cards(shape, capacity)]
    windows = [timeline.first_closed(uuid, terms.party, now) for uuid in uuids]
    windows = windows or [timeline.first_closed(None, terms.party, now)]
    windows.sort(key=lambda window: window.start if window else inf, reverse=True)
    window = windows[min(max(shape.gpus, 1), len(windows)) - 1]
    if window is None or window.start >= now + terms.hold_s:
        return None
    if terms.party.preemptible:
        return BookingObstacle(host, window, None, may_borrow=False)
    stop_s = job.spec.request.checkpoint_grace_s + MARGIN_S
    borrowing = terms._replace(party=terms.party._replace(preemptible=True), hold_s=stop_s)
    may_borrow = timeline.fit(key.demand, capacity, borrowing, now) is not None
    return BookingObstacle(host, window, _round_down(window.start - now - stop_s), may_borrow)


def obstacle_in_fleet(
    state: SchedulerState, job: Job, key: SubqueueKey, now: float
) -> BookingObstacle | None:
    """Return the mildest obstacle, if a job would fit now, or ever, but for the timelines."""
    if key.terms is None or state.has_room(key.demand, key.terms, now):
        return None
    fleet = state.fleet
    when_empty = not fleet.capacities.has_room_for(key.demand)
    if when_empty and state.has_room(key.demand, key.terms, now, when_empty=True):
        return None
    index = fleet.when_empty if when_empty else fleet.capacities
    if not index.has_room_for(key.demand):
        return None
    room = state.availability.room(key.demand, when_empty=when_empty)
    host = room.deciding_host(key.terms.party)
    return obstacle_on(state, job, key, index[host], now) if host else None


def note_bookings(
    state: SchedulerState,
    key: SubqueueKey,
    capacity: HostCapacity,
    verdicts: list[CardVerdict],
    now: float,
) -> None:
    """Add to the verdict on each card of a host the window that keeps a job off that card."""
    timeline = state.availability.timelines.get(capacity.inventory.host)
    if not (timeline and key.terms and key.demand.shape.gpus):
        return
    for card, verdict in zip(capacity.inventory.cards, verdicts, strict=False):
        window = timeline.first_closed(card.uuid, key.terms.party, now)
        if window and window.start < now + key.terms.hold_s:
            booking = window.booking
            what = "maintenance" if booking.is_maintenance else f"booked by {booking.holder}"
            verdict.fits = False
            verdict.text += f"; {what} {describe_period(booking, now)}"


def _round_down(seconds: float) -> float | None:
    """Return a round time limit within some seconds, or None if the time is too short for one."""
    seconds *= _OFFER_SHARE
    unit_s = next((unit for unit in (3600, 300, 60) if seconds >= 4 * unit), 1)
    return seconds // unit_s * unit_s if seconds >= 1 else None
