"""The installer that `fleet add` drives on a host, and the two ways to keep its agent running."""

import fcntl
import json
import os
import platform
import shlex
import socket
import ssl
import subprocess
import sys
from collections.abc import Mapping, Sequence
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.tags import sys_tags

from gpudeck.config import ConfigFile
from gpudeck.connection import JOINED_PHRASE
from gpudeck.errors import GpudeckError
from gpudeck.home import Home, host_name, private_folder, write_private
from gpudeck.root_owned import find_not_root_owned, python_paths
from gpudeck_cli.config_writer import save_settings
from gpudeck_cli.fleet.remote import ANSWER_PREFIX, keeper, releases
from gpudeck_cli.fleet.remote.releases import Release
from gpudeck_cli.local import environment
from gpudeck_cli.service import systemd
from gpudeck_cli.service.settings import ServiceSettings
from gpudeck_cli.service.systemd import SYSTEM_HOME, SystemdUnit

_PROBE_TIMEOUT_S = 5
# Apart from the agent's home, which only root may enter.
_SYSTEM_RELEASES = Path("/opt/gpudeck/releases")
_LOGIN_VARIABLES = ("HOME", "USER", "LOGNAME", "SHELL", "XDG_RUNTIME_DIR")


def serve(wheels: str, *, as_root: bool = False) -> None:
    """Answer the calls of `InstallerSession` on standard input, until that ends or a step fails."""
    try:
        installer = Installer(Path(wheels), as_root=as_root)
        _answer(result=None)
        for line in sys.stdin.buffer:
            step, arguments, size = json.loads(line)
            payload = {"payload": sys.stdin.buffer.read(size)} if size else {}
            _answer(result=getattr(installer, step)(**arguments, **payload))
    except GpudeckError as error:
        _answer(error=str(error))
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        _answer(error=f"{error.strerror or error}{place}.")


