"""Writes systemd units, and controls them through systemctl, loginctl and journalctl.

`fleet add` imports this module on a host before any library is installed there, so it must import
nothing that needs one.
"""

import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, host_name, on_network_file_system, write_private
from gpudeck_cli.local.processes import Daemon

# The config and state of an agent that runs jobs as their owners.
SYSTEM_HOME = Home.at(Path("/var/lib/gpudeck"))

_AGENT_DIRECTIVES = """
# Jobs outlive the agent: stop only its own process, and stay up when a job runs out of memory.
KillMode=process
OOMPolicy=continue
TasksMax=infinity
"""
_SYSTEM_CONDITIONS = "Wants=network-online.target\nAfter=network-online.target\n"
# Jobs inherit this. InfiniBand and pinned buffers need more than systemd's default of a few MB.
_SYSTEM_DIRECTIVES = "LimitMEMLOCK=infinity\n"
# Installed units outlive upgrades, so the command in ExecStart must keep working.
_UNIT_TEMPLATE = """\
# Written by gpudeck, which replaces it. Make your own changes with `{systemctl} edit`.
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
WantedBy={target}
"""
_COMMAND_TIMEOUT_S = 120


@dataclass(frozen=True)
class SystemdUnit:
    """The unit file of one home's broker or agent, which need not exist yet."""

    role: Daemon
    home: Home
    folder: Path
    only_on: str | None = None
    """The unit's host, if several hosts share the folder: each then has units of its own."""
    is_system: bool = False
    """Whether the unit is root's and the system's, and not a user's."""

    @classmethod
    def of_system(cls) -> "SystemdUnit":
        """Return the unit of the agent that runs jobs as their owners."""
        return cls("agent", SYSTEM_HOME, Path("/etc/systemd/system"), is_system=True)

    @classmethod
    def find(cls, role: Daemon, home: Home) -> "SystemdUnit":
        """Return the unit for `role` in this user's systemd folder."""
        folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd/user"
        return cls(role, home, folder, host_name() if on_network_file_system(folder) else None)

    @property
    def name(self) -> str:
        suffix = f"-{self.only_on}" if self.only_on else ""
        return f"gpudeck-{self.role}{suffix}.service"

    @property
    def path(self) -> Path:
        return self.folder / self.name

    @property
    def systemctl(self) -> str:
        """The command by which a person controls this unit."""
        return "sudo systemctl" if self.is_system else "systemctl --user"

    @property
    def target(self) -> str:
        return "multi-user.target" if self.is_system else "default.target"

    @property
    def is_installed(self) -> bool:
        """Whether the unit file exists and was written for this home, not for another."""
        return self.path.is_file() and self._home_marker in self.path.read_text("utf-8", "replace")

    def check_not_foreign(self) -> None:
        """Raise an error if a unit of this name belongs to another home."""
        if self.path.exists() and not self.is_installed:
            raise GpudeckError(
                f"{self.path} belongs to another gpudeck set-up; run `{self.systemctl} disable "
                f"--now {self.name}` and delete that file first."
            )

    def read_environment(self) -> dict[str, str]:
        """Return the variables that `write` stored, or none if the unit is not installed."""
        text = self.path.read_text("utf-8", "replace") if self.is_installed else ""
        assignments = re.findall(r'^Environment="(\w+)=(.*)"$', text, re.MULTILINE)
        return {name: _unescape(value) for name, value in assignments}

    def write(self, python: str, env: Mapping[str, str]) -> None:
        """Write the unit file, to run the daemon with this interpreter and these variables."""
        self.check_not_foreign()
        conditions = [self._home_marker]
        if self.only_on:
            conditions += [f"ConditionHost=|{self.only_on}{end}\n" for end in ("", ".*")]
        for_jobs = _AGENT_DIRECTIVES if self.role == "agent" else ""
        if self.is_system:
            conditions.append(_SYSTEM_CONDITIONS)
            for_jobs += _SYSTEM_DIRECTIVES
        assignments = [_quote(f"{name}={value}") for name, value in env.items()]
        text = _UNIT_TEMPLATE.format(
            role=self.role,
            conditions="".join(conditions),
            python=_quote_program(python),
            environment="\n".join(f"Environment={assignment}" for assignment in assignments),
            for_jobs=for_jobs,
            systemctl=self.systemctl,
            target=self.target,
        )
        write_private(self.path, text)
        self.path.chmod(0o644)

    @property
    def _home_marker(self) -> str:
        return f"X-GpudeckState={_quote(str(self.home.state_dir))}\n"


