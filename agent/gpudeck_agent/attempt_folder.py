"""One attempt's folder, which the agent and supervisor of every later release must be able to read.

attempt.json  the format, the boot id and the assignment, without its environment
env.json      that environment, until the supervisor has it
plan.json     for a supervisor on another machine, which removes it
log           the job's output, only ever appended to

supervisor/journal.py describes the rest: `status`, the files that carry the agent's orders, and
the start record, which is ../../started/KEY.
"""

import json
import os
import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal, Self

import pydantic_core

from gpudeck.models.agent import Assignment
from gpudeck.models.base import Message
from gpudeck_agent.supervisor.journal import (
    BLANK_FILE,
    ENV_FILE,
    LOG_FILE,
    PLAN_FILE,
    STATUS_FILE,
    STOP_FILE,
    AttemptStatus,
    Journal,
    drop_secrets,
    read_status,
    read_time_limit,
)
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.system import remove_tree

_RECORD_FILE = "attempt.json"
# Folders on their way in or out have this before their name, and hold no attempt.
HIDDEN_PREFIX = "."
ATTEMPT_KEY = re.compile(r"([0-9]{1,15})\.([0-9]{1,9})\.[0-9a-f]{1,32}")


def start_records(parent: Path) -> str:
    """Return the folder of the start records, given that of the attempts' folders."""
    return f"{os.path.dirname(parent)}/started"


def make_blank_folder(parent: Path) -> str:
    """Make a hidden folder with an attempt's files, all empty, and return its path."""
    path = f"{parent}/{HIDDEN_PREFIX}blank-{os.urandom(8).hex()}"
    os.mkdir(path, 0o700)
    _create_blank_files(path)
    return path


def _create_blank_files(folder: str, *, replace: bool = False) -> None:
    """Put an attempt's empty files in a folder, or else delete the folder and raise OSError."""
    try:
        if replace:
            delete_files(folder)
        for name in (_RECORD_FILE, STATUS_FILE, BLANK_FILE):
            _write(f"{folder}/{name}", b"")
    except OSError:
        remove_tree(folder)
        raise


def delete_files(folder: str) -> None:
    """Empty a folder that should hold only files. Raises OSError."""
    for name in os.listdir(folder):
        os.unlink(f"{folder}/{name}")


class StoredAssignment(Message):
    """The content of attempt.json."""

    format: Literal[1] = 1
    boot: str
    assignment: Assignment


class AttemptFolder:
    """The agent's access to the files of one attempt.

    Paths are plain strings, since pathlib would cost more than the system calls.
    """

    def __init__(self, parent: Path, key: str) -> None:
        self.key = key
        self.path = f"{parent}/{key}"
        self.log = f"{self.path}/{LOG_FILE}"
        self.start_record = f"{start_records(parent)}/{key}"
        self._hidden = f"{parent}/{HIDDEN_PREFIX}{key}"

    @classmethod
    def create(
        cls, parent: Path, assignment: Assignment, boot: str, blank: str | None = None
    ) -> Self:
        """Create the folder for an assignment. The folder appears whole or not at all.

        `blank` is a folder from `make_blank_folder`, which is then used instead of a new one.
        """
        folder = cls(parent, assignment.key)
        record = StoredAssignment(boot=boot, assignment=assignment)
        text = record.model_dump_json(exclude={"assignment": {"env"}})
        draft = blank or folder._hidden
        if not blank:
            with suppress(FileExistsError):
                os.mkdir(draft, 0o700)
        _write(f"{draft}/{_RECORD_FILE}", text.encode(), truncate=not blank)
        if assignment.env:
            _write(f"{draft}/{ENV_FILE}", pydantic_core.to_json(assignment.env))
        os.rename(draft, folder.path)
        return folder

    def record(self) -> StoredAssignment:
        """Read the assignment back, with its current time limit. Raises OSError or ValueError."""
        record = StoredAssignment.model_validate_json(Path(self.path, _RECORD_FILE).read_bytes())
        with suppress(FileNotFoundError):
            record.assignment.env = json.loads(Path(self.path, ENV_FILE).read_bytes())
        record.assignment.max_wall_s = read_time_limit(self.path, record.assignment.max_wall_s)
        return record

    def status(self) -> AttemptStatus:
        return read_status(self.path, self.start_record)

    def log_size(self) -> int:
        """Return the log's size, which is 0 until the job has printed something."""
        try:
            # On NFS only opening a file brings its size up to date.
            with open(self.log, "rb", buffering=0) as file:
                return os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            return 0

    def read_log(self, offset: int, max_bytes: int) -> bytes:
        """Return part of the log, or no bytes if there is no log."""
        try:
            with open(self.log, "rb", buffering=0) as file:
                return os.pread(file.fileno(), max_bytes, offset)
        except FileNotFoundError:
            return b""

    def empty_log(self) -> None:
        """Free the log's disk space."""
        with suppress(OSError):
            os.truncate(self.log, 0)

    def write_end(self, status: AttemptStatus) -> None:
        """Record an end that no supervisor wrote.

        If the disk refuses, the same end is found again later.
        """
        with suppress(OSError), closing(Journal(self.path)) as journal:
            journal.add(**status._asdict())
        drop_secrets(self.path)

    def write_plan(self, plan: Plan) -> None:
        _write(f"{self.path}/{PLAN_FILE}", plan.encode())

    def request_stop(self) -> None:
        _write(f"{self.path}/{STOP_FILE}", b"")

    def is_stop_requested(self) -> bool:
        return os.path.exists(f"{self.path}/{STOP_FILE}")

    def hide(self) -> str:
        """Rename the folder to a name that no attempt has, and return the path to delete.

        A half-deleted folder must never pass for an attempt that is yet to start.
        """
        with suppress(FileNotFoundError):
            os.unlink(self.start_record)
        os.rename(self.path, self._hidden)
        return self._hidden

    def make_blank(self) -> str:
        """Turn a forgotten attempt's folder into one as from `make_blank_folder`; return its path.

        That costs less than deleting one folder and making another. No job uses this folder, and
        its files are replaced, so a supervisor that still has one open cannot reach the new ones.
        """
        path = self.hide()
        _create_blank_files(path, replace=True)
        return path

    def drop_files_of_earlier_attempt(self) -> None:
        """Empty a reused folder in which a power cut has brought back another attempt's files.

        A file system without a journal may store the folder's new name before its new content.
        """
        with suppress(OSError, ValueError):
            if self.record().assignment.key != self.key:
                delete_files(self.path)


def _write(path: str, data: bytes, *, truncate: bool = True) -> None:
    # ext4 writes a file that was truncated to the disk as soon as it is closed.
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if truncate else 0), 0o600)
    try:
        while data:
            data = data[os.write(fd, data) :]
    finally:
        os.close(fd)
