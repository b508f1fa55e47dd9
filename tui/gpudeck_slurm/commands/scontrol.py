"""Shows and changes jobs, and shows hosts, partitions and settings.

show job [ID] | node [HOSTS] | partition [NAME] | config
show hostnames [LIST] | hostlist HOSTS | hostlistsorted HOSTS
requeue IDS | hold IDS | release IDS
update JobId=ID [TimeLimit=[+|-]TIME] [JobName=NAME]
ping | version
"""

import os
import re
import signal
from collections.abc import Callable, Collection, Iterable
from datetime import UTC, datetime, timedelta
from typing import Any

from gpudeck import limits
from gpudeck.ansi import one_line
from gpudeck.client.blocking import Client
from gpudeck.errors import GpudeckError, Refused
from gpudeck.models.job import Job
from gpudeck.models.slurm import CLUSTER_NAME, DEFAULT_PARTITION
from gpudeck.models.state import LIVE_STATES, State
from gpudeck_slurm import hostlist, selection
from gpudeck_slurm.flags import Flag, Flags, split_lists
from gpudeck_slurm.formats import NULL, format_tres, long_duration, memory, timestamp
from gpudeck_slurm.messages import SLURM_VERSION, VERSION_LINE, print_error
from gpudeck_slurm.nodes import Node, nodes_by_partition
from gpudeck_slurm.option_values import parse_time_limit
from gpudeck_slurm.records import JobRecord, records_of
from gpudeck_slurm.selection import JobId

_FLAGS = (Flag("o oneliner"), Flag("a all d details Q quiet v verbose hide local"))
_NODE_STATES = {
    "down*": "DOWN+NOT_RESPONDING",
    "drained": "IDLE+DRAIN",
    "draining": "MIXED+DRAIN",
}

_Description = list[str]
"""The lines about one job, host or partition."""


def main(argv: list[str]) -> int:
    flags = Flags("scontrol", __doc__, _FLAGS, argv)
    verb, *words = flags.operands or [""]
    match verb.lower():
        case "show":
            _show(words, on_one_line="oneliner" in flags)
        case "requeue":
            return _requeue(words)
        case "hold" | "uhold":
            return _change_each(words, {State.QUEUED}, lambda client, job: client.hold(job.id))
        case "release":
            return _change_each(words, {State.QUEUED}, lambda client, job: client.release(job.id))
        case "update":
            return _update(words)
        case "ping":
            with Client() as client:
                client.health()
                print(f"Slurmctld(primary) at {client.url} is UP")
        case "version":
            print(VERSION_LINE)
        case _:
            raise GpudeckError(
                f"invalid keyword: {verb}; `scontrol --help` lists those of gpudeck."
            )
    return 0


# show


def _show(words: list[str], *, on_one_line: bool) -> None:
    typed, _, attached = (words[0] if words else "").partition("=")
    entity, name = typed.lower(), attached or ",".join(words[1:])
    describers = {"job": _describe_jobs, "node": _describe_nodes, "partition": _describe_partitions}
    describe = describers.get(re.sub(r"(s|id|name)$", "", entity))
    if describe:
        with Client() as client:
            descriptions = describe(client, name)
        for lines in descriptions:
            shown = map(one_line, filter(None, lines))
            print(" ".join(shown) if on_one_line else "\n   ".join(shown) + "\n")
    elif entity in ("hostnames", "hostname"):
        hosts = hostlist.expand(name or os.environ.get("SLURM_JOB_NODELIST", ""))
        if not hosts:
            raise GpudeckError("host list is empty")
        print("\n".join(hosts))
    elif entity == "hostlist":
        print(hostlist.compress(hostlist.expand(name)))
    elif entity == "hostlistsorted":
        print(hostlist.compress(sorted(hostlist.expand(name), key=hostlist.sort_key)))
    elif entity in ("config", "conf"):
        _print_config()
    else:
        raise GpudeckError(f"invalid entity: {typed}; `scontrol --help` lists those of gpudeck.")


def _print_config() -> None:
    """Print the settings from which Slurm's clients learn the cluster's features."""
    settings = {
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "ClusterName": CLUSTER_NAME,
        "JobRequeue": 1,
        "MaxArraySize": limits.ARRAY_SIZE,
        "MinJobAge": f"{selection.MIN_JOB_AGE_S} sec",
        "MpiDefault": "none",
        "SLURM_VERSION": SLURM_VERSION,
    }
    print(f"Configuration data as of {timestamp(datetime.now(UTC))}")
    for name, value in settings.items():
        print(f"{name:23} = {value}")


