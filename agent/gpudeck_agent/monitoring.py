"""Measures the host and each running attempt for the heartbeat: CPU, RAM, GPUs and progress."""

from __future__ import annotations

import os
import platform
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from threading import Event
from typing import NamedTuple

import psutil

from gpudeck.errors import GpudeckError
from gpudeck.models.agent import PREFETCH, START_DEADLINE, Assignment, Heartbeat
from gpudeck.models.worker import AttemptUsage, CardReading, HostFacts, HostReading
from gpudeck.units import GIB
from gpudeck.version import __version__
from gpudeck_agent.attempts import AttemptStore, TrackedAttempt, printable
from gpudeck_agent.executors.base import Containers, Executor
from gpudeck_agent.gpus import CardLocks, CardsReading
from gpudeck_agent.gpus.health import WatchedCards
from gpudeck_agent.listening_ports import ListeningPorts
from gpudeck_agent.network import HostNetwork
from gpudeck_agent.output_follower import OutputFollower
from gpudeck_agent.settings import AgentIdentity, AgentSettings
from gpudeck_agent.staging import BlobCache
from gpudeck_agent.supervisor.system import HAS_PROC, list_processes, with_descendants

_LOW_DISK_BYTES = 64 * 2**20
_NO_SUBREAPER = "A process that leaves its job's process group can outlive the job here."


_SAMPLE_TIMEOUT_S = 1.5
_STUCK_AFTER_S = 15
_OFFERED_WITHIN_S = 5
_STUCK = "The agent's readings are stuck, as when a driver or a file system hangs."
_DISK_FULL = "The worker cannot write to its disk"

# Over less time than this, one clock tick more or less would be a spike.
_MIN_CPU_INTERVAL_S = 0.3


@dataclass(frozen=True)
class HostMonitor:
    """Builds each heartbeat from this machine's facts and the latest sample."""

    identity: AgentIdentity
    settings: AgentSettings
    executor: Executor
    containers: Containers | None
    sampler: UsageSampler
    follower: OutputFollower
    network: HostNetwork | None = None

    def heartbeat(self) -> Heartbeat:
        """Take a sample, and return the heartbeat to send."""
        sample = self.sampler.sample()
        heartbeat = Heartbeat(
            **self.identity,
            clock=time.time(),
            facts=self.executor.describe(self._facts()),
            reading=sample.reading,
            usage=sample.usage,
        )
        self.follower.add_metrics(heartbeat)
        return heartbeat

    def _facts(self) -> HostFacts:
        settings = self.settings
        containers = self.containers
        notes = containers.notes() if containers else []
        if settings.run_as_owner:
            cards = ", and can open only their own GPUs" if settings.confine_gpus else ""
            notes = [*notes, f"Jobs run under their owners' accounts{cards}."]
        # No tunnel reaches a Slurm node, so a job there would wait at its terminal for ever.
        # A batch job needs tunnels for `srun`, and SLURM_* variables of its own.
        terminals = [] if self.executor.remote else ["tty", "interactive", "script", "slurm"]
        start_rules = [] if self.executor.remote else [START_DEADLINE, PREFETCH]
        return HostFacts(
            features=[
                "job_token",
                "input_from",
                "stop_on_nan",
                "warn_signal",
                *terminals,
                *start_rules,
            ],
            version=__version__,
            arch=platform.machine(),
            os=platform.system().lower(),
            cpus=settings.cpus or _usable_cpus(),
            ram_gb=settings.ram_gb or round(psutil.virtual_memory().total / GIB, 1),
            address=self.network.refresh().address if self.network else None,
            network=settings.network,
            tags=sorted(set(settings.tags)),
            runtimes=containers.runtimes() if containers else [],
            simulated=settings.simulate_gpus is not None,
            run_as_owner=settings.run_as_owner,
            warnings=self._warnings(),
            notes=notes if HAS_PROC else [*notes, _NO_SUBREAPER],
        )

    def _warnings(self) -> list[str]:
        """Warn of a nearly full disk. A shared folder is not checked, since its server may hang."""
        with suppress(OSError):
            root = self.executor.root
            if not self.executor.remote and shutil.disk_usage(root).free < _LOW_DISK_BYTES:
                place = printable(str(root))
                return [
                    f"The disk under {place} is nearly full; logs may get gaps. Free some space."
                ]
        return []


def _usable_cpus() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class HostSample(NamedTuple):
    """The readings of the host and of its attempts at one time."""

    reading: HostReading
    usage: list[AttemptUsage]
    taken_at: float


