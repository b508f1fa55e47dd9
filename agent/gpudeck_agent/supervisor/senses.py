"""How a supervisor hears of signals, and how it tells the agent of news."""

import os
import select
import signal
from contextlib import suppress
from types import FrameType

from gpudeck_agent.supervisor.system import become_subreaper

# Means "look for the stop file". Any other process ignores it, should the pid have been reused.
POKE = signal.SIGURG


class Senses:
    """Makes this process a supervisor; there is one for each."""

    def __init__(self) -> None:
        with suppress(OSError):
            os.setsid()
        self.is_subreaper = become_subreaper()
        self.terminated = False
        self._wakes, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, POKE, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, self._note)

    def wait(self, fd: int | None, timeout_s: float | None) -> tuple[bool, bytes]:
        """Whether `fd` can be read, and the numbers of the signals that came."""
        watched = [self._wakes] if fd is None else [self._wakes, fd]
        ready = select.select(watched, [], [], timeout_s)[0]
        return fd in ready, os.read(self._wakes, 4096) if self._wakes in ready else b""

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self.terminated |= number == signal.SIGTERM


def reset_signals() -> None:
    """What `nohup` or `&` made the agent ignore or block must not reach its jobs."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def ring(doorbell: str | None, key: str) -> None:
    """An agent that is away or frozen misses this, and finds the news by itself."""
    if doorbell:
        with suppress(OSError):
            fd = os.open(doorbell, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(fd, f"{key}\n".encode())
            finally:
                os.close(fd)
