"""The text of the units, and where they go."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, host_name, on_network_file_system, write_private
from gpudeck_cli.local.places import Role

# What this shell knows and systemd does not. Secrets go in the record, since units are public.
_CARRIED = (
    "PATH LANG LD_LIBRARY_PATH PYTHONPATH SSL_CERT_FILE CUDA_VISIBLE_DEVICES GPUDECK_HOME "
    "XDG_CONFIG_HOME XDG_STATE_HOME"
)
_FOR_JOBS = """
# Jobs outlive the agent: stop only its own process, and stay up when a job runs out of memory.
KillMode=process
OOMPolicy=continue
TasksMax=infinity
"""
_UNIT = """\
# Written by gpudeck, which replaces it. Make your own changes with `systemctl --user edit`.
[Unit]
Description=gpudeck {role}
StartLimitIntervalSec=0
{conditions}
[Service]
ExecStart={python} -P -m gpudeck_cli service run {role}
WorkingDirectory=/
{environment}
Restart=always
RestartSec=2
{for_jobs}
[Install]
WantedBy=default.target
"""


def carried(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in _CARRIED.split() if name in environ}


@dataclass(frozen=True)
class Unit:
    role: Role
    home: Home
    folder: Path
    only_on: str | None = None
    """Where hosts share the folder, each has units of its own."""

    @classmethod
    def find(cls, role: Role, home: Home) -> "Unit":
        folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd/user"
        return cls(role, home, folder, host_name() if on_network_file_system(folder) else None)

    @property
    def name(self) -> str:
        return f"gpudeck-{self.role}{f'-{self.only_on}' if self.only_on else ''}.service"

    @property
    def path(self) -> Path:
        return self.folder / self.name

    @property
    def is_installed(self) -> bool:
        """For this home, and not for another."""
        return self.path.is_file() and self._mark in self.path.read_text("utf-8", "replace")

    def check_free(self) -> None:
        if self.path.exists() and not self.is_installed:
            raise GpudeckError(
                f"{self.path} belongs to another gpudeck set-up; run `systemctl --user disable "
                f"--now {self.name}` and delete that file first."
            )

    def write(self, python: str, env: Mapping[str, str]) -> None:
        self.check_free()
        conditions = [self._mark]
        if self.only_on:
            conditions += [f"ConditionHost=|{self.only_on}{end}\n" for end in ("", ".*")]
        text = _UNIT.format(
            role=self.role,
            conditions="".join(conditions),
            python=_program(python),
            environment="\n".join(f"Environment={_quoted(f'{k}={v}')}" for k, v in env.items()),
            for_jobs=_FOR_JOBS if self.role == "agent" else "",
        )
        write_private(self.path, text)
        self.path.chmod(0o644)

    @property
    def _mark(self) -> str:
        return f"X-GpudeckState={_quoted(str(self.home.state_dir))}\n"


def _program(path: str) -> str:
    if re.fullmatch(r"[\w/.+@-]+", path, re.ASCII):
        return path
    # systemd refuses some characters in a program's own path, but not in an argument.
    return f"/usr/bin/env {_quoted(path).replace('$', '$$')}"


def _quoted(text: str) -> str:
    escaped = re.sub(r'[\x00-\x1f\x7f"\\]', lambda found: f"\\x{ord(found[0]):02x}", text)
    return f'"{escaped.replace("%", "%%")}"'
