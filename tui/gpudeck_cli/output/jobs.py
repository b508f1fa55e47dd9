"""Prints jobs: as rows of a table, one job or array in full, and how a job ended."""

from collections.abc import Iterable, Sequence

from gpudeck.display import (
    array_fact,
    checkpoint_facts,
    commit_fact,
    folder_text,
    gpus_text,
    hosts_text,
    name_with_values,
    ports_fact,
    slurm_fact,
    task_use_text,
)
from gpudeck.leaderboard import Column
from gpudeck.models.job import ArrayStatus, Attempt, Job, Task
from gpudeck.models.state import State
from gpudeck.submitting.shell import show_command
from gpudeck.units import GIB, format_duration, format_size, plural
from gpudeck_cli.output.table import Cell, Styled, TableColumn, print_fields, print_table
from gpudeck_cli.output.values import (
    eta_fields,
    format_place,
    format_time,
    format_time_and_age,
    format_time_until,
    seconds_between,
)
from gpudeck_cli.terminal import print_line

_STATE_STYLES = {
    State.QUEUED: "yellow",
    State.ASSIGNED: "cyan",
    State.RUNNING: "cyan",
    State.COMPLETED: "green",
    State.CANCELLED: "dim",
}
_END_VERBS = {
    State.COMPLETED: "completed",
    State.FAILED: "failed",
    State.SCHEDULING_TIMEOUT: "never started",
}
_JOB_COLUMNS = (
    TableColumn("ID", right=True),
    TableColumn("STATE"),
    TableColumn("ARRAY", drop_rank=6),
    TableColumn("OWNER", min_width=8, drop_rank=4),
    TableColumn("GPU", drop_rank=5),
    TableColumn("WHERE", min_width=12, drop_rank=2),
    TableColumn("TIME", right=True, drop_rank=1),
    TableColumn("ETA", drop_rank=1),
    TableColumn("COMMAND", min_width=28, keeps_end=True),
    TableColumn("NOTE", min_width=20, drop_rank=3),
)
_TASK_COLUMNS = (
    TableColumn("RANK", right=True),
    TableColumn("WHERE"),
    TableColumn("STATE"),
    TableColumn("EXIT", right=True),
    TableColumn("USE", min_width=16),
)
_ATTEMPT_COLUMNS = (
    TableColumn("ATTEMPT", right=True),
    TableColumn("WHERE"),
    TableColumn("PID", right=True, drop_rank=4),
    TableColumn("STARTED", drop_rank=3),
    TableColumn("TIME", right=True),
    TableColumn("EXIT", right=True),
    TableColumn("PEAK VRAM", right=True, drop_rank=1),
    TableColumn("PEAK RAM", right=True, drop_rank=2),
    TableColumn("LOG", right=True, drop_rank=2),
    TableColumn("END", min_width=16),
)


def print_jobs(jobs: Iterable[Job], sorted_by: Column | None = None) -> None:
    """Print a table with one row for each job. A row starts with the sort value, if any."""
    if sorted_by:
        first, *others = _JOB_COLUMNS
        rows = ([job.id, sorted_by.text(job) or None, *_job_row(job)[1:]] for job in jobs)
        print_table([first, TableColumn(sorted_by.name, right=True), *others], rows)
    else:
        print_table(_JOB_COLUMNS, map(_job_row, jobs))


def print_job(job: Job, attempts: Sequence[Attempt]) -> None:
    """Print everything about one job, followed by a table of its attempts."""
    from gpudeck.submitting.options import describe_options

    warning = None if job.warning == _cause(job) else job.warning
    # `hold` stays set after a release, and `priority_delta` leaves out the project's priority.
    in_force = {"hold": job.held, "priority_delta": job.priority}
    options = describe_options(job.model_copy(update=in_force))
    print_fields(
        [
            ("Job", job.id),
            ("State", _state(job)),
            ("Waits", job.wait_reason),
            ("Stopping", None if job.state.is_final else job.stopping),
            ("Cause", _cause(job)),
            ("Exit code", job.exit_code),
            ("Warning", Styled(warning, "yellow") if warning else None),
            ("Command", _command_text(job)),
            ("Folder", folder_text(job)),
            ("Variables", len(job.env) or None),
            ("Owner", job.owner),
            array_fact(job),
            slurm_fact(job),
            ("Where", _where(job)),
            commit_fact(job),
            *checkpoint_facts(job),
            ports_fact(job),
            *options,
            ("Submitted", format_time_and_age(job.submitted_at)),
            ("Started", format_time_and_age(job.started_at)),
            ("Finished", format_time_and_age(job.finished_at)),
            *(() if job.state.is_final else _eta_fields(job)),
        ]
    )
    if len(job.tasks) > 1:
        print_line()
        print_table(_TASK_COLUMNS, map(_task_row, job.tasks))
    if attempts:
        print_line()
        _print_attempts(attempts, with_ranks=job.nodes > 1)


