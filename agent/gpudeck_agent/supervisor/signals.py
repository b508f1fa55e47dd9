"""Sends signals to a job, so that its trainers get them once and can save.

Every signal to a job's processes goes through this module; monitor.py decides when. There are two
ways in: `signal_job` sends one signal, and `GracefulStop` ends a job. Both ask
signal_targets.py which processes should get the signal.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from math import ceil, inf

from gpudeck_agent.supervisor.signal_targets import JobProcess, SignalTargets, build_tree
from gpudeck_agent.supervisor.system import (
    ProcessInfo,
    read_process,
    with_descendants,
)

Finder = Callable[[], list[ProcessInfo]]
# A wrapper ends by itself after its child, and `conda run` prints the job's output only then.
_WRAPPER_EXIT_S = 2
# For `tee` to write the last of what it has read.
_HELPER_EXIT_S = 0.3
# Once one rank exits with an error, torchrun sends SIGTERM to the others and kills them 30 s
# later, unless it is already shutting down. This signal makes it shut down: it forwards the signal
# to its ranks, which ignore it, and waits for them. An older torchrun ignores it too.
_TORCHRUN_SHUTDOWN = signal.SIGURG

# No process can handle the first two, and the third undoes the second.
_WHOLE_TREE_SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT)
_TIME_TO_FORWARD_S = 0.5


def signal_job(processes: list[ProcessInfo], name: str, *, steps_only: bool = False) -> str | None:
    """Send a signal, named without SIG, to a job. Return why not, as a sentence, if that failed.

    KILL, STOP and CONT go to every process. A signal that nothing handles goes where SIGTERM would.
    With `steps_only` it goes nowhere then, and to no shell: Slurm's warning spares a batch script.
    """
    number = signal.Signals.__members__.get(f"SIG{name}")
    if not number:
        return f"The job's host has no signal {name}."
    if not processes:
        return "The job has no process that its supervisor can reach."
    if number in _WHOLE_TREE_SIGNALS:
        count = len(processes)
        refused = send_to_pids(number, (each.pid for each in processes))
    else:
        roots = build_tree(processes)
        targets = SignalTargets(roots, number)
        if steps_only:
            handlers = (each for each in targets.receivers if each.handles(number))
            targets.receivers = [each for each in handlers if not each.is_shell]
            if not targets.receivers:
                return (
                    f"No step was running to receive the signal; use --signal=B:{name} to signal "
                    "the script."
                )
        elif not targets.has_handler:
            targets = SignalTargets(roots, signal.SIGTERM)
        count = len(targets.receivers)
        refused = send_to_targets(targets, number)
    return "The job's processes belong to another user." if len(refused) == count else None


class GracefulStop:
    """Stops a job so that its trainers can save: SIGTERM in stages, SIGKILL after the grace time.

    1. The trainers get SIGTERM (`SignalTargets` finds them). Until they have exited nothing else
       does. The shells above them are paused, so that a script can neither forward a second
       SIGTERM, nor clean up under a trainer, nor go on to its next command.
    2. The wrappers get SIGTERM, innermost first, and each may run its trap to the end.
    3. Whatever is left gets SIGTERM.

    No process gets SIGTERM from gpudeck twice, since a second one often means "do not save".
    `terminate` begins the stop, and `step` carries it on without waiting.
    """

    def __init__(self, find: Finder, grace_s: float) -> None:
        self._find = find
        self._signalled: set[int] = set()
        self._stages: Iterator[None] = iter(())
        self.began_at = time.monotonic()
        self.kill_at = self.began_at + grace_s
        # The pids that another user owns, as under sudo. Waiting for them could last for ever.
        self.unreachable: set[int] = set()

    def terminate(self, find: Finder | None = None) -> None:
        """Begin sending SIGTERM, to the usual processes or else to the ones that `find` gives."""
        self._stages = self._run_stages(find or self._find)
        next(self._stages, None)

    def step(self) -> bool:
        """Begin the next stage if due, or kill after the grace. Return True if nothing is left."""
        is_overdue = time.monotonic() >= self.kill_at
        if not is_overdue:
            next(self._stages, None)
        pids = [each.pid for each in self._find() if each.pid not in self.unreachable]
        if is_overdue:
            self.unreachable |= send_to_pids(signal.SIGKILL, pids)
        return not pids

    def pause_s(self) -> float:
        """Return the pause before the next step: short at first, as most processes exit at once."""
        now = time.monotonic()
        if now >= self.kill_at:
            return min(1.0, 0.005 + (now - self.kill_at) / 4)
        return min(0.25, 0.005 + (now - self.began_at) / 4, self.kill_at - now)

    def run(self) -> None:
        """Carry out the whole stop, and return when no process is left."""
        self.terminate()
        while not self.step():
            time.sleep(self.pause_s())

    def _run_stages(self, find: Finder) -> Iterator[None]:
        """Go through the stages, yielding whenever there is something to wait for."""
        processes = find()
        targets = SignalTargets(build_tree(processes), signal.SIGTERM)
        paused = [each.pid for each in targets.wrappers if each.can_be_paused]
        # A process that someone has stopped could not save. A shell is resumed only after its
        # SIGTERM, or it would start its next command, and run its trap only after that command.
        shells = [each.pid for each in targets.receivers if each.is_shell]
        kept_stopped = {*paused, *shells}
        send_to_pids(signal.SIGCONT, (p.pid for p in processes if p.pid not in kept_stopped))
        send_to_pids(signal.SIGSTOP, reversed(paused))
        send_to_pids(
            _TORCHRUN_SHUTDOWN, (each.pid for each in targets.wrappers if each.is_torchrun)
        )
        self.unreachable |= send_to_targets(targets, signal.SIGTERM)
        send_to_pids(signal.SIGCONT, shells)
        trainers = [*targets.receivers, *targets.forwarded_to]
        self._signalled.update(each.pid for each in trainers)
        yield from self._wait_for_handlers(trainers)

        for wrapper in targets.wrappers:
            if wrapper.pid not in paused:
                yield from self._wait_for([wrapper.process], _WRAPPER_EXIT_S)
            if _is_alive(wrapper.process):
                for root in build_tree(with_descendants(find(), [wrapper.pid])):
                    self._terminate(each.pid for each in root.without_helpers())
                yield from self._wait_for_handlers([wrapper])

        yield from self._wait_for(find(), _HELPER_EXIT_S)
        self._terminate(each.pid for each in find())

    def _terminate(self, pids: Iterable[int]) -> None:
        """Send SIGTERM to the processes that have not had one, and resume any that are paused."""
        pids = list(pids)
        self.unreachable |= send_to_pids(
            signal.SIGTERM, (pid for pid in pids if pid not in self._signalled)
        )
        self._signalled.update(pids)
        send_to_pids(signal.SIGCONT, pids)

    def _wait_for_handlers(self, signalled: list[JobProcess]) -> Iterator[None]:
        """Wait for the processes that handle SIGTERM, which may be saving."""
        return self._wait_for([each.process for each in signalled if each.handles(signal.SIGTERM)])

    def _wait_for(self, processes: list[ProcessInfo], timeout_s: float = inf) -> Iterator[None]:
        """Yield until the processes have exited or the timeout has passed."""
        deadline = time.monotonic() + timeout_s
        for each in processes:
            while each.pid not in self.unreachable and _is_alive(each):
                if time.monotonic() >= deadline:
                    return
                yield


def _is_alive(known: ProcessInfo) -> bool:
    found = read_process(known.pid)
    return found is not None and found.start_time == known.start_time and not found.zombie


def send_to_pids(number: int, pids: Iterable[int]) -> set[int]:
    """Send a signal to each process that still exists. Return the pids that other users own."""
    refused = set()
    for pid in pids:
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            continue
        except PermissionError:
            refused.add(pid)
    return refused


def send_to_targets(targets: SignalTargets, number: int) -> set[int]:
    """Send a signal to its receivers, once each. Return the pids that other users own.

    The kernel keeps one pending signal of a kind. So a process whose parent may forward the signal
    is paused for a moment, in which the parent's copy merges with ours.
    """
    paused = [each.pid for each in targets.may_get_duplicate]
    send_to_pids(signal.SIGSTOP, paused)
    if paused:
        time.sleep(0.05)  # a process that has yet to stop would take the first copy at once
    refused = send_to_pids(number, (each.pid for each in targets.receivers))
    if paused:
        time.sleep(_TIME_TO_FORWARD_S)
        send_to_pids(signal.SIGCONT, paused)
    return refused


def kill_group_of_dead_child() -> None:
    """Kill the process group of a child that has exited and is not yet reaped.

    A process that forks and exits again and again is in no process list, but its group can be
    killed. Until the dead child is reaped, that group's id cannot pass to an unrelated process.
    """
    with suppress(OSError):
        dead = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if dead and os.getsid(dead.si_pid) != os.getsid(0):
            os.killpg(os.getpgid(dead.si_pid), signal.SIGKILL)


def hang_up_on_idle_shells(processes: list[ProcessInfo]) -> None:
    """End a stopping job of which only interactive shells are left, which outlive SIGTERM.

    Until then a shell must stay, since it passes SIGHUP on to trainers that may be saving.
    """
    if all(JobProcess(each).is_interactive_shell for each in processes):
        send_to_pids(signal.SIGHUP, (each.pid for each in processes))


def torchrun_settings(grace_s: float) -> dict[str, str]:
    """Return the variables that make torchrun wait for its ranks for the whole grace time."""
    return {
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(ceil(grace_s)),
        "PET_SIGNALS_TO_HANDLE": f"SIGTERM,SIGINT,SIGHUP,SIGQUIT,{_TORCHRUN_SHUTDOWN.name}",
    }
