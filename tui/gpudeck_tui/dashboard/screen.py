"""The main screen, and how its panes share the terminal."""

from time import monotonic
from typing import NamedTuple

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, Horizontal
from textual.widget import Widget

from gpudeck.models.state import State
from gpudeck_tui.actions import ActionSender, JobAction, JobActionScreen
from gpudeck_tui.dashboard.header import DashboardHeader
from gpudeck_tui.dashboard.queue_pane import QueuePane
from gpudeck_tui.dashboard.workers_pane import WorkersPane
from gpudeck_tui.feed import CachedRow, Feed, FeedChange
from gpudeck_tui.feed.polling import EndedTotals, EtaPoller
from gpudeck_tui.logs.pane import LogPane
from gpudeck_tui.preferences import Preferences
from gpudeck_tui.widgets.dialogs import Prompt
from gpudeck_tui.widgets.keys import KeyBar
from gpudeck_tui.widgets.pane import Pane

_MAX_PINNED_LOGS = 3
_MAX_COMPARED_JOBS = 200
_REDRAW_INTERVAL_S = 0.33
_TICK_S = 1.0
_SMALL_FLEET_HOSTS = 10
_BORDER_ROWS = 2
_MIN_WORKERS_WIDTH = 58
_MAX_WORKERS_WIDTH = 104
_MIN_LOG_WIDTH = 52
_SHORT_TERMINAL_ROWS = 32
_MIN_QUEUE_ROWS = 8
_QUEUE_GROWTH_ROWS = 5