def _describe_jobs(client: Client, typed_id: str) -> list[_Description]:
    if typed_id:
        jobs = selection.jobs_with_id(client, JobId.parse(typed_id))
        if not jobs:
            raise GpudeckError("Invalid job id specified")
    else:
        since = datetime.now(UTC) - timedelta(seconds=selection.MIN_JOB_AGE_S)
        jobs = selection.current_jobs(client, None, since)
    records = records_of(jobs, join_pending="_" not in typed_id)
    return list(map(_describe_job, records)) or [["No jobs in the system"]]


def _describe_job(record: JobRecord) -> _Description:
    job, options = record.job, record.options
    array = f"ArrayJobId={job.array_id} ArrayTaskId={record.task_ids} " if job.array_id else ""
    if job.array_id and job.max_parallel:
        array += f"ArrayTaskThrottle={job.max_parallel} "
    return [
        f"JobId={job.id} {array}JobName={record.name}",
        f"UserId={job.owner}({record.uid_text})",
        f"Priority={job.priority} Nice={-job.priority_delta} Account={job.project or NULL} "
        f"QOS={record.qos}",
        f"JobState={record.state} Reason={record.reason} Dependency={record.dependency or NULL}",
        f"Requeue={job.requeue:d} Restarts={job.attempt} BatchFlag={options.batch:d} Reboot=0 "
        "ExitCode={}:{}".format(*record.exit_status),
        f"RunTime={long_duration(record.elapsed_s)} TimeLimit={long_duration(job.max_wall_s)} "
        "TimeMin=N/A",
        f"SubmitTime={timestamp(job.submitted_at)} "
        f"EligibleTime={timestamp(job.not_before or job.submitted_at)}",
        f"StartTime={timestamp(record.expected_start)} EndTime={timestamp(record.latest_end)} "
        "Deadline=N/A",
        f"Partition={record.partition}",
        f"ReqNodeList={record.requested_host or NULL} ExcNodeList={NULL}",
        f"NodeList={record.node_list}",
        f"BatchHost={job.worker}" if job.worker else "",
        f"NumNodes={job.nodes} NumCPUs={record.cpus} NumTasks={record.task_count} "
        f"CPUs/Task={options.cpus_per_task or 1}",
        f"TRES={record.tres()}",
        f"MinCPUsNode={record.cpus // job.nodes} MinMemoryNode={memory(job.ram_gb)}",
        f"Features={record.features or NULL}",
        f"Command={' '.join(job.cmd)}",
        f"WorkDir={job.cwd or NULL}",
        f"Comment={options.comment}" if options.comment else "",
        f"StdErr={record.stderr or NULL}",
        f"StdIn={record.stdin or os.devnull}",
        f"StdOut={record.stdout or NULL}",
        f"TresPerNode={record.gres}" if record.gres else "",
    ]


def _describe_nodes(client: Client, names: str) -> list[_Description]:
    nodes = {node.name: node for node in nodes_by_partition(client)[DEFAULT_PARTITION]}
    wanted = hostlist.expand(names) or list(nodes)
    for name in wanted:
        if name not in nodes:
            raise GpudeckError(f"Node {name} not found")
    return [_describe_node(nodes[name]) for name in wanted]


def _describe_node(node: Node) -> _Description:
    worker = node.worker
    allocated = _tres(node.allocated_cpus, node.allocated_memory, len(node.used_gpus))
    return [
        f"NodeName={node.name} Arch={worker.arch}",
        f"CPUAlloc={node.allocated_cpus} CPUTot={node.cpus} CPULoad={node.load}",
        f"AvailableFeatures={','.join(worker.tags) or NULL}",
        f"Gres={node.gres(worker.gpus) or NULL}",
        f"NodeAddr={node.name} NodeHostName={node.name}",
        f"RealMemory={node.memory} AllocMem={node.allocated_memory} FreeMem={node.free_memory}",
        f"State={_NODE_STATES.get(node.state, node.state.upper())}",
        f"Partitions={','.join(dict.fromkeys([DEFAULT_PARTITION, *worker.tags]))}",
        f"CfgTRES={_tres(node.cpus, node.memory, len(worker.gpus))}",
        f"AllocTRES={allocated}",
        f"Reason={node.reason}" if node.reason else "",
    ]


