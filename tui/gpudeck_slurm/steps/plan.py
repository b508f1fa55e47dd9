"""Plans a step, which is one `srun` inside a job: its hosts, its tasks, their CPUs and cards.

Steps that run side by side (`srun -n1 --gpus 1 ... &`) must not take the same cards. They all start
from the script's host, so each keeps a locked file there that lists what it has taken. The lock
ends with its srun, however that ends.
"""

import fcntl
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from math import ceil, inf
from pathlib import Path
from typing import NamedTuple, TextIO

from gpudeck.errors import GpudeckError
from gpudeck.slurm_tasks import spread_tasks
from gpudeck_slurm import hostlist
from gpudeck_slurm.job_options import Options
from gpudeck_slurm.messages import print_warnings
from gpudeck_slurm.option_values import (
    parse_count,
    parse_gpus,
    parse_immediate,
    parse_index,
    parse_node_range,
)
from gpudeck_slurm.resources import fewer_nodes_warning, gpus_on_node

_POLL_S = 0.1
_GPU_OPTIONS = {"gres", "gpus", "gpus-per-node", "gpus-per-task"}


@dataclass(frozen=True)
class JobAllocation:
    """The job that this process runs in."""

    variables: dict[str, str]
    """The SLURM_* variables that the job began with on this host."""
    folder: Path
    addresses: list[str]

    @classmethod
    def find(cls, environ: Mapping[str, str]) -> "JobAllocation | None":
        """Return the job, unless this is outside one or, as in Slurm, SLURM_JOB_ID was unset."""
        if "GPUDECK_ALLOCATION" not in environ or "SLURM_JOB_ID" not in environ:
            return None
        addresses = environ.get("GPUDECK_NODE_IPS", "127.0.0.1").split()
        folder = Path(environ["GPUDECK_STEP_DIR"], ".steps")
        return cls(json.loads(environ["GPUDECK_ALLOCATION"]), folder, addresses)

    @property
    def job_id(self) -> int:
        return int(self.variables["SLURM_JOB_ID"])

    @property
    def hosts(self) -> list[str]:
        return self.variables["SLURM_JOB_NODELIST"].split(",")

    @property
    def own_host(self) -> str:
        return self.variables["SLURMD_NODENAME"]

    @property
    def cpus(self) -> int:
        """The job's CPUs on each host."""
        return int(self.variables["SLURM_CPUS_ON_NODE"])

    @property
    def gpus(self) -> int:
        """The job's GPUs on each host."""
        return int(self.variables.get("SLURM_GPUS_ON_NODE", 0))

    def address_of(self, host: str) -> str:
        return self.addresses[self.hosts.index(host)]


class StepNode(NamedTuple):
    """A step's part on one host."""

    host: str
    task_ids: list[int]
    cards: list[int] | None
    """Positions among the job's cards on that host. None for all of them."""


class Step(NamedTuple):
    """A step that has its hosts."""

    id: int
    nodes: list[StepNode]
    gpus_per_task: int | None
    """If set, each task sees only that many of the step's cards."""

    @property
    def task_count(self) -> int:
        return sum(len(node.task_ids) for node in self.nodes)


class _Need(NamedTuple):
    """What a step wants of one host."""

    tasks: int
    cpus: int
    gpus: int | None


class _Placed(NamedTuple):
    """A host, what a step needs of that host, and the cards that the step gets there."""

    host: str
    need: _Need
    cards: list[int] | None


@dataclass
class _Taken:
    """What running steps have taken of one host."""

    cpus: int = 0
    cards: list[int] = field(default_factory=list)


