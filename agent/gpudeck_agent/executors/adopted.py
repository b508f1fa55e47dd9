"""Watches processes that were started outside the queue, whose output and exit code it lacks."""

import time
from contextlib import closing, suppress

import psutil

from gpudeck.models.agent import Assignment
from gpudeck.models.state import Ending
from gpudeck_agent.executors.base import Alive, Gone, Sighting, StartFailed, Unstarted
from gpudeck_agent.executors.leftovers import Clearing, Tree, first_process
from gpudeck_agent.folder import AttemptFolder
from gpudeck_agent.supervisor.journal import Journal, Status
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.stopping import Stopper
from gpudeck_agent.supervisor.system import boot_id, process

_ENDED = "The adopted process ended; only its parent knows its exit code."
_NOT_OURS = "The process belongs to another user and was left running."


class Adopted:
    def __init__(self) -> None:
        self._clearing = Clearing()

    def start(self, folder: AttemptFolder, assignment: Assignment, plan: Plan) -> None:
        found = process(assignment.adopt_pid or 0)
        if not found or found.zombie:
            raise StartFailed(_ENDED, Ending.ADOPTED_ENDED)
        with suppress(OSError), closing(Journal(folder.path)) as journal:
            journal.add(
                boot=boot_id(),
                clock=time.time() - time.monotonic(),
                pid=found.pid,
                pid_born=found.born,
                started_at=time.monotonic() - age_s(found.pid),
            )

    def find(self, folder: AttemptFolder) -> Sighting:
        status = folder.status()
        if status.pid is None:
            return Unstarted()
        if not folder.stop_asked():
            return Alive() if first_process(status) else Gone(Ending.ADOPTED_ENDED, _ENDED)
        if not self._clearing.is_done(folder.key, lambda: _stop(folder, status)):
            return Alive()
        return Gone(Ending.ADOPTED_ENDED, _ENDED, note=_NOT_OURS if first_process(status) else None)

    def stop(self, folder: AttemptFolder) -> None:
        """`find`, which follows, begins the stop."""


def age_s(pid: int) -> float:
    try:
        return max(0, time.time() - psutil.Process(pid).create_time())
    except psutil.Error:
        return 0


def process_tree(status: Status) -> Tree:
    """Find an adopted process and its descendants, but not its session: some user's terminal."""
    return Tree(lambda each: (each.pid, each.born) == (status.pid, status.pid_born))


def _stop(folder: AttemptFolder, status: Status) -> None:
    Stopper(process_tree(status), folder.record().assignment.grace_s).run()
