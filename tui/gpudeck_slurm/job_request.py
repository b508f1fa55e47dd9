"""Builds the request for a new job from the options of `sbatch` or `srun`, and submits it."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from gpudeck import limits
from gpudeck.client.blocking import Client
from gpudeck.errors import GpudeckError, Refused, did_you_mean
from gpudeck.home import Home, host_name
from gpudeck.models.job import ArraySubmitted, Job
from gpudeck.models.request import JobRequest
from gpudeck.models.worker import Worker
from gpudeck.slurm_commands import is_written_by_gpudeck
from gpudeck.submitting.environment import current_folder, full_path, inherited_fields
from gpudeck.submitting.options import build_request
from gpudeck_slurm import hostlist
from gpudeck_slurm import option_values as values
from gpudeck_slurm.dependencies import dependency_fields
from gpudeck_slurm.install import write_commands
from gpudeck_slurm.job_options import Options, Program
from gpudeck_slurm.main import COMMANDS
from gpudeck_slurm.messages import print_warnings, unsupported
from gpudeck_slurm.partitions import choose_partition
from gpudeck_slurm.resources import Resources, plan_resources

Fields = dict[str, Any]

_PLAIN_PATH = "/usr/local/bin:/usr/bin:/bin"
_MOST_PRIORITY = 1000
# A job is told these options as they were typed.
_VARIABLE_OF_OPTION = {
    "cpus-per-gpu": "SLURM_CPUS_PER_GPU",
    "distribution": "SLURM_DISTRIBUTION",
    "export": "SLURM_EXPORT_ENV",
    "gpu-bind": "SLURM_GPU_BIND",
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
}
_VARIABLE_OF_MEMORY = {
    "mem": "SLURM_MEM_PER_NODE",
    "mem-per-cpu": "SLURM_MEM_PER_CPU",
    "mem-per-gpu": "SLURM_MEM_PER_GPU",
}


def make_request(
    program: Program, client: Client, token: str | None, options: Options, program_fields: Fields
) -> JobRequest:
    """Turn Slurm's options into a request, and print the warnings about them.

    `program_fields` differ between sbatch and srun, and include the command and the name.
    """
    warnings: list[str] = []
    resources, placement, partition = _place(options, client.workers(), warnings)
    signal = options.read("signal", values.parse_warning_signal)
    array = options.read("array", values.parse_array)
    per_task = options.read("gpus-per-task", values.parse_gpus)
    nice = options.read("nice", values.parse_nice) or 0
    fields = {
        **_inherited_fields(options, token),
        **_time_fields(options),
        **placement,
        **dependency_fields(client, options.get("dependency", ""), program_fields["name"]),
        "cwd": full_path(options.get("chdir") or "."),
        "project": options.get("account") or None,
        "nodes": resources.nodes,
        "first_node_only": resources.nodes > 1,
        "cpus": resources.cpus if resources.cpus > 1 or "cpus-per-task" in options else None,
        "gpus": resources.gpus or None,
        "ram_gb": resources.ram_mib / 1024 or None,
        "warn_signal": signal and signal.name,
        "warn_before_s": signal and signal.before_s,
        "count": array and array.size,
        "max_parallel": array and array.max_parallel,
        "hold": "hold" in options or None,
        "priority_delta": max(-_MOST_PRIORITY, min(-nice, _MOST_PRIORITY)) or None,
        "job_token": True,
        "submitted_via": program,
        "slurm": {
            "batch": program == "sbatch",
            "ntasks": resources.ntasks,
            "ntasks_per_node": options.read("ntasks-per-node", values.parse_count),
            "cpus_per_task": options.read("cpus-per-task", values.parse_count),
            "gpus_per_task": (per_task and per_task.number) or None,
            "array": array and array.indices,
            "partition": partition,
            **{name: options.get(name) or None for name in ("account", "qos", "comment")},
            "dependency": options.get("dependency") or None,
            "submit_dir": current_folder(),
            "submit_host": host_name(),
            "open_mode": options.read("open-mode", values.parse_open_mode),
            "signal_script": bool(signal and signal.for_script),
        },
    }
    if "no-requeue" in options:
        fields["requeue"] = False
    elif "requeue" in options:
        fields["requires"]["idempotent"] = True
    print_warnings(program, warnings)
    return build_request(fields | program_fields)


def submit(program: Program, client: Client, request: JobRequest) -> int:
    """Queue a request, print the broker's warnings, and return the id of the job or the array."""
    try:
        made: Job | ArraySubmitted = (
            client.submit_array(request) if request.count else client.submit(request)
        )
    except Refused as refusal:
        lead = "Batch job submission failed" if program == "sbatch" else "Unable to allocate"
        raise GpudeckError(f"{lead}: {refusal}") from None
    if isinstance(made, ArraySubmitted):
        print_warnings(program, made.warnings)
        return made.array_id
    print_warnings(program, [made.warning] if made.warning else [])
    return made.id


def print_forecast(program: Program, client: Client, request: JobRequest) -> None:
    """Carry out `--test-only`: say when and where the job would start, and queue nothing."""
    result = client.preflight(request)
    print_warnings(program, result.validation.warnings)
    if not result.ok:
        raise GpudeckError(f"allocation failure: {' '.join(result.validation.errors)}")
    assert request.slurm
    wait_s = 0 if result.would_use_worker else result.eta_start_p50_s
    now = datetime.now(UTC).astimezone()
    start = "an unknown time" if wait_s is None else f"{now + timedelta(seconds=wait_s):%FT%T}"
    hosts = result.would_use_workers or result.would_route_to[: request.nodes]
    print(
        f"{program}: Job 0 to start at {start} using {request.cpus * request.nodes:g} processors "
        f"on nodes {hostlist.compress(hosts)} in partition {request.slurm.partition}",
        file=sys.stderr,
    )


