"""What both views of the workers say about a host or a card."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.models.worker import Gpu, Outsider, Worker
from gpudeck.units import format_duration, format_size, plural
from gpudeck_tui.feed import Feed
from gpudeck_tui.states import Look
from gpudeck_tui.text import Line, joined, place, width_of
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

    def holders(self, card: Gpu, worker: Worker, room: int) -> Line:
        """In as much detail as fits."""
        is_explained = card.whole or card.job_ids
        outsiders = [
            o for o in card.outsiders if (o.vram_gb or 1) >= _SLIGHT_GB or not is_explained
        ]
        for detail in (2, 1, 0):
            parts = [self.flag(card), self._jobs(card.job_ids, detail)]
            parts += [self._outsider(process, detail) for process in outsiders]
            parts.append([Segment("free", self.ink.good)] * is_free(card, worker))
            if width_of(line := joined(parts, Segment("  "))) <= room:
                break
        return line

    def _jobs(self, ids: list[int], detail: int) -> Line:
        rows = [row for id in ids if (row := self.feed.jobs.get(id))]
        owners = ",".join(dict.fromkeys(row.owner for row in rows))
        what = ",".join(map(str, ids)) if len(ids) < 3 or detail == 2 else f"{len(ids)} jobs"
        if len(rows) == 1 and detail:
            what += f" {rows[0].label if detail == 2 else rows[0].label.split(' ')[0]}"
        return [Segment(owners, self.ink.text), Segment(f" {what}", self.ink.muted)] * bool(ids)

    def _outsider(self, process: Outsider, detail: int) -> Line:
        name = one_line(process.name or f"pid {process.pid}")
        what = ("", f" {name}", f" {name}, outside")[detail]
        who = Segment(f"▪ {one_line(process.user or 'unknown')}", self.ink.other)
        return [who, Segment(what, self.ink.muted)]
