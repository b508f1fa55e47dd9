"""Which process serves a role, as the kernel sees it.

A POSIX lock dies with its process, is not inherited, and names its holder. So unlike a pid file
it is never stale, and a process that it names is safe to signal.
"""

import fcntl
import os
import signal
import struct
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpudeck.errors import GpudeckError

# The fields of `struct flock` stand in another order on macOS and the BSDs.
_LAYOUT, _KIND, _PID = ("hhqqi4x", 0, 4) if sys.platform == "linux" else ("qqihh8x", 3, 2)
_GRACE_S = 15


@dataclass(frozen=True)
class Claim:
    path: Path

    def take(self, *, shared: bool = False) -> bool:
        """Holds it until this process ends. The holder must not open the file again."""
        file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(file)
            return False
        return True

    def holder(self) -> int | None:
        question = [0] * 5
        question[_KIND] = fcntl.F_WRLCK
        try:
            with self.path.open("rb") as file:
                answer = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack(_LAYOUT, *question))
        except (FileNotFoundError, NotADirectoryError):
            return None
        fields = struct.unpack(_LAYOUT, answer)
        return None if fields[_KIND] == fcntl.F_UNLCK else int(fields[_PID])

    def stop_holder(self) -> bool:
        """Whether there was one."""
        stopped = False
        while (pid := self.holder()) is not None:
            if pid <= 0:
                raise GpudeckError(
                    f"A process in another container or on another host holds {self.path}; "
                    "stop it there."
                )
            if not (self._signal(pid, signal.SIGTERM) or self._signal(pid, signal.SIGKILL)):
                raise GpudeckError(f"Process {pid} does not end; check the disk that it uses.")
            stopped = True
        return stopped

    def _signal(self, pid: int, number: int) -> bool:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
        deadline = time.monotonic() + _GRACE_S
        while self.holder() == pid and time.monotonic() < deadline:
            time.sleep(0.02)
        return self.holder() != pid
