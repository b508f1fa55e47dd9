"""The timeline screen, which loads the bars, and the caption and legend under its chart."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from weakref import WeakKeyDictionary

from rich.segment import Segment
from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding

from gpudeck import booking_text
from gpudeck.ansi import one_line
from gpudeck.errors import GpudeckError, Refused
from gpudeck.models.booking import Booking
from gpudeck.models.history import Timeline
from gpudeck.timeline_layout import BookedSpan, LaneKey, Span, Track, lay_out
from gpudeck.units import format_duration
from gpudeck_tui.feed import Feed
from gpudeck_tui.feed.polling import wait_at_most
from gpudeck_tui.text import (
    Line,
    clock_time,
    fit_line,
    join_parts,
    literal_text,
    place_text,
    width_of,
)
from gpudeck_tui.theme import Palette, state_style
from gpudeck_tui.timeline.booking_forms import BookingForm, MaintenanceForm
from gpudeck_tui.timeline.chart import TimelineChart
from gpudeck_tui.timeline.drawing import BOOKED_MARK, MAINTENANCE_FILL, KindColours
from gpudeck_tui.timeline.viewport import Viewport
from gpudeck_tui.widgets.canvas import LineCanvas
from gpudeck_tui.widgets.dialogs import ConfirmDialog
from gpudeck_tui.widgets.keys import KeyBar, SequentialKeyScreen
from gpudeck_tui.widgets.placement import time_ahead_text

_RELOAD_EVERY_S = 2.0
_BARS_PER_SECOND = 500
_MARGIN_SHARE = 0.5
_NO_WORKERS = "No worker has joined yet. Run `gpudeck agent` on a host to add one."
# A kind of command keeps its colour when the timeline is closed and opened again.
_colours: WeakKeyDictionary[Feed, KindColours] = WeakKeyDictionary()
_GAP = Segment("  ")


class TimelineScreen(SequentialKeyScreen[None]):
    """Shows what ran where and when, and to the right of now the forecast and the bookings."""

    HELP = (
        "Each bar is one attempt of a job, coloured by its program. Jobs that share a GPU are "
        "stacked in rows under that GPU. Faded, dotted bars are the forecast, and › marks a job "
        "whose end cannot be estimated yet. Tinted bands with a name are bookings, and hatched "
        "bands are maintenance. The mouse wheel scrolls; hold ctrl to zoom, or shift to pan."
    )
    DEFAULT_CSS = """
    TimelineScreen {
        & TimelineChart {
            height: 1fr;
            padding: 0 1;
            border: round $border;
            border-title-color: $primary;
            border-title-style: bold;
            border-subtitle-color: $warning;
        }
        & Legend { height: 1; padding: 0 2; }
        & Caption { height: 3; padding: 0 2; }
    }
    """
    BINDINGS = [
        Binding("n", "new", "book", tooltip="Book GPUs for a period"),
        Binding("x", "cancel_booking", "cancel", tooltip="Cancel the booking under the cursor"),
        Binding("m", "plan_maintenance", "maintenance", tooltip="Plan maintenance of this host"),
        Binding("b", "group", "lanes", tooltip="Show one lane per host or per GPU"),
        Binding("escape,t", "dismiss", "back"),
    ]

    def __init__(self, feed: Feed, *, job_id: int | None = None) -> None:
        super().__init__()
        self._feed = feed
        self._job_to_select = job_id
        self._by_card = True
        self._timeline: Timeline | None = None
        self._bookings: list[Booking] = []
        self._booking_to_select: int | None = None
        self._loaded_period = (0.0, 0.0)
        self._stale = asyncio.Event()
        now = feed.data_time()
        viewport = Viewport.for_recent_jobs(feed.jobs.values(), now)
        row = feed.jobs.get(job_id or 0)
        if row and row.started_at and row.finished_at:
            viewport = viewport.showing(row.started_at, row.finished_at, now)
        self._chart = TimelineChart(viewport, now, _colours.setdefault(feed, KindColours()))
        self._captions = (Caption(self._chart), Legend(self._chart))

    def compose(self) -> ComposeResult:
        yield self._chart
        yield from self._captions
        yield KeyBar()

    def on_mount(self) -> None:
        self._moved()
        self._keep_loading()

    def on_screen_resume(self) -> None:
        self._stale.set()

    async def action_open_job(self) -> None:
        span = self._chart.selected
        if isinstance(span, Span):
            tab = "why" if span.bar.forecast else "overview"
            await self.run_action(f"app.open_job({span.bar.job_id}, {tab!r})")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        caller = self._feed.caller
        if action == "cancel_booking":
            booking = self._selected_booking()
            return bool(
                booking
                and booking.state in ("planned", "active")
                and caller.may_change(booking.owner)
            )
        roles = {"new": ("admin", "user"), "plan_maintenance": ("admin",)}
        return action not in roles or caller.role in roles[action]

    async def action_new(self) -> None:
        form = BookingForm(self._feed.client, {"gpus": "1", "duration_s": "8h"})
        await self.app.push_screen(form, self._booked)

    async def action_plan_maintenance(self) -> None:
        track = self._chart.track
        form = MaintenanceForm(self._feed.client, {"host": track.lane[0] if track else ""})
        await self.app.push_screen(form, self._booked)

    async def action_cancel_booking(self) -> None:
        booking = self._selected_booking()
        if booking is None:
            return

        async def answered(yes: bool | None) -> None:
            try:
                if yes:
                    await self._feed.client.cancel_booking(booking.id)
            except GpudeckError as error:
                self.notify(str(error), severity="error")
            self._stale.set()

        facts = [booking_text.places_text(booking.places), booking_text.summary_text(booking)]
        effect = "The GPUs become available to every job again. Running jobs are not stopped."
        title = f"Cancel {booking.kind} {booking.id}?"
        await self.app.push_screen(
            ConfirmDialog(title, [*map(literal_text, facts)], effect), answered
        )

    def _selected_booking(self) -> Booking | None:
        span = self._chart.selected
        return span.booking if isinstance(span, BookedSpan) else None

    def _booked(self, booking: Booking | None) -> None:
        """Bring a new booking into sight, and select it once it has been loaded."""
        if booking is None:
            return
        self.notify(booking_text.confirmation_text(booking))
        chart, start = self._chart, booking.start.timestamp()
        if start > chart.viewport.end:
            chart.viewport = Viewport.calendar(chart.now).showing(start, start, chart.now)
        self._booking_to_select = booking.id
        self._stale.set()

    def action_group(self) -> None:
        self._by_card = not self._by_card
        self._show()

    @on(TimelineChart.Moved)
    def _moved(self) -> None:
        """Update the title and the captions, and reload if the viewport needs other data."""
        viewport = self._chart.viewport
        now = self._chart.now
        title = (
            f"Timeline by {'GPU' if self._by_card else 'host'}: {format_duration(viewport.span)}"
        )
        if viewport.past_share is None:
            title += f" from {clock_time(viewport.start, now)}"
        if title != self._chart.border_title:
            self._chart.border_title = title
        for caption in self._captions:
            caption.redraw()
        self.refresh_bindings()
        first, last = self._loaded_period
        is_cut_short = bool(self._timeline and self._timeline.truncated)
        is_finer = is_cut_short and last - first > viewport.span * (2 + 2 * _MARGIN_SHARE)
        if viewport.start < first or viewport.end > last or is_finer:
            self._stale.set()

    @work
    async def _keep_loading(self) -> None:
        """Reload at intervals, which grow with the number of bars, or when stale."""
        while True:
            if self.is_current:
                await self._load()
            bars = len(self._timeline.bars) if self._timeline else 0
            await wait_at_most(self._stale, max(_RELOAD_EVERY_S, bars / _BARS_PER_SECOND))
            self._stale.clear()

    async def _load(self) -> None:
        """Load the viewport's period with a margin on each side, so that panning need not wait."""
        now = self._feed.now()
        viewport = self._chart.viewport.at(now)
        margin = viewport.span * _MARGIN_SHARE
        first = max(0, viewport.start - margin)
        last = viewport.end + margin
        self._loaded_period = (first, last)
        since = datetime.fromtimestamp(min(first, now), UTC)
        until = datetime.fromtimestamp(last, UTC) if last < now else None
        try:
            self._timeline = await self._feed.client.timeline(since=since, until=until)
            with suppress(Refused):  # an older broker has no bookings
                self._bookings = await self._feed.client.bookings(since=since)
        except GpudeckError as error:
            self._chart.if_empty = str(error)
            self._chart.border_subtitle = literal_text(str(error)) if self._chart.tracks else None
            self._chart.redraw()
            return
        self._chart.if_empty = _NO_WORKERS
        cut_short = "too many attempts to show all; zoom in"
        self._chart.border_subtitle = cut_short if self._timeline.truncated else ""
        self._show()

    def _show(self) -> None:
        timeline = self._timeline
        if not timeline:
            return
        chart = self._chart
        now = timeline.now.timestamp()
        chart.colours.assign(bar.kind for bar in timeline.bars)
        chart.now = now
        chart.viewport = chart.viewport.at(now)
        chart.holder_colours.assign(
            each.project or each.owner for each in self._bookings if each.kind == "booking"
        )
        workers, bookings = self._feed.workers, self._bookings
        chart.show(lay_out(timeline.bars, workers, now, by_card=self._by_card, bookings=bookings))
        if self._booking_to_select in {booking.id for booking in bookings}:
            chart.go_to_booking(self._booking_to_select or 0)
            self._booking_to_select = None
        if self._job_to_select is not None:
            chart.go_to(self._job_to_select)
            self._job_to_select = None


