"""Bookings and planned maintenance: making them, ending them, and looking after them meanwhile.

    planned ──▶ active ──▶ ended
       └──────────┴──────▶ cancelled, or released for standing unused

The scheduler keeps jobs off the cards by the clock alone (`scheduler/timeline.py`). `review` only
stores and announces what follows from that, so a late review never lets a job in.
"""

from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from typing import Any

from gpudeck.models.access import Caller
from gpudeck.models.agent import FoundProcess
from gpudeck.models.booking import BookingState
from gpudeck.models.worker import Drain
from gpudeck.units import format_duration
from gpudeck_broker.core import lifecycle, start_deadlines, workers
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.errors import Conflict, NotFound
from gpudeck_broker.core.model import Attempt, BookedCards, Booking, Job, Shape, Worker
from gpudeck_broker.core.scheduler.booking_reasons import describe_period
from gpudeck_broker.core.scheduler.slots import may_outlast
from gpudeck_broker.core.scheduler.timeline import MARGIN_S, Party, gone_by, holds, terms_of

LATE_START_S = 300
"""A start that lies no further in the past than this means now."""

_Step = Callable[[], None]


def find(cluster: Cluster, booking_id: int) -> Booking:
    """Return a booking that is planned or in progress, or say why there is none."""
    if booking_id in cluster.bookings:
        return cluster.bookings[booking_id]
    if booking_id < cluster.next_booking_id:
        raise Conflict(f"Booking {booking_id} is already over.")
    raise NotFound(f"There is no booking {booking_id}; `gpudeck book list` shows them.")


def describe(booking: Booking, now: float) -> str:
    """Name a booking with its holder and its period, for a message."""
    holder = "" if booking.is_maintenance else f"{booking.holder}, "
    period = describe_period(booking, now)
    if booking.start > now and booking.end:
        period += f" for {format_duration(booking.end - booking.start)}"
    return f"{booking.kind} {booking.id} ({holder}{period})"


# Beginning and ending


def add(cluster: Cluster, booking: Booking) -> Booking:
    """Give an id to a booking that overlaps no other, and store the booking."""
    booking.id = cluster.next_booking_id
    cluster.next_booking_id += 1
    index(cluster, booking)
    _record(cluster, booking, "planned", by=booking.created_by)
    if booking.start <= cluster.now:
        _record(cluster, booking, "active")
    return booking


def index(cluster: Cluster, booking: Booking) -> None:
    """Put a new or reloaded booking among the live ones, and on the scheduler's timeline."""
    cluster.bookings[booking.id] = booking
    booking.used_at = max(booking.start, cluster.now)
    cluster.scheduler.booking_added(booking, cluster.now)
    _update_workers(cluster, booking)


def close(cluster: Cluster, booking: Booking, state: BookingState, by: str | None = None) -> None:
    """End a booking, and open its cards to every job. Jobs that run there go on."""
    del cluster.bookings[booking.id]
    cluster.scheduler.booking_removed(booking)
    booking.end = max(booking.start, min(booking.end or inf, cluster.now))
    _record(cluster, booking, state, by=by)


def plan_maintenance(cluster: Cluster, host: str, request: Drain, caller: Caller) -> Booking:
    """Plan an outage of a host or of one card, unless a booking or another outage is in the way."""
    worker, now = workers.find_worker(cluster, host), cluster.now
    place = BookedCards(host, (), ())
    if request.gpu is not None:
        place = BookedCards(host, tuple(workers.card_uuids(worker, request.gpu)), (request.gpu,))
    start = request.at.timestamp() if request.at else now
    if start < now - LATE_START_S:
        raise Conflict(f"That time was {format_duration(now - start)} ago; give a later time.")
    start = max(start, now)
    end = start + request.duration_s if request.duration_s else None
    for other in worker.bookings:
        cards = other.place_on(host).cards
        shares_cards = not cards or not place.cards or set(cards) & set(place.cards)
        if shares_cards and other.start < (end or inf) and start < (other.end or inf):
            raise Conflict(
                f"That period overlaps {describe(other, now)}; choose another period, or first "
                f"run `gpudeck book cancel {other.id}`."
            )
    name = caller.name
    booking = Booking(0, "maintenance", name, None, (place,), start, end, request.reason, now, name)
    return add(cluster, booking)


def end_maintenance(cluster: Cluster, host: str, gpu: int | None, by: str) -> None:
    """End the maintenance that is in progress on a card, or anywhere on a host."""
    for booking in workers.find_worker(cluster, host).maintenance():
        if gpu is None or gpu in booking.place_on(host).gpu_indices:
            close(cluster, booking, "ended", by)


def delete_worker(cluster: Cluster, host: str, by: str, *, is_connected: bool = True) -> None:
    """Delete a silent worker, and cancel every booking that includes the worker."""
    worker = workers.find_worker(cluster, host)
    workers.delete(cluster, host, by, is_connected=is_connected)
    for booking in worker.bookings:
        close(cluster, booking, "cancelled", by)


