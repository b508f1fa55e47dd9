"""Which processes are whose, and what each attempt's whole tree uses."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil

from gpudeck.models.agent import Assignment
from gpudeck.models.worker import AttemptUsage, CardReading
from gpudeck.units import GIB
from gpudeck_agent.attempt import Attempt
from gpudeck_agent.executors.base import Containers
from gpudeck_agent.supervisor.system import family, processes

# Over less time than this, one clock tick more or less would be a spike.
_SHORTEST_SPAN_S = 0.3


class Trees:
    def __init__(self, containers: Containers | None) -> None:
        self._containers = containers
        self._pids: dict[str, list[int]] = {}
        self._owners: dict[int, str] = {}
        self._cpu: dict[str, tuple[float, float, float | None]] = {}

    def all_pids(self) -> list[int]:
        return [pid for pids in self._pids.values() for pid in pids]

    def refresh(self, running: Sequence[Attempt]) -> None:
        table = processes() if running else []
        self._pids = {}
        for attempt in running:
            supervisor = attempt.status.supervisor
            roots = [supervisor or 0, attempt.status.pid or 0, *self._inside(attempt.assignment)]
            self._pids[attempt.key] = [e.pid for e in family(table, roots) if e.pid != supervisor]
        self._cpu = {key: spent for key, spent in self._cpu.items() if key in self._pids}

    def attribute(self, cards: Sequence[CardReading]) -> bool:
        """Whether every process has an attempt. One that is dying on its card keeps its own."""
        holders = [holder for card in cards for holder in card.processes]
        owners = {pid: key for key, pids in self._pids.items() for pid in pids}
        for holder in holders:
            holder.attempt = owners.get(holder.pid) or self._owners.get(holder.pid)
        self._owners = {holder.pid: holder.attempt for holder in holders if holder.attempt}
        return all(holder.attempt for holder in holders)

    def measure(self, attempt: Attempt, cards: Sequence[CardReading], usage: AttemptUsage) -> None:
        cpu_s, ram_bytes = _totals(self._pids.get(attempt.key, ()))
        if ram_bytes:
            usage.cpu_percent = self._cpu_percent(attempt, cpu_s)
            usage.ram_gb = ram_bytes / GIB
            attempt.peak_ram_gb = max(attempt.peak_ram_gb or 0, usage.ram_gb)
        usage.vram_gb, usage.gpu_percent = _on_cards(attempt, cards)
        if usage.vram_gb:
            attempt.peak_vram_gb = max(attempt.peak_vram_gb or 0, usage.vram_gb)

    def _inside(self, assignment: Assignment) -> list[int]:
        return self._containers.pids(assignment) if self._containers and assignment.image else []

    def _cpu_percent(self, attempt: Attempt, cpu_s: float) -> float | None:
        now = time.monotonic()
        at_start = (attempt.status.started_at or now, 0.0, None)
        before_at, before_s, percent = self._cpu.get(attempt.key, at_start)
        if now - before_at >= _SHORTEST_SPAN_S:
            percent = round(100 * max(0, cpu_s - before_s) / (now - before_at), 1)
            self._cpu[attempt.key] = now, cpu_s, percent
        return percent


def _totals(pids: Iterable[int]) -> tuple[float, int]:
    """CPU seconds, with those of children that are gone, and RAM, with shared pages once."""
    cpu_s, own, most_shared = 0.0, 0, 0
    for pid in pids:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            times, memory = process.cpu_times(), process.memory_info()
            cpu_s += times.user + times.system + times.children_user + times.children_system
            shared = getattr(memory, "shared", 0)
            own, most_shared = own + memory.rss - shared, max(most_shared, shared)
    return cpu_s, own + most_shared


def _on_cards(attempt: Attempt, cards: Sequence[CardReading]) -> tuple[float | None, float | None]:
    """A card that others use too tells nothing of this attempt's GPU use."""
    sizes, loads = [], []
    for card in cards:
        ours = [holder for holder in card.processes if holder.attempt == attempt.key]
        is_given = card.uuid in attempt.assignment.claim.cards
        if known := [holder.vram_gb for holder in ours if holder.vram_gb is not None]:
            sizes.append(sum(known))
        elif is_given and not ours and card.used_gb is not None and not card.processes:
            sizes.append(0.0)
        is_alone = len(ours) == len(card.processes) or attempt.assignment.claim.exclusive
        if (ours or is_given) and is_alone and card.utilization is not None:
            loads.append(card.utilization)
    return max(sizes, default=None), sum(loads) / len(loads) if loads else None
