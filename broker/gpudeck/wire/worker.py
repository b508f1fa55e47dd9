"""A worker and its cards, as the broker shows them. A missing reading is null, never zero."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from gpudeck.wire.base import Label, Message, Name, Typed

WorkerState = Literal["online", "stale", "offline"]


class Outsider(Message):
    """A process on a card that is none of our jobs."""

    pid: int
    user: str | None = None
    name: str | None = None
    vram_gb: float | None = None


class Gpu(Message):
    """used + reserved + outside + free is the total less the driver's share and the margin."""

    index: int
    uuid: str
    model: str
    total_gb: float | None = None
    used_gb: float = Field(0, description="What our jobs have allocated.")
    reserved_gb: float = Field(0, description="Promised to our jobs and not allocated yet.")
    outside_gb: float = 0
    free_gb: float = 0
    whole: bool = Field(False, description="Free for a job that wants a whole card.")
    utilization: float | None = Field(None, description="Percent.")
    recent_utilization: list[float | None] = Field([], description="Oldest first.")
    temperature_c: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    job_ids: list[int] = []
    outsiders: list[Outsider] = []
    idle_s: float | None = Field(None, description="Set once it is held but long unused.")
    lost: str | None = Field(None, description="Why it does not answer.")
    draining: bool = False
    simulated: bool = False


class Worker(Message):
    host: str
    kind: str = Field("host", description='"host" or "slurm".')
    state: WorkerState
    last_heartbeat: datetime | None = None
    version: str
    arch: str
    os: str
    tags: list[str] = []
    runtimes: list[str] = Field([], description="Container runtimes that work there.")
    simulated: bool = False
    draining: bool = False
    drain_reason: str | None = None
    running: int = 0
    job_ids: list[int] = []
    cpus: float
    idle_cpus: float = Field(description="Not reserved.")
    cpu_percent: float | None = None
    ram_gb: float
    free_ram_gb: float = Field(description="Not reserved.")
    ram_used_gb: float | None = None
    free_vram_gb: float
    gpus: list[Gpu] = []
    warnings: list[str] = []
    notes: list[str] = Field([], description="Limits of this host that need no action.")


class Drain(Typed):
    gpu: int | None = Field(None, ge=0, le=100_000, description="One card; unset, the host.")
    reason: Label | None = None


class Adopt(Typed):
    host: Name
    pid: int = Field(ge=1, le=2**31)
    name: Label | None = None
    project: Label | None = None