class Caption(LineCanvas):
    """Describes the attempt or the booking at the cursor, and says when its lane comes free."""

    def __init__(self, chart: TimelineChart) -> None:
        super().__init__()
        self._chart = chart

    def draw(self, width: int, height: int) -> list[Line]:
        chart = self._chart
        palette = self.palette
        if not chart.track:
            return []
        lines = [[Segment("Nothing ran here in this period.", palette.muted)], []]
        span = chart.selected
        if isinstance(span, BookedSpan):
            lines = _booking_lines(span.booking, palette)
            if span.booking.warnings:
                lines.append([Segment(one_line(span.booking.warnings[0]), palette.warn)])
        elif span:
            lines = [
                _job_line(span, palette),
                [Segment(_times_text(span, chart.now), palette.muted)],
            ]
        if chart.viewport.end >= chart.now:
            outlook = lane_forecast(chart.tracks, chart.track.lane, chart.now)
            lines.append([Segment(outlook, palette.info)])
        return [fit_line(line, width) for line in lines]


class Legend(LineCanvas):
    """Names the colour of each kind of command that is in sight."""

    def __init__(self, chart: TimelineChart) -> None:
        super().__init__()
        self._chart = chart
        self._cached_kinds: list[str] = []
        self._cached_viewport = chart.viewport
        self._cached_tracks: Sequence[Track] = ()

    def draw(self, width: int, height: int) -> list[Line]:
        chart = self._chart
        palette = self.palette
        line: Line = []
        marks = "··· forecast"
        if any(track.booked for track in chart.tracks):
            marks += f"  {BOOKED_MARK}name booked  {MAINTENANCE_FILL * 3} maintenance"
        for kind in self._kinds() if len(palette.series) > 1 else ():
            entry = [
                Segment("■ ", chart.colours.of(kind, palette)),
                Segment(one_line(kind), palette.muted),
            ]
            if width_of(line + entry) <= width - len(marks) - 2:
                line += [*entry, _GAP]
        return [[*line, Segment(marks, palette.muted)]]

    def _kinds(self) -> list[str]:
        """Return the kinds in sight, sorted by name so that the legend holds still."""
        viewport = self._chart.viewport
        tracks = self._chart.tracks
        if self._cached_viewport != viewport or self._cached_tracks is not tracks:
            spans = (span for track in tracks for span in track.spans)
            kinds = {
                s.bar.kind for s in spans if s.end >= viewport.start and s.start <= viewport.end
            }
            self._cached_kinds = sorted(kinds)
            self._cached_viewport = viewport
            self._cached_tracks = tracks
        return self._cached_kinds


