"""Keeps the staged files within `max_staged_gb`, and keeps them from filling the broker's disk."""

import errno
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path

from gpudeck.errors import Refused
from gpudeck.units import GIB, format_size

# What even an empty file counts for, so that there is a limit to the number of files too.
FILE_BYTES = 4096

# Left free for the database and the logs: a share of the disk, up to a fixed size.
_RESERVE_SHARE = 0.02
_MAX_RESERVE_BYTES = GIB
_RECOUNT_AFTER_S = 10


class StagingSpace:
    """Counts the bytes of the stored blobs and of the uploads in progress, from any thread.

    The folder is measured at the first upload, and again before a refusal, since files may have
    been deleted meanwhile. In between, uploads are added to the count.
    """

    def __init__(self, folder: Path, limit_bytes: Callable[[], float]) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._lock = threading.Lock()
        self._stored = inf
        self._incoming = 0
        self._measured_at = -inf

    def reserve(self, size: int) -> None:
        """Count bytes that an upload is about to write.

        Raises Refused if they would pass the limit, and OSError if the disk is nearly full.
        """
        disk = shutil.disk_usage(self._folder)
        if disk.free - size < min(_MAX_RESERVE_BYTES, disk.total * _RESERVE_SHARE):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        limit = self._limit_bytes()
        with self._lock:
            is_stale = time.monotonic() > self._measured_at + _RECOUNT_AFTER_S
            if is_stale and self._stored + self._incoming + size > limit:
                self._measure()
            if self._stored + self._incoming + size > limit:
                raise Refused(
                    f"The broker keeps at most {format_size(limit / GIB)} of staged files, and "
                    "has no room for these. Send less, or have an admin raise max_staged_gb or "
                    "lower keep_files_s in its config.",
                    413,
                )
            self._incoming += size

    def release(self, size: int, *, is_stored: bool) -> None:
        """Stop counting an ended upload, or count its bytes as a stored blob."""
        with self._lock:
            self._incoming -= size
            self._stored += size if is_stored else 0

    def note_deletion(self) -> None:
        """Have the folder measured again before the next refusal."""
        self._measured_at = -inf

    def _measure(self) -> None:
        total = 0
        for path in self._folder.glob("??/*"):
            with suppress(FileNotFoundError):
                total += FILE_BYTES + path.stat().st_size
        self._stored = total
        self._measured_at = time.monotonic()
