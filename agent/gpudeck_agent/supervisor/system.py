"""Operating-system services for the supervisor and the agent: processes, signals, pipes and files.

What differs between Linux and macOS, which has neither /proc nor prctl, is kept here.
"""

import ctypes
import fcntl
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import NamedTuple

from gpudeck_agent.supervisor.privileges import Account, try_as

HAS_PROC = sys.platform == "linux"
SUPERVISOR_NAME = "gpudeck-job"
CGROUPS = "/sys/fs/cgroup"
# Where systemd's own commands are, whatever the PATH of the agent or of a job.
SYSTEMD_PATH = "/usr/bin:/bin"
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


def own_descendants() -> list[ProcessInfo]:
    """Return the living processes below this one, parents first."""
    table = list_processes()
    return with_descendants(table, (each.pid for each in table if each.parent == os.getpid()))


def exit_code(wait_status: int) -> int:
    """Return the exit code as a shell reports it: 128+N after signal N."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def own_cgroup(mount: str = CGROUPS, pid: int | str = "self") -> str:
    """Return the folder of a process's cgroup (version 2), by default this one's."""
    place = f"\n{read_text(f'/proc/{pid}/cgroup')}".partition("\n0::")[2].partition("\n")[0]
    return f"{mount}{place}".rstrip("/")


def wake_on_signals(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], None] = lambda *_: None
) -> int:
    """Catch these signals, and return a descriptor from which their numbers can be read."""
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, handler)
    return read_end


def enlarge_pipe(fd: int, size: int) -> None:
    """Let a pipe hold `size` bytes, if the system allows that."""
    request = getattr(fcntl, "F_SETPIPE_SZ", None)  # only Linux has it
    if request:
        with suppress(OSError):
            fcntl.fcntl(fd, request, size)


def oom_kills(counters: str = "/proc/vmstat") -> int:
    """Return how many processes the kernel has killed for lack of memory.

    The count is the host's since it booted, or a cgroup's if `counters` is its memory.events.
    """
    return int(read_text(counters).partition("\noom_kill ")[2].partition("\n")[0] or 0)


def read_text(path: str) -> str:
    """Return a file's text, or "" if the file cannot be read."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall().decode(errors="replace")
    return ""


def read_tail(path: str, max_bytes: int) -> bytes:
    """Return the last bytes of a regular file. Anything else, such as a pipe, could block."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - max_bytes))
                return file.read(max_bytes)
    return b""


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
