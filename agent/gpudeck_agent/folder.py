"""One attempt's folder. The agent and the supervisor of any later release must be able to read it.

attempt.json  the format, the boot id and the assignment, without its environment
env.json      that environment, until the supervisor has it
plan.json     for a supervisor on another machine, which removes it
status        see supervisor/journal.py
log           only ever added to
stop          asks the supervisor to stop the job

supervisor/control.py describes the files for a new time limit and for signals.
"""

import json
import os
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal, Self

from gpudeck.models.agent import Assignment
from gpudeck.models.base import Message
from gpudeck_agent.supervisor.control import read_time_limit
from gpudeck_agent.supervisor.journal import ENV, LOG, PLAN, STOP, Journal, Status, read_status
from gpudeck_agent.supervisor.plan import Plan

RECORD = "attempt.json"
# Folders on their way in or out have this before their name, and hold no attempt.
HIDDEN = "."


class Record(Message):
    format: Literal[1] = 1
    boot: str
    assignment: Assignment


class AttemptFolder:
    """Paths are plain strings, since pathlib would cost more than the system calls."""

    def __init__(self, spool: Path, key: str) -> None:
        self.key = key
        self.path = f"{spool}/{key}"
        self.log = f"{self.path}/{LOG}"
        self._hidden = f"{spool}/{HIDDEN}{key}"

    @classmethod
    def create(cls, spool: Path, assignment: Assignment, boot: str) -> Self:
        """The folder appears whole or not at all."""
        folder = cls(spool, assignment.key)
        record = Record(boot=boot, assignment=assignment)
        text = record.model_dump_json(exclude={"assignment": {"env"}})
        with suppress(FileExistsError):
            os.mkdir(folder._hidden, 0o700)
        _write(f"{folder._hidden}/{RECORD}", text.encode())
        if assignment.env:
            _write(f"{folder._hidden}/{ENV}", json.dumps(assignment.env).encode())
        os.rename(folder._hidden, folder.path)
        return folder

    def record(self) -> Record:
        """Raises OSError or ValueError for one that cannot be read."""
        record = Record.model_validate_json(Path(self.path, RECORD).read_bytes())
        with suppress(FileNotFoundError):
            record.assignment.env = json.loads(Path(self.path, ENV).read_bytes())
        record.assignment.max_wall_s = read_time_limit(self.path, record.assignment.max_wall_s)
        return record

    def status(self) -> Status:
        return read_status(self.path)

    def log_size(self) -> int:
        try:
            # On NFS only opening a file brings its size up to date.
            with open(self.log, "rb", buffering=0) as file:
                return os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            return 0

    def read_log(self, offset: int, most: int) -> bytes:
        try:
            with open(self.log, "rb", buffering=0) as file:
                return os.pread(file.fileno(), most, offset)
        except FileNotFoundError:
            return b""

    def empty_log(self) -> None:
        with suppress(OSError):
            os.truncate(self.log, 0)

    def write_end(self, status: Status) -> None:
        """In a supervisor's place. If the disk refuses, the same end is found again later."""
        with suppress(OSError), closing(Journal(self.path)) as journal:
            journal.add(**status._asdict())
        self.drop_secrets()

    def write_plan(self, plan: Plan) -> None:
        _write(f"{self.path}/{PLAN}", plan.encode())

    def ask_to_stop(self) -> None:
        _write(f"{self.path}/{STOP}", b"")

    def stop_asked(self) -> bool:
        return os.path.exists(f"{self.path}/{STOP}")

    def drop_secrets(self) -> None:
        for name in (ENV, PLAN):
            with suppress(OSError):
                os.unlink(f"{self.path}/{name}")

    def retire(self) -> str:
        """The path to delete. Half a folder must never pass for an attempt yet to start."""
        os.rename(self.path, self._hidden)
        return self._hidden


def _write(path: str, data: bytes) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        while data:
            data = data[os.write(fd, data) :]
    finally:
        os.close(fd)
