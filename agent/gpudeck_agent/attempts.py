"""The attempts that this agent is responsible for, and how each is reported to the broker."""

import base64
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from threading import Event
from typing import NamedTuple

from gpudeck.home import private_folder
from gpudeck.limits import INLINE_LOG_BYTES
from gpudeck.models.agent import Assignment, AttemptReport, Claim, End
from gpudeck.models.metrics import MetricsReport
from gpudeck.models.state import Ending
from gpudeck_agent.attempt_folder import (
    ATTEMPT_KEY,
    HIDDEN_PREFIX,
    AttemptFolder,
    delete_files,
    make_blank_folder,
    start_records,
)
from gpudeck_agent.deleted_attempts import replace_deleted_folders
from gpudeck_agent.executors.base import Gone
from gpudeck_agent.multi_node import StartBarrier
from gpudeck_agent.supervisor.journal import (
    CHECK_ORDERS_SIGNAL,
    SIGNAL_ORDER,
    AttemptStatus,
    accepted_orders,
    write_time_limit,
)
from gpudeck_agent.supervisor.privileges import Account
from gpudeck_agent.supervisor.system import boot_id, remove_job_resources, remove_tree
from gpudeck_agent.threads import run_in_thread

NO_STATUS = AttemptStatus()

_QUICK_TO_DELETE_BYTES = 2**20
# About as many as can be made while the broker commits.
_MAX_BLANKS = 8
_REBOOTED = Gone(Ending.HOST_REBOOTED, "The job's host was restarted while it ran.")
_DAMAGED = Gone(
    Ending.ATTEMPT_LOST, "The job's record on the worker was damaged, as by a power cut."
)


class Phase(Enum):
    """Where an attempt is in its life on this worker."""

    WAITING_FOR_CPUS = auto()  # it was assigned ahead of time, while others had the CPUs
    PREPARING = auto()  # a thread gets the job's files and image
    MONITORED = auto()  # with the executor, or about to be
    CLEANING_UP = auto()  # the job has ended, and a thread clears its private folder
    ENDED = auto()


class SavedFiles(NamedTuple):
    """What a job has left on this host for a later attempt."""

    checkpoint_dir: str | None = None
    wrote_files: bool = False


NOTHING_SAVED = SavedFiles()


class OutputFindings(NamedTuple):
    """What was read from an ended attempt's output."""

    metrics: MetricsReport | None = None
    nan_metric: str | None = None
    error_line: str | None = None


NO_FINDINGS = OutputFindings()


