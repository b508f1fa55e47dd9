"""Prepares an attempt for its start: stages its files, gets its image and builds its plan."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from gpudeck.errors import GpudeckError
from gpudeck.models.agent import Assignment
from gpudeck.models.request import execution_fields
from gpudeck.models.state import Ending
from gpudeck.models.worker import CardReading
from gpudeck_agent.attempt_folder import AttemptFolder
from gpudeck_agent.attempts import TrackedAttempt
from gpudeck_agent.batch_jobs import with_script, with_slurm_behaviour
from gpudeck_agent.broker_client import BrokerClient
from gpudeck_agent.executors.base import Containers, StartFailed, describe_error
from gpudeck_agent.gpus import vendor_of
from gpudeck_agent.job_folders import JobFolders
from gpudeck_agent.job_storage import JobStorage
from gpudeck_agent.multi_node import wait_for_peers
from gpudeck_agent.network import HostNetwork
from gpudeck_agent.owners import NoAccount, Owner, owner_of, runs_as_owner
from gpudeck_agent.staging import Stager, map_to_copy
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.signals import torchrun_settings

if TYPE_CHECKING:
    from gpudeck_agent.executors.confinement import Confinement
    from gpudeck_agent.transfers import Receiver


@dataclass(frozen=True)
class Preparer:
    """Does everything that must come before an attempt is handed to an executor."""

    planner: Planner
    stager: Stager
    containers: Containers | None
    client: BrokerClient
    network: HostNetwork | None = None

    def is_slow(self, assignment: Assignment) -> bool:
        """Return whether preparing needs downloads, peers or an account, and so a thread."""
        downloads = assignment.has_staged_files or assignment.moves_from or assignment.image
        return bool(downloads or assignment.group) or runs_as_owner()

    def prepare(self, attempt: TrackedAttempt) -> Plan:
        """Get what the attempt needs, and return its plan. Raises StartFailed.

        Once a stop is requested this returns early, with a plan that must not be run.
        """
        try:
            return self._prepare(attempt, owner_of(attempt.assignment.account))
        except NoAccount as error:
            raise StartFailed(str(error), Ending.ACCOUNT_MISSING) from None
        except StartFailed:
            raise
        except (GpudeckError, OSError) as error:
            cause = describe_error(error)
            raise StartFailed(f"The job cannot be prepared: {cause}.") from None

    def _prepare(self, attempt: TrackedAttempt, owner: Owner) -> Plan:
        assignment = attempt.assignment
        cwd = None
        if assignment.moves_from:
            with _timed_step(attempt, "get files", "Getting its files"):
                self._receiver(attempt, owner).receive_own_files()
        if assignment.manifest:
            with _timed_step(attempt, "stage files", "Staging its files"):
                work = self.planner.storage.of(owner).private(assignment.job_key)
                cwd = self.stager.stage(assignment, owner, work, attempt.stop_requested)
        if assignment.inputs:
            with _timed_step(attempt, "get inputs", "Getting its inputs"):
                self._receiver(attempt, owner).receive_inputs()
        if not assignment.image:
            return self._plan(attempt, owner, cwd)
        if not self.containers:
            raise StartFailed("This worker runs no containers.")
        with _timed_step(attempt, "get the image", "Getting its image"):
            self.containers.prepare(assignment, attempt.stop_requested, self.planner.cards())
        plan = self._plan(attempt, owner, cwd)
        return self.containers.wrap(assignment, plan, self.planner.cards())

    def _plan(self, attempt: TrackedAttempt, owner: Owner, staged_cwd: str | None) -> Plan:
        """Return the plan, which for a multi-node job is complete only once all ranks are ready."""
        plan = self.planner.plan(attempt.folder, attempt.assignment, owner, staged_cwd)
        if not attempt.barrier or attempt.stop_requested.is_set():
            return plan
        attempt.wait_reason = "Waiting for the other hosts"
        interface = self.network.own.interface if self.network else None
        return wait_for_peers(plan, attempt.assignment, owner, attempt.barrier, interface)

    def _receiver(self, attempt: TrackedAttempt, owner: Owner) -> Receiver:
        from gpudeck_agent.transfers import Receiver  # most agents never need tarfile

        return Receiver(self.client, attempt, owner, self.planner.storage.of(owner))


@contextmanager
def _timed_step(attempt: TrackedAttempt, name: str, wait_reason: str) -> Iterator[None]:
    """Show a step as the job's wait reason, and record how long the step took."""
    attempt.wait_reason = wait_reason
    began_at = time.monotonic()
    yield
    attempt.timings_ms[name] = (time.monotonic() - began_at) * 1000


