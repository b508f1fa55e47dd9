"""Copies a job's output to its log. The job never waits for the disk, the agent or the broker."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from math import inf

from gpudeck_agent.supervisor.journal import Journal, wake_agent
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.system import enlarge_pipe
from gpudeck_agent.supervisor.terminal import Terminal

# A job that is over by then wakes the agent only once, at its end.
_FIRST_WAKEUP_S = 0.004
_WAKEUP_INTERVAL_S = 0.01
_SMALL_PIPE = 2**16
_LARGE_PIPE = 2**20
_MAX_DRAIN_READS = 32
_MAX_FILE_READ = 16 * 2**20

_MAX_BUFFERED_BYTES = 4 * 2**20
_CAP_NOTICE = b"\n[gpudeck: the log is at its cap; its last part follows when the job ends]\n"
_FULL_DISK = "the worker could not write to its disk"
_OVER_CAP = "the log went over its cap"


class OutputPump:
    """Moves output from the job's pipe to its log, and wakes the agent to upload the log.

    For a job with a terminal, the pipe is that terminal, and its clients get the output too.
    Growth of the job's own stdout and stderr files also counts as output for the idle timeout.
    A batch job's are read back into the log: it writes to them directly, and so never waits.
    """

    def __init__(
        self,
        plan: Plan,
        journal: Journal,
        log: LogWriter,
        pipe: int,
        files: Mapping[int, int],
        terminal: Terminal | None = None,
    ) -> None:
        self.terminal = terminal
        self._plan = plan
        self._journal = journal
        self._files = list(files)
        # By descriptor, how far each file has been copied to the log. Two streams may share one.
        by_inode = {}
        with suppress(OSError):  # a user's FUSE mount, such as sshfs, answers not even root
            by_inode = {os.fstat(fd)[1:3]: fd for fd in files} if plan.logs_own_files else {}
        self._copied = {fd: files[fd] for fd in by_inode.values()}
        self._read_size = _SMALL_PIPE
        self._file_sizes = self._sizes()
        self._has_output = False
        self.is_idle = False
        self._announced_size = -1
        os.set_blocking(pipe, False)
        self.pipe: int | None = pipe
        self._log = log
        self.last_output_at = time.monotonic()
        self._quiet_until = self.last_output_at + _FIRST_WAKEUP_S

    def copy(self) -> bool:
        """Copy one read from the pipe to the log. Return False if there was nothing to read."""
        try:
            data = b"" if self.pipe is None else os.read(self.pipe, self._read_size)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            data = b""  # how a terminal ends
        if not data:
            self.pipe = None
            return False
        self._record_output()
        self._log.add(data)
        if self.terminal:
            self.terminal.show(data)
        if len(data) == _SMALL_PIPE == self._read_size:
            self._enlarge_pipe()
        return True

    def drain(self) -> None:
        """Copy the last output, up to a bound: a process of another user may go on writing."""
        for _ in range(_MAX_DRAIN_READS):
            if not self.copy():
                break
        self._copy_files()

    def add_notice(self, text: bytes) -> None:
        """Put text of gpudeck's own into the log."""
        self._log.add(text)

    def tick(self) -> None:
        """Retry the writes that the disk refused, and look for growth of the job's own files."""
        self._log.flush()
        self._journal.flush()
        if self._plan.shared:
            self._log.sync()
            self._journal.sync()
        sizes = self._sizes()
        if sizes != self._file_sizes:
            self._file_sizes = sizes
            self._record_output()
        self._copy_files()

    def announce(self, now: float) -> float:
        """Wake the agent if the log has grown, at a limited rate. Return when to call again."""
        if self._log.size == self._announced_size:
            return inf
        if now < self._quiet_until:
            return self._quiet_until
        self._announced_size = self._log.size
        self._quiet_until = now + _WAKEUP_INTERVAL_S
        wake_agent(self._plan.doorbell, os.path.basename(self._plan.folder))
        return inf

    def record_idle(self) -> None:
        """Tell the agent that the job has fallen silent. Its next output takes that back."""
        self.is_idle = True
        self._journal.add(idle=True)

    def _record_output(self) -> None:
        self.last_output_at = time.monotonic()
        if self.is_idle:
            self.is_idle = False
            self._journal.add(idle=False)
        if not self._has_output:
            self._has_output = True
            self._journal.add(output_at=self.last_output_at)

    def _copy_files(self) -> None:
        """Copy what the job's own files have gained to the log, or the end of a flood."""
        for fd, copied in self._copied.items():
            with suppress(OSError):
                size = os.fstat(fd).st_size
                start = copied if copied <= size else 0  # a step may have emptied the file
                skipped = max(0, size - start - _MAX_FILE_READ)
                if skipped:
                    self._log.add(f"\n[gpudeck: {skipped:,} bytes are only in the file]\n".encode())
                start += skipped
                data = os.pread(fd, size - start, start) if size > start else b""
                self._copied[fd] = start + len(data)
                if data:
                    self._record_output()
                    self._log.add(data)

    def _sizes(self) -> list[int]:
        with suppress(OSError):
            return [os.fstat(fd).st_size for fd in self._files]
        return []

    def _enlarge_pipe(self) -> None:
        """Enlarge a job's full pipe.

        This is not done sooner, since a user may have only a few large pipes.
        """
        self._read_size = _LARGE_PIPE
        if self.pipe is not None:
            enlarge_pipe(self.pipe, _LARGE_PIPE)


