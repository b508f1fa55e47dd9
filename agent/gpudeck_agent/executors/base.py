"""What the agent asks of whatever runs its attempts.

Every attempt runs under the supervisor, which writes its start, log and end to the attempt's
folder. The agent reads them there. An executor only gets a supervisor going, and says whether
one is still to come, alive or gone.
"""

from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Protocol

from gpudeck.errors import GpudeckError
from gpudeck.models.agent import Assignment, Probe, ProbeResult
from gpudeck.models.state import Ending
from gpudeck.models.worker import HostFacts
from gpudeck_agent.folder import AttemptFolder
from gpudeck_agent.supervisor.plan import Plan


class StartFailed(GpudeckError):
    """The attempt will never start. The text is a sentence for its owner."""

    def __init__(self, detail: str, reason: Ending = Ending.START_FAILED) -> None:
        super().__init__(detail)
        self.reason = reason


@dataclass(frozen=True)
class Unstarted:
    """Never handed over, so the agent may call `start`."""


@dataclass(frozen=True)
class Alive:
    """Handed over and not known to be gone. Until it starts, it may say why not."""

    wait_reason: str | None = None
    start_in_s: float | None = None


@dataclass(frozen=True)
class Gone:
    """No supervisor or process is left. This is the end, unless the supervisor wrote one."""

    reason: Ending
    detail: str
    exit_code: int | None = None
    note: str | None = None


Sighting = Unstarted | Alive | Gone
FILES_REMOVED = Gone(Ending.ATTEMPT_LOST, "Its record on the worker was removed.")


def supervisor_fault(error: str, *, has_started: bool) -> Gone:
    """Return the end of an attempt whose supervisor crashed, given a traceback or its last line."""
    cause = error.strip().splitlines()[-1]
    detail = f"gpudeck's supervisor failed ({cause}); the agent's log has the traceback."
    return Gone(Ending.SUPERVISOR_KILLED if has_started else Ending.START_FAILED, detail)


class Starter(Protocol):
    """Called on the agent's loop, so none of these may wait."""

    def start(self, folder: AttemptFolder, assignment: Assignment, plan: Plan) -> None:
        """Raises StartFailed."""

    def find(self, folder: AttemptFolder) -> Sighting:
        """Asked after a restart, then each second until the attempt ends."""

    def stop(self, folder: AttemptFolder) -> None:
        """The folder has its stop file, if the disk took it. A supervisor sees that in a second."""


class Executor(Starter, Protocol):
    # Holds the folders of attempts and jobs; a supervisor must see it under the same path.
    root: Path
    # Whether jobs run on other machines, whose pids and boots mean nothing here.
    remote: bool

    def describe(self, facts: HostFacts) -> HostFacts:
        """This machine's facts, changed to those of the worker. Called for each heartbeat."""

    def explain(self, folder: AttemptFolder) -> Gone | None:
        """A truer cause than the supervisor's for an attempt that failed."""

    def probe(self, probe: Probe) -> ProbeResult:
        """Has a thread of its own. The agent adds what it finds of the folder and the program."""

    def close(self) -> None:
        """The agent is leaving; its jobs go on."""


class Containers(Protocol):
    """Runs the attempts that have an `image`. None of it is called on the agent's loop."""

    def runtimes(self) -> list[str]:
        """The names of those that work here."""

    def notes(self) -> list[str]:
        """What an operator should know of them."""

    def prepare(self, assignment: Assignment, cancelled: Event) -> None:
        """Gets the image, or returns early once `cancelled` is set. Raises StartFailed."""

    def wrap(self, assignment: Assignment, plan: Plan) -> Plan:
        """The plan that runs `plan.cmd` in the image, with the commands that stop and remove it."""

    def pids(self, assignment: Assignment) -> list[int]:
        """The host's pids of the container's first processes; the agent finds their children."""
