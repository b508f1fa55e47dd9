"""Has the kernel hold a job to its `ram_gb`, by whichever means passes a trial on this host."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gpudeck_agent.supervisor.launch import CGROUPS, own_cgroup
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.system import read_text

_TRIAL_BYTES = 64 * 2**20
_TRIAL_PATIENCE_S = 5
_SHOW_LIMIT = 'cat "$0$(sed -n "s/^0:://p" /proc/self/cgroup)/memory.max"'
_JOIN = 'echo $$ > "$0/cgroup.procs"'
_NOT_ENFORCED = "Memory limits are not enforced by the kernel here; ram_gb is only reserved."


class MemoryLimits:
    def __init__(self, environ: Mapping[str, str], mount: str = CGROUPS) -> None:
        self._environ, self._mount = environ, mount
        self._scope = next(filter(self._scope_works, self._scope_commands()), None)
        self._parent = None if self._scope else next(filter(_takes_jobs, self._cgroups()), None)

    def notes(self) -> list[str]:
        return [] if self._scope or self._parent else [_NOT_ENFORCED]

    def apply(self, plan: Plan, key: str, ram_bytes: int) -> Plan:
        if self._scope:
            return plan._replace(launcher=_in_scope(self._scope, ram_bytes))
        if self._parent:
            return plan._replace(cgroup=f"{self._parent}/gpudeck-{key}", ram_bytes=ram_bytes)
        return plan

    def _scope_commands(self) -> Iterator[list[str]]:
        program = shutil.which("systemd-run", path=self._environ.get("PATH"))
        if program and {"XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"} & self._environ.keys():
            command = [program, "--user", "--scope", "--quiet", "--collect"]
            # Newer releases expand $NAME in the job's arguments; older ones lack the option.
            yield [*command, "--expand-environment=no"]
            yield command

    def _scope_works(self, scope: list[str]) -> bool:
        """systemd accepts a limit even where it has no memory controller, so it is read back."""
        trial = [*_in_scope(scope, _TRIAL_BYTES), "/bin/sh", "-c", _SHOW_LIMIT, self._mount]
        return _output(trial, self._environ) == str(_TRIAL_BYTES)

    def _cgroups(self) -> list[Path]:
        """Ours, and its parent: only the root may have both processes and limited children."""
        own = Path(own_cgroup(self._mount))
        return [own] if own == Path(self._mount) else [own, own.parent]


def _in_scope(scope: list[str], ram_bytes: int) -> list[str]:
    return [*scope, "-p", f"MemoryMax={ram_bytes}", "-p", "MemorySwapMax=0", "--"]


def _takes_jobs(parent: Path) -> bool:
    if "memory" not in read_text(f"{parent}/cgroup.subtree_control").split():
        return False
    trial = parent / f"gpudeck-trial-{os.getpid()}"
    try:
        trial.mkdir()
        (trial / "memory.max").write_text(str(_TRIAL_BYTES))
        return _output(["/bin/sh", "-c", _JOIN, str(trial)], {}) is not None
    except OSError:
        return False
    finally:
        with suppress(OSError):
            trial.rmdir()


def _output(command: list[str], environ: Mapping[str, str]) -> str | None:
    """None if it fails."""
    try:
        return subprocess.run(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_PATIENCE_S,
            check=True,
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