@dataclass(eq=False, slots=True)
class TrackedAttempt:
    """What the agent knows of one attempt.

    The reconcile loop changes these fields. Other threads only read, except for the fields that are
    marked as theirs.
    """

    assignment: Assignment
    folder: AttemptFolder
    in_slurm: bool = False
    phase: Phase = Phase.MONITORED
    status: AttemptStatus = NO_STATUS
    stop_requested: Event = field(default_factory=Event)
    stop_forwarded: bool = False
    # Whether the broker has said that it does not know this attempt.
    ignored: bool = False
    log_size: int = 0
    saved: SavedFiles = NOTHING_SAVED
    findings: OutputFindings = NO_FINDINGS
    start_in_s: float | None = None
    # The monotonic time after which the process must not start, as it could run into a booking.
    start_by: float | None = None
    # For a task of a multi-node job, once it is being prepared.
    barrier: StartBarrier | None = None
    # Set by the thread that prepares the attempt.
    wait_reason: str | None = None
    timings_ms: dict[str, float] = field(default_factory=dict)
    # Set by the log uploader's thread.
    log_sent: int = 0
    is_queued: bool = False
    upload_at: float = 0
    log_paused_until: float = 0
    # Set by the usage sampler's thread.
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
    def unsent_log_bytes(self) -> int:
        return 0 if self.ignored else max(0, self.log_size - self.log_sent)

    @property
    def has_log_to_send(self) -> bool:
        """Whether the uploader has work.

        A few bytes wait while the broker has asked for a pause, and the last travel with the end.
        """
        may_wait = self.status.ended_at is not None or time.monotonic() < self.log_paused_until
        return self.unsent_log_bytes > (INLINE_LOG_BYTES if may_wait else 0)

    @property
    def end_is_ready(self) -> bool:
        """Whether the end can be reported, which must wait until the broker has the log."""
        return self.has_ended and not self.has_log_to_send

    @property
    def accepts(self) -> list[str]:
        """The kinds of order that the attempt takes. An older release's supervisor takes none."""
        if self.assignment.adopt_pid:
            return [SIGNAL_ORDER]
        if self.status.boot is None:
            return accepted_orders(in_slurm=self.in_slurm)
        return self.status.accepts or []

    @property
    def max_wall_s(self) -> float | None:
        """The time limit in force: the supervisor's, or the limit that a supervisor will find."""
        return self.status.max_wall_s if self.status.accepts else self.assignment.max_wall_s

    @property
    def start_within_s(self) -> float | None:
        """The time that is left for the process to start, if the broker has set a deadline."""
        return None if self.start_by is None else max(0, self.start_by - time.monotonic())

    def set_start_deadline(self, within_s: float | None) -> None:
        """Set or lift the start deadline. A deadline that may have caused a stop is kept."""
        if not self.stop_requested.is_set():
            self.start_by = None if within_s is None else time.monotonic() + within_s

    def change_time_limit(self, max_wall_s: float | None) -> None:
        """Pass a new time limit to the supervisor, now or at its start. Raises OSError."""
        write_time_limit(self.folder.path, max_wall_s)
        self.assignment.max_wall_s = max_wall_s
        self.wake_supervisor()

    def wake_supervisor(self) -> None:
        """Have the supervisor read its orders now. One on a Slurm node does so within a second."""
        if self.status.supervisor and not self.in_slurm:
            with suppress(OSError):
                os.kill(self.status.supervisor, CHECK_ORDERS_SIGNAL)

    def age_s(self, at: float) -> float:
        """Return the seconds since a time in the attempt's status.

        The time of day is used only if the status comes from another boot or machine.
        """
        if self.status.boot == boot_id():
            return max(0, time.monotonic() - at)
        return max(0, time.time() - self.status.clock - at)

    def report(self, *, with_end: bool) -> AttemptReport:
        """Describe the attempt for the broker."""
        status = self.status
        timings = dict(self.timings_ms)
        if status.spawn_ms is not None:
            timings["spawn"] = status.spawn_ms
        if status.output_at is not None and status.started_at is not None:
            timings["first output"] = max(0, status.output_at - status.started_at) * 1000
        return AttemptReport(
            key=self.key,
            claim=self.assignment.claim,
            started_ago_s=None if status.started_at is None else self.age_s(status.started_at),
            pid=status.pid,
            stopping=self.stop_requested.is_set(),
            accepts=self.accepts,
            max_wall_s=self.max_wall_s,
            start_within_s=self.start_within_s,
            timings_ms=timings,
            ready_port=self.barrier.ready_port if self.barrier else None,
            idle=status.idle,
            end=self._end() if with_end else None,
        )

    def _end(self) -> End:
        status = self.status
        sent = self.log_sent
        tail = b""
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
            **self.findings._asdict(),
            peak_vram_gb=self.peak_vram_gb,
            peak_ram_gb=max(self.peak_ram_gb or 0, status.peak_ram_gb or 0) or None,
        )


def printable(text: str | None) -> str | None:
    """Make text safe for JSON, which cannot carry all the bytes that a file's name may hold."""
    return text and text.encode(errors="replace").decode().replace("\0", "?")


