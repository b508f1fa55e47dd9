"""Bookings in the command line, the MCP server and the cockpit, and their times in any zone."""

import time
from datetime import UTC, datetime

import pytest

from gpudeck import JobRequest
from gpudeck.booking_text import period_text
from gpudeck.errors import BadValue
from gpudeck.units import parse_start
from gpudeck_tui.timeline.viewport import Viewport
from gpudeck_tui.widgets.charts import ticks
from tests.support.cli import Cli
from tests.support.cockpit import open_cockpit
from tests.tui.mcp.conftest import Assistant

BERLIN = "CET-1CEST,M3.5.0,M10.5.0/3"
FRIDAY_BEFORE_SUMMER = datetime(2031, 3, 28, 12, tzinfo=UTC).timestamp()


@pytest.fixture
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", BERLIN)
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("sat 9:00", "2031-03-29 08:00"),
        ("Monday 09:00", "2031-03-31 07:00"),
        ("fri 09:00", "2031-04-04 07:00"),
        ("tomorrow 09:00", "2031-03-29 08:00"),
        ("18:00", "2031-03-28 17:00"),
        ("3d", "2031-03-31 12:00"),
        ("2031-10-26T02:30+01:00", "2031-10-26 01:30"),
    ],
)
def test_a_start_is_read_by_the_clock_of_its_own_day(in_berlin, text, utc):
    assert f"{parse_start(text, FRIDAY_BEFORE_SUMMER):%F %R}" == utc


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("sun 02:30", "skip 02:30"),
        ("2031-10-26 02:30", r"02:30\+02:00 or 2031-10-26T02:30\+01:00"),
        ("someday 09:00", "not a time"),
        ("25:00", "not a time"),
    ],
)
def test_a_time_that_is_skipped_or_repeated_is_refused(in_berlin, text, why):
    with pytest.raises(BadValue, match=why):
        parse_start(text, FRIDAY_BEFORE_SUMMER)


def test_periods_and_the_calendars_days_are_right_across_the_change(in_berlin):
    start, end = (parse_start(text, FRIDAY_BEFORE_SUMMER) for text in ("sat 9:00", "sun 9:00"))
    assert period_text(start, end) == "Sat 29 Mar 09:00 CET to Sun 30 Mar 09:00 CEST (23h)"
    friday = parse_start("2031-03-28", 0).timestamp()
    labels = ticks(friday, friday + 14 * 86400, 14 * 24, weekdays=True)
    assert [labels[hour] for hour in (48, 71, 95)] == ["Sun 30", "Mon 31", "Apr 1"]


def test_the_calendar_stays_put_for_a_booking_of_the_next_hours():
    now = FRIDAY_BEFORE_SUMMER
    calendar = Viewport.calendar(now)
    assert calendar.showing(now + 3600, now + 7200, now) == calendar
    later = now + 30 * 86400
    assert calendar.showing(later, later, now).end > later


def test_the_commands(broker, in_berlin):
    broker.agent("a", [24, 24])
    deck = Cli(broker.env)
    for _ in range(2):
        broker.client.submit(JobRequest(cmd=["train"], gpus=2))
    add = (
        "book",
        "add",
        "--gpus",
        2,
        "--from",
        "2131-03-24T18:00",
        "--for",
        "1d",
        "--owner",
        "ana",
    )
    dry = deck.ok(*add, "--dry-run").out
    assert "Sat 24 Mar 18:00 CET to Sun 25 Mar 19:00 CEST (1d)" in dry
    assert "job 2 (" in dry and "with no time limit" in dry
    assert "Booking 1: ana has a:0,1" in deck.ok(*add).out
    assert "--from 2131-03-25T19:00+02:00" in deck.fails(*add)
    planned = deck.ok("drain", "a", "--gpu", 1, "--at", "2h", "--for", "1h", "--reason", "fan")
    assert "Maintenance 2: a:1 is out" in planned.out and "Job 1" in planned.err
    assert "fan" in deck.ok("book", "list").out
    assert [each["id"] for each in deck.ok("book", "list", "--owner", "ana", "--json").json] == [1]
    assert "booked by ana" in deck.ok("workers", "--cards").out
    assert "booked by ana" in deck.ok("why", 2).out
    assert "Cancelled maintenance 2" in deck.ok("book", "cancel", 2).out
    rows = [row.split() for row in deck.ok("book", "list", "--since", "1d").out.splitlines()]
    [cancelled] = [row for row in rows if row[:2] == ["2", "cancelled"]]
    assert cancelled[-3:] == ["–", "–", "fan"], "it never began, so it has no end and no length"
    assert "above zero" in deck.fails("book", "add", "--gpus", 1, "--for", 0)


def test_the_mcp_tools(broker):
    broker.agent("a", [24])
    ai = Assistant(broker.connection)
    fields = {"gpus": 1, "start": "2h", "duration_s": "1h"}
    assert ai("book", dry_run=True, **fields)["cards"] == "a:0"
    assert ai("book", **fields)["id"] == ai("bookings")["bookings"][0]["id"] == 1
    assert ai("workers", host="a")["cards"][0]["booking"]["id"] == 1
    assert "earliest free slot" in ai.fails("book", **fields)
    assert ai("booking_cancel", booking_id=1)["state"] == "cancelled"


@pytest.mark.slow
async def test_the_cockpit_books_with_a_live_preflight_draws_the_booking_and_cancels_it(broker):
    broker.agent("a", [24])
    broker.client.book(gpus=1, start="1d", duration_s="2d", owner="ben")
    token = broker.client.create_token("ana").secret
    async with open_cockpit(broker, size=(80, 24), token=token) as cockpit:
        await cockpit.wait_for_text("→ ben")
        await cockpit.press("t", "c")
        await cockpit.wait_for_text("14d", "▶ben", "Booking 1")
        await cockpit.press("x", "m", "n")
        await cockpit.wait_for_text("The GPUs can be booked", "no queued job")
        await cockpit.press("tab", "tab", *"2d", "tab", *"4d", "tab", "tab", *"[b]x")
        await cockpit.wait_for_text("because of booking 1", "Use the earliest free slot")
        await cockpit.press("f2")
        await cockpit.wait_for_text("The GPUs can be booked")
        await cockpit.press("shift+tab", "shift+tab", "end", "x")
        await cockpit.wait_for_text("✗ For: '4dx' is not a length of time")
        await cockpit.press("backspace", "enter")
        await cockpit.wait_for_text("▶ana: [b]x")
        await cockpit.press("x", "y")
        await cockpit.wait_for_no_text("▶ana")
    assert [each.owner for each in broker.client.bookings()] == ["ben"]


async def test_an_admin_plans_maintenance_and_the_submit_form_offers_the_ways_in(broker):
    broker.agent("a", [24])
    async with open_cockpit(broker) as cockpit:
        await cockpit.press("t")
        await cockpit.wait_for_text("a:0 has no jobs")
        await cockpit.press("m", *"1d", "tab", *"3d", "enter")
        await cockpit.wait_for_text("▶maintenance╱")
        await cockpit.press("escape")
        await cockpit.wait_for_text("→ maintenance")
        await cockpit.press("n", *"true")
        await cockpit.wait_for_text("Set the time limit to 22h", "Make the job preemptible")
        await cockpit.wait_for_text("must wait")
        assert cockpit.text().count("must wait") == 1  # by the field; the headline has the reason
