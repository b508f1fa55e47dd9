"""The step runner: starts the tasks of one `srun` on one host, and serves them until they exit.

`srun` finds this program in GPUDECK_STEP_RUNNER. On srun's own host the runner is its child, and
the two share a socket pair. On another host it is started through a tunnel, reads its order there,
calls srun back over TCP and leaves the tunnel. So no task depends on the broker or on an agent.

Both links carry the frames of frames.py. tui/gpudeck_slurm/steps/run.py is the other end.

    from srun   REQUEST        start: the order, or nothing if that came through the tunnel
                DATA, EOF      standard input, of which the next chunk waits for an OFFSET
                SIGNAL         a name without SIG
    to srun     READY          over TCP, first of all: the secret that came with the order
                DATA, STDERR   a task's id in four bytes, then its output
                EXIT           a task's id, and its exit code or minus the signal that killed it
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from math import inf
from typing import Any

from gpudeck_agent.supervisor import frames
from gpudeck_agent.supervisor.signals import GracefulStop, send_to_pids, signal_job
from gpudeck_agent.supervisor.system import (
    become_subreaper,
    own_descendants,
    wake_on_signals,
)

_Json = dict[str, Any]

_CONNECT_TIMEOUT_S = 20
_GRACE_WITHOUT_SRUN_S = 30
_STOP_POLL_MS = 50
_CARD_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "SLURM_STEP_GPUS")
# Only srun says when the tasks get these.
_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def main(argv: list[str]) -> None:
    """Serve the socket whose descriptor is given or, without one, the srun that stdin names."""
    order = None if argv else json.load(sys.stdin)
    link = _call_back(order) if order else socket.socket(fileno=int(argv[0]))
    link.set_inheritable(False)
    _Runner(link).run(order)


def _call_back(order: _Json) -> socket.socket:
    """Connect to srun, and go on in the background, which ends the tunnel's command."""
    address = (order["address"], order["port"])
    try:
        link = socket.create_connection(address, _CONNECT_TIMEOUT_S)
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.sendall(frames.encode(frames.READY, order["secret"].encode()))
    except OSError as error:
        sys.exit(f"cannot reach srun at {address[0]}, port {address[1]}: {error.strerror or error}")
    left_the_tunnel, tell_parent = os.pipe()
    if os.fork():
        os.close(tell_parent)
        os.read(left_the_tunnel, 1)
        os._exit(0)
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    os.close(tell_parent)
    return link


