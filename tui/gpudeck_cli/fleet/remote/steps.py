"""What `fleet add` can ask of a host."""

import fcntl
import json
import os
import platform
import socket
import ssl
import sys
from collections.abc import Sequence
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.tags import sys_tags

from gpudeck.config import ConfigFile
from gpudeck.errors import GpudeckError
from gpudeck.home import Home, host_name, private_folder, write_private
from gpudeck_cli.fleet.remote import MARK, releases, runners
from gpudeck_cli.fleet.remote.releases import Release
from gpudeck_cli.saving import save_settings

_PROBE_S = 5


class Steps:
    """The agent has a home of its own, apart from the account's settings and local set-up."""

    def __init__(self, wheels: Path) -> None:
        self._wheels = wheels
        self._home = Home.at(private_folder(Home.find().state_dir / "fleet"))
        self._releases = self._home.state_dir / "releases"
        self._current = self._home.state_dir / "current"
        self._lock = (self._home.state_dir / "install.lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GpudeckError("Another `fleet add` is at work there; let it finish.") from None
        self._config = ConfigFile.read(self._home.config_file)
        was_added = self._current.is_symlink()
        self._previous = Release(self._current.readlink()) if was_added else None

    def survey(self, build: str) -> dict[str, Any]:
        self._release = Release.of(self._releases, build)
        caller, _, own, *_ = [*os.environ.get("SSH_CONNECTION", "").split(), "", "", ""]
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
        """Why no broker answers at `url`, if none does."""
        parts = urlsplit(url)
        try:
            link = HTTPConnection(parts.netloc, timeout=_PROBE_S)
            if parts.scheme == "https":
                trust = ssl.create_default_context(cadata=certificate)
                link = HTTPSConnection(parts.netloc, timeout=_PROBE_S, context=trust)
            link.request("GET", f"{parts.path}/livez")
            return None if link.getresponse().getheader(header) else "another program answers"
        except (OSError, HTTPException) as error:
            return str(getattr(error, "strerror", None) or error)

    def begin(self) -> None:
        self._release.begin()

    def unpack(self, payload: bytes) -> None:
        self._release.unpack(payload)

    def fetch_missing(self, own_wheel: str, pins: Sequence[str]) -> None:
        self._release.fetch_missing(self._wheels / own_wheel, pins)

    def finish(self) -> None:
        self._release.finish()

    def start(self, settings: dict[str, Any], certificate: str | None) -> dict[str, str]:
        self._runner = runners.best_runner(self._home)
        ca_file = self._home.state_dir / "broker.pem"
        if certificate:
            write_private(ca_file, certificate)
        trust = {"ca_file": str(ca_file) if certificate else None}
        save_settings(self._home.config_file, settings | trust)
        if fault := self._release.fault_in_settings(self._home.state_dir):
            write_private(self._home.config_file, self._config.text)
            raise GpudeckError(f"Its settings will not do, so nothing was changed: {fault}.")
        self._run(self._release)
        return self._runner.describe() | {"command": str(self._home.state_dir / "gpudeck")}

    def has_crashed(self) -> bool:
        return self._runner.has_crashed()

    def commit(self) -> None:
        self._current.unlink(missing_ok=True)
        self._current.symlink_to(self._release.folder)
        releases.prune(self._releases, {self._release, self._previous or self._release})

    def undo(self) -> dict[str, str]:
        """Goes back to the build and the settings from before, or to no agent."""
        said = self._runner.last_words()
        if self._previous:
            write_private(self._home.config_file, self._config.text)
            self._run(self._previous)
        else:
            self._runner.stop()
        return {"said": said, "log": self._runner.log}

    def _run(self, release: Release) -> None:
        home, command = self._home.state_dir, [release.python, "-I", "-m", "gpudeck_cli"]
        runners.write_script(home / "gpudeck", {"GPUDECK_HOME": str(home)}, command)
        self._runner.start(release)


def serve(wheels: str) -> None:
    try:
        steps = Steps(Path(wheels))
        _answer(result=None)
        for line in sys.stdin.buffer:
            step, arguments, size = json.loads(line)
            payload = {"payload": sys.stdin.buffer.read(size)} if size else {}
            _answer(result=getattr(steps, step)(**arguments, **payload))
    except GpudeckError as error:
        _answer(error=str(error))
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        _answer(error=f"{error.strerror or error}{place}.")


def _answer(**answer: object) -> None:
    print(f"\n{MARK}{json.dumps(answer)}", flush=True)
