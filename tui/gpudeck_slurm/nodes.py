"""A host as Slurm would describe it: a node with a state, CPUs, memory and generic resources."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gpudeck.client.blocking import Client
from gpudeck.models.worker import Gpu, Worker
from gpudeck_slurm import hostlist
from gpudeck_slurm.partitions import hosts_by_partition

SHORT_STATES = {
    "allocated": "alloc",
    "down*": "down*",
    "drained": "drain",
    "draining": "drng",
    "idle": "idle",
    "mixed": "mix",
}


@dataclass(frozen=True)
class Node:
    """One host. Sizes are in MiB."""

    worker: Worker
    gpu_types: Sequence[str]
    """The fleet's short names of cards, which `--gres=gpu:TYPE:N` takes."""

    @property
    def name(self) -> str:
        return self.worker.host

    @property
    def state(self) -> str:
        worker = self.worker
        if worker.state != "online":
            return "down*"
        if worker.draining:
            return "draining" if worker.running else "drained"
        if not worker.running:
            return "idle"
        return "mixed" if self.allocated_cpus < self.cpus else "allocated"

    @property
    def reason(self) -> str | None:
        """Why the host takes no jobs, or None for a host that takes jobs."""
        if self.worker.state != "online":
            return "Not responding"
        return (self.worker.drain_reason or "drained") if self.worker.draining else None

    @property
    def cpus(self) -> int:
        return int(self.worker.cpus)

    @property
    def allocated_cpus(self) -> int:
        return min(self.cpus, math.ceil(self.worker.cpus - self.worker.idle_cpus))

    @property
    def memory(self) -> int:
        return round(self.worker.ram_gb * 1024)

    @property
    def allocated_memory(self) -> int:
        return round((self.worker.ram_gb - self.worker.free_ram_gb) * 1024)

    @property
    def free_memory(self) -> int | str:
        used_gb = self.worker.ram_used_gb
        return "N/A" if used_gb is None else max(0, self.memory - round(used_gb * 1024))

    @property
    def load(self) -> str:
        percent = self.worker.cpu_percent
        return "N/A" if percent is None else f"{percent / 100 * self.cpus:.2f}"

    @property
    def used_gpus(self) -> list[Gpu]:
        """The cards that a job or an outside process uses, or that are out of order."""
        cards = self.worker.gpus
        return [card for card in cards if card.job_ids or card.availability in ("in_use", "faulty")]

    def gres(self, cards: Sequence[Gpu]) -> str | None:
        """Count some of the host's cards by type, as in `gpu:a100:4`."""
        counts = Counter(map(self._type_of, cards))
        types = dict.fromkeys(map(self._type_of, self.worker.gpus))
        return ",".join(f"{name}:{counts[name]}" for name in types) or None

    def _type_of(self, card: Gpu) -> str:
        names = [name for name in self.gpu_types if name in card.model.casefold()]
        return f"gpu:{max(names, key=len).replace(' ', '_')}" if names else "gpu"


def nodes_by_partition(client: Client) -> dict[str, list[Node]]:
    """Return the hosts of each partition. A worker that stands for a real Slurm is no host."""
    gpu_types = client.choices().gpu_models
    workers = [worker for worker in client.workers() if worker.kind == "host"]
    workers.sort(key=lambda worker: hostlist.sort_key(worker.host))
    return {
        partition: [Node(worker, gpu_types) for worker in hosts]
        for partition, hosts in hosts_by_partition(workers).items()
    }
