"""Adds a job's output to its log, and never makes the job wait for the disk."""

import os
from contextlib import suppress

_MOST_HELD_BYTES = 4 * 2**20
_CAP_NOTICE = b"\n[gpudeck: the log is at its cap; its last part follows when the job ends]\n"
_FULL_DISK = "the worker could not write to its disk"
_OVER_CAP = "the log went over its cap"


class LogWriter:
    """What cannot be written yet, for a full disk or the cap, is held, and the oldest is lost."""

    def __init__(self, path: str, cap_bytes: int) -> None:
        self._path = path
        self._fd: int | None = None
        self._most_held = min(_MOST_HELD_BYTES, cap_bytes // 4)
        self._room = cap_bytes - self._most_held
        self._held = bytearray()
        self._mark = b""
        self._lost = 0
        self._capped = False
        self.lost_in_all = 0
        self.size = 0

    def add(self, data: bytes) -> None:
        if not (self._held or self._lost or self._mark) and len(data) <= self._room:
            written = self._write(data)
            self._room -= written
            self._held += data[written:]
        else:
            self._held += data
            self.flush()
        self._drop_oldest()

    def flush(self) -> None:
        if self._write_mark(_FULL_DISK if self._room else None):
            self._room -= self._write_held(self._room)

    def finish(self) -> bool:
        """False while the disk refuses."""
        if self._write_mark(_OVER_CAP if self._capped else _FULL_DISK):
            self._write_held(len(self._held))
        return not (self._held or self._lost or self._mark)

    def abandon(self) -> None:
        self.lost_in_all += len(self._held)
        self._held.clear()

    def sync(self) -> None:
        if self._fd is not None:
            with suppress(OSError):
                os.fsync(self._fd)

    def close(self) -> None:
        if self._fd is not None:
            with suppress(OSError):
                os.close(self._fd)

    def _drop_oldest(self) -> None:
        excess = len(self._held) - self._most_held
        if excess <= 0:
            return
        del self._held[:excess]
        self._lost += excess
        self.lost_in_all += excess
        if not (self._room or self._capped):
            self._capped = True
            self._mark += _CAP_NOTICE
            self.flush()

    def _write_mark(self, cause: str | None) -> bool:
        """True if nothing more must be said before the held bytes."""
        self._mark = self._mark[self._write(self._mark) :]
        if self._lost and cause and not self._mark:
            mark = f"\n[gpudeck: {self._lost:,} bytes are missing here: {cause}]\n".encode()
            if written := self._write(mark):
                self._mark, self._lost = mark[written:], 0
        return not (self._mark or self._lost)

    def _write_held(self, most: int) -> int:
        written = self._write(bytes(self._held[:most]))
        del self._held[:written]
        return written

    def _write(self, data: bytes) -> int:
        written = 0
        with suppress(OSError):
            while written < len(data):
                if self._fd is None:
                    self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                written += os.write(self._fd, data[written:])
        self.size += written
        return written