class AttemptStore:
    """All attempts of this agent by key, each backed by a folder that outlives the agent."""

    def __init__(self, root: Path, *, remote: bool) -> None:
        self._folder = private_folder(root / "attempts")
        private_folder(Path(start_records(self._folder)))
        self._remote = remote
        self.attempts: dict[str, TrackedAttempt] = {}
        # The keys that the disk has no room for yet, with the time of the broker's last offer.
        self.refused: dict[str, float] = {}
        self._blanks: list[str] = []
        # The dropped attempts for `delete_forgotten`.
        self.forgotten: list[TrackedAttempt] = []

    def recover(self) -> dict[TrackedAttempt, Gone]:
        """Load the folders of an earlier run. Return the lost attempts, each with its cause."""
        replace_deleted_folders(self._folder)
        lost = {}
        for name in sorted(os.listdir(self._folder)):
            if name.startswith(HIDDEN_PREFIX):
                remove_tree(f"{self._folder}/{name}")
            elif ATTEMPT_KEY.fullmatch(name):
                gone = self._recover_attempt(name)
                if gone:
                    lost[self.attempts[name]] = gone
        return lost

    def accept(self, assignment: Assignment) -> TrackedAttempt | None:
        """Create the folder for a new attempt, or return None if the disk refuses.

        A refused attempt is not reported, so the broker offers it again.
        """
        blank = self._blanks.pop() if self._blanks else None
        try:
            folder = AttemptFolder.create(self._folder, assignment, boot_id(), blank)
        except OSError:
            if blank:
                remove_tree(blank)
            self.refused[assignment.key] = time.monotonic()
            with suppress(OSError):
                os.makedirs(self._folder, 0o700, exist_ok=True)
                os.mkdir(start_records(self._folder), 0o700)
            return None
        attempt = self._track(assignment, folder)
        attempt.set_start_deadline(assignment.start_within_s)
        return attempt

    def make_blanks(self) -> None:
        """Have a folder ready for the successor of each ended attempt.

        Creating the files is most of the agent's work between an order and the job's start.
        """
        wanted = 0 if self._remote else sum(attempt.has_ended for attempt in self.all())
        with suppress(OSError):
            while len(self._blanks) < min(wanted, _MAX_BLANKS):
                if self.forgotten and self._is_quick_to_delete(self.forgotten[-1]):
                    self._blanks.append(self.forgotten[-1].folder.make_blank())
                    self.forgotten.pop()
                else:
                    self._blanks.append(make_blank_folder(self._folder))

    def remove_blanks(self) -> None:
        while self._blanks:
            _remove_flat_folder(self._blanks.pop())

    def add_placeholder(self, key: str) -> TrackedAttempt:
        """Track an attempt of which nothing but the key is known, so that its end is reported."""
        job_id, number, _ = key.split(".")
        assignment = Assignment(
            key=key,
            job_id=int(job_id),
            attempt=int(number),
            job_key=key,
            cmd=[],
            claim=Claim(),
            log_cap_bytes=0,
        )
        return self._track(assignment, AttemptFolder(self._folder, key))

    def forget(self, attempt: TrackedAttempt) -> None:
        """Drop an ended attempt, and leave its folder for `delete_forgotten`."""
        del self.attempts[attempt.key]
        attempt.ignored = True
        self.forgotten.append(attempt)

    def delete_forgotten(self) -> None:
        """Delete the folders of the attempts that were dropped.

        A folder that stays is found at the next restart, and the broker has it forgotten again.
        """
        while self.forgotten:
            attempt = self.forgotten.pop()
            try:
                path = attempt.folder.hide()
            except OSError:
                attempt.folder.empty_log()
                continue
            if self._is_quick_to_delete(attempt):
                _remove_flat_folder(path)
            else:
                run_in_thread(remove_tree, path)

    def running(self) -> list[TrackedAttempt]:
        return [attempt for attempt in self.all() if attempt.is_running]

    def job_keys(self) -> set[str]:
        return {attempt.assignment.job_key for attempt in self.all()}

    def all(self) -> list[TrackedAttempt]:
        """Return a snapshot of the attempts. Safe from any thread."""
        return list(self.attempts.values())

    def _is_quick_to_delete(self, attempt: TrackedAttempt) -> bool:
        return not self._remote and attempt.log_size <= _QUICK_TO_DELETE_BYTES

    def _track(self, assignment: Assignment, folder: AttemptFolder) -> TrackedAttempt:
        self.refused.pop(folder.key, None)
        self.attempts[folder.key] = TrackedAttempt(assignment, folder, in_slurm=self._remote)
        return self.attempts[folder.key]

    def _recover_attempt(self, key: str) -> Gone | None:
        """Load one folder. Return a cause if its attempt must be neither started nor looked for."""
        folder = AttemptFolder(self._folder, key)
        folder.drop_files_of_earlier_attempt()
        status = folder.status()
        boot: str | None
        try:
            record = folder.record()
            attempt = self._track(record.assignment, folder)
            boot = record.boot
        except (OSError, ValueError):
            attempt = self.add_placeholder(key)
            boot = status.boot
        attempt.status = status
        if attempt.assignment.start_within_s is not None:
            attempt.set_start_deadline(0)  # how much of that time has passed is not known
        if folder.is_stop_requested():
            attempt.stop_requested.set()
        if status.ended_at is not None:
            return None
        if boot is None:
            return _DAMAGED
        if boot != boot_id() and not self._remote:
            run_in_thread(remove_job_resources, status.tmp_dir, None, Account.load(status.account))
            return _REBOOTED
        return None


def _remove_flat_folder(path: str) -> None:
    """Delete a folder that should hold only files, which is quicker than `remove_tree`."""
    try:
        delete_files(path)
        os.rmdir(path)
    except OSError:
        remove_tree(path)
