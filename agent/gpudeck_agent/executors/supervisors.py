"""The fork server, and the supervisors that it has made for this run of the agent."""

import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gpudeck_agent.supervisor.plan import READY, Plan
from gpudeck_agent.threads import say

_SERVE = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from gpudeck_agent.supervisor.main import serve; serve()"
)
_IMPORT_ROOT = str(Path(__file__).parents[2])
_SPARE_S = 2
# The server and one spare stay this long, for the next job. An idle agent has neither.
_WARM_S = 60
_SEND_PATIENCE_S = 10


class Supervisors:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._busy: dict[int, tuple[str, socket.socket]] = {}
        self._answering = select.poll()
        self._spare: list[tuple[socket.socket, float]] = []
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._used_at = 0.0
        # Why a supervisor could not take an attempt, by its key.
        self.refusals: dict[str, str] = {}
        # Their standard error. They outlive the agent, so they must not hold the agent's own.
        self._errors, self._errors_writer = os.pipe()
        os.set_blocking(self._errors, False)
        os.set_blocking(self._errors_writer, False)
        # The last line that one wrote there, since an attempt was last handed over.
        self.last_error: str | None = None

    def hand_over(self, key: str, plan: Plan) -> None:
        """Raises OSError. One that gets only part of a plan does nothing with it."""
        line, self._used_at = plan.encode() + b"\n", time.monotonic()
        self._collect()
        self.last_error = None
        while self._spare:
            with suppress(OSError):
                return self._send(key, self._spare.pop()[0], line)
        return self._send(key, self._fork(), line)

    def is_busy_with(self, key: str) -> bool:
        self._collect()
        return any(key == busy for busy, _ in self._busy.values())

    def log_errors(self) -> None:
        """Copy to the agent's log the errors of supervisors that had no attempt to put them in."""
        with suppress(BlockingIOError):
            if text := os.read(self._errors, 2**16).decode(errors="replace").strip():
                say(f"A supervisor failed.\n{text}")
                self.last_error = text.splitlines()[-1]

    def dismiss_idle(self) -> None:
        self._collect()
        now = time.monotonic()
        is_cold = now > self._used_at + _WARM_S
        while len(self._spare) > (0 if is_cold else 1) and self._spare[0][1] < now - _SPARE_S:
            self._spare.pop(0)[0].close()
        if is_cold:
            self._end_server()

    def close(self) -> None:
        for channel in (*(c for _, c in self._busy.values()), *(c for c, _ in self._spare)):
            channel.close()
        self._end_server()
        os.close(self._errors)
        os.close(self._errors_writer)

    def _collect(self) -> None:
        for fd, _ in self._answering.poll(0):
            self._answering.unregister(fd)
            key, channel = self._busy.pop(fd)
            try:
                answer = channel.recv(4096)
            except OSError:
                answer = b""
            if answer == READY:
                self._spare.append((channel, time.monotonic()))
                continue
            channel.close()
            if answer:
                self.refusals[key] = answer.decode(errors="replace").strip()

    def _send(self, key: str, channel: socket.socket, line: bytes) -> None:
        try:
            channel.sendall(line)
        except OSError:
            channel.close()
            raise
        self._busy[channel.fileno()] = key, channel
        self._answering.register(channel, select.POLLIN)

    def _fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        ours.settimeout(_SEND_PATIENCE_S)
        with theirs:
            try:
                socket.send_fds(self._control(), [b"+"], [theirs.fileno()])
            except OSError:
                self._end_server()
                socket.send_fds(self._control(), [b"+"], [theirs.fileno()])
        return ours

    def _control(self) -> socket.socket:
        if self._server:
            return self._server[1]
        ours, theirs = socket.socketpair()
        ours.settimeout(_SEND_PATIENCE_S)
        with theirs:
            server = subprocess.Popen(
                [sys.executable, "-I", "-S", "-Xutf8", "-c", _SERVE, _IMPORT_ROOT],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=self._errors_writer,
                cwd="/",
                env=self._environ,
                start_new_session=True,
            )
        self._server = server, ours
        return ours

    def _end_server(self) -> None:
        if self._server:
            server, control = self._server
            self._server = None
            control.close()
            server.kill()
            server.wait()
