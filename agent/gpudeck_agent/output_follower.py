"""Follows each attempt's growing output, for the heartbeat and for the report of the end.

The job never waits for this: its supervisor writes the log, and the agent reads that file later.
An agent that restarts reads the log again from its start.

An interactive job is not followed. Everyone can read what is found here, but not that job's screen,
and the progress of a command that was typed there says nothing about the session's end.
"""

import os
import stat
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from threading import Lock
from typing import BinaryIO, NamedTuple

from gpudeck.errors import GpudeckError
from gpudeck.limits import KIB
from gpudeck.models.agent import Assignment, Heartbeat, Welcome
from gpudeck.models.metrics import MetricsReport
from gpudeck.models.worker import AttemptUsage
from gpudeck_agent import open_files
from gpudeck_agent.attempts import OutputFindings, TrackedAttempt
from gpudeck_agent.job_folders import StagingRecord
from gpudeck_agent.job_storage import JobStorage
from gpudeck_agent.log_parsing.budget import ReadBudget
from gpudeck_agent.log_parsing.failure import find_error_line
from gpudeck_agent.log_parsing.progress import Progress
from gpudeck_agent.log_parsing.reader import OutputReader
from gpudeck_agent.log_parsing.rhythm import OutputRhythm
from gpudeck_agent.owners import AGENT_ITSELF, Owner, owner_of
from gpudeck_agent.supervisor.launch import OWN_STREAMS
from gpudeck_agent.threads import log_message

_FOLLOW_INTERVAL_S = 0.25
_IDLE_FOLLOW_INTERVAL_S = 1.0
# With more attempts than this, they share the budget of that many.
_FULL_BUDGETS = 4
# The other jobs wait while a flooding one has its turn, and parsing this much takes some 10 ms.
_BYTES_PER_TURN = 6 * KIB
_LOCK_WAIT_S = 0.02
_MAX_OPEN_INTERVAL_S = 60
_POINTS_PER_HEARTBEAT = 20_000
_QUICK_LOG_BYTES = 2 * KIB
_ERROR_TAIL_BYTES = 256 * KIB
# A log stops growing at its cap, less the room that is kept for its last part.
_NEAR_CAP = 0.75

_NO_BAR_AFTER_S = 10
_NEEDS_TERMINAL = (
    "Lightning's default progress bar prints nothing without a terminal. Submit with --tty to see "
    "the progress and the loss."
)


