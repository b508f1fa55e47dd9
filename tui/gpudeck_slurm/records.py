"""A job as Slurm would describe it: its id, state, reason, exit code and resources."""

import math
import os
import pwd
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from gpudeck.errors import GpudeckError
from gpudeck.models.job import Job
from gpudeck.models.slurm import DEFAULT_PARTITION, SlurmJob
from gpudeck.models.state import Ending, State
from gpudeck_slurm import hostlist
from gpudeck_slurm.formats import format_tres, memory

STATE_CODES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "SUSPENDED": "S",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "OUT_OF_MEMORY": "OOM",
    "COMPLETING": "CG",
    "CONFIGURING": "CF",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REQUEUED": "RQ",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
}
"""All of Slurm's states, since a filter may name those that no job here ever has."""
LIVE_STATE_NAMES = frozenset({"PENDING", "RUNNING", "COMPLETING"})

# An assigned job is RUNNING and not CONFIGURING, or a loop on `squeue -t PD,R` would end early.
_STATE_NAMES = {
    State.QUEUED: "PENDING",
    State.ASSIGNED: "RUNNING",
    State.RUNNING: "RUNNING",
    State.COMPLETED: "COMPLETED",
    State.FAILED: "FAILED",
    State.CANCELLED: "CANCELLED",
    State.PREEMPTED: "PREEMPTED",
    State.ORPHANED: "NODE_FAIL",
    State.SCHEDULING_TIMEOUT: "DEADLINE",
}
_STATE_NAMES_BY_ENDING: dict[str | None, str] = {
    Ending.WALL_TIMEOUT: "TIMEOUT",
    Ending.OUT_OF_MEMORY: "OUT_OF_MEMORY",
    Ending.REQUEUED: "REQUEUED",
}
_REASONS_BY_STATE = {
    "FAILED": "NonZeroExitCode",
    "TIMEOUT": "TimeLimit",
    "OUT_OF_MEMORY": "OutOfMemory",
    "NODE_FAIL": "NodeDown",
    "DEADLINE": "DeadLine",
}
# The broker gives a wait's reason only as a phrase, which may include the name of any host.
# tests/slurm_commands/test_wait_reasons.py checks each pattern against the broker's real phrases.
_REASONS_BY_PHRASE = {
    r"^waits for (job |A)\d+(, (job |A)\d+)*( and \d+ more)?$": "Dependency",
    r"^(not before|retries in)": "BeginTime",
    r"^(its array runs at most|\d+ of its array's members failed)": "JobArrayTaskLimit",
    r" (is at the|has a) cap of | under the GPU cap$": "AssocGrpGRES",
    r"^about to start": "None",
    r"its turn|reserved for": "Priority",
}
_OUT_OF_MEMORY_STATUS = 125