class LockedCards(NamedTuple):
    """This host's source of GPU readings, and its locks on those GPUs."""

    source: WatchedCards
    locks: CardLocks


class UsageSampler:
    """Takes the samples in a thread of its own, which may hang without stopping the heartbeats."""

    def __init__(
        self,
        store: AttemptStore,
        cards: LockedCards | None,
        process_usage: ProcessUsage,
        follower: OutputFollower,
        cache: BlobCache,
    ) -> None:
        """`cards` is None if the jobs run elsewhere, where this machine's use says nothing."""
        self._store = store
        self._cards = cards
        self._process_usage = process_usage
        self._follower = follower
        self._cache = cache
        self._wanted = Event()
        self._taken = Event()
        self._latest = self._take_sample()

    def cards(self) -> list[CardReading]:
        """Return the latest reading of the GPUs."""
        return self._latest.reading.cards

    def fresh_cards(self) -> list[CardReading]:
        """Return a new reading of the GPUs, unless the driver is too slow."""
        asked_at = time.monotonic()
        if self.sample().taken_at < asked_at:  # that one was already under way
            self.sample()
        return self.cards()

    def sample(self) -> HostSample:
        """Ask for a new sample, and return the previous sample if the new one takes too long."""
        self._taken.clear()
        self._wanted.set()
        self._taken.wait(_SAMPLE_TIMEOUT_S)
        sample = self._latest
        if sample.reading.cards and time.monotonic() > sample.taken_at + _STUCK_AFTER_S:
            return sample._replace(reading=sample.reading.model_copy(update={"gpu_fault": _STUCK}))
        return sample

    def run(self) -> None:
        """Take a sample whenever one is asked for, for ever."""
        while self._wanted.wait():
            self._wanted.clear()
            self._latest = self._take_sample()
            self._taken.set()

    def _take_sample(self) -> HostSample:
        began_at = time.monotonic()
        reading = HostReading(cache_gb=self._cache.size / GIB)
        if self._cards:
            paused = None if self._store.attempts else self._cards.source.pause()
            reading.cards, reading.gpu_fault = paused or self._read_cards(self._cards)
            reading.paused = paused is not None
            memory = psutil.virtual_memory()
            reading.ram_used_gb = max(0, memory.total - memory.available) / GIB
            reading.cpu_percent = psutil.cpu_percent()
        live = (each for each in self._store.all() if each.status.ended_at is None)
        usage = [self._attempt_usage(attempt, reading.cards) for attempt in live]
        return HostSample(reading, [*usage, *self._refused_attempts()], began_at)

    def _read_cards(self, cards: LockedCards) -> CardsReading:
        """Read the GPUs, assign their processes to attempts, and lock any new GPU."""
        running = self._store.running()
        self._process_usage.refresh(running)
        found = cards.source.read()
        # A job may have started while the driver took its time.
        if not self._process_usage.assign_owners(found.cards) and running != self._store.running():
            self._process_usage.refresh(self._store.running())
            self._process_usage.assign_owners(found.cards)
        for card in found.cards:
            for holder in card.processes:
                holder.name = printable(holder.name)
                holder.user = printable(holder.user)
        try:
            cards.locks.hold(found.cards)
        except GpudeckError as error:
            return found._replace(fault=str(error))
        return found

    def _attempt_usage(self, attempt: TrackedAttempt, cards: list[CardReading]) -> AttemptUsage:
        """Return a running attempt's use and progress, or why an attempt has not started."""
        usage = AttemptUsage(key=attempt.key)
        if not attempt.is_running:
            usage.wait_reason = printable(attempt.wait_reason)
            usage.start_in_s = attempt.start_in_s
            return usage
        self._process_usage.measure(attempt, cards, usage)
        usage.log_size = attempt.log_size
        self._follower.describe(usage)
        return usage

    def _refused_attempts(self) -> list[AttemptUsage]:
        """Return a wait reason for each attempt that the disk has no room for."""
        since = time.monotonic() - _OFFERED_WITHIN_S
        keys = [key for key, at in list(self._store.refused.items()) if at > since]
        return [AttemptUsage(key=key, wait_reason=_DISK_FULL) for key in keys]


class _CpuReading(NamedTuple):
    """An attempt's CPU seconds at one time, and its use since the reading before."""

    at: float
    cpu_s: float
    percent: float | None = None


