"""Finds the processes in a job's container from the host, so that they are stopped like any others.

They need not descend from the supervisor: under Docker they belong to its daemon. The container's
first process is gpudeck's own script (executors/containers/inside.py), which is known by the stop
file among its arguments.
"""

import os
from contextlib import suppress

from gpudeck_agent.supervisor.system import Process, family, processes, read_text
from gpudeck_agent.supervisor.targets import send

SCRIPT_NAME = "gpudeck"


class Container:
    def __init__(self, stop_file: str) -> None:
        self._stop_file = stop_file
        self._init: Process | None = None
        self._watchers: list[int] = []

    def processes(self) -> list[Process]:
        """Return the job's processes, or none if the host cannot see or signal them."""
        table = processes()
        init = self._init = self._init or self._find_init(table)
        if not init or not any((e.pid, e.born) == (init.pid, init.born) for e in table):
            return []
        roots = (e.pid for e in table if e.parent == init.pid and e.pid not in self._watchers)
        return family(table, roots)

    def take_over_stop(self) -> bool:
        """Tell the script to send no SIGTERM itself. Return False if it must, or was not told."""
        if self.processes():
            with suppress(OSError):
                os.mkdir(self._stop_file)
                return True
        return False

    def _find_init(self, table: list[Process]) -> Process | None:
        """Return the script's process that has a subshell, which watches for the stop file."""
        scripts = {each.pid: each for each in table if self._runs_script(each.pid)}
        subshells = [each for each in scripts.values() if each.parent in scripts]
        if not subshells or send(0, [subshells[0].parent]):
            return None
        self._watchers = [subshells[0].pid]
        return scripts[subshells[0].parent]

    def _runs_script(self, pid: int) -> bool:
        return read_text(f"/proc/{pid}/cmdline").split("\0")[3:5] == [SCRIPT_NAME, self._stop_file]
