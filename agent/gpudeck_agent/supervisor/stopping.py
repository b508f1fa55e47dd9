"""The one way in which processes are stopped: TERM, a grace time, KILL."""

import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from gpudeck_agent.supervisor.system import Process

_COMMAND_PATIENCE_S = 60
_TO_NOWHERE = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]


class Stopper:
    def __init__(self, find: Callable[[], list[Process]], grace_s: float) -> None:
        self._find = find
        self._told: set[int] = set()
        self.began_at = time.monotonic()
        self.kill_at = self.began_at + grace_s
        # Those that run as another user, as under sudo. Waiting for them could last for ever.
        self.out_of_reach: set[int] = set()

    def terminate(self) -> int:
        """Each process hears it once, since a second TERM often means "do not save"."""
        pids = [each.pid for each in self._find() if each.pid not in self._told]
        self._told.update(pids)
        self._send(signal.SIGTERM, pids)
        self._send(signal.SIGCONT, pids)
        return len(pids)

    def step(self) -> bool:
        """Kills once the grace is over. True when none is left."""
        pids = [each.pid for each in self._find() if each.pid not in self.out_of_reach]
        if time.monotonic() >= self.kill_at:
            self._send(signal.SIGKILL, pids)
        return not pids

    def pause_s(self) -> float:
        """Until the next step: short at first, since most processes go at once."""
        now = time.monotonic()
        if now >= self.kill_at:
            return min(1.0, 0.005 + (now - self.kill_at) / 4)
        return min(0.25, 0.005 + (now - self.began_at) / 4, self.kill_at - now)

    def run(self) -> None:
        self.terminate()
        while not self.step():
            time.sleep(self.pause_s())

    def _send(self, number: int, pids: list[int]) -> None:
        for pid in pids:
            try:
                os.kill(pid, number)
            except ProcessLookupError:
                continue
            except PermissionError:
                self.out_of_reach.add(pid)


def kill_group_of_dead_child() -> None:
    """One that forks and exits again and again is in no list, but its group can be killed.

    Until the dead child is waited for, the number of that group cannot pass to a stranger.
    """
    with suppress(OSError):
        dead = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if dead and os.getsid(dead.si_pid) != os.getsid(0):
            os.killpg(os.getpgid(dead.si_pid), signal.SIGKILL)


def run_quietly(cmd: Sequence[str], env: Mapping[str, str]) -> bool:
    """Whether there was a command and it succeeded."""
    if not cmd:
        return False
    try:
        pid = os.posix_spawnp(cmd[0], list(cmd), env, file_actions=_TO_NOWHERE)
    except OSError:
        return False
    deadline = time.monotonic() + _COMMAND_PATIENCE_S
    while not (result := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    return result[1] == 0
