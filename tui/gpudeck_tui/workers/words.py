"""What both views of the workers say about a host or a card."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from rich.segment import Segment

from gpudeck.drawn import one_line
from gpudeck.units import format_duration, format_size, plural
from gpudeck.wire.worker import Gpu, Outsider, Worker
from gpudeck_tui.feed import Feed
from gpudeck_tui.states import Look
from gpudeck_tui.text import Line, joined, place
from gpudeck_tui.theme import Palette

_ONLINE = Look("●", "", "good")
_DRAINING = Look("‖", "draining", "warn")
_SILENT = {"stale": Look("?", "stale", "warn"), "offline": Look("✗", "offline", "bad")}
_MAKER = re.compile(
    r"NVIDIA |GeForce |Tesla |-SXM\d?|[- ]PCIE|[- ]\d+GB?\b( HBM\d\w?)?", re.IGNORECASE
)
_SLIGHT_GB = 0.5


class Spot(NamedTuple):
    """A host, or one of its cards."""

    host: str
    card: int | None = None

    def __str__(self) -> str:
        return place(self.host, None if self.card is None else [self.card])


def host_look(worker: Worker) -> Look:
    return _SILENT.get(worker.state) or (_DRAINING if worker.draining else _ONLINE)


def is_free(card: Gpu, worker: Worker) -> bool:
    return card.whole and worker.state == "online" and not (worker.draining or card.draining)


def model(card: Gpu) -> str:
    return _MAKER.sub("", one_line(card.model))


def memory(card: Gpu) -> str:
    if card.total_gb is None:
        return "–"
    return f"{card.used_gb + card.outside_gb:.0f}/{format_size(round(card.total_gb))}"


def reading(value: float | None, unit: str) -> str:
    return "–" if value is None else f"{value:.0f}{unit}"


@dataclass(frozen=True)
class Words:
    feed: Feed
    ink: Palette

    def trouble(self, worker: Worker) -> Line:
        state = host_look(worker)
        word = state.word
        if worker.state != "online" and worker.last_heartbeat:
            silence_s = self.feed.data_time() - worker.last_heartbeat.timestamp()
            word += f" {format_duration(silence_s)}"
        return [Segment(word, state.style(self.ink))] if word else []

    def host_notes(self, worker: Worker) -> list[Line]:
        reason = [worker.drain_reason] if worker.draining and worker.drain_reason else []
        return [[Segment(one_line(text), self.ink.warn)] for text in [*reason, *worker.warnings]]

    def load(self, worker: Worker) -> list[Line]:
        ink = self.ink
        if worker.kind == "slurm":
            return [[Segment(f"Slurm, {plural(worker.running, 'job')}", ink.muted)]]
        cpus = f"{worker.cpus - worker.idle_cpus:g}/{worker.cpus:g}"
        ram = f"{reading(worker.ram_used_gb, '')}/{format_size(round(worker.ram_gb))}"
        figures = {"CPU ": f"{cpus} {reading(worker.cpu_percent, '%')}", "RAM ": ram}
        return [[Segment(k, ink.muted), Segment(v, ink.text)] for k, v in figures.items()]

    def flag(self, card: Gpu) -> Line:
        if card.lost:
            return [Segment(f"✗ lost: {one_line(card.lost)}", self.ink.bad)]
        if card.idle_s is not None:
            return [Segment(f"! idle {format_duration(card.idle_s)}", self.ink.warn)]
        return [Segment("‖ drained", self.ink.warn)] if card.draining else []

    def holders(self, card: Gpu, worker: Worker) -> Line:
        outsiders = [o for o in card.outsiders if (o.vram_gb or 1) >= _SLIGHT_GB or not card.whole]
        parts = [self.flag(card), self._jobs(card.job_ids), *map(self._outsider, outsiders)]
        free = [Segment("free", self.ink.good)] if is_free(card, worker) else []
        return joined(parts, Segment("  ")) or free

    def _jobs(self, ids: list[int]) -> Line:
        rows = [row for id in ids if (row := self.feed.jobs.get(id))]
        owners = ",".join(dict.fromkeys(row.owner for row in rows))
        numbers = ",".join(map(str, ids)) if len(ids) < 3 else f"{len(ids)} jobs"
        what = f" {rows[0].label}" if len(rows) == 1 else ""
        line = [Segment(owners, self.ink.text), Segment(f" {numbers}{what}", self.ink.muted)]
        return line if ids else []

    def _outsider(self, process: Outsider) -> Line:
        who = one_line(process.user or "unknown")
        what = f" {one_line(process.name or f'pid {process.pid}')}, outside"
        return [Segment(who, self.ink.other), Segment(what, self.ink.muted)]
