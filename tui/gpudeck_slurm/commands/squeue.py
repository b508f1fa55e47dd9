"""Lists the jobs that wait or run."""

import math
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from gpudeck.client.blocking import Client
from gpudeck.errors import GpudeckError
from gpudeck.models.slurm import CLUSTER_NAME
from gpudeck_slurm import formats, selection
from gpudeck_slurm.flags import Flag, Flags, split_lists
from gpudeck_slurm.formats import NULL, Field, FormatColumn, memory, short_duration, timestamp
from gpudeck_slurm.records import (
    LIVE_STATE_NAMES,
    STATE_CODES,
    JobRecord,
    parse_states,
    records_of,
)
from gpudeck_slurm.selection import JobId

_FLAGS = (
    Flag("j jobs job", "IDS"),
    Flag("u user users", "NAMES", "SQUEUE_USERS"),
    Flag("me"),
    Flag("n name", "NAMES", "SQUEUE_NAMES"),
    Flag("p partition partitions", "NAMES", "SQUEUE_PARTITION"),
    Flag("A account accounts", "NAMES", "SQUEUE_ACCOUNT"),
    Flag("q qos", "NAMES", "SQUEUE_QOS"),
    Flag("w nodelist nodes node", "HOSTS"),
    Flag("t states state", "STATES", "SQUEUE_STATES"),
    Flag("o format", "FORMAT", "SQUEUE_FORMAT"),
    Flag("O Format", "FIELDS", "SQUEUE_FORMAT2"),
    Flag("S sort", "KEYS", "SQUEUE_SORT"),
    Flag("i iterate", "SECONDS"),
    Flag("h noheader"),
    Flag("l long"),
    Flag("r array", variable="SQUEUE_ARRAY"),
    Flag("start"),
    # There are no hidden partitions and no other clusters, so these change nothing.
    Flag("a all hide local"),
)
_DEFAULT_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG_FORMAT = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"


def _number_field(
    letter: str | None, name: str, title: str, read: Callable[[JobRecord], int]
) -> Field[JobRecord]:
    return Field(letter, name, title, read, read)


def _duration_field(
    letter: str, name: str, title: str, read: Callable[[JobRecord], float | None]
) -> Field[JobRecord]:
    def order(record: JobRecord) -> float:
        seconds = read(record)
        return math.inf if seconds is None else seconds

    return Field(letter, name, title, lambda record: short_duration(read(record)), order)


def _time_field(
    letter: str, name: str, title: str, read: Callable[[JobRecord], datetime | None]
) -> Field[JobRecord]:
    def order(record: JobRecord) -> float:
        moment = read(record)
        return moment.timestamp() if moment else math.inf

    return Field(letter, name, title, lambda record: timestamp(read(record), "N/A"), order)


def _nodes_or_reason(record: JobRecord) -> str:
    shows_reason = record.state == "PENDING" or record.reason != "None"
    return f"({record.reason})" if shows_reason else record.node_list


def _time_left_s(record: JobRecord) -> float | None:
    return record.job.max_wall_s and record.job.max_wall_s - record.elapsed_s


def _wait_status(record: JobRecord) -> int:
    code, signal = record.exit_status
    return code << 8 | signal


