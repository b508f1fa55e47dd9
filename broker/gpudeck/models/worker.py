"""Models for hosts and cards: what the broker shows of them, and what their agents report.

A missing reading is null, never zero.
"""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from gpudeck.models.base import Message, StrictModel
from gpudeck.models.booking import BookingSummary, Start
from gpudeck.models.fields import Label, Name, TimeLimit
from gpudeck.models.metrics import MetricsReport

MAX_PORTS = 64

WorkerState = Literal["online", "stale", "offline"]
Availability = Literal["free", "in_use", "draining", "faulty", "offline"]


class Outsider(Message):
    """A process that uses a GPU but belongs to no job."""

    pid: int
    user: str | None = None
    name: str | None = None
    vram_gb: float | None = None


class CardFault(Message):
    """Why a GPU that still answers must not take jobs, and what to do about it."""

    reason: str = Field(description="A phrase, like: Xid 79, the GPU fell off the bus.")
    remedy: str = Field(description="A sentence.")
    id: str | None = Field(None, description="Set if the fault lasts until a reboot or an undrain.")


class Gpu(Message):
    """One GPU, and how its memory is divided.

    Used, reserved, outside and free add up to the total, less the driver's share and the margin.
    """

    index: int
    uuid: str
    model: str
    total_gb: float | None = None
    used_gb: float = Field(0, description="VRAM that jobs have allocated, in GiB.")
    reserved_gb: float = Field(
        0, description="VRAM that jobs have reserved but not yet allocated, in GiB."
    )
    outside_gb: float = 0
    free_gb: float = 0
    availability: Availability | None = Field(
        None, description="Only a GPU that is free or in use takes new jobs."
    )
    whole: bool = Field(False, description="Free for a job that wants a whole GPU.")
    utilization: float | None = Field(None, description="Percent.")
    recent_utilization: list[float | None] = Field(
        [], description="Recent utilization in percent, oldest first."
    )
    temperature_c: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    job_ids: list[int] = []
    outsiders: list[Outsider] = []
    idle_s: float | None = Field(
        None, description="Seconds unused; set once the GPU is taken but has long been idle."
    )
    stuck_s: float | None = Field(
        None, description="Seconds that a job on the GPU has looked stuck."
    )
    lost: str | None = Field(None, description="Why the GPU does not respond.")
    fault: CardFault | None = None
    slowdown: str | None = Field(None, description="Why the hardware has throttled the GPU.")
    vendor: str = "nvidia"
    exclusive_process: bool = Field(
        False, description="The GPU's compute mode allows only one process."
    )
    draining: bool = False
    bookings: list[BookingSummary] = Field(
        [], description="The GPU's next two bookings or maintenance periods."
    )
    simulated: bool = False


class Worker(Message):
    """A host or a Slurm partition, as the broker shows it."""

    host: str
    kind: str = Field("host", description='"host" or "slurm".')
    state: WorkerState
    last_heartbeat: datetime | None = None
    version: str
    arch: str
    os: str
    tags: list[str] = []
    runtimes: list[str] = Field([], description="The container runtimes that work on this host.")
    simulated: bool = False
    run_as_owner: bool = Field(False, description="Each job runs under its owner's account.")
    draining: bool = False
    drain_reason: str | None = None
    maintenance: list[BookingSummary] = Field(
        [], description="The next two maintenance periods of the whole host."
    )
    running: int = 0
    job_ids: list[int] = []
    cpus: float
    idle_cpus: float = Field(description="CPU cores that no job has reserved.")
    cpu_percent: float | None = None
    ram_gb: float
    free_ram_gb: float = Field(description="RAM that no job has reserved, in GiB.")
    ram_used_gb: float | None = None
    free_vram_gb: float = Field(description="Free VRAM on the GPUs that accept new jobs, in GiB.")
    gpus: list[Gpu] = []
    warnings: list[str] = []
    notes: list[str] = Field([], description="Limitations of this host that need no action.")


class Drain(StrictModel):
    """A request to take a host or a GPU out of use, or back into use."""

    gpu: int | None = Field(
        None, ge=0, le=100_000, description="The index of one GPU. Default: the whole host."
    )
    reason: Label | None = None
    at: Start | None = Field(None, description="Plan maintenance that begins at this time.")
    duration_s: TimeLimit | None = Field(
        None, description="The length of the maintenance. Default: until an undrain."
    )


class Adopt(StrictModel):
    """A request to count a running process as a job."""

    host: Name
    pid: int = Field(ge=1, le=2**31)
    name: Label | None = None
    project: Label | None = None


Amount = Annotated[float, Field(ge=0, le=1e12)]
Count = Annotated[int, Field(ge=0, le=2**31 - 1)]


class CardProcess(Message):
    """A process that holds memory on a GPU."""

    pid: int
    vram_gb: Amount | None = None
    attempt: str | None = Field(
        None, description="The key of the attempt that the process belongs to."
    )
    user: str | None = None
    name: str | None = None
    utilization: Amount | None = Field(
        None, description="The process's own utilization of the GPU, in percent."
    )
    graphics_only: bool = Field(
        False, description="The process only draws graphics, and has no compute context."
    )