def lane_forecast(tracks: Sequence[Track], lane: LaneKey, now: float) -> str:
    """Say when a lane's jobs should be done, and which job is expected next."""
    spans = [span for track in tracks if track.lane == lane for span in track.spans]
    live = [span for span in spans if span.is_live]
    name = place_text(lane[0], None if lane[1] is None else [lane[1]])
    if not live:
        text = f"{name} has no jobs"
    elif any(span.is_open for span in live):
        text = f"{name} is busy, with no estimate of when it will be free"
    else:
        text = f"{name} should be free {time_ahead_text(max(span.end for span in live) - now, now)}"
    coming = min((s for s in spans if s.bar.forecast), key=lambda s: s.start, default=None)
    if coming:
        bar = coming.bar
        text += f"; next is job {bar.job_id} ({one_line(bar.owner)}): {one_line(bar.label)}"
    return text


def _booking_lines(booking: Booking, palette: Palette) -> list[Line]:
    parts = [
        Segment(f"{booking.kind.capitalize()} {booking.id}", palette.strong),
        Segment(booking.state, palette.good if booking.state == "active" else palette.muted),
    ]
    if booking.kind == "booking":
        parts.append(Segment(one_line(booking_text.holder_text(booking)), palette.text))
    parts.append(Segment(one_line(booking.reason or ""), palette.muted))
    cards = " ".join(place_text(place.host, place.gpu_indices) for place in booking.places)
    period = booking_text.period_text(booking.start, booking.end)
    return [
        join_parts(([part] for part in parts), _GAP),
        [Segment(f"{cards}: {period}", palette.muted)],
    ]


def _job_line(span: Span, palette: Palette) -> Line:
    bar = span.bar
    state = state_style(span.bar.state)
    parts = [
        Segment(str(bar.job_id), palette.strong),
        Segment(str(state), state.style(palette)),
        Segment(one_line(bar.owner), palette.muted),
        Segment(one_line(bar.label), palette.text),
    ]
    return join_parts(([part] for part in parts), _GAP)


def _times_text(span: Span, now: float) -> str:
    bar = span.bar
    start = clock_time(span.start, now)
    length = format_duration(span.end - span.start)
    where = place_text(bar.worker, bar.gpu_indices)
    if bar.rank:
        where += f", rank {bar.rank}"
    if bar.attempt:
        where += f", attempt {bar.attempt}"
    if bar.forecast:
        takes = "" if span.is_open else f", for about {length}"
        return f"{where}: should start {time_ahead_text(span.start - now, now)}{takes}"
    if span.is_live:
        ends = "" if span.is_open else f"; should end {time_ahead_text(span.end - now, now)}"
        return f"{where}: since {start}, for {format_duration(now - span.start)}{ends}"
    return f"{where}: {start} to {clock_time(span.end, now)}, for {length}"
