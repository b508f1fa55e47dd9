"""Sends signals to a job, so that its trainers get them once and can save.

Every signal to a job's processes goes through this module; monitor.py decides when. There are two
ways in: `signal_job` sends one signal, and `GracefulStop` ends a job. Both ask `SignalTargets`
which processes should get the signal, and the policy is explained there.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from math import ceil, inf

from gpudeck_agent.supervisor import system
from gpudeck_agent.supervisor.privileges import Account, call_as
from gpudeck_agent.supervisor.system import (
    ProcessInfo,
    list_processes,
    read_process,
    read_text,
    with_descendants,
)

Finder = Callable[[], list[ProcessInfo]]
_STOP_FILE_TIMEOUT_S = 5
# A wrapper ends by itself after its child, and `conda run` prints the job's output only then.
_WRAPPER_EXIT_S = 2
# For `tee` to write the last of what it has read.
_HELPER_EXIT_S = 0.3
# Once one rank exits with an error, torchrun sends SIGTERM to the others and kills them 30 s
# later, unless it is already shutting down. This signal makes it shut down: it forwards the signal
# to its ranks, which ignore it, and waits for them. An older torchrun ignores it too.
_TORCHRUN_SHUTDOWN = signal.SIGURG

_SHELLS = frozenset(("sh", "ash", "bash", "dash", "fish", "ksh", "mksh", "zsh", "csh", "tcsh"))
_LAUNCHERS = frozenset(("uv", "uvx", "mamba", "micromamba", "pixi", "timeout"))
_FILTERS = frozenset(
    ("bzip2", "gzip", "lbzip2", "lz4", "lzop", "pbzip2", "pigz", "pv", "sort", "xz", "zstd")
)
_PYTHON_LAUNCHERS = frozenset(
    (
        "accelerate",
        "accelerate-launch",
        "accelerate.commands.launch",
        "conda",
        "deepspeed",
        "deepspeed.launcher.launch",
    )
)
# These ask a job to end. A shell runs its trap only once its current command has ended too.
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# No process can handle the first two, and the third undoes the second.
_WHOLE_TREE_SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT)
_TIME_TO_FORWARD_S = 0.5


# The $0 of the shell that wraps a job in a container, by which the host finds that shell.
SCRIPT_NAME = "gpudeck"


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
        """Begin sending SIGTERM, to the processes that `find` gives if they are not the usual."""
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
        """Wait for the processes that handle SIGTERM, since those may be saving."""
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


class SignalTargets:
    """Decides which of a job's processes get a signal that is meant for its trainer.

    A job is a tree: wrappers (shells, `uv run`, `conda run`, torchrun) above the trainers, and
    helpers (DataLoader workers, resource trackers, `tee`) below or beside them. A signal to the
    whole tree kills the helpers that a trainer needs in order to save, and reaches the trainer a
    second time through each wrapper that forwards it. A signal to the first process alone often
    reaches no trainer.

    So the signal goes to the topmost processes that have a handler for it, as /proc shows:

    - What such a process has started is its own business, and gets nothing. Lightning's rank 0,
      for one, passes SIGTERM on to the other ranks.
    - Known launchers are looked through, although they have handlers. torchrun forwards to each
      rank's whole process group and accelerate to the whole tree, which kills the DataLoader
      workers, and `uv run` may forward to a shell.
    - A shell with a trap gets the signal only if nothing below it has a handler.
    - A process that has a handler but only waits for its children may or may not forward the
      signal. Both it and they get the signal; `send_to_targets` makes sure that they see it once.
    - DataLoader workers have a handler too, but it only makes them exit, so it does not count.
      Nor do the handlers of filters such as `gzip` and `sort`, which only delete temporary files.

    If nothing has a handler, or there is no /proc to say so, all but the helpers get the signal.
    """

    def __init__(self, roots: list[JobProcess], number: int) -> None:
        self._number = number
        self.receivers: list[JobProcess] = []
        # The receivers that may also get the signal from a parent.
        self.may_get_duplicate: list[JobProcess] = []
        # The ranks that get it from their rank 0 instead.
        self.forwarded_to: list[JobProcess] = []
        # The processes above the receivers, innermost first.
        self.wrappers: list[JobProcess] = []
        self.has_handler = self._search_all(roots)
        if not self.has_handler:
            self.receivers = [each for root in roots for each in root.without_helpers()]

    def _search_all(self, processes: list[JobProcess]) -> bool:
        found = [self._search(each) for each in processes]
        return any(found)

    def _search(self, process: JobProcess) -> bool:
        """Collect the receivers at or below a process, and return whether there are any."""
        if process.is_data_loader_worker:
            return False
        handles = process.handles(self._number)
        if handles and not (process.is_shell or process.is_launcher):
            self._add_trainer(process)
        elif self._search_all(process.children):
            self.wrappers.append(process)
        elif handles and process.is_shell:
            ends_job = self._number in _ENDING_SIGNALS
            self.receivers += process.without_helpers() if ends_job else [process]
        else:
            return False
        return True

    def _add_trainer(self, process: JobProcess) -> None:
        """Add a process that handles the signal, and the children that it may not forward to."""
        self.receivers.append(process)
        if process.waits_for_children:
            count = len(self.receivers)
            self._search_all(process.children)
            self.may_get_duplicate += self.receivers[count:]
            return
        ranks = [rank for rank in process.ranks() if rank.handles(self._number)]
        # Lightning forwards no other signal.
        if self._number == signal.SIGTERM:
            self.forwarded_to += ranks
        else:
            self.receivers += ranks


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


class JobProcess:
    """One process of a job, with what /proc says about the role that the process plays."""

    def __init__(self, process: ProcessInfo) -> None:
        self.process = process
        self.pid = process.pid
        self.children: list[JobProcess] = []
        lines = (line.partition(":\t") for line in self._read("status").splitlines())
        status = {name: value for name, _, value in lines}
        self._name = status.get("Name", "")
        self._threads = int(status.get("Threads", 0))
        self._caught = int(status.get("SigCgt", "0"), 16)
        self._argv = self._read("cmdline").split("\0")
        self._blocked_in = self._read("wchan")
        self._is_spawned = "--multiprocessing-fork" in self._argv
        # Only the variables that the process was started with show here, not those set later.
        environ = f"\0{self._read('environ')}"
        self._local_rank = environ.partition("\0LOCAL_RANK=")[2].partition("\0")[0]
        self._under_torchrun = "\0TORCHELASTIC_RUN_ID=" in environ

    def handles(self, number: int) -> bool:
        """Return whether the process has a handler for the signal. A filter's does not count."""
        return self._name not in _FILTERS and bool(self._caught >> (number - 1) & 1)

    @property
    def is_shell(self) -> bool:
        return os.path.basename(self._argv[0]).lstrip("-") in _SHELLS

    @property
    def is_interactive_shell(self) -> bool:
        """Whether the process is a shell that was given neither a script nor -c."""
        return self.is_shell and all(word.startswith("-") for word in filter(None, self._argv[1:]))

    @property
    def is_launcher(self) -> bool:
        arguments = (word for word in self._argv[1:] if not word.startswith("-"))
        script = os.path.basename(next(arguments, ""))
        return self._name in _LAUNCHERS or script in _PYTHON_LAUNCHERS or self.is_torchrun

    @property
    def is_torchrun(self) -> bool:
        """Whether the process runs torchrun's code, as `accelerate launch` does on several GPUs."""
        if self._under_torchrun or self._is_spawned:
            return False
        return self._name == "pt_elastic" or any(each._under_torchrun for each in self.children)

    @property
    def is_data_loader_worker(self) -> bool:
        """Whether the process is a worker of a PyTorch DataLoader.

        Older PyTorch does not name its workers, but has always given them this set of handlers.
        """
        crashes = (signal.SIGBUS, signal.SIGSEGV, signal.SIGFPE)
        has_their_handlers = all(map(self.handles, crashes)) and not self.handles(signal.SIGILL)
        return self._name == "pt_data_worker" or has_their_handlers

    @property
    def reads_a_pipe(self) -> bool:
        """Whether the process reads from a pipe, which marks a helper such as `tee`."""
        with suppress(OSError):
            return os.readlink(f"/proc/{self.pid}/fd/0").startswith("pipe:")
        return False

    @property
    def waits_for_children(self) -> bool:
        """Whether the process only waits for its children, and so is no trainer."""
        return self._blocked_in == "do_wait" or self._joins_spawned_children

    @property
    def can_be_paused(self) -> bool:
        """Whether the process's children can do without their parent for a while.

        They may need `conda run` to read their output, and torchrun to serve their key-value store.
        """
        only_waits = self._blocked_in == "do_wait" and self._threads == 1
        return self.is_shell or only_waits or self._joins_spawned_children

    def ranks(self) -> list[JobProcess]:
        """Return the other ranks that this process started as rank 0, as in Lightning's DDP."""
        if self._is_spawned:
            return []  # it set its own rank after its start, so its helpers seem to have another
        return [e for e in self.children if e._local_rank not in ("", "0", self._local_rank)]

    def without_helpers(self) -> Iterator[JobProcess]:
        """Yield this process and its descendants, less those that serve another process."""
        pending = [self]
        for each in pending:
            yield each
            pending += [c for c in each.children if not (c.is_data_loader_worker or c.reads_a_pipe)]

    @property
    def _joins_spawned_children(self) -> bool:
        """Whether the process looks like a caller of `mp.spawn`, which polls its children."""
        has_spawned = any(child._is_spawned for child in self.children)
        trains = any(child.is_data_loader_worker for child in self.children)
        return "poll" in self._blocked_in and has_spawned and not trains

    def _read(self, name: str) -> str:
        return read_text(f"/proc/{self.pid}/{name}") if system.HAS_PROC else ""


