"""Submits, tracks and cancels the Slurm jobs of this agent's attempts.

In Slurm an attempt's folder has two more files:

sbatch.out  what sbatch printed. It is made before sbatch runs, so no attempt is submitted twice
slurm.log   what Slurm and the supervisor themselves printed on the node
"""

from __future__ import annotations

import os
import re
import subprocess
import time
from contextlib import suppress
from functools import cached_property
from math import inf
from pathlib import Path
from threading import Event, Thread

from gpudeck.models.state import Ending
from gpudeck_agent.attempt_folder import AttemptFolder
from gpudeck_agent.executors.base import Alive, Gone
from gpudeck_agent.executors.slurm.commands import (
    SlurmError,
    SqueueRow,
    SubmitFailure,
    cancel_jobs,
    classify_failure,
    command_environment,
    error_text,
    exact_minutes,
    is_time_too_long,
    list_jobs,
    real_program,
    shorten_time_limit,
)
from gpudeck_agent.supervisor.journal import LOG_FILE, STATUS_FILE
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.system import read_tail

_TICK_S = 0.5
# A job that Slurm did not acknowledge may still be on its way in; it gets this many polls.
_POLLS_TO_APPEAR = 8
_MAX_NO_NODE_REFUSALS = 8
# The last words of a supervisor may be on their way through a network file system.
_FINAL_WRITE_DELAY_S = 3
_POLL_AFTER_CANCEL_S = 2

# While Slurm's queue is full, sbatch sleeps for 120 s in all between its own retries (MAX_RETRIES
# in sbatch.c). Only if it is left to finish does it say for sure that Slurm has not taken the job.
_SBATCH_TIMEOUT_S = 300
# For a supervisor to see its stop file through a network file system.
_STOP_DELAY_S = 70
_ENDINGS = {
    "TIMEOUT": (Ending.WALL_TIMEOUT, "Slurm ended the job at its time limit; ask for more time."),
    "OUT_OF_MEMORY": (
        Ending.OUT_OF_MEMORY,
        "Slurm ended the job for lack of RAM; ask for more RAM.",
    ),
    "CANCELLED": (Ending.ATTEMPT_LOST, "The job was cancelled in Slurm, outside gpudeck."),
    "PREEMPTED": (Ending.ATTEMPT_LOST, "Slurm preempted the job."),
    "NODE_FAIL": (Ending.ATTEMPT_LOST, "The job's Slurm node failed."),
}
_CAUSES = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL"}


