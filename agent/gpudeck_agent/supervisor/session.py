"""A session: the process that serves one tunnel, with a command, a port, ssh or the job's stacks.

A supervisor forks a session for each tunnel (tunnels.py), and by the time that `serve_session`
runs, the process has the job's limits and its owner's rights and no others. It adopts whatever its
command leaves behind, as with nohup, and ends all of that when SIGTERM says that the job is over.
"""

import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from gpudeck_agent.supervisor import frames
from gpudeck_agent.supervisor.launch import find_program, spawn
from gpudeck_agent.supervisor.plan import SHELL_COMMAND, Plan
from gpudeck_agent.supervisor.signals import send_to_pids, signal_job
from gpudeck_agent.supervisor.sshd import NoSshd, check_sshd, prepare_sshd
from gpudeck_agent.supervisor.stacks import NoStacks, dump_stacks
from gpudeck_agent.supervisor.system import (
    ProcessInfo,
    become_subreaper,
    enlarge_pipe,
    exit_code,
    own_descendants,
    remove_tree,
    wake_on_signals,
)
from gpudeck_agent.supervisor.terminal import open_terminal, resize

_REQUEST_TIMEOUT_S = 10
_CONNECT_TIMEOUT_S = 10
# From SIGHUP to SIGKILL, for a command whose job has ended.
_GRACE_S = 1
_POLL_MS = 50
_GONE = select.POLLHUP | select.POLLERR


class JobContext(NamedTuple):
    """What a session needs to know of its job."""

    plan: Plan
    env: dict[str, str]
    processes: Callable[[], list[ProcessInfo]]
    # Words to put before a command, if the session could not be put under the job's limits.
    launcher: Sequence[str] = ()


class _Refusal(Exception):
    """A request cannot be met. The text is a sentence for the user."""


def serve_session(channel: socket.socket, job: JobContext) -> None:
    """Serve the request that arrives on `channel`, and return once its last process is gone."""
    with ExitStack() as cleanup:
        session = _Session(channel, job, cleanup)
        with channel, suppress(OSError):
            try:
                session.begin()
                session.relay()
            except (_Refusal, NoSshd, NoStacks) as error:
                channel.sendall(frames.encode(frames.ERROR, os.fsencode(str(error))))
            except OSError:
                raise
            except Exception as error:  # a session has no log, so its client is told
                fault = f"The job's supervisor had an internal error: {error!r}."
                channel.sendall(frames.encode(frames.ERROR, os.fsencode(fault)))
        session.hang_up()
        session.wait_for_leftovers()


