"""Tells which local broker and agent are running, from their locks and the broker's address.

`fleet add` imports this module on a host before any library is installed there, so it must import
nothing that needs one.
"""

import fcntl
import json
import os
import signal
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from gpudeck.config import ConfigFile
from gpudeck.connection import local_url
from gpudeck.errors import GpudeckError
from gpudeck.home import Home, private_folder

Daemon = Literal["broker", "agent"]
DAEMONS: tuple[Daemon, ...] = ("broker", "agent")

# The fields of `struct flock` stand in another order on macOS and the BSDs.
if sys.platform == "linux":
    _FLOCK_FORMAT = "hhqqi4x"
    _TYPE_FIELD = 0
    _PID_FIELD = 4
else:
    _FLOCK_FORMAT = "qqihh8x"
    _TYPE_FIELD = 3
    _PID_FIELD = 2
_STOP_TIMEOUT_S = 15
_ADDRESS_TIMEOUT_S = 15
_MAX_LOG_BYTES = 10 * 2**20


@dataclass(frozen=True)
class ProcessLock:
    """A lock file that tells which process fills a role.

    A POSIX lock dies with its process, is not inherited, and names its holder. So unlike a pid
    file it is never stale, and the process that it names is safe to signal.
    """

    path: Path

    def acquire(self, *, shared: bool = False) -> bool:
        """Try to take the lock until this process ends, and return whether that worked.

        The holder must not open the file again: closing any descriptor of it releases the lock.
        """
        file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(file)
            return False
        return True

    def holder(self) -> int | None:
        """Return the pid of the process that holds the lock, or None if the lock is free."""
        query = [0] * 5
        query[_TYPE_FIELD] = fcntl.F_WRLCK
        try:
            with self.path.open("rb") as file:
                answer = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack(_FLOCK_FORMAT, *query))
        except (FileNotFoundError, NotADirectoryError):
            return None
        fields = struct.unpack(_FLOCK_FORMAT, answer)
        return None if fields[_TYPE_FIELD] == fcntl.F_UNLCK else int(fields[_PID_FIELD])

    def stop_holder(self) -> bool:
        """Stop every holder, with SIGTERM and then SIGKILL, and return whether there was one."""
        stopped = False
        while (pid := self.holder()) is not None:
            if pid <= 0:
                raise GpudeckError(
                    f"A process in another container or on another host holds {self.path}; "
                    "stop it there."
                )
            has_ended = self._signal_and_wait(pid, signal.SIGTERM)
            if not has_ended and not self._signal_and_wait(pid, signal.SIGKILL):
                raise GpudeckError(
                    f"Process {pid} does not exit; check whether the disk that it uses has hung."
                )
            stopped = True
        return stopped

    def _signal_and_wait(self, pid: int, number: int) -> bool:
        """Send a signal, and return whether the process let go of the lock in time."""
        with suppress(ProcessLookupError):
            os.kill(pid, number)
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while self.holder() == pid and time.monotonic() < deadline:
            time.sleep(0.02)
        return self.holder() != pid


def local_dir(home: Home) -> Path:
    """Return the folder of the background processes' locks, logs and saved flags."""
    return home.state_dir / "local"


def daemon_lock(home: Home, role: Daemon) -> ProcessLock:
    """Return the lock that the background broker or agent holds while it runs."""
    return ProcessLock(local_dir(home) / f"{role}.lock")


def log_file(home: Home, role: Daemon) -> Path:
    return local_dir(home) / f"{role}.log"


def rotate_log(path: Path) -> None:
    """Move a daemon's log aside before a start, if the log has grown large."""
    if path.exists() and path.stat().st_size > _MAX_LOG_BYTES:
        path.replace(path.with_suffix(".log.old"))


@contextmanager
def setup_lock(home: Home) -> Iterator[None]:
    """Let one command at a time start or stop daemons. The others wait, and find the work done."""
    with (private_folder(local_dir(home)) / "setup.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def broker_is_running(home: Home) -> bool:
    """Return whether any broker uses this home: in the background, as a service or by hand."""
    return _is_locked(home.broker_dir / "lock")


def agent_is_running(home: Home, name: str) -> bool:
    """Return whether any agent of this name uses this home."""
    return _is_locked(home.state_dir / "agents" / name / "lock")


def wait_for_broker_address(home: Home, pid: int | None) -> None:
    """Wait a while for a broker that another command started, which may not be listening yet.

    The address file must name `pid` or, if the broker's pid is not known, any live process.
    """
    deadline = time.monotonic() + _ADDRESS_TIMEOUT_S
    while time.monotonic() < deadline:
        written_pid = broker_pid(home)
        is_current = written_pid == pid if pid else _is_alive(written_pid)
        if is_current:
            return
        time.sleep(0.05)


def broker_pid(home: Home) -> int | None:
    """Return the pid that the last broker to start wrote into its address file."""
    pid = read_json_object(home.address_file).get("pid")
    return pid if isinstance(pid, int) and pid > 0 else None


def last_broker_port(home: Home) -> int | None:
    """Return the broker's last port, where agents and scripts expect it, unless the config names
    one.
    """
    configured = ConfigFile.read(home.config_file).values.get("broker", {}).get("port")
    try:
        return None if configured else urlsplit(local_url(home) or "").port
    except ValueError:
        return None


def read_json_object(path: Path) -> dict[str, Any]:
    """Read a state file. A missing or damaged one is empty, since its content can be made again."""
    try:
        value = json.loads(path.read_text())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def _is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _is_alive(pid: int | None) -> bool:
    try:
        return pid is not None and os.getpgid(pid) >= 0
    except OSError:
        return False