def _describe_partitions(client: Client, name: str) -> list[_Description]:
    partitions = nodes_by_partition(client)
    if name and name not in partitions:
        raise GpudeckError(f"Partition {name} not found")
    return [
        _describe_partition(each, partitions[each]) for each in ([name] if name else partitions)
    ]


def _describe_partition(name: str, nodes: list[Node]) -> _Description:
    cpus = sum(node.cpus for node in nodes)
    gpus = sum(len(node.worker.gpus) for node in nodes)
    return [
        f"PartitionName={name}",
        "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL",
        f"AllocNodes=ALL Default={'YES' if name == DEFAULT_PARTITION else 'NO'} QoS=N/A",
        "MaxNodes=UNLIMITED MaxTime=UNLIMITED MinNodes=0",
        f"Nodes={hostlist.compress(node.name for node in nodes) or NULL}",
        f"State=UP TotalCPUs={cpus} TotalNodes={len(nodes)}",
        f"TRES={_tres(cpus, sum(node.memory for node in nodes), gpus)}",
    ]


def _tres(cpus: int, memory_mib: int, gpus: int) -> str:
    amounts = {"cpu": cpus, "mem": memory_mib and memory(memory_mib / 1024), "gres/gpu": gpus}
    return format_tres(amounts)


# Changes


def _requeue(words: list[str]) -> int:
    # A job that requeues itself is sent SIGTERM at once, and this process with it. submitit would
    # take that for a failed requeue, and end the job for good.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # An array's first member has the array's id, and means only itself by it.
    own_id, own_index = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    if own_index and own_id == os.environ.get("SLURM_ARRAY_JOB_ID"):
        words = [f"{word}_{own_index}" if word == own_id else word for word in words]
    running = {State.ASSIGNED, State.RUNNING}
    return _change_each(words, running, lambda client, job: client.requeue(job.id))


def _update(words: list[str]) -> int:
    settings = _read_settings(words)
    typed_id = settings.pop("jobid", None) or settings.pop("job", None)
    unknown = settings.keys() - {"timelimit", "jobname", "name"}
    if not typed_id or unknown or not settings:
        what = f"{min(unknown)} cannot be updated; " if unknown else ""
        raise GpudeckError(f"{what}give JobId= with TimeLimit= or JobName=, or use `gpudeck edit`.")

    def edit(client: Client, job: Job) -> None:
        changes: dict[str, Any] = {}
        for name, value in settings.items():
            if name == "timelimit":
                changes["max_wall_s"] = _new_time_limit(job, value)
            else:
                changes["name"] = value
        client.edit(job.id, **changes)

    return _change_each([typed_id], LIVE_STATES, edit)


def _read_settings(words: list[str]) -> dict[str, str]:
    """Read `Name=value` words by lower-case name. As in Slurm, `job 7` is the same as `job=7`."""
    settings = {}
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        settings[name.lower()] = value if equals else next(rest, "")
    return settings


def _new_time_limit(job: Job, text: str) -> float | None:
    limit_s = parse_time_limit(text.lstrip("+-"))
    if not text.startswith(("+", "-")):
        return limit_s
    if job.max_wall_s is None or limit_s is None:
        raise Refused("There is no time limit to add to or take from.")
    return job.max_wall_s + (limit_s if text.startswith("+") else -limit_s)


def _change_each(
    words: Iterable[str], states: Collection[State], change: Callable[[Client, Job], object]
) -> int:
    """Change the jobs that each id names: of an array, only the members in one of `states`."""
    ids = [JobId.parse(re.sub(r"(?i)^job(id)?=", "", text)) for text in split_lists(words)]
    if not ids:
        raise GpudeckError("too few arguments; give a job's id")
    errors = []
    with Client() as client:
        for wanted in ids:
            jobs = selection.jobs_with_id(client, wanted)
            if not jobs:
                errors.append(f"Invalid job id specified for job {wanted.text}")
            # If none is in such a state, the broker's refusal of one says why.
            for job in [job for job in jobs if job.state in states] or jobs[:1]:
                try:
                    change(client, job)
                except Refused as refusal:
                    errors.append(str(refusal))
    for error in errors:
        print_error("scontrol", error)
    return 1 if errors else 0
