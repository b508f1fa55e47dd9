"""This user's systemd."""

import os
import subprocess
from contextlib import suppress

from gpudeck.errors import GpudeckError
from gpudeck_cli.service.units import Unit

_PATIENCE_S = 120


def fault() -> str | None:
    """Why user services cannot run here, if they cannot."""
    try:
        _systemctl("show-environment")
    except GpudeckError as error:
        return str(error)
    return None


def lingers() -> bool:
    """Without this, systemd ends the user's services, and their jobs, at the last logout."""
    try:
        return "=yes" in _run("loginctl", "show-user", str(os.getuid()), "--property=Linger")
    except GpudeckError:
        return False


def make_linger() -> bool:
    if not lingers():
        try:
            _run("loginctl", "--no-ask-password", "enable-linger")
        except GpudeckError:
            return False
    return lingers()


def start(unit: Unit) -> None:
    """Now and at each boot. One that runs is restarted."""
    _systemctl("daemon-reload")
    _systemctl("enable", unit.name)
    _systemctl("stop", unit.name)
    with suppress(GpudeckError):  # only so that `has_crashed` counts from here
        _systemctl("reset-failed", unit.name)
    _systemctl("start", unit.name)


def remove(unit: Unit) -> None:
    works = fault() is None
    if works:
        _systemctl("disable", "--now", unit.name)
    (unit.folder / "default.target.wants" / unit.name).unlink(missing_ok=True)
    unit.path.unlink()
    if works:
        _systemctl("daemon-reload")


def state(unit: Unit) -> dict[str, str]:
    shown = _systemctl("show", unit.name, "--property=ActiveState,NRestarts")
    return dict(line.partition("=")[::2] for line in shown.splitlines())


def has_crashed(unit: Unit) -> bool:
    """Since `start`."""
    return state(unit).get("NRestarts", "0") != "0"


def log_command(unit: Unit) -> str:
    return f"journalctl --user-unit {unit.name}"


def last_words(unit: Unit) -> str:
    try:
        log = _run(*log_command(unit).split(), "--lines=30", "--output=cat", "--quiet")
    except GpudeckError:
        return ""
    own = [line for line in log.splitlines() if unit.name not in line]
    return own[-1] if own else ""


def _systemctl(*words: str) -> str:
    return _run("systemctl", "--user", *words)


def _run(*command: str) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE_S,
        )
    except FileNotFoundError:
        raise GpudeckError(f"There is no {command[0]} here.") from None
    except subprocess.TimeoutExpired:
        raise GpudeckError(f"`{' '.join(command)}` does not answer.") from None
    if done.returncode:
        said = done.stderr.strip().splitlines() or [f"code {done.returncode}"]
        raise GpudeckError(f"{command[0]} says: {said[-1].rstrip('.')}.")
    return done.stdout