class Dashboard(JobActionScreen):
    """The main screen: the header, the queue, the workers and one or more logs.

    The first log pane follows the queue's cursor, and the others are pinned to a job each. Changes
    from the feed are applied to the queue's model at once, but drawn in batches, so that a busy
    queue leaves time for the keyboard.
    """

    AUTO_FOCUS = "#queue"
    BINDINGS = [
        Binding("n", "new", "new job", tooltip="Submit a job"),
        Binding("c", "compare", "compare", tooltip="Compare the marked jobs' metrics"),
        Binding("l", "log", "log", tooltip="Go to the selected job's log"),
        Binding("e", "why", "why", tooltip="Explain why the job waits"),
        Binding("e", "open_job('why')", show=False),
        Binding("enter", "open_job", show=False),
        Binding("L", "pin", "pin", tooltip="Pin or unpin the job's log"),
        Binding("t", "timeline", "timeline", tooltip="Open the timeline"),
        Binding("z", "zoom", "zoom", tooltip="Maximize or restore this pane"),
        Binding("i", "new_shell", "shell", tooltip="Queue a shell, and connect to it"),
        Binding(
            "T", "clock", "times", show=False, tooltip="Show ETAs as clock times or as durations"
        ),
        Binding("slash", "filter", "filter", show=False, tooltip="Filter the queue as you type"),
        Binding("escape", "back", "back", tooltip="Go back to the queue"),
        Binding("tab", "cycle(1)", "next pane (or press its number)", show=False),
        Binding("shift+tab", "cycle(-1)", "previous pane", show=False),
        *(Binding(str(n + 1), f"go_to({n})", show=False) for n in range(3 + _MAX_PINNED_LOGS)),
        Binding("ctrl+c", "app.quit", show=False),
    ]

    def __init__(self, feed: Feed, sender: ActionSender, preferences: Preferences) -> None:
        super().__init__(feed, sender)
        self._preferences = preferences
        self._etas = EtaPoller(feed)
        self._ended_totals = EndedTotals(feed)
        self._header = DashboardHeader(
            feed, self._etas, self._ended_totals, preferences, self._toggle_filter
        )
        self.queue = QueuePane(feed, self._etas, preferences, self._cursor_moved)
        self._workers = WorkersPane(feed, sender, self._toggle_filter)
        self._logs = [LogPane(feed, preferences, 3, "Log")]
        self._log_row = Horizontal(*self._logs, id="logs")
        self._lower = Container(self._workers, self._log_row, id="lower")
        self._active_pane: Pane = self.queue
        """The pane in use. It stays the same while the prompt has the focus."""
        self._zoomed = False
        self._peak_queue_lines = 0
        self._ticks = 0
        self._redraw_scheduled = False
        self._drawn_at = 0.0
        self._binding_inputs: object = None
        feed.subscribe(self._apply_change)

    def compose(self) -> ComposeResult:
        yield from (self._header, self.queue, self._lower, KeyBar(), Prompt())

    def on_mount(self) -> None:
        self.run_worker(self._etas.run())
        self.run_worker(self._ended_totals.run())
        self.set_interval(_TICK_S, self._tick)

    def on_resize(self) -> None:
        self._lay_out_panes()

    def on_screen_resume(self) -> None:
        self._redraw()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if isinstance(self.focused, Pane):
            self._active_pane = self.focused
            self._redraw()

    def targets(self) -> list[CachedRow]:
        """Return the job of the log pane in use, or the jobs chosen in the queue."""
        model = self.queue.model
        jobs = self._feed.jobs
        if isinstance(self._active_pane, LogPane):
            row = jobs.get(self._active_pane.job_id or 0)
            return [row] if row else []
        entries = model.chosen_entries() if self._active_pane is self.queue else []
        ids = {id for entry in entries for id in model.listing.job_ids(entry)}
        for entry in entries:
            reruns = self._reruns(entry)
            replaced = {id for id in model.listing.job_ids(entry) if reruns.get(id) in jobs}
            ids = ids - replaced | {reruns[id] for id in replaced} if replaced else ids
        return [jobs[id] for id in sorted(ids)]

    def _reruns(self, entry: int | None) -> dict[int, int]:
        """Return the latest runs of an array's replaced members, by the members' ids."""
        status = self._etas.array_status(-entry) if entry and entry < 0 else None
        return status.reruns if status else {}

    def can_offer(self, job_action: JobAction) -> bool:
        """Say whether to offer an action's key, without listing every target.

        This runs for every key press, so an array is judged by a few of its members, and marked
        lines are not looked at.
        """
        if self._active_pane is not self.queue:
            return super().can_offer(job_action)
        if self.queue.model.marks:
            return self._feed.caller.role != "viewer"
        reruns = map(self._feed.jobs.get, self._reruns(self.queue.model.selected).values())
        rows = [*self.queue.model.sample_rows(), *filter(None, reruns)]
        return bool(job_action.eligible(rows, self._feed.caller))

    def selected(self) -> CachedRow | None:
        """Return the job under the cursor, whatever is marked."""
        if self._active_pane is self._workers:
            return None
        return self._feed.jobs.get(self._job_in_view() or 0)

    def after_action(self) -> None:
        self.queue.model.marks = set()
        self._cursor_moved()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action in ("new", "new_shell"):
            return self._feed.caller.role != "viewer"
        if action == "compare":
            return self._active_pane is self.queue and bool(self.queue.model.marks)
        if action == "back":
            return self._zoomed or self._active_pane is not self.queue
        if action == "why":
            row = self._feed.jobs.get(self._job_to_explain() or 0)
            return self._active_pane is not self._workers and bool(row and row.started_at is None)
        if action in ("log", "pin", "open_job"):
            return self._active_pane is not self._workers and self._job_in_view() is not None
        return super().check_action(action, parameters)

    async def action_new_shell(self) -> None:
        await self.run_action("app.open_shell_form")

    async def action_new(self) -> None:
        await self.run_action("app.open_form")

    async def action_compare(self) -> None:
        ids = [row.id for row in self.targets()]
        if len(ids) > _MAX_COMPARED_JOBS:
            self.notify(
                f"{len(ids):,} jobs are marked, but at most {_MAX_COMPARED_JOBS} can be compared; "
                "press Enter on an array to rank all its members."
            )
        elif ids:
            await self.run_action(f"app.open_comparison({ids})")

    async def action_open_job(self, tab: str | None = None) -> None:
        job_id = self._job_in_view()
        if job_id:
            await self.run_action(f"app.open_job({job_id}, {tab!r})")

    async def action_why(self) -> None:
        await self.run_action(f"app.open_job({self._job_to_explain()}, 'why')")

    async def action_timeline(self) -> None:
        await self.run_action(f"app.open_timeline({self._job_in_view()})")

    def action_log(self) -> None:
        self._activate(self._logs[0])

    async def action_pin(self) -> None:
        """Pin or unpin the log of the job in view."""
        job_id = self._job_in_view()
        pinned = next((pane for pane in self._logs[1:] if pane.job_id == job_id), None)
        if pinned:
            self._logs.remove(pinned)
            self._activate(self._logs[0] if pinned is self._active_pane else self._active_pane)
            await pinned.remove()
        elif len(self._logs) > _MAX_PINNED_LOGS:
            self.notify(
                f"{_MAX_PINNED_LOGS} logs are already pinned; press L in one of them to unpin it."
            )
        else:
            self._logs.append(LogPane(self._feed, self._preferences, None, "Pinned", job_id))
            await self._log_row.mount(self._logs[-1])
        for digit, pane in enumerate(self._logs, 3):
            pane.digit = digit
        self._redraw()

    def action_zoom(self) -> None:
        self._zoomed = not self._zoomed
        self._activate(self._active_pane)

    def action_clock(self) -> None:
        self._preferences.clock_times = not self._preferences.clock_times
        self._redraw()

    def action_filter(self) -> None:
        self._activate(self.queue)
        self.queue.action_filter()

    def action_back(self) -> None:
        """Undo the zoom, or else go back to the queue."""
        if self._zoomed:
            self.action_zoom()
        else:
            self._activate(self.queue)

    def action_cycle(self, step: int) -> None:
        panes = self._panes()
        self._activate(panes[(panes.index(self._active_pane) + step) % len(panes)])

    def action_go_to(self, index: int) -> None:
        panes = self._panes()
        if index < len(panes):
            self._activate(panes[index])

    def reveal(self, job_id: int) -> None:
        """Focus the queue and put its cursor on a job."""
        self._activate(self.queue)
        self.queue.reveal(job_id)

    def _panes(self) -> list[Pane]:
        return [self.queue, self._workers, *self._logs]

    def _job_in_view(self) -> int | None:
        """Return the job of the log pane in use, or else the one at the queue's cursor."""
        pane = self._active_pane if isinstance(self._active_pane, LogPane) else self._logs[0]
        return pane.job_id

    def _job_to_explain(self) -> int | None:
        """Return the job in view or, for an array at the queue's cursor, a member that waits."""
        rows = self.queue.model.sample_rows() if self._active_pane is self.queue else []
        for row in filter(None, (self._feed.jobs.get(sample.id) for sample in rows)):
            if row.state is State.QUEUED:
                return row.id
        return self._job_in_view()

    def _activate(self, pane: Pane) -> None:
        self._active_pane = pane
        self._lay_out_panes()
        self.set_focus(pane, scroll_visible=False)
        self.refresh_bindings()

    def _toggle_filter(self, text: str) -> None:
        """Filter the queue by `text`, or clear the filter if that is the filter already."""
        self.queue.set_filter("" if text == self.queue.filter_text else text)

    def _apply_change(self, change: FeedChange) -> None:
        """Apply a change to the queue, and schedule one redraw for a whole burst of changes."""
        self.queue.apply(change)
        # Readings and metrics keep coming from every host; the tick is soon enough for them.
        is_urgent = change.jobs - change.only_metrics or not (change.hosts or change.jobs)
        if change.is_snapshot:
            self.call_next(self._redraw)
        elif is_urgent and not self._redraw_scheduled and self.is_attached:
            self._redraw_scheduled = True
            self.set_timer(
                max(0.01, self._drawn_at + _REDRAW_INTERVAL_S - monotonic()), self._redraw_jobs
            )

    def _cursor_moved(self) -> None:
        """Make the log pane and the key bar follow the queue's cursor.

        Refreshing the bindings is slow, so it is done only if something that decides them differs.
        """
        model = self.queue.model
        self._logs[0].show(model.job_for_log(self._logs[0].job_id))
        self.queue.redraw()
        binding_inputs = [
            bool(model.marks),
            model.requested,
            self._feed.caller,
            len(self._feed.workers),
        ]
        binding_inputs += [
            (row.status, row.owner, row.preemptible, row.tty) for row in model.sample_rows()
        ]
        if binding_inputs != self._binding_inputs:
            self._binding_inputs = binding_inputs
            self.refresh_bindings()

    def _redraw_jobs(self) -> None:
        self._redraw_scheduled = False
        self._drawn_at = monotonic()
        if self.is_current:
            self._lay_out_panes()
            self._cursor_moved()
            self._header.redraw()

    def _tick(self) -> None:
        """Redraw the clocks and the readings.

        A large fleet's cards, and their totals in the header, are redrawn on every second tick
        only: that is most of an idle cockpit's drawing, and the readings come no faster.
        """
        self._ticks += 1
        if self._ticks % 2 and len(self._feed.workers) > _SMALL_FLEET_HOSTS:
            self.queue.redraw()
        else:
            self._redraw()

    def _redraw(self) -> None:
        self._redraw_jobs()
        for pane in self._panes()[1:]:
            pane.redraw()

    def _lay_out_panes(self) -> None:
        """Size and show the panes for the terminal, their contents and the zoom."""
        workers = self._feed.workers.values()
        pane = self._active_pane
        header_height = 3 if self._feed.problem else 2
        self._header.styles.height = header_height
        width = self.size.width
        height = self.size.height - header_height - 1
        focus = "logs" if pane in self._logs else pane.id or ""
        cards = sum(len(worker.gpus) for worker in workers)
        self._peak_queue_lines = max(self._peak_queue_lines, len(self.queue.model.listing))
        contents = ContentSizes(self._peak_queue_lines, len(workers), cards, len(self._logs))
        layout = dashboard_layout(width, height, contents, focus)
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


