"""Draws hosts and cards for the workers pane, in a full view or a compact one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from math import ceil
from typing import NamedTuple

from rich.cells import cell_len
from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.display import availability_text
from gpudeck.models.booking import BookingSummary
from gpudeck.models.worker import Gpu, Outsider, Worker
from gpudeck.units import format_duration, format_size, plural
from gpudeck_tui.feed import Feed
from gpudeck_tui.text import (
    Line,
    clock_time,
    fit,
    fit_line,
    join_fitting,
    join_parts,
    place_text,
    reading_text,
    width_of,
)
from gpudeck_tui.theme import Palette, StateStyle
from gpudeck_tui.widgets.meters import sparkline, vram_bar
from gpudeck_tui.widgets.pane import highlighted

_HOT_C = 85
_TILE_GAP = 2
_NOTE_WIDTH = 9
_MAX_BAR_WIDTH = 12
_MAX_CARDS_SIZED_FOR = 16
_ONLINE = StateStyle("●", "", "good")
_DRAINING = StateStyle("‖", "draining", "warn")
_SILENT = {"stale": StateStyle("?", "stale", "warn"), "offline": StateStyle("✗", "offline", "bad")}
_MODEL_NOISE = re.compile(
    r"NVIDIA |GeForce |Tesla |AMD |Instinct |Radeon | OAM"
    r"|-SXM\d?|[- ]PCIE|[- ]\d+GB?\b( HBM\d\w?)?",
    re.IGNORECASE,
)
_NEGLIGIBLE_GB = 0.5


class _Detail(IntEnum):
    """How much to say of each job and process on a card."""

    LEAST = 0
    SHORT = 1
    FULL = 2


class HostOrCard(NamedTuple):
    """A place for the cursor in the workers pane: a host, or one of its cards."""

    host: str
    card: int | None = None

    def __str__(self) -> str:
        return place_text(self.host, None if self.card is None else [self.card])


class FullView:
    """Draws a line for each host and each card, with a gap between hosts if there is room.

    As in `CompactView`, `rows` lists the places for the cursor on each line, `line` draws one line,
    and `target_at` says what a click hits.
    """

    def __init__(
        self, workers: Sequence[Worker], formatter: WorkerFormatter, width: int, height: int
    ) -> None:
        self.rows: list[list[HostOrCard]] = []
        has_gaps = line_count(workers) + len(workers) - 1 <= height
        for worker in workers:
            if has_gaps and self.rows:
                self.rows.append([])
            self.rows += [[target] for target in _targets(worker)]
        self._formatter = formatter
        self._width = width
        cards = [card for worker in workers for card in worker.gpus]
        self._host_width = min(20, max((cell_len(worker.host) for worker in workers), default=0))
        longest = max((cell_len(name) for name in {model_name(card) for card in cards}), default=0)
        self._model_width = min(16, longest) if width >= 70 else 0
        self._memory_width = 8 if any((card.total_gb or 0) >= 99.5 for card in cards) else 6
        self._bar_width = max(8, min(24, (width - 34) // 3 - self._model_width // 3))
        self._spark_width = max(0, min(20, (width - 42) // 4 - self._model_width // 4))

    def line(self, row: int, cursor: HostOrCard | None) -> Line:
        if not self.rows[row]:
            return []
        (target,) = self.rows[row]
        worker = self._formatter.feed.workers[target.host]
        card = next((card for card in worker.gpus if card.index == target.card), None)
        return self._card(card, worker) if card else self._host(worker)

    def target_at(self, row: int, x: int) -> HostOrCard:
        return (self.rows[row] or self.rows[row + 1])[0]

    def _host(self, worker: Worker) -> Line:
        formatter = self._formatter
        palette = self._formatter.palette
        state = host_style(worker)
        name = fit(one_line(worker.host), self._host_width)
        parts = [
            [Segment(f"{state.glyph} ", state.style(palette)), Segment(name, palette.strong)],
            formatter.host_status(worker),
            *(formatter.load(worker) if worker.state == "online" else ()),
            *formatter.host_notes(worker),
        ]
        if not self._model_width and worker.gpus:
            parts.append(
                [Segment(", ".join(dict.fromkeys(map(model_name, worker.gpus))), palette.muted)]
            )
        elif worker.tags:
            parts.append([Segment(one_line(" ".join(worker.tags)), palette.muted)])
        return join_parts(parts, Segment("  "))

    def _card(self, card: Gpu, worker: Worker) -> Line:
        palette = self._formatter.palette
        line = [Segment(f"{card.index:3} ", palette.muted)]
        if self._model_width:
            line.append(Segment(f"{fit(model_name(card), self._model_width)} ", palette.muted))
        if card.lost:
            return [*line, *self._formatter.card_flag(card)]
        line += vram_bar(card, self._bar_width, palette)
        line.append(Segment(f" {memory_text(card):>{self._memory_width}} ", palette.text))
        readings = self._readings(card)
        if worker.state != "online":
            readings = fit_line([Segment(" no readings", palette.muted)], width_of(readings))
        line += [*readings, Segment("  ")]
        return line + self._formatter.card_users(card, self._width - width_of(line))

    def _readings(self, card: Gpu) -> Line:
        palette = self._formatter.palette
        is_hot = (card.temperature_c or 0) >= _HOT_C
        heat = reading_text(card.temperature_c, "°!" if is_hot else "°")
        recent: Line = []
        if self._spark_width:
            recent = sparkline(card.recent_utilization, self._spark_width, palette)
        return [
            *recent,
            Segment(f"{reading_text(card.utilization, '%'):>5}", palette.text),
            Segment(f"{heat:>4}", palette.bad if is_hot else palette.muted),
            Segment(f"{reading_text(card.power_w, 'W'):>5}", palette.muted),
        ]


def line_count(workers: Sequence[Worker]) -> int:
    """Return how many lines the full view needs."""
    return sum(1 + len(worker.gpus) for worker in workers)


class CompactView:
    """Draws a tile for each host, in as many columns as are needed to show every host."""

    def __init__(
        self, workers: Sequence[Worker], formatter: WorkerFormatter, width: int, height: int
    ) -> None:
        self._formatter = formatter
        cards = max(
            1, min(_MAX_CARDS_SIZED_FOR, max((len(worker.gpus) for worker in workers), default=0))
        )
        self._name_width = min(16, max((cell_len(worker.host) for worker in workers), default=0))
        fixed = self._name_width + 3 + _NOTE_WIDTH
        max_columns = max(1, (width + _TILE_GAP) // (fixed + 2 * cards + _TILE_GAP))
        columns = max(1, min(max_columns, ceil(len(workers) / max(1, height))))
        self._tile_width = (width + _TILE_GAP) // columns - _TILE_GAP
        self._bar_width = max(1, min(_MAX_BAR_WIDTH, (self._tile_width - fixed) // cards - 1))
        self._cards_width = cards * (self._bar_width + 1)
        count = ceil(len(workers) / columns)
        self._hosts = [workers[row::count] for row in range(count)]
        self.rows = [
            [target for worker in row for target in _targets(worker)] for row in self._hosts
        ]

    def line(self, row: int, cursor: HostOrCard | None) -> Line:
        tiles = (
            fit_line(self._tile(worker, cursor), self._tile_width) for worker in self._hosts[row]
        )
        return join_parts(tiles, Segment(" " * _TILE_GAP))

    def target_at(self, row: int, x: int) -> HostOrCard:
        column, x = divmod(max(0, x), self._tile_width + _TILE_GAP)
        targets = _targets(self._hosts[row][min(column, len(self._hosts[row]) - 1)])
        position = 1 + (x - self._name_width - 3) // (self._bar_width + 1)
        return targets[position] if 0 < position < len(targets) else targets[0]

    def _tile(self, worker: Worker, cursor: HostOrCard | None) -> Line:
        formatter = self._formatter
        palette = self._formatter.palette
        state = host_style(worker)

        def marked(line: Line, card: int | None) -> Line:
            return highlighted(line, palette.cursor) if cursor == (worker.host, card) else line

        name = fit(one_line(worker.host), self._name_width)
        head = [Segment(f"{state.glyph} ", state.style(palette)), Segment(name, palette.strong)]
        line = [*marked(head, None), Segment(" ")]
        if not worker.gpus:
            return line + join_parts(
                [formatter.host_status(worker), *formatter.load(worker)], Segment("  ")
            )
        for card in worker.gpus:
            line += [*marked(self._card(card, worker), card.index), Segment(" ")]
        line.append(Segment(" " * (self._cards_width - len(worker.gpus) * (self._bar_width + 1))))
        room = self._tile_width - self._name_width - 3 - self._cards_width
        return line + (
            formatter.host_status(worker) or join_fitting(self._notes(worker), Segment("  "), room)
        )

    def _notes(self, worker: Worker) -> list[Line]:
        palette = self._formatter.palette
        free = sum(card.availability == "free" for card in worker.gpus)
        count = [Segment(f"{free} free", palette.good if free else palette.muted)]
        if worker.warnings:
            count.append(Segment(" !", palette.warn))
        bookings = [card.bookings[0] for card in worker.gpus if card.bookings]
        first = self._formatter.booking(sorted(bookings, key=lambda each: each.start), _Detail.FULL)
        return [count, first, *self._formatter.load(worker)]

    def _card(self, card: Gpu, worker: Worker) -> Line:
        palette = self._formatter.palette
        width = self._bar_width
        flag = self._formatter.card_flag(card)
        if flag:
            glyph, word = flag[0].text.replace(":", "").split()[:2]
            text = f"{glyph} {word}" if len(word) + 2 <= width else glyph * width
            return [Segment(f"{text} ".ljust(width, "╌")[:width], flag[0].style)]
        bar = vram_bar(card, width, palette)
        if card.job_ids and bar[0].text.startswith("·"):
            bar = [Segment("□", palette.accent), Segment("·" * (width - 1), palette.muted)]
        return bar if worker.state == "online" else highlighted(bar, palette.faint)


def _targets(worker: Worker) -> list[HostOrCard]:
    return [HostOrCard(worker.host), *(HostOrCard(worker.host, card.index) for card in worker.gpus)]


def host_style(worker: Worker) -> StateStyle:
    return _SILENT.get(worker.state) or (_DRAINING if worker.draining else _ONLINE)


def model_name(card: Gpu) -> str:
    """Return a card's model without the vendor, the form factor and the memory size."""
    return _MODEL_NOISE.sub("", one_line(card.model))