class CardReading(Message):
    """A GPU, or a MIG slice, whose UUID begins with `MIG-`."""

    uuid: str
    index: Count = Field(description="The GPU's index, in PCI bus order.")
    model: str
    total_gb: Amount | None = None
    driver_gb: Amount = 0
    used_gb: Amount | None = Field(
        None, description="VRAM used by all processes, in GiB, excluding the driver's own."
    )
    unified: bool = Field(False, description="The GPU's memory is the host's RAM.")
    utilization: Amount | None = None
    temperature_c: float | None = None
    power_w: Amount | None = None
    power_limit_w: Amount | None = None
    processes: list[CardProcess] = []
    lost: str | None = Field(None, description="Why the GPU does not respond.")
    fault: CardFault | None = None
    slowdown: str | None = Field(None, description="Why the hardware has throttled the GPU.")
    vendor: str = Field("nvidia", description='"nvidia" or "amd".')
    exclusive_process: bool = Field(
        False, description="The GPU's compute mode allows only one process."
    )
    device_files: list[str] = Field(
        default_factory=list,
        exclude=True,
        description="The files in /dev that belong to this GPU alone; not sent to the broker.",
    )

    @property
    def is_faulty(self) -> bool:
        """Whether the card is lost or has a fault, and so must take no job."""
        return self.lost is not None or self.fault is not None

    def utilization_by(self, attempt: str, holds_whole_card: bool) -> float | None:
        """Return an attempt's own use of the card in percent, or None if that cannot be told.

        The card's figure counts only where the attempt is alone on the card. A process with no
        known user is in another PID namespace, and so may be the attempt's own.
        """
        ours = [process for process in self.processes if process.attempt == attempt]
        others = [process for process in self.processes if process.attempt != attempt]
        anonymous = [each for each in others if each.attempt is None and each.user is None]
        if not others or (holds_whole_card and others == anonymous):
            return self.utilization
        percents = [process.utilization for process in ours]
        if None in percents or (anonymous and not ours):
            return 0 if self.utilization == 0 else None
        return min(sum(filter(None, percents)), 100)


class HostReading(Message):
    """What an agent measures at each heartbeat."""

    cards: list[CardReading] = Field([], max_length=1024)
    gpu_fault: str | None = Field(
        None, description="Why none of the host's GPUs can be used at the moment."
    )
    cpu_percent: Amount | None = None
    ram_used_gb: Amount | None = None
    cache_gb: Amount | None = None
    paused: bool = Field(False, description="The host is drained, and its GPUs are not read.")


class Partition(Message):
    """A Slurm partition. The host's `cpus` and `ram_gb` are then those of its largest node."""

    name: str
    gpus_per_node: Count = 0
    vram_gb: Amount | None = None
    max_wall_s: Amount | None = None
    max_pending: Count = 20


class HostFacts(Message):
    """What an agent reports about its host that seldom changes."""

    version: str
    arch: str
    os: str
    cpus: Amount
    ram_gb: Amount
    tags: list[str] = []
    runtimes: list[str] = []
    features: list[str] = Field(
        [], description="The newer request fields and kinds of order that this agent supports."
    )
    simulated: bool = False
    run_as_owner: bool = Field(False, description="Each job runs under its owner's account.")
    partition: Partition | None = None
    address: str | None = Field(
        None,
        description=(
            "The address at which other hosts reach this one. Null: it runs no multi-node job."
        ),
    )
    network: str | None = Field(
        None,
        description="The name of the host's network; a multi-node job stays within one network.",
    )
    warnings: list[str] = []
    notes: list[str] = Field([], description="Limitations of this host that need no action.")


class AttemptUsage(Message):
    """A live attempt's whole process tree."""

    key: str
    cpu_percent: Amount | None = None
    ram_gb: Amount | None = None
    vram_gb: Amount | None = Field(
        None, description="VRAM in GiB, on the GPU where the attempt uses most."
    )
    gpu_percent: Amount | None = Field(
        None, description="The attempt's own utilization, averaged over its GPUs."
    )
    ports: list[Count] | None = Field(
        None, max_length=MAX_PORTS, description="The TCP ports that the attempt listens on."
    )
    progress: float | None = Field(None, ge=0, le=1)
    remaining_s: Amount | None = None
    progress_source: str | None = None
    log_size: int | None = None
    position: str | None = Field(None, description='The latest epoch or step: "epoch 3".')
    silent_s: Amount | None = Field(
        None, description="Seconds since the last output; set from one minute on."
    )
    quiet_s: Amount | None = Field(
        None, description="Equal to `silent_s` if that is far longer than the job's usual pauses."
    )
    metrics: MetricsReport | None = None
    nan_metric: str | None = Field(
        None, description="The name of the loss, if it stays NaN or infinite."
    )
    wait_reason: str | None = Field(
        None, description="Why the attempt has not started, such as staging or Slurm's queue."
    )
    start_in_s: Amount | None = None
    warning: str | None = None
