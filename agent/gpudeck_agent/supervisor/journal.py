"""The files in an attempt's folder by which a supervisor and the agent talk to each other.

The supervisor reports in `status`: lines of JSON, only ever appended, each adding to those before
it. Whoever locks the empty file and writes its first line owns the attempt, so the attempt starts
at most once. The lock shows that the owner is alive. The later lines fit in the disk block that the
first one took, so most file systems accept them even when full.

The supervisor also writes the lines that describe the start to a second file, the start record,
which lies outside the folder, and locks that too. So an attempt whose status file or folder someone
has emptied or deleted does not start again, and its processes can still be found.

The agent gives its orders in files too, since files outlive the agent and reach a Slurm node. A
file with content appears whole, by a rename. The supervisor answers in `status`.

stop             asks for the job to be stopped
time-limit.json  the time limit that replaces the plan's, in seconds, or null for none
ID.signal        the name of a signal to send
ID.tunnel        a socket to connect to, as is ID.attach; see frames.py

Each side can wake the other (`wake_agent`, `CHECK_ORDERS_SIGNAL`), but only to save time: both
also read the files every second.
"""

import fcntl
import json
import os
import signal
from contextlib import suppress
from typing import Any, NamedTuple

from gpudeck_agent.supervisor.system import read_text

STATUS_FILE = "status"
LOG_FILE = "log"
STOP_FILE = "stop"
ENV_FILE = "env.json"
PLAN_FILE = "plan.json"
# An empty file that the agent may have made in advance, to become the start record.
BLANK_FILE = "blank"


# The values of `AttemptReport.accepts`.
SIGNAL_ORDER = "signal"
TIME_LIMIT_ORDER = "time_limit"
TUNNEL_ORDER = "tunnel"

_TIME_LIMIT_FILE = "time-limit.json"
_SIGNAL_SUFFIX = ".signal"


# Means "read the orders now". Any other process ignores it, should the pid have been reused.
CHECK_ORDERS_SIGNAL = signal.SIGURG


class AttemptStatus(NamedTuple):
    """The sum of the lines in a status file. The field names are the file's format.

    `*_at` are on the monotonic clock of `boot`; `clock` was that clock's distance from the epoch.
    """

    boot: str | None = None
    clock: float = 0
    supervisor: int | None = None
    pid: int | None = None
    pid_born: str | None = None
    started_at: float | None = None
    spawn_ms: float | None = None
    output_at: float | None = None
    # Whether a task of a multi-node job has printed nothing for its idle timeout.
    idle: bool = False
    ended_at: float | None = None
    exit_code: int | None = None
    reason: str | None = None
    detail: str | None = None
    stopped: bool = False
    note: str | None = None
    peak_ram_gb: float | None = None
    tmp_dir: str | None = None
    cgroup: str | None = None
    # For a job that runs as its owner: the fields of a `privileges.Account`, and any systemd scope.
    account: list[Any] | None = None
    scope: str | None = None
    slice: str | None = None
    cleanup_cmd: list[str] | None = None
    checkpoint_dir: str | None = None
    # The orders that the supervisor takes (`accepted_orders`), and the time limit that is in force.
    accepts: list[str] | None = None
    max_wall_s: float | None = None
    # By the id of each request for a signal: None if it was sent, or else why not.
    signal_results: dict[str, str | None] | None = None
    # The traceback of an error in the supervisor itself.
    fault: str | None = None

    @property
    def has_failed(self) -> bool:
        """Whether an ended job failed, as opposed to succeeding or being stopped by order."""
        return bool(self.exit_code != 0 or self.reason) and not self.stopped


_STATUS_FIELDS = frozenset(AttemptStatus._fields)


def read_status(folder: str, start_record: str | None = None) -> AttemptStatus:
    """Read a status file, passing over torn lines and the fields of later releases.

    If the file has lost the lines of the start, they are taken from the start record.
    """
    facts = _read_facts(f"{folder}/{STATUS_FILE}")
    if start_record and not (facts.get("boot") and facts.get("pid")):
        facts = _read_facts(start_record) | facts
    return AttemptStatus(**{name: facts[name] for name in facts.keys() & _STATUS_FIELDS})


