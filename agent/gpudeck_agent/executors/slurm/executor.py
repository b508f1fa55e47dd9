"""Hands each attempt to Slurm as a batch job whose script is the supervisor."""

import os
import shlex
import sys
from pathlib import Path

import platformdirs

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, private_folder
from gpudeck.models.agent import Assignment, Probe, ProbeResult
from gpudeck.models.worker import HostFacts
from gpudeck_agent.executors.base import Gone, Sighting, StartFailed, Unstarted
from gpudeck_agent.executors.slurm.clerk import Clerk
from gpudeck_agent.executors.slurm.job import SlurmJob
from gpudeck_agent.executors.slurm.partition import Offer
from gpudeck_agent.executors.slurm.settings import SlurmSettings
from gpudeck_agent.executors.slurm.trials import Trials
from gpudeck_agent.folder import AttemptFolder
from gpudeck_agent.supervisor.bundle import write_bundle
from gpudeck_agent.supervisor.plan import Plan


class SlurmExecutor:
    remote = True

    def __init__(self, partition: str, settings: SlurmSettings, home: Home, name: str) -> None:
        self._settings = settings
        self._offer = Offer.ask(partition, settings)
        self.root = private_folder(_shared_folder(settings, home) / name)
        self._bundle = self.root / "supervisor.pyz"
        try:
            write_bundle(self._bundle)
        except OSError as error:
            raise GpudeckError(
                f"Cannot write to {self.root} ({error.strerror}); set folder in [agent.slurm]."
            ) from None
        self._trials = Trials(settings.poll_s)
        self._clerk = Clerk(settings.poll_s)

    def describe(self, facts: HostFacts) -> HostFacts:
        warnings = [*facts.warnings, *filter(None, [self._clerk.fault])]
        return self._offer.describe(facts).model_copy(update={"warnings": warnings})

    def start(self, folder: AttemptFolder, assignment: Assignment, plan: Plan) -> None:
        python = os.path.expanduser(self._settings.python or sys.executable)
        script = shlex.join(["exec", python, "-I", "-S", "-Xutf8", str(self._bundle), folder.path])
        options = self._offer.options(assignment.claim, plan.max_wall_s, plan.grace_s)
        job = SlurmJob(folder, ["sbatch", *options, f"--chdir={self.root}", f"--wrap={script}"])
        try:
            job.prepare(self._for_a_node(assignment, plan))
        except OSError as error:
            raise StartFailed(f"Cannot write to {folder.path}: {error.strerror}.") from None
        self._clerk.add(job)

    def find(self, folder: AttemptFolder) -> Sighting:
        job = self._job(folder)
        return job.sighting if job else Unstarted()

    def explain(self, folder: AttemptFolder) -> Gone | None:
        return SlurmJob(folder).ended_by_slurm()

    def stop(self, folder: AttemptFolder) -> None:
        if job := self._job(folder):
            job.note_stop()
            self._clerk.wake()

    def probe(self, probe: Probe) -> ProbeResult:
        result = ProbeResult(id=probe.id)
        if probe.claim:
            options = self._offer.options(probe.claim, probe.max_wall_s)
            result.refusal, result.start_in_s = self._trials.ask(options)
        return result

    def close(self) -> None:
        self._clerk.close()

    def _job(self, folder: AttemptFolder) -> SlurmJob | None:
        """The one that the clerk has, or else one that an earlier run of the agent offered."""
        if known := self._clerk.jobs.get(folder.key):
            return known
        job = SlurmJob(folder)
        if not job.was_offered:
            return None
        self._clerk.add(job)
        return job

    def _for_a_node(self, assignment: Assignment, plan: Plan) -> Plan:
        env = dict(plan.env)
        if assignment.claim.gpus:
            env.pop("CUDA_VISIBLE_DEVICES", None)  # Slurm sets it.
        # The login node's folder for temporary files need not exist on the others.
        make_dirs = [*plan.make_dirs, os.path.dirname(plan.tmp_dir or "/")]
        return plan._replace(env=env, make_dirs=make_dirs, doorbell=None, shared=True)


def _shared_folder(settings: SlurmSettings, home: Home) -> Path:
    """Not the usual state folder, which is kept off the very file systems that the nodes see."""
    if settings.folder:
        return Path(settings.folder).expanduser().absolute()
    chosen = home.state_dir == home.config_dir
    return (home.state_dir if chosen else platformdirs.user_state_path("gpudeck")) / "slurm"