def print_array(array: ArrayStatus, failures: Sequence[Job]) -> None:
    """Print an array's progress, and a table of `failures`, which are given newest first."""
    print_fields(
        [
            ("Array", f"A{array.array_id}, {plural(array.count, 'job')}"),
            ("States", state_counts(array)),
            ("Progress", None if array.is_final else _progress(array)),
            (
                "Reruns",
                f"replacing {plural(len(array.reruns), 'member')}" if array.reruns else None,
            ),
            ("Finishes", None if array.is_final else format_time_until(array.eta_finish_p50_s)),
        ]
    )
    if failures:
        print_line()
        print_jobs(reversed(failures))
        print_line(f"`gpudeck rerun --failed A{array.array_id}` queues the failures again.", "dim")
        if any(job.resume_on for job in failures):
            print_line("With --resume they continue from their checkpoints.", "dim")


def state_counts(array: ArrayStatus) -> str:
    """Say how many of an array's members are in each state, like `2 running, 8 completed`."""
    return ", ".join(
        f"{array.states[state]:,} {state}" for state in State if array.states.get(state)
    )


def job_label(job: Job) -> str:
    """Return the job's name with its sweep values, or its command if it has no name."""
    return name_with_values(job.name, job.sweep_values) if job.name else _command_text(job)


def end_message(job: Job) -> str:
    """Say in a sentence how a job ended, like `Job 7 failed after 3m: exit code 2.`"""
    message = f"Job {job.id} {_END_VERBS.get(job.state, f'was {job.state}')}"
    elapsed = _elapsed(job)
    if elapsed not in (None, "0s"):
        message += f" after {elapsed}"
    cause = _cause(job).rstrip(".")
    if not cause:
        return f"{message}."
    is_sentence = cause[0].isupper()
    return f"{message}. {cause}." if is_sentence else f"{message}: {cause}."


def _job_row(job: Job) -> list[Cell]:
    return [
        job.id,
        _state(job),
        None if job.array_id is None else f"A{job.array_id}[{job.array_index}]",
        job.owner,
        gpus_text(job),
        _where(job),
        _elapsed(job),
        _eta(job),
        job_label(job),
        Styled(job.warning, "yellow") if job.warning else job.wait_reason or _cause(job),
    ]


def _task_row(task: Task) -> list[Cell]:
    return [
        task.rank,
        format_place(task.worker, task.gpu_indices),
        Styled(task.state.value, _STATE_STYLES.get(task.state, "red")),
        task.exit_code,
        task_use_text(task),
    ]


def _print_attempts(attempts: Sequence[Attempt], *, with_ranks: bool) -> None:
    columns = list(_ATTEMPT_COLUMNS)
    rows = [_attempt_row(attempt) for attempt in attempts]
    if with_ranks:
        columns.insert(1, TableColumn("RANK", right=True))
        for row, attempt in zip(rows, attempts, strict=True):
            row.insert(1, attempt.rank)
    print_table(columns, rows)


def _attempt_row(attempt: Attempt) -> list[Cell]:
    started = attempt.started_at
    return [
        attempt.number,
        format_place(attempt.worker, attempt.gpu_indices),
        attempt.pid,
        format_time(started),
        format_duration(seconds_between(started, attempt.finished_at)) if started else None,
        attempt.exit_code,
        format_size(attempt.peak_vram_gb),
        format_size(attempt.peak_ram_gb),
        format_size(attempt.log_bytes / GIB) if attempt.log_bytes else None,
        attempt.termination_detail or attempt.termination_reason or "",
    ]


def _state(job: Job) -> Styled:
    """Return the job's state, or a more telling word, such as held, idle or unreachable."""
    if not job.state.is_final:
        if job.unreachable:
            return Styled("unreachable", "red")
        if job.stopping or (job.held and job.state is State.QUEUED):
            return Styled("stopping" if job.stopping else "held", "yellow")
        if job.idle_s or job.stuck_s:
            return Styled("idle" if job.idle_s else "stuck?", "yellow")
    return Styled(job.state.value, _STATE_STYLES.get(job.state, "red"))


def _where(job: Job) -> str | None:
    hosts = [task.worker for task in job.tasks]
    place = hosts_text(hosts) if len(hosts) > 1 else format_place(job.worker, job.gpu_indices)
    return f"{place} (simulated)" if job.simulated else place


def _elapsed(job: Job) -> str | None:
    if job.started_at is None or job.state is State.QUEUED:
        return None
    return format_duration(seconds_between(job.started_at, job.finished_at))


def _cause(job: Job) -> str:
    """Return why an ended job did not complete, or "" for any other job."""
    if not job.state.is_final or job.state is State.COMPLETED:
        return ""
    code = "" if job.exit_code is None else f"exit code {job.exit_code}"
    return job.termination_detail or code or job.termination_reason or ""


def _eta(job: Job) -> str | None:
    """Say when a queued job starts, or how far a running one has come."""
    if job.state is State.QUEUED:
        start = format_time_until(job.eta_start_p50_s)
        return f"starts {start}" if start else None
    if job.state.is_final:
        return None
    parts = [_progress(job) or job.position]
    if job.eta_remaining_p50_s is not None:
        parts.append(f"{format_duration(job.eta_remaining_p50_s)} left")
    return " ".join(filter(None, parts)) or None


def _eta_fields(job: Job) -> list[tuple[str, str | None]]:
    return [("Progress", _progress(job) or job.position), *eta_fields(job)]


def _progress(job: Job | ArrayStatus) -> str | None:
    return None if job.progress is None else f"{int(job.progress * 100)}%"


def _command_text(job: Job) -> str:
    # A private job has a remark in place of its command, which must not be quoted as one.
    return job.cmd[0] if job.private else show_command(job.cmd)
