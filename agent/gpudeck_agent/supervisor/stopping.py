"""Stops a job so that its trainers can save: SIGTERM in stages, and SIGKILL after the grace time.

1. The trainers get SIGTERM (targets.py says which processes those are). Until they have exited
   nothing else does. The shells above them are paused, so that a script can neither forward a
   second SIGTERM, nor clean up under a trainer, nor go on to its next command.
2. The wrappers get SIGTERM, innermost first, and each may run its trap to the end.
3. Whatever is left gets SIGTERM.

No process gets SIGTERM from us twice, since a second one often means "do not save".
"""

import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from math import ceil, inf

from gpudeck_agent.supervisor.system import Process, family, process
from gpudeck_agent.supervisor.targets import JobProcess, Targets, build_tree, deliver, send

Finder = Callable[[], list[Process]]

_COMMAND_PATIENCE_S = 60
_TO_NOWHERE = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]
# A wrapper ends by itself after its child, and `conda run` prints the job's output only then.
_WRAPPER_EXIT_S = 2
# For `tee` to write the last of what it has read.
_HELPER_EXIT_S = 0.3
# Once one rank exits with an error, torchrun sends SIGTERM to the others and kills them 30 s
# later, unless it is already shutting down. This signal makes it shut down: it forwards the signal
# to its ranks, which ignore it, and waits for them. An older torchrun ignores it too.
_TORCHRUN_SHUTDOWN = signal.SIGURG


def torchrun_settings(grace_s: float) -> dict[str, str]:
    """Return the variables that make torchrun wait for its ranks for the whole grace time."""
    return {
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(ceil(grace_s)),
        "PET_SIGNALS_TO_HANDLE": f"SIGTERM,SIGINT,SIGHUP,SIGQUIT,{_TORCHRUN_SHUTDOWN.name}",
    }


class Stopper:
    """One stop of one job. `terminate` begins it, and `step` carries it on without waiting."""

    def __init__(self, find: Finder, grace_s: float) -> None:
        self._find = find
        self._told: set[int] = set()
        self._stages: Iterator[None] = iter(())
        self.began_at = time.monotonic()
        self.kill_at = self.began_at + grace_s
        # Those that run as another user, as under sudo. Waiting for them could last for ever.
        self.out_of_reach: set[int] = set()

    def terminate(self, find: Finder | None = None) -> None:
        """Begin sending SIGTERM, to the processes that `find` gives if they are not the usual."""
        self._stages = self._run_stages(find or self._find)
        next(self._stages, None)

    def step(self) -> bool:
        """Begin the next stage if it is due, or kill after the grace. True when none is left."""
        is_overdue = time.monotonic() >= self.kill_at
        if not is_overdue:
            next(self._stages, None)
        pids = [each.pid for each in self._find() if each.pid not in self.out_of_reach]
        if is_overdue:
            self.out_of_reach |= send(signal.SIGKILL, pids)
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

    def _run_stages(self, find: Finder) -> Iterator[None]:
        """Go through the stages, yielding whenever there is something to wait for."""
        processes = find()
        targets = Targets(build_tree(processes), signal.SIGTERM)
        paused = [each.pid for each in targets.wrappers if each.can_be_paused]
        # A process that someone has stopped could not save.
        send(signal.SIGCONT, (each.pid for each in processes if each.pid not in paused))
        send(signal.SIGSTOP, reversed(paused))
        send(_TORCHRUN_SHUTDOWN, (each.pid for each in targets.wrappers if each.is_torchrun))
        self.out_of_reach |= deliver(targets, signal.SIGTERM)
        trainers = [*targets.receivers, *targets.forwarded_to]
        self._told.update(each.pid for each in trainers)
        yield from self._wait_for_handlers(trainers)

        for wrapper in targets.wrappers:
            if wrapper.pid not in paused:
                yield from self._wait_for([wrapper.process], _WRAPPER_EXIT_S)
            if _is_alive(wrapper.process):
                for root in build_tree(family(find(), [wrapper.pid])):
                    self._terminate(each.pid for each in root.without_helpers())
                yield from self._wait_for_handlers([wrapper])

        yield from self._wait_for(find(), _HELPER_EXIT_S)
        self._terminate(each.pid for each in find())

    def _terminate(self, pids: Iterable[int]) -> None:
        pids = list(pids)
        self.out_of_reach |= send(signal.SIGTERM, (pid for pid in pids if pid not in self._told))
        self._told.update(pids)
        send(signal.SIGCONT, pids)

    def _wait_for_handlers(self, told: list[JobProcess]) -> Iterator[None]:
        return self._wait_for([each.process for each in told if each.handles(signal.SIGTERM)])

    def _wait_for(self, processes: list[Process], timeout_s: float = inf) -> Iterator[None]:
        deadline = time.monotonic() + timeout_s
        for each in processes:
            while each.pid not in self.out_of_reach and _is_alive(each):
                if time.monotonic() >= deadline:
                    return
                yield


def _is_alive(known: Process) -> bool:
    found = process(known.pid)
    return found is not None and found.born == known.born and not found.zombie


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
