"""The supervisor's two entry points: `main` runs one attempt, and `serve` is the fork server.

On a local worker the agent starts one fork server, which forks supervisors on request, so that a
job does not wait for Python to start. On a Slurm node `main` is the batch script.
"""

import gc
import os
import resource
import signal
import socket
import sys
from contextlib import suppress

from gpudeck_agent.supervisor.journal import PLAN_FILE
from gpudeck_agent.supervisor.launch import inherited_env
from gpudeck_agent.supervisor.lifecycle import supervise
from gpudeck_agent.supervisor.monitor import SignalListener, reset_signals
from gpudeck_agent.supervisor.plan import READY, decode_plan
from gpudeck_agent.supervisor.system import boot_id


def main() -> None:
    """Supervise the attempt whose folder is the first argument, following its plan.json."""
    reset_signals()
    try:
        with open(f"{sys.argv[1]}/{PLAN_FILE}", "rb") as file:
            plan = decode_plan(file.read())
        supervise(plan, SignalListener())
    except OSError as error:
        sys.exit(f"The supervisor cannot take {sys.argv[1]}: {error.strerror}.")


def serve(open_files: int) -> None:
    """Fork a supervisor for each socket that arrives over standard input, until that closes.

    `open_files` is the soft limit for supervisors and their jobs, since the agent raised its own.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, hard))
    control = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    reset_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # These two cache their results, which every child then inherits.
    boot_id()
    inherited_env()
    gc.freeze()
    while fds := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=fds[0]) as channel, suppress(OSError):
            channel.set_inheritable(False)
            channel.setblocking(True)
            if os.fork() == 0:
                try:
                    control.close()
                    _serve_plans(channel)
                except Exception:
                    sys.excepthook(*sys.exc_info())  # the agent copies this to its log
                finally:
                    os._exit(0)


def _serve_plans(channel: socket.socket) -> None:
    """Supervise one plan after another, since for a short job the fork is most of the cost.

    A supervisor that still has children takes no further plan: they would count as the next job's.
    """
    listener = SignalListener()
    while plan := _next_line(channel, listener):
        try:
            supervise(decode_plan(plan), listener)
        except OSError as error:
            channel.sendall(f"{error.strerror}\n".encode())
            return
        if listener.terminated or _has_children():
            return
        channel.sendall(READY)


def _next_line(channel: socket.socket, listener: SignalListener) -> bytes:
    """Wait for the next plan. Return no bytes once the agent hangs up or SIGTERM arrives."""
    line = b""
    while not line.endswith(b"\n"):
        if listener.terminated:
            return b""
        is_readable, _ = listener.wait([channel.fileno()], None)
        if is_readable:
            more = channel.recv(2**16)
            if not more:
                return b""
            line += more
    return line


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True
