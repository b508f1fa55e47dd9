"""The supervisor's end of a job's tunnels, which answers the agent and owns the sessions.

A client that attaches is handed to the job's terminal. Any other tunnel gets a session (session.py)
in a forked process, which gives up root before it reads a byte. A session's processes are in the
job but not of it: no signal for the job goes to them, and they have no part in its result.
"""

import os
import signal
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from gpudeck_agent.supervisor import frames
from gpudeck_agent.supervisor.launch import join_job_limits
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.privileges import OwnerProcess, detach_from_parent
from gpudeck_agent.supervisor.session import JobContext, serve_session
from gpudeck_agent.supervisor.signals import send_to_pids
from gpudeck_agent.supervisor.system import (
    ProcessInfo,
    list_processes,
    own_cgroup,
    with_descendants,
)
from gpudeck_agent.supervisor.terminal import Terminal

# For a session to stop its processes and send their last output.
_END_TIMEOUT_S = 2


class JobTunnels:
    """The tunnels into one running job."""

    def __init__(
        self, plan: Plan, env: dict[str, str], first_pid: int, terminal: Terminal | None
    ) -> None:
        self._plan = plan
        self._env = env
        self._first_pid = first_pid
        self._terminal = terminal
        self.sessions: set[int] = set()
        """The pids of the sessions. The monitor removes each as it reaps it."""

    def answer(self, names: Iterable[str], processes: Callable[[], list[ProcessInfo]]) -> None:
        """Answer the sockets among the names in the attempt's folder. `processes` are the job's."""
        for name in names:
            with suppress(OSError):  # the agent has given up, or the host is out of processes
                if name.endswith(frames.ATTACH_SUFFIX) and self._terminal:
                    self._terminal.attach(frames.take_socket(self._plan.folder, name))
                elif name.endswith(frames.SESSION_SUFFIX):
                    with frames.take_socket(self._plan.folder, name) as channel:
                        job = JobContext(self._plan, self._env, processes)
                        self.sessions.add(self._fork_session(channel, job))

    def end_sessions(self, wait: Callable[[float], None]) -> None:
        """End the sessions with the job. `wait` reaps children, for up to the given deadline."""
        deadline = time.monotonic() + _END_TIMEOUT_S
        send_to_pids(signal.SIGTERM, self.sessions)
        while self.sessions and time.monotonic() < deadline:
            wait(deadline)
        if self.sessions:
            left = with_descendants(list_processes(), self.sessions)
            send_to_pids(signal.SIGKILL, (each.pid for each in left))

    def _fork_session(self, channel: socket.socket, job: JobContext) -> int:
        plan = self._plan
        keep_fds = [channel.fileno()]
        if plan.owner:
            child = OwnerProcess(
                plan.owner,
                lambda _: serve_session(channel, job),
                keep_fds=keep_fds,
                as_root=partial(join_job_limits, plan),
            )
            child.close()
            return child.pid
        pid = os.fork()
        if pid == 0:
            try:
                detach_from_parent(keep_fds)
                is_limited = self._join_cgroup()
                serve_session(channel, job._replace(launcher=() if is_limited else plan.launcher))
            finally:
                os._exit(0)
        return pid

    def _join_cgroup(self) -> bool:
        """Move this process to the cgroup of a job that has its own, and say whether that worked.

        A user cannot move a process from a login session into a scope of their systemd. A command
        then gets a scope of its own, with the same limits.
        """
        if not (self._plan.cgroup or self._plan.launcher or self._plan.late_scope):
            return True
        try:
            with open(f"{own_cgroup(pid=self._first_pid)}/cgroup.procs", "wb", buffering=0) as file:
                file.write(b"0")
        except OSError:
            return False
        return True
