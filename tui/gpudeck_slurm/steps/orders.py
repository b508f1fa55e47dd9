"""Builds the order for each host of a step: every task's variables, cards and streams.

The agent's step runner (supervisor/step.py) carries an order out.
"""

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from gpudeck.slurm_tasks import fill_pattern, step_variables
from gpudeck.submitting.environment import current_folder, current_umask
from gpudeck_slurm.job_options import Options
from gpudeck_slurm.option_values import parse_count, parse_export, parse_open_mode
from gpudeck_slurm.steps.plan import JobAllocation, Step, StepNode

Order = dict[str, Any]

LINK = "link"
"""Marks a stream that srun relays. A lone task on srun's host gets "inherit" instead."""

# Each host has its own value of these, which a task keeps.
_HOST_VARIABLES = (
    "GPUDECK_*",
    "SLURM_JOB_GPUS",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
)
# And of these, unless the script has changed them from what the variable on the right says.
_HOST_DEFAULTS = {
    "TMPDIR": "GPUDECK_STEP_DIR",
    "NCCL_SOCKET_IFNAME": "GPUDECK_NODE_INTERFACE",
    "GLOO_SOCKET_IFNAME": "GPUDECK_NODE_INTERFACE",
}
_ALWAYS_EXPORTED = ("SLURM*", "PATH", "HOME", "USER", "TMPDIR", "MASTER_*", "*_SOCKET_IFNAME")


class StepOrders(NamedTuple):
    """A step's orders by host, and the files that srun itself opens as descriptors 0, 1 and 2."""

    by_host: dict[str, Order]
    own_files: dict[int, str]
    append: bool


def build_orders(
    job: JobAllocation, step: Step, options: Options, cmd: Sequence[str]
) -> StepOrders:
    """Return what each host of a step is to run."""
    cwd = os.path.normpath(os.path.join(current_folder(), options.get("chdir", "")))
    host_variables = list(_HOST_VARIABLES)
    for name, source in _HOST_DEFAULTS.items():
        if os.environ.get(name) == os.environ.get(source):
            host_variables.append(name)
    env = _shared_variables(job, step, options) | {"PWD": cwd}
    env = {name: value for name, value in env.items() if not _matches(name, host_variables)}
    append = options.read("open-mode", parse_open_mode) == "append"
    umask = current_umask()

    by_host: dict[str, Order] = {}
    for index, node in enumerate(step.nodes):
        tasks = [_task(step, index, node, local_id) for local_id in range(len(node.task_ids))]
        by_host[node.host] = {
            "cmd": list(cmd),
            "cwd": cwd,
            "env": env,
            "host_variables": host_variables,
            "umask": umask,
            "append": append,
            "tasks": tasks,
        }
    tasks = [task for order in by_host.values() for task in order["tasks"]]
    is_direct = len(tasks) == 1 and job.own_host in by_host and "label" not in options
    own_files = _route_streams(tasks, options, env, cwd, "inherit" if is_direct else LINK)
    return StepOrders(by_host, own_files, append)


def _shared_variables(job: JobAllocation, step: Step, options: Options) -> dict[str, str]:
    exports_all, named = parse_export(options.get("export", "ALL"), os.environ)
    env = {k: v for k, v in os.environ.items() if exports_all or _matches(k, _ALWAYS_EXPORTED)}
    hosts = [node.host for node in step.nodes]
    counts = [len(node.task_ids) for node in step.nodes]
    env = job.variables | env | named | step_variables(step.id, hosts, counts)
    own_address = job.address_of(job.own_host)
    env |= dict.fromkeys(("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"), own_address)
    if options.get("job-name"):
        env["SLURM_JOB_NAME"] = options["job-name"]
    if "cpus-per-task" in options:
        env["SLURM_CPUS_PER_TASK"] = str(options.read("cpus-per-task", parse_count))
    if "ntasks-per-node" in options:
        env["SLURM_NTASKS_PER_NODE"] = str(max(counts))
    # torchrun would otherwise wait for the job's hosts that are not in this step.
    for prefix in ("", "PET_"):
        if env.get(f"{prefix}NNODES") == str(len(job.hosts)):
            env[f"{prefix}NNODES"] = str(len(hosts))
        if env.get(f"{prefix}MASTER_ADDR") == job.addresses[0]:
            env[f"{prefix}MASTER_ADDR"] = job.address_of(hosts[0])
    return env


def _task(step: Step, node_index: int, node: StepNode, local_id: int) -> Order:
    env = {
        "SLURM_PROCID": str(node.task_ids[local_id]),
        "SLURM_LOCALID": str(local_id),
        "SLURM_NODEID": str(node_index),
        "SLURM_GTIDS": ",".join(map(str, node.task_ids)),
        "SLURMD_NODENAME": node.host,
    }
    env |= {name: str(node_index) for name in ("NODE_RANK", "PET_NODE_RANK") if name in os.environ}
    cards = node.cards
    if cards is not None:
        env["SLURM_GPUS_ON_NODE"] = str(len(cards))
    if step.gpus_per_task:
        pool = cards or range(int(os.environ.get("SLURM_GPUS_ON_NODE", 0)))
        first = local_id * step.gpus_per_task
        cards = [pool[at % len(pool)] for at in range(first, first + step.gpus_per_task) if pool]
    return {"id": node.task_ids[local_id], "env": env, "cards": cards, "streams": []}


def _route_streams(
    tasks: list[Order], options: Options, env: Mapping[str, str], cwd: str, through_srun: str
) -> dict[int, str]:
    """Give each task its three streams, and return the files that srun opens itself.

    Those are the files that all tasks share, which several hosts could not safely write to.
    """
    output = options.get("output", "all")
    modes = [options.get("input", "all"), output, options.get("error", output)]
    own_files = {}
    for fd, mode in enumerate(modes):
        if mode.lower() in ("all", "none") or mode.isdecimal():
            chosen = [mode.lower() in ("all", str(task["id"])) for task in tasks]
            targets = [through_srun if is_chosen else os.devnull for is_chosen in chosen]
        else:
            targets = [os.path.join(cwd, fill_pattern(mode, {**env, **t["env"]})) for t in tasks]
            if fd and len(set(targets)) == 1:
                own_files[fd] = targets[0]
                targets = [through_srun] * len(tasks)
        for task, target in zip(tasks, targets, strict=True):
            task["streams"].append(target)
    return own_files


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
