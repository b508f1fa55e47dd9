"""The timeline's screen: it loads what the window needs."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from weakref import WeakKeyDictionary

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding

from gpudeck.errors import GpudeckError
from gpudeck.models.history import Timeline
from gpudeck.timeline_layout import lay_out
from gpudeck.units import format_duration
from gpudeck_tui.feed import Feed
from gpudeck_tui.job import JobScreen
from gpudeck_tui.text import clock_time, plain
from gpudeck_tui.timeline.caption import Caption, Legend
from gpudeck_tui.timeline.chart import Lanes
from gpudeck_tui.timeline.looks import Colours
from gpudeck_tui.timeline.window import Window
from gpudeck_tui.widgets.inorder import InOrder
from gpudeck_tui.widgets.keybar import KeyBar

_RELOAD_EVERY_S = 2.0
_BARS_A_SECOND = 500
_MARGIN_SHARE = 0.5
_NO_WORKERS = "No worker has joined yet. `gpudeck agent` on a host adds one."

_colours: WeakKeyDictionary[Feed, Colours] = WeakKeyDictionary()


class TimelineScreen(InOrder[None]):
    HELP = (
        "A bar is one attempt, coloured by its program; jobs that share a card lie in rows under "
        "it. Faded, dotted bars are the forecast, and › marks an end that nobody can tell yet. "
        "The wheel moves; with ctrl it zooms, and with shift it pans."
    )
    DEFAULT_CSS = """
    TimelineScreen {
        & Lanes {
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
        Binding("b", "group", "lanes", tooltip="A lane for each host, or for each card"),
        Binding("escape,t", "dismiss", "back"),
    ]

    def __init__(self, feed: Feed, *, job_id: int | None = None) -> None:
        super().__init__()
        self._feed, self._wanted = feed, job_id
        self._by_card = True
        self._timeline: Timeline | None = None
        self._loaded = (0.0, 0.0)
        self._stale = asyncio.Event()
        now = feed.data_time()
        window = Window.fitting(feed.jobs.values(), now)
        row = feed.jobs.get(job_id or 0)
        if row and row.started_at and row.finished_at:
            window = window.showing(row.started_at, row.finished_at, now)
        self._lanes = Lanes(window, now, _colours.setdefault(feed, Colours()))
        self._notes = Legend(self._lanes), Caption(self._lanes)

    def compose(self) -> ComposeResult:
        yield self._lanes
        yield from reversed(self._notes)
        yield KeyBar()

    def on_mount(self) -> None:
        self._moved()
        self._keep_loading()

    def on_screen_resume(self) -> None:
        self._stale.set()

    def action_open_job(self) -> None:
        if span := self._lanes.selected:
            tab = "why" if span.bar.forecast else "overview"
            self.app.push_screen(JobScreen(self._feed, span.bar.job_id, tab=tab))

    def action_group(self) -> None:
        self._by_card = not self._by_card
        self._show()

    @on(Lanes.Moved)
    def _moved(self) -> None:
        window, now = self._lanes.window, self._lanes.now
        title = f"Timeline by {'card' if self._by_card else 'host'}: {format_duration(window.span)}"
        if window.lead is None:
            title += f" from {clock_time(window.start, now)}"
        if title != self._lanes.border_title:
            self._lanes.border_title = title
        for note in self._notes:
            note.redraw()
        first, last = self._loaded
        is_cut_short = bool(self._timeline and self._timeline.truncated)
        is_finer = is_cut_short and last - first > window.span * (2 + 2 * _MARGIN_SHARE)
        if window.start < first or window.end > last or is_finer:
            self._stale.set()

    @work
    async def _keep_loading(self) -> None:
        while True:
            if self.is_current:
                await self._load()
            bars = len(self._timeline.bars) if self._timeline else 0
            with suppress(TimeoutError):
                pause_s = max(_RELOAD_EVERY_S, bars / _BARS_A_SECOND)
                await asyncio.wait_for(self._stale.wait(), pause_s)
            self._stale.clear()

    async def _load(self) -> None:
        window = self._lanes.window.at(now := self._feed.now())
        margin = window.span * _MARGIN_SHARE
        first, last = self._loaded = max(0, window.start - margin), window.end + margin
        since = datetime.fromtimestamp(min(first, now), UTC)
        until = datetime.fromtimestamp(last, UTC) if last < now else None
        try:
            self._timeline = await self._feed.client.timeline(since=since, until=until)
        except GpudeckError as error:
            self._lanes.if_empty = str(error)
            self._lanes.border_subtitle = plain(str(error)) if self._lanes.tracks else None
            self._lanes.redraw()
            return
        self._lanes.if_empty = _NO_WORKERS
        cut_short = "too many attempts to show all; zoom in"
        self._lanes.border_subtitle = cut_short * self._timeline.truncated
        self._show()

    def _show(self) -> None:
        if not (timeline := self._timeline):
            return
        lanes, now = self._lanes, timeline.now.timestamp()
        lanes.colours.learn(bar.kind for bar in timeline.bars)
        lanes.now, lanes.window = now, lanes.window.at(now)
        tracks = lay_out(timeline.bars, self._feed.workers, now, by_card=self._by_card)
        lanes.show(tracks)
        if self._wanted is not None:
            lanes.go_to(self._wanted)
            self._wanted = None