class DashboardLayout(NamedTuple):
    """The panes' sizes. The queue is on top, and the logs take what the workers leave."""

    lower_height: int
    workers_width: int | None
    """None puts the workers above the logs."""
    workers_height: int


class ContentSizes(NamedTuple):
    """How much each pane has to show."""

    queue_lines: int
    hosts: int
    cards: int
    logs: int


def dashboard_layout(
    width: int, height: int, contents: ContentSizes, focus: str
) -> DashboardLayout:
    """Divide the space under the header among the panes.

    The workers stand beside the logs if the terminal is wide enough and they have many lines to
    show. Otherwise the three panes are stacked.
    """
    full_rows = (contents.hosts + contents.cards or 2) + _BORDER_ROWS
    compact_rows = (contents.hosts or 2) + _BORDER_ROWS
    # In steps, so that the panes do not shift with each job that is submitted.
    queue_rows = max(
        _MIN_QUEUE_ROWS,
        (contents.queue_lines // _QUEUE_GROWTH_ROWS + 1) * _QUEUE_GROWTH_ROWS + _BORDER_ROWS + 1,
    )
    max_rows = height * 3 // 5
    workers_rows = full_rows if full_rows <= max_rows else compact_rows
    min_lower = min(max_rows, max(workers_rows, height * 2 // 5))
    lower = min(max_rows, max(min_lower, height - queue_rows))
    room = width - contents.logs * _MIN_LOG_WIDTH
    # Decided without the queue's length, so that the log keeps its width as jobs come and go.
    if room >= _MIN_WORKERS_WIDTH and full_rows > min_lower * 2 // 5:
        workers_width = max(_MIN_WORKERS_WIDTH, min(_MAX_WORKERS_WIDTH, room, width * 11 // 20))
        return DashboardLayout(lower, workers_width, lower)
    return _stacked_layout(height, full_rows, compact_rows, queue_rows, focus)


def _stacked_layout(
    height: int, full_rows: int, compact_rows: int, queue_rows: int, focus: str
) -> DashboardLayout:
    """Stack the panes. In a short terminal the pane in use takes room from the others."""
    is_short = height < _SHORT_TERMINAL_ROWS
    growing_pane = focus if is_short else None
    if growing_pane == "workers":
        max_rows = int(height * 0.6)
    else:
        max_rows = int(height * (0.25 if is_short else 0.34))
    workers = full_rows if full_rows <= max_rows else min(compact_rows, max_rows)
    remaining = height - workers
    if growing_pane == "logs":
        logs = remaining - 5
    elif growing_pane == "workers":
        logs = remaining // 3
    else:
        logs = max(remaining * 2 // 5, remaining - queue_rows)
    return DashboardLayout(workers + max(3, logs), None, workers)