class _Session:
    """Relays between the tunnel and a command or a TCP connection.

    Each direction holds one chunk at most, and reads no more until that has been written. So a
    slow reader at either end holds up the writer at the other, and nothing grows.
    """

    def __init__(self, channel: socket.socket, job: JobContext, cleanup: ExitStack) -> None:
        self._channel = channel
        self._job = job
        self._cleanup = cleanup
        self._incoming = frames.FrameReader()
        self._unsent = b""
        # Where the output comes from, with the kind of frame that each descriptor's goes in.
        self._sources: dict[int, int] = {}
        self._sink: int | None = None
        self._unwritten = b""
        self._terminal: int | None = None
        self._peer: socket.socket | None = None
        self._pid: int | None = None
        self._exit_code: int | None = None
        self._has_children = False
        self._job_ended_at: float | None = None
        become_subreaper()
        self._wakeup = wake_on_signals((signal.SIGCHLD, signal.SIGTERM))

    def begin(self) -> None:
        """Read the request and start what it asks for, or raise the reason why not."""
        request = self._read_request()
        kind = request["kind"]
        account = check_sshd() if kind == "ssh" else None
        self._unsent = frames.encode_json(frames.READY, account=account)
        try:
            if kind == "exec":
                self._start_command(request)
            elif kind == "forward" and request.get("port"):
                self._connect(request["port"])
            elif kind == "stack":
                self._dump_stacks()
            elif kind == "ssh" and request.get("public_key"):
                self._start_sshd(request["public_key"])
        except OSError as error:
            what = f"use {error.filename!r}" if error.filename else "do that"
            raise _Refusal(f"The job's host cannot {what}: {error.strerror}.") from None
        except ValueError as error:
            raise _Refusal(f"The command or its environment is not valid: {error}.") from None

    def relay(self) -> None:
        """Move bytes until the command or connection is over. Raises OSError if the client goes."""
        self._channel.setblocking(False)
        while self._unsent or not self._is_over():
            ready = self._wait()
            events = ready.get(self._channel.fileno(), 0)
            if events & _GONE:
                raise ConnectionError
            if events & select.POLLIN:
                self._receive()
            self._write()
            self._take_frames()
            for fd in [fd for fd in self._sources if fd in ready]:
                self._read(fd)
            with suppress(BlockingIOError):
                if self._unsent:
                    self._unsent = self._unsent[self._channel.send(self._unsent) :]
        self._channel.setblocking(True)
        job_ended = self._job_ended_at is not None
        code = self._exit_code or 0
        self._channel.sendall(frames.encode_json(frames.EXIT, code=code, job_ended=job_ended))

    def hang_up(self) -> None:
        """Tell a command that still runs that its client has gone, as a terminal would."""
        if self._pid and self._exit_code is None:
            with suppress(OSError):
                os.killpg(self._pid, signal.SIGHUP)
        for fd in {*self._sources, self._sink, self._terminal}:
            if fd is not None:
                os.close(fd)

    def wait_for_leftovers(self) -> None:
        """Stay while any process of the command does, so that none is taken for the job's own."""
        while self._has_children:
            self._poll({})

    # Starting

    def _read_request(self) -> dict[str, Any]:
        self._channel.settimeout(_REQUEST_TIMEOUT_S)
        while True:
            self._receive()
            for frame in self._incoming:
                return dict(json.loads(frame[1:]))

    def _start_command(self, request: dict[str, Any]) -> None:
        plan = self._job.plan
        size = request.get("size")
        own_env = request.get("env", {})
        cwd = os.path.join(plan.cwd, request.get("cwd") or "").rstrip("/") or "/"
        env = {**self._job.env, "PWD": cwd, **plan.exec_env(own_env)}
        prefix = plan.exec_prefix(own_env, tty=bool(size), cwd=cwd)
        os.chdir(plan.cwd if prefix else cwd)
        self._spawn([*prefix, *(request.get("cmd") or SHELL_COMMAND)], env, size)

    def _start_sshd(self, public_key: str) -> None:
        folder = f"{self._job.plan.tmp_dir}/.gpudeck-ssh-{os.getpid()}"
        os.mkdir(folder, 0o700)
        self._cleanup.callback(remove_tree, folder)
        command = prepare_sshd(self._job.plan, self._job.env, public_key, folder)
        self._spawn(command, dict(os.environ), None)

    def _spawn(self, cmd: list[str], env: dict[str, str], size: list[int] | None) -> None:
        """Start a command on a terminal of this size, or else on pipes.

        One that cannot be run gets a shell's message and exit code.
        """
        if size:
            self._terminal, slave = open_terminal(size)
            streams = dict.fromkeys(range(3), slave)
            self._sink = os.dup(self._terminal)
            self._sources = {os.dup(self._terminal): frames.DATA}
        else:
            stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
            streams = {0: stdin[0], 1: stdout[1], 2: stderr[1]}
            # Each frame has a cost at every stop on its way, so a pipe should hold a whole chunk.
            for pipe in (stdin, stdout):
                enlarge_pipe(pipe[0], frames.CHUNK_BYTES)
            self._sink = stdin[1]
            self._sources = {stdout[0]: frames.DATA, stderr[0]: frames.STDERR}
        for fd in (self._sink, *self._sources):
            os.set_blocking(fd, False)
        try:
            self._pid = self._execute(cmd, env, streams, streams[0] if size else None)
            self._has_children = True
        except OSError as error:
            os.write(streams[2], os.fsencode(f"Cannot run {cmd[0]!r}: {error.strerror}.\n"))
            self._exit_code = 127 if isinstance(error, FileNotFoundError) else 126
        finally:
            for fd in set(streams.values()):
                os.close(fd)

    def _execute(
        self, cmd: list[str], env: dict[str, str], streams: dict[int, int], terminal: int | None
    ) -> int:
        program = find_program(cmd[0], env.get("PATH"), os.getcwd())
        if not program:
            raise FileNotFoundError(0, "it was not found in the job")
        if self._job.launcher:
            cmd = [*self._job.launcher, program, *cmd[1:]]
            program = cmd[0]
        return spawn(program, cmd, env, streams, self._job.plan, terminal=terminal)

    def _connect(self, port: int) -> None:
        """Connect to a port on this host's loopback. No request can name another address."""
        for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
            with suppress(OSError):
                peer = self._cleanup.enter_context(socket.socket(family))
                peer.settimeout(_CONNECT_TIMEOUT_S)
                peer.connect((address, port))
                self._peer = peer
                break
        if not self._peer:
            raise _Refusal(f"Nothing is listening on localhost:{port} on the job's host.")
        self._peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peer.setblocking(False)
        self._sink = os.dup(self._peer.fileno())
        self._sources = {os.dup(self._sink): frames.DATA}

    def _dump_stacks(self) -> None:
        text = dump_stacks((each.pid for each in self._job.processes()), self._job.env)
        for start in range(0, len(text), frames.CHUNK_BYTES):
            self._unsent += frames.encode(frames.DATA, text[start : start + frames.CHUNK_BYTES])

    # Relaying

    def _is_over(self) -> bool:
        """Return whether the last output has been read."""
        if self._peer:
            return self._job_ended_at is not None or (not self._sources and self._sink is None)
        if self._pid and self._exit_code is None:
            return False
        # What a shell leaves in the background keeps its terminal open, but is not waited for.
        return not self._sources or (self._terminal is not None and not self._has_output())

    def _has_output(self) -> bool:
        return bool(select.select(list(self._sources), [], [], 0)[0])

    def _wait(self) -> dict[int, int]:
        channel_events = select.POLLOUT if self._unsent else 0
        watched = {} if self._unsent else dict.fromkeys(self._sources, select.POLLIN)
        if self._unwritten and self._sink is not None:
            watched[self._sink] = select.POLLOUT
        else:
            channel_events |= select.POLLIN
        return self._poll(watched | {self._channel.fileno(): channel_events})

    def _poll(self, watched: dict[int, int]) -> dict[int, int]:
        """Wait for these events or a signal, see to the processes, and return the events."""
        poll = select.poll()
        for fd, events in (watched | {self._wakeup: select.POLLIN}).items():
            poll.register(fd, events)
        ready = dict(poll.poll(None if self._job_ended_at is None else _POLL_MS))
        if self._wakeup in ready:
            if signal.SIGTERM in os.read(self._wakeup, 4096) and self._job_ended_at is None:
                self._job_ended_at = time.monotonic()
                self._signal_all(signal.SIGHUP)
            self._reap()
        if self._job_ended_at is not None and time.monotonic() > self._job_ended_at + _GRACE_S:
            self._signal_all(signal.SIGKILL)
        return ready

    def _receive(self) -> None:
        data = self._channel.recv(frames.CHUNK_BYTES)
        if not data:
            raise ConnectionError
        self._incoming.add(data)

    def _take_frames(self) -> None:
        """Act on the frames that have arrived, up to the first whose data must be written."""
        if self._unwritten:
            return
        for frame in self._incoming:
            kind, payload = frame[0], frame[1:]
            if kind == frames.DATA and payload and self._sink is not None:
                self._unwritten = payload
                return
            if kind == frames.EOF and self._terminal is None:
                self._close_sink()
            elif kind == frames.RESIZE and self._terminal is not None:
                resize(self._terminal, payload)
            elif kind == frames.SIGNAL:
                signal_job(own_descendants(), payload.decode(errors="replace"))

    def _write(self) -> None:
        try:
            if self._unwritten and self._sink is not None:
                self._unwritten = self._unwritten[os.write(self._sink, self._unwritten) :]
        except BlockingIOError:
            return
        except OSError:  # the command reads no more
            self._close_sink()

    def _close_sink(self) -> None:
        if self._peer:
            with suppress(OSError):
                self._peer.shutdown(socket.SHUT_WR)
        if self._sink is not None:
            os.close(self._sink)
        self._sink = None
        self._unwritten = b""

    def _read(self, fd: int) -> None:
        try:
            data = os.read(fd, frames.CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError:  # how a terminal ends, and a connection that is reset
            data = b""
        kind = self._sources[fd]
        if data:
            self._unsent += frames.encode(kind, data)
            return
        del self._sources[fd]
        os.close(fd)
        if kind == frames.DATA:
            self._unsent += frames.encode(frames.EOF)

    def _signal_all(self, number: int) -> None:
        send_to_pids(number, (each.pid for each in own_descendants()))

    def _reap(self) -> None:
        try:
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                if pid == self._pid:
                    self._exit_code = exit_code(wait_status)
        except ChildProcessError:
            self._has_children = False