class SlurmPoller:
    """Runs sbatch, squeue and scancel in one thread, so Slurm is asked one thing at a time."""

    def __init__(self, poll_s: float) -> None:
        self.jobs: dict[str, PolledJob] = {}
        self.fault: str | None = None
        self._poll_s = poll_s
        self._polled_at = -inf
        self._pause_s = poll_s
        self._submit_at = -inf
        self._wake = Event()
        self._closed = False
        Thread(target=self._run, name="slurm", daemon=True).start()

    def add(self, job: PolledJob) -> None:
        """Track a job, and submit the job if its sbatch command has yet to run."""
        self.jobs[job.folder.key] = job
        self.wake()

    def wake(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self.wake()

    def _run(self) -> None:
        while not self._closed:
            self._wake.wait(_TICK_S if self.jobs else None)
            self._wake.clear()
            try:
                self._cancel_stopped()
                self._submit_pending()
                if time.monotonic() >= self._polled_at + self._pause_s:
                    self._poll()
            except (SlurmError, OSError) as error:
                self.fault = f"Slurm does not answer: {error}."
            self._end_vanished_jobs()

    def _live_jobs(self) -> list[PolledJob]:
        return [job for job in list(self.jobs.values()) if isinstance(job.state, Alive)]

    def _submit_pending(self) -> None:
        for job in self._live_jobs():
            if self._closed or time.monotonic() < self._submit_at:
                return
            if job.sbatch and job.stop_requested_at is None and time.monotonic() >= job.retry_at:
                self._submit_job(job)

    def _submit_job(self, job: PolledJob) -> None:
        """Run sbatch for a job, and retry later only if Slurm surely has not accepted the job."""
        failure = job.submit()
        if failure and job.sbatch and job.needs_exact_time(failure):
            job.sbatch.append(f"--time={job.exact_minutes}")
            job.has_exact_time = True
            job.forget_submission()
            failure = job.submit()
        kind = classify_failure(failure) if failure else None
        job.retry_at = time.monotonic() + self._poll_s
        if kind is SubmitFailure.BUSY:
            self._submit_at = job.retry_at
        elif kind is SubmitFailure.NO_NODE:
            job.refusals += 1
        if kind is SubmitFailure.REFUSED or job.refusals >= _MAX_NO_NODE_REFUSALS:
            job.state = Gone(Ending.START_FAILED, f"Slurm refused the job: {failure}.")
        elif kind in (SubmitFailure.BUSY, SubmitFailure.NO_NODE):
            job.forget_submission()
            job.state = Alive(f"Slurm cannot accept the job yet: {failure}")
        else:
            job.sbatch = None
            if not failure:
                job.state = Alive(f"Slurm job {job.id}")

    def _cancel_stopped(self) -> None:
        """Cancel in Slurm the stopped jobs that no supervisor will end."""
        now = time.monotonic()
        ids = []
        for job in self._live_jobs():
            if now < job.cancelled_at + self._poll_s or not job.needs_scancel():
                continue
            if job.sbatch:
                job.state = Gone(Ending.CANCELLED, "The job was stopped before Slurm had it.")
            elif number := job.id:
                job.cancelled_at = now
                ids.append(number)
        if ids:
            self._pause_s = min(self._poll_s, _POLL_AFTER_CANCEL_S)
            with suppress(SlurmError):  # The next poll tells whether it worked.
                cancel_jobs(ids)

    def _poll(self) -> None:
        """Drop the jobs that have ended, and update the rest from a single squeue."""
        for key, job in list(self.jobs.items()):
            if not os.path.exists(job.folder.path) or job.folder.status().ended_at is not None:
                del self.jobs[key]
        submitted = [job for job in self._live_jobs() if not job.sbatch]
        if not submitted:
            self.fault = None
            return
        try:
            listed = list_jobs()
        finally:
            self._polled_at = time.monotonic()
            self._pause_s = self._poll_s
        self.fault = None
        for job in submitted:
            self._update_from_squeue(job, listed.get(job.name))

    def _update_from_squeue(self, job: PolledJob, listed: SqueueRow | None) -> None:
        """Record a job's state in Slurm, or set when to give up on a job that has left."""
        job.listed = listed or job.listed
        if listed and not listed.has_ended:
            job.gone_at = None
            job.state = _alive_state(listed)
            if job.needs_exact_time(listed.reason):
                with suppress(SlurmError):  # The next poll tries again.
                    shorten_time_limit(listed.id, job.exact_minutes)
                    job.has_exact_time = True
        elif job.id:
            job.gone_at = job.gone_at or time.monotonic() + _FINAL_WRITE_DELAY_S
        else:
            job.unlisted_polls += 1
            if job.unlisted_polls >= _POLLS_TO_APPEAR:
                job.gone_at = time.monotonic()

    def _end_vanished_jobs(self) -> None:
        """End the jobs that have left Slurm without a word from their supervisor."""
        for job in self._live_jobs():
            if job.gone_at is not None and job.gone_at <= time.monotonic():
                with suppress(OSError):
                    job.state = job.ending()


def _alive_state(listed: SqueueRow) -> Alive:
    """Return Slurm's reason and start estimate for a job that is in its queue."""
    pending = listed.state == "PENDING"
    why = listed.reason if pending and listed.reason != "None" else listed.state.lower()
    start_in_s = max(0, listed.start_at - time.time()) if listed.start_at else None
    return Alive(f"Slurm job {listed.id}: {why}", start_in_s)


class PolledJob:
    """One attempt's job in Slurm."""

    def __init__(self, folder: AttemptFolder, sbatch: list[str] | None = None) -> None:
        self.folder = folder
        self.name = f"gpudeck-{folder.key}"
        # The command, until Slurm may have the job.
        self.sbatch = sbatch
        self.state: Alive | Gone = Alive("Waiting for Slurm")
        self.listed: SqueueRow | None = None
        self.retry_at = -inf
        self.refusals = 0
        # Whether the room for the grace time has been taken off Slurm's time limit. A site's limit
        # that allows the job's own time may not allow that too, and the job would pend for ever.
        self.has_exact_time = False
        self.unlisted_polls = 0
        self.gone_at: float | None = None
        self.stop_requested_at = time.monotonic() if folder.is_stop_requested() else None
        self.cancelled_at = -inf
        self._sbatch_output = Path(folder.path, "sbatch.out")
        self._log = Path(folder.path, "slurm.log")

    @property
    def was_submitted(self) -> bool:
        """Whether sbatch has been run, so that Slurm may have the job."""
        return self._sbatch_output.exists()

    @property
    def id(self) -> str | None:
        """Slurm's id for the job, from sbatch's output or else from squeue."""
        found = re.search(r"^(\d+)(;.*)?$", _read_tail(self._sbatch_output), re.MULTILINE)
        if found:
            return found[1]
        return self.listed.id if self.listed else None

    def prepare(self, plan: Plan) -> None:
        """Write the files that the supervisor and the agent will share."""
        self.folder.write_plan(plan)
        # NFS remembers for up to a minute that a file was missing, so these exist from the start.
        for name in (STATUS_FILE, LOG_FILE, self._log.name):
            Path(self.folder.path, name).touch(0o600)

    def record_stop_request(self) -> None:
        self.stop_requested_at = self.stop_requested_at or time.monotonic()

    def needs_scancel(self) -> bool:
        """Return whether a stop must go through Slurm.

        A started job is left to its supervisor first, since Slurm would cut its grace time short.
        """
        if self.stop_requested_at is None:
            return False
        status = self.folder.status()
        overdue = time.monotonic() > self.stop_requested_at + self._grace_s + _STOP_DELAY_S
        return status.ended_at is None and (overdue or not status.supervisor)

    @cached_property
    def _grace_s(self) -> float:
        with suppress(OSError, ValueError):
            return self.folder.record().assignment.grace_s
        return 0

    @cached_property
    def exact_minutes(self) -> int:
        """The job's own time limit, or 0 if it has none."""
        with suppress(OSError, ValueError):
            return exact_minutes(self.folder.record().assignment.max_wall_s or 0)
        return 0

    def needs_exact_time(self, objection: str) -> bool:
        """Return whether Slurm objects to a time limit that could still be made shorter."""
        return is_time_too_long(objection) and not self.has_exact_time and self.exact_minutes > 0

    def submit(self) -> str | None:
        """Run sbatch, and return its error, if any.

        sbatch writes its output to the folder itself, so it can outlive the agent.
        """
        assert self.sbatch
        command = [*self.sbatch, "--parsable", "--no-requeue", f"--job-name={self.name}"]
        command.append(f"--output={str(self._log).replace('%', '%%')}")
        try:
            with open(self._sbatch_output, "xb") as output:
                subprocess.run(
                    command,
                    executable=real_program("sbatch"),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=command_environment(),
                    start_new_session=True,
                    timeout=_SBATCH_TIMEOUT_S,
                )
        except subprocess.TimeoutExpired:
            return "sbatch timed out"
        except OSError as error:
            return f"sbatch cannot be run ({error.strerror})"
        return None if self.id else error_text(_read_tail(self._sbatch_output))

    def forget_submission(self) -> None:
        """Allow another submission, after one that Slurm surely did not take."""
        self._sbatch_output.unlink(missing_ok=True)

    def ended_by_slurm(self) -> Gone | None:
        """Return the end that Slurm announced in slurm.log before signalling the job, if any."""
        notice = re.search(r"\*\*\* JOB .* CANCELLED AT .*", _read_tail(self._log))
        if notice:
            causes = (state for words, state in _CAUSES.items() if words in notice[0])
            return Gone(*_ENDINGS[next(causes, "CANCELLED")])
        return None

    def ending(self) -> Gone:
        """Return the end of a job that has left Slurm while its supervisor wrote no end."""
        if self.stop_requested_at is not None:
            return Gone(Ending.CANCELLED, "The job was cancelled in Slurm.")
        state = self.listed.state if self.listed and self.listed.has_ended else None
        if state in _ENDINGS:
            return Gone(*_ENDINGS[state])
        logged = self.ended_by_slurm()
        if logged:
            return logged
        if self.folder.status().supervisor:
            return Gone(
                Ending.SUPERVISOR_KILLED, "The job's supervisor was killed on the Slurm node."
            )
        if not self.id:
            message = error_text(_read_tail(self._sbatch_output))
            return Gone(
                Ending.ATTEMPT_LOST, f"The job never reached Slurm ({message}); run it again."
            )
        if not (state or _read_tail(self._log)):
            return Gone(Ending.ATTEMPT_LOST, f"Slurm no longer knows its job {self.id}.")
        return Gone(
            Ending.START_FAILED,
            f"Slurm's job {self.id} did not start ({error_text(_read_tail(self._log))}); "
            "check that the nodes have the folder and the python of [agent.slurm].",
        )


def _read_tail(path: Path) -> str:
    return read_tail(str(path), 8192).decode(errors="replace")