def _read_facts(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb", buffering=0) as file:
            lines = file.readall().decode(errors="replace").split("\n")[:-1]
    except FileNotFoundError:
        return {}
    facts: dict[str, Any] = {}
    for line in lines:
        try:
            added = dict(json.loads(line))
        except (ValueError, TypeError):
            continue  # torn by a crash
        earlier = facts.get("signal_results")
        if earlier:
            added["signal_results"] = earlier | (added.get("signal_results") or {})
        facts.update(added)
    return facts


def is_locked(path: str) -> bool:
    """Return whether a supervisor holds the lock on a start record, and so is alive."""
    try:
        with open(path, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def drop_secrets(folder: str) -> None:
    """Delete the files in an attempt's folder that hold the job's environment."""
    for name in (ENV_FILE, PLAN_FILE):
        with suppress(OSError):
            os.unlink(f"{folder}/{name}")


def is_stop_requested(folder: str, *, shared: bool) -> bool:
    """Return whether the attempt's folder has a stop file.

    NFS remembers for a minute that a name was missing, but not once the folder is listed.
    """
    if shared:
        with suppress(OSError):
            return STOP_FILE in os.listdir(folder)
    return os.path.exists(f"{folder}/{STOP_FILE}")


class Journal:
    """An open status file, with the exclusive right to append to that file."""

    def __init__(self, folder: str) -> None:
        """Lock the status file. Raises BlockingIOError while another process has the lock."""
        self._folder = folder
        self._record_fd: int | None = None
        self._last_line = b""
        self._fd = os.open(f"{folder}/{STATUS_FILE}", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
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
        """Append a line. If the disk refuses, return False and keep the line for the next try."""
        self._last_line = json.dumps(facts).encode() + b"\n"
        self._unwritten += self._last_line
        return self.flush()

    def copy_to_start_record(self, path: str | None) -> None:
        """Repeat the last line in the start record, which the first call creates and locks.

        The record is a safeguard, so a job also runs if the disk refuses it.
        """
        if not path:
            return
        with suppress(OSError):
            if self._record_fd is None:
                with suppress(OSError):
                    os.rename(f"{self._folder}/{BLANK_FILE}", path)
                self._record_fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                with suppress(OSError):
                    fcntl.flock(self._record_fd, fcntl.LOCK_EX)
            os.write(self._record_fd, self._last_line)

    def flush(self) -> bool:
        """Write the lines that the disk refused before, and return whether none is left."""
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
        if self._record_fd is not None:
            os.close(self._record_fd)


def accepted_orders(*, in_slurm: bool) -> list[str]:
    """Return the orders that a supervisor takes.

    Only an administrator can extend a Slurm job, and no socket reaches a Slurm node.
    """
    return [SIGNAL_ORDER] if in_slurm else [SIGNAL_ORDER, TIME_LIMIT_ORDER, TUNNEL_ORDER]


def write_time_limit(folder: str, max_wall_s: float | None) -> None:
    """Order a new time limit, or none."""
    _write_atomically(f"{folder}/{_TIME_LIMIT_FILE}", json.dumps(max_wall_s))


def read_time_limit(folder: str, default: float | None) -> float | None:
    """Return the time limit that was last ordered, or `default` if none was."""
    text = read_text(f"{folder}/{_TIME_LIMIT_FILE}")
    try:
        ordered: float | None = json.loads(text) if text else default
    except ValueError:
        return default
    return ordered


def request_signal(folder: str, request_id: str, name: str) -> None:
    """Order a signal, named without SIG. The outcome appears in `signal_results`."""
    _write_atomically(f"{folder}/{request_id}{_SIGNAL_SUFFIX}", name)


def withdraw_signal(folder: str, request_id: str) -> None:
    """Remove a request for a signal, once it is answered or given up."""
    with suppress(OSError):
        os.unlink(f"{folder}/{request_id}{_SIGNAL_SUFFIX}")


def list_orders(folder: str) -> list[str]:
    """Return the names in an attempt's folder, among which are the requests that have an id."""
    with suppress(OSError):
        return os.listdir(folder)
    return []


def requested_signals(folder: str, orders: list[str]) -> list[tuple[str, str]]:
    """Return the id and signal name of each open request among the orders, oldest first."""
    with suppress(OSError):
        names = [name for name in orders if name.endswith(_SIGNAL_SUFFIX)]
        names.sort(key=lambda name: os.stat(f"{folder}/{name}").st_mtime_ns)
        found = (
            (name.removesuffix(_SIGNAL_SUFFIX), read_text(f"{folder}/{name}")) for name in names
        )
        return [(request_id, signal) for request_id, signal in found if signal]
    return []


def _write_atomically(path: str, text: str) -> None:
    with open(f"{path}.new", "wb") as file:
        file.write(text.encode())
    os.rename(f"{path}.new", path)


def wake_agent(wakeup_pipe: str | None, key: str) -> None:
    """Tell the agent that an attempt's folder has changed.

    An agent that is away or frozen misses this, and finds the change by itself.
    """
    if wakeup_pipe:
        with suppress(OSError):
            fd = os.open(wakeup_pipe, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(fd, f"{key}\n".encode())
            finally:
                os.close(fd)
