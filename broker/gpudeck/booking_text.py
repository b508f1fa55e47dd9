"""The wording of bookings that the command line and the cockpit share.

Times are in the reader's zone. Each end of a period is converted by itself, so a period that
crosses a change to or from summer time names both zones.
"""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

from gpudeck.display import Fact
from gpudeck.errors import GpudeckError
from gpudeck.models.base import Offer
from gpudeck.models.booking import (
    BookedPlace,
    Booking,
    BookingPreflight,
    BookingSummary,
    DelayedJob,
    StayingJob,
)
from gpudeck.units import first_few, format_duration

_JOBS_NAMED = 5


def moment_text(moment: datetime, *, zone: bool = True) -> str:
    """Write a moment like `Fri 2 May 09:00 CEST`."""
    local = moment.astimezone()
    return f"{local:%a} {local.day} {local:%b %H:%M}" + (f" {local:%Z}" if zone else "")


def period_text(start: datetime, end: datetime | None) -> str:
    """Write a period like `Fri 2 May 09:00 to 17:00 CEST (8h)`."""
    if end is None:
        return f"{moment_text(start)} until an admin ends it"
    first, last = start.astimezone(), end.astimezone()
    begins = moment_text(start, zone=first.utcoffset() != last.utcoffset())
    ends = f"{last:%H:%M %Z}" if first.date() == last.date() else moment_text(end)
    return f"{begins} to {ends} ({format_duration(end.timestamp() - start.timestamp())})"


def places_text(places: Sequence[BookedPlace]) -> str:
    """Write a booking's cards like `gpu1:2,3 gpu2:0,1`, and a whole host by its name."""
    return " ".join(
        f"{place.host}:{','.join(map(str, place.gpu_indices))}".rstrip(":") for place in places
    )


def holder_text(booking: BookingSummary) -> str:
    """Name whom a booking is for: `ana`, `vision (ana)` or `maintenance`."""
    if booking.kind == "maintenance":
        return "maintenance"
    return f"{booking.project} ({booking.owner})" if booking.project else booking.owner


def summary_text(booking: BookingSummary) -> str:
    """Say who has a card and when."""
    who = "maintenance" if booking.kind == "maintenance" else f"booked by {holder_text(booking)}"
    return f"{who}, {period_text(booking.start, booking.end)}"


def confirmation_text(booking: Booking) -> str:
    """Say in a sentence what has just been booked or planned."""
    cards, period = places_text(booking.places), period_text(booking.start, booking.end)
    if booking.kind == "maintenance":
        return f"Maintenance {booking.id}: {cards} is out of service from {period}."
    return f"Booking {booking.id}: {holder_text(booking)} has {cards} from {period}."


def newest_maintenance(bookings: Sequence[Booking], host: str) -> Booking:
    """Pick out the maintenance that a drain has just planned, since its answer is the worker."""
    planned = [
        each for each in bookings if each.kind == "maintenance" and each.places[0].host == host
    ]
    if not planned:
        raise GpudeckError(f"The maintenance of {host} is already over.")
    return max(planned, key=lambda each: each.id)


def offer_texts(offer: Offer) -> dict[str, str]:
    """Return what to type, by field, to take a way out of a refused booking."""
    if "duration_s" in offer.changes:
        return {"duration_s": format_duration(offer.changes["duration_s"])}
    minute = math.ceil(datetime.fromisoformat(offer.changes["start"]).timestamp() / 60)
    start = datetime.fromtimestamp(minute * 60, UTC).astimezone()
    return {"start": start.isoformat(timespec="minutes")}


def preflight_facts(preflight: BookingPreflight) -> list[Fact]:
    """Give a dry run's slot, the queued jobs to be delayed, and the running jobs that may stay."""
    if preflight.earliest_start is None:
        return []
    return [
        ("Free slot", period_text(preflight.earliest_start, preflight.end)),
        ("GPUs", places_text(preflight.places)),
        (
            "Delays",
            first_few([*map(_delayed_text, preflight.delayed)], _JOBS_NAMED) or "no queued job",
        ),
        (
            "May still run",
            first_few([*map(_staying_text, preflight.staying)], _JOBS_NAMED) or "no job",
        ),
    ]


def _delayed_text(job: DelayedJob) -> str:
    delay = "" if job.delay_s is None else f" by {format_duration(job.delay_s)}"
    return f"job {job.job_id} ({job.owner}){delay}"


def _staying_text(job: StayingJob) -> str:
    limit = f"until {moment_text(job.ends_by)}" if job.ends_by else "with no time limit"
    return f"job {job.job_id} ({job.owner}) {limit}"
