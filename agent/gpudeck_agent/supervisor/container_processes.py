"""Finds the processes of a job that runs in a container, from outside that container."""

import os
from contextlib import suppress

from gpudeck_agent.supervisor.privileges import Account, call_as
from gpudeck_agent.supervisor.signals import send_to_pids
from gpudeck_agent.supervisor.system import (
    ProcessInfo,
    list_processes,
    read_text,
    with_descendants,
)

_STOP_FILE_TIMEOUT_S = 5
# The $0 of the shell that wraps a job in a container, by which the host finds that shell.
SCRIPT_NAME = "gpudeck"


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