class ProcessUsage:
    """Knows which processes belong to which attempt, and what each attempt's processes use."""

    def __init__(self, containers: Containers | None) -> None:
        self._containers = containers
        self._pids: dict[str, list[int]] = {}
        self._owners: dict[int, str] = {}
        self._cpu: dict[str, _CpuReading] = {}
        self._listening = ListeningPorts()
        self._ports: dict[str, list[int]] = {}

    def all_pids(self) -> list[int]:
        return [pid for pids in self._pids.values() for pid in pids]

    def refresh(self, running: Sequence[TrackedAttempt]) -> None:
        """Find the processes of each running attempt, leaving out its supervisor."""
        table = list_processes() if running else []
        self._pids = {}
        for attempt in running:
            supervisor = attempt.status.supervisor
            roots = [
                supervisor or 0,
                attempt.status.pid or 0,
                *self._container_pids(attempt.assignment),
            ]
            self._pids[attempt.key] = [
                e.pid for e in with_descendants(table, roots) if e.pid != supervisor
            ]
        self._cpu = {key: spent for key, spent in self._cpu.items() if key in self._pids}
        self._ports = self._listening.read(self._pids)

    def assign_owners(self, cards: Sequence[CardReading]) -> bool:
        """Mark each GPU process with its attempt, and return whether every process has one.

        A process that is still dying on its GPU keeps the attempt that it had.
        """
        holders = [holder for card in cards for holder in card.processes]
        owners = {pid: key for key, pids in self._pids.items() for pid in pids}
        for holder in holders:
            holder.attempt = owners.get(holder.pid) or self._owners.get(holder.pid)
        self._owners = {holder.pid: holder.attempt for holder in holders if holder.attempt}
        return all(holder.attempt for holder in holders)

    def measure(
        self, attempt: TrackedAttempt, cards: Sequence[CardReading], usage: AttemptUsage
    ) -> None:
        """Fill in an attempt's use of CPU, RAM, GPUs and ports, and update its peaks."""
        usage.ports = self._ports.get(attempt.key)
        cpu_s, ram_bytes = _cpu_and_ram(self._pids.get(attempt.key, ()))
        if ram_bytes:
            usage.cpu_percent = self._cpu_percent(attempt, cpu_s)
            usage.ram_gb = ram_bytes / GIB
            attempt.peak_ram_gb = max(attempt.peak_ram_gb or 0, usage.ram_gb)
        usage.vram_gb, usage.gpu_percent = _gpu_usage(attempt, cards)
        if usage.vram_gb:
            attempt.peak_vram_gb = max(attempt.peak_vram_gb or 0, usage.vram_gb)

    def _container_pids(self, assignment: Assignment) -> list[int]:
        return self._containers.pids(assignment) if self._containers and assignment.image else []

    def _cpu_percent(self, attempt: TrackedAttempt, cpu_s: float) -> float | None:
        """Return an attempt's CPU use since the last measurement."""
        now = time.monotonic()
        before = self._cpu.get(attempt.key) or _CpuReading(attempt.status.started_at or now, 0.0)
        if now - before.at < _MIN_CPU_INTERVAL_S:
            return before.percent
        percent = round(100 * max(0, cpu_s - before.cpu_s) / (now - before.at), 1)
        self._cpu[attempt.key] = _CpuReading(now, cpu_s, percent)
        return percent


def _cpu_and_ram(pids: Iterable[int]) -> tuple[float, int]:
    """Return CPU seconds (exited children included) and RAM bytes (shared pages counted once)."""
    cpu_s = 0.0
    own = 0
    most_shared = 0
    for pid in pids:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            times = process.cpu_times()
            memory = process.memory_info()
            cpu_s += times.user + times.system + times.children_user + times.children_system
            shared = getattr(memory, "shared", 0)
            own = own + memory.rss - shared
            most_shared = max(most_shared, shared)
    return cpu_s, own + most_shared


def _gpu_usage(
    attempt: TrackedAttempt, cards: Sequence[CardReading]
) -> tuple[float | None, float | None]:
    """Return an attempt's VRAM on its fullest GPU, and its mean utilization of its GPUs."""
    sizes = []
    loads = []
    for card in cards:
        ours = [holder for holder in card.processes if holder.attempt == attempt.key]
        is_given = card.uuid in attempt.assignment.claim.cards
        known = [holder.vram_gb for holder in ours if holder.vram_gb is not None]
        if known:
            sizes.append(sum(known))
        elif is_given and not ours and card.used_gb is not None and not card.processes:
            sizes.append(0.0)
        if ours or is_given:
            loads.append(card.utilization_by(attempt.key, attempt.assignment.claim.exclusive))
    measured = [load for load in loads if load is not None]
    return max(sizes, default=None), sum(measured) / len(measured) if measured else None
