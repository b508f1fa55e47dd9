"""The top of the dashboard, which sums up the fleet, the queue and the connection."""

from collections.abc import Callable
from urllib.parse import urlsplit

from rich.segment import Segment
from rich.style import Style
from textual import events

from gpudeck.ansi import one_line
from gpudeck.models.state import State
from gpudeck.units import format_duration
from gpudeck_tui.feed import Feed
from gpudeck_tui.feed.polling import EndedTotals, EtaPoller
from gpudeck_tui.preferences import Preferences
from gpudeck_tui.text import Line, eta_text, fit_line, join_fitting, join_parts, justify, width_of
from gpudeck_tui.theme import HELD, STATE_STYLES
from gpudeck_tui.widgets.canvas import LineCanvas
from gpudeck_tui.widgets.meters import pooled_vram_bar

_GAP = Segment("  ")


class DashboardHeader(LineCanvas):
    """Two lines that sum up the cards, the jobs and the connection.

    A click on a count of jobs filters the queue by that state. A third line appears while there is
    a problem with the connection.
    """

    DEFAULT_CSS = "DashboardHeader { height: 2; padding: 0 1; }"

    def __init__(
        self,
        feed: Feed,
        etas: EtaPoller,
        totals: EndedTotals,
        preferences: Preferences,
        filter_by: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._feed = feed
        self._etas = etas
        self._totals = totals
        self._preferences = preferences
        self._filter_by = filter_by
        self._click_spans: dict[str, range] = {}

    def draw(self, width: int, height: int) -> list[Line]:
        palette = self.palette
        problem = self._feed.problem
        connection = self._connection_status()
        name = [Segment("gpudeck", palette.key)]
        cards = join_fitting([name, *self._capacity(width)], _GAP, width - width_of(connection) - 1)
        jobs = self._job_counts(width)
        lines = [
            justify(cards, connection, width),
            justify(jobs, self._identity(width - width_of(jobs)), width),
        ]
        if problem:
            lines.append(fit_line([Segment(one_line(problem), palette.bad)], width))
        return lines

    def on_click(self, event: events.Click) -> None:
        for word, span in self._click_spans.items():
            if event.y == 1 and event.x - self.gutter.left in span:
                self._filter_by(f"state:{word}")

    def _connection_status(self) -> Line:
        palette = self.palette
        feed = self._feed
        age = feed.data_age()
        if feed.connected and feed.loading:
            return [Segment("◐ loading", palette.info)]
        if feed.connected:
            return [Segment("● live", palette.good)]
        word = "◌ connecting" if age is None else "◌ reconnecting"
        if feed.refused:
            word = "✗ refused"
        old = "" if age is None else f", data {format_duration(age)} old"
        return [Segment(word + old, palette.bad if feed.problem else palette.muted)]

    def _identity(self, room: int) -> Line:
        """Return as much of the user's name and the broker's address as fits."""
        palette = self.palette
        caller = self._feed.caller
        parts = [
            "read only" if caller.name and caller.role == "viewer" else "",
            one_line(caller.name),
            one_line(urlsplit(self._feed.client.url).netloc.rpartition("@")[2]),
        ]
        lines = [[Segment(part, palette.muted)] for part in parts if part]
        return join_fitting(lines, Segment(" · ", palette.faint), room - 2)

    def _capacity(self, width: int) -> list[Line]:
        """Return the counts of free and busy cards and the VRAM bar; without cards, of CPUs."""
        palette = self.palette
        workers = self._feed.workers.values()
        cards = [card for worker in workers for card in worker.gpus]
        if not cards:
            cpus = sum(worker.cpus for worker in workers)
            free = sum(worker.idle_cpus for worker in workers if worker.state == "online")
            counts = [self._count(free, "free", is_good=True), self._count(cpus - free, "busy")]
            return [[Segment("CPUs ", palette.muted), *join_parts(counts, _GAP)]] if workers else []
        usable = [card for card in cards if card.availability in ("free", "in_use")]
        free = sum(card.availability == "free" for card in usable)
        out = len(cards) - len(usable)
        counts = [self._count(free, "free", is_good=True), self._count(len(usable) - free, "busy")]
        if out:
            counts.append([Segment(f"{out:,} unavailable", palette.warn)])
        taken = sum(card.used_gb + card.reserved_gb + card.outside_gb for card in usable)
        total = sum(card.total_gb or 0 for card in usable)
        is_simulated = any(card.simulated for card in cards)
        vram = [
            Segment(" VRAM ", palette.muted),
            *pooled_vram_bar(usable, max(8, min(32, (width - 50) // 4)), palette),
            Segment(f" {_vram_text(taken, total)}", palette.text),
        ]
        label = Segment("Simulated GPUs " if is_simulated else "GPUs ", palette.muted)
        return [[label, *join_parts(counts, _GAP)], *([vram] if total else [])]

    def _count(self, count: float, word: str, *, is_good: bool = False) -> Line:
        palette = self.palette
        style = palette.good + Style(bold=True) if is_good and count else palette.strong
        return [Segment(f"{count:,g}", style), Segment(f" {word}", palette.text)]

    def _job_counts(self, width: int) -> Line:
        """Return as many counts of jobs by state as fit, and note where each can be clicked."""
        palette = self.palette
        live = self._feed.live_counts
        ended = self._totals.counts
        counts = {
            STATE_STYLES[State.RUNNING]: live[State.RUNNING],
            STATE_STYLES[State.ASSIGNED]: live[State.ASSIGNED] if width >= 110 else 0,
            STATE_STYLES[State.QUEUED]: live[State.QUEUED],
            HELD: live["held"],
            STATE_STYLES[State.FAILED]: ended[State.FAILED],
            STATE_STYLES[State.COMPLETED]: ended[State.COMPLETED],
        }
        empty_eta = self._queue_empty_eta()
        line: Line = []
        self._click_spans = {}
        for state, count in counts.items():
            part = [
                Segment(f"{state.glyph} ", state.style(palette)),
                Segment(f"{count:,}", palette.strong),
                Segment(f" {state.word}", palette.text),
                _GAP,
            ]
            is_wanted = count or state.word in ("running", "queued")
            if is_wanted and width_of(line + part + empty_eta) <= width:
                self._click_spans[state.word] = range(width_of(line), width_of(line + part))
                line += part
        return line + empty_eta

    def _queue_empty_eta(self) -> Line:
        moment = self._etas.queue_empty_at()
        if moment is None or not self._feed.live_counts.total():
            return []
        when = eta_text(moment, self._feed.data_time(), self._preferences.clock_times)
        return [Segment("queue empty ", self.palette.muted), Segment(when, self.palette.info)]


def _vram_text(part_gb: float, whole_gb: float) -> str:
    if whole_gb < 2048:
        return f"{part_gb:.0f}/{whole_gb:.0f}G"
    return f"{part_gb / 1024:.1f}/{whole_gb / 1024:.1f}T"
