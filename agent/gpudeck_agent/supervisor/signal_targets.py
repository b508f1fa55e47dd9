"""Finds which of a job's processes should get a signal that is meant for its trainer.

`JobProcess` tells from /proc what role one process plays, and `SignalTargets` has the policy.
signals.py does the sending.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gpudeck_agent.supervisor import system
from gpudeck_agent.supervisor.system import (
    ProcessInfo,
    read_text,
)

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
        has_trap = handles and process.is_shell
        if handles and not (process.is_shell or process.is_launcher):
            self._add_trainer(process)
        elif self._search_all(process.started_children if has_trap else process.children):
            self.wrappers.append(process)
        elif has_trap:
            ends_job = self._number in _ENDING_SIGNALS
            self.receivers += process.without_helpers() if ends_job else [process]
        else:
            return False
        return True

    def _add_trainer(self, process: JobProcess) -> None:
        """Add a process that handles the signal, and any children that would otherwise miss it."""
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


class JobProcess:
    """One process of a job, with what /proc says about the role that the process plays."""

    def __init__(self, process: ProcessInfo) -> None:
        self.process = process
        self.pid = process.pid
        self.children: list[JobProcess] = []
        # Read before the handlers, so that a new program is never paired with the old one's.
        self._argv = self._read("cmdline").split("\0")
        lines = (line.partition(":\t") for line in self._read("status").splitlines())
        status = {name: value for name, _, value in lines}
        self._name = status.get("Name", "")
        self._is_asleep = status.get("State", "").startswith("S")
        self._threads = int(status.get("Threads", 0))
        self._caught = int(status.get("SigCgt", "0"), 16)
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
    def started_children(self) -> list[JobProcess]:
        """The children, without any that is still a copy of this shell, about to run a command.

        Such a copy shows its parent's handlers for a moment, but would drop the signal.
        """
        return [
            child
            for child in self.children
            if child._is_asleep or child.children or child._argv not in (self._argv, [""])
        ]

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
        """Yield this process and its descendants, without the helpers of another process."""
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
