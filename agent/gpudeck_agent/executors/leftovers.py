"""Stops processes that no supervisor watches."""

import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from threading import Event

import psutil

from gpudeck_agent.folder import AttemptFolder
from gpudeck_agent.supervisor.journal import Status
from gpudeck_agent.supervisor.removal import remove_traces
from gpudeck_agent.supervisor.stopping import Stopper, run_quietly
from gpudeck_agent.supervisor.system import Process, boot_id, family, process, processes
from gpudeck_agent.threads import aside


class Clearing:
    """Stops that take their grace time, off the loop."""

    def __init__(self) -> None:
        self._done: dict[str, Event] = {}

    def is_done(self, key: str, work: Callable[[], object]) -> bool:
        """The first call for a key begins the work."""
        if key not in self._done:
            self._done[key] = Event()
            aside(self._run, key, work)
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


class Tree:
    """Finds a job's processes again and again. One that loses its parent is still known."""

    def __init__(self, is_root: Callable[[Process], bool]) -> None:
        self._is_root = is_root
        self._known: set[tuple[int, str]] = set()

    def __call__(self) -> list[Process]:
        table = [each for each in processes() if each.pid != os.getpid()]
        roots = (e.pid for e in table if (e.pid, e.born) in self._known or self._is_root(e))
        members = family(table, roots)
        self._known.update((each.pid, each.born) for each in members)
        return members


def first_process(status: Status) -> Process | None:
    """The job's own, while it lives on this machine."""
    found = process(status.pid) if status.pid and status.boot == boot_id() else None
    return found if found and found.born == status.pid_born and not found.zombie else None


def terminate_supervisor(status: Status) -> None:
    """It then stops its job. Being that job's parent proves that the pid is still its own."""
    if (first := first_process(status)) and first.parent == status.supervisor:
        with suppress(OSError):
            os.kill(first.parent, signal.SIGTERM)


def clear_after_supervisor(folder: AttemptFolder, is_fresh: bool) -> None:
    """`is_fresh`: the supervisor lived a moment ago, so the job's pid has not been reused."""
    status, grace_s, marks = folder.status(), 30.0, {}
    with suppress(OSError, ValueError):
        assignment = folder.record().assignment
        grace_s = assignment.grace_s
        marks = {"GPUDECK_ATTEMPT": str(assignment.attempt)}
        marks["GPUDECK_CHECKPOINT_DIR"] = status.checkpoint_dir or "none"
    leader = process(status.pid) if status.pid else None
    owns_session = leader.born == status.pid_born if leader else is_fresh

    def is_root(each: Process) -> bool:
        return (owns_session and each.session == status.pid) or _bears(each.pid, marks)

    Stopper(Tree(is_root), grace_s).run()
    run_quietly(status.cleanup_cmd or (), os.environ)
    remove_traces(status.tmp_dir, status.cgroup)


def _bears(pid: int, marks: Mapping[str, str]) -> bool:
    """One that left the session and lost its parent still has the job's variables."""
    try:
        environ = psutil.Process(pid).environ()
    except (psutil.Error, OSError):
        return False
    return bool(marks) and all(environ.get(name) == value for name, value in marks.items())