def _record(cluster: Cluster, booking: Booking, state: BookingState, by: str | None = None) -> None:
    booking.state = state
    _announce(cluster, booking, "started" if state == "active" else state, by=by)


def _announce(cluster: Cluster, booking: Booking, what: str, **payload: Any) -> None:
    """Store a booking and log an event. The reason stays out, as everybody can read events."""
    cluster.changes.bookings[booking.id] = booking
    _update_workers(cluster, booking)
    cluster.emit(
        f"{booking.kind}_{what}",
        booking=booking.id,
        owner=booking.owner,
        cards={place.host: place.gpu_indices for place in booking.places},
        starts_in_s=max(0, round(booking.start - cluster.now)) or None,
        duration_s=round(booking.end - booking.start) if booking.end else None,
        **payload,
    )
    cluster.changes.events[-1].project = booking.project


def _update_workers(cluster: Cluster, booking: Booking) -> None:
    for place in booking.places:
        worker = cluster.workers.get(place.host)
        if worker:
            live = [each for each in worker.bookings if each is not booking]
            live += [booking] if booking.id in cluster.bookings else []
            worker.bookings = sorted(live, key=lambda each: each.start)
            if booking.is_maintenance:
                cluster.scheduler.worker_changed(worker.host)


# What stands in a booking's way


def attempts_on(cluster: Cluster, booking: Booking) -> Iterator[Attempt]:
    """Yield the open attempts on a booking's cards, or on the host that is to be maintained."""
    for place in booking.places:
        worker = cluster.workers.get(place.host)
        for attempt in worker.attempts.values() if worker else ():
            if not place.cards or not set(place.cards).isdisjoint(attempt.task.claim.cards):
                yield attempt


def staying_attempts(cluster: Cluster, booking: Booking) -> list[Attempt]:
    """Return the attempts that may still be on the cards at the start, and cannot be stopped."""
    attempts = attempts_on(cluster, booking)
    return [attempt for attempt in attempts if may_outlast(attempt, booking, cluster.now)]


def warnings(cluster: Cluster, booking: Booking) -> list[str]:
    """Say what may keep a booking's cards from being free in time."""
    found = []
    for attempt in staying_attempts(cluster, booking):
        left_s = gone_by(attempt, cluster.now) - cluster.now
        limit = (
            f"may run for {format_duration(left_s)} more" if left_s < inf else "has no time limit"
        )
        there = "is still" if booking.start <= cluster.now else "may still be"
        job = attempt.job
        found.append(
            f"Job {job.id} ({job.spec.owner}) {there} on {attempt.task.host}: it {limit}, "
            "and is not preemptible."
        )
    for place in () if booking.is_maintenance else booking.places:
        worker = cluster.workers[place.host]
        if worker.state != "online" or worker.drain_reason is not None:
            found.append(f"{place.host} is {'drained' if worker.drain_reason else worker.state}.")
        broken = _unusable_cards(worker, place)
        for uuid, number in zip(place.cards, place.gpu_indices, strict=True):
            if uuid in broken:
                found.append(f"GPU {number} of {place.host} is faulty, drained or gone.")
    return found


def why_limit_cannot_grow(cluster: Cluster, job: Job, limit_s: float | None) -> str | None:
    """Return why a job that has a host may not have a new time limit, or None if allowed."""
    request, now = job.spec.request, cluster.now
    if request.preemptible or not job.live or (limit_s or inf) <= (request.max_wall_s or inf):
        return None
    for attempt in job.live.ranks:
        began_at = attempt.started_at or now
        stop_s = request.checkpoint_grace_s + MARGIN_S
        booking = cluster.scheduler.next_booking_closed_to(attempt, now)
        if booking and attempt.is_live and began_at + (limit_s or inf) + stop_s > booking.start:
            most_s = booking.start - began_at - stop_s
            fix = "once it has ended, rerun it with --resume"
            if most_s >= (request.max_wall_s or 0) + 60:
                fix = f"the longest limit that fits is {format_duration(_shown_exactly(most_s))}"
            return (
                f"With that time limit, job {job.id} would overlap {describe(booking, now)}; {fix}."
            )
    return None


def why_cannot_adopt(
    cluster: Cluster, worker: Worker, party: Party, process: FoundProcess
) -> str | None:
    """Return why a process that began on booked cards may not become a job, or None."""
    began_at = cluster.now - process.age_s
    for booking in worker.bookings:
        cards = booking.place_on(worker.host).cards
        shares_cards = not cards or not set(cards).isdisjoint(process.cards)
        if shares_cards and booking.created_at < began_at and not holds(party, booking):
            return (
                "The process has no time limit, and was started after "
                f"{describe(booking, cluster.now)} was planned there. Stop the process, and "
                "submit its command with --max-wall or --preemptible."
            )
    return None


def _shown_exactly(seconds: float) -> float:
    """Round down to what `format_duration` shows in full."""
    return seconds - seconds % (3600 if seconds >= 86400 else 60)


