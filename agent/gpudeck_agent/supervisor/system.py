"""What differs between Linux and macOS, which has neither /proc nor prctl."""

import ctypes
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

HAS_PROC = sys.platform == "linux"
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_LIBC = ctypes.CDLL(None)


class Process(NamedTuple):
    pid: int
    parent: int
    # On macOS, where `ps` shows no sessions, the process group.
    session: int
    # With the pid, it names one process for a whole boot.
    born: str
    zombie: bool


def become_subreaper() -> bool:
    """Orphans among our descendants then come to us, so none can slip out of the tree."""
    if not HAS_PROC:
        return False
    _LIBC.prctl(_PR_SET_NAME, b"gpudeck-job", 0, 0, 0)
    return bool(_LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)


@cache
def boot_id() -> str:
    if HAS_PROC:
        return read_text("/proc/sys/kernel/random/boot_id").strip()
    return _output("/usr/sbin/sysctl -n kern.bootsessionuuid").strip()


def process(pid: int) -> Process | None:
    if not HAS_PROC:
        return next(iter(from_ps(f"-p {pid}")), None)
    # The name comes first, and may hold spaces and brackets.
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if len(fields) < 20:
        return None
    # A process whose first thread has left shows as a zombie while its other threads run.
    zombie = fields[0] in "ZX" and int(fields[17]) <= 1
    return Process(pid, int(fields[1]), int(fields[3]), fields[19], zombie)


def processes() -> list[Process]:
    if not HAS_PROC:
        return from_ps("-A")
    found = (process(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return [each for each in found if each]


def from_ps(choice: str) -> list[Process]:
    columns = "-o pid= -o ppid= -o pgid= -o stat= -o lstart="
    lines = _output(f"LC_ALL=C TZ=UTC exec /bin/ps {choice} {columns}").splitlines()
    rows = (line.split(None, 4) for line in lines)
    return [
        Process(int(pid), int(parent), int(group), born.strip(), state.startswith("Z"))
        for pid, parent, group, state, born in rows
    ]


def family(table: Iterable[Process], roots: Iterable[int]) -> list[Process]:
    """The living among `roots` and their descendants, parents first."""
    by_pid = {each.pid: each for each in table}
    children: dict[int, list[int]] = {}
    for each in by_pid.values():
        children.setdefault(each.parent, []).append(each.pid)
    pids = list(roots)
    found = []
    for pid in pids:
        if member := by_pid.pop(pid, None):
            found.append(member)
            pids += children.get(pid, ())
    return [each for each in found if not each.zombie]


def oom_kills(vmstat: str = "/proc/vmstat") -> int:
    """How many processes the kernel has killed for memory, in any cgroup, since it booted."""
    return int(read_text(vmstat).partition("\noom_kill ")[2].partition("\n")[0] or 0)


def read_text(path: str) -> str:
    """Empty where there is no such file."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall().decode(errors="replace")
    return ""


def _output(command: str) -> str:
    with os.popen(command) as stream:
        return stream.read()
