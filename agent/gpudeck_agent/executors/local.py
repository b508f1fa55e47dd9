"""Runs attempts on this machine, each under a supervisor from a fork server."""

import errno
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from gpudeck.models.agent import Assignment, Probe, ProbeResult
from gpudeck.models.state import Ending
from gpudeck.models.worker import HostFacts
from gpudeck.units import GIB
from gpudeck_agent import open_files
from gpudeck_agent.attempt_folder import AttemptFolder
from gpudeck_agent.attempts import TrackedAttempt
from gpudeck_agent.executors.base import (
    FILES_REMOVED,
    Alive,
    ExecutionState,
    Gone,
    NotStarted,
    supervisor_fault,
)
from gpudeck_agent.executors.memory_limits import MemoryLimits
from gpudeck_agent.executors.unsupervised import BackgroundCleanups, stop_orphaned_job
from gpudeck_agent.supervisor.journal import CHECK_ORDERS_SIGNAL, Journal, is_locked, read_status
from gpudeck_agent.supervisor.plan import PYTHON_FLAGS, READY, Plan
from gpudeck_agent.threads import log_message

_MAX_START_TRIES = 5
_KILLED = Gone(
    Ending.SUPERVISOR_KILLED, "The job's supervisor was killed, so the job was stopped too."
)

_FORK_SERVER_CODE = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from gpudeck_agent.supervisor.main import serve; serve(int(sys.argv[2]))"
)
_IMPORT_ROOT = str(Path(__file__).parents[2])
_EXTRA_IDLE_S = 2
# The server and one spare stay this long, for the next job. An idle agent has neither.
_KEEP_WARM_S = 60
_SEND_TIMEOUT_S = 10


class LocalExecutor:
    """The executor for this machine; see `Executor` for its methods.

    A supervisor holds the lock on its attempt's status file for as long as it lives. That is how
    this executor finds the supervisors of an earlier run of the agent, and notices a dead one.
    """

    remote = False

    def __init__(self, root: Path, environ: Mapping[str, str], limits: MemoryLimits | None) -> None:
        """`limits` is None if the plans come with their limits, from `Confinement`."""
        self.root = root
        self._supervisors = SupervisorPool(environ)
        self._limits = limits
        self._cleanups = BackgroundCleanups()
        self._failed_tries: Counter[str] = Counter()
        self._seen_alive: set[str] = set()
        self._alive_since_tick: set[str] = set()

    def describe(self, facts: HostFacts) -> HostFacts:
        facts.notes += self._limits.notes() if self._limits else []
        return facts

    def start(self, folder: AttemptFolder, assignment: Assignment, plan: Plan) -> None:
        """Hand an attempt to a supervisor. After a failure `find` says NotStarted, for a retry."""
        if self._limits and assignment.claim.ram_gb and not assignment.image:
            plan = self._limits.apply(plan, folder.key, int(assignment.claim.ram_gb * GIB))
        # A container's runtime chooses its cgroup.
        if not (plan.scope or plan.launcher or plan.cgroup or assignment.image):
            plan = plan.replace(late_scope=f"gpudeck-{folder.key}.scope")
        try:
            self._supervisors.hand_over(folder.key, plan)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._supervisors.refusals[folder.key] = os.strerror(error.errno)

    def find(self, folder: AttemptFolder) -> ExecutionState:
        """Return an attempt's state, and stop the processes of a job whose supervisor died."""
        key = folder.key
        if self._supervisors.is_busy_with(key):
            return self._mark_alive(key)
        is_new = True
        try:
            with closing(Journal(folder.path)) as journal:
                is_new = journal.is_new
        except BlockingIOError:
            return self._mark_alive(key)
        except FileNotFoundError:
            if not os.path.exists(folder.start_record):
                return FILES_REMOVED
        except OSError as error:
            return Alive(f"The worker cannot use its disk: {error.strerror}")
        if is_locked(folder.start_record):  # the supervisor's status file was deleted
            return self._mark_alive(key)
        if is_new and not (os.path.exists(folder.start_record) or os.path.exists(folder.log)):
            return self._state_without_supervisor(key)
        if folder.status().ended_at is not None:
            return Alive()
        was_just_alive = key in self._seen_alive
        cleared = self._cleanups.is_done(key, lambda: stop_orphaned_job(folder, was_just_alive))
        if not cleared:
            return Alive()
        return FILES_REMOVED if is_new else _KILLED

    def stop(self, folder: AttemptFolder) -> None:
        """Wake the attempt's supervisor, so that it reads the stop file at once."""
        supervisor = folder.status().supervisor
        if supervisor:
            with suppress(OSError):
                os.kill(supervisor, CHECK_ORDERS_SIGNAL)

    def explain(self, folder: AttemptFolder) -> None:
        """Return None: on this machine the supervisor knows the cause best."""
        return

    def probe(self, probe: Probe) -> ProbeResult:
        return ProbeResult(id=probe.id)

    def tick(self, attempts: Mapping[str, TrackedAttempt]) -> None:
        """Look after the supervisors, and forget the attempts that are no longer in `attempts`."""
        self._continue_supervisors(attempts)
        self._supervisors.log_errors()
        self._supervisors.close_idle()
        self._seen_alive.intersection_update(attempts)
        for notes in (self._failed_tries, self._supervisors.refusals):
            for key in notes.keys() - attempts.keys():
                del notes[key]

    def close(self) -> None:
        self._supervisors.close()

    def _continue_supervisors(self, attempts: Mapping[str, TrackedAttempt]) -> None:
        """Undo any SIGSTOP, under which a supervisor would enforce no limit and see no cancel.

        A running process ignores SIGCONT, so sending it costs less than looking first.
        """
        pids = {attempts[key].status.supervisor for key in self._alive_since_tick & attempts.keys()}
        self._alive_since_tick.clear()
        for pid in filter(None, pids):
            with suppress(OSError):
                os.kill(pid, signal.SIGCONT)
        if None in pids:  # a plan has gone to a supervisor that has not yet claimed its attempt
            self._supervisors.continue_all()

    def _mark_alive(self, key: str) -> Alive:
        self._alive_since_tick.add(key)
        self._seen_alive.add(key)
        return Alive()

    def _state_without_supervisor(self, key: str) -> ExecutionState:
        """Return the state of an attempt that no supervisor has claimed.

        A full disk is waited out, but not a supervisor that cannot run at all.
        """
        cause = self._supervisors.refusals.pop(key, None)
        if cause:
            self._failed_tries[key] = 0
            return Alive(f"The worker cannot start the job yet: {cause}")
        self._failed_tries[key] += 1
        if self._failed_tries[key] > _MAX_START_TRIES:
            self._supervisors.log_errors()
            error = self._supervisors.last_error
            if error:
                return supervisor_fault(error, has_started=False)
            detail = "No supervisor could be started; the host may be out of memory or processes."
            return Gone(Ending.START_FAILED, detail)
        return NotStarted()


