"""Handles processes that have no supervisor: adopted ones, and those whose supervisor died.

Here the agent does a supervisor's work itself, with the same code from supervisor/signals.py.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from threading import Event

import psutil

from gpudeck.models.agent import Assignment
from gpudeck.models.state import Ending
from gpudeck_agent.attempt_folder import AttemptFolder
from gpudeck_agent.executors.base import Alive, ExecutionState, Gone, NotStarted, StartFailed
from gpudeck_agent.supervisor.job_units import release_slice
from gpudeck_agent.supervisor.journal import AttemptStatus, Journal
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.privileges import Account, try_as
from gpudeck_agent.supervisor.signals import GracefulStop
from gpudeck_agent.supervisor.system import (
    ProcessInfo,
    boot_id,
    list_processes,
    read_process,
    remove_job_resources,
    run_quietly,
    with_descendants,
)
from gpudeck_agent.threads import run_in_thread

_ADOPTED_ENDED = "The adopted process ended; only its parent knows its exit code."
_OTHER_USERS_PROCESS = "The process belongs to another user and was left running."


class AdoptedProcesses:
    """The executor for processes that were started outside the queue.

    The agent can watch and stop such a process, but has neither its output nor its exit code.
    """

    def __init__(self) -> None:
        self._cleanups = BackgroundCleanups()

    def start(self, folder: AttemptFolder, assignment: Assignment, plan: Plan) -> None:
        """Record the process in the attempt's status file, as a supervisor would record a start."""
        found = read_process(assignment.adopt_pid or 0)
        if not found or found.zombie:
            raise StartFailed(_ADOPTED_ENDED, Ending.ADOPTED_ENDED)
        if plan.owner and _real_uid(found.pid) != plan.owner.uid:
            raise StartFailed(f"Process {found.pid} does not belong to {plan.owner.login}.")
        with suppress(OSError), closing(Journal(folder.path)) as journal:
            journal.add(
                account=plan.account,
                boot=boot_id(),
                clock=time.time() - time.monotonic(),
                pid=found.pid,
                pid_born=found.start_time,
                started_at=time.monotonic() - process_age_s(found.pid),
            )

    def find(self, folder: AttemptFolder) -> ExecutionState:
        """Return whether the process is alive, and carry out any requested stop."""
        status = folder.status()
        if status.pid is None:
            return NotStarted()
        if not folder.is_stop_requested():
            return (
                Alive() if live_main_process(status) else Gone(Ending.ADOPTED_ENDED, _ADOPTED_ENDED)
            )
        if not self._cleanups.is_done(folder.key, lambda: _stop_adopted(folder, status)):
            return Alive()
        return Gone(
            Ending.ADOPTED_ENDED,
            _ADOPTED_ENDED,
            note=_OTHER_USERS_PROCESS if live_main_process(status) else None,
        )

    def stop(self, folder: AttemptFolder) -> None:
        """Do nothing: `find`, which follows, begins the stop."""


def process_age_s(pid: int) -> float:
    """Return the seconds since a process started, or 0 if that is unknown."""
    try:
        return max(0, time.time() - psutil.Process(pid).create_time())
    except psutil.Error:
        return 0


def _real_uid(pid: int) -> int | None:
    try:
        return int(psutil.Process(pid).uids().real)
    except psutil.Error:
        return None


def process_tree(status: AttemptStatus) -> ProcessTree:
    """Find an adopted process and its descendants, but not its session: some user's terminal."""
    return ProcessTree(lambda each: (each.pid, each.start_time) == (status.pid, status.pid_born))


def _stop_adopted(folder: AttemptFolder, status: AttemptStatus) -> None:
    stop = GracefulStop(process_tree(status), folder.record().assignment.grace_s)
    try_as(Account.load(status.account), stop.run)


class BackgroundCleanups:
    """Runs stops in threads, since a stop may take its whole grace time."""

    def __init__(self) -> None:
        self._done: dict[str, Event] = {}

    def is_done(self, key: str, work: Callable[[], object]) -> bool:
        """Return whether the work for a key has finished. The first call starts that work."""
        if key not in self._done:
            self._done[key] = Event()
            run_in_thread(self._run, key, work)
            self._done[key].wait(0.02)
        if not self._done[key].is_set():
            return False
        del self._done[key]
        return True

    def _run(self, key: str, work: Callable[[], object]) -> None:
        try:
            work()
        finally:
            self._done[key].set()


class ProcessTree:
    """Lists a job's processes at each call, and remembers those that lose their parent."""

    def __init__(self, is_root: Callable[[ProcessInfo], bool]) -> None:
        self._is_root = is_root
        self._known: set[tuple[int, str]] = set()

    def __call__(self) -> list[ProcessInfo]:
        table = [each for each in list_processes() if each.pid != os.getpid()]
        roots = (e.pid for e in table if (e.pid, e.start_time) in self._known or self._is_root(e))
        members = with_descendants(table, roots)
        self._known.update((each.pid, each.start_time) for each in members)
        return members


def live_main_process(status: AttemptStatus) -> ProcessInfo | None:
    """Return the job's first process, if that is alive on this machine."""
    found = read_process(status.pid) if status.pid and status.boot == boot_id() else None
    return found if found and found.start_time == status.pid_born and not found.zombie else None


def terminate_supervisor(status: AttemptStatus) -> None:
    """Send SIGTERM to a supervisor, which then stops its job.

    Being the parent of that job proves that the pid is still the supervisor's.
    """
    first = live_main_process(status)
    if first and first.parent == status.supervisor:
        with suppress(OSError):
            os.kill(first.parent, signal.SIGTERM)


def stop_orphaned_job(folder: AttemptFolder, was_just_alive: bool) -> None:
    """Stop the processes of a job whose supervisor died, and remove its container and folders.

    `was_just_alive` says that the supervisor lived a moment ago, so the job's pid has not been
    reused.
    """
    status = folder.status()
    grace_s = 30.0
    with suppress(OSError, ValueError):
        grace_s = folder.record().assignment.grace_s
    variables = {
        "GPUDECK_ATTEMPT": folder.key.split(".")[1],
        "GPUDECK_CHECKPOINT_DIR": status.checkpoint_dir or "none",
    }
    leader = read_process(status.pid) if status.pid else None
    owns_session = leader.start_time == status.pid_born if leader else was_just_alive

    def is_root(each: ProcessInfo) -> bool:
        return (owns_session and each.session == status.pid) or _has_variables(each.pid, variables)

    owner = Account.load(status.account)
    try_as(owner, GracefulStop(ProcessTree(is_root), grace_s).run)
    run_quietly(status.cleanup_cmd or (), owner.login_env() if owner else os.environ, owner)
    remove_job_resources(status.tmp_dir, status.cgroup, owner)
    release_slice(status.slice, is_system=bool(owner))


def _has_variables(pid: int, variables: Mapping[str, str]) -> bool:
    """Return whether a process was started with all of these variables.

    That identifies a process that has left the job's session and lost its parent.
    """
    try:
        environ = psutil.Process(pid).environ()
    except (psutil.Error, OSError):
        return False
    return all(environ.get(name) == value for name, value in variables.items())