class _FollowedFile:
    """One output file, and what has been read from that file so far."""

    def __init__(self, owner: Owner, path: str, assignment: Assignment) -> None:
        self._owner = owner
        self._path = path
        self._file: BinaryIO | None = None
        self._open_at = float("-inf")
        self._open_interval_s = _FOLLOW_INTERVAL_S
        self._budget = ReadBudget(time.monotonic())
        self._unparsed: list[bytes | None] = []
        """Bytes that were read, the oldest last. None marks a gap."""
        self._read_at = float("-inf")
        self.size = 0
        self.written_at: float | None = None
        continues_job = assignment.attempt > 0
        self.reader = OutputReader(assignment.cmd, continues_job=continues_job)

    @property
    def is_behind(self) -> bool:
        return bool(self._unparsed)

    def advance(self, share: float) -> None:
        """Parse one slice of what the file has gained, so that other attempts get their turn."""
        self._budget.refill(time.monotonic(), share)
        if not self._unparsed:
            self._read_new(is_last=False)
            # A descriptor gets the lowest free number, so a high one shows that few are left.
            if self._file and self._file.fileno() > open_files.current_limit() // 2:
                self.close()
        left = _BYTES_PER_TURN
        while self._unparsed and left > 0:
            left -= self._parse_next()

    def finish(self) -> None:
        """Parse the rest of a file that will not grow."""
        self._budget.refill(time.monotonic())
        while self._unparsed:
            self._parse_next()
        self._read_new(is_last=True)
        while self._unparsed:
            self._parse_next()
        self.reader.flush()

    def tail(self) -> bytes:
        with suppress(OSError):
            return self._read(max(0, self.size - _ERROR_TAIL_BYTES), _ERROR_TAIL_BYTES)
        return b""

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _read(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset) if self._file else b""

    def _try_to_open(self) -> None:
        """Open the file if it is a regular one, which /dev/null never will be.

        A look with an owner's rights costs a fork of the agent, so those come ever less often.
        """
        if self._owner.account:
            self._open_at = time.monotonic() + self._open_interval_s
            self._open_interval_s = min(_MAX_OPEN_INTERVAL_S, 2 * self._open_interval_s)
        if self._owner.call(lambda: os.path.isfile(self._path)):
            self._file = self._owner.open(self._path)

    def _read_new(self, *, is_last: bool) -> None:
        with suppress(OSError, GpudeckError):
            if not self._file and (is_last or time.monotonic() >= self._open_at):
                self._try_to_open()
            found = os.fstat(self._file.fileno()) if self._file else None
            if not found or not stat.S_ISREG(found.st_mode) or found.st_size == self.size:
                return
            # The file's time says when the last line came, unless a clock has jumped.
            now = time.monotonic()
            age_s = max(0, time.time() - found.st_mtime)
            self.written_at = now - (age_s if self.written_at is None else min(age_s, 1))
            start = self.size if self.size < found.st_size else 0
            parts = self._budget.take(self._read, start, found.st_size, is_last=is_last)
            if parts is not None:
                self.size = found.st_size
                self._read_at = max(self._read_at, now - min(age_s, _IDLE_FOLLOW_INTERVAL_S))
                self._unparsed = list(_slices(parts))[::-1]

    def _parse_next(self) -> int:
        data = self._unparsed.pop()
        if data is None:
            self.reader.skip()
            return 0
        self.reader.feed(data, self._read_at)
        return len(data)


def _slices(parts: list[bytes]) -> Iterable[bytes | None]:
    for index, part in enumerate(parts):
        if index:
            yield None
        for start in range(0, len(part), _BYTES_PER_TURN):
            yield part[start : start + _BYTES_PER_TURN]


class _Readings(NamedTuple):
    """The results of the latest read of an attempt's output."""

    progress: Progress | None = None
    position: str | None = None
    nan_metric: str | None = None
    silent_s: float | None = None
    quiet_s: float | None = None
    warning: str | None = None


