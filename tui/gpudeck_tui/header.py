"""The top of the dashboard: the fleet and the queue in one glance, and the connection."""

from collections.abc import Callable
from urllib.parse import urlsplit

from rich.segment import Segment
from rich.style import Style
from textual import events

from gpudeck.ansi import one_line
from gpudeck.models.state import State
from gpudeck.units import format_duration
from gpudeck_tui.feed import Feed
from gpudeck_tui.feed.history import Totals
from gpudeck_tui.feed.outlooks import OutlookPoll
from gpudeck_tui.preferences import Preferences
from gpudeck_tui.states import HELD, LOOKS
from gpudeck_tui.text import Line, eta, fit_line, fitting, joined, spread, width_of
from gpudeck_tui.widgets.canvas import Canvas
from gpudeck_tui.widgets.meters import pooled_vram_bar

_GAP = Segment("  ")


class Header(Canvas):
    """A click on a count of jobs filters the queue by that state."""

    DEFAULT_CSS = "Header { height: 2; padding: 0 1; }"

    def __init__(
        self,
        feed: Feed,
        outlooks: OutlookPoll,
        totals: Totals,
        preferences: Preferences,
        filter_by: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._feed, self._outlooks, self._totals = feed, outlooks, totals
        self._preferences, self._filter_by = preferences, filter_by
        self._spans: dict[str, range] = {}

    def draw(self, width: int, height: int) -> list[Line]:
        ink, problem = self.palette, self._feed.problem
        link = self._link()
        name = [Segment("gpudeck", ink.key)]
        cards = fitting([name, *self._cards(width)], _GAP, width - width_of(link) - 1)
        jobs = self._jobs(width)
        lines = [spread(cards, link, width), spread(jobs, self._who(width - width_of(jobs)), width)]
        if problem:
            lines.append(fit_line([Segment(one_line(problem), ink.bad)], width))
        return lines

    def on_click(self, event: events.Click) -> None:
        for word, span in self._spans.items():
            if event.y == 1 and event.x - self.gutter.left in span:
                self._filter_by(f"state:{word}")

    def _link(self) -> Line:
        ink, feed = self.palette, self._feed
        age = feed.data_age()
        if feed.connected:
            return [Segment("◐ loading", ink.info) if feed.loading else Segment("● live", ink.good)]
        word = "✗ refused" if feed.refused else "◌ connecting" if age is None else "◌ reconnecting"
        old = "" if age is None else f", data {format_duration(age)} old"
        return [Segment(word + old, ink.bad if feed.problem else ink.muted)]

    def _who(self, room: int) -> Line:
        ink, caller = self.palette, self._feed.caller
        parts = [
            "read only" if caller.name and caller.role == "viewer" else "",
            one_line(caller.name),
            one_line(urlsplit(self._feed.client.url).netloc.rpartition("@")[2]),
        ]
        lines = [[Segment(part, ink.muted)] for part in parts if part]
        return fitting(lines, Segment(" · ", ink.faint), room - 2)

    def _cards(self, width: int) -> list[Line]:
        ink, workers = self.palette, self._feed.workers.values()
        cards = [card for worker in workers for card in worker.gpus]
        if not cards:
            cpus = sum(worker.cpus for worker in workers)
            free = sum(worker.idle_cpus for worker in workers if worker.state == "online")
            counts = [self._count(free, "free", True), self._count(cpus - free, "busy", False)]
            return [[Segment("CPUs ", ink.muted), *joined(counts, _GAP)]] if workers else []
        usable = [
            card
            for worker in workers
            if worker.state == "online"
            for card in worker.gpus
            if not card.lost and (card.job_ids or not (worker.draining or card.draining))
        ]
        free, out = sum(card.whole for card in usable), len(cards) - len(usable)
        counts = [self._count(free, "free", True), self._count(len(usable) - free, "busy", False)]
        if out:
            counts.append([Segment(f"{out:,} out", ink.warn)])
        taken = sum(card.used_gb + card.reserved_gb + card.outside_gb for card in usable)
        total = sum(card.total_gb or 0 for card in usable)
        is_simulated = any(card.simulated for card in cards)
        vram = [
            Segment(" VRAM ", ink.muted),
            *pooled_vram_bar(usable, max(8, min(32, (width - 50) // 4)), ink),
            Segment(f" {_share(taken, total)}", ink.text),
        ]
        label = Segment("Simulated GPUs " if is_simulated else "GPUs ", ink.muted)
        return [[label, *joined(counts, _GAP)], *([vram] if total else [])]

    def _count(self, count: float, word: str, is_good: bool) -> Line:
        ink = self.palette
        style = ink.good + Style(bold=True) if is_good and count else ink.strong
        return [Segment(f"{count:,g}", style), Segment(f" {word}", ink.text)]

    def _jobs(self, width: int) -> Line:
        ink, live, ended = self.palette, self._feed.live_counts, self._totals.counts
        counts = {
            LOOKS[State.RUNNING]: live[State.RUNNING],
            LOOKS[State.ASSIGNED]: live[State.ASSIGNED] if width >= 110 else 0,
            LOOKS[State.QUEUED]: live[State.QUEUED],
            HELD: live["held"],
            LOOKS[State.FAILED]: ended[State.FAILED],
            LOOKS[State.COMPLETED]: ended[State.COMPLETED],
        }
        drains = self._drains()
        line: Line = []
        self._spans = {}
        for state, count in counts.items():
            part = [
                Segment(f"{state.glyph} ", state.style(ink)),
                Segment(f"{count:,}", ink.strong),
                Segment(f" {state.word}", ink.text),
                _GAP,
            ]
            is_wanted = count or state.word in ("running", "queued")
            if is_wanted and width_of(line + part + drains) <= width:
                self._spans[state.word] = range(width_of(line), width_of(line + part))
                line += part
        return line + drains

    def _drains(self) -> Line:
        moment = self._outlooks.drains_at()
        if moment is None or not self._feed.live_counts.total():
            return []
        when = eta(moment, self._feed.data_time(), self._preferences.clock_times)
        return [Segment("drains ", self.palette.muted), Segment(when, self.palette.info)]


def _share(part_gb: float, whole_gb: float) -> str:
    if whole_gb < 2048:
        return f"{part_gb:.0f}/{whole_gb:.0f}G"
    return f"{part_gb / 1024:.1f}/{whole_gb / 1024:.1f}T"