@dataclass(frozen=True)
class Planner:
    """Turns an assignment into a supervisor's plan, with this host's folders and variables."""

    storage: JobStorage
    tmp_root: str
    wakeup_pipe: str
    cards: Callable[[], Sequence[CardReading]]
    broker_env: dict[str, str]
    """The variables by which a job that has a token of its own finds the broker."""
    confinement: Confinement | None = None

    def plan(
        self, folder: AttemptFolder, assignment: Assignment, owner: Owner, staged_cwd: str | None
    ) -> Plan:
        """Return an attempt's plan. `staged_cwd` is where a job with staged files starts."""
        folders = self.storage.of(owner)
        checkpoints = folders.checkpoints(assignment.job_key)
        cwd = staged_cwd or owner.expanduser(assignment.cwd or "")
        private = folders.private(assignment.job_key)
        # Short, since the path of a socket in it may have about 100 bytes.
        tmp_dir = f"{self.tmp_root}/gpudeck-{assignment.job_id}-{os.urandom(4).hex()}"
        notice = None
        if assignment.resumes:
            notice = owner.call(partial(folders.resume_warning, assignment))
        runs_in_private_folder = staged_cwd or not cwd
        plan = Plan(
            **execution_fields(assignment, resolve_path=owner.expanduser),
            folder=folder.path,
            cmd=assignment.cmd,
            cwd=cwd or private,
            env=self._job_env(assignment, owner, folders, tmp_dir),
            log_cap_bytes=assignment.log_cap_bytes,
            grace_s=assignment.grace_s,
            python_environment=assignment.python_environment,
            notice=notice,
            append=assignment.attempt > 0 or assignment.resumes,
            make_dirs=[checkpoints, private] if runs_in_private_folder else [checkpoints],
            tmp_dir=tmp_dir,
            doorbell=self.wakeup_pipe,
            start_record=folder.start_record,
            account=owner.account,
        )
        if assignment.script:
            plan = with_script(plan)
        if assignment.slurm:
            plan = with_slurm_behaviour(plan, assignment)
        return self.confinement.apply(plan, assignment, self.cards()) if self.confinement else plan

    def _job_env(
        self, assignment: Assignment, owner: Owner, folders: JobFolders, tmp_dir: str
    ) -> dict[str, str]:
        """Return the job's variables: the defaults, then the job's own, then the fixed ones."""
        own = assignment.env
        if assignment.snapshot_root and assignment.manifest:
            work = folders.private(assignment.job_key)
            own = owner.call(partial(map_to_copy, own, assignment.snapshot_root, work))
        env = {
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": tmp_dir,
            **({"TERM": "xterm-256color"} if assignment.tty else {}),
            **torchrun_settings(assignment.grace_s),
            **own,
            "GPUDECK_JOB_ID": str(assignment.job_id),
            "GPUDECK_ATTEMPT": str(assignment.attempt),
            "GPUDECK_CHECKPOINT_DIR": folders.checkpoints(assignment.job_key),
        }
        cards = self.cards()
        confined = bool(self.confinement and self.confinement.confine_gpus)
        env |= vendor_of(cards).environment(assignment.claim, cards, confined=confined)
        if assignment.job_token:
            env |= self.broker_env
        if assignment.array_index is not None:
            env["GPUDECK_ARRAY_INDEX"] = str(assignment.array_index)
        return env
