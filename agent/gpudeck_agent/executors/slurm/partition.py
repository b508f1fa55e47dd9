"""What a partition has, and how a job's claim is put to it."""

import re
from collections import Counter
from dataclasses import dataclass
from math import ceil, inf
from typing import Self

from gpudeck.errors import GpudeckError, did_you_mean
from gpudeck.models.agent import Claim
from gpudeck.models.worker import HostFacts, Partition
from gpudeck_agent.executors.slurm.commands import SlurmError, run
from gpudeck_agent.executors.slurm.settings import SlurmSettings

# Slurm's limit lies beyond the job's own, so that the supervisor ends it, with its grace time.
_SPARE_S = 60


@dataclass(frozen=True)
class Offer:
    name: str
    settings: SlurmSettings
    cpus: int
    ram_gb: float
    max_wall_s: float | None
    gpus_per_node: int
    # The most on one node, by type. The type is "" where Slurm has none.
    gpus_by_type: dict[str, int]

    @classmethod
    def ask(cls, name: str, settings: SlurmSettings) -> Self:
        try:
            output, _ = run(["sinfo", "--all", "--exact", "--noheader", "--format=%R|%c|%m|%l|%G"])
        except SlurmError as error:
            raise GpudeckError(f"Cannot ask Slurm for its partitions: {error}.") from None
        return cls.read(name, settings, output)

    @classmethod
    def read(cls, name: str, settings: SlurmSettings, sinfo: str) -> Self:
        rows = [line.split("|") for line in sinfo.splitlines() if line.count("|") == 4]
        if not (nodes := [row[1:] for row in rows if row[0] == name]):
            known = sorted({row[0] for row in rows})
            hint = did_you_mean(name, known)
            raise GpudeckError(f"Slurm has no partition {name!r}{hint}; it has {', '.join(known)}.")
        cpus, ram_mb, limits, gres = zip(*nodes, strict=True)
        gpus = [_gpus(text) for text in gres]
        return cls(
            name,
            settings,
            cpus=max(map(_number, cpus)),
            ram_gb=max(map(_number, ram_mb)) / 1024,
            max_wall_s=_seconds(limits[0]),
            gpus_per_node=max(node.total() for node in gpus),
            gpus_by_type={kind: max(n[kind] for n in gpus) for node in gpus for kind in node},
        )

    def describe(self, facts: HostFacts) -> HostFacts:
        largest = max(map(self._size, self.gpus_by_type), default=0)
        partition = Partition(
            name=self.name,
            gpus_per_node=self.gpus_per_node,
            vram_gb=largest or None,
            max_wall_s=self.max_wall_s,
            max_pending=self.settings.max_pending,
        )
        notes = []
        if self.gpus_per_node and not largest:
            notes.append("Its cards' size is unknown; set vram_gb in [agent.slurm].")
        changes = {"cpus": self.cpus, "ram_gb": self.ram_gb, "runtimes": [], "notes": notes}
        return facts.model_copy(update=changes | {"partition": partition})

    def options(self, claim: Claim, max_wall_s: float | None, grace_s: float = 0) -> list[str]:
        """For sbatch. What the job leaves open is left to the partition's defaults."""
        chosen = {
            "partition": self.name,
            "account": self.settings.account,
            "qos": self.settings.qos,
            "nodes": 1,
            "ntasks": 1,
            "cpus-per-task": max(1, ceil(claim.cpus)),
            "mem": claim.ram_gb and f"{ceil(claim.ram_gb * 1024)}M",
            "gres": self._gres(claim),
            "time": max_wall_s and self._minutes(max_wall_s, grace_s),
        }
        flags = [f"--{flag}={value}" for flag, value in chosen.items() if value]
        return [*self.settings.sbatch_args, *flags]

    def _minutes(self, max_wall_s: float, grace_s: float) -> int:
        most = max(max_wall_s, self.max_wall_s or inf)
        return ceil(min(max_wall_s + grace_s + _SPARE_S, most) / 60)

    def _gres(self, claim: Claim) -> str | None:
        """Names a type only if some are too small, and then the smallest that will do."""
        if not (count := claim.gpus or int(claim.vram_gb > 0)):
            return None
        fitting = [kind for kind in self.gpus_by_type if self._size(kind) >= claim.vram_gb]
        if len(fitting) in (0, len(self.gpus_by_type)):
            return f"gpu:{count}"
        kind = min(fitting, key=lambda kind: (self.gpus_by_type[kind] < count, self._size(kind)))
        return f"gpu:{kind}:{count}" if kind else f"gpu:{count}"

    def _size(self, kind: str) -> float:
        return self.settings.gpu_types.get(kind) or self.settings.vram_gb or 0


def _gpus(gres: str) -> Counter[str]:
    """From text like `gpu:a100:4(S:0-1),shard:8`."""
    counts: Counter[str] = Counter()
    for entry in re.sub(r"\([^)]*\)", "", gres).split(","):
        if found := re.fullmatch(r"gpu:(?:([^:]+):)?(\d+)", entry):
            counts[found[1] or ""] += int(found[2])
    return counts


def _number(text: str) -> int:
    return int("".join(filter(str.isdecimal, text)) or 0)


def _seconds(limit: str) -> float | None:
    """From [[DAYS-]HOURS:]MINUTES:SECONDS; None for `infinite`."""
    if found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", limit):
        days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return None
