"""Wording that the command line, the cockpit and the MCP server share.

The broker decides what a job needs and whether a card is free; this module only puts that into
words, so that the three front ends cannot disagree.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gpudeck import models
from gpudeck.models.job import Job, Task
from gpudeck.units import format_duration, format_size, plural

_AVAILABILITY: dict[models.worker.Availability, str] = {
    "free": "free",
    "in_use": "in use",
    "draining": "drained",
    "faulty": "faulty",
    "offline": "offline",
}

_HOSTS_NAMED = 3

Fact = tuple[str, str | None]
"""A label and its value. One with no value is not shown."""


def checkpoint_facts(job: Job) -> list[Fact]:
    """Say where a job's saved state lies, and how the job has resumed so far."""
    requeued = f"{job.timeout_retries} of {job.max_timeout_retries} times at its time limit"
    in_private_folder = job.resume_on and not job.checkpoint_dir and not job.cwd
    return [
        ("Checkpoint", job.checkpoint_dir and f"{job.resume_on}:{job.checkpoint_dir}"),
        ("Wrote files", f"in its private folder on {job.resume_on}" if in_private_folder else None),
        ("Resumes", f"job {job.resumed_from}" if job.resumed_from else None),
        ("Requeued", requeued if job.timeout_retries else None),
    ]


def ports_fact(job: Job) -> Fact:
    """List the ports that a running job listens on, by rank if it has several hosts."""
    parts = []
    for task in job.tasks:
        if task.ports:
            rank = f"rank {task.rank}: " if len(job.tasks) > 1 else ""
            parts.append(rank + ", ".join(map(str, task.ports)))
    return "Ports", "; ".join(parts) or None


def sweep_text(values: Mapping[str, str], beside: str | None = None) -> str:
    """Write a member's sweep values as `lr=0.1 wd=0`, omitting any that the name `beside` has."""
    words = (beside or "").split()
    pairs = (f"{key}={value}" for key, value in values.items())
    return " ".join(pair for pair in pairs if pair not in words)


def name_with_values(name: str, values: Mapping[str, str]) -> str:
    """Follow a job's name with its sweep values, since the members of a sweep may share a name."""
    return f"{name} {sweep_text(values, beside=name)}".rstrip()


def array_fact(job: Job) -> Fact:
    """Name a job's array and its place there. A batch job's indices need not count from 0."""
    if job.array_id is None:
        return "Array", None
    indices = job.slurm.array if job.slurm else job.array_size
    return "Array", f"A{job.array_id}, index {job.array_index} of {indices}"


def slurm_fact(job: Job) -> Fact:
    """Say what a job from `sbatch` or `srun` is in Slurm's terms."""
    if not job.slurm:
        return "Slurm", None
    slurm_id = job.id if job.array_id is None else f"{job.array_id}_{job.array_index}"
    tasks = job.slurm.task_count(job.nodes)
    program = "sbatch" if job.slurm.batch else "srun"
    counted = plural(tasks, "task")
    return "Slurm", f"job {slurm_id} from {program}, {counted}, partition {job.slurm.partition}"


def commit_fact(job: Job) -> Fact:
    """Name the git commit that a snapshot was taken at."""
    changes = ", with uncommitted changes" if job.git_dirty else ""
    return "Commit", job.git_commit and f"{job.git_commit[:12]}{changes}"


def resources_text(
    gpu_count: int, whole_gpus: bool, vram_gb: float | None, cpus: float, nodes: int = 1
) -> str:
    """Sum up what a job needs in a few characters: `2×GPU`, `2×40G`, `16G` or `4 CPU`.

    The arguments are the job's fields of the same names, as the broker resolved them. Several nodes
    come first: `4×8×GPU`.
    """
    if nodes > 1:
        return f"{nodes}×{resources_text(gpu_count, whole_gpus, vram_gb, cpus)}"
    if not gpu_count:
        return f"{cpus:g} CPU"
    if not vram_gb:
        return f"{gpu_count}×GPU"
    if gpu_count == 1 and not whole_gpus:
        return format_size(vram_gb)
    return f"{gpu_count}×{format_size(vram_gb)}"


def gpus_text(job: Job) -> str | None:
    """Sum up the GPUs that a job needs as `resources_text` does. None means no GPU."""
    if not job.gpu_count:
        return None
    # Until the broker has sized a job with `--vram auto`, that field holds the word.
    vram_gb = None if isinstance(job.vram_gb, str) else job.vram_gb
    return resources_text(job.gpu_count, job.whole_gpus, vram_gb, job.cpus or 0, job.nodes)


def hosts_text(hosts: Sequence[str]) -> str:
    """Name the hosts of a multi-node job by rank, and count all but the first few: `a,b +6`."""
    if len(hosts) <= _HOSTS_NAMED + 1:
        return ",".join(hosts)
    return f"{','.join(hosts[:_HOSTS_NAMED])} +{len(hosts) - _HOSTS_NAMED}"


def task_use_text(task: Task) -> str:
    """Say what a running task uses of its cards and its host."""
    parts = [
        task.gpu_percent is not None and f"GPU {task.gpu_percent:.0f}%",
        task.vram_gb is not None and f"VRAM {format_size(task.vram_gb)}",
        task.cpu_percent is not None and f"CPU {task.cpu_percent:.0f}%",
        task.ram_gb is not None and f"RAM {format_size(task.ram_gb)}",
    ]
    return "  ".join(part for part in parts if part)


def free_card_count(worker: models.worker.Worker) -> int:
    """Count the cards that a job could have to itself now. A drained or silent host has none."""
    # An older broker sends no availability.
    return sum(gpu.whole and gpu.availability in ("free", None) for gpu in worker.gpus)


def availability_text(card: models.worker.Gpu) -> str:
    """Say in a word or two whether a card can take a job: `free`, `in use`, `drained`..."""
    return _AVAILABILITY[card.availability] if card.availability else ""


def folder_text(job: Job) -> str | None:
    """Say where a job runs, unless that is hidden from the caller."""
    return None if job.private else job.cwd or "a private folder on the host"


def describe_notify_target(target: models.access.NotifyTarget) -> str:
    """Say where a person's notifications go or, if nowhere, which targets are allowed."""
    if target.url:
        which = "fail" if target.only_failures else "end"
        return f"A message goes to {target.url} when your jobs {which}."
    if target.allowed:
        return f"No notification URL is set; the admin allows {', '.join(target.allowed)}."
    return "No notification URL is set, and notify_targets in [limits] allows none."


def changes_text(changes: Mapping[str, Mapping[str, Any]]) -> str:
    """Write the `changes` of an event as `priority: 10 → 0, name: unset → bert`."""

    def value_text(name: str, value: Any) -> str:
        if value is None:
            return "unset"
        is_duration = name.endswith("_s") and type(value) in (int, float)
        return format_duration(value) if is_duration else str(value)

    return ", ".join(
        f"{name}: {value_text(name, change['from'])} → {value_text(name, change['to'])}"
        for name, change in changes.items()
    )
