"""Hands each attempt to Slurm as a batch job whose script is the supervisor."""

import os
import re
import shlex
import sys
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import platformdirs

from gpudeck.errors import GpudeckError
from gpudeck.home import Home, private_folder
from gpudeck.models.agent import Assignment, Probe, ProbeResult
from gpudeck.models.worker import HostFacts
from gpudeck_agent import supervisor
from gpudeck_agent.attempt_folder import AttemptFolder
from gpudeck_agent.executors.base import ExecutionState, Gone, NotStarted, StartFailed
from gpudeck_agent.executors.slurm.commands import (
    SlurmError,
    SlurmPartition,
    SubmitFailure,
    classify_failure,
    exact_minutes,
    run_command,
)
from gpudeck_agent.executors.slurm.poller import PolledJob, SlurmPoller
from gpudeck_agent.settings import SlurmSettings
from gpudeck_agent.supervisor.plan import PYTHON_FLAGS, Plan

_TEST_TIMEOUT_S = 10


_MAIN = "from gpudeck_agent.supervisor.main import main\nmain()\n"


class SlurmExecutor:
    """The executor for a Slurm partition; see `Executor` for its methods.

    The attempts' folders are on a file system that the nodes share, so the agent reads a job's
    status and log just as on a local worker. `SlurmPoller` runs the slow commands.
    """

    remote = True

    def __init__(self, partition: str, settings: SlurmSettings, home: Home, name: str) -> None:
        self._settings = settings
        self._partition = SlurmPartition.query(partition, settings)
        self.root = private_folder(_shared_folder(settings, home) / name)
        self._bundle = self.root / "supervisor.pyz"
        try:
            write_bundle(self._bundle)
        except OSError as error:
            raise GpudeckError(
                f"Cannot write to {self.root} ({error.strerror}); set folder in [agent.slurm]."
            ) from None
        self._tester = SubmitTester(settings.poll_s)
        self._poller = SlurmPoller(settings.poll_s)

    def describe(self, facts: HostFacts) -> HostFacts:
        fault = self._poller.fault
        warnings = [*facts.warnings, fault] if fault else facts.warnings
        return self._partition.describe(facts).model_copy(update={"warnings": warnings})

    def start(self, folder: AttemptFolder, assignment: Assignment, plan: Plan) -> None:
        """Write the plan to the attempt's folder, and queue the job for sbatch."""
        python = os.path.expanduser(self._settings.python or sys.executable)
        script = shlex.join(["exec", python, *PYTHON_FLAGS, str(self._bundle), folder.path])
        options = self._partition.options(
            assignment.claim, plan.max_wall_s, plan.grace_s, assignment.default_cpus
        )
        job = PolledJob(folder, ["sbatch", *options, f"--chdir={self.root}", f"--wrap={script}"])
        try:
            job.prepare(self._plan_for_node(assignment, plan))
        except OSError as error:
            raise StartFailed(f"Cannot write to {folder.path}: {error.strerror}.") from None
        self._poller.add(job)

    def find(self, folder: AttemptFolder) -> ExecutionState:
        job = self._find_job(folder)
        return job.state if job else NotStarted()

    def explain(self, folder: AttemptFolder) -> Gone | None:
        return PolledJob(folder).ended_by_slurm()

    def stop(self, folder: AttemptFolder) -> None:
        """Report a stop to the poller, which cancels the Slurm job if no supervisor will."""
        job = self._find_job(folder)
        if job:
            job.record_stop_request()
            self._poller.wake()

    def probe(self, probe: Probe) -> ProbeResult:
        """Ask Slurm whether it would take the job, and when the job would start."""
        result = ProbeResult(id=probe.id)
        if probe.claim:
            options = self._partition.options(probe.claim, None)
            if probe.max_wall_s:
                # Slurm is not asked about the room for the grace time, which a job can do without.
                options.append(f"--time={exact_minutes(probe.max_wall_s)}")
            result.refusal, result.start_in_s = self._tester.query(
                options, partial(self._partition.has_node_out_for, probe.claim)
            )
        return result

    def close(self) -> None:
        self._poller.close()

    def _find_job(self, folder: AttemptFolder) -> PolledJob | None:
        """Return the poller's job for a folder, or else one that an earlier run submitted."""
        known = self._poller.jobs.get(folder.key)
        if known:
            return known
        job = PolledJob(folder)
        if not job.was_submitted:
            return None
        self._poller.add(job)
        return job

    def _plan_for_node(self, assignment: Assignment, plan: Plan) -> Plan:
        """Adapt a plan to a supervisor that runs on another machine."""
        env = dict(plan.env)
        if assignment.claim.gpus:
            env.pop("CUDA_VISIBLE_DEVICES", None)  # Slurm sets it.
        # The login node's folder for temporary files need not exist on the others.
        make_dirs = [*plan.make_dirs, os.path.dirname(plan.tmp_dir or "/")]
        return plan.replace(env=env, make_dirs=make_dirs, doorbell=None, shared=True)


