"""Lists jobs, live or ended: by default your own since midnight."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from gpudeck.client.blocking import Client
from gpudeck.errors import GpudeckError
from gpudeck.models.job import Job
from gpudeck.models.slurm import CLUSTER_NAME
from gpudeck.models.state import Ending, State
from gpudeck_slurm import selection
from gpudeck_slurm.flags import Flag, Flags
from gpudeck_slurm.formats import long_duration, memory, timestamp
from gpudeck_slurm.option_values import parse_moment
from gpudeck_slurm.records import JobRecord, parse_states, records_of, uid_of
from gpudeck_slurm.reports import REPORT_FLAGS, ReportField, choose_fields, print_report
from gpudeck_slurm.selection import JobId

_FLAGS = (
    Flag("j jobs job", "IDS"),
    Flag("u user uid", "NAMES"),
    Flag("a allusers"),
    Flag("name", "NAMES"),
    Flag("r partition", "NAMES"),
    Flag("A account accounts", "NAMES"),
    Flag("q qos", "NAMES"),
    Flag("N nodelist", "HOSTS"),
    Flag("s state", "STATES"),
    Flag("S starttime", "TIME"),
    Flag("E endtime", "TIME"),
    Flag("X allocations"),
    Flag("D duplicates"),
    Flag("array"),
    Flag("o format fields", "FIELDS", "SACCT_FORMAT"),
    Flag("b brief"),
    Flag("e helpformat"),
    Flag("units", "K|M|G|T|P"),
    Flag("delimiter", "TEXT"),
    *REPORT_FLAGS,
    Flag("L allclusters local"),
)
_DEFAULT_FORMAT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF_FORMAT = "JobID,State,ExitCode"
_TRES = "billing cpu gres/gpu mem node"
# Slurm ends these jobs itself, so it gives the script's signal only on the line of the step.
_STOPPED_STATES = ("CANCELLED", "TIMEOUT", "PREEMPTED", "REQUEUED", "NODE_FAIL")


@dataclass
class _Line:
    """A line of the report: a job, or its step `.batch`, which is the script."""

    record: JobRecord
    is_step: bool
    unit: str | None
    client: Client

    @property
    def job(self) -> Job:
        return self.record.job

    @property
    def suffix(self) -> str:
        return ".batch" if self.is_step else ""

    @property
    def state(self) -> str:
        state = _state_of(self.record)
        if self.is_step:
            was_killed = state == "FAILED" and self.record.exit_status[1]
            return "CANCELLED" if was_killed or state in _STOPPED_STATES else state
        canceller = re.match(r"Cancelled by ([^:]+?)(:|\.$)", self.job.termination_detail or "")
        uid = uid_of(canceller[1]) if canceller else None
        return state if uid is None else f"{state} by {uid}"

    @property
    def exit_code(self) -> str:
        is_hidden = self.record.state in _STOPPED_STATES and not self.is_step
        return "0:0" if is_hidden else "{}:{}".format(*self.record.exit_status)

    @cached_property
    def peak_memory(self) -> str | None:
        """The step's peak memory, read only if shown because each job costs a request."""
        if not self.is_step:
            return None
        attempts = self.client.attempts(self.job.id)
        peaks = [each.peak_ram_gb or 0 for each in attempts if each.number == self.job.attempt]
        return memory(max(peaks, default=0), self.unit or "K")


def _state_of(record: JobRecord) -> str:
    """Return a job's state in Slurm's accounting, which has no COMPLETING."""
    return "RUNNING" if record.state == "COMPLETING" else record.state


def _of_job(title: str, width: int, read: Callable[[JobRecord], object]) -> ReportField[_Line]:
    """Make a field that is empty on the line of a step."""
    return ReportField(title, width, lambda line: None if line.is_step else read(line.record))


def _of_both(title: str, width: int, read: Callable[[JobRecord], object]) -> ReportField[_Line]:
    """Make a field that is the same on the lines of a job and of its step."""
    return ReportField(title, width, lambda line: read(line.record))


def _limit_minutes(record: JobRecord) -> object:
    return math.ceil(record.job.max_wall_s / 60) if record.job.max_wall_s else "UNLIMITED"


def _requested_memory(line: _Line) -> str | None:
    return None if line.is_step else memory((line.job.ram_gb or 0) * line.job.nodes, line.unit)


def _allocated(line: _Line) -> str | None:
    order = _TRES.removeprefix("billing ") if line.is_step else _TRES
    return line.record.tres(order, line.unit) if line.record.hosts else None


def _start(record: JobRecord) -> str:
    return timestamp(record.job.started_at, "None" if record.job.state.is_final else "Unknown")


