"""The queue pane: its keys, its mouse actions, and the loading of history in pages."""

import asyncio
from collections.abc import Callable, Iterator

from textual import events, work
from textual.binding import Binding

from gpudeck.errors import GpudeckError
from gpudeck_tui.dashboard.queue_cells import CellFormatter
from gpudeck_tui.dashboard.queue_model import SORT_ORDERS, QueueModel
from gpudeck_tui.dashboard.queue_table import WIDE_TABLE, QueueView
from gpudeck_tui.feed import Feed, FeedChange
from gpudeck_tui.feed.polling import EtaPoller, HistoryPager, HistoryScope
from gpudeck_tui.preferences import Preferences
from gpudeck_tui.widgets.dialogs import Prompt, PromptRequest
from gpudeck_tui.widgets.pane import Pane, PaneContent

_MAX_JOBS_SORTED_AT_ONCE = 1500
# Time for the key that was pressed to be drawn, before a long sort begins.
_ECHO_S = 0.03
# A key takes several turns of the event loop; with no pause, each would wait for a step.
_BETWEEN_STEPS_S = 0.001
_TYPING_PAUSE_S = 0.2
_PAGES_AT_A_TIME = 30
_MAX_PAGERS = 100


class QueuePane(Pane):
    """The pane that lists the jobs, and loads older ones as the user reaches them."""

    HELP = (
        "A filter is a list of terms that must all match. A plain word is searched for in the "
        "name, command, owner, project and host. A term that begins with ! excludes its matches. "
        "Examples:\n\n"
        "state:failed,held   owner:me   project:vision   on:atlas:0   id:3-9   id:A42   !lr=0.1\n\n"
        "An action applies to the marked lines or, if none is marked, to the line under the "
        "cursor. On an array, it applies to the members that match the filter."
    )
    BINDINGS = [
        Binding("enter", "open", "open", tooltip="Open the job, or the array's leaderboard"),
        Binding("slash", "filter", "filter", tooltip="Filter the queue as you type"),
        Binding("space", "mark", "mark", tooltip="Mark or unmark this line"),
        Binding("a", "mark_all", "mark all", show=False, tooltip="Mark or unmark all lines"),
        Binding("right", "unfold(True)", "unfold", show=False, tooltip="Expand the array"),
        Binding("left,h", "unfold(False)", "fold", show=False, tooltip="Collapse the array"),
        Binding("s", "next_order", "sort", show=False, tooltip="Sort by the next column"),
        Binding("S", "reverse", "reverse", show=False, tooltip="Reverse the order"),
        Binding("m", "mine", "mine", show=False, tooltip="Switch between my jobs and everyone's"),
        Binding("y", "screen.copy_command", "copy", show=False, tooltip="Copy the job's command"),
        Binding("escape", "clear", "clear", tooltip="Clear the marks, then the filter"),
    ]

    def __init__(
        self,
        feed: Feed,
        etas: EtaPoller,
        preferences: Preferences,
        on_cursor_moved: Callable[[], None],
    ) -> None:
        super().__init__(1, "Queue", id="queue")
        self.model = QueueModel(feed)
        self._feed = feed
        self._etas = etas
        self._preferences = preferences
        self._cursor_moved = on_cursor_moved
        self._view = QueueView(self.model)
        self._pagers: dict[HistoryScope, HistoryPager] = {}
        self._is_loading_history = False

    @property
    def filter_text(self) -> str:
        return self.model.requested.queue_filter.text

    def apply(self, change: FeedChange) -> None:
        """Apply a change in the feed. After a snapshot, the history is loaded anew."""
        self.model.apply(change)
        if change.is_snapshot:
            self._pagers.clear()
            self._load_history(self.model.requested.queue_filter.scope, pages=1)

    def content_for(self, width: int, height: int) -> PaneContent:
        now = self._feed.data_time()
        clock_times = self._preferences.clock_times
        formatter = CellFormatter(
            self.model, self._etas, self.palette, now, clock_times, width > WIDE_TABLE
        )
        pager = self._pagers.get(self.model.listing.queue_filter.scope)
        below = ""
        if pager and pager.has_more and self._is_loading_history:
            below = "Looking through older jobs…"
        elif pager and pager.has_more:
            below = "Press ↓ here for older jobs."
        return self._view.content_for(formatter, width, height, below)

    def set_filter(self, text: str) -> None:
        if text.strip() != self.filter_text:
            self._rebuild_listing(text, self.model.requested.order, self.model.requested.reverse)
            self._load_history(
                self.model.requested.queue_filter.scope, pages=1, pause_s=_TYPING_PAUSE_S
            )

    def reveal(self, job_id: int) -> None:
        """Put the cursor on a job, and clear the filter if that would hide the job."""
        row = self._feed.jobs.get(job_id)
        if not (row and self.model.requested.queue_filter.matches(row)):
            self.set_filter("")
        self.model.reveal(job_id)
        self._cursor_moved()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "clear":
            return bool(self.model.marks or self.filter_text)
        if action == "unfold":
            return any(row.array_id for row in self.model.sample_rows())
        return action not in ("open", "mark", "mark_all") or self.model.selected is not None

    def action_step(self, rows: int) -> None:
        self._move_to(self.model.index + rows)

    def action_first(self) -> None:
        self._move_to(0)

    def action_last(self) -> None:
        self._move_to(len(self.model.listing))

    async def action_open(self) -> None:
        entry = self.model.selected
        if entry is not None and entry < 0:
            await self.run_action(f"app.open_leaderboard({-entry})")
        else:
            await self.run_action("screen.open_job")

    def action_unfold(self, is_open: bool) -> None:
        """Fold or unfold the array under the cursor, loading members that are not in memory."""
        rows = self.model.sample_rows()
        array = self._feed.arrays.get(rows[0].array_id or 0) if rows else None
        if array:
            self.model.move_to(self.model.index)
            self.model.unfold(array.id, is_open)
            if is_open and array.members < array.size:
                self._load_history(
                    HistoryScope(array_id=array.id), pages=_PAGES_AT_A_TIME, enough=array.size
                )
            self._cursor_moved()

    def action_filter(self) -> None:
        example = "state:failed owner:ana lr="
        request = PromptRequest(self, "Filter", example, self.filter_text, self.set_filter)
        self.screen.query_one(Prompt).open(request)

    def action_mine(self) -> None:
        terms = self.filter_text.split()
        others = [term for term in terms if term != "owner:me"]
        self.set_filter(" ".join(others if others != terms else [*terms, "owner:me"]))

    def action_mark(self) -> None:
        if self.model.selected is not None:
            self.model.marks ^= {self.model.selected}
            self.action_step(1)

    def action_mark_all(self) -> None:
        if self.model.requested is not self.model.listing:
            self.notify("The filter is still searching; press a again in a moment.")
            return
        entries = set(self.model.listing.top_entries())
        self.model.marks = set() if entries <= self.model.marks else entries
        self._cursor_moved()

    def action_clear(self) -> None:
        if self.model.marks:
            self.model.marks = set()
            self._cursor_moved()
        else:
            self.set_filter("")

    def action_next_order(self) -> None:
        names = list(SORT_ORDERS)
        self.action_sort(names[(names.index(self.model.requested.order) + 1) % len(names)])

    def action_sort(self, order: str) -> None:
        self._rebuild_listing(self.filter_text, order, False)

    def action_reverse(self) -> None:
        self._rebuild_listing(
            self.filter_text, self.model.requested.order, not self.model.requested.reverse
        )

    async def on_click(self, event: events.Click) -> None:
        """Sort by a column's title, open on a double click, or else select and perhaps mark."""
        x, y = self.body_offset(event)
        index = self._view.top + y - 1
        column = self._view.column_at(x)
        if y == 0 and column == self.model.requested.order:
            self.action_reverse()
        elif y == 0 and column in SORT_ORDERS:
            self.action_sort(column)
        elif event.chain == 2:
            await self.action_open()
        elif 0 < y < self.body_height and index < len(self.model.listing):
            self._move_to(index)
            if event.ctrl or x < 1:
                self.model.marks ^= {self.model.listing.at(index)}
                self._cursor_moved()

    def _move_to(self, index: int) -> None:
        self.model.move_to(index)
        if index >= len(self.model.listing) - 1 and not self._is_loading_history:
            self._load_history(self.model.listing.queue_filter.scope, pages=_PAGES_AT_A_TIME)
        self._cursor_moved()

    def _rebuild_listing(self, text: str, order: str, reverse: bool) -> None:
        """Apply a filter and an order: at once to a short queue, else in the background."""
        steps = self.model.arrange(text, order, reverse)
        if len(self._feed.jobs) > _MAX_JOBS_SORTED_AT_ONCE:
            self._rebuild_in_background(steps)
        else:
            for _ in steps:
                pass
        self._cursor_moved()

    @work(group="arranging", exclusive=True)
    async def _rebuild_in_background(self, steps: Iterator[None]) -> None:
        await asyncio.sleep(_ECHO_S)
        for _ in steps:
            await asyncio.sleep(_BETWEEN_STEPS_S)
        self._cursor_moved()

    @work(group="history", exclusive=True)
    async def _load_history(
        self, scope: HistoryScope, pages: int, enough: int = 1, pause_s: float = 0
    ) -> None:
        """Load up to `pages` pages of history, until the queue has `enough` more lines."""
        await asyncio.sleep(pause_s)
        if len(self._pagers) > _MAX_PAGERS:
            self._pagers.clear()
        pager = self._pagers.setdefault(scope, HistoryPager(self._feed, scope))
        listing = self.model.requested
        self._is_loading_history = True
        goal = len(listing) + enough
        try:
            for _ in range(pages):
                if not pager.has_more:
                    break
                await pager.load()
                if len(listing) >= goal:
                    break
        except GpudeckError as error:
            if self._feed.connected:
                self.notify(str(error), severity="error")
        finally:
            self._is_loading_history = False
            self.redraw()