def _shared_folder(settings: SlurmSettings, home: Home) -> Path:
    """Return a folder that the nodes see too.

    That is not the usual state folder, which is kept off network file systems.
    """
    if settings.folder:
        return Path(settings.folder).expanduser().absolute()
    chosen = home.state_dir == home.config_dir
    return (home.state_dir if chosen else platformdirs.user_state_path("gpudeck")) / "slurm"


class _TestResult(NamedTuple):
    """What `sbatch --test-only` said, and when on the monotonic clock."""

    at: float
    refusal: str | None = None
    start_at: float | None = None


class SubmitTester:
    """Asks Slurm what it would do with a job, without submitting the job.

    Results are kept for a while, since a form asks again at every keystroke.
    """

    def __init__(self, keep_s: float) -> None:
        self._keep_s = keep_s
        self._results: dict[tuple[str, ...], _TestResult] = {}
        self._lock = Lock()

    def query(
        self, options: list[str], has_node_out: Callable[[], bool]
    ) -> tuple[str | None, float | None]:
        """Return Slurm's refusal of a job and the job's expected wait, each None if unknown.

        `has_node_out` tells whether a node that fits the job is out of service for now.
        """
        if not self._lock.acquire(timeout=_TEST_TIMEOUT_S):
            return None, None
        try:
            oldest = time.monotonic() - self._keep_s
            key = tuple(options)
            self._results = {
                known: result for known, result in self._results.items() if result.at > oldest
            }
            if key not in self._results:
                self._results[key] = _test_submit(options, has_node_out)
            result = self._results[key]
        finally:
            self._lock.release()
        start_in_s = max(0, result.start_at - time.time()) if result.start_at else None
        return result.refusal, start_in_s


def _test_submit(options: list[str], has_node_out: Callable[[], bool]) -> _TestResult:
    try:
        _, message = run_command(
            ["sbatch", *options, "--test-only", "--wrap=true"], _TEST_TIMEOUT_S
        )
    except SlurmError as error:
        kind = classify_failure(str(error))
        refused = kind is SubmitFailure.REFUSED
        if kind is SubmitFailure.NO_NODE:
            with suppress(SlurmError):
                refused = not has_node_out()
        return _TestResult(time.monotonic(), refusal=str(error) if refused else None)
    start = re.search(r"to start at (\d+) ", message)
    return _TestResult(time.monotonic(), start_at=float(start[1]) if start else None)


def write_bundle(path: Path) -> None:
    """Pack the supervisor for machines that share a folder with the agent, but not its code.

    `python -I -S PATH FOLDER` then runs the plan in that attempt folder.
    """
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with zipfile.ZipFile(draft, "w") as bundle:
        bundle.writestr("__main__.py", _MAIN)
        bundle.writestr("gpudeck_agent/__init__.py", "")
        for source in Path(supervisor.__file__).parent.glob("*.py"):
            bundle.writestr(f"gpudeck_agent/supervisor/{source.name}", source.read_bytes())
    draft.replace(path)
