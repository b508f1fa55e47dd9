"""An attempt that this agent holds, and how it is put to the broker."""

import base64
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from threading import Event
from typing import NamedTuple

from gpudeck.limits import INLINE_LOG_BYTES
from gpudeck.models.agent import Assignment, AttemptReport, End
from gpudeck_agent.folder import AttemptFolder
from gpudeck_agent.supervisor import control
from gpudeck_agent.supervisor.journal import Status
from gpudeck_agent.supervisor.senses import POKE
from gpudeck_agent.supervisor.system import boot_id

NO_STATUS = Status()


class Phase(Enum):
    PREPARING = auto()  # a thread gets its files and image
    WATCHED = auto()
    TIDYING = auto()  # it has ended, and a thread clears its private folder
    ENDED = auto()


class SavedFiles(NamedTuple):
    """What a job has left on this host for a later attempt."""

    checkpoint_dir: str | None = None
    wrote_files: bool = False


NOTHING_SAVED = SavedFiles()


@dataclass(eq=False, slots=True)
class Attempt:
    """The loop changes it. Other threads only read, but for the fields marked as theirs."""

    assignment: Assignment
    folder: AttemptFolder
    in_slurm: bool = False
    phase: Phase = Phase.WATCHED
    status: Status = NO_STATUS
    stop_wanted: Event = field(default_factory=Event)
    stop_passed_on: bool = False
    # The broker does not know it.
    ignored: bool = False
    log_size: int = 0
    saved: SavedFiles = NOTHING_SAVED
    start_in_s: float | None = None
    # The preparing thread's.
    wait_reason: str | None = None
    timings_ms: dict[str, float] = field(default_factory=dict)
    # The uploader's.
    log_sent: int = 0
    is_queued: bool = False
    upload_at: float = 0
    # The sampler's.
    peak_vram_gb: float | None = None
    peak_ram_gb: float | None = None

    @property
    def key(self) -> str:
        return self.folder.key

    @property
    def is_running(self) -> bool:
        return self.status.started_at is not None and self.status.ended_at is None

    @property
    def has_ended(self) -> bool:
        return self.phase is Phase.ENDED

    @property
    def log_owed(self) -> int:
        return 0 if self.ignored else max(0, self.log_size - self.log_sent)

    @property
    def has_log_to_send(self) -> bool:
        """The last bytes travel with the end."""
        return self.log_owed > (INLINE_LOG_BYTES if self.status.ended_at is not None else 0)

    @property
    def end_is_ready(self) -> bool:
        return self.has_ended and not self.has_log_to_send

    @property
    def accepts(self) -> list[str]:
        """The orders that it takes. Its supervisor may be of an older release, which takes none."""
        if self.assignment.adopt_pid:
            return [control.SIGNAL]
        if self.status.boot is None:
            return control.accepted_orders(in_slurm=self.in_slurm)
        return self.status.accepts or []

    @property
    def max_wall_s(self) -> float | None:
        """The time limit in force: the supervisor's, or the one that a supervisor will find."""
        return self.status.max_wall_s if self.status.accepts else self.assignment.max_wall_s

    def change_time_limit(self, max_wall_s: float | None) -> None:
        """Pass a new time limit to the supervisor, now or when it starts. Raises OSError."""
        control.write_time_limit(self.folder.path, max_wall_s)
        self.assignment.max_wall_s = max_wall_s
        self.wake_supervisor()

    def wake_supervisor(self) -> None:
        """Have the supervisor read its orders now. One on a Slurm node does so within a second."""
        if self.status.supervisor and not self.in_slurm:
            with suppress(OSError):
                os.kill(self.status.supervisor, POKE)

    def age_s(self, at: float) -> float:
        """Only where the monotonic clock is another one does the time of day come in."""
        if self.status.boot == boot_id():
            return max(0, time.monotonic() - at)
        return max(0, time.time() - self.status.clock - at)

    def report(self, *, with_end: bool) -> AttemptReport:
        status, timings = self.status, dict(self.timings_ms)
        if status.spawn_ms is not None:
            timings["spawn"] = status.spawn_ms
        if status.output_at is not None and status.started_at is not None:
            timings["first output"] = max(0, status.output_at - status.started_at) * 1000
        return AttemptReport(
            key=self.key,
            claim=self.assignment.claim,
            started_ago_s=None if status.started_at is None else self.age_s(status.started_at),
            pid=status.pid,
            stopping=self.stop_wanted.is_set(),
            accepts=self.accepts,
            max_wall_s=self.max_wall_s,
            timings_ms=timings,
            end=self._end() if with_end else None,
        )

    def _end(self) -> End:
        status, sent, tail = self.status, self.log_sent, b""
        size = max(sent, self.log_size)
        if not self.ignored and 0 < size - sent <= INLINE_LOG_BYTES:
            # Without the tail the broker finds a gap, and asks again.
            with suppress(OSError):
                tail = self.folder.read_log(sent, size - sent)
                size = sent + len(tail)
        return End(
            exit_code=status.exit_code,
            reason=status.reason,
            detail=printable(status.detail),
            stopped=status.stopped,
            note=status.note,
            ended_ago_s=self.age_s(status.ended_at or 0),
            log_size=size,
            log_tail=base64.b64encode(tail).decode(),
            checkpointed=self.saved.checkpoint_dir is not None,
            checkpoint_dir=printable(self.saved.checkpoint_dir),
            wrote_files=self.saved.wrote_files,
            peak_vram_gb=self.peak_vram_gb,
            peak_ram_gb=max(self.peak_ram_gb or 0, status.peak_ram_gb or 0) or None,
        )


def printable(text: str | None) -> str | None:
    """Names from the file system may hold bytes that JSON cannot carry."""
    return text and text.encode(errors="replace").decode().replace("\0", "?")
