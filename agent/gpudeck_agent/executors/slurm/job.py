"""One attempt in Slurm. Its folder gets two more files:

sbatch.out  what sbatch said. It is made before sbatch runs, so no attempt is submitted twice
slurm.log   what Slurm and the supervisor themselves said on the node
"""

import os
import re
import subprocess
import time
from contextlib import suppress
from functools import cached_property
from math import inf
from pathlib import Path

from gpudeck.models.state import Ending
from gpudeck_agent.executors.base import Alive, Gone
from gpudeck_agent.executors.slurm import commands
from gpudeck_agent.executors.slurm.commands import Listed
from gpudeck_agent.folder import AttemptFolder
from gpudeck_agent.supervisor.journal import LOG, STATUS
from gpudeck_agent.supervisor.plan import Plan

_SBATCH_PATIENCE_S = 120
# For a supervisor to see its stop file through a network file system.
_STOP_DELAY_S = 70
_ENDINGS = {
    "TIMEOUT": (Ending.WALL_TIMEOUT, "Slurm ended it at its time limit; ask for more time."),
    "OUT_OF_MEMORY": (Ending.OUT_OF_MEMORY, "Slurm ended it for lack of RAM; ask for more."),
    "CANCELLED": (Ending.ATTEMPT_LOST, "It was cancelled in Slurm, outside gpudeck."),
    "PREEMPTED": (Ending.ATTEMPT_LOST, "Slurm gave its place to another job."),
    "NODE_FAIL": (Ending.ATTEMPT_LOST, "Its Slurm node failed."),
}
_CAUSES = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL"}


class SlurmJob:
    def __init__(self, folder: AttemptFolder, sbatch: list[str] | None = None) -> None:
        self.folder = folder
        self.name = f"gpudeck-{folder.key}"
        # The command, until Slurm may have the job.
        self.sbatch = sbatch
        self.sighting: Alive | Gone = Alive("Waiting for Slurm")
        self.listed: Listed | None = None
        self.offer_at = -inf
        self.refusals = 0
        self.unlisted_polls = 0
        self.gone_at: float | None = None
        self.stop_asked_at = time.monotonic() if folder.stop_asked() else None
        self.cancelled_at = -inf
        self._answer = Path(folder.path, "sbatch.out")
        self._log = Path(folder.path, "slurm.log")

    @property
    def was_offered(self) -> bool:
        return self._answer.exists()

    @property
    def id(self) -> str | None:
        found = re.search(r"^(\d+)(;.*)?$", _text(self._answer), re.MULTILINE)
        return found[1] if found else self.listed and self.listed.id

    def prepare(self, plan: Plan) -> None:
        self.folder.write_plan(plan)
        # NFS remembers for up to a minute that a file was missing, so these exist from the start.
        for name in (STATUS, LOG, self._log.name):
            Path(self.folder.path, name).touch(0o600)

    def note_stop(self) -> None:
        self.stop_asked_at = self.stop_asked_at or time.monotonic()

    def needs_scancel(self) -> bool:
        """A started job is left to its supervisor first: Slurm would cut its grace time short."""
        if self.stop_asked_at is None:
            return False
        status = self.folder.status()
        overdue = time.monotonic() > self.stop_asked_at + self._grace_s + _STOP_DELAY_S
        return status.ended_at is None and (overdue or not status.supervisor)

    @cached_property
    def _grace_s(self) -> float:
        with suppress(OSError, ValueError):
            return self.folder.record().assignment.grace_s
        return 0

    def submit(self) -> str | None:
        """The failure, if any. sbatch writes its own answer, so it can outlive the agent."""
        assert self.sbatch
        command = [*self.sbatch, "--parsable", "--no-requeue", f"--job-name={self.name}"]
        command.append(f"--output={str(self._log).replace('%', '%%')}")
        try:
            with open(self._answer, "xb") as answer:
                subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=answer,
                    stderr=answer,
                    env=commands.environment(),
                    start_new_session=True,
                    timeout=_SBATCH_PATIENCE_S,
                )
        except subprocess.TimeoutExpired:
            return "sbatch timed out"
        except OSError as error:
            return f"sbatch cannot be run ({error.strerror})"
        return None if self.id else commands.complaint(_text(self._answer))

    def withdraw_offer(self) -> None:
        self._answer.unlink(missing_ok=True)

    def ended_by_slurm(self) -> Gone | None:
        """Slurm says so in the log before it signals the job."""
        if notice := re.search(r"\*\*\* JOB .* CANCELLED AT .*", _text(self._log)):
            causes = (state for words, state in _CAUSES.items() if words in notice[0])
            return Gone(*_ENDINGS[next(causes, "CANCELLED")])
        return None

    def ending(self) -> Gone:
        """For a job that has left Slurm while its supervisor wrote no end."""
        if self.stop_asked_at is not None:
            return Gone(Ending.CANCELLED, "It was cancelled in Slurm.")
        state = self.listed.state if self.listed and self.listed.has_ended else None
        if state in _ENDINGS:
            return Gone(*_ENDINGS[state])
        if told := self.ended_by_slurm():
            return told
        if self.folder.status().supervisor:
            return Gone(Ending.SUPERVISOR_KILLED, "Its supervisor was killed on the Slurm node.")
        if not self.id:
            said = commands.complaint(_text(self._answer))
            return Gone(Ending.ATTEMPT_LOST, f"It never reached Slurm ({said}); run it again.")
        if not (state or _text(self._log)):
            return Gone(Ending.ATTEMPT_LOST, f"Slurm no longer knows its job {self.id}.")
        return Gone(
            Ending.START_FAILED,
            f"Slurm's job {self.id} did not start ({commands.complaint(_text(self._log))}); "
            "check that the nodes have the folder and the python of [agent.slurm].",
        )


def _text(path: Path) -> str:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 8192))
        return file.read().decode(errors="replace")
    return ""
