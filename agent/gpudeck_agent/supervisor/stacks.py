"""Reads the Python stacks of a job's processes with py-spy, or says what is missing for that."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence

from gpudeck_agent.supervisor.privileges import Account, try_as
from gpudeck_agent.supervisor.system import HAS_PROC, read_text

_TIMEOUT_S = 15
_YAMA = "/proc/sys/kernel/yama/ptrace_scope"


class NoStacks(Exception):
    """No stack could be read. The text is a sentence that says what is missing."""


def report_stacks(pids: Sequence[int], env: Mapping[str, str], owner: Account | None) -> str | None:
    """Return the Python stacks, if any, for the log of a job that is stopped for silence."""

    def report() -> str | None:
        if not any(map(_may_be_python, pids)):
            return None
        try:
            stacks = dump_stacks(pids, env).decode(errors="replace")
        except NoStacks as error:
            return f"\n[gpudeck: the job has stopped printing. {error}]\n"
        return f"\n[gpudeck: the job has stopped printing; these are its Python stacks]\n{stacks}"

    return try_as(owner, report, 2 * _TIMEOUT_S)


def dump_stacks(pids: Iterable[int], env: Mapping[str, str]) -> bytes:
    """Return py-spy's dump of each Python process among `pids`. Raises NoStacks.

    `env` is the job's, on whose PATH py-spy may be.
    """
    pythons = [pid for pid in pids if _may_be_python(pid)]
    if not pythons:
        raise NoStacks("The job has no Python process that its supervisor can read.")
    folders = (env.get("PATH"), os.path.dirname(sys.executable), os.environ.get("PATH"))
    program = shutil.which("py-spy", path=":".join(filter(None, folders)))
    if not program:
        raise NoStacks(
            "py-spy is not on the job's host; run `pip install py-spy` in the job's environment "
            "or the agent's."
        )
    deadline = time.monotonic() + _TIMEOUT_S
    dumps = []
    errors = []
    for pid in pythons:
        dump, error = _dump(program, pid, deadline)
        dumps.append(dump or f"Process {pid}: no stack ({error}).\n".encode())
        errors.append(error)
    if all(errors):
        raise NoStacks(explain_failure(errors[0], program, read_text(_YAMA).strip()))
    return b"\n".join(dumps)


def explain_failure(error: str, program: str, ptrace_scope: str) -> str:
    """Word py-spy's error. Ubuntu lets a process be traced by its ancestors alone."""
    if "permi" in error.lower() and ptrace_scope not in ("", "0"):
        return (
            f"py-spy may not read the job's processes, since kernel.yama.ptrace_scope is "
            f"{ptrace_scope} on the job's host; an admin can set that to 0. Or the job can allow "
            "it: see docs/interactive.md."
        )
    return f"{program} could not read the job's processes: {error}."


def _may_be_python(pid: int) -> bool:
    """Return whether a process runs Python, whatever name it has given itself."""
    if not HAS_PROC:
        return True
    try:
        program = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False
    return "python" in program or "/libpython" in read_text(f"/proc/{pid}/maps")


def _dump(program: str, pid: int, deadline: float) -> tuple[bytes, str]:
    """Return one process's dump, or else the first line of py-spy's error."""
    try:
        done = subprocess.run(
            [program, "dump", "--pid", str(pid)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=max(0, deadline - time.monotonic()),
        )
    except subprocess.TimeoutExpired:
        return b"", f"py-spy did not finish within {_TIMEOUT_S} s"
    except OSError as error:
        return b"", str(error.strerror)
    if done.returncode == 0:
        return done.stdout.rstrip() + b"\n", ""
    first_line = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    return b"", first_line.removeprefix("Error: ").rstrip(".") or "it gave no reason"
