"""What an agent says about its host. A missing reading is None, never zero."""

from typing import Annotated

from pydantic import Field

from gpudeck.wire.base import Message

Amount = Annotated[float, Field(ge=0, le=1e12)]
Count = Annotated[int, Field(ge=0, le=2**31 - 1)]


class CardProcess(Message):
    pid: int
    vram_gb: Amount | None = None
    attempt: str | None = Field(None, description="The key of the attempt that it belongs to.")
    user: str | None = None
    name: str | None = None


class CardReading(Message):
    """A card, or a MIG slice, whose UUID begins with `MIG-`."""

    uuid: str
    index: Count = Field(description="In PCI bus order.")
    model: str
    total_gb: Amount | None = None
    driver_gb: Amount = 0
    used_gb: Amount | None = Field(None, description="By all processes; not the driver's share.")
    unified: bool = Field(False, description="Its memory is the host's RAM.")
    utilization: Amount | None = None
    temperature_c: float | None = None
    power_w: Amount | None = None
    power_limit_w: Amount | None = None
    processes: list[CardProcess] = []
    lost: str | None = Field(None, description="Why it does not answer.")


class HostReading(Message):
    cards: list[CardReading] = Field([], max_length=1024)
    gpu_fault: str | None = Field(None, description="Why no card there can be trusted just now.")
    cpu_percent: Amount | None = None
    ram_used_gb: Amount | None = None
    cache_gb: Amount | None = None


class Partition(Message):
    """A Slurm partition. The host's `cpus` and `ram_gb` are then those of its largest node."""

    name: str
    gpus_per_node: Count = 0
    vram_gb: Amount | None = None
    max_wall_s: Amount | None = None
    max_pending: Count = 20


class HostFacts(Message):
    version: str
    arch: str
    os: str
    cpus: Amount
    ram_gb: Amount
    tags: list[str] = []
    runtimes: list[str] = []
    simulated: bool = False
    partition: Partition | None = None
    warnings: list[str] = []
    notes: list[str] = Field([], description="Limits of this host that need no action.")


class AttemptUsage(Message):
    """A live attempt's whole process tree."""

    key: str
    cpu_percent: Amount | None = None
    ram_gb: Amount | None = None
    vram_gb: Amount | None = Field(None, description="On the card where it holds most.")
    gpu_percent: Amount | None = None
    progress: float | None = Field(None, ge=0, le=1)
    remaining_s: Amount | None = None
    progress_source: str | None = None
    wait_reason: str | None = Field(None, description="Why it has not started: staging, Slurm.")
    start_in_s: Amount | None = None
    warning: str | None = None
