"""Models for what has run: resource samples, the timeline, usage totals and events."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from gpudeck.models.base import Message
from gpudeck.models.state import State


class Sample(Message):
    """One reading of an attempt's process tree, or of a worker."""

    at: float = Field(description="Seconds since 1970.")
    cpu_percent: float | None = Field(
        None, description="CPU use. For an attempt, 100 means one full core."
    )
    ram_gb: float | None = None
    vram_gb: float | None = None
    gpu_percent: float | None = None
    cache_gb: float | None = Field(
        None, description="The size of a worker's cache of staged files, in GiB."
    )


class Bar(Message):
    """An attempt on the timeline, or one that the forecast expects."""

    job_id: int
    attempt: int
    rank: int = Field(0, description="A multi-node attempt has one bar for each rank.")
    label: str
    kind: str = Field(
        description="Identifies the program; equal for commands that run the same one."
    )
    owner: str
    state: State
    worker: str
    gpu_indices: list[int] = []
    start: datetime
    end: datetime | None = Field(
        None, description="For a running attempt, the forecast end, if there is one."
    )
    forecast: bool = Field(False, description="The job has not started, so this bar is a forecast.")


class Timeline(Message):
    """The attempts of a period. `truncated` means that there were more than were asked for."""

    now: datetime
    bars: list[Bar]
    truncated: bool = False


UsageKey = Literal["owner", "project", "host"]


class UsageRow(Message):
    """The totals of one owner, project or host over a period."""

    key: str | None
    jobs: int
    attempts: int
    failures: int
    gpu_hours: float = Field(
        description="GPU hours. A job with a share of a GPU counts for that fraction of it."
    )
    cpu_hours: float
    mean_wait_s: float | None = None
    max_wait_s: float | None = None
    vram_reserved_gb_hours: float
    vram_used_gb_hours: float | None = Field(
        None, description="VRAM used in GiB-hours, counting each attempt at its peak."
    )
    mean_gpu_percent: float | None = None
    idle_gpu_hours: float | None = Field(
        None, description="The part of `gpu_hours` during which jobs were idle."
    )
    booked_gpu_hours: float | None = Field(
        None, description="GPU hours booked up to now, whether used or not."
    )
    outside: bool = Field(
        False,
        description="The row is for use outside the queue; by owner, its `key` is a Unix account.",
    )


class Event(Message):
    """One entry of the record of what has happened."""

    id: int
    ts: datetime
    source: str
    event: str
    job_id: int | None = None
    project: str | None = None
    payload: dict[str, Any] = {}
