"""The interface between the agent and whatever runs its attempts.

Every attempt runs under a supervisor, which writes the start, log and end to the attempt's folder.
The agent reads them there. An executor only gets a supervisor going, and says whether that
supervisor is still to come, alive or gone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Protocol

from gpudeck.errors import GpudeckError
from gpudeck.models.agent import Assignment, Probe, ProbeResult
from gpudeck.models.state import Ending
from gpudeck.models.worker import CardReading, HostFacts
from gpudeck_agent.attempt_folder import AttemptFolder
from gpudeck_agent.supervisor.plan import Plan


class StartFailed(GpudeckError):
    """The attempt will never start. The text is a sentence for the job's owner."""

    def __init__(self, detail: str, reason: Ending = Ending.START_FAILED) -> None:
        super().__init__(detail)
        self.reason = reason


def describe_error(error: Exception) -> str:
    """Return an error as a clause for a message, without the number of a system error."""
    return str(getattr(error, "strerror", None) or error).rstrip(".")


@dataclass(frozen=True)
class NotStarted:
    """The attempt was never handed to a supervisor, so the agent may call `start`."""


@dataclass(frozen=True)
class Alive:
    """The attempt was handed over and is not known to be gone. The fields explain a wait."""

    wait_reason: str | None = None
    start_in_s: float | None = None


@dataclass(frozen=True)
class Gone:
    """No supervisor or process is left. The fields are the end, unless the supervisor wrote one."""

    reason: str
    detail: str
    exit_code: int | None = None
    note: str | None = None


ExecutionState = NotStarted | Alive | Gone
FILES_REMOVED = Gone(Ending.ATTEMPT_LOST, "The job's record on the worker was removed or emptied.")


def supervisor_fault(error: str, *, has_started: bool) -> Gone:
    """Return the end of an attempt whose supervisor crashed, given a traceback or its last line."""
    cause = error.strip().splitlines()[-1]
    detail = f"gpudeck's supervisor failed ({cause}); the agent's log has the traceback."
    return Gone(Ending.SUPERVISOR_KILLED if has_started else Ending.START_FAILED, detail)


class BaseExecutor(Protocol):
    """Starts, finds and stops attempts. The loop calls these methods, so none may block."""

    def start(self, folder: AttemptFolder, assignment: Assignment, plan: Plan) -> None:
        """Hand an attempt to a supervisor. Raises StartFailed."""

    def find(self, folder: AttemptFolder) -> ExecutionState:
        """Return an attempt's state. Asked after a restart, then each second until the end."""

    def stop(self, folder: AttemptFolder) -> None:
        """Hasten a stop. The folder has its stop file already, if the disk took that file.

        A supervisor sees the file within a second in any case.
        """


class Executor(BaseExecutor, Protocol):
    """Runs all of a worker's attempts, and describes that worker."""

    # Holds the folders of attempts and jobs; a supervisor must see it under the same path.
    root: Path
    # Whether jobs run on other machines, whose pids and boots mean nothing here.
    remote: bool

    def describe(self, facts: HostFacts) -> HostFacts:
        """Turn this machine's facts into the worker's. Called for each heartbeat."""

    def explain(self, folder: AttemptFolder) -> Gone | None:
        """Return a truer cause than the supervisor's for a failed attempt, if there is one."""

    def probe(self, probe: Probe) -> ProbeResult:
        """Answer the executor's part of a probe, in a thread that may block.

        The agent adds what it finds of the job's folder and program.
        """

    def close(self) -> None:
        """Release the executor's resources as the agent exits. The jobs go on."""


class Containers(Protocol):
    """Runs the attempts that have an `image`. No method is called on the agent's loop."""

    def runtimes(self) -> list[str]:
        """Return the names of the container runtimes that work on this host."""

    def notes(self) -> list[str]:
        """Return what an operator should know about the runtimes."""

    def prepare(
        self, assignment: Assignment, cancelled: Event, cards: Sequence[CardReading] = ()
    ) -> None:
        """Get the image, or return early once `cancelled` is set. Raises StartFailed.

        `cards`, here and below, is the host's latest reading.
        """

    def wrap(self, assignment: Assignment, plan: Plan, cards: Sequence[CardReading] = ()) -> Plan:
        """Return a plan that runs `plan.cmd` in the image, and stops and removes the container."""

    def pids(self, assignment: Assignment) -> list[int]:
        """Return the host's pids of the container's first processes, without their children."""