def memory_text(card: Gpu) -> str:
    """Write a card's memory as `used/total`."""
    if card.total_gb is None:
        return "–"
    return f"{card.used_gb + card.outside_gb:.0f}/{format_size(round(card.total_gb))}"


@dataclass(frozen=True)
class WorkerFormatter:
    """Words the parts of a host or a card that both views show."""

    feed: Feed
    palette: Palette

    def host_status(self, worker: Worker) -> Line:
        """Say that a host is draining, stale or offline; nothing for a healthy host."""
        state = host_style(worker)
        word = state.word
        if worker.state != "online" and worker.last_heartbeat:
            silence_s = self.feed.data_time() - worker.last_heartbeat.timestamp()
            word += f" {format_duration(silence_s)}"
        return [Segment(word, state.style(self.palette))] if word else []

    def host_notes(self, worker: Worker) -> list[Line]:
        """Return a host's warnings, after the reason for its drain and before its maintenance."""
        reason = [worker.drain_reason] if worker.draining and worker.drain_reason else []
        notes = [
            [Segment(one_line(text), self.palette.warn)] for text in [*reason, *worker.warnings]
        ]
        return [*notes, self.booking(worker.maintenance, _Detail.FULL)]

    def booking(self, bookings: Sequence[BookingSummary], detail: _Detail) -> Line:
        """Name a card's present booking and its end, or else the next booking and its start."""
        if not bookings:
            return []
        booking, now = bookings[0], self.feed.data_time()
        is_maintenance = booking.kind == "maintenance"
        name = "maintenance" if is_maintenance else one_line(booking.project or booking.owner)
        text, when = f"→ {name}", f" {clock_time(booking.start.timestamp(), now)}"
        if booking.state == "active":
            text = f"◆ {name}"
            when = f" until {clock_time(booking.end.timestamp(), now)}" if booking.end else ""
        style = self.palette.warn if is_maintenance else self.palette.info
        return [Segment(text + ("" if detail is _Detail.LEAST else when), style)]

    def load(self, worker: Worker) -> list[Line]:
        """Return a host's CPU and RAM figures, or a Slurm partition's number of jobs."""
        palette = self.palette
        if worker.kind == "slurm":
            return [[Segment(f"Slurm, {plural(worker.running, 'job')}", palette.muted)]]
        cpus = f"{worker.cpus - worker.idle_cpus:g}/{worker.cpus:g}"
        ram = f"{reading_text(worker.ram_used_gb, '')}/{format_size(round(worker.ram_gb))}"
        figures = {"CPU ": f"{cpus} {reading_text(worker.cpu_percent, '%')}", "RAM ": ram}
        return [
            [Segment(label, palette.muted), Segment(figure, palette.text)]
            for label, figure in figures.items()
        ]

    def card_flag(self, card: Gpu, *, with_time: bool = True) -> Line:
        """Say what is amiss with a card, such as lost or idle; nothing for a healthy card."""
        if card.lost:
            return [Segment(f"✗ lost: {one_line(card.lost)}", self.palette.bad)]
        if card.fault:
            return [Segment("✗ faulty", self.palette.bad)]
        for word, seconds in (("stuck", card.stuck_s), ("idle", card.idle_s)):
            if seconds is not None:
                text = f"! {word} {format_duration(seconds)}" if with_time else f"! {word}"
                return [Segment(text, self.palette.warn)]
        if card.draining:
            return [Segment("‖ drained", self.palette.warn)]
        return [Segment("! throttled", self.palette.warn)] if card.slowdown else []

    def card_users(self, card: Gpu, room: int) -> Line:
        """List the jobs and outside processes on a card, in as much detail as fits."""
        # A small process is worth naming only if nothing else explains why the card is not free.
        is_explained = card.availability == "free" or card.job_ids
        outsiders = [
            outsider
            for outsider in card.outsiders
            if (outsider.vram_gb or 1) >= _NEGLIGIBLE_GB or not is_explained
        ]
        for detail in reversed(_Detail):
            # Who has the card next matters more than how long it has been idle.
            with_time = detail is not _Detail.LEAST or not card.bookings
            parts = [self.card_flag(card, with_time=with_time), self._jobs(card.job_ids, detail)]
            parts += [self._outsider(process, detail) for process in outsiders]
            parts += [self._availability(card), self.booking(card.bookings, detail)]
            line = join_parts(parts, Segment("  "))
            if width_of(line) <= room:
                break
        return line

    def _availability(self, card: Gpu) -> Line:
        """Say that a card is free, or why the card takes no job if its line does not show that."""
        if card.availability == "free":
            return [Segment(availability_text(card), self.palette.good)]
        is_flagged = card.draining or card.lost or card.fault
        if card.availability in ("draining", "faulty") and not is_flagged:
            return [Segment(availability_text(card), self.palette.warn)]
        return []

    def _jobs(self, ids: list[int], detail: _Detail) -> Line:
        if not ids:
            return []
        rows = [self.feed.jobs[job_id] for job_id in ids if job_id in self.feed.jobs]
        owners = ",".join(dict.fromkeys(row.owner for row in rows))
        lists_ids = len(ids) < 3 or detail is _Detail.FULL
        text = ",".join(map(str, ids)) if lists_ids else f"{len(ids)} jobs"
        if len(rows) == 1 and detail is _Detail.FULL:
            text += f" {rows[0].label}"
        elif len(rows) == 1 and detail is _Detail.SHORT:
            text += f" {rows[0].label.split(' ')[0]}"
        return [Segment(owners, self.palette.text), Segment(f" {text}", self.palette.muted)]

    def _outsider(self, process: Outsider, detail: _Detail) -> Line:
        name = one_line(process.name or f"pid {process.pid}")
        texts = {_Detail.LEAST: "", _Detail.SHORT: f" {name}", _Detail.FULL: f" {name}, outside"}
        user = Segment(f"▪ {one_line(process.user or 'unknown')}", self.palette.other)
        return [user, Segment(texts[detail], self.palette.muted)]
