"""An attempt's `status` file: lines of JSON, only ever added, each adding to those before it.

Whoever locks the empty file and writes its first line owns the attempt, so it starts at most
once. The lock tells that the owner lives. The later lines fit in the disk block that the first
one took, so most file systems accept them even when full.
"""

import fcntl
import json
import os
from contextlib import suppress
from typing import Any, NamedTuple

STATUS = "status"
LOG = "log"
STOP = "stop"
ENV = "env.json"
PLAN = "plan.json"


class Status(NamedTuple):
    """`*_at` are on the monotonic clock of `boot`; `clock` was its distance from the epoch."""

    boot: str | None = None
    clock: float = 0
    supervisor: int | None = None
    pid: int | None = None
    pid_born: str | None = None
    started_at: float | None = None
    spawn_ms: float | None = None
    output_at: float | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    reason: str | None = None
    detail: str | None = None
    stopped: bool = False
    note: str | None = None
    peak_ram_gb: float | None = None
    tmp_dir: str | None = None
    cgroup: str | None = None
    cleanup_cmd: list[str] | None = None
    checkpoint_dir: str | None = None
    # The orders that the supervisor takes (see control.py), and the time limit that is in force.
    accepts: list[str] | None = None
    max_wall_s: float | None = None
    # By the id of each request for a signal: None if it was sent, or else why not.
    signal_results: dict[str, str | None] | None = None
    # The traceback of an error in the supervisor itself.
    fault: str | None = None


_KNOWN = frozenset(Status._fields)


def read_status(folder: str) -> Status:
    try:
        with open(f"{folder}/{STATUS}", "rb", buffering=0) as file:
            lines = file.readall().decode(errors="replace").split("\n")[:-1]
    except FileNotFoundError:
        return Status()
    facts: dict[str, Any] = {}
    for line in lines:
        try:
            added = dict(json.loads(line))
        except (ValueError, TypeError):
            continue  # torn by a crash
        if earlier := facts.get("signal_results"):
            added["signal_results"] = earlier | (added.get("signal_results") or {})
        facts.update(added)
    return Status(**{name: facts[name] for name in facts.keys() & _KNOWN})


def stop_asked(folder: str, *, shared: bool) -> bool:
    """NFS remembers for a minute that a name was missing, but not once the folder is listed."""
    if shared:
        with suppress(OSError):
            return STOP in os.listdir(folder)
    return os.path.exists(f"{folder}/{STOP}")


class Journal:
    """The right to add to one status file."""

    def __init__(self, folder: str) -> None:
        """Raises BlockingIOError while another process has that right."""
        self._fd = os.open(f"{folder}/{STATUS}", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise
        except OSError:
            pass  # some cluster file systems have no locks; Slurm runs a job once anyway
        size = os.fstat(self._fd).st_size
        self.is_new = size == 0
        self._unwritten = b"" if self.is_new or os.pread(self._fd, 1, size - 1) == b"\n" else b"\n"

    def add(self, **facts: object) -> bool:
        """False if the disk refused; the line is then kept for the next `add` or `flush`."""
        self._unwritten += json.dumps(facts).encode() + b"\n"
        return self.flush()

    def flush(self) -> bool:
        try:
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(self._fd, self._unwritten) :]
        except OSError:
            return False
        return True

    def sync(self) -> None:
        with suppress(OSError):
            os.fsync(self._fd)

    def close(self) -> None:
        os.close(self._fd)