class _AttemptOutput:
    """The files that an attempt writes to. Hold `lock` to use them; `readings` needs none."""

    def __init__(self, attempt: TrackedAttempt, storage: JobStorage) -> None:
        self.lock = Lock()
        self.readings = _Readings()
        self.send_whole = True
        self.unconfirmed: MetricsReport | None = None
        """The last report, until the broker has answered the heartbeat that carried it."""
        self.is_finished = False
        self._attempt = attempt
        self._storage = storage
        self._files: list[_FollowedFile] = []
        self._metrics_file: _FollowedFile | None = None
        self._rhythm = OutputRhythm(time.monotonic())
        self._written_at: float | None = None

    def advance(self, share: float) -> bool:
        """Read on, bring `readings` up to date, and return whether more is waiting."""
        for file in self._open():
            file.advance(share)
        if any(file.is_behind for file in self._files):
            return True
        now = time.monotonic()
        readers = [file.reader for file in self._files]
        written_at = max((f.written_at for f in self._files if f.written_at), default=None)
        if written_at and written_at != self._written_at:
            self._written_at = written_at
            self._rhythm.note_output(written_at, is_past_setup=any(r.has_started for r in readers))
        assignment = self._attempt.assignment
        is_blind = (
            assignment.adopt_pid or self._files[0].size > _NEAR_CAP * assignment.log_cap_bytes
        )
        hides_its_bar = any(reader.expects_terminal for reader in readers)
        is_overdue = now - (written_at or now) > _NO_BAR_AFTER_S
        self.readings = _Readings(
            progress=next(filter(None, [reader.reading(now) for reader in readers]), None),
            position=next(filter(None, (reader.position.describe() for reader in readers)), None),
            nan_metric=self._nan_metric(),
            silent_s=None if is_blind else self._rhythm.silent_s(now),
            quiet_s=None if is_blind else self._rhythm.quiet_s(now),
            warning=_NEEDS_TERMINAL if hides_its_bar and is_overdue else None,
        )
        return False

    def take_metrics(self) -> MetricsReport | None:
        """Return the points that the broker lacks, or None if the job has printed no metric."""
        file = self._choose_metrics_file()
        if file is None:
            return None
        if self.unconfirmed:
            self.send_whole |= self.unconfirmed.whole
            file.reader.metrics.take_back(self.unconfirmed)
        self.unconfirmed = file.reader.metrics.take_report(time.monotonic(), whole=self.send_whole)
        self.send_whole = False
        return self.unconfirmed

    def finish(self) -> OutputFindings:
        """Read the output to its end, and return what the report of the end needs."""
        self.is_finished = True
        for file in self._open():
            file.finish()
        self.send_whole = True
        error_line = None
        status = self._attempt.status
        if status.exit_code and not status.stopped:
            error_line = next(filter(None, (find_error_line(f.tail()) for f in self._files)), None)
        findings = OutputFindings(self.take_metrics(), self._nan_metric(), error_line)
        self.close()
        return findings

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _nan_metric(self) -> str | None:
        file = self._choose_metrics_file()
        return file.reader.metrics.nan_metric if file else None

    def _choose_metrics_file(self) -> _FollowedFile | None:
        """Return the first file to show a training loss or, until one does, any metric."""
        chosen = self._metrics_file
        if chosen is None or (len(self._files) > 1 and not chosen.reader.metrics.main):
            with_any = [file for file in self._files if file.reader.metrics]
            with_loss = [file for file in with_any if file.reader.metrics.main]
            self._metrics_file = next(filter(None, [*with_loss, chosen, *with_any]), None)
            self.send_whole |= self._metrics_file is not chosen
        return self._metrics_file

    def _open(self) -> list[_FollowedFile]:
        """Return the files to follow: the log, and the job's own stdout and stderr files."""
        if self._files:
            return self._files
        assignment = self._attempt.assignment
        self._files = [_FollowedFile(AGENT_ITSELF, self._attempt.folder.log, assignment)]
        names = _own_files(assignment)
        if names:
            with suppress(GpudeckError, OSError):
                owner = owner_of(assignment.account)
                cwd = assignment.cwd
                if assignment.manifest or not cwd:
                    work = self._storage.of(owner).private(assignment.job_key)
                    cwd = f"{work}/{owner.call(lambda: StagingRecord.read(work).workdir)}"
                paths = [os.path.join(*map(owner.expanduser, (cwd, name))) for name in names]
                self._files += [_FollowedFile(owner, p, assignment) for p in dict.fromkeys(paths)]
        return self._files


def _own_files(assignment: Assignment) -> list[str]:
    # The supervisor copies a batch job's files to its log.
    names = () if assignment.slurm else (assignment.stderr, assignment.stdout)
    return [name for name in names if name and name not in OWN_STREAMS]


@contextmanager
def _surviving_faults(output: _AttemptOutput) -> Iterator[None]:
    """Stop reading an output that breaks the parsers, since a restarted agent would fail again."""
    try:
        yield
    except Exception:
        output.is_finished = True
        output.readings = _Readings()
        log_message(f"A job's output could not be read, and is ignored.\n{traceback.format_exc()}")


