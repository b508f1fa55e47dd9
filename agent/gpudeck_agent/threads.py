"""How work leaves the agent's loop for other threads, and how the results come back."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread
from traceback import format_exc

from gpudeck.errors import GpudeckError

_RESTART_DELAY_S = 2
# A pipe's usual capacity. Each read allocates this much, and much more would need an mmap.
_READ_BYTES = 2**16


def log_message(text: str) -> None:
    """Write a line to the agent's log. A full disk or a closed terminal must not end the agent."""
    with suppress(OSError, ValueError):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)


def run_in_thread(work: Callable[..., object], *args: object) -> None:
    """Run `work` in a new thread, or in this one if a job has used up the user's processes."""
    try:
        Thread(target=work, args=args, daemon=True).start()
    except RuntimeError:
        work(*args)


class WakeupPipe:
    """A named pipe that wakes the loop. Supervisors write their attempts' keys; threads `post`."""

    def __init__(self, path: Path) -> None:
        with suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        self.path = str(path)
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._posted: deque[Callable[[], object]] = deque()

    def post(self, call: Callable[[], object]) -> None:
        """Have the loop make a call. Safe from any thread."""
        self._posted.append(call)
        with suppress(BlockingIOError):
            os.write(self.fd, b"\n")

    def drain(self) -> set[str]:
        """Make the posted calls, and return the keys of the attempts whose folders have changed."""
        keys = os.read(self.fd, _READ_BYTES).decode(errors="replace").split()
        while self._posted:
            self._posted.popleft()()
        return set(keys)

    def keep_running(self, work: Callable[[], object]) -> None:
        """Run `work` in a thread that restarts after a fault. A GpudeckError ends the agent."""

        def run() -> None:
            while True:
                try:
                    work()
                except GpudeckError as error:
                    self.post(partial(_raise, error))
                    return
                except Exception:
                    log_message(
                        f"A part of the agent failed, and will start again.\n{format_exc()}"
                    )
                    time.sleep(_RESTART_DELAY_S)

        Thread(target=run, daemon=True).start()


def _raise(error: Exception) -> None:
    raise error
