"""The systemd units that confine running out of memory to one job, and report the kills.

systemd-oomd kills a whole cgroup. Jobs that shared the agent's would die together, and with them
their supervisors. So each job gets a scope, and its supervisor stays outside:

- A job with limits starts in its scope (scopes.py, or the plan's `launcher`).
- Any other job is moved into one once it has run for a second, so a short job never pays for one.

The kernel counts its kills in the cgroup, but systemd removes a scope with its last process. So a
scope with a memory limit lies in a slice of its own, which keeps the count until it is released.

The units are the system's for a job that runs as its owner, and otherwise the user's.
"""

import os
import select
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress

from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.system import CGROUPS, SYSTEMD_PATH, oom_kills, own_cgroup

JOBS_SLICE = "gpudeck.slice"
# With Delegate, systemd leaves a scope running when the kernel kills one process in it. With this
# KillMode it signals no job at a shutdown, which would look like the job's own failure.
SCOPE_OPTIONS = (
    *("--scope", "--quiet", "--collect"),
    *("--property=Delegate=yes", "--property=KillMode=process", "--property=TasksMax=infinity"),
)
LATE_SCOPE_AFTER_S = 1

_SESSION_VARIABLES = ("PATH", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
_TIMEOUT_S = 5
_MAX_MOVE_ROUNDS = 20


def slice_folder(key: str, *, is_system: bool, mount: str = CGROUPS) -> str:
    """Return the cgroup of an attempt's own slice, whose last part is the slice's name."""
    uid = os.getuid()
    manager = "" if is_system else f"/user.slice/user-{uid}.slice/user@{uid}.service"
    return f"{mount}{manager}/{JOBS_SLICE}/gpudeck-{key}.slice"


def count_oom_kills(plan: Plan) -> int:
    """Return how many processes of a job with a memory limit the kernel has killed for memory."""
    cgroup = plan.cgroup or plan.slice
    return oom_kills(f"{cgroup}/memory.events") if cgroup else 0


def release_slice(folder: str | None, *, is_system: bool) -> None:
    """Have systemd remove the slice of a job that has ended, if the job had one."""
    if folder:
        command = ["systemctl", _manager(is_system), "stop", "--no-block", os.path.basename(folder)]
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(
                command,
                env=_environment(is_system),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_S,
            )


def move_to_scope(name: str, list_pids: Callable[[], Iterable[int]], *, is_system: bool) -> None:
    """Move a running job into a new scope, where that is possible."""
    home = own_cgroup()
    if not _is_managed_by_systemd(home, is_system=is_system):
        return
    # systemd makes no empty scope, so a shell holds this one open until the job is in it.
    options = [_manager(is_system), f"--unit={name}", f"--slice={JOBS_SLICE}", *SCOPE_OPTIONS]
    command = ["systemd-run", *options, "--", "/bin/sh", "-c"]
    with (
        suppress(OSError),
        subprocess.Popen(
            [*command, "cat /proc/self/cgroup; exec cat >/dev/null"],
            env=_environment(is_system),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as holder,
    ):
        assert holder.stdout
        if not select.select([holder.stdout], [], [], _TIMEOUT_S)[0]:
            holder.kill()
        place = holder.stdout.read().decode().rpartition("0::")[2].strip()
        if place.endswith(name):
            _move_processes(list_pids, home, CGROUPS + place)


def _move_processes(list_pids: Callable[[], Iterable[int]], source: str, target: str) -> None:
    """Move processes until none is left, since one that is not yet moved may fork meanwhile.

    A process that the job itself has put in another cgroup stays there.
    """
    with open(f"{target}/cgroup.procs", "wb", buffering=0) as members:
        for _ in range(_MAX_MOVE_ROUNDS):
            pids = [pid for pid in list_pids() if own_cgroup(pid=pid) == source]
            if not pids:
                return
            for pid in pids:
                with suppress(OSError):
                    members.write(str(pid).encode())


def _is_managed_by_systemd(cgroup: str, *, is_system: bool) -> bool:
    """Return whether a cgroup belongs to the systemd that would make the scope.

    A job must not leave any other, such as a Slurm allocation's or a login session's.
    """
    is_below = cgroup.endswith(".service") if is_system else f"/user@{os.getuid()}." in cgroup
    return is_below and os.path.exists(f"{cgroup}/cgroup.controllers")


def _manager(is_system: bool) -> str:
    return "--system" if is_system else "--user"


def _environment(is_system: bool) -> dict[str, str]:
    names = () if is_system else _SESSION_VARIABLES
    env = {name: os.environ[name] for name in names if name in os.environ}
    return env | {"PATH": ":".join(filter(None, [SYSTEMD_PATH, env.get("PATH")]))}