@contextmanager
def reserve_step(job: JobAllocation, flags: Options, inherited: Options) -> Iterator[Step]:
    """Choose a step's hosts and cards, and keep them from other steps until the block ends.

    `inherited` are the job's own options, which apply unless `flags` replace them. A step that
    asks for a number of cards, or is `--exclusive`, waits for room. Any other step starts at once,
    on the emptiest hosts.
    """
    options = _step_options(flags, inherited)
    hosts, least_nodes = _candidate_hosts(job, flags)
    task_counts = _tasks_by_node(flags, inherited, len(hosts), least_nodes)
    needs = [_need_on_node(job, options, flags, tasks, len(task_counts)) for tasks in task_counts]
    overlaps = "overlap" in options or "SLURM_STEP_ID" in os.environ
    waits = not overlaps and bool(options.keys() & {"exclusive", "exact"} or needs[0].gpus)
    timeout_s = options.read("immediate", parse_immediate)
    deadline = time.monotonic() + (inf if timeout_s is None else timeout_s)
    with ExitStack() as held:
        for attempt in count():
            with _locked_counter(job) as counter:
                placed = _place(job, hosts, needs, {} if overlaps else _read_taken(job), waits)
                if placed:
                    step_id = counter.tell()
                    counter.write(".")
                    record = held.enter_context(open(job.folder / f"{step_id}.json", "w"))
                    _write_taken(record, [] if overlaps else placed)
                    break
            if time.monotonic() >= deadline:
                raise GpudeckError(f"Unable to create step for job {job.job_id}: nodes are busy.")
            if not attempt and "quiet" not in options:
                print(f"srun: Job {job.job_id} step waits for other steps to end", file=sys.stderr)
            time.sleep(min(1, _POLL_S * (1 + attempt / 10)))
        ids = _task_ids(task_counts, options.get("distribution", ""))
        nodes = [StepNode(each.host, ids[at], each.cards) for at, each in enumerate(placed)]
        yield Step(step_id, nodes, _gpus_per_task(options))


@contextmanager
def _locked_counter(job: JobAllocation) -> Iterator[TextIO]:
    """Let one srun at a time choose. The file has a byte for each step so far."""
    job.folder.mkdir(exist_ok=True)
    with open(job.folder / "count", "a") as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        counter.seek(0, os.SEEK_END)
        yield counter


def _write_taken(record: TextIO, placed: list[_Placed]) -> None:
    fcntl.flock(record, fcntl.LOCK_EX)
    json.dump({host: [need.cpus, cards or []] for host, need, cards in placed}, record)
    record.flush()


def _step_options(flags: Options, inherited: Options) -> Options:
    """Lay a step's flags over the job's options.

    Of the job's GPU options only `--gpus-per-task` is kept, since any other would make one step
    take all of the job's cards and keep the rest waiting.
    """
    dropped = _GPU_OPTIONS if flags.keys() & _GPU_OPTIONS else _GPU_OPTIONS - {"gpus-per-task"}
    return flags.over({name: value for name, value in inherited.items() if name not in dropped})


def _candidate_hosts(job: JobAllocation, flags: Options) -> tuple[list[str], int]:
    """Return the hosts that a step may use, and how many at the front of that list are required."""
    named = list(dict.fromkeys(flags.read("nodelist", hostlist.expand) or []))
    for host in named:
        if host not in job.hosts:
            raise GpudeckError(f"{host} is not one of the job's nodes: {','.join(job.hosts)}.")
    excluded = flags.read("exclude", hostlist.expand) or []
    others = job.hosts[flags.read("relative", parse_index) or 0 :]
    others = [host for host in others if host not in (*named, *excluded)]
    least, _ = flags.read("nodes", parse_node_range) or (len(named), 0)
    hosts = named + others[: max(0, least - len(named))] if named else others
    if "relative" in flags and least:
        hosts = hosts[:least]
    if len(hosts) < max(least, 1):
        raise GpudeckError(
            f"Only allocated {len(hosts)} nodes that the step may use, asked for {max(least, 1)}."
        )
    return hosts, least