@dataclass
class JobRecord:
    """One line of Slurm's output: a job, or the members of an array that have yet to start."""

    job: Job
    pending_tasks: list[int] = field(default_factory=list)
    """The indices of such members, of which `job` is the first."""

    @property
    def options(self) -> SlurmJob:
        """The job's Slurm options, or the defaults for a job that was submitted in another way."""
        return self.job.slurm or SlurmJob()

    @property
    def id(self) -> str:
        """The id in Slurm's notation, such as `7`, `7_3` or `7_[4-9%2]`."""
        if self.job.array_id is None:
            return str(self.job.id)
        tasks = f"[{self.task_ids}]" if self.pending_tasks else self.task_ids
        return f"{self.job.array_id}_{tasks}"

    @property
    def task_ids(self) -> str | None:
        if not self.pending_tasks:
            return None if self.job.array_index is None else str(self.job.array_index)
        throttle = f"%{self.job.max_parallel}" if self.job.max_parallel else ""
        return hostlist.join_ranges(self.pending_tasks) + throttle

    @property
    def name(self) -> str:
        return self.job.name or os.path.basename(self.job.cmd[0])

    @property
    def uid_text(self) -> str:
        """The id of the owner's Unix account on this machine, or "N/A"."""
        uid = uid_of(self.job.owner)
        return "N/A" if uid is None else str(uid)

    @property
    def partition(self) -> str:
        """The job's own partition or, if it has none, the first tag that the job needs."""
        if self.job.slurm:
            return self.job.slurm.partition
        return next(iter(self.job.requires.needs), DEFAULT_PARTITION)

    @property
    def qos(self) -> str:
        return self.options.qos or "normal"

    @property
    def features(self) -> str | None:
        """The tags that the job needs, written as a `--constraint`."""
        return "&".join(self.job.requires.needs) or None

    @property
    def requested_host(self) -> str | None:
        return None if self.job.host_pin == "any" else self.job.host_pin

    @property
    def state(self) -> str:
        job = self.job
        if not job.state.is_final:
            return "COMPLETING" if job.stopping else _STATE_NAMES[job.state]
        return _STATE_NAMES_BY_ENDING.get(job.termination_reason) or _STATE_NAMES[job.state]

    @property
    def reason(self) -> str:
        """Why the job waits, or why it ended badly, as one of Slurm's words."""
        job = self.job
        if job.termination_reason == Ending.DEPENDENCY_FAILED:
            return "DependencyNeverSatisfied"
        if job.state is not State.QUEUED:
            return _REASONS_BY_STATE.get(self.state, "None")
        if job.held:
            return "JobHeldAdmin" if job.held_by else "JobHeldUser"
        return reason_for_phrase(job.wait_reason or "")

    @property
    def exit_status(self) -> tuple[int, int]:
        """The script's exit code and the signal that killed it, of which at most one is not 0."""
        job, code = self.job, self.job.exit_code or 0
        if job.termination_reason == Ending.OUT_OF_MEMORY:
            return 0, _OUT_OF_MEMORY_STATUS
        was_killed = self.state != "FAILED" or job.termination_reason == Ending.SIGNAL
        return (0, code - 128) if code > 128 and was_killed else (code, 0)

    @property
    def hosts(self) -> list[str]:
        return [task.worker for task in self.job.tasks] or list(filter(None, [self.job.worker]))

    @property
    def node_list(self) -> str:
        return hostlist.compress(self.hosts)

    @property
    def cpus(self) -> int:
        """The CPUs on all of the job's hosts together."""
        return math.ceil(self.job.cpus) * self.job.nodes

    @property
    def task_count(self) -> int:
        return self.options.task_count(self.job.nodes)

    @property
    def gres(self) -> str | None:
        """The cards on each host, such as `gres:gpu:a100:2`."""
        kind = f"{self.job.gpu_model}:" if self.job.gpu_model else ""
        return f"gres:gpu:{kind}{self.job.gpu_count}" if self.job.gpu_count else None

    def tres(self, names: str = "cpu mem node billing gres/gpu", unit: str | None = None) -> str:
        """Write the job's resources as `cpu=2,mem=2G`, in the order of `names`."""
        job = self.job
        amounts = {
            "billing": self.cpus,
            "cpu": self.cpus,
            "gres/gpu": job.gpu_count * job.nodes,
            "mem": job.ram_gb and memory(job.ram_gb * job.nodes, unit),
            "node": job.nodes,
        }
        return format_tres({name: amounts[name] for name in names.split()})

    @property
    def elapsed_s(self) -> int:
        job = self.job
        if job.started_at is None:
            return 0
        return max(
            0, int(((job.finished_at or datetime.now(UTC)) - job.started_at).total_seconds())
        )

    @property
    def expected_start(self) -> datetime | None:
        """When the job started or, for a waiting job, its forecast start."""
        job = self.job
        if job.state is not State.QUEUED:
            return job.started_at
        if job.eta_start_p50_s is None:
            return job.not_before
        return datetime.now(UTC) + timedelta(seconds=job.eta_start_p50_s)

    @property
    def latest_end(self) -> datetime | None:
        """When the job ended or, for a live job, when its time limit would run out."""
        start, limit_s = self.expected_start, self.job.max_wall_s
        if self.job.finished_at or not (start and limit_s):
            return self.job.finished_at
        return start + timedelta(seconds=limit_s)

    @property
    def dependency(self) -> str | None:
        """The dependencies, for as long as the job waits for them."""
        if self.reason not in ("Dependency", "JobHeldUser", "JobHeldAdmin"):
            return None
        return self.options.dependency

    @property
    def stdin(self) -> str | None:
        return self._full_path(self.job.stdin)

    @property
    def stdout(self) -> str | None:
        return self._full_path(self.job.stdout)

    @property
    def stderr(self) -> str | None:
        return self._full_path(self.job.stderr or self.job.stdout)

    def _full_path(self, name: str | None) -> str | None:
        return name and os.path.join(self.job.cwd or "", name)


def records_of(jobs: Iterable[Job], *, join_pending: bool = True) -> list[JobRecord]:
    """Return the jobs in order of id, with an array's members that have yet to start as one."""
    records = []
    pending: dict[tuple[int, bool], JobRecord] = {}
    for job in sorted(jobs, key=lambda job: job.id):
        has_yet_to_start = job.state is State.QUEUED and not job.attempt
        if not (join_pending and has_yet_to_start and job.array_id):
            records.append(JobRecord(job))
            continue
        key = (job.array_id, job.held)
        if key not in pending:
            pending[key] = JobRecord(job)
            records.append(pending[key])
        pending[key].pending_tasks.append(job.array_index or 0)
    return records


def parse_states(names: Iterable[str]) -> set[str]:
    """Read states given by name or by code, in any case, or as `all`."""
    known = {word: name for name, code in STATE_CODES.items() for word in (name, code)}
    states: set[str] = set()
    for name in names:
        if name.lower() == "all":
            states.update(STATE_CODES)
        elif name.upper() in known:
            states.add(known[name.upper()])
        else:
            valid = ",".join(STATE_CODES)
            raise GpudeckError(f"Invalid job state specified: {name}. Valid states: {valid}")
    return states


def reason_for_phrase(phrase: str) -> str:
    """Return Slurm's word for one of the broker's wait reasons."""
    matches = (word for each, word in _REASONS_BY_PHRASE.items() if re.search(each, phrase))
    return next(matches, "Resources")


def uid_of(person: str) -> int | None:
    """Return the id of this machine's Unix account of that name, if there is one."""
    try:
        return pwd.getpwnam(person).pw_uid
    except KeyError:
        return None