class Installer:
    """The steps of an installation, which `HostAdder` calls by name over ssh.

    `inspect` comes first. A build that the host lacks goes through `create_release`, `unpack`,
    perhaps `fetch_missing`, and `verify_release`. `start` is followed by `commit` or `roll_back`.

    The agent has a home of its own, apart from the account's settings and local set-up. With
    `as_root` it is a system service, and only root can change its home and its code.
    """

    def __init__(self, wheels: Path, *, as_root: bool = False) -> None:
        self._wheels = wheels
        self._as_root = as_root
        if as_root:
            _prepare_system_install()
        home = SYSTEM_HOME.state_dir if as_root else Home.find().state_dir / "fleet"
        self._home = Home.at(private_folder(home))
        self._releases = _SYSTEM_RELEASES if as_root else self._home.state_dir / "releases"
        self._current = self._home.state_dir / "current"
        self._lock = (self._home.state_dir / "install.lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GpudeckError(
                "Another `fleet add` is running on this host; wait for it to finish."
            ) from None
        self._config = ConfigFile.read(self._home.config_file)
        was_added = self._current.is_symlink()
        self._previous = Release(self._current.readlink()) if was_added else None

    def inspect(self, build: str) -> dict[str, Any]:
        """Choose the release for `build`, and return the fields of a `HostInfo`."""
        self._release = Release.for_build(self._releases, build)
        # The client's address and port, and then the server's.
        endpoints = os.environ.get("SSH_CONNECTION", "").split()
        caller = endpoints[0] if endpoints else ""
        own = endpoints[2] if len(endpoints) > 2 else ""
        return {
            "host": host_name(),
            "full_name": socket.gethostname(),
            "own_address": own,
            "caller_address": caller,
            "python": platform.python_version(),
            "platform": sys.platform,
            "tags": [str(tag) for tag in sys_tags()],
            "has_build": self._release.is_ready,
            "was_added": self._previous is not None,
            "url": self._config.values.get("url"),
            "token": self._config.values.get("token"),
            "name": self._config.values.get("agent", {}).get("name"),
        }

    def probe(self, url: str, certificate: str | None, header: str) -> str | None:
        """Return why no broker answers at `url`, or None if one does. A broker sends `header`."""
        parts = urlsplit(url)
        try:
            http = HTTPConnection(parts.netloc, timeout=_PROBE_TIMEOUT_S)
            if parts.scheme == "https":
                trust = ssl.create_default_context(cadata=certificate)
                http = HTTPSConnection(parts.netloc, timeout=_PROBE_TIMEOUT_S, context=trust)
            http.request("GET", f"{parts.path}/livez")
            return None if http.getresponse().getheader(header) else "another program answers"
        except (OSError, HTTPException) as error:
            return str(getattr(error, "strerror", None) or error)

    def create_release(self) -> None:
        self._release.create()

    def unpack(self, payload: bytes) -> None:
        self._release.unpack(payload)

    def fetch_missing(self, own_wheel: str, pins: Sequence[str]) -> None:
        self._release.fetch_missing(self._wheels / own_wheel, pins)

    def verify_release(self) -> None:
        self._release.verify()

    def start(self, settings: dict[str, Any], certificate: str | None) -> dict[str, str]:
        """Save the settings, start the new release's agent, and say how it is kept running."""
        self._runner = _choose_runner(self._home, as_root=self._as_root)
        ca_file = self._home.state_dir / "broker.pem"
        if certificate:
            write_private(ca_file, certificate)
        trust = {"ca_file": str(ca_file) if certificate else None}
        save_settings(self._home.config_file, settings | trust)
        fault = self._release.settings_error(self._home.state_dir)
        if fault:
            write_private(self._home.config_file, self._config.text)
            raise GpudeckError(
                f"The agent's settings are not valid, so nothing was changed: {fault}."
            )
        self._start_agent(self._release)
        return self._runner.describe() | {"command": str(self._home.state_dir / "gpudeck")}

    def has_crashed(self) -> bool:
        return self._runner.has_crashed()

    def has_joined(self) -> bool:
        """Return whether the agent's log ends by saying that it has joined its broker."""
        return JOINED_PHRASE in self._runner.last_log_line()

    def commit(self) -> None:
        """Make the new release the current one, and delete unused ones before the previous."""
        self._current.unlink(missing_ok=True)
        self._current.symlink_to(self._release.folder)
        releases.prune(self._releases, {self._release, self._previous or self._release})

    def roll_back(self) -> dict[str, str]:
        """Go back to the previous build and settings, or to no agent, and say what failed."""
        cause = self._runner.last_log_line()
        if self._previous:
            write_private(self._home.config_file, self._config.text)
            self._start_agent(self._previous)
        else:
            self._runner.stop()
        return {"cause": cause, "log": self._runner.log}

    def _start_agent(self, release: Release) -> None:
        """Start the agent from `release`, and point the host's `gpudeck` script at that release."""
        home = self._home.state_dir
        command = [release.python, "-I", "-m", "gpudeck_cli"]
        _write_script(home / "gpudeck", {"GPUDECK_HOME": str(home)}, command)
        self._runner.start(release)


class SystemdRunner:
    """Runs the agent as a systemd service."""

    def __init__(self, unit: SystemdUnit) -> None:
        self._unit = unit
        self.log = f"`{systemd.log_command(self._unit)}`"

    def start(self, release: Release) -> None:
        """Start or restart the service from `release`, in place of any watchdog."""
        home = self._unit.home
        # Root's agent takes nothing from this shell, whose PATH may have a user's folders.
        own = {"GPUDECK_HOME": str(home.state_dir)}
        env = own if self._unit.is_system else _environment(home, self._unit.read_environment())
        self._unit.write(release.python, env)
        if not self._unit.is_system:
            settings = ServiceSettings.read(home, "agent")
            settings.env |= environment.for_private_file(os.environ, "agent")
            settings.write(home, "agent")
        keeper.watchdog_lock(self._unit.home).stop_holder()
        systemd.start(self._unit)

    def stop(self) -> None:
        if self._unit.is_installed:
            systemd.remove(self._unit)

    def has_crashed(self) -> bool:
        return systemd.has_crashed(self._unit)

    def last_log_line(self) -> str:
        return systemd.last_log_line(self._unit)

    def describe(self) -> dict[str, str]:
        return {"service": self._unit.name}


