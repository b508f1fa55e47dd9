"""Runs attempts on this machine, each under a supervisor from the fork server."""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gpudeck.models.agent import Assignment, Probe, ProbeResult
from gpudeck.models.state import Ending
from gpudeck.models.worker import HostFacts
from gpudeck.units import GIB
from gpudeck_agent.executors.base import (
    FILES_REMOVED,
    Alive,
    Gone,
    Sighting,
    Unstarted,
    supervisor_fault,
)
from gpudeck_agent.executors.leftovers import Clearing, clear_after_supervisor
from gpudeck_agent.executors.memory import MemoryLimits
from gpudeck_agent.executors.supervisors import Supervisors
from gpudeck_agent.folder import AttemptFolder
from gpudeck_agent.supervisor.journal import Journal
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.senses import POKE

_MOST_TRIES = 5
_KILLED = Gone(Ending.SUPERVISOR_KILLED, "Its supervisor was killed, so the job was stopped too.")


class LocalExecutor:
    remote = False

    def __init__(self, root: Path, environ: Mapping[str, str], limits: MemoryLimits) -> None:
        self.root = root
        self._supervisors = Supervisors(environ)
        self._limits = limits
        self._clearing = Clearing()
        self._failed_tries: Counter[str] = Counter()
        self._seen_alive: set[str] = set()

    def describe(self, facts: HostFacts) -> HostFacts:
        facts.notes += self._limits.notes()
        return facts

    def start(self, folder: AttemptFolder, assignment: Assignment, plan: Plan) -> None:
        """After a failure `find` says Unstarted, and so there is another try."""
        if assignment.claim.ram_gb and not assignment.image:
            plan = self._limits.apply(plan, folder.key, int(assignment.claim.ram_gb * GIB))
        with suppress(OSError):
            self._supervisors.hand_over(folder.key, plan)

    def find(self, folder: AttemptFolder) -> Sighting:
        key = folder.key
        if self._supervisors.is_busy_with(key):
            return self._alive(key)
        try:
            journal = Journal(folder.path)
        except BlockingIOError:
            return self._alive(key)
        except FileNotFoundError:
            return FILES_REMOVED
        except OSError as error:
            return Alive(f"The worker cannot use its disk: {error.strerror}")
        journal.close()
        if journal.is_new:
            return self._never_taken(key)
        if folder.status().ended_at is not None:
            return Alive()
        is_fresh = key in self._seen_alive
        cleared = self._clearing.is_done(key, lambda: clear_after_supervisor(folder, is_fresh))
        return _KILLED if cleared else Alive()

    def stop(self, folder: AttemptFolder) -> None:
        if supervisor := folder.status().supervisor:
            with suppress(OSError):
                os.kill(supervisor, POKE)

    def explain(self, folder: AttemptFolder) -> None:
        return None

    def probe(self, probe: Probe) -> ProbeResult:
        return ProbeResult(id=probe.id)

    def tick(self, held: Mapping[str, object]) -> None:
        self._supervisors.log_errors()
        self._supervisors.dismiss_idle()
        self._seen_alive.intersection_update(held)
        for notes in (self._failed_tries, self._supervisors.refusals):
            for key in notes.keys() - held.keys():
                del notes[key]

    def close(self) -> None:
        self._supervisors.close()

    def _alive(self, key: str) -> Alive:
        self._seen_alive.add(key)
        return Alive()

    def _never_taken(self, key: str) -> Sighting:
        """A full disk is waited out, but not a supervisor that cannot run at all."""
        if cause := self._supervisors.refusals.pop(key, None):
            self._failed_tries[key] = 0
            return Alive(f"The worker cannot start it yet: {cause}")
        self._failed_tries[key] += 1
        if self._failed_tries[key] > _MOST_TRIES:
            self._supervisors.log_errors()
            if error := self._supervisors.last_error:
                return supervisor_fault(error, has_started=False)
            detail = "No supervisor could be started; the worker may be out of memory or processes."
            return Gone(Ending.START_FAILED, detail)
        return Unstarted()
