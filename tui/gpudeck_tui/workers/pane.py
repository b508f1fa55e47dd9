"""The workers pane: its keys and its mouse."""

import re
from collections.abc import Callable
from functools import lru_cache

from rich.segment import Segment
from textual import events
from textual.binding import Binding

from gpudeck.ansi import one_line
from gpudeck.models.worker import Gpu, Worker
from gpudeck.units import plural
from gpudeck_tui.acting.orders import Orders
from gpudeck_tui.feed import Feed
from gpudeck_tui.text import Line, fitting, joined, plain
from gpudeck_tui.widgets.meters import vram_legend
from gpudeck_tui.widgets.pane import Frame, Pane, centred, scrolled_to
from gpudeck_tui.widgets.question import Question
from gpudeck_tui.workers.compact import CompactView
from gpudeck_tui.workers.full import FullView, line_count
from gpudeck_tui.workers.words import Spot, Words, memory, model, reading

_NARROWEST_FULL = 50


class WorkersPane(Pane):
    HELP = """\
A card's bar shows its memory:  ■ used by our jobs   □ reserved for them, not yet used   \
▪ used by processes outside the queue   · free. Then come its load of late, its \
temperature and power, and who is on it.

! held but idle   ‖ draining   ? stale   ✗ lost or offline. \
CPU shows the cores reserved, and the load."""
    BINDINGS = [
        Binding("enter", "open", "open", tooltip="Open the host, or show the card's jobs"),
        Binding("space", "pick", "its jobs", tooltip="Filter the queue by this host or card"),
        Binding("v", "switch_view", "view", tooltip="Switch between the full and compact view"),
        Binding("D", "drain", "drain", tooltip="Drain this host or card, or undo that"),
        Binding("left,h", "sidestep(-1)", "left", show=False),
        Binding("right", "sidestep(1)", "right", show=False),
    ]

    def __init__(self, feed: Feed, orders: Orders, filter_by: Callable[[str], None]) -> None:
        super().__init__(2, "Workers", id="workers")
        self._feed, self._orders, self._filter_by = feed, orders, filter_by
        self._spot: Spot | None = None
        self._compact: bool | None = None
        """Until the user chooses, compact when the full view does not fit."""
        self._top = 0
        self._view: FullView | CompactView | None = None

    def frame(self, width: int, height: int) -> Frame:
        ink, workers = self.palette, self._workers()
        if not workers:
            self._view = self._spot = None
            return Frame(centred(self._empty(), width, height))
        words, is_compact = Words(self._feed, ink), self._compact
        if is_compact is None:
            is_compact = line_count(workers) > height or width < _NARROWEST_FULL
        view = self._view = (CompactView if is_compact else FullView)(workers, words, width, height)
        row, count = self._find(view)[0], len(view.rows)
        self._top = top = scrolled_to(row, self._top, height, count)
        cursor = self._spot if self.has_focus else None
        legend = fitting(vram_legend(ink), Segment("  "), width - 2)
        has_cards = any(worker.gpus for worker in workers)
        return Frame(
            [view.line(y, cursor) for y in range(top, min(count, top + height))],
            corner=self._corner(workers),
            foot=self._details(words) if cursor and is_compact else legend * has_cards,
            shown=(top / count, (top + height) / count),
            cursor=row - top if cursor and not is_compact else None,
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "drain" and self._feed.caller.role != "admin":
            return False
        return bool(self._feed.workers)

    def action_step(self, rows: int) -> None:
        if self._view:
            row, place = self._find(self._view)
            filled = [spots for spots in self._view.rows if spots]
            row = filled.index(self._view.rows[row])
            spots = filled[max(0, min(row + rows, len(filled) - 1))]
            self._move_to(spots[min(place, len(spots) - 1)])

    def action_sidestep(self, step: int) -> None:
        if self._view:
            row, place = self._find(self._view)
            spots = self._view.rows[row]
            self._move_to(spots[max(0, min(place + step, len(spots) - 1))])

    def action_first(self) -> None:
        self.action_step(-(10**6))

    def action_last(self) -> None:
        self.action_step(10**6)

    def action_switch_view(self) -> None:
        self._compact = not isinstance(self._view, CompactView)
        self.redraw()

    async def action_open(self) -> None:
        from gpudeck_tui.job import WorkerScreen

        if self._spot and self._spot.card is None:
            await self.app.push_screen(WorkerScreen(self._feed, self._spot.host))
        else:
            self.action_pick()

    def action_pick(self) -> None:
        if self._spot:
            self._filter_by(f"on:{self._spot}")

    async def action_drain(self) -> None:
        spot, (worker, card) = self._spot, self._selected()
        if not (spot and worker):
            return

        def answered(yes: bool | None) -> None:
            if yes:
                self._orders.set_draining(*spot, True)

        if (card or worker).draining:
            self._orders.set_draining(*spot, False)
            return
        jobs = plural(len((card or worker).job_ids), "job")
        effect = "No new job starts there until you press D again. What runs there goes on."
        title = f"Drain {'card' if card else 'host'} {spot}?"
        await self.app.push_screen(
            Question(title, [plain(f"It has {jobs} now.")], effect), answered
        )

    async def on_click(self, event: events.Click) -> None:
        x, y = self.body_offset(event)
        if self._view and 0 <= y < min(self.body_height, len(self._view.rows) - self._top):
            spot = self._view.spot_at(self._top + y, x)
            self._move_to(spot)
            if event.chain == (2 if spot.card is None else 1):
                await self.action_open()

    def _workers(self) -> list[Worker]:
        return [self._feed.workers[host] for host in sorted(self._feed.workers, key=_natural)]

    def _move_to(self, spot: Spot) -> None:
        self._spot = spot
        self.redraw()

    def _find(self, view: FullView | CompactView) -> tuple[int, int]:
        for row, spots in enumerate(view.rows):
            if self._spot in spots:
                return row, spots.index(self._spot)
        self._spot = view.rows[0][0]
        return 0, 0

    def _selected(self) -> tuple[Worker | None, Gpu | None]:
        spot = self._spot or Spot("")
        worker = self._feed.workers.get(spot.host)
        return worker, next(
            (c for c in (worker.gpus if worker else ()) if c.index == spot.card), None
        )

    def _corner(self, workers: list[Worker]) -> Line:
        ink, away = self.palette, sum(worker.state != "online" for worker in workers)
        parts = [
            [Segment(f"{away} silent", ink.bad)] * bool(away),
            [Segment(plural(len(workers), "host"), ink.muted)],
            [Segment("simulated", ink.muted)] * any(worker.simulated for worker in workers),
        ]
        return joined(parts, Segment(" · ", ink.faint))

    def _details(self, words: Words) -> Line:
        ink, (worker, card) = self.palette, self._selected()
        parts = [[Segment(one_line(str(self._spot)), ink.strong)]]
        if worker and card:
            figures = [model(card), memory(card), reading(card.utilization, "%")]
            figures += [reading(card.temperature_c, "°"), reading(card.power_w, "W")]
            parts += [
                [Segment(" ".join(figures), ink.text)],
                words.holders(card, worker, self.size.width // 2),
            ]
        elif worker:
            parts += [words.trouble(worker), *words.host_notes(worker), *words.load(worker)]
        return joined(parts, Segment("  "))

    def _empty(self) -> list[Line]:
        ink = self.palette
        if self._feed.loading:
            return []
        return [
            [Segment("No worker has joined yet.", ink.strong)],
            [Segment("gpudeck fleet add user@host", ink.text), Segment(" adds one.", ink.muted)],
        ]


@lru_cache(maxsize=4096)
def _natural(name: str) -> list[str]:
    """gpu2 before gpu10."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name.lower())]