class _Runner:
    """The event loop of one step on one host."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._is_linked = True
        self._incoming = frames.FrameReader()
        self._tasks: dict[int, int] = {}
        """The ids of the running tasks, by pid."""
        self._outputs: dict[int, tuple[int, int]] = {}
        """By descriptor, the kind of frame that its bytes go in, and the task's id."""
        self._inputs: dict[int, bytes] = {}
        """By descriptor, the input that a task has yet to take."""
        self._owes_offset = False
        self._has_started = False
        self._stop: GracefulStop | None = None
        become_subreaper()
        self._wakeup = wake_on_signals((signal.SIGCHLD, *_IGNORED))

    def run(self, order: _Json | None) -> None:
        """Wait for srun's order to start, run the tasks, and kill leftover processes."""
        while self._tasks or (self._is_linked and not self._has_started):
            ready = self._wait()
            if self._link.fileno() in ready:
                self._receive(order)
            for fd in ready & self._outputs.keys():
                self._forward(fd)
            self._feed_tasks()
            self._reap()
            if self._stop:
                self._stop.step()
        send_to_pids(signal.SIGKILL, (each.pid for each in own_descendants()))
        self._drain(list(self._outputs))
        # Closing a socket that has unread bytes would discard what was sent last.
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)
            while self._link.recv(frames.CHUNK_BYTES):
                continue

    def _wait(self) -> set[int]:
        poll = select.poll()
        for fd in (self._wakeup, *self._outputs, *[self._link.fileno()] * self._is_linked):
            poll.register(fd, select.POLLIN)
        for fd in (fd for fd, pending in self._inputs.items() if pending):
            poll.register(fd, select.POLLOUT)
        ready = {fd for fd, _ in poll.poll(_STOP_POLL_MS if self._stop else None)}
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
        return ready

    def _receive(self, order: _Json | None) -> None:
        data = b""
        with suppress(OSError):
            data = self._link.recv(frames.CHUNK_BYTES)
        if not data:
            self._is_linked = False
            self._begin_stop(_GRACE_WITHOUT_SRUN_S)
        self._incoming.add(data)
        for frame in self._incoming:
            self._obey(frame[0], frame[1:], order)

    def _obey(self, kind: int, payload: bytes, order: _Json | None) -> None:
        if kind == frames.REQUEST and not self._has_started:
            self._has_started = True
            self._start_tasks(order or json.loads(payload))
        elif kind == frames.DATA:
            self._inputs = dict.fromkeys(self._inputs, payload)
            self._owes_offset = True
        elif kind == frames.EOF:
            while self._inputs:
                os.close(self._inputs.popitem()[0])
        elif kind == frames.SIGNAL and payload == b"TERM":
            self._begin_stop(inf)  # the supervisor or srun ends the grace time
        elif kind == frames.SIGNAL:
            signal_job(own_descendants(), payload.decode())

    def _begin_stop(self, grace_s: float) -> None:
        if self._stop:
            self._stop.kill_at = min(self._stop.kill_at, self._stop.began_at + grace_s)
        else:
            self._stop = GracefulStop(own_descendants, grace_s)
            self._stop.terminate()

    def _start_tasks(self, order: _Json) -> None:
        emptied: set[str] = set()
        for task in order["tasks"]:
            try:
                with ExitStack() as opened:
                    streams = [
                        self._open_stream(order, task, fd, emptied, opened) for fd in range(3)
                    ]
                    child = subprocess.Popen(
                        order["cmd"],
                        cwd=order["cwd"],
                        env=_task_env(order, task),
                        stdin=streams[0],
                        stdout=streams[1],
                        stderr=streams[2],
                        umask=order["umask"],
                        process_group=0,
                    )
                child.returncode = 0  # `_reap` collects the child, so Popen must not
                self._tasks[child.pid] = task["id"]
            except OSError as error:
                text = os.fsencode(f"srun: error: {error.filename}: {error.strerror}\n")
                self._send(frames.encode(frames.STDERR, task["id"].to_bytes(4) + text))
                # Slurm's code for a task that could not be started is the system's error number.
                self._send(frames.encode_json(frames.EXIT, task=task["id"], code=error.errno or 1))

    def _open_stream(
        self, order: _Json, task: _Json, target: int, emptied: set[str], opened: ExitStack
    ) -> int:
        """Return what becomes a task's descriptor `target`: srun's own, the link, or a file."""
        way = task["streams"][target]
        if way == "inherit":
            return target
        if way == "link":
            read_end, write_end = os.pipe()
            fd, ours = (write_end, read_end) if target else (read_end, write_end)
            os.set_blocking(ours, False)
            if target:
                self._outputs[ours] = (frames.DATA if target == 1 else frames.STDERR, task["id"])
            else:
                self._inputs[ours] = b""
        elif target:
            truncate = 0 if order["append"] or way in emptied else os.O_TRUNC
            emptied.add(way)
            os.umask(order["umask"])
            os.makedirs(os.path.dirname(way), exist_ok=True)
            fd = os.open(way, os.O_WRONLY | os.O_CREAT | os.O_APPEND | truncate, 0o666)
        else:
            fd = os.open(way, os.O_RDONLY)
        opened.callback(os.close, fd)
        return fd

    def _forward(self, fd: int) -> bool:
        """Send on one read of a task's output. Return whether there was any."""
        try:
            data = os.read(fd, frames.CHUNK_BYTES)
        except BlockingIOError:
            return False
        kind, task_id = self._outputs[fd]
        if data:
            self._send(frames.encode(kind, task_id.to_bytes(4) + data))
        else:
            del self._outputs[fd]
            os.close(fd)
        return bool(data)

    def _drain(self, fds: list[int]) -> None:
        """Send these pipes' present contents. One read is enough, unless a task enlarged a pipe."""
        for fd in fds:
            for _ in range(4):
                if not self._forward(fd):
                    break

    def _feed_tasks(self) -> None:
        for fd, pending in list(self._inputs.items()):
            try:
                self._inputs[fd] = pending[os.write(fd, pending) :] if pending else b""
            except BlockingIOError:
                continue
            except OSError:  # the task reads no more
                del self._inputs[fd]
                os.close(fd)
        if self._owes_offset and not any(self._inputs.values()):
            self._owes_offset = False
            self._send(frames.encode(frames.OFFSET))

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                if pid in self._tasks:
                    task_id = self._tasks.pop(pid)
                    self._drain([fd for fd, (_, each) in self._outputs.items() if each == task_id])
                    code = os.waitstatus_to_exitcode(status)
                    self._send(frames.encode_json(frames.EXIT, task=task_id, code=code))

    def _send(self, frame: bytes) -> None:
        with suppress(OSError):  # `_receive` notices that srun has gone
            self._link.sendall(frame)


def _task_env(order: _Json, task: _Json) -> dict[str, str]:
    """Return a task's variables: srun's, then this host's own, then the task's."""
    own = {
        name: value
        for name, value in os.environ.items()
        if any(fnmatchcase(name, pattern) for pattern in order["host_variables"])
    }
    env: dict[str, str] = order["env"] | own | task["env"]
    if "SLURM_JOB_GPUS" in os.environ:
        env["SLURM_STEP_GPUS"] = os.environ["SLURM_JOB_GPUS"]
    if task["cards"] is not None:
        for name in env.keys() & _CARD_LISTS:
            cards = env[name].split(",")
            env[name] = ",".join(cards[at] for at in task["cards"] if at < len(cards))
    return env
