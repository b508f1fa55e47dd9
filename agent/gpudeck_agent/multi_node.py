"""What is special about a task of a multi-node job: its start, its variables and its failure."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from threading import Event

from gpudeck.models.agent import Assignment, NodeGroup
from gpudeck.models.state import Ending
from gpudeck_agent.attempt_folder import AttemptFolder
from gpudeck_agent.executors.base import StartFailed
from gpudeck_agent.owners import Owner
from gpudeck_agent.supervisor.launch import (
    CannotStart,
    check_cwd,
    check_python_environment,
    resolve_program,
)
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.ports import reserve_port

_HOLD_COMMAND = ["/bin/sh", "-c", "exec sleep 2147483647"]

_TAIL_BYTES = 64 * 1024
_PEER_ERROR = re.compile(
    rb"Connection (?:closed|reset) by (?:remote )?peer|DistNetworkError|RendezvousConnectionError"
    rb"|ncclRemoteError|remote process exited|Watchdog caught collective operation timeout"
    rb"|gloo/transport/.*(?:Broken pipe|Socket closed|Socket unexpectedly closed|Timed out)"
)
_EXCEPTION = re.compile(rb"^(?:\[\w+\]: ?)?[\w.]*(?:Error|Exception): .*", re.MULTILINE)
# torchrun's summary, where the first of its workers to fail had SIGBUS, SIGKILL or SIGSEGV.
_WORKER_KILLED = re.compile(rb"Root Cause.*?exitcode +: -(?:7|9|11)\b", re.DOTALL)


class StartBarrier:
    """Keeps a prepared task waiting, in its own thread, until every rank is ready."""

    def __init__(self, on_ready: Callable[[], None]) -> None:
        self.ready_port: int | None = None
        """For the agent's reports: set exactly while the task waits."""
        self._on_ready = on_ready
        self._master_port = 0
        self._opened = Event()

    def wait(self) -> int:
        """Report the task as ready, and return the port of rank 0 once the barrier opens."""
        self.ready_port = _free_port()
        self._on_ready()
        self._opened.wait()
        self.ready_port = None
        return self._master_port

    def open(self, master_port: int = 0) -> bool:
        """Let the task go on, to start or to be stopped. Return False if that is a repeat."""
        if self._opened.is_set():
            return False
        self._master_port = master_port
        self.ready_port = None
        self._opened.set()
        return True


def wait_for_peers(
    plan: Plan, assignment: Assignment, owner: Owner, barrier: StartBarrier, interface: str | None
) -> Plan:
    """Wait at the barrier, and return the plan that joins the other ranks. Raises StartFailed."""
    group = assignment.group
    assert group
    if group.holds_only:
        plan = plan.replace(cmd=_HOLD_COMMAND, warn_signal=None, idle_timeout_s=None)
        plan = plan.replace(stdin=None, stdout=None, stderr=None)
    # What the supervisor would find missing must be found now, or the other ranks would start.
    path = plan.env.get("PATH", owner.base_env().get("PATH"))
    missing = owner.call(partial(_find_missing, plan, path, in_container=bool(assignment.image)))
    if missing:
        detail, reason = missing
        raise StartFailed(detail, Ending(reason))
    port = barrier.wait()

    processes = max(assignment.claim.gpus, 1)
    env = _default_variables(processes, interface) | plan.env | _group_variables(group, port)
    if assignment.slurm and interface:
        env["GPUDECK_NODE_INTERFACE"] = interface  # `srun` passes on only a script's own choice
    env.pop("LOCAL_RANK", None)  # Lightning would assume that its workers are started already
    plan = plan.replace(env=env, reports_idle=True)
    return _tell_accelerate(plan, group, port, processes)


def has_lost_peer(folder: AttemptFolder) -> bool:
    """Whether a failed task's output shows that the cause was the loss of another rank."""
    with suppress(OSError):
        tail = folder.read_log(max(0, folder.log_size() - _TAIL_BYTES), _TAIL_BYTES)
        peer_error, exception = _PEER_ERROR.search(tail), _EXCEPTION.search(tail)
        if peer_error and not _WORKER_KILLED.search(tail):
            return exception is None or peer_error.start() < exception.end()
    return False


def _find_missing(plan: Plan, path: str | None, *, in_container: bool) -> tuple[str, str] | None:
    """Return what a task lacks on this host, as a sentence and an `Ending`, or None."""
    try:
        check_cwd(plan)
        check_python_environment(plan)
        if not in_container:
            resolve_program(plan, path)
    except CannotStart as error:
        return str(error), error.reason
    return None


def _free_port() -> int:
    """Return a port that is free now, and that no job on this host has reserved."""
    reservation = reserve_port()
    if reservation is None:
        raise StartFailed("The host has no free port for the job.")
    with reservation:
        return int(reservation.getsockname()[1])


def _default_variables(processes: int, interface: str | None) -> dict[str, str]:
    """Return the variables that the job, or else the agent's own environment, may set instead."""
    defaults = {"PET_NPROC_PER_NODE": str(processes)}
    if interface:
        defaults |= {"NCCL_SOCKET_IFNAME": interface, "GLOO_SOCKET_IFNAME": interface}
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def _group_variables(group: NodeGroup, port: int) -> dict[str, str]:
    """Return the variables by which the ranks find each other. torchrun reads the PET_ ones."""
    shared = {
        "NNODES": str(len(group.hosts)),
        "NODE_RANK": str(group.rank),
        "MASTER_ADDR": group.addresses[0],
        "MASTER_PORT": str(port),
    }
    return {
        **shared,
        **{f"PET_{name}": value for name, value in shared.items()},
        "GPUDECK_NODE_IPS": " ".join(group.addresses),
        "GPUDECK_NODE_NAMES": " ".join(group.hosts),
    }


def _tell_accelerate(plan: Plan, group: NodeGroup, port: int, processes: int) -> Plan:
    """Describe the hosts to `accelerate launch`, which takes them from flags and not variables.

    The flags go first, so that the user's own win.
    """
    at = _accelerate_flags_position(plan.cmd)
    if at is None:
        return plan
    nodes = len(group.hosts)
    flags = [
        f"--num_machines={nodes}",
        f"--num_processes={nodes * processes}",
        f"--machine_rank={group.rank}",
        f"--main_process_ip={group.addresses[0]}",
        f"--main_process_port={port}",
    ]
    env = plan.env
    if processes == 1:
        # With one device, Accelerate starts the script directly, and sets no rank.
        env = env | {"RANK": str(group.rank), "WORLD_SIZE": str(nodes)}
        env |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return plan.replace(cmd=[*plan.cmd[:at], *flags, *plan.cmd[at:]], env=env)


def _accelerate_flags_position(cmd: Sequence[str]) -> int | None:
    """Return where the flags of `accelerate launch` begin, also behind `uv run` and the like."""
    for at, word in enumerate(map(os.path.basename, cmd)):
        if word in ("accelerate-launch", "accelerate.commands.launch"):
            return at + 1
        if word == "accelerate" and list(cmd[at + 1 : at + 2]) == ["launch"]:
            return at + 2
    return None
