"""The two ways to keep an agent running on a host."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from gpudeck.home import Home, write_private
from gpudeck_cli.fleet.remote import keeper
from gpudeck_cli.fleet.remote.releases import Release
from gpudeck_cli.service import systemd
from gpudeck_cli.service.units import Unit, carried

_FROM_THE_LOGIN = ("HOME", "USER", "LOGNAME", "SHELL", "XDG_RUNTIME_DIR")


class Service:
    def __init__(self, home: Home) -> None:
        self._unit = Unit.find("agent", home)
        self.log = f"`{systemd.log_command(self._unit)}`"

    def start(self, release: Release) -> None:
        self._unit.write(release.python, _environment(self._unit.home))
        keeper.claim(self._unit.home).stop_holder()
        systemd.start(self._unit)

    def stop(self) -> None:
        if self._unit.is_installed:
            systemd.remove(self._unit)

    def has_crashed(self) -> bool:
        return systemd.has_crashed(self._unit)

    def last_words(self) -> str:
        return systemd.last_words(self._unit)

    def describe(self) -> dict[str, str]:
        return {"service": self._unit.name}


class Background:
    def __init__(self, home: Home, reason: str) -> None:
        self._home, self._reason = home, reason
        self._script = home.state_dir / "start-agent"
        self._log_start = 0
        self.log = str(keeper.log_file(home))

    def start(self, release: Release) -> None:
        command = [release.python, "-I", "-m", keeper.__name__]
        write_script(self._script, _environment(self._home), command)
        Service(self._home).stop()
        self.stop()
        self._log_start = len(self._read_log(0))
        subprocess.Popen(
            [self._script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={name: os.environ[name] for name in _FROM_THE_LOGIN if name in os.environ},
            start_new_session=True,
        )

    def stop(self) -> None:
        keeper.claim(self._home).stop_holder()

    def has_crashed(self) -> bool:
        return keeper.CRASHED.encode() in self._read_log(self._log_start)

    def last_words(self) -> str:
        said = self._read_log(self._log_start).decode(errors="replace").partition(keeper.CRASHED)[0]
        return said.strip().rpartition("\n")[2]

    def describe(self) -> dict[str, str]:
        return {"reason": self._reason, "script": str(self._script)}

    def _read_log(self, start: int) -> bytes:
        path = keeper.log_file(self._home)
        return path.read_bytes()[start:] if path.exists() else b""


def best_runner(home: Home) -> Service | Background:
    if systemd.fault():
        return Background(home, "it has no systemd user manager")
    if not systemd.make_linger():
        reason = "systemd would end it at logout until root runs `loginctl enable-linger USER`"
        return Background(home, reason)
    return Service(home)


def write_script(path: Path, env: Mapping[str, str], command: list[str]) -> None:
    lines = [
        "#!/bin/sh",
        "unset GPUDECK_URL GPUDECK_TOKEN GPUDECK_CA_FILE",
        *(f"export {name}={shlex.quote(value)}" for name, value in env.items()),
        f'exec {shlex.join(command)} "$@"',
    ]
    write_private(path, "\n".join(lines) + "\n")
    path.chmod(0o700)


def _environment(home: Home) -> dict[str, str]:
    env = carried(os.environ) | {"GPUDECK_HOME": str(home.state_dir)}
    env.pop("PYTHONPATH", None)  # it could put other libraries before this build's
    return env