def build_tree(processes: Iterable[ProcessInfo]) -> list[JobProcess]:
    """Link a job's processes to their children, and return the roots."""
    by_pid = {each.pid: JobProcess(each) for each in processes}
    roots: list[JobProcess] = []
    for each in by_pid.values():
        parent = by_pid.get(each.process.parent)
        (parent.children if parent else roots).append(each)
    return roots


class ContainerProcesses:
    """Finds a container's processes from the host, so that they are signalled like any others.

    They need not descend from the supervisor: under Docker they belong to its daemon. The
    container's first process is gpudeck's init script (see container_runtimes.py), which is
    recognised by the stop file among its arguments. Anyone can start a process with those, so for a
    job that has an `owner` only that account's processes count.
    """

    def __init__(self, stop_file: str, owner: Account | None = None) -> None:
        self._stop_file = stop_file
        self._owner = owner
        self._init: ProcessInfo | None = None
        self._watchers: list[int] = []

    def processes(self) -> list[ProcessInfo]:
        """Return the job's processes, or none if the host cannot see or signal them."""
        table = list_processes()
        init = self._init = self._init or self._find_init(table)
        if not init or not any((e.pid, e.start_time) == (init.pid, init.start_time) for e in table):
            return []
        roots = (e.pid for e in table if e.parent == init.pid and e.pid not in self._watchers)
        return with_descendants(table, roots)

    def take_over_stop(self) -> bool:
        """Tell the init script to send no SIGTERM itself, and return whether that was done.

        The script must send SIGTERM where the host cannot see or signal the job's processes.
        """
        if self.processes():
            with suppress(OSError):
                call_as(self._owner, lambda: os.mkdir(self._stop_file), _STOP_FILE_TIMEOUT_S)
                return True
        return False

    def _find_init(self, table: list[ProcessInfo]) -> ProcessInfo | None:
        """Return the script's process that has a subshell, which watches for the stop file."""
        scripts = {each.pid: each for each in table if self._runs_script(each.pid)}
        subshells = [each for each in scripts.values() if each.parent in scripts]
        if not subshells or send_to_pids(0, [subshells[0].parent]):
            return None
        self._watchers = [subshells[0].pid]
        return scripts[subshells[0].parent]

    def _runs_script(self, pid: int) -> bool:
        if read_text(f"/proc/{pid}/cmdline").split("\0")[3:5] == [SCRIPT_NAME, self._stop_file]:
            with suppress(OSError):
                return not self._owner or os.stat(f"/proc/{pid}").st_uid == self._owner.uid
        return False
