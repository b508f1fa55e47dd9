"""The workers pane: its keys, its mouse, and the choice between its two views."""

import sys
from collections.abc import Callable

from rich.segment import Segment
from textual import events
from textual.binding import Binding

from gpudeck.ansi import one_line
from gpudeck.models.worker import Gpu, Worker
from gpudeck.text import natural_sort_key
from gpudeck.units import plural
from gpudeck_tui.actions import ActionSender
from gpudeck_tui.dashboard.workers_views import (
    CompactView,
    FullView,
    HostOrCard,
    WorkerFormatter,
    line_count,
    memory_text,
    model_name,
)
from gpudeck_tui.feed import Feed
from gpudeck_tui.text import Line, join_fitting, join_parts, literal_text, reading_text
from gpudeck_tui.widgets.dialogs import ConfirmDialog
from gpudeck_tui.widgets.meters import vram_legend
from gpudeck_tui.widgets.pane import Pane, PaneContent, centred, scroll_top

_MIN_FULL_VIEW_WIDTH = 50


class WorkersPane(Pane):
    """The pane of hosts and cards. Its cursor picks one to open, to filter by or to drain."""

    HELP = (
        "A GPU's bar shows its memory:  ■ used by jobs   □ reserved by jobs but not yet used   ▪ "
        "used by processes outside the queue   · free. After the bar come the GPU's recent load, "
        "its temperature and power, and who is using it.\n\n"
        "! idle, stuck or throttled   ‖ draining   ? stale   ✗ faulty, lost or offline   ◆ booked "
        "now   → booked next. CPU shows the reserved and total cores, then the load."
    )
    BINDINGS = [
        Binding("enter", "open", "open", tooltip="Open the host, or show the GPU's jobs"),
        Binding(
            "space", "filter_queue", "its jobs", tooltip="Filter the queue by this host or GPU"
        ),
        Binding("v", "switch_view", "view", tooltip="Switch between the full and compact view"),
        Binding("D", "drain", "drain", tooltip="Drain or undrain this host or GPU"),
        Binding("left,h", "step_sideways(-1)", "left", show=False),
        Binding("right", "step_sideways(1)", "right", show=False),
    ]

    def __init__(self, feed: Feed, sender: ActionSender, filter_by: Callable[[str], None]) -> None:
        super().__init__(2, "Workers", id="workers")
        self._feed = feed
        self._sender = sender
        self._filter_by = filter_by
        self._cursor: HostOrCard | None = None
        self._compact: bool | None = None
        """Until the user chooses, compact when the full view does not fit."""
        self._top = 0
        self._view: FullView | CompactView | None = None

    def content_for(self, width: int, height: int) -> PaneContent:
        palette = self.palette
        workers = self._sorted_workers()
        if not workers:
            self._view = None
            self._cursor = None
            return PaneContent(centred(self._empty_message(), width, height))
        formatter = WorkerFormatter(self._feed, palette)
        is_compact = self._compact
        if is_compact is None:
            is_compact = line_count(workers) > height or width < _MIN_FULL_VIEW_WIDTH
        view_class = CompactView if is_compact else FullView
        view = view_class(workers, formatter, width, height)
        self._view = view
        row = self._locate_cursor(view)[0]
        count = len(view.rows)
        top = scroll_top(row, self._top, height, count)
        self._top = top
        cursor = self._cursor if self.has_focus else None
        has_cards = any(worker.gpus for worker in workers)
        legend = join_fitting(vram_legend(palette), Segment("  "), width - 2) if has_cards else []
        return PaneContent(
            [view.line(y, cursor) for y in range(top, min(count, top + height))],
            top_right=self._top_right(workers),
            bottom_left=self._details(formatter) if cursor and is_compact else legend,
            shown=(top / count, (top + height) / count),
            cursor=row - top if cursor and not is_compact else None,
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "drain" and self._feed.caller.role != "admin":
            return False
        return bool(self._feed.workers)

    def action_step(self, rows: int) -> None:
        if self._view:
            row, position = self._locate_cursor(self._view)
            filled = [targets for targets in self._view.rows if targets]
            row = filled.index(self._view.rows[row])
            targets = filled[max(0, min(row + rows, len(filled) - 1))]
            self._move_to(targets[min(position, len(targets) - 1)])

    def action_step_sideways(self, step: int) -> None:
        if self._view:
            row, position = self._locate_cursor(self._view)
            targets = self._view.rows[row]
            self._move_to(targets[max(0, min(position + step, len(targets) - 1))])

    def action_first(self) -> None:
        self.action_step(-sys.maxsize)

    def action_last(self) -> None:
        self.action_step(sys.maxsize)

    def action_switch_view(self) -> None:
        self._compact = not isinstance(self._view, CompactView)
        self.redraw()

    async def action_open(self) -> None:
        """Open the host under the cursor, or filter the queue by the card there."""
        if self._cursor and self._cursor.card is None:
            await self.run_action(f"app.open_worker({self._cursor.host!r})")
        else:
            self.action_filter_queue()

    def action_filter_queue(self) -> None:
        if self._cursor:
            self._filter_by(f"on:{self._cursor}")

    async def action_drain(self) -> None:
        """Drain the host or card under the cursor after a question, or undo that at once."""
        target = self._cursor
        worker, card = self._selected()
        if not (target and worker):
            return

        def answered(yes: bool | None) -> None:
            if yes:
                self._sender.set_draining(*target, True)

        if (card or worker).draining:
            self._sender.set_draining(*target, False)
            return
        jobs = plural(len((card or worker).job_ids), "job")
        effect = (
            "No new job will start there until you press D again. Running jobs are not stopped."
        )
        title = f"Drain {'GPU' if card else 'host'} {target}?"
        await self.app.push_screen(
            ConfirmDialog(title, [literal_text(f"{target} has {jobs} now.")], effect), answered
        )

    async def on_click(self, event: events.Click) -> None:
        """Move the cursor. One click on a card filters by the card; two open a host."""
        x, y = self.body_offset(event)
        if self._view and 0 <= y < min(self.body_height, len(self._view.rows) - self._top):
            target = self._view.target_at(self._top + y, x)
            self._move_to(target)
            if event.chain == (2 if target.card is None else 1):
                await self.action_open()

    def _sorted_workers(self) -> list[Worker]:
        return [
            self._feed.workers[host] for host in sorted(self._feed.workers, key=natural_sort_key)
        ]

    def _move_to(self, target: HostOrCard) -> None:
        self._cursor = target
        self.redraw()

    def _locate_cursor(self, view: FullView | CompactView) -> tuple[int, int]:
        """Return the cursor's row and position there. A cursor whose host is gone is reset."""
        for row, targets in enumerate(view.rows):
            if self._cursor in targets:
                return row, targets.index(self._cursor)
        self._cursor = view.rows[0][0]
        return 0, 0

    def _selected(self) -> tuple[Worker | None, Gpu | None]:
        target = self._cursor or HostOrCard("")
        worker = self._feed.workers.get(target.host)
        cards = worker.gpus if worker else []
        return worker, next((card for card in cards if card.index == target.card), None)

    def _top_right(self, workers: list[Worker]) -> Line:
        palette = self.palette
        silent = sum(worker.state != "online" for worker in workers)
        parts = [[Segment(f"{silent} not responding", palette.bad)]] if silent else []
        parts.append([Segment(plural(len(workers), "host"), palette.muted)])
        if any(worker.simulated for worker in workers):
            parts.append([Segment("simulated", palette.muted)])
        return join_parts(parts, Segment(" · ", palette.faint))

    def _details(self, formatter: WorkerFormatter) -> Line:
        """Describe what is under the cursor, for the border of the compact view."""
        palette = self.palette
        worker, card = self._selected()
        parts = [[Segment(one_line(str(self._cursor)), palette.strong)]]
        if worker and card:
            figures = [model_name(card), memory_text(card), reading_text(card.utilization, "%")]
            figures += [reading_text(card.temperature_c, "°"), reading_text(card.power_w, "W")]
            parts += [
                [Segment(" ".join(figures), palette.text)],
                formatter.card_users(card, self.size.width // 2),
            ]
        elif worker:
            parts += [
                formatter.host_status(worker),
                *formatter.host_notes(worker),
                *formatter.load(worker),
            ]
        return join_parts(parts, Segment("  "))

    def _empty_message(self) -> list[Line]:
        palette = self.palette
        if self._feed.loading:
            return []
        return [
            [Segment("No worker has joined yet.", palette.strong)],
            [
                Segment("gpudeck fleet add user@host", palette.text),
                Segment(" adds one.", palette.muted),
            ],
        ]
