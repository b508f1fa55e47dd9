"""Jobs as rows, and how one ended."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpudeck.models.state import State
from gpudeck.submitting.shell import show_command
from gpudeck.units import format_duration, format_size
from gpudeck_cli.show import values
from gpudeck_cli.show.table import Cell, Column, Styled, print_table

if TYPE_CHECKING:
    from gpudeck.models.job import Job

_STYLES = {
    State.QUEUED: "yellow",
    State.ASSIGNED: "cyan",
    State.RUNNING: "cyan",
    State.COMPLETED: "green",
    State.CANCELLED: "dim",
}
_COLUMNS = (
    Column("ID", right=True),
    Column("STATE"),
    Column("ARRAY", drop=6),
    Column("OWNER", least=8, drop=4),
    Column("GPU", drop=5),
    Column("WHERE", least=12, drop=2),
    Column("TIME", right=True, drop=1),
    Column("ETA", drop=1),
    Column("COMMAND", least=28, keeps_end=True),
    Column("NOTE", least=20, drop=3),
)


def print_jobs(jobs: Iterable[Job]) -> None:
    print_table(_COLUMNS, map(_row, jobs))


def label(job: Job) -> str:
    return job.name or show_command(job.cmd)


def state(job: Job) -> Styled:
    if not job.state.is_final:
        if job.unreachable:
            return Styled("unreachable", "red")
        if job.stopping or (job.held and job.state is State.QUEUED):
            return Styled("stopping" if job.stopping else "held", "yellow")
    return Styled(job.state.value, _STYLES.get(job.state, "red"))


def where(job: Job) -> str | None:
    place = values.place(job.worker, job.gpu_indices)
    return f"{place} (simulated)" if job.simulated else place


def elapsed(job: Job) -> str | None:
    if job.started_at is None or job.state is State.QUEUED:
        return None
    return format_duration(values.seconds_between(job.started_at, job.finished_at))


def cause(job: Job) -> str:
    """Why it ended badly; empty for any other job."""
    if not job.state.is_final or job.state is State.COMPLETED:
        return ""
    code = "" if job.exit_code is None else f"exit code {job.exit_code}"
    return job.termination_detail or code or job.termination_reason or ""


def ending(job: Job) -> str:
    verb = {State.COMPLETED: "completed", State.FAILED: "failed"}.get(job.state)
    if job.state is State.SCHEDULING_TIMEOUT:
        verb = "never started"
    after = f" after {took}" if (took := elapsed(job)) not in (None, "0s") else ""
    text = cause(job).rstrip(".")
    why = f"{'.' if text[0].isupper() else ':'} {text}" if text else ""
    return f"Job {job.id} {verb or f'was {job.state}'}{after}{why}."


def _row(job: Job) -> list[Cell]:
    return [
        job.id,
        state(job),
        None if job.array_id is None else f"A{job.array_id}[{job.array_index}]",
        job.owner,
        _gpu(job),
        where(job),
        elapsed(job),
        _eta(job),
        label(job),
        Styled(job.warning, "yellow") if job.warning else job.wait_reason or cause(job),
    ]


def _gpu(job: Job) -> str | None:
    size = format_size(job.vram_gb) if isinstance(job.vram_gb, float) else job.vram_gb
    count = job.gpus or (1 if job.requires.gpu and not size else None)
    if count and size:
        return f"{count}×{size}"
    return str(count) if count else size


def _eta(job: Job) -> str | None:
    if job.state is State.QUEUED:
        return (start := values.soon(job.eta_start_p50_s)) and f"starts {start}"
    if job.state.is_final:
        return None
    done = "" if job.progress is None else f"{int(job.progress * 100)}%"
    left = job.eta_remaining_p50_s
    return f"{done} {'' if left is None else f'{format_duration(left)} left'}".strip() or None
