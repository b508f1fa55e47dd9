"""Feeds each running attempt's output to a progress reader."""

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress

from gpudeck_agent.attempt import Attempt
from gpudeck_agent.files.places import JobPlaces, Staged
from gpudeck_agent.progress import Progress, ProgressReader
from gpudeck_agent.supervisor.launch import STREAMS

_PAUSE_S = 0.25
_IDLE_PAUSE_S = 1.0
_MOST_BYTES = 2**20


class Follower:
    def __init__(self, running: Callable[[], list[Attempt]], places: JobPlaces) -> None:
        self._running, self._places = running, places
        self._outputs: dict[str, list[_Output]] = {}
        self.progress: dict[str, Progress | None] = {}

    def run(self) -> None:
        while True:
            self.step()
            time.sleep(_PAUSE_S if self._outputs else _IDLE_PAUSE_S)

    def step(self) -> None:
        known = self._outputs
        self._outputs = {a.key: known.get(a.key) or self._open(a) for a in self._running()}
        self.progress = {
            key: next(filter(None, [output.read() for output in outputs]), None)
            for key, outputs in self._outputs.items()
        }

    def _open(self, attempt: Attempt) -> list["_Output"]:
        """The log, and the job's own stdout and stderr files."""
        assignment, paths = attempt.assignment, [attempt.folder.log]
        if files := [f for f in (assignment.stderr, assignment.stdout) if f and f not in STREAMS]:
            work = self._places.work(assignment.job_key)
            private = assignment.manifest or not assignment.cwd
            cwd = f"{work}/{Staged.read(work).workdir}" if private else assignment.cwd or ""
            paths += [os.path.join(*map(os.path.expanduser, (cwd, file))) for file in files]
        return [_Output(path) for path in dict.fromkeys(paths)]


class _Output:
    def __init__(self, path: str) -> None:
        self._path, self._offset = path, 0
        self._reader = ProgressReader()
        self._fed_at = float("-inf")

    def read(self) -> Progress | None:
        with suppress(OSError):
            found = os.stat(self._path)
            if stat.S_ISREG(found.st_mode) and found.st_size != self._offset:
                self._feed(found)
        return self._reader.reading(time.monotonic())

    def _feed(self, found: os.stat_result) -> None:
        start = max(min(self._offset, found.st_size), found.st_size - _MOST_BYTES)
        with open(self._path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), found.st_size - start, start)
        # The file's time says when the last line came, unless a clock has jumped.
        age_s = min(_IDLE_PAUSE_S, max(0, time.time() - found.st_mtime))
        self._offset, self._fed_at = start + len(data), max(self._fed_at, time.monotonic() - age_s)
        self._reader.feed(data, self._fed_at)
