"""Turns Slurm's counts, which may be for a job, a node, a task or a card, into counts per host.

gpudeck gives a job the same on each of its hosts. So a count that does not divide evenly is rounded
up, and a job that leaves its number of nodes open gets the fewest on which it fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

from gpudeck.errors import GpudeckError
from gpudeck.models.worker import Worker
from gpudeck_slurm.job_options import Options
from gpudeck_slurm.messages import unsupported
from gpudeck_slurm.option_values import (
    Gpus,
    parse_count,
    parse_gpus,
    parse_gres,
    parse_memory_mib,
    parse_node_range,
)


@dataclass(frozen=True)
class Resources:
    """What a job gets. All but `nodes` and `ntasks` are for each host."""

    nodes: int
    ntasks: int | None
    """None if the options leave it at one task, or `--ntasks-per-node`, on each node."""
    cpus: int
    gpus: int
    gpu_model: str | None
    ram_mib: int

    def fits(self, host: Worker) -> bool:
        has_ram = host.ram_gb * 1024 >= self.ram_mib
        return has_ram and host.cpus >= self.cpus and len(host.gpus) >= self.gpus


def gpus_on_node(options: Options, nodes: int, tasks_on_node: int) -> Gpus | None:
    """Return the cards that a job or a step needs on a node, or None if no option says."""
    total = options.read("gpus", parse_gpus)
    per_task = options.read("gpus-per-task", parse_gpus)
    ways = [
        options.read("gres", parse_gres),
        options.read("gpus-per-node", parse_gpus),
        total and total._replace(number=ceil(total.number / nodes)),
        per_task and per_task._replace(number=per_task.number * tasks_on_node),
    ]
    given = [way for way in ways if way is not None]
    models = {way.model for way in given if way.model}
    if len(models) > 1:
        raise GpudeckError(f"The options ask for both {' and '.join(sorted(models))}; name one.")
    return Gpus(max(way.number for way in given), min(models, default=None)) if given else None


def plan_resources(options: Options, hosts: Sequence[Worker], warnings: list[str]) -> Resources:
    """Return what a job gets, given the hosts of its partition. Adds to `warnings`."""
    ntasks = _task_count(options)
    least, most = _node_range(options, ntasks, warnings)
    tried = range(least, max(least, min(most, len(hosts))) + 1)
    choices = [_on_nodes(options, nodes, ntasks) for nodes in tried]
    fitting = (each for each in choices if sum(map(each.fits, hosts)) >= each.nodes)
    # If none fits, the preflight says what is missing.
    chosen = next(fitting, choices[0])
    total = options.read("gpus", parse_gpus)
    if total and total.number % chosen.nodes:
        warnings.append(
            f"every node gets the same number of GPUs, so the job gets {chosen.gpus} on each"
        )
    if options.read("mem", parse_memory_mib) == 0:
        warnings.append("--mem=0 sets no limit, and reserves no memory for the job")
    if options.get("exclusive"):
        raise unsupported(f"exclusive={options['exclusive']}", "use a plain --exclusive")
    return _whole_hosts(chosen, hosts) if "exclusive" in options else chosen


def fewer_nodes_warning(tasks: int, nodes: int) -> str:
    """Word Slurm's warning that a job or a step has too few tasks for its nodes."""
    return f"can't run {tasks} processes on {nodes} nodes, setting nnodes to {tasks}"


def _task_count(options: Options) -> int | None:
    ntasks = options.read("ntasks", parse_count)
    total, per_task = (options.read(name, parse_gpus) for name in ("gpus", "gpus-per-task"))
    if not ntasks and total and per_task and per_task.number:
        return total.number // per_task.number or None
    return ntasks


def _node_range(options: Options, ntasks: int | None, warnings: list[str]) -> tuple[int, int]:
    """Return the least and the most nodes that the options allow."""
    per_node = options.read("ntasks-per-node", parse_count)
    needed = ceil(ntasks / per_node) if ntasks and per_node else 1
    total, on_node = (options.read(name, parse_gpus) for name in ("gpus", "gpus-per-node"))
    if total and on_node and on_node.number:
        needed = max(needed, ceil(total.number / on_node.number))
    least, most = options.read("nodes", parse_node_range) or (needed, max(needed, ntasks or 1))
    if needed > most:
        raise GpudeckError(
            f"The tasks or GPUs per node need {needed} nodes, but --nodes is {most}."
        )
    least = max(least, needed)
    if ntasks and ntasks < least:
        warnings.append(fewer_nodes_warning(ntasks, least))
    return min(least, ntasks or least), min(most, ntasks or most)


def _on_nodes(options: Options, nodes: int, ntasks: int | None) -> Resources:
    """Return what each host must give if the job runs on `nodes` hosts."""
    per_node = options.read("ntasks-per-node", parse_count)
    tasks = ceil(ntasks / nodes) if ntasks else per_node or 1
    gpus, model = gpus_on_node(options, nodes, tasks) or Gpus(0)
    per_gpu = options.read("ntasks-per-gpu", parse_count)
    if per_gpu and gpus and not ntasks:
        tasks = gpus * per_gpu
        ntasks = tasks * nodes
    elif per_gpu:
        gpus = gpus or ceil(tasks / per_gpu)
    for name in ("cpus-per-gpu", "mem-per-gpu"):
        if name in options and not gpus:
            raise GpudeckError(f"--{name} needs GPUs; ask for some with --gpus or --gres.")
    per_task = options.read("cpus-per-task", parse_count) or 1
    cpus = max(
        per_task * (1 if "overcommit" in options else tasks),
        gpus * (options.read("cpus-per-gpu", parse_count) or 0),
        options.read("mincpus", parse_count) or 0,
    )
    multiples = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}
    ram = sum(n * (options.read(name, parse_memory_mib) or 0) for name, n in multiples.items())
    return Resources(nodes, ntasks, cpus, gpus, model if gpus else None, ram)


def _whole_hosts(resources: Resources, hosts: Sequence[Worker]) -> Resources:
    """Ask for all of a host's CPUs and cards, which requires hosts of one size."""
    sizes = {(int(host.cpus), len(host.gpus)) for host in hosts if resources.fits(host)}
    if len(sizes) > 1:
        raise unsupported(
            "exclusive",
            "the hosts differ in size; choose equal ones with --partition or --nodelist",
        )
    cpus, gpus = sizes.pop() if sizes else (resources.cpus, resources.gpus)
    return replace(resources, cpus=cpus, gpus=gpus)
