"""Checks a request for a booking and finds its cards; and warns a job that bookings keep out."""

from dataclasses import dataclass
from datetime import UTC, datetime

from gpudeck.errors import did_you_mean
from gpudeck.models.access import Caller
from gpudeck.models.base import Offer
from gpudeck.models.booking import BookingRequest
from gpudeck.models.request import JobRequest
from gpudeck.units import format_duration, join_first, plural
from gpudeck_broker.core import bookings
from gpudeck_broker.core.accounts import PERSON_ROLES
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import Draft, JobDraft
from gpudeck_broker.core.model import Booking, Job, Shape
from gpudeck_broker.core.presets import Presets
from gpudeck_broker.core.rules import Limits, why_not_a_member
from gpudeck_broker.core.shape import request_shape

MAX_LIVE_BOOKINGS = 10_000
_CLASHES_NAMED = 3


@dataclass
class BookingDraft(Draft):
    """A booking that has not been made yet, with every problem of its request."""

    booking: Booking
    """The booking as it would be made, at the earliest free slot. Without one it has no places."""


def draft_booking(
    cluster: Cluster, request: BookingRequest, caller: Caller, limits: Limits, presets: Presets
) -> BookingDraft:
    """Find the cards and the period for a booking, and check the request. Nothing is changed."""
    now = cluster.now
    asked_at = request.start.timestamp() if request.start else now
    start = max(asked_at, now)
    owner = request.owner or caller.name
    end = start + request.duration_s
    draft = BookingDraft(
        Booking(
            0, "booking", owner, request.project, (), start, end, request.reason, now, caller.name
        )
    )
    if asked_at < now - bookings.LATE_START_S:
        draft.refuse(
            "start", f"That time was {format_duration(now - asked_at)} ago; give a later time."
        )
    if len(cluster.bookings) >= MAX_LIVE_BOOKINGS:
        draft.refuse(None, f"There are {MAX_LIVE_BOOKINGS:,} bookings already; cancel some first.")
    if request.host and request.host not in cluster.workers:
        hint = did_you_mean(request.host, cluster.workers)
        draft.refuse("host", f"No worker is named {request.host!r}{hint}.")
    else:
        _find_slot(cluster, draft, request)
    _check_holder(cluster, draft, request, caller, presets)
    if caller.role != "admin":
        _check_limits(cluster, draft, request, limits)
    return draft


def _shape_of(request: BookingRequest) -> Shape:
    job = JobRequest(
        cmd=["true"],
        host_pin=request.host or "any",
        **request.model_dump(include={"gpus", "vram_gb", "gpu_model"}),
    )
    return request_shape(job.model_copy(update={"nodes": request.nodes}))._replace(cpus=0)


def _find_slot(cluster: Cluster, draft: BookingDraft, request: BookingRequest) -> None:
    """Move the draft to the earliest free slot, which is an error if another was asked for."""
    booking, now, length_s = draft.booking, cluster.now, request.duration_s
    finder = cluster.scheduler.slot_finder(_shape_of(request), booking, now)
    why_never = finder.why_never()
    if why_never:
        most = max((len(worker.reading.cards) for worker in cluster.workers.values()), default=0)
        hint = (
            " To book GPUs on several hosts, give the number of nodes too."
            if request.gpus > most > 0
            else ""
        )
        draft.refuse("gpus", f"These GPUs cannot be booked: {why_never}.{hint}")
        return
    start = finder.earliest_start(booking.start, length_s)
    if start is None or (request.start and start != booking.start):
        clashes = finder.clashes(booking.start, booking.start + length_s)
        named = join_first([bookings.describe(each, now) for each in clashes], _CLASHES_NAMED)
        text = f"Too few GPUs are free in that period, because of {named}."
        if start is None:
            draft.refuse("start", f"{text} No later period is free either.")
            return
        changes = {"start": datetime.fromtimestamp(start, UTC).isoformat()}
        offer = Offer(label="Use the earliest free slot", changes=changes)
        text += f" The earliest free slot begins in {format_duration(start - now)}."
        draft.refuse("start", text, [offer])
    booking.start, booking.end = start, start + length_s
    booking.places = finder.places(start, start + length_s)
    for warning in bookings.warnings(cluster, booking):
        draft.warn(None, warning)


def _check_holder(
    cluster: Cluster, draft: BookingDraft, request: BookingRequest, caller: Caller, presets: Presets
) -> None:
    owner = draft.booking.owner
    if not caller.may_change(owner):
        draft.refuse("owner", f"Only an admin can book for {owner}; leave the owner out.")
    people = [token.name for token in cluster.tokens.values() if token.role in PERSON_ROLES]
    if people and owner not in (*people, caller.name):
        draft.warn("owner", f"No token is named {owner!r}{did_you_mean(owner, people)}.")
    error = why_not_a_member(caller, presets, request.project)
    if error:
        draft.refuse("project", error)
    project = presets.find_project(request.project)
    if request.project and (project is None or project.members is None):
        text = (
            f"The project {request.project} lists no members, so anybody can use the GPUs booked "
            "for it."
        )
        draft.warn("project", text)
    policy = cluster.policy
    cap = (
        project.max_gpus if project else policy.owner_max_gpus.get(owner, policy.max_gpus_per_owner)
    )
    if cap is not None and cap < request.gpus * request.nodes:
        holder = draft.booking.holder
        draft.warn(
            "gpus", f"The cap of {plural(cap, 'GPU')} on {holder} also applies during a booking."
        )


def _check_limits(
    cluster: Cluster, draft: BookingDraft, request: BookingRequest, limits: Limits
) -> None:
    booking, now = draft.booking, cluster.now
    if limits.max_booking_s and request.duration_s > limits.max_booking_s:
        most = format_duration(limits.max_booking_s)
        draft.refuse(
            "duration_s",
            f"A booking of {format_duration(request.duration_s)} is longer than the {most} "
            "allowed for users (max_booking_s in [limits]); shorten it, or ask an admin.",
            [Offer(label=f"Book {most}", changes={"duration_s": limits.max_booking_s})],
        )
    if limits.max_booking_ahead_s is not None and booking.start - now > limits.max_booking_ahead_s:
        draft.refuse(
            "start",
            f"The booking starts in {format_duration(booking.start - now)}, but users can book at "
            f"most {format_duration(limits.max_booking_ahead_s)} ahead (max_booking_ahead_s in "
            "[limits]); book it later, or ask an admin.",
        )
    if limits.max_booked_gpu_hours is not None:
        held = sum(
            each.gpus * ((each.end or 0) - max(each.start, now)) / 3600
            for each in cluster.bookings.values()
            if each.owner == booking.owner and not each.is_maintenance
        )
        total = held + request.gpus * request.nodes * request.duration_s / 3600
        if round(total, 6) > limits.max_booked_gpu_hours:
            draft.refuse(
                "gpus",
                f"{booking.owner} would have {total:,.6g} GPU hours booked, more than the "
                f"{limits.max_booked_gpu_hours:,g} allowed for users (max_booked_gpu_hours in "
                "[limits]); book less, or ask an admin.",
            )


def warn_of_bookings(cluster: Cluster, draft: JobDraft, job: Job) -> None:
    """Warn of a job that only bookings or maintenance keep out, and offer ways around them."""
    obstacle = cluster.scheduler.booking_obstacle(job, cluster.now)
    if obstacle and obstacle.offers():
        text = obstacle.reason(cluster.now).text
        draft.warn("max_wall_s", f"The job must wait: {text}.", obstacle.offers())
