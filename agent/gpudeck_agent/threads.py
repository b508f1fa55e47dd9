"""How work leaves the agent's loop, and how its results come back."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread


def say(text: str) -> None:
    """A full disk or a closed terminal must not end the agent."""
    with suppress(OSError, ValueError):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)


def aside(work: Callable[..., object], *args: object) -> None:
    Thread(target=work, args=args, daemon=True).start()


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

    def vital(self, work: Callable[[], object]) -> None:
        """Starts a thread that the agent cannot do without: its failure is raised in the loop."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self.post(_raiser(error))

        aside(run)


def _raiser(error: Exception) -> Callable[[], None]:
    def fail() -> None:
        raise error

    return fail
