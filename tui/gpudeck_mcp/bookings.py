"""The MCP tools for bookings. Each docstring is the description that a model reads."""

from gpudeck.booking_text import places_text
from gpudeck.models.booking import Booking, BookingRequest
from gpudeck_mcp import arguments
from gpudeck_mcp.broker import McpBrokerClient
from gpudeck_mcp.truncation import Answer, count_of_total, first_items

_MAX_JOBS = 10


async def list_bookings(broker: McpBrokerClient, args: arguments.BookingsArguments) -> Answer:
    """Bookings and planned maintenance, soonest first."""
    matching = [each for each in await broker.bookings() if args.owner in (None, each.owner)]
    shown = matching[args.offset : args.offset + args.limit]
    return {"showing": count_of_total(len(shown), len(matching)), "bookings": [*map(_row, shown)]}


async def book(broker: McpBrokerClient, args: BookingRequest) -> Answer:
    """Book whole GPUs for a period, which keeps others' long jobs off them. Call with dry_run
    first, for the earliest free slot and the jobs that it would delay."""
    fields = args.model_dump(exclude_unset=True)
    if not args.dry_run:
        return _row(await broker.book(**fields))
    answer = await broker.preflight_booking(**fields)
    return answer.model_dump(include={"state", "ok", "earliest_start", "end"}) | {
        "cards": places_text(answer.places) or None,
        "errors": [each.message for each in answer.problems if each.severity == "error"],
        "warnings": first_items([p.message for p in answer.problems if p.severity == "warning"], 5),
        "delays": first_items([job.model_dump() for job in answer.delayed], _MAX_JOBS),
        "may_still_run": first_items([job.job_id for job in answer.staying], _MAX_JOBS),
    }


async def cancel_booking(broker: McpBrokerClient, args: arguments.BookingCancelArguments) -> Answer:
    """Cancel a booking, or end one that is in progress."""
    return _row(await broker.cancel_booking(args.booking_id))


def _row(booking: Booking) -> Answer:
    return booking.model_dump(exclude={"places", "created_at", "created_by"}) | {
        "cards": places_text(booking.places),
        "warnings": first_items(booking.warnings, 5),
    }