def _tasks_by_node(
    flags: Options, inherited: Options, host_count: int, least_nodes: int
) -> list[int]:
    """Return the number of tasks on each node of a step."""
    _, most_nodes = flags.read("nodes", parse_node_range) or (0, host_count)
    nodes = min(most_nodes, host_count)
    tasks = flags.read("ntasks", parse_count)
    per_node = flags.read("ntasks-per-node", parse_count)
    if tasks and per_node:
        if tasks > per_node * nodes:
            raise GpudeckError(f"{tasks} tasks do not fit on {nodes} nodes with {per_node} each.")
        nodes = max(least_nodes, ceil(tasks / per_node))
    elif not tasks:
        per_node = per_node or inherited.read("ntasks-per-node", parse_count)
        tasks = None if "ntasks-per-node" in flags else inherited.read("ntasks", parse_count)
        tasks = min(filter(None, [tasks, per_node and per_node * nodes]), default=nodes)
    if tasks < least_nodes:
        print_warnings("srun", [fewer_nodes_warning(tasks, least_nodes)])
    return spread_tasks(tasks, min(nodes, tasks))


def _need_on_node(
    job: JobAllocation, options: Options, flags: Options, tasks: int, nodes: int
) -> _Need:
    asked_cpus = tasks * (flags.read("cpus-per-task", parse_count) or 1)
    gpus = gpus_on_node(options, nodes, tasks)
    failure = f"Unable to create step for job {job.job_id}"
    if asked_cpus > job.cpus and "overcommit" not in options:
        raise GpudeckError(
            f"{failure}: More processors requested than permitted "
            f"({asked_cpus} on a node where the job has {job.cpus})."
        )
    if gpus and gpus.number > job.gpus:
        raise GpudeckError(
            f"{failure}: it asks for {gpus.number} GPUs of the {job.gpus} on a node."
        )
    cpus = min(job.cpus, tasks * (options.read("cpus-per-task", parse_count) or 1))
    return _Need(tasks, cpus, gpus.number if gpus else None)


def _read_taken(job: JobAllocation) -> dict[str, _Taken]:
    """Add up what the running steps have taken, and delete the records of ended steps."""
    taken: dict[str, _Taken] = {}
    for path in job.folder.glob("*.json"):
        with path.open() as record:
            try:
                fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                for host, (cpus, cards) in json.load(record).items():
                    taken.setdefault(host, _Taken()).cpus += cpus
                    taken[host].cards += cards
    return taken


def _place(
    job: JobAllocation, hosts: list[str], needs: list[_Need], taken: dict[str, _Taken], waits: bool
) -> list[_Placed]:
    """Return the hosts with the most room, in the job's order. Empty if the step must wait."""
    use = {host: taken.get(host, _Taken()) for host in hosts}
    emptiest = sorted(hosts, key=lambda host: (len(use[host].cards), use[host].cpus))
    placed = []
    for host, need in zip(sorted(emptiest[: len(needs)], key=job.hosts.index), needs, strict=True):
        free_cards = [card for card in range(job.gpus) if card not in use[host].cards]
        if waits and (use[host].cpus + need.cpus > job.cpus or len(free_cards) < (need.gpus or 0)):
            return []
        cards = None if need.gpus is None else free_cards[: need.gpus]
        placed.append(_Placed(host, need, cards))
    return placed


def _task_ids(counts: list[int], distribution: str) -> list[list[int]]:
    """Number the tasks of each node: in blocks, or for `cyclic` in turns."""
    if distribution.lower().startswith("cyclic"):
        return [list(range(node, sum(counts), len(counts))) for node in range(len(counts))]
    ids = count()
    return [[next(ids) for _ in range(tasks)] for tasks in counts]


def _gpus_per_task(options: Options) -> int | None:
    binding = options.get("gpu-bind", "").removeprefix("verbose,")
    kind, _, number = binding.partition(":")
    if kind in ("per_task", "single"):
        return options.read("gpu-bind", lambda _: parse_count(number) if kind == "per_task" else 1)
    per_task = None if kind == "none" else options.read("gpus-per-task", parse_gpus)
    return per_task.number if per_task else None
