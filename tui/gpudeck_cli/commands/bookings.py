"""The command that books cards for a period: `book`."""

from argparse import Namespace

from gpudeck import booking_text, limits
from gpudeck.client.blocking import Client
from gpudeck.errors import Refused
from gpudeck.models.base import Problem
from gpudeck.models.booking import Booking, BookingPreflight, BookingRequest
from gpudeck.units import format_duration, parse_size
from gpudeck_cli.commands import Command
from gpudeck_cli.connect import connect
from gpudeck_cli.output.table import Cell, Styled, TableColumn, print_fields, print_table
from gpudeck_cli.parser import (
    Parser,
    argument_type,
    length_of_time,
    past_moment,
    start_moment,
    whole_number,
)
from gpudeck_cli.terminal import print_json, print_line, print_note, warn

_COLUMNS = (
    TableColumn("ID", right=True),
    TableColumn("STATE", drop_rank=3),
    TableColumn("FOR", min_width=10),
    TableColumn("GPUS", min_width=12),
    TableColumn("FROM"),
    TableColumn("UNTIL", drop_rank=1),
    TableColumn("LENGTH", right=True),
    TableColumn("REASON", min_width=10, drop_rank=2),
)
_FLAGS = {"start": "--from", "duration_s": "--for"}
_STATE_STYLES = {"active": "green", "planned": "", "released": "yellow"}


class BookCommand(Command):
    """Book whole GPUs for a period, list bookings and maintenance, or cancel one.

    During your booking, your jobs have first claim on the GPUs. Another person's job may use them
    only if its time limit ends before the booking starts, or if that job is preemptible. Times are
    in your own time zone.
    """

    examples = """
    gpudeck book add --gpus 4 --from "fri 09:00" --for 2d --dry-run
    gpudeck book add --gpus 8 --for 12h --host gpu1 --project deadline
    gpudeck book list
    gpudeck book cancel 3
    """

    def add_arguments(self, parser: Parser) -> None:
        add_subcommand = parser.add_subcommands("add|list|cancel")
        adding = add_subcommand("add", "book GPUs for a period")
        _add_booking_flags(adding)
        listing = add_subcommand("list", "list bookings and planned maintenance")
        listing.add_argument("--owner", metavar="NAME", help="only this person's bookings")
        listing.add_argument("--host", metavar="H", help="only bookings on this host")
        listing.add_argument(
            "--since",
            type=past_moment,
            metavar="WHEN",
            help="also list bookings that have ended since this time, like 30d (ago)",
        )
        cancel = add_subcommand("cancel", "cancel a booking, or end one that is in progress")
        cancel.add_argument(
            "id",
            type=whole_number(1, limits.LARGEST_ID),
            metavar="ID",
            help="the booking's id, from `gpudeck book list`",
        )
        for subparser, handler in ((adding, _add), (listing, _list), (cancel, _cancel)):
            subparser.set_defaults(handler=handler)
            subparser.add_url()
            subparser.add_json()

    def run(self, args: Namespace) -> int | None:
        with connect(args.url) as client:
            code: int | None = args.handler(client, args)
        return code


def _add_booking_flags(parser: Parser) -> None:
    add, count = parser.add_argument, whole_number(1, 1024)
    add(
        "--gpus",
        type=count,
        required=True,
        metavar="N",
        help="the number of whole GPUs on each host",
    )
    help_text = (
        "the start, like now, 2h (from now), 'fri 09:00' or 2031-05-01T09:00 (default: the "
        "earliest free slot)"
    )
    add("--from", dest="start", type=start_moment, metavar="WHEN", help=help_text)
    help_text = "the booking's length, like 8h or 2d"
    add(
        "--for",
        dest="duration_s",
        type=length_of_time,
        required=True,
        metavar="TIME",
        help=help_text,
    )
    add("--host", metavar="H", help="book on this host (default: any host with free GPUs)")
    add(
        "--nodes",
        type=count,
        metavar="N",
        help="book on this many hosts, for a multi-node job (default: 1)",
    )
    help_text = "the minimum memory of each GPU, like 40G"
    add("--vram", dest="vram_gb", type=argument_type(parse_size), metavar="SIZE", help=help_text)
    add("--gpu-model", metavar="MODEL", help="only GPUs of this model, like a100")
    add("--project", metavar="NAME", help="let this project's jobs use the GPUs too")
    add("--owner", metavar="NAME", help="book for this person (admins only)")
    add("--reason", metavar="TEXT", help="a note that is shown with the booking")
    add(
        "--dry-run",
        action="store_true",
        help="show the slot and the jobs that it would delay, without booking",
    )


def _add(client: Client, args: Namespace) -> int:
    given = {name: getattr(args, name) for name in BookingRequest.model_fields}
    fields = {name: value for name, value in given.items() if value is not None}
    if args.dry_run:
        preflight = client.preflight_booking(**fields)
        if args.json:
            print_json(preflight)
        else:
            _print_preflight(preflight)
        return 0 if preflight.ok else 1
    try:
        booking = client.book(**fields)
    except Refused as refusal:
        if not any(problem.offers for problem in refusal.problems):
            raise
        _print_problems(list(refusal.problems))
        return 1
    print_booking(booking, as_json=args.json)
    return 0


def print_booking(booking: Booking, *, as_json: bool = False) -> None:
    """Print a new booking or planned maintenance, and warn of what may be in its way."""
    if as_json:
        print_json(booking)
        return
    print_line(booking_text.confirmation_text(booking))
    for warning in booking.warnings:
        warn(warning)


def _print_preflight(preflight: BookingPreflight) -> None:
    if preflight.ok:
        print_line("The GPUs can be booked.", "green")
    else:
        print_line("The booking would be refused.", "red")
    print_fields(booking_text.preflight_facts(preflight))
    _print_problems(preflight.problems)


def _print_problems(problems: list[Problem]) -> None:
    """Print errors and warnings, with each way out as the flag to type."""
    for problem in problems:
        (print_note if problem.severity == "error" else warn)(problem.message)
        for offer in problem.offers:
            for name, text in booking_text.offer_texts(offer).items():
                print_note(f"  {_FLAGS[name]} {text}  {offer.label}", "cyan")


def _list(client: Client, args: Namespace) -> None:
    bookings = [
        booking
        for booking in client.bookings(since=args.since)
        if args.owner in (None, booking.owner)
        and args.host in (None, *(place.host for place in booking.places))
    ]
    if args.json:
        print_json(bookings)
    elif bookings:
        print_table(_COLUMNS, map(_row, bookings))
        for booking in bookings:
            for warning in booking.warnings:
                print_note(f"{booking.kind.capitalize()} {booking.id}: {warning}", "yellow")
    else:
        print_note("No booking matches; create one with `gpudeck book add`.")


def _row(booking: Booking) -> list[Cell]:
    start = booking.start
    # A booking that was cancelled before it began is stored as ending at its start.
    end = None if booking.end == start else booking.end
    return [
        booking.id,
        Styled(booking.state, _STATE_STYLES.get(booking.state, "dim")),
        booking_text.holder_text(booking),
        booking_text.places_text(booking.places),
        booking_text.moment_text(start),
        booking_text.moment_text(end) if end else None,
        format_duration((end - start).total_seconds()) if end else None,
        booking.reason,
    ]


def _cancel(client: Client, args: Namespace) -> None:
    booking = client.cancel_booking(args.id)
    if args.json:
        print_json(booking)
    else:
        cards = booking_text.places_text(booking.places)
        print_line(f"Cancelled {booking.kind} {booking.id}, on {cards}.")