_FIELDS: list[ReportField[_Line]] = [
    ReportField("JobID", -12, lambda line: line.record.id + line.suffix),
    ReportField("JobIDRaw", -12, lambda line: f"{line.job.id}{line.suffix}"),
    ReportField("JobName", 10, lambda line: "batch" if line.is_step else line.record.name),
    ReportField("State", 10, lambda line: line.state),
    ReportField("ExitCode", 8, lambda line: line.exit_code),
    _of_job("Reason", 22, lambda r: r.reason),
    _of_job("User", 9, lambda r: r.job.owner),
    _of_job("UID", 6, lambda r: uid_of(r.job.owner)),
    _of_job("Partition", 10, lambda r: r.partition),
    _of_both("Account", 10, lambda r: r.job.project),
    _of_both("Cluster", 10, lambda r: CLUSTER_NAME),
    _of_job("QOS", 10, lambda r: r.qos),
    _of_job("Priority", 10, lambda r: r.job.priority),
    _of_job("Comment", 14, lambda r: r.options.comment),
    _of_job("WorkDir", 20, lambda r: r.job.cwd),
    _of_both("Submit", 19, lambda r: timestamp(r.job.submitted_at)),
    _of_both("Start", 19, _start),
    _of_both("End", 19, lambda r: timestamp(r.job.finished_at)),
    _of_both("Elapsed", 10, lambda r: long_duration(r.elapsed_s)),
    _of_both("ElapsedRaw", 10, lambda r: r.elapsed_s),
    _of_job("Timelimit", 10, lambda r: long_duration(r.job.max_wall_s)),
    _of_job("TimelimitRaw", 10, _limit_minutes),
    _of_both("CPUTime", 10, lambda r: long_duration(r.elapsed_s * r.cpus)),
    _of_both("CPUTimeRAW", 10, lambda r: r.elapsed_s * r.cpus),
    _of_both("NodeList", 15, lambda r: r.node_list or "None assigned"),
    _of_both("NNodes", 8, lambda r: r.job.nodes),
    _of_both("ReqNodes", 8, lambda r: r.job.nodes),
    _of_both("AllocNodes", 10, lambda r: len(r.hosts)),
    _of_both("NCPUS", 10, lambda r: r.cpus),
    _of_both("ReqCPUS", 8, lambda r: r.cpus),
    _of_both("AllocCPUS", 10, lambda r: r.cpus),
    ReportField("NTasks", 8, lambda line: 1 if line.is_step else None),
    ReportField("ReqMem", 10, _requested_memory),
    ReportField(
        "ReqTRES", 10, lambda line: None if line.is_step else line.record.tres(_TRES, line.unit)
    ),
    ReportField("AllocTRES", 10, _allocated),
    ReportField("MaxRSS", 10, lambda line: line.peak_memory),
    # gpudeck does not measure these. They are empty, as in a Slurm that does not gather them.
    *(
        _of_both(title, 10, lambda r: None)
        for title in ("TotalCPU", "UserCPU", "SystemCPU", "AveCPU", "AveRSS", "MaxVMSize")
    ),
]


def main(argv: list[str]) -> int:
    flags = Flags("sacct", __doc__, _FLAGS, argv)
    flags.refuse_operands()
    if "helpformat" in flags:
        print("\n".join(sorted(field.title for field in _FIELDS)))
        return 0
    names = flags.items("format") or _DEFAULT_FORMAT.split(",")
    if "brief" in flags:
        names = _BRIEF_FORMAT.split(",") + (names if "format" in flags else [])
    fields = choose_fields(names, _FIELDS)
    unit = (flags.value("units") or "").upper() or None
    if unit not in (None, *"KMGTP"):
        raise GpudeckError(f"Invalid unit type '{unit}'. Possible options are 'KMGTP'")
    with Client() as client:
        lines = list(_lines(client, flags, unit))
        print_report(fields, lines, flags, flags.value("delimiter") or "|")
    return 0


def _lines(client: Client, flags: Flags, unit: str | None) -> Iterator[_Line]:
    typed_ids = flags.items("jobs")
    ids = None if typed_ids is None else [JobId.parse(text) for text in typed_ids]
    typed_states = flags.items("state")
    states = None if typed_states is None else parse_states(typed_states)
    one_by_one = "array" in flags or any(each.tasks for each in ids or ())
    only_steps = ids and all(each.step for each in ids)
    for latest in records_of(_jobs(client, flags, ids), join_pending=not one_by_one):
        earlier = _earlier_runs(client, latest.job) if "duplicates" in flags else []
        for record in (*earlier, latest):
            if states is not None and _state_of(record) not in states:
                continue
            if not only_steps:
                yield _Line(record, False, unit, client)
            job = record.job
            if job.slurm and job.slurm.batch and job.started_at and "allocations" not in flags:
                yield _Line(record, True, unit, client)


def _jobs(client: Client, flags: Flags, ids: list[JobId] | None) -> list[Job]:
    """Return the jobs that the options choose, and that were live at some time of the period."""
    start, end = (flags.value(name) for name in ("starttime", "endtime"))
    now = datetime.now(UTC)
    since = parse_moment(start, now, ahead=False) if start else None
    until = parse_moment(end, now, ahead=False) if end else None
    owners = selection.chosen_owners(client, flags)
    if ids is not None:
        # Only the step `.batch` is recorded, so the id of any other step names nothing.
        jobs = selection.jobs_with_ids(
            client, (each for each in ids if each.step in (None, "batch"))
        )
    else:
        if owners is None and "allusers" not in flags:
            owners = {client.whoami().name}
        since = since or parse_moment("today", now)
        jobs = selection.current_jobs(client, owners, since)
    # An end of "now" must not hide a new job of a broker whose clock is ahead.
    return [
        job
        for job in selection.apply_filters(jobs, flags, owners)
        if not (since and job.finished_at and job.finished_at < since)
        and not (until and end != "now" and job.submitted_at > until)
    ]


def _earlier_runs(client: Client, job: Job) -> list[JobRecord]:
    """Return a record for each run after which the job was queued again."""
    attempts = client.attempts(job.id) if job.attempt else []
    records = []
    for run in (each for each in attempts if each.number < job.attempt and each.rank == 0):
        ended = run.model_dump(include={"worker", "started_at", "finished_at", "exit_code"})
        ended |= {"state": State.PREEMPTED, "termination_reason": Ending.REQUEUED, "tasks": []}
        ended |= {"attempt": run.number, "termination_detail": None}
        records.append(JobRecord(job.model_copy(update=ended)))
    return records
