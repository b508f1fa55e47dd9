"""One job or one array in full."""

from collections.abc import Sequence

from gpudeck.display import checkpoint_facts, commit_fact
from gpudeck.models.job import ArrayStatus, Attempt, Job
from gpudeck.models.state import State
from gpudeck.submitting.options import described
from gpudeck.submitting.shell import show_command
from gpudeck.units import GIB, format_duration, format_size, plural
from gpudeck_cli.show import jobs, values
from gpudeck_cli.show.table import Cell, Column, Styled, print_fields, print_table
from gpudeck_cli.terminal import line

_ATTEMPT_COLUMNS = (
    Column("ATTEMPT", right=True),
    Column("WHERE"),
    Column("PID", right=True, drop=4),
    Column("STARTED", drop=3),
    Column("TIME", right=True),
    Column("EXIT", right=True),
    Column("PEAK VRAM", right=True, drop=1),
    Column("PEAK RAM", right=True, drop=2),
    Column("LOG", right=True, drop=2),
    Column("END", least=16),
)


def print_job(job: Job, attempts: Sequence[Attempt]) -> None:
    member = f"A{job.array_id}, index {job.array_index} of {job.array_size}"
    warning = None if job.warning == jobs.cause(job) else job.warning
    print_fields(
        [
            ("Job", job.id),
            ("State", jobs.state(job)),
            ("Waits", job.wait_reason),
            ("Stopping", None if job.state.is_final else job.stopping),
            ("Cause", jobs.cause(job)),
            ("Exit code", job.exit_code),
            ("Warning", warning and Styled(warning, "yellow")),
            ("Command", show_command(job.cmd)),
            ("Folder", job.cwd or "a private one on the worker"),
            ("Variables", len(job.env) or None),
            ("Owner", job.owner),
            ("Array", None if job.array_id is None else member),
            ("Where", jobs.where(job)),
            commit_fact(job),
            *checkpoint_facts(job),
            *described(job),
            ("Submitted", values.dated(job.submitted_at)),
            ("Started", values.dated(job.started_at)),
            ("Finished", values.dated(job.finished_at)),
            *(() if job.state.is_final else _outlook(job)),
        ]
    )
    if attempts:
        line()
        print_table(_ATTEMPT_COLUMNS, map(_attempt_row, attempts))


def print_array(array: ArrayStatus, bad: Sequence[Job]) -> None:
    print_fields(
        [
            ("Array", f"A{array.array_id}, {plural(array.count, 'job')}"),
            ("States", tally(array)),
            ("Finishes", None if array.is_final else values.soon(array.eta_finish_p50_s)),
        ]
    )
    if bad:
        line()
        jobs.print_jobs(reversed(bad))
        line(f"`gpudeck rerun --failed A{array.array_id}` queues the failures again.", "dim")
        if any(job.resume_on for job in bad):
            line("With --resume they continue from what they saved.", "dim")


def tally(array: ArrayStatus) -> str:
    return ", ".join(f"{array.states[s]:,} {s}" for s in State if array.states.get(s))


def _outlook(job: Job) -> list[tuple[str, str | None]]:
    progress = None if job.progress is None else f"{int(job.progress * 100)}%"
    return [("Progress", progress), *values.eta_fields(job)]


def _attempt_row(attempt: Attempt) -> list[Cell]:
    started = attempt.started_at
    return [
        attempt.number,
        values.place(attempt.worker, attempt.gpu_indices),
        attempt.pid,
        values.moment(started),
        format_duration(values.seconds_between(started, attempt.finished_at)) if started else None,
        attempt.exit_code,
        format_size(attempt.peak_vram_gb),
        format_size(attempt.peak_ram_gb),
        format_size(attempt.log_bytes / GIB) if attempt.log_bytes else None,
        attempt.termination_detail or attempt.termination_reason or "",
    ]
