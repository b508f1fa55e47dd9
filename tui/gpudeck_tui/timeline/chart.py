"""The lanes on screen, and the cursor in them."""

from collections.abc import Sequence

from textual import events
from textual.binding import Binding
from textual.message import Message

from gpudeck.timeline_layout import Span, Track
from gpudeck_tui.job.layout import hanging
from gpudeck_tui.text import Line
from gpudeck_tui.timeline.bars import Painter
from gpudeck_tui.timeline.grid import Grid, Stripe
from gpudeck_tui.timeline.looks import Colours
from gpudeck_tui.timeline.window import Window
from gpudeck_tui.widgets.canvas import Canvas

_PAN_SHARE = 0.25


class Lanes(Canvas, can_focus=True):
    BINDINGS = [
        Binding("enter", "screen.open_job", "open", tooltip="Open the job under the cursor"),
        Binding("left", "step(-1)", "job before", show=False),
        Binding("right", "step(1)", "job after", show=False),
        Binding("plus,equals_sign", "zoom(-1)", "zoom in", tooltip="Zoom in"),
        Binding("minus", "zoom(1)", "out", tooltip="Zoom out"),
        Binding("less_than_sign,shift+left", "pan(-1)", "earlier", tooltip="Pan to the past"),
        Binding("greater_than_sign,shift+right", "pan(1)", "later", tooltip="Pan to the future"),
        Binding("0,home", "now", "now", tooltip="Go back to the present"),
        Binding("j,down", "move(1)", "lane below", show=False),
        Binding("k,up", "move(-1)", "lane above", show=False),
        Binding("pagedown", "page(1)", "page down", show=False),
        Binding("pageup", "page(-1)", "page up", show=False),
        Binding("g", "move(-1000000)", "first lane", show=False),
        Binding("G", "move(1000000)", "last lane", show=False),
    ]

    class Moved(Message):
        """The cursor or the window is elsewhere."""

    def __init__(self, window: Window, now: float, colours: Colours) -> None:
        super().__init__()
        self.window, self.now, self.colours = window, now, colours
        self.tracks: Sequence[Track] = ()
        self.selected: Span | None = None
        self.if_empty = "Loading…"
        self._row = self._top = 0
        self._grid = Grid(())
        self._stripes: list[Stripe] = []

    @property
    def track(self) -> Track | None:
        return self.tracks[self._row] if self.tracks else None

    def show(self, tracks: Sequence[Track]) -> None:
        """The cursor stays with its attempt, or failing that in its lane."""
        old, key = self.track, self.selected and self.selected.key
        self.tracks, self._grid = tracks, Grid(tracks)
        rows = [n for n, track in enumerate(tracks) if old and track.lane == old.lane]
        for row in (*rows, *range(len(tracks))):
            if span := next((s for s in tracks[row].spans if s.key == key), None):
                self._row, self.selected = row, span
                break
        else:
            self._row = rows[min(old.number, len(rows) - 1)] if old and rows else 0
            self.selected = self._nearest(self._pivot())
        self._moved()

    def go_to(self, job_id: int) -> None:
        rows = enumerate(self.tracks)
        found = [(n, s) for n, track in rows for s in track.spans if s.bar.job_id == job_id]
        if found:
            self._row, span = max(found, key=lambda each: each[1].key)
            self._select(span)

    def draw(self, width: int, height: int) -> list[Line]:
        if not self.tracks:
            return hanging([], self.if_empty, self.palette.muted, width)
        room = height - 1
        top = min(self._top, self._row, max(0, len(self.tracks) - room))
        self._top = max(top, self._row - room + 1)
        self._stripes = self._grid.stripes(self._top, room)
        return self._grid.lines(self._stripes, self._painter(), self._row)

    def action_move(self, step: int) -> None:
        pivot = self._pivot()
        self._row = max(0, min(len(self.tracks) - 1, self._row + step))
        self.selected = self._nearest(pivot)
        self._moved()

    def action_page(self, step: int) -> None:
        self.action_move(step * max(1, self.size.height - 2))

    def action_step(self, step: int) -> None:
        spans = self.track.spans if self.track else []
        if self.selected in spans:
            at = spans.index(self.selected) + step
            ahead = spans[at : at + 1] if at >= 0 else []
        else:
            ahead = [s for s in spans if (s.start - self._pivot()) * step > 0][::step]
        if ahead:
            self._select(ahead[0])
        else:
            self.action_pan(step)

    def action_zoom(self, step: int) -> None:
        self._look_through(self.window.zoomed(step, self._pivot(), self.now))

    def action_pan(self, step: int) -> None:
        self._look_through(self.window.panned(step * _PAN_SHARE, self.now))

    def action_now(self) -> None:
        self.selected = None
        self._look_through(Window.around_now(self.now, self.window.span))

    async def on_click(self, event: events.Click) -> None:
        spot = event.get_content_offset(self)
        if not spot or not 0 < spot.y <= len(self._stripes):
            return
        if (row := self._stripes[spot.y - 1].row) is not None:
            placed = self._painter().placed(self.tracks[row])
            x = spot.x - self._grid.gutter
            self._row, self.selected = row, next((s for s, a, b in placed if a <= x < b), None)
            self._moved()
            if event.chain > 1:
                await self.run_action("screen.open_job")

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._wheel(event, 1)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._wheel(event, -1)

    def _wheel(self, event: events.MouseEvent, step: int) -> None:
        act = (
            self.action_zoom if event.ctrl else self.action_pan if event.shift else self.action_move
        )
        act(step)

    def _painter(self) -> Painter:
        width = max(1, self.size.width - self._grid.gutter)
        return Painter(self.window, width, self.now, self.colours, self.palette, self.selected)

    def _pivot(self) -> float:
        """The moment that the user is looking at."""
        window = self.window
        moment = self.now if window.lead is not None else window.start + window.span / 2
        if span := self.selected:
            first, last = max(span.start, window.start), min(span.end, window.end)
            if first <= last and not first <= moment <= last:
                return (first + last) / 2
        return moment

    def _nearest(self, moment: float) -> Span | None:
        spans = self.track.spans if self.track else []
        seen = [s for s in spans if s.end >= self.window.start and s.start <= self.window.end]
        return min(seen, key=lambda s: max(s.start - moment, moment - s.end, 0), default=None)

    def _select(self, span: Span) -> None:
        self.selected, self.window = span, self.window.showing(span.start, span.end, self.now)
        self._moved()

    def _look_through(self, window: Window) -> None:
        self.window, span = window, self.selected
        if not span or span.end < window.start or span.start > window.end:
            self.selected = self._nearest(self._pivot())
        self._moved()

    def _moved(self) -> None:
        self.redraw()
        self.post_message(self.Moved())
