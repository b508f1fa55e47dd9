"""What this machine offers."""

import os
import platform
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from gpudeck.models.agent import Heartbeat
from gpudeck.models.worker import HostFacts
from gpudeck.units import GIB
from gpudeck.version import __version__
from gpudeck_agent.attempt import printable
from gpudeck_agent.executors.base import Containers, Executor
from gpudeck_agent.identity import Identity
from gpudeck_agent.settings import AgentSettings
from gpudeck_agent.supervisor.system import HAS_PROC
from gpudeck_agent.usage.sampler import Sampler

_LOW_DISK_BYTES = 64 * 2**20
_NO_SUBREAPER = "A process that leaves its job's process group can outlive the job here."


@dataclass(frozen=True)
class Host:
    identity: Identity
    settings: AgentSettings
    executor: Executor
    containers: Containers | None
    sampler: Sampler

    def heartbeat(self) -> Heartbeat:
        sample = self.sampler.fresh()
        return Heartbeat(
            **self.identity,
            clock=time.time(),
            facts=self.executor.describe(self._facts()),
            reading=sample.reading,
            usage=sample.usage,
        )

    def _facts(self) -> HostFacts:
        settings, containers = self.settings, self.containers
        notes = containers.notes() if containers else []
        return HostFacts(
            version=__version__,
            arch=platform.machine(),
            os=platform.system().lower(),
            cpus=settings.cpus or _cpus(),
            ram_gb=settings.ram_gb or round(psutil.virtual_memory().total / GIB, 1),
            tags=sorted(set(settings.tags)),
            runtimes=containers.runtimes() if containers else [],
            simulated=settings.simulate_gpus is not None,
            warnings=self._warnings(),
            notes=notes if HAS_PROC else [*notes, _NO_SUBREAPER],
        )

    def _warnings(self) -> list[str]:
        """A shared folder is not asked, since its server may hang."""
        with suppress(OSError):
            root = self.executor.root
            if not self.executor.remote and shutil.disk_usage(root).free < _LOW_DISK_BYTES:
                place = printable(str(root))
                return [f"The disk under {place} is nearly full; logs may get gaps. Make room."]
        return []


def _cpus() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