class OutputFollower:
    """Reads the output of all running attempts in one thread, and gives the others its readings."""

    def __init__(self, attempts: Callable[[], list[TrackedAttempt]], storage: JobStorage) -> None:
        self._attempts = attempts
        self._storage = storage
        self._outputs: dict[str, _AttemptOutput] = {}
        self._in_heartbeat: list[_AttemptOutput] = []

    def run(self) -> None:
        """Follow the output for ever, less often while nothing runs."""
        while True:
            is_behind = self.step()
            pause_s = _FOLLOW_INTERVAL_S if self._outputs else _IDLE_FOLLOW_INTERVAL_S
            # Even a short pause lets a thread that waits for an attempt's lock have it.
            time.sleep(0.001 if is_behind else pause_s)

    def step(self) -> bool:
        """Give each running attempt a turn, and return whether any has more output waiting."""
        known = list(self._outputs)
        attempts = self._attempts()
        running = [each for each in attempts if each.is_running and not each.assignment.interactive]
        share = min(1, _FULL_BUDGETS / (len(running) or 1))
        is_behind = False
        for attempt in running:
            output = self._output_of(attempt)
            with output.lock, _surviving_faults(output):
                is_behind |= not output.is_finished and output.advance(share)
        for key in set(known) - {attempt.key for attempt in attempts if not attempt.has_ended}:
            ended = self._outputs.pop(key, None)
            if ended:
                ended.close()
        return is_behind

    def describe(self, usage: AttemptUsage) -> None:
        """Fill in what a running attempt's output says of its progress and its health."""
        output = self._outputs.get(usage.key)
        readings = output.readings if output else _Readings()
        usage.position = readings.position
        usage.nan_metric = readings.nan_metric
        usage.silent_s = readings.silent_s and round(readings.silent_s)
        usage.quiet_s = readings.quiet_s and round(readings.quiet_s)
        usage.warning = usage.warning or readings.warning
        progress = readings.progress
        if progress:
            usage.progress = progress.fraction and min(1, max(0, progress.fraction))
            usage.progress_source = progress.source
            # The scheduler must not count on the pace of a job that has stopped printing.
            left_s = None if readings.quiet_s else progress.remaining_s
            if left_s is not None and 0 <= left_s < 1e12:
                usage.remaining_s = left_s

    def add_metrics(self, heartbeat: Heartbeat) -> None:
        """Put the new points into a heartbeat. An attempt that is being read waits for the next."""
        points_left = _POINTS_PER_HEARTBEAT
        self._in_heartbeat = []
        # Copies, since a sample is used again when the next one is late.
        heartbeat.usage = list(heartbeat.usage)
        for index, usage in enumerate(heartbeat.usage):
            output = self._outputs.get(usage.key)
            if output and points_left > 0 and output.lock.acquire(timeout=_LOCK_WAIT_S):
                try:
                    metrics = None if output.is_finished else output.take_metrics()
                finally:
                    output.lock.release()
                if metrics:
                    heartbeat.usage[index] = usage.model_copy(update={"metrics": metrics})
                    points_left -= metrics.point_count
                    self._in_heartbeat.append(output)

    def on_welcome(self, welcome: Welcome) -> None:
        """Note that the last heartbeat has arrived, and which whole series the broker asks for."""
        for output in self._in_heartbeat:
            output.unconfirmed = None
        for output in filter(None, map(self._outputs.get, welcome.resend_metrics)):
            output.send_whole = True

    def is_slow_to_finish(self, attempt: TrackedAttempt) -> bool:
        """Return whether `finish` could hold up the reconcile loop."""
        return attempt.log_size > _QUICK_LOG_BYTES or bool(_own_files(attempt.assignment))

    def finish(self, attempt: TrackedAttempt) -> None:
        """Read an ended attempt's last output, and set `attempt.findings`."""
        has_output = attempt.log_size or _own_files(attempt.assignment)
        if has_output and not attempt.assignment.interactive:
            output = self._output_of(attempt)
            with output.lock, _surviving_faults(output):
                attempt.findings = output.finish()
            self._outputs.pop(attempt.key, None)

    def _output_of(self, attempt: TrackedAttempt) -> _AttemptOutput:
        known = self._outputs.get(attempt.key)
        return known or self._outputs.setdefault(
            attempt.key, _AttemptOutput(attempt, self._storage)
        )