class _BusySupervisor(NamedTuple):
    """A supervisor that is running the attempt with this key."""

    key: str
    channel: socket.socket
    folder: str


class _IdleSupervisor(NamedTuple):
    """A supervisor that waits for another plan."""

    channel: socket.socket
    since: float


class _ForkServer(NamedTuple):
    """The fork server's process, and the socket that carries requests to fork."""

    process: subprocess.Popen[bytes]
    control: socket.socket


class SupervisorPool:
    """The fork server, and the supervisors that the server has forked for this run of the agent.

    Each supervisor has a socket, over which it takes a plan and replies when it is free again.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._busy: dict[int, _BusySupervisor] = {}
        self._replies = select.poll()
        self._idle: list[_IdleSupervisor] = []
        self._server: _ForkServer | None = None
        self._used_at = 0.0
        # Why a supervisor could not take an attempt, by its key.
        self.refusals: dict[str, str] = {}
        # The supervisors' standard error. They outlive the agent, so they must not hold its own.
        self._errors, self._errors_writer = os.pipe()
        os.set_blocking(self._errors, False)
        os.set_blocking(self._errors_writer, False)
        # The last line written there since an attempt was last handed over.
        self.last_error: str | None = None

    def hand_over(self, key: str, plan: Plan) -> None:
        """Send a plan to an idle supervisor or a new one. Raises OSError.

        A supervisor that gets only part of a plan does nothing with it.
        """
        line = plan.encode() + b"\n"
        self._used_at = time.monotonic()
        self._collect_replies()
        self.last_error = None
        while self._idle:
            with suppress(OSError):
                return self._send(key, plan.folder, self._idle.pop().channel, line)
        self._make_room()
        return self._send(key, plan.folder, self._fork(), line)

    def continue_all(self) -> None:
        """Send SIGCONT to the server and to the supervisors that it has forked."""
        if not self._server:
            return
        with suppress(psutil.Error, OSError):
            server = psutil.Process(self._server.process.pid)
            for process in (server, *server.children()):
                with suppress(psutil.Error):
                    process.resume()

    def is_busy_with(self, key: str) -> bool:
        """Return whether one of these supervisors is still working on an attempt."""
        self._collect_replies()
        return any(busy.key == key for busy in self._busy.values())

    def log_errors(self) -> None:
        """Copy to the agent's log the errors of supervisors that had no attempt to record them."""
        with suppress(BlockingIOError):
            text = os.read(self._errors, 2**16).decode(errors="replace").strip()
            if text:
                log_message(f"A supervisor failed.\n{text}")
                self.last_error = text.splitlines()[-1]

    def close_idle(self) -> None:
        """Let surplus supervisors exit, and after a quiet minute the rest and the server too."""
        self._collect_replies()
        now = time.monotonic()
        is_cold = now > self._used_at + _KEEP_WARM_S
        keep = 0 if is_cold else 1
        while len(self._idle) > keep and self._idle[0].since < now - _EXTRA_IDLE_S:
            self._idle.pop(0).channel.close()
        if is_cold:
            self._stop_server()

    def close(self) -> None:
        """Stop the fork server and hang up. Busy supervisors see their jobs to the end."""
        for busy in self._busy.values():
            busy.channel.close()
        for idle in self._idle:
            idle.channel.close()
        self._stop_server()
        os.close(self._errors)
        os.close(self._errors_writer)

    def _collect_replies(self) -> None:
        """Read the replies of the supervisors that have finished, refused their plan or died."""
        for fd, _ in self._replies.poll(0):
            self._replies.unregister(fd)
            key, channel, _ = self._busy.pop(fd)
            try:
                answer = channel.recv(4096)
            except OSError:
                answer = b""
            if answer == READY:
                self._idle.append(_IdleSupervisor(channel, time.monotonic()))
                continue
            channel.close()
            if answer:
                self.refusals[key] = answer.decode(errors="replace").strip()

    def _make_room(self) -> None:
        """Keep the supervisors' sockets to a quarter of the open files. Raises OSError.

        A supervisor that has claimed its attempt needs no socket, since its lock shows that it is
        alive. It then exits after its job instead of taking another.
        """
        most = open_files.current_limit() // 4
        if len(self._busy) < most:
            return
        for fd, busy in list(self._busy.items()):
            if read_status(busy.folder).boot:
                self._replies.unregister(fd)
                self._busy.pop(fd).channel.close()
        if len(self._busy) >= most:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    def _send(self, key: str, folder: str, channel: socket.socket, line: bytes) -> None:
        try:
            channel.sendall(line)
        except OSError:
            channel.close()
            raise
        self._busy[channel.fileno()] = _BusySupervisor(key, channel, folder)
        self._replies.register(channel, select.POLLIN)

    def _fork(self) -> socket.socket:
        """Have the server fork a supervisor, and return its socket. A dead server is replaced."""
        ours, theirs = socket.socketpair()
        ours.settimeout(_SEND_TIMEOUT_S)
        with theirs:
            try:
                socket.send_fds(self._server_socket(), [b"+"], [theirs.fileno()])
            except OSError:
                self._stop_server()
                socket.send_fds(self._server_socket(), [b"+"], [theirs.fileno()])
        return ours

    def _server_socket(self) -> socket.socket:
        """Return the socket to the fork server, starting the server if necessary."""
        if self._server:
            return self._server.control
        ours, theirs = socket.socketpair()
        ours.settimeout(_SEND_TIMEOUT_S)
        with theirs:
            python = [sys.executable, *PYTHON_FLAGS]
            server = subprocess.Popen(
                [*python, "-c", _FORK_SERVER_CODE, _IMPORT_ROOT, str(open_files.INHERITED_LIMIT)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=self._errors_writer,
                cwd="/",
                env=self._environ,
                start_new_session=True,
            )
        self._server = _ForkServer(server, ours)
        return ours

    def _stop_server(self) -> None:
        if self._server:
            self.continue_all()  # a stopped supervisor would never exit
            server, control = self._server
            self._server = None
            control.close()
            server.kill()
            server.wait()