def _place(
    options: Options, workers: Sequence[Worker], warnings: list[str]
) -> tuple[Resources, Fields, str]:
    """Return a job's resources, the fields that say where it may run, and its partition."""
    workers = [worker for worker in workers if worker.kind == "host"]
    known_tags = {tag for worker in workers for tag in worker.tags}
    choice = choose_partition(options.get("partition"), known_tags)
    warnings += filter(None, [choice.note])
    features, models = _read_constraint(options.get("constraint", ""), known_tags, warnings)
    tags = list(dict.fromkeys([*choice.tags, *features]))
    hosts = [worker for worker in workers if set(tags) <= set(worker.tags)]
    resources = plan_resources(options, _wanted_hosts(options, hosts), warnings)
    if models and (not resources.gpus or resources.gpu_model or len(models) > 1):
        guess = did_you_mean(models[-1], known_tags)
        raise GpudeckError(
            f"Invalid feature specification: no host has the tag {models[-1]!r}{guess}."
        )
    fields = {
        "requires": {"needs": tags or None},
        "gpu_model": models[0] if models else resources.gpu_model,
        "host_pin": _pinned_host(options, [host for host in hosts if resources.fits(host)]),
    }
    return resources, fields, choice.partition


def _read_constraint(
    constraint: str, known_tags: Collection[str], warnings: list[str]
) -> tuple[list[str], list[str]]:
    """Return the tags among a constraint's features, and the rest, which may name a GPU model."""
    tags, others = [], []
    for term in filter(None, re.split("[&,]", constraint)):
        if not re.fullmatch(r"\(?[\w.+|-]+\)?", term):
            raise unsupported(
                f"constraint={constraint[:80]}", "join tags with & or |, without counts"
            )
        names = term.strip("()").split("|")
        known = [name for name in names if name in known_tags]
        tags += known[:1]
        others += [] if known else [",".join(names)]
        if len(known) > 1:
            warnings.append(f"of the features {term}, only {known[0]} is used")
    return tags, others


def _wanted_hosts(options: Options, hosts: Sequence[Worker]) -> Sequence[Worker]:
    """Return the hosts to size a job for: only the named one, if the job can use no other."""
    named = options.read("nodelist", hostlist.expand)
    if named and _asks_for_one_node(options):
        return [host for host in hosts if host.host in named]
    return hosts


def _asks_for_one_node(options: Options) -> bool:
    return options.read("nodes", values.parse_node_range) in (None, (1, 1))


def _pinned_host(options: Options, fitting: Sequence[Worker]) -> str | None:
    """Return the one host that `--nodelist` or `--exclude` leaves. A job can name only one."""
    named = options.read("nodelist", hostlist.expand) or []
    excluded = set(options.read("exclude", hostlist.expand) or [])
    if len(named) > 1:
        raise unsupported("nodelist with several hosts", "give them a tag, and use --constraint")
    left = [host.host for host in fitting if host.host not in excluded]
    is_one_node = _asks_for_one_node(options)
    if len(left) == len(fitting) or (named and is_one_node and named[0] not in excluded):
        return named[0] if named else None
    if len(left) == 1 and is_one_node and not named:
        return left[0]
    raise unsupported("exclude", "give the other hosts a tag, and use --constraint")


def _time_fields(options: Options) -> Fields:
    now = datetime.now(UTC)
    limit_s = options.read("time", values.parse_time_limit)
    deadline = options.read("deadline", partial(values.parse_moment, now=now))
    longest_wait_s = (deadline - now).total_seconds() - (limit_s or 0) if deadline else None
    if longest_wait_s is not None and longest_wait_s <= 0:
        raise GpudeckError("The job cannot end before its --deadline.")
    return {
        "max_wall_s": limit_s,
        "not_before": options.read("begin", partial(values.parse_moment, now=now)),
        "scheduling_timeout_s": longest_wait_s,
    }


def _inherited_fields(options: Options, token: str | None) -> Fields:
    """Return what the job takes from this shell, as far as `--export` and `--propagate` allow."""
    exports_all, named = values.parse_export(options.get("export", "ALL"), os.environ)
    fields = inherited_fields(Home.find(), token, named, with_env=True)
    env = fields["env"] if exports_all else named
    env["PATH"] = _path_with_commands(env.get("PATH", _PLAIN_PATH))
    fields |= {"env": env | _option_variables(options), "literal_env": []}
    if options.get("propagate", "").upper() == "NONE":
        del fields["rlimits"]
    return fields


def _option_variables(options: Options) -> dict[str, str]:
    variables = {name: options.get(option) for option, name in _VARIABLE_OF_OPTION.items()}
    for option, name in _VARIABLE_OF_MEMORY.items():
        variables[name] = str(options.read(option, values.parse_memory_mib) or "")
    variables["SLURM_OVERCOMMIT"] = "1" if "overcommit" in options else None
    return {name: value[: limits.PATH_CHARS] for name, value in variables.items() if value}


def _path_with_commands(path: str) -> str:
    """Return a PATH on which the job finds gpudeck's Slurm commands before any others."""
    in_job, here = shutil.which("srun", path=path), shutil.which("srun")
    if in_job and is_written_by_gpudeck(in_job):
        return path
    if here and is_written_by_gpudeck(here):
        return f"{os.path.dirname(os.path.abspath(here))}:{path}"
    # One folder for each installation, since the commands name their interpreter.
    installation = hashlib.sha256(os.fsencode(sys.executable)).hexdigest()[:8]
    folder = Home.find().config_dir / "slurm-commands" / installation
    if not all((folder / name).exists() for name in COMMANDS):
        write_commands(folder)
    return f"{folder}:{path}"
