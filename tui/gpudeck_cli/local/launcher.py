"""Starts a broker or an agent detached from this shell, its folder and its variables."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, private_folder
from gpudeck_cli.local import environment
from gpudeck_cli.local.processes import Daemon, log_file, rotate_log

_START_TIMEOUT_S = 90


class BackgroundProcess:
    """A broker or an agent that is started in two steps.

    Creating the object starts `gpudeck_cli.local.background`, which imports its code and waits.
    `send_settings` then sets it to work. So an agent can load while its broker starts. A process
    that has been sent no settings when the `with` block ends exits by itself.
    """

    def __init__(self, home: Home, role: Daemon, env: Mapping[str, str] = {}) -> None:
        self._home = home
        self._role = role
        self._log = log_file(home, role)
        private_folder(self._log.parent)
        rotate_log(self._log)
        with open(os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-m", "gpudeck_cli.local.background", role],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd="/",
                env={**environment.for_background(os.environ, role), **env},
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._send(b"")

    @property
    def pid(self) -> int:
        return self._process.pid

    def send_settings(self, **settings: Any) -> None:
        """Send the arguments of `run_broker` or `run_agent`, upon which the process starts to
        serve.
        """
        home = [str(self._home.config_dir), str(self._home.state_dir)]
        self._send(json.dumps({"home": home, **settings}).encode())

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Wait until `ready` returns true. If the process exits first, raise its last error."""
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not ready():
            if self._process.poll() is not None:
                raise GpudeckError(f"The local {self._role} cannot start: {self._last_error()}")
            if time.monotonic() > deadline:
                raise GpudeckError(f"The local {self._role} is slow to start; see {self._log}.")
            time.sleep(0.03)

    def _send(self, data: bytes) -> None:
        pipe = self._process.stdin
        if pipe and not pipe.closed:
            with suppress(BrokenPipeError), pipe:
                pipe.write(data)

    def _last_error(self) -> str:
        """Return the last line that the process logged, or a pointer to the log after a crash."""
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            text = log.read().decode(errors="replace").strip()
        if not text or "Traceback (most recent" in text:
            return f"it ended with code {self._process.returncode}; see {self._log}."
        return text.splitlines()[-1]
