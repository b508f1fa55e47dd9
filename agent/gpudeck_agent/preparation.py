"""What must be there before an attempt starts: its files, its image and its plan."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpudeck.models.agent import Assignment
from gpudeck_agent.attempt import Attempt
from gpudeck_agent.executors.base import Containers, StartFailed
from gpudeck_agent.files.stager import Stager
from gpudeck_agent.planning import Planner
from gpudeck_agent.supervisor.plan import Plan


@dataclass(frozen=True)
class Preparer:
    planner: Planner
    stager: Stager
    containers: Containers | None

    def takes_time(self, assignment: Assignment) -> bool:
        return bool(assignment.manifest or assignment.image)

    def prepare(self, attempt: Attempt) -> Plan:
        """Raises StartFailed. Once a stop is wanted it returns early, with a plan not to run."""
        assignment, cwd = attempt.assignment, None
        if assignment.manifest:
            with _step(attempt, "stage files", "Staging its files"):
                cwd = self.stager.stage(assignment, attempt.stop_wanted)
        if not assignment.image:
            return self.planner.plan(attempt.folder, assignment, cwd)
        if not self.containers:
            raise StartFailed("This worker runs no containers.")
        with _step(attempt, "get the image", "Getting its image"):
            self.containers.prepare(assignment, attempt.stop_wanted)
        return self.containers.wrap(assignment, self.planner.plan(attempt.folder, assignment, cwd))


@contextmanager
def _step(attempt: Attempt, name: str, wait_reason: str) -> Iterator[None]:
    attempt.wait_reason, began_at = wait_reason, time.monotonic()
    yield
    attempt.timings_ms[name] = (time.monotonic() - began_at) * 1000
