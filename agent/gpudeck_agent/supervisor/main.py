"""The two ways in: one attempt from its plan file, or a server that forks supervisors."""

import gc
import os
import signal
import socket
import sys
from contextlib import suppress

from gpudeck_agent.supervisor.attempt import supervise
from gpudeck_agent.supervisor.journal import PLAN
from gpudeck_agent.supervisor.launch import inherited_env
from gpudeck_agent.supervisor.plan import READY, decode_plan
from gpudeck_agent.supervisor.senses import Senses, reset_signals
from gpudeck_agent.supervisor.system import boot_id


def main() -> None:
    reset_signals()
    try:
        with open(f"{sys.argv[1]}/{PLAN}", "rb") as file:
            plan = decode_plan(file.read())
        supervise(plan, Senses())
    except OSError as error:
        sys.exit(f"The supervisor cannot take {sys.argv[1]}: {error.strerror}.")


def serve() -> None:
    """Forks a supervisor for each socket that comes over standard input, until that closes."""
    control = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    reset_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    boot_id(), inherited_env()  # cached once, for every child
    gc.freeze()
    while fds := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=fds[0]) as channel, suppress(OSError):
            channel.set_inheritable(False)
            channel.setblocking(True)
            if os.fork() == 0:
                try:
                    control.close()
                    _take_plans(channel)
                except Exception:
                    sys.excepthook(*sys.exc_info())  # the agent copies this to its log
                finally:
                    os._exit(0)


def _take_plans(channel: socket.socket) -> None:
    """One after another, since for a short job the fork would be most of the cost."""
    senses = Senses()
    while plan := _next_line(channel, senses):
        try:
            supervise(decode_plan(plan), senses)
        except OSError as error:
            channel.sendall(f"{error.strerror}\n".encode())
            return
        if senses.terminated or _has_children():
            return
        channel.sendall(READY)


def _next_line(channel: socket.socket, senses: Senses) -> bytes:
    line = b""
    while not line.endswith(b"\n"):
        if senses.terminated:
            return b""
        if senses.wait(channel.fileno(), None)[0]:
            if not (more := channel.recv(2**16)):
                return b""
            line += more
    return line


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True