def _unusable_cards(worker: Worker, place: BookedCards) -> set[str]:
    sound = {card.uuid for card in worker.reading.cards if not card.is_faulty}
    return set(place.cards) - (sound - worker.drained_cards)


# As time passes


def note_use(cluster: Cluster) -> None:
    """Note which bookings are in use, for the release of the others. This needs no commit.

    A booking also counts as used while a job of its holder waits for it, or its host is away.
    """
    now = cluster.now
    for booking in cluster.bookings.values():
        if booking.state != "active" or booking.is_maintenance:
            continue
        hosts = (cluster.workers[place.host] for place in booking.places)
        if (
            any(holds(terms_of(each.job).party, booking) for each in attempts_on(cluster, booking))
            or any(host.state != "online" or host.drain_reason is not None for host in hosts)
            or cluster.scheduler.has_waiting_holder(booking, now)
        ):
            booking.used_at, booking.warned_at = now, None


def needs_review(cluster: Cluster, release_after_s: float | None) -> bool:
    """Whether `review` has anything to do. Nothing is changed."""
    return any(_due_step(cluster, each, release_after_s) for each in cluster.bookings.values())


def review(cluster: Cluster, release_after_s: float | None) -> None:
    """Begin and end bookings, release unused ones, replace broken cards and clear for outages."""
    for booking in list(cluster.bookings.values()):
        while booking.id in cluster.bookings and (
            step := _due_step(cluster, booking, release_after_s)
        ):
            step()


def _due_step(cluster: Cluster, booking: Booking, release_after_s: float | None) -> _Step | None:
    """Return the next thing to do about a booking now, if there is any."""
    now = cluster.now
    if now >= (booking.end or inf):
        return partial(close, cluster, booking, "ended")
    if booking.state == "planned" and now >= booking.start:
        return partial(_record, cluster, booking, "active")
    stop = _due_call_off(cluster, booking)
    if stop or booking.is_maintenance:
        return stop or _due_eviction(cluster, booking)
    for place in booking.places:
        if replacement := _replacement(cluster, booking, place):
            return partial(_move, cluster, booking, replacement)
    if booking.state != "active" or release_after_s is None:
        return None
    notice_s = release_after_s / 2
    if booking.warned_at is None and now - booking.used_at >= notice_s:
        return partial(_warn_of_release, cluster, booking, notice_s)
    if booking.warned_at is not None and now - booking.warned_at >= notice_s:
        return partial(close, cluster, booking, "released")
    return None


def _warn_of_release(cluster: Cluster, booking: Booking, notice_s: float) -> None:
    booking.warned_at = cluster.now
    _announce(cluster, booking, "unused", release_in_s=notice_s)


def _due_call_off(cluster: Cluster, booking: Booking) -> _Step | None:
    """Requeue a job that is too late to start, and that its agent would start all the same."""
    for attempt in attempts_on(cluster, booking):
        if start_deadlines.is_missed_on_older_agent(cluster, attempt):
            cause = "the broker, as a late start could have run into a booking or maintenance"
            return partial(lifecycle.preempt, cluster, attempt, cause, "requeued")
    return None


def _due_eviction(cluster: Cluster, booking: Booking) -> _Step | None:
    """Stop a preemptible job just early enough for its grace time to end before an outage."""
    for attempt in attempts_on(cluster, booking):
        terms = terms_of(attempt.job)
        is_due = terms.party.preemptible and cluster.now + terms.hold_s > booking.start
        if is_due and attempt.is_live and not attempt.stop:
            cause = f"maintenance of {attempt.task.host}"
            return partial(lifecycle.preempt, cluster, attempt, cause, booking=booking.id)
    return None


def _replacement(cluster: Cluster, booking: Booking, place: BookedCards) -> BookedCards | None:
    """Swap one broken card for a sound one of the same model and host that is sure to be clear."""
    worker = cluster.workers[place.host]
    broken = _unusable_cards(worker, place)
    if not broken or worker.state != "online":
        return None
    uuid = min(broken)
    by_uuid = {card.uuid: card for card in worker.reading.cards}
    finder = cluster.scheduler.slot_finder(
        Shape(1, True, cpus=0, host=place.host), booking, cluster.now
    )
    for spare in finder.clear_cards(
        place.host, max(booking.start, cluster.now), booking.end or inf
    ):
        card = worker.reading.cards[spare]
        if uuid not in by_uuid or card.model == by_uuid[uuid].model:
            kept = [
                each for each in zip(place.gpu_indices, place.cards, strict=True) if each[1] != uuid
            ]
            indices, uuids = zip(*sorted([*kept, (card.index, card.uuid)]), strict=True)
            return BookedCards(place.host, uuids, indices)
    return None


def _move(cluster: Cluster, booking: Booking, place: BookedCards) -> None:
    cluster.scheduler.booking_removed(booking)
    booking.places = tuple(place if old.host == place.host else old for old in booking.places)
    cluster.scheduler.booking_added(booking, cluster.now)
    _announce(cluster, booking, "moved")
