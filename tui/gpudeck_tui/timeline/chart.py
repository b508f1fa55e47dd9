"""The timeline's chart widget: its cursor, and its keys that pan and zoom."""

from collections.abc import Sequence

from textual import events
from textual.binding import Binding
from textual.message import Message

from gpudeck.timeline_layout import BookedSpan, Span, Track
from gpudeck_tui.text import Line, wrap_hanging
from gpudeck_tui.timeline.drawing import BarPainter, KindColours, LaneGrid, ScreenLine
from gpudeck_tui.timeline.viewport import Viewport
from gpudeck_tui.widgets.canvas import LineCanvas

_PAN_SHARE = 0.25


class TimelineChart(LineCanvas, can_focus=True):
    """Shows the timeline's lanes, with a cursor that selects an attempt or a booking."""

    BINDINGS = [
        Binding("enter", "screen.open_job", "open", tooltip="Open the job under the cursor"),
        Binding("left", "step(-1)", "previous job", show=False),
        Binding("right", "step(1)", "next job", show=False),
        Binding("plus,equals_sign", "zoom(-1)", "zoom in", tooltip="Zoom in"),
        Binding("minus", "zoom(1)", "out", tooltip="Zoom out"),
        Binding("less_than_sign,shift+left", "pan(-1)", "earlier", tooltip="Pan to the past"),
        Binding("greater_than_sign,shift+right", "pan(1)", "later", tooltip="Pan to the future"),
        Binding("0,home", "now", "now", tooltip="Go back to the present"),
        Binding("c", "calendar", "calendar", tooltip="Show the next two weeks"),
        Binding("j,down", "move(1)", "lane below", show=False),
        Binding("k,up", "move(-1)", "lane above", show=False),
        Binding("pagedown", "page(1)", "page down", show=False),
        Binding("pageup", "page(-1)", "page up", show=False),
        Binding("g", "move(-1000000)", "first lane", show=False),
        Binding("G", "move(1000000)", "last lane", show=False),
    ]

    class Moved(Message):
        """Posted when the cursor or the viewport has moved."""

    def __init__(self, viewport: Viewport, now: float, colours: KindColours) -> None:
        super().__init__()
        self.viewport = viewport
        self.now = now
        self.colours = colours
        self.holder_colours = KindColours()
        self.tracks: Sequence[Track] = ()
        self.selected: Span | BookedSpan | None = None
        self.if_empty = "Loading…"
        self._row = 0
        self._top = 0
        self._grid = LaneGrid(())
        self._screen_lines: list[ScreenLine] = []

    @property
    def track(self) -> Track | None:
        return self.tracks[self._row] if self.tracks else None

    def show(self, tracks: Sequence[Track]) -> None:
        """Replace the tracks. The cursor stays with its attempt, or failing that in its lane."""
        old = self.track
        key = self.selected.key if self.selected else None
        self.tracks = tracks
        self._grid = LaneGrid(tracks)
        rows = [n for n, track in enumerate(tracks) if old and track.lane == old.lane]
        for row in (*rows, *range(len(tracks))):
            span = next((s for s in tracks[row].all_spans() if s.key == key), None)
            if span:
                self._row = row
                self.selected = span
                break
        else:
            self._row = rows[min(old.number, len(rows) - 1)] if old and rows else 0
            self.selected = self._nearest(self._pivot())
        self._moved()

    def go_to(self, job_id: int) -> None:
        """Select a job's latest attempt, if the tracks have one."""
        found = []
        for row, track in enumerate(self.tracks):
            found += [(row, span) for span in track.spans if span.bar.job_id == job_id]
        if found:
            self._row, span = max(found, key=lambda each: each[1].key)
            self._select(span)

    def draw(self, width: int, height: int) -> list[Line]:
        if not self.tracks:
            return wrap_hanging([], self.if_empty, self.palette.muted, width)
        room = height - 1
        top = min(self._top, self._row, max(0, len(self.tracks) - room))
        self._top = max(top, self._row - room + 1)
        self._screen_lines = self._grid.screen_lines(self._top, room)
        return self._grid.lines(self._screen_lines, self._painter(), self._row)

    def action_move(self, step: int) -> None:
        """Move the cursor to another track, and select the bar nearest in time."""
        pivot = self._pivot()
        self._row = max(0, min(len(self.tracks) - 1, self._row + step))
        self.selected = self._nearest(pivot)
        self._moved()

    def action_page(self, step: int) -> None:
        self.action_move(step * max(1, self.size.height - 2))

    def action_step(self, step: int) -> None:
        """Select the next or previous bar of the track, or pan if there is none."""
        spans = self.track.all_spans() if self.track else []
        if self.selected and self.selected in spans:
            at = spans.index(self.selected) + step
            candidates = spans[at : at + 1] if at >= 0 else []
        else:
            candidates = [s for s in spans if (s.start - self._pivot()) * step > 0][::step]
        if candidates:
            self._select(candidates[0])
        else:
            self.action_pan(step)

    def action_zoom(self, step: int) -> None:
        self._set_viewport(self.viewport.zoomed(step, self._pivot(), self.now))

    def action_pan(self, step: int) -> None:
        self._set_viewport(self.viewport.panned(step * _PAN_SHARE, self.now))

    def action_now(self) -> None:
        self.selected = None
        self._set_viewport(Viewport.around_now(self.now, self.viewport.span))

    def action_calendar(self) -> None:
        self._set_viewport(Viewport.calendar(self.now))

    def go_to_booking(self, booking_id: int) -> None:
        """Select a booking on its first card, if the booking is in the tracks."""
        for row, track in enumerate(self.tracks):
            for span in track.booked:
                if span.booking.id == booking_id:
                    self._row = row
                    self._select(span)
                    return

    async def on_click(self, event: events.Click) -> None:
        """Select the bar under the mouse, and on a double click open its job."""
        offset = event.get_content_offset(self)
        if not offset or not 0 < offset.y <= len(self._screen_lines):
            return
        row = self._screen_lines[offset.y - 1].row
        if row is not None:
            bars = self._painter().place_bars(self.tracks[row])
            x = offset.x - self._grid.gutter
            self._row = row
            self.selected = next((span for span, first, last in bars if first <= x < last), None)
            self._moved()
            if event.chain > 1:
                await self.run_action("screen.open_job")

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._wheel(event, 1)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._wheel(event, -1)

    def _wheel(self, event: events.MouseEvent, step: int) -> None:
        if event.ctrl:
            self.action_zoom(step)
        elif event.shift:
            self.action_pan(step)
        else:
            self.action_move(step)

    def _painter(self) -> BarPainter:
        width = max(1, self.size.width - self._grid.gutter)
        return BarPainter(
            self.viewport,
            width,
            self.now,
            self.colours,
            self.palette,
            self.selected,
            self.holder_colours,
        )

    def _pivot(self) -> float:
        """Return the moment that the user is looking at, which a zoom keeps in its place."""
        viewport = self.viewport
        moment = self.now if viewport.past_share is not None else viewport.start + viewport.span / 2
        span = self.selected
        if span:
            first = max(span.start, viewport.start)
            last = min(span.end, viewport.end)
            if first <= last and not first <= moment <= last:
                return (first + last) / 2
        return moment

    def _nearest(self, moment: float) -> Span | BookedSpan | None:
        """Return the bar nearest to a moment, preferring a job to the booking around the job."""
        track = self.track
        spans: list[Span | BookedSpan] = [*track.spans, *track.booked] if track else []
        seen = [s for s in spans if s.end >= self.viewport.start and s.start <= self.viewport.end]
        return min(seen, key=lambda s: max(s.start - moment, moment - s.end, 0), default=None)

    def _select(self, span: Span | BookedSpan) -> None:
        self.selected = span
        self.viewport = self.viewport.showing(span.start, span.end, self.now)
        self._moved()

    def _set_viewport(self, viewport: Viewport) -> None:
        self.viewport = viewport
        span = self.selected
        if not span or span.end < viewport.start or span.start > viewport.end:
            self.selected = self._nearest(self._pivot())
        self._moved()

    def _moved(self) -> None:
        self.redraw()
        self.post_message(self.Moved())