class LogWriter:
    """Appends to a log up to its cap, and keeps both the head and the tail of a longer output.

    What cannot be written yet, for a full disk or the cap, is buffered. When the buffer is full its
    oldest bytes are lost, and a notice in the log marks the gap.
    """

    def __init__(self, path: str, cap_bytes: int) -> None:
        self._path = path
        self._fd: int | None = None
        self._max_buffered = min(_MAX_BUFFERED_BYTES, cap_bytes // 4)
        self._bytes_to_cap = cap_bytes - self._max_buffered
        self._buffer = bytearray()
        self._notice = b""
        self._lost = 0
        self._capped = False
        self.total_lost = 0
        self.size = 0

    def add(self, data: bytes) -> None:
        """Write output to the log, or buffer what cannot be written now."""
        if not (self._buffer or self._lost or self._notice) and len(data) <= self._bytes_to_cap:
            written = self._write(data)
            self._bytes_to_cap -= written
            self._buffer += data[written:]
        else:
            self._buffer += data
            self.flush()
        self._drop_oldest()

    def flush(self) -> None:
        """Write as much of the buffer as the disk and the cap allow."""
        if self._write_gap_notice(_FULL_DISK if self._bytes_to_cap else None):
            self._bytes_to_cap -= self._write_buffer(self._bytes_to_cap)

    def finish(self) -> bool:
        """Write the whole buffer as the log's tail. Return False while the disk refuses."""
        if self._write_gap_notice(_OVER_CAP if self._capped else _FULL_DISK):
            self._write_buffer(len(self._buffer))
        return not (self._buffer or self._lost or self._notice)

    def abandon(self) -> None:
        """Give up on the buffer, and count its bytes as lost."""
        self.total_lost += len(self._buffer)
        self._buffer.clear()

    def sync(self) -> None:
        if self._fd is not None:
            with suppress(OSError):
                os.fsync(self._fd)

    def close(self) -> None:
        if self._fd is not None:
            with suppress(OSError):
                os.close(self._fd)

    def _drop_oldest(self) -> None:
        excess = len(self._buffer) - self._max_buffered
        if excess <= 0:
            return
        del self._buffer[:excess]
        self._lost += excess
        self.total_lost += excess
        if not (self._bytes_to_cap or self._capped):
            self._capped = True
            self._notice += _CAP_NOTICE
            self.flush()

    def _write_gap_notice(self, cause: str | None) -> bool:
        """Write the notices that are due. Return True if the buffer may follow."""
        self._notice = self._notice[self._write(self._notice) :]
        if self._lost and cause and not self._notice:
            notice = f"\n[gpudeck: {self._lost:,} bytes are missing here: {cause}]\n".encode()
            written = self._write(notice)
            if written:
                self._notice = notice[written:]
                self._lost = 0
        return not (self._notice or self._lost)

    def _write_buffer(self, max_bytes: int) -> int:
        written = self._write(bytes(self._buffer[:max_bytes]))
        del self._buffer[:written]
        return written

    def _write(self, data: bytes) -> int:
        """Append as much as the disk takes, and return the number of bytes written."""
        written = 0
        with suppress(OSError):
            while written < len(data):
                if self._fd is None:
                    self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                written += os.write(self._fd, data[written:])
        self.size += written
        return written
