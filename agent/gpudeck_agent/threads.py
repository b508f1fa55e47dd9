"""How work leaves the agent's loop, and how its results come back."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread

from gpudeck.errors import GpudeckError

_AFTER_A_FAULT_S = 2


def say(text: str) -> None:
    """A full disk or a closed terminal must not end the agent."""
    with suppress(OSError, ValueError):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)


def aside(work: Callable[..., object], *args: object) -> None:
    """Where a job has used up the user's processes, the caller must do the work itself."""
    try:
        Thread(target=work, args=args, daemon=True).start()
    except RuntimeError:
        work(*args)


class Doorbell:
    """A named pipe that wakes the loop. Supervisors write their keys to it; threads `post`."""

    def __init__(self, path: Path) -> None:
        with suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        self.path = str(path)
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._posted: deque[Callable[[], object]] = deque()

    def post(self, call: Callable[[], object]) -> None:
        """Has the loop make this call."""
        self._posted.append(call)
        with suppress(BlockingIOError):
            os.write(self.fd, b"\n")

    def answer(self) -> set[str]:
        """Makes the posted calls, and returns the keys of the attempts that have news."""
        keys = os.read(self.fd, 2**20).decode(errors="replace").split()
        while self._posted:
            self._posted.popleft()()
        return set(keys)

    def keep_running(self, work: Callable[[], object]) -> None:
        """In a thread that starts again after a fault. A GpudeckError ends the agent instead."""

        def run() -> None:
            while True:
                try:
                    work()
                except GpudeckError as error:
                    self.post(partial(_raise, error))
                    return
                except Exception:
                    from traceback import format_exc

                    say(f"A part of the agent failed, and will start again.\n{format_exc()}")
                    time.sleep(_AFTER_A_FAULT_S)

        Thread(target=run, daemon=True).start()


def _raise(error: Exception) -> None:
    raise error
