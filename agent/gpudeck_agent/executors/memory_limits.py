"""Has the kernel hold a job to its `ram_gb`, through a systemd scope or a cgroup."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gpudeck_agent.supervisor.job_units import JOBS_SLICE, SCOPE_OPTIONS, slice_folder
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.system import CGROUPS, own_cgroup, read_text

_TRIAL_BYTES = 64 * 2**20
_TRIAL_TIMEOUT_S = 5
_SHOW_LIMIT = 'cat "$0$(sed -n "s/^0:://p" /proc/self/cgroup)/memory.max"'
_JOIN = 'echo $$ > "$0/cgroup.procs"'
_NOT_ENFORCED = "Memory limits are not enforced by the kernel here; ram_gb is only reserved."


class MemoryLimits:
    """Finds by trial which means of limiting memory works on this host, and applies that means."""

    def __init__(
        self, environ: Mapping[str, str], mount: str = CGROUPS, *, may_use_cgroups: bool = True
    ) -> None:
        self._environ = environ
        self._mount = mount
        self._scope = next(filter(self._scope_works, self._scope_commands()), None)
        parents = self._cgroups() if may_use_cgroups and not self._scope else []
        self._parent = next(filter(_accepts_limited_children, parents), None)

    def notes(self) -> list[str]:
        """Return a note for the operator if no means works."""
        return [] if self._scope or self._parent else [_NOT_ENFORCED]

    def apply(self, plan: Plan, key: str, ram_bytes: int) -> Plan:
        """Return the plan with a memory limit, or unchanged if this host can enforce none."""
        if self._scope:
            folder = slice_folder(key, is_system=False, mount=self._mount)
            launcher = _in_scope(self._scope, os.path.basename(folder), ram_bytes)
            return plan.replace(launcher=launcher, slice=folder)
        if self._parent:
            return plan.replace(cgroup=f"{self._parent}/gpudeck-{key}", ram_bytes=ram_bytes)
        return plan

    def _scope_commands(self) -> Iterator[list[str]]:
        """Yield the `systemd-run` commands to try, if this user has a systemd session."""
        program = shutil.which("systemd-run", path=self._environ.get("PATH"))
        if program and {"XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"} & self._environ.keys():
            command = [program, "--user", *SCOPE_OPTIONS]
            # Newer releases expand $NAME in the job's arguments; older ones lack the option.
            yield [*command, "--expand-environment=no"]
            yield command

    def _scope_works(self, scope: list[str]) -> bool:
        """Try a scope and read its limit back, since systemd accepts an unenforceable one."""
        launcher = _in_scope(scope, JOBS_SLICE, _TRIAL_BYTES)
        trial = [*launcher, "/bin/sh", "-c", _SHOW_LIMIT, self._mount]
        return _run_trial(trial, self._environ) == str(_TRIAL_BYTES)

    def _cgroups(self) -> list[Path]:
        """Return the cgroups that might hold the jobs' cgroups: the agent's own, and its parent.

        Only the root cgroup may have both processes and limited children.
        """
        own = Path(own_cgroup(self._mount))
        return [own] if own == Path(self._mount) else [own, own.parent]


def _in_scope(scope: list[str], slice_name: str, ram_bytes: int) -> list[str]:
    limits = ["-p", f"MemoryMax={ram_bytes}", "-p", "MemorySwapMax=0"]
    return [*scope, f"--slice={slice_name}", *limits, "--"]


def _accepts_limited_children(parent: Path) -> bool:
    """Return whether a process can be put in a new cgroup with a memory limit under `parent`."""
    if "memory" not in read_text(f"{parent}/cgroup.subtree_control").split():
        return False
    trial = parent / f"gpudeck-trial-{os.getpid()}"
    try:
        trial.mkdir()
        (trial / "memory.max").write_text(str(_TRIAL_BYTES))
        return _run_trial(["/bin/sh", "-c", _JOIN, str(trial)], {}) is not None
    except OSError:
        return False
    finally:
        with suppress(OSError):
            trial.rmdir()


def _run_trial(command: list[str], environ: Mapping[str, str]) -> str | None:
    """Return a command's output, or None if the command fails."""
    try:
        return subprocess.run(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_TIMEOUT_S,
            check=True,
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
