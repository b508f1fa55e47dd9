"""Carries a job's output from its pipe to its log, and says when there is news."""

import fcntl
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from math import inf

from gpudeck_agent.supervisor.journal import Journal
from gpudeck_agent.supervisor.log import LogWriter
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.senses import ring

# A job that is over by then is told of once, at its end.
_FIRST_NEWS_S = 0.004
_BETWEEN_NEWS_S = 0.01
_SMALL_PIPE, _LARGE_PIPE = 2**16, 2**20
_MOST_LAST_READS = 32


class Output:
    def __init__(
        self, plan: Plan, journal: Journal, log: LogWriter, pipe: int, files: Iterable[int]
    ) -> None:
        self._plan, self._journal, self._files = plan, journal, list(files)
        self._read_size = _SMALL_PIPE
        self._file_sizes = self._sizes()
        self._has_spoken = False
        self._told_size = -1
        os.set_blocking(pipe, False)
        self.pipe: int | None = pipe
        self._log = log
        self.heard_at = time.monotonic()
        self._quiet_until = self.heard_at + _FIRST_NEWS_S

    def copy(self) -> bool:
        """False when there was nothing to read."""
        try:
            data = b"" if self.pipe is None else os.read(self.pipe, self._read_size)
        except BlockingIOError:
            return False
        if not data:
            self.pipe = None
            return False
        self._heard()
        self._log.add(data)
        if len(data) == _SMALL_PIPE == self._read_size:
            self._widen()
        return True

    def drain(self) -> None:
        """Bounded, since a process beyond our reach may go on writing."""
        for _ in range(_MOST_LAST_READS):
            if not self.copy():
                return

    def tick(self) -> None:
        self._log.flush()
        self._journal.flush()
        if self._plan.shared:
            self._log.sync()
            self._journal.sync()
        if (sizes := self._sizes()) != self._file_sizes:
            self._file_sizes = sizes
            self._heard()

    def tell(self, now: float) -> float:
        """Rings if there is news and it is time. Returns when to call again."""
        if self._log.size == self._told_size:
            return inf
        if now < self._quiet_until:
            return self._quiet_until
        self._told_size, self._quiet_until = self._log.size, now + _BETWEEN_NEWS_S
        ring(self._plan.doorbell, os.path.basename(self._plan.folder))
        return inf

    def _heard(self) -> None:
        self.heard_at = time.monotonic()
        if not self._has_spoken:
            self._has_spoken = True
            self._journal.add(output_at=self.heard_at)

    def _sizes(self) -> list[int]:
        with suppress(OSError):
            return [os.fstat(fd).st_size for fd in self._files]
        return []

    def _widen(self) -> None:
        """Only for a job that fills its pipe, since a user may have few wide ones."""
        self._read_size = _LARGE_PIPE
        if self.pipe is not None and (request := getattr(fcntl, "F_SETPIPE_SZ", None)):
            with suppress(OSError):
                fcntl.fcntl(self.pipe, request, _LARGE_PIPE)
