"""Carries out users' requests about bookings: make one, try one out, list them, cancel one."""

import asyncio
from math import inf

from gpudeck.errors import Refused
from gpudeck.models.access import Caller
from gpudeck.models.booking import BookingRequest
from gpudeck.models.validation import refusal
from gpudeck_broker.core import bookings
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Booking
from gpudeck_broker.core.preflight.bookings import BookingDraft, draft_booking
from gpudeck_broker.core.scheduler.slots import Delay
from gpudeck_broker.core.scheduler.timeline import gone_by
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.privacy import Privacy
from gpudeck_broker.service.views import View, booking_summary, format_timestamp

# In the rough microseconds by which a simulation counts its work.
_WORK_PER_TURN = 1000


async def book(broker: Broker, caller: Caller, request: BookingRequest) -> View:
    """Book cards. The cards are chosen in the commit, so two requests never get the same ones."""

    def change(cluster: Cluster) -> View:
        draft = _draft(broker, cluster, caller, request)
        if not draft.ok:
            raise refusal(draft.problems)
        view = _booking_view(cluster, bookings.add(cluster, draft.booking))
        return view | {"warnings": [problem.message for problem in draft.problems]}

    return await broker.writer.write(change)


async def preview(broker: Broker, caller: Caller, request: BookingRequest) -> View:
    """Say whether a booking could be made, its earliest slot, and which jobs are affected."""
    cluster = await broker.writer.read()
    draft = _draft(broker, cluster, caller, request)
    booking = draft.booking
    view: View = {"state": "dry-run", "ok": draft.ok, "problems": draft.problems}
    if not booking.places:
        return view
    staying = [
        {
            "job_id": attempt.job.id,
            "owner": attempt.job.spec.owner,
            "host": attempt.task.host,
            "gpu_indices": attempt.task.claim.gpu_indices,
            "ends_by": format_timestamp(end)
            if (end := gone_by(attempt, cluster.now)) < inf
            else None,
        }
        for attempt in bookings.staying_attempts(cluster, booking)
    ]
    delayed = [
        {"job_id": job.id, "owner": job.spec.owner, "delay_s": delay_s}
        for job, delay_s in await _find_delays(broker, cluster, booking)
    ]
    return view | {
        "earliest_start": format_timestamp(booking.start),
        "end": format_timestamp(booking.end),
        "places": _place_views(booking),
        "staying": staying,
        "delayed": delayed,
    }


async def list_bookings(
    broker: Broker, privacy: Privacy, since: float | None, until: float | None
) -> list[View]:
    """Return the live bookings in order of start; with `since`, also those that are over."""
    stored = []
    if since is not None:
        stored = await asyncio.to_thread(broker.history.bookings, since, until)
    cluster = await broker.writer.read()
    live = {
        booking.id: booking
        for booking in cluster.bookings.values()
        if booking.start < (until or inf) and (booking.end or inf) >= (since or 0)
    }
    found = {booking.id: booking for booking in stored} | live
    views = []
    for booking in sorted(found.values(), key=lambda each: (each.start, each.id)):
        view = _booking_view(cluster, booking)
        if privacy.hides(booking.owner) and not booking.is_maintenance:
            view["reason"] = None
        views.append(view)
    return views


async def cancel(broker: Broker, caller: Caller, booking_id: int) -> View:
    """Cancel a booking, or give back the rest of one that is in progress."""

    def change(cluster: Cluster) -> View:
        booking = bookings.find(cluster, booking_id)
        if booking.is_maintenance and caller.role != "admin":
            raise Refused(
                f"Booking {booking.id} is planned maintenance; only an admin can cancel it.", 403
            )
        if not caller.may_change(booking.owner):
            raise Refused(f"Booking {booking.id} is {booking.owner}'s; ask them or an admin.", 403)
        bookings.close(cluster, booking, "cancelled", caller.name)
        return _booking_view(cluster, booking)

    return await broker.writer.write(change)


async def review(broker: Broker) -> None:
    """Do what time has made due, and commit only if there is anything."""
    if not broker.writer.peek().bookings:
        return
    release_after_s = broker.config.settings.idle.release_booking_after_s
    cluster = await broker.writer.read_committed()
    if release_after_s:
        broker.writer.write_volatile(bookings.note_use)
    if bookings.needs_review(cluster, release_after_s):
        await broker.writer.write(lambda cluster: bookings.review(cluster, release_after_s))


def _draft(
    broker: Broker, cluster: Cluster, caller: Caller, request: BookingRequest
) -> BookingDraft:
    settings = broker.config.settings
    return draft_booking(cluster, request, caller, settings.limits, settings.presets)


async def _find_delays(broker: Broker, cluster: Cluster, booking: Booking) -> list[Delay]:
    """Run the comparison in slices, between which the broker answers other requests."""
    steps = cluster.scheduler.find_delays(booking, cluster.now)
    work = 0.0
    while True:
        try:
            work += next(steps)
        except StopIteration as done:
            delays: list[Delay] = done.value
            return delays
        if work >= _WORK_PER_TURN:
            work = 0
            await asyncio.sleep(0)
            await broker.writer.read()


def _booking_view(cluster: Cluster, booking: Booking) -> View:
    is_live = cluster.bookings.get(booking.id) is booking
    return booking_summary(booking) | {
        "places": _place_views(booking),
        "reason": booking.reason,
        "created_at": format_timestamp(booking.created_at),
        "created_by": booking.created_by,
        "warnings": bookings.warnings(cluster, booking) if is_live else [],
    }


def _place_views(booking: Booking) -> list[View]:
    return [{"host": place.host, "gpu_indices": place.gpu_indices} for place in booking.places]
