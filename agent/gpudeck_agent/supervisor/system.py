"""Operating-system services for the supervisor and the agent: processes, and removing files.

What differs between Linux and macOS, which has neither /proc nor prctl, is kept here.
"""

import ctypes
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from gpudeck_agent.supervisor.privileges import Account, try_as

HAS_PROC = sys.platform == "linux"
SUPERVISOR_NAME = "gpudeck-job"
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None)


_COMMAND_TIMEOUT_S = 60
_NULL_STREAMS = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]


class ProcessInfo(NamedTuple):
    """One row of the process table."""

    pid: int
    parent: int
    # On macOS, where `ps` shows no sessions, the process group.
    session: int
    # An opaque value that, with the pid, names one process for a whole boot.
    start_time: str
    zombie: bool


def become_subreaper() -> bool:
    """Make this process inherit its orphaned descendants, so that none can leave its tree.

    Return whether that worked.
    """
    if not HAS_PROC:
        return False
    _LIBC.prctl(_PR_SET_NAME, SUPERVISOR_NAME.encode(), 0, 0, 0)
    return bool(_LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)


@cache
def boot_id() -> str:
    """Return an id that changes whenever this machine restarts."""
    if HAS_PROC:
        return read_text("/proc/sys/kernel/random/boot_id").strip()
    return _output("/usr/sbin/sysctl -n kern.bootsessionuuid").strip()


def read_process(pid: int) -> ProcessInfo | None:
    """Return the process with this pid, or None if there is none."""
    if not HAS_PROC:
        return next(iter(_run_ps(f"-p {pid}")), None)
    # The name comes first, and may hold spaces and brackets.
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if len(fields) < 20:
        return None
    # A process whose first thread has left shows as a zombie while its other threads run.
    zombie = fields[0] in "ZX" and int(fields[17]) <= 1
    return ProcessInfo(pid, int(fields[1]), int(fields[3]), fields[19], zombie)


def list_processes() -> list[ProcessInfo]:
    """Return the whole process table."""
    if not HAS_PROC:
        return _run_ps("-A")
    found = (read_process(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return [each for each in found if each]


def _run_ps(selection: str) -> list[ProcessInfo]:
    columns = "-o pid= -o ppid= -o pgid= -o stat= -o lstart="
    lines = _output(f"LC_ALL=C TZ=UTC exec /bin/ps {selection} {columns}").splitlines()
    rows = (line.split(None, 4) for line in lines)
    return [
        ProcessInfo(int(pid), int(parent), int(group), start_time.strip(), state.startswith("Z"))
        for pid, parent, group, state, start_time in rows
    ]


def with_descendants(table: Iterable[ProcessInfo], roots: Iterable[int]) -> list[ProcessInfo]:
    """Return the living processes among `roots` and their descendants, parents first."""
    by_pid = {each.pid: each for each in table}
    children: dict[int, list[int]] = {}
    for each in by_pid.values():
        children.setdefault(each.parent, []).append(each.pid)
    pids = list(roots)
    found = []
    for pid in pids:
        member = by_pid.pop(pid, None)
        if member:
            found.append(member)
            pids += children.get(pid, ())
    return [each for each in found if not each.zombie]


def oom_kills(vmstat: str = "/proc/vmstat") -> int:
    """Return how many processes the kernel has killed for memory, in any cgroup, since booting."""
    return int(read_text(vmstat).partition("\noom_kill ")[2].partition("\n")[0] or 0)


def read_text(path: str) -> str:
    """Return a file's text, or "" if the file cannot be read."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall().decode(errors="replace")
    return ""


def _output(command: str) -> str:
    with os.popen(command) as stream:
        return stream.read()


def remove_job_resources(
    tmp_dir: str | None, cgroup: str | None, owner: Account | None = None
) -> None:
    """Remove an ended job's temporary folder and cgroup."""
    if tmp_dir:
        try_as(owner, lambda: remove_tree(tmp_dir))
    if cgroup:
        with suppress(OSError):
            os.rmdir(cgroup)


def remove_tree(path: str) -> None:
    """Remove a folder that a job wrote, however deep or read-only. No link is followed."""
    try:
        os.rmdir(path)
    except FileNotFoundError:
        pass
    except OSError:
        _remove_all(path)
        if os.path.isdir(path) and not os.path.islink(path):
            _make_tree_writable(path)
            _remove_all(path)


def _remove_all(path: str) -> None:
    try:
        shutil.rmtree(path, ignore_errors=True)
    except RecursionError:
        run_quietly(["rm", "-rf", "--", path], os.environ)


def _make_tree_writable(top: str) -> None:
    folders = [top]
    for folder in folders:
        with suppress(OSError):
            os.chmod(folder, 0o700)
            folders += [e.path for e in os.scandir(folder) if e.is_dir(follow_symlinks=False)]


def run_quietly(cmd: Sequence[str], env: Mapping[str, str], owner: Account | None = None) -> bool:
    """Run a helper command without output. Return whether there was a command and it succeeded."""
    if not cmd:
        return False
    if owner:
        return bool(try_as(owner, lambda: run_quietly(cmd, env), 2 * _COMMAND_TIMEOUT_S))
    try:
        pid = os.posix_spawnp(cmd[0], list(cmd), env, file_actions=_NULL_STREAMS)
    except OSError:
        return False
    deadline = time.monotonic() + _COMMAND_TIMEOUT_S
    while True:
        exited, wait_status = os.waitpid(pid, os.WNOHANG)
        if exited:
            return wait_status == 0
        if time.monotonic() > deadline:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