_FIELDS: list[Field[JobRecord]] = [
    Field("i", "jobarrayid", "JOBID", lambda r: r.id, lambda r: r.job.id),
    _number_field("A", "jobid", "JOBID", lambda r: r.job.id),
    _number_field("F", "arrayjobid", "ARRAY_JOB_ID", lambda r: r.job.array_id or r.job.id),
    Field("K", "arraytaskid", "ARRAY_TASK_ID", lambda r: r.task_ids or "N/A"),
    Field("j", "name", "NAME", lambda r: r.name),
    Field("u", "username", "USER", lambda r: r.job.owner),
    Field("U", "userid", "UID", lambda r: r.uid_text),
    Field("P", "partition", "PARTITION", lambda r: r.partition),
    Field("a", "account", "ACCOUNT", lambda r: r.job.project or NULL),
    Field("q", "qos", "QOS", lambda r: r.qos),
    Field("k", "comment", "COMMENT", lambda r: r.options.comment or NULL),
    Field("t", "statecompact", "ST", lambda r: STATE_CODES[r.state]),
    Field("T", "state", "STATE", lambda r: r.state),
    Field("r", "reason", "REASON", lambda r: r.reason),
    Field("R", "reasonlist", "NODELIST(REASON)", _nodes_or_reason),
    Field("E", "dependency", "DEPENDENCY", lambda r: r.dependency or NULL),
    _number_field("Q", "prioritylong", "PRIORITY", lambda r: r.job.priority),
    _number_field("p", "priority", "PRIORITY", lambda r: r.job.priority),
    _number_field("y", "nice", "NICE", lambda r: -r.job.priority_delta),
    _duration_field("M", "timeused", "TIME", lambda r: r.elapsed_s),
    _duration_field("l", "timelimit", "TIME_LIMIT", lambda r: r.job.max_wall_s),
    _duration_field("L", "timeleft", "TIME_LEFT", _time_left_s),
    _time_field("V", "submittime", "SUBMIT_TIME", lambda r: r.job.submitted_at),
    _time_field("S", "starttime", "START_TIME", lambda r: r.expected_start),
    _time_field("e", "endtime", "END_TIME", lambda r: r.latest_end),
    _number_field("D", "numnodes", "NODES", lambda r: r.job.nodes),
    _number_field("C", "numcpus", "CPUS", lambda r: r.cpus),
    _number_field("c", "mincpus", "MIN_CPUS", lambda r: r.cpus // r.job.nodes),
    _number_field(None, "numtasks", "TASKS", lambda r: r.task_count),
    _number_field(None, "cpus-per-task", "CPUS_PER_TASK", lambda r: r.options.cpus_per_task or 1),
    Field(
        "m", "minmemory", "MIN_MEMORY", lambda r: memory(r.job.ram_gb), lambda r: r.job.ram_gb or 0
    ),
    Field("b", "tres-per-node", "TRES_PER_NODE", lambda r: r.gres or "N/A"),
    Field(None, "gres", "TRES_PER_NODE", lambda r: r.gres or "N/A"),
    Field(None, "tres-alloc", "TRES_ALLOC", lambda r: r.tres()),
    Field(None, "tres", "TRES_ALLOC", lambda r: r.tres()),
    Field("f", "feature", "FEATURES", lambda r: r.features or NULL),
    Field("N", "nodelist", "NODELIST", lambda r: r.node_list),
    Field("B", "batchhost", "EXEC_HOST", lambda r: r.job.worker or "n/a"),
    Field("n", "reqnodes", "REQ_NODES", lambda r: r.requested_host or ""),
    Field("Y", "schednodes", "SCHEDNODES", lambda r: NULL),
    Field("v", "reservation", "RESERVATION", lambda r: NULL),
    Field("o", "command", "COMMAND", lambda r: " ".join(r.job.cmd)),
    Field("Z", "workdir", "WORK_DIR", lambda r: r.job.cwd or NULL),
    Field(None, "stdout", "STDOUT", lambda r: r.stdout or NULL),
    Field(None, "stderr", "STDERR", lambda r: r.stderr or NULL),
    _number_field(None, "exit_code", "EXIT_CODE", _wait_status),
    _number_field(None, "restartcnt", "RESTART_COUNT", lambda r: r.job.attempt),
    _number_field(None, "requeue", "REQUEUE", lambda r: int(r.job.requeue)),
    Field(None, "cluster", "CLUSTER", lambda r: CLUSTER_NAME),
]


def main(argv: list[str]) -> int:
    flags = Flags("squeue", __doc__, _FLAGS, argv)
    columns = _columns(flags)
    interval = flags.value("iterate")
    if interval is not None and not (interval.isdecimal() and 0 < int(interval) < 10**9):
        raise GpudeckError(f"--iterate={interval} is not a number of seconds")
    with Client() as client:
        while True:
            records = _records(client, flags)
            if ("long" in flags or interval) and "noheader" not in flags:
                formats.print_date()
            formats.print_table(columns, records, has_header="noheader" not in flags)
            if not interval:
                return 0
            print(flush=True)
            time.sleep(int(interval))


def _columns(flags: Flags) -> list[FormatColumn[JobRecord]]:
    """Return the columns to show. Any option that chooses them beats the variables."""
    if "format" not in flags and "Format" not in flags and ("start" in flags or "long" in flags):
        return formats.parse_format(_START_FORMAT if "start" in flags else _LONG_FORMAT, _FIELDS)
    lettered, named = flags.value("format"), flags.value("Format")
    if named and ("Format" in flags or not lettered):
        return formats.parse_named_format(named, _FIELDS)
    return formats.parse_format(lettered or _DEFAULT_FORMAT, _FIELDS)


def _records(client: Client, flags: Flags) -> list[JobRecord]:
    default_states = ["PENDING"] if "start" in flags else LIVE_STATE_NAMES
    states = parse_states(flags.items("states") or default_states)
    owners = selection.chosen_owners(client, flags)
    typed_ids = (flags.items("jobs") or []) + split_lists(flags.operands)
    if typed_ids or "jobs" in flags:
        jobs = selection.jobs_with_ids(client, map(JobId.parse, typed_ids))
        if not jobs and len(typed_ids) < 2:
            raise GpudeckError("Invalid job id specified")
    else:
        since = datetime.now(UTC) - timedelta(seconds=selection.MIN_JOB_AGE_S)
        jobs = selection.current_jobs(client, owners, since if states - LIVE_STATE_NAMES else None)
    jobs = selection.apply_filters(jobs, flags, owners)
    # A member that is asked for by its index is shown by itself.
    one_by_one = flags.value("array") is not None or any("_" in text for text in typed_ids)
    records = records_of(jobs, join_pending=not one_by_one)
    records = [record for record in records if record.state in states]
    formats.sort_rows(
        records, flags.value("sort") or ("S" if "start" in flags else "P,t,-p"), _FIELDS
    )
    return records
