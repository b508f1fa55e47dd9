"""Starts a broker or an agent apart from this terminal, this folder and this shell's variables."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, Self

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, private_folder
from gpudeck_cli.local import places

_PATIENCE_S = 90
_LOG_BYTES = 10 * 2**20
# Every job's environment lies over the agent's, so only what describes the user and host is kept.
_INHERITED = (
    "HOME USER LOGNAME SHELL PATH LANG LC_* TZ XDG_*_HOME XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS "
    "LD_LIBRARY_PATH NVIDIA_* SSL_CERT_* DOCKER_HOST CONTAINER_HOST PYTHONPATH PYTHONUSERBASE"
)
_ALSO_INHERITED = {
    "broker": "PG* *_proxy *_PROXY",
    "agent": "GPUDECK_LOCK_DIR GPUDECK_RUNTIMES GPUDECK_SIMULATE_OUTSIDE",
}


class Launch:
    """A process that waits for its orders. Without them it ends when the `with` block does."""

    def __init__(self, home: Home, role: places.Role, env: Mapping[str, str] = {}) -> None:
        self._home, self._role = home, role
        self._log = places.log_file(home, role)
        private_folder(self._log.parent)
        if self._log.exists() and self._log.stat().st_size > _LOG_BYTES:
            self._log.replace(self._log.with_suffix(".log.old"))
        with open(os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                [sys.executable, "-m", "gpudeck_cli.local.background", role],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd="/",
                env={**_inherited(role), **env},
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._send(b"")

    def begin(self, **orders: Any) -> None:
        home = [str(self._home.config_dir), str(self._home.state_dir)]
        self._send(json.dumps({"home": home, **orders}).encode())

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """If the process gives up first, raises its last words."""
        deadline = time.monotonic() + _PATIENCE_S
        while not ready():
            if self.process.poll() is not None:
                raise GpudeckError(f"The local {self._role} cannot start: {self._last_words()}")
            if time.monotonic() > deadline:
                raise GpudeckError(f"The local {self._role} is slow to start; see {self._log}.")
            time.sleep(0.03)

    def _send(self, data: bytes) -> None:
        pipe = self.process.stdin
        if pipe and not pipe.closed:
            with suppress(BrokenPipeError), pipe:
                pipe.write(data)

    def _last_words(self) -> str:
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            text = log.read().decode(errors="replace").strip()
        if not text or "Traceback (most recent" in text:
            return f"it ended with code {self.process.returncode}; see {self._log}."
        return text.splitlines()[-1]


def _inherited(role: places.Role) -> dict[str, str]:
    patterns = f"{_INHERITED} {_ALSO_INHERITED[role]}".split()
    return {k: v for k, v in os.environ.items() if any(fnmatchcase(k, p) for p in patterns)}
