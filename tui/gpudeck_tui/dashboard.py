"""The main screen: header, queue, workers and logs."""

from time import monotonic

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, Horizontal
from textual.widget import Widget

from gpudeck_tui.acting import JobKeys
from gpudeck_tui.acting.orders import Orders
from gpudeck_tui.acting.verbs import Verb
from gpudeck_tui.feed import Change, Feed, Row
from gpudeck_tui.feed.history import Totals
from gpudeck_tui.feed.outlooks import OutlookPoll
from gpudeck_tui.header import Header
from gpudeck_tui.layout import Contents, lay_out
from gpudeck_tui.logs.pane import LogPane
from gpudeck_tui.preferences import Preferences
from gpudeck_tui.queue.pane import QueuePane
from gpudeck_tui.widgets.keybar import KeyBar
from gpudeck_tui.widgets.pane import Pane
from gpudeck_tui.widgets.prompt import Prompt
from gpudeck_tui.workers.pane import WorkersPane

_MOST_PINS = 3
_GATHER_S = 0.33
_TICK_S = 1.0
_FEW_HOSTS = 10


class Dashboard(JobKeys):
    AUTO_FOCUS = "#queue"
    BINDINGS = [
        Binding("n", "new", "new job", tooltip="Submit a job"),
        Binding("l", "log", "log", tooltip="Go to the selected job's log"),
        Binding("e", "why", "why", tooltip="Explain why the job waits"),
        Binding("e", "open_job('why')", show=False),
        Binding("enter", "open_job", show=False),
        Binding("L", "pin", "pin", tooltip="Pin the job's log beside the others, or unpin it"),
        Binding("t", "timeline", "timeline", tooltip="Open the timeline"),
        Binding("z", "zoom", "zoom", tooltip="Give this pane the whole screen, or undo that"),
        Binding("T", "clock", "times", show=False, tooltip="Show ETAs as times of day, or not"),
        Binding("slash", "filter", "filter", show=False, tooltip="Filter the queue as you type"),
        Binding("escape", "back", "back", tooltip="Go back to the queue"),
        Binding("tab", "cycle(1)", "next pane, also by its digit", show=False),
        Binding("shift+tab", "cycle(-1)", "previous pane", show=False),
        *(Binding(str(n + 1), f"go_to({n})", show=False) for n in range(3 + _MOST_PINS)),
        Binding("ctrl+c", "app.quit", show=False),
    ]

    def __init__(self, feed: Feed, orders: Orders, preferences: Preferences) -> None:
        super().__init__()
        self._feed, self._preferences = feed, preferences
        self._outlooks, self._totals = OutlookPoll(feed), Totals(feed)
        self._header = Header(feed, self._outlooks, self._totals, preferences, self._filter_by)
        self.queue = QueuePane(feed, self._outlooks, preferences, self._cursor_moved)
        self._workers = WorkersPane(feed, orders, self._filter_by)
        self._logs = [LogPane(feed, preferences, 3, "Log")]
        self._log_row = Horizontal(*self._logs, id="logs")
        self._lower = Container(self._workers, self._log_row, id="lower")
        self._pane: Pane = self.queue
        """The one in use, also while the prompt has the focus."""
        self._zoomed = False
        self._most_lines = self._ticks = 0
        self._is_due, self._drawn_at = False, 0.0
        self._keys_for: object = None
        feed.subscribe(self._changed)

    def compose(self) -> ComposeResult:
        yield from (self._header, self.queue, self._lower, KeyBar(), Prompt())

    def on_mount(self) -> None:
        self.run_worker(self._outlooks.run())
        self.run_worker(self._totals.run())
        self.set_interval(_TICK_S, self._tick)

    def on_resize(self) -> None:
        self._arrange()

    def on_screen_resume(self) -> None:
        self._redraw()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if isinstance(self.focused, Pane):
            self._pane = self.focused
            self._redraw()

    def targets(self) -> list[Row]:
        model, jobs = self.queue.model, self._feed.jobs
        if isinstance(self._pane, LogPane):
            return [row] if (row := jobs.get(self._pane.job_id or 0)) else []
        entries = model.chosen_entries() if self._pane is self.queue else []
        ids = {id for entry in entries for id in model.listing.job_ids(entry)}
        return [jobs[id] for id in sorted(ids)]

    def offers(self, verb: Verb) -> bool:
        """Judges an array by a few members, and marks not at all: this runs for every key."""
        if self._pane is not self.queue:
            return super().offers(verb)
        if self.queue.model.marks:
            return self._feed.caller.role != "viewer"
        return bool(verb.among(self.queue.model.samples(), self._feed.caller))

    def acted(self) -> None:
        self.queue.model.marks = set()
        self._cursor_moved()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "new":
            return self._feed.caller.role != "viewer"
        if action == "back":
            return self._zoomed or self._pane is not self.queue
        if action == "why":
            row = self._feed.jobs.get(self._job_in_view() or 0)
            return self._pane is not self._workers and bool(row and row.started_at is None)
        if action in ("log", "pin", "open_job"):
            return self._pane is not self._workers and self._job_in_view() is not None
        return super().check_action(action, parameters)

    async def action_new(self) -> None:
        await self.cockpit.open_form()

    async def action_open_job(self, tab: str = "overview") -> None:
        from gpudeck_tui.job import JobScreen

        if job_id := self._job_in_view():
            await self.app.push_screen(JobScreen(self._feed, job_id, tab=tab))

    async def action_why(self) -> None:
        await self.action_open_job("why")

    async def action_timeline(self) -> None:
        from gpudeck_tui.timeline import TimelineScreen

        await self.app.push_screen(TimelineScreen(self._feed, job_id=self._job_in_view()))

    def action_log(self) -> None:
        self._go_to(self._logs[0])

    async def action_pin(self) -> None:
        job_id = self._job_in_view()
        if pinned := next((pane for pane in self._logs[1:] if pane.job_id == job_id), None):
            self._logs.remove(pinned)
            self._go_to(self._logs[0] if pinned is self._pane else self._pane)
            await pinned.remove()
        elif len(self._logs) > _MOST_PINS:
            self.notify(f"{_MOST_PINS} logs are pinned already; L in one of them unpins it.")
        else:
            self._logs.append(LogPane(self._feed, self._preferences, None, "Pinned", job_id))
            await self._log_row.mount(self._logs[-1])
        for digit, pane in enumerate(self._logs, 3):
            pane.digit = digit
        self._redraw()

    def action_zoom(self) -> None:
        self._zoomed = not self._zoomed
        self._go_to(self._pane)

    def action_clock(self) -> None:
        self._preferences.clock_times = not self._preferences.clock_times
        self._redraw()

    def action_filter(self) -> None:
        self._go_to(self.queue)
        self.queue.action_filter()

    def action_back(self) -> None:
        if self._zoomed:
            self.action_zoom()
        else:
            self._go_to(self.queue)

    def action_cycle(self, step: int) -> None:
        panes = self._panes()
        self._go_to(panes[(panes.index(self._pane) + step) % len(panes)])

    def action_go_to(self, index: int) -> None:
        for pane in self._panes()[index : index + 1]:
            self._go_to(pane)

    def reveal(self, job_id: int) -> None:
        self._go_to(self.queue)
        self.queue.reveal(job_id)

    def _panes(self) -> list[Pane]:
        return [self.queue, self._workers, *self._logs]

    def _job_in_view(self) -> int | None:
        return (self._pane if isinstance(self._pane, LogPane) else self._logs[0]).job_id

    def _go_to(self, pane: Pane) -> None:
        self._pane = pane
        self._arrange()
        self.set_focus(pane, scroll_visible=False)
        self.refresh_bindings()

    def _filter_by(self, text: str) -> None:
        self.queue.set_filter("" if text == self.queue.filter_text else text)

    def _changed(self, change: Change) -> None:
        self.queue.apply(change)
        # Readings come from each host every few seconds; the tick is soon enough for them.
        is_news = change.jobs or not change.hosts
        if change.is_snapshot:
            self.call_next(self._redraw)
        elif is_news and not self._is_due and self.is_attached:
            self._is_due = True
            self.set_timer(max(0.01, self._drawn_at + _GATHER_S - monotonic()), self._redraw_jobs)

    def _cursor_moved(self) -> None:
        model = self.queue.model
        self._logs[0].show(model.job_to_watch(self._logs[0].job_id))
        self.queue.redraw()
        keys_for = [bool(model.marks), model.wanted, self._feed.caller, len(self._feed.workers)]
        keys_for += [(row.standing, row.owner, row.preemptible) for row in model.samples()]
        if keys_for != self._keys_for:
            self._keys_for = keys_for
            self.refresh_bindings()

    def _redraw_jobs(self) -> None:
        self._is_due, self._drawn_at = False, monotonic()
        if self.is_current:
            self._arrange()
            self._cursor_moved()
            self._header.redraw()

    def _tick(self) -> None:
        """A large fleet is most of an idle cockpit's work, and its readings come no faster."""
        self._ticks += 1
        if self._ticks % 2 and len(self._feed.workers) > _FEW_HOSTS:
            self._redraw_jobs()
        else:
            self._redraw()

    def _redraw(self) -> None:
        self._redraw_jobs()
        for pane in self._panes()[1:]:
            pane.redraw()

    def _arrange(self) -> None:
        workers, pane = self._feed.workers.values(), self._pane
        self._header.styles.height = header_height = 3 if self._feed.problem else 2
        width, height = self.size.width, self.size.height - header_height - 1
        focus = "logs" if pane in self._logs else pane.id or ""
        cards = sum(len(worker.gpus) for worker in workers)
        self._most_lines = max(self._most_lines, len(self.queue.model.listing))
        contents = Contents(self._most_lines, len(workers), cards, len(self._logs))
        layout = lay_out(width, height, contents, focus)
        parts: dict[str, Widget] = {
            "queue": self.queue,
            "workers": self._workers,
            "logs": self._log_row,
        }
        for name, part in parts.items():
            part.display = not self._zoomed or name == focus
        self._lower.display = not self._zoomed or focus != "queue"
        self._lower.set_class(layout.workers_width is not None, "-beside")
        self._lower.styles.height = height if self._zoomed else layout.lower_height
        self._workers.styles.width = width if self._zoomed else layout.workers_width or width
        self._workers.styles.height = height if self._zoomed else layout.workers_height