class WatchdogRunner:
    """Runs the agent under gpudeck's own watchdog, where `reason` rules out systemd."""

    def __init__(self, home: Home, reason: str) -> None:
        self._home = home
        self._reason = reason
        self._script = home.state_dir / "start-agent"
        self._log_start = 0
        self.log = str(keeper.agent_log_file(home))

    def start(self, release: Release) -> None:
        """Start the watchdog from `release`, in place of any earlier watchdog or service.

        It is started through a script, which the user can also run from cron at boot.
        """
        command = [release.python, "-I", "-m", keeper.__name__]
        private = environment.for_private_file(os.environ, "agent")
        _write_script(self._script, _environment(self._home) | private, command)
        SystemdRunner(SystemdUnit.find("agent", self._home)).stop()
        self.stop()
        self._log_start = len(self._read_log(0))
        subprocess.Popen(
            [self._script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={name: os.environ[name] for name in _LOGIN_VARIABLES if name in os.environ},
            start_new_session=True,
        )

    def stop(self) -> None:
        keeper.watchdog_lock(self._home).stop_holder()

    def has_crashed(self) -> bool:
        return keeper.CRASH_MESSAGE.encode() in self._read_log(self._log_start)

    def last_log_line(self) -> str:
        """Return the last line that the agent logged before it first crashed."""
        output = (
            self._read_log(self._log_start)
            .decode(errors="replace")
            .partition(keeper.CRASH_MESSAGE)[0]
        )
        return output.strip().rpartition("\n")[2]

    def describe(self) -> dict[str, str]:
        return {"reason": self._reason, "script": str(self._script)}

    def _read_log(self, start: int) -> bytes:
        path = keeper.agent_log_file(self._home)
        return path.read_bytes()[start:] if path.exists() else b""


def _prepare_system_install() -> None:
    """Raise an error unless the host has systemd, and only root can change the service's code."""
    fault = systemd.unavailable_reason(is_system=True)
    if fault:
        raise GpudeckError(
            f"A system service needs systemd. {fault} Without it, have root start `gpudeck agent "
            "--run-as-owner`."
        )
    unsafe = find_not_root_owned([*python_paths(), _SYSTEM_RELEASES, SYSTEM_HOME.state_dir])
    if unsafe:
        raise GpudeckError(
            f"Someone other than root can change {unsafe}, and could use that to become root "
            "through the agent; make it writable only by root, or use a Python from the system's "
            "packages."
        )
    os.umask(0o022)


def _choose_runner(home: Home, *, as_root: bool) -> SystemdRunner | WatchdogRunner:
    """Choose systemd, unless the host has none or systemd would end the jobs at logout."""
    if as_root:
        return SystemdRunner(SystemdUnit.of_system())
    if systemd.unavailable_reason():
        return WatchdogRunner(home, "it has no systemd user manager")
    if not systemd.enable_linger():
        reason = "systemd would end it at logout until root runs `loginctl enable-linger USER`"
        return WatchdogRunner(home, reason)
    return SystemdRunner(SystemdUnit.find("agent", home))


def _write_script(path: Path, env: Mapping[str, str], command: list[str]) -> None:
    """Write a shell script that runs `command` with `env`, and none of a shell's own connection."""
    lines = [
        "#!/bin/sh",
        "unset GPUDECK_URL GPUDECK_TOKEN GPUDECK_CA_FILE",
        *(f"export {name}={shlex.quote(value)}" for name, value in env.items()),
        f'exec {shlex.join(command)} "$@"',
    ]
    write_private(path, "\n".join(lines) + "\n")
    path.chmod(0o700)


def _environment(home: Home, *earlier: dict[str, str]) -> dict[str, str]:
    env = environment.for_unit(os.environ, *earlier) | {"GPUDECK_HOME": str(home.state_dir)}
    env.pop("PYTHONPATH", None)  # it could put other libraries before this build's
    return env


def _answer(**answer: object) -> None:
    print(f"\n{ANSWER_PREFIX}{json.dumps(answer)}", flush=True)
