"""A job as the cockpit holds it: small, and invisible to the garbage collector."""

import sys
from datetime import datetime
from typing import Self

import msgspec

from gpudeck.ansi import one_line
from gpudeck.models.job import Job, JobRow
from gpudeck.models.state import State
from gpudeck_tui.text import command, shortened


class Row(msgspec.Struct, frozen=True, gc=False):
    """Its text is safe to draw, and its times are seconds on the broker's clock."""

    id: int
    state: State
    name: str | None
    command: str
    owner: str
    project: str | None
    priority: int
    priority_delta: int
    preemptible: bool
    held: bool
    stopping: str | None
    gpus: int | None
    vram_gb: float | None
    cpus: float
    worker: str | None
    gpu_indices: tuple[int, ...]
    attempt: int
    submitted_at: float
    started_at: float | None
    finished_at: float | None
    exit_code: int | None
    reason: str | None
    ending: str | None
    """The reason as a sentence."""
    array_id: int | None
    array_index: int | None
    array_size: int | None

    @classmethod
    def of(cls, job: JobRow | Job) -> Self:
        return cls(
            id=job.id,
            state=job.state,
            name=_shared(job.name),
            command=command(job.cmd),
            owner=sys.intern(one_line(job.owner)),
            project=_shared(job.project),
            priority=job.priority,
            priority_delta=job.priority_delta,
            preemptible=job.preemptible,
            held=job.held,
            stopping=job.stopping,
            gpus=job.gpus,
            vram_gb=None if isinstance(job.vram_gb, str) else job.vram_gb,
            cpus=job.cpus,
            worker=_shared(job.worker),
            gpu_indices=tuple(job.gpu_indices or ()),
            attempt=job.attempt,
            submitted_at=job.submitted_at.timestamp(),
            started_at=_seconds(job.started_at),
            finished_at=_seconds(job.finished_at),
            exit_code=job.exit_code,
            reason=_shared(job.termination_reason),
            ending=_shared(job.termination_detail or job.termination_reason),
            array_id=job.array_id,
            array_index=job.array_index,
            array_size=job.array_size,
        )

    @property
    def label(self) -> str:
        return self.name or shortened(self.command)

    @property
    def standing(self) -> str:
        """The state, with "held" apart from "queued"."""
        return "held" if self.held and self.state is State.QUEUED else self.state

    @property
    def is_active(self) -> bool:
        """It holds a place on a worker."""
        return self.state is State.RUNNING or self.state is State.ASSIGNED


def _shared(text: str | None) -> str | None:
    return sys.intern(one_line(text)) if text else None


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None