def unavailable_reason(*, is_system: bool = False) -> str | None:
    """Return why user services, or the system's, cannot run here, or None if they can."""
    try:
        _run("systemctl", _manager_flag(is_system), "show-environment")
    except GpudeckError as error:
        return str(error)
    return None


def linger_is_enabled() -> bool:
    """Return whether the user's services, and so their jobs, outlast the user's last logout."""
    try:
        return "=yes" in _run("loginctl", "show-user", str(os.getuid()), "--property=Linger")
    except GpudeckError:
        return False


def enable_linger() -> bool:
    """Turn lingering on if the user may, and return whether lingering is on."""
    if not linger_is_enabled():
        try:
            _run("loginctl", "--no-ask-password", "enable-linger")
        except GpudeckError:
            return False
    return linger_is_enabled()


def start(unit: SystemdUnit) -> None:
    """Start or restart the unit now, and enable it for each boot."""
    _systemctl(unit, "daemon-reload")
    _systemctl(unit, "enable", unit.name)
    _systemctl(unit, "stop", unit.name)
    with suppress(GpudeckError):  # only so that `has_crashed` counts from here
        _systemctl(unit, "reset-failed", unit.name)
    _systemctl(unit, "start", unit.name)


def remove(unit: SystemdUnit) -> None:
    """Stop the unit and delete its file. The file goes even where systemd cannot be reached."""
    is_available = unavailable_reason(is_system=unit.is_system) is None
    if is_available:
        _systemctl(unit, "disable", "--now", unit.name)
    (unit.folder / f"{unit.target}.wants" / unit.name).unlink(missing_ok=True)
    unit.path.unlink()
    if is_available:
        _systemctl(unit, "daemon-reload")


def unit_state(unit: SystemdUnit) -> dict[str, str]:
    """Return the unit's ActiveState and NRestarts properties."""
    shown = _systemctl(unit, "show", unit.name, "--property=ActiveState,NRestarts")
    properties = (line.partition("=") for line in shown.splitlines())
    return {name: value for name, _, value in properties}


def has_crashed(unit: SystemdUnit) -> bool:
    """Return whether systemd has had to restart the unit since `start`."""
    return unit_state(unit).get("NRestarts", "0") != "0"


def log_command(unit: SystemdUnit) -> str:
    return f"journalctl {'--unit' if unit.is_system else '--user-unit'} {unit.name}"


def last_log_line(unit: SystemdUnit) -> str:
    """Return the last line that the daemon itself logged, leaving out systemd's own lines."""
    try:
        log = _run(*log_command(unit).split(), "--lines=30", "--output=cat", "--quiet")
    except GpudeckError:
        return ""
    own = [line for line in log.splitlines() if unit.name not in line]
    return own[-1] if own else ""


def _systemctl(unit: SystemdUnit, *words: str) -> str:
    return _run("systemctl", _manager_flag(unit.is_system), *words)


def _manager_flag(is_system: bool) -> str:
    return "--system" if is_system else "--user"


def _run(*command: str) -> str:
    """Run a command and return its output. Any failure is raised as a `GpudeckError`."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_COMMAND_TIMEOUT_S,
        )
    except FileNotFoundError:
        raise GpudeckError(f"There is no {command[0]} here.") from None
    except subprocess.TimeoutExpired:
        raise GpudeckError(f"`{' '.join(command)}` does not answer.") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"code {done.returncode}"]
        raise GpudeckError(f"{command[0]} says: {lines[-1].rstrip('.')}.")
    return done.stdout


def _quote_program(path: str) -> str:
    if re.fullmatch(r"[\w/.+@-]+", path, re.ASCII):
        return path
    # systemd refuses some characters in a program's own path, but not in an argument.
    return f"/usr/bin/env {_quote(path).replace('$', '$$')}"


def _quote(text: str) -> str:
    """Quote text as one word of a unit file, with every `%` escaped."""
    escaped = re.sub(r'[\x00-\x1f\x7f"\\]', lambda found: f"\\x{ord(found[0]):02x}", text)
    return f'"{escaped.replace("%", "%%")}"'


def _unescape(text: str) -> str:
    """Undo the escapes of `_quote`."""
    text = text.replace("%%", "%")
    return re.sub(r"\\x([0-9a-f]{2})", lambda found: chr(int(found[1], 16)), text)
