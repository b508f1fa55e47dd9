"""The text of the job screen: its banner, and the Overview, Why, History and Timings pages."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.display import (
    Fact,
    array_fact,
    changes_text,
    checkpoint_facts,
    commit_fact,
    folder_text,
    hosts_text,
    ports_fact,
    slurm_fact,
    sweep_text,
    task_use_text,
)
from gpudeck.models.history import Event
from gpudeck.models.job import ArrayStatus, Attempt, Job, JobPage, Output, Timing
from gpudeck.models.staging import HIDDEN_DIGEST
from gpudeck.models.state import State
from gpudeck.refs import JobRef
from gpudeck.submitting.options import describe_options
from gpudeck.submitting.shell import typed_command
from gpudeck.units import GIB, first_few, format_duration, format_size
from gpudeck_tui.job.details import JobDetails
from gpudeck_tui.text import (
    Line,
    clip,
    clock_time,
    command_text,
    fact_lines,
    fit,
    job_line,
    join_parts,
    place_text,
    section,
    stack_blocks,
    wrap_hanging,
)
from gpudeck_tui.theme import Palette, StateStyle, state_style
from gpudeck_tui.widgets.meters import progress_bar
from gpudeck_tui.widgets.placement import forecast_facts, host_verdict_lines, time_ahead_text

_PROGRESS_BAR_WIDTH = 8
_NAMES_SHOWN = 3
_TIME_WIDTH = 9


def headline(job: Job, now: float, palette: Palette) -> Line:
    """Sum up a job for the banner: its state, place, run time, and progress or outcome."""
    state = _job_style(job)
    parts = [[Segment(str(state), state.style(palette))]]
    if job.worker:
        hosts = one_line(hosts_text([task.worker for task in job.tasks]))
        place = hosts if job.nodes > 1 else place_text(job.worker, job.gpu_indices)
        parts.append([Segment(place, palette.text)])
        if job.simulated:
            parts[-1].append(Segment(" simulated", palette.muted))
    if job.started_at:
        ran = (job.finished_at.timestamp() if job.finished_at else now) - job.started_at.timestamp()
        parts.append([Segment(format_duration(ran), palette.text)])
    if job.state is State.RUNNING and job.progress is not None:
        bar = progress_bar(job.progress, _PROGRESS_BAR_WIDTH, palette.accent, palette)
        parts.append([*bar, Segment(f" {int(job.progress * 100)}%", palette.text)])
    elif job.state is State.RUNNING and job.position:
        parts.append([Segment(one_line(job.position), palette.text)])
    end = time_ahead_text(job.eta_finish_p50_s, now)
    if job.state.is_final and job.exit_code is not None:
        parts.append([Segment(f"exit code {job.exit_code}", palette.text)])
    elif job.state is State.RUNNING and end:
        parts.append([Segment(f"ends {end}", palette.muted)])
    elif not job.state.is_final and job.wait_reason:
        parts.append([Segment(one_line(job.wait_reason), palette.muted)])
    return join_parts(parts, Segment("  "))


def overview_lines(
    details: JobDetails, now: float, width: int, height: int, palette: Palette
) -> list[Line]:
    """Lay out the Overview page, with the log's very last line within its first `height` rows."""
    job = details.job
    alerts = _alert_lines(job, width, palette)
    tasks = section("Tasks", _task_lines(job, width, palette), width, palette)
    last_lines = f"Last lines of rank {job.cause_rank}" if job.nodes > 1 else "Last lines"
    room = max(1, height - len(alerts) - len(tasks) - bool(tasks) - 2)
    output = _last_lines(details.output, width, palette)[-room:]
    needed_by = (
        "Jobs cancelled because of this job" if job.state.is_final else "Jobs waiting for this job"
    )
    return stack_blocks(
        [
            alerts,
            tasks,
            section(last_lines, output, width, palette),
            section("Request", fact_lines(_request_facts(job), width, palette), width, palette),
            section("Depends on", _parent_lines(details, width, palette), width, palette),
            section(
                needed_by, _dependant_lines(details.dependants, width, palette), width, palette
            ),
            section("Times", fact_lines(_time_facts(job, now), width, palette), width, palette),
        ]
    )


def why_lines(details: JobDetails, now: float, width: int, palette: Palette) -> list[Line]:
    """Lay out the Why page: why the job waits, its forecast, and what each host says."""
    why = details.why
    state = _job_style(details.job)
    if not why:
        return []
    glyph = Segment(f"{state.glyph} ", state.style(palette))
    head = wrap_hanging([glyph], why.summary, palette.strong, width)
    if not why.state.is_final:
        forecast = fact_lines(forecast_facts(why, now), width - 2, palette, min_label_width=0)
        head += [[Segment("  "), *line] for line in forecast]
    return stack_blocks(
        [
            head,
            _alert_lines(details.job, width, palette),
            host_verdict_lines(why.hosts, width, palette),
        ]
    )


def _job_style(job: Job) -> StateStyle:
    return state_style(job.state, held=job.held, stopping=job.stopping, outlook=job)


def _alert_lines(job: Job, width: int, palette: Palette) -> list[Line]:
    state = _job_style(job)
    lines = []
    cause = job.termination_detail or job.termination_reason
    if job.state.is_final and job.state is not State.COMPLETED and cause:
        lines += wrap_hanging(
            [Segment(f"{state.glyph} ", state.style(palette))], cause, palette.strong, width
        )
    if job.warning:
        lines += wrap_hanging([Segment("! ", palette.warn)], job.warning, palette.text, width)
    return lines


def _task_lines(job: Job, width: int, palette: Palette) -> list[Line]:
    """Give each task of a multi-node job a row: its rank, place, state, and use or exit code."""
    if len(job.tasks) < 2:
        return []
    places = [place_text(task.worker, task.gpu_indices) for task in job.tasks]
    place_width = min(max(map(len, places)), width // 3)
    lines = []
    for task, place in zip(job.tasks, places, strict=True):
        state = state_style(task.state)
        code = "" if task.exit_code is None else f"exit code {task.exit_code}"
        note = ", ".join(filter(None, (code, "failed first" if task.is_cause else "")))
        lead = [
            Segment(f"{task.rank:>{len(str(job.nodes - 1))}}  ", palette.strong),
            Segment(f"{fit(place, place_width)}  ", palette.text),
            Segment(f"{state!s:11}  ", state.style(palette)),
        ]
        lines += wrap_hanging(lead, note or task_use_text(task), palette.muted, width) or [lead]
    return lines


def _last_lines(output: Output | None, width: int, palette: Palette) -> list[Line]:
    if not output:
        return []
    if not output.tail.strip():
        return [
            [
                Segment(
                    "The log has been deleted because of its age."
                    if output.pruned
                    else "No output.",
                    palette.muted,
                )
            ]
        ]
    *rows, last = (row.expandtabs() for row in output.tail.rstrip().split("\n"))
    # The last line of a traceback is its message, which is worth reading whole.
    lines = [[Segment(clip(one_line(row), width), palette.muted)] for row in rows]
    return lines + wrap_hanging([], clip(last, 4 * width), palette.text, width)


def _request_facts(job: Job) -> list[Fact]:
    skipped = ("Name", "Depends on", "Priority", "Count", "Sweep", "Hold")
    files = first_few(list(job.files), _NAMES_SHOWN)
    if not files and job.snapshot:
        files = "snapshot" if job.snapshot == HIDDEN_DIGEST else f"snapshot {job.snapshot[:12]}"
    return [
        ("Command", job.cmd[0] if job.private else typed_command(job.cmd)),
        ("Folder", folder_text(job)),
        ("Files", files),
        commit_fact(job),
        *checkpoint_facts(job),
        ports_fact(job),
        ("Variables", first_few(list(job.env), _NAMES_SHOWN)),
        ("Owner", job.owner),
        array_fact(job),
        slurm_fact(job),
        ("Values", sweep_text(job.sweep_values)),
        ("Priority", str(job.priority)),
        *((label, text) for label, text in describe_options(job) if label not in skipped),
    ]


def _time_facts(job: Job, now: float) -> list[Fact]:
    def past(moment: datetime | None) -> str | None:
        if not moment:
            return None
        at = moment.timestamp()
        return f"{clock_time(at, now)}, {format_duration(now - at)} ago"

    pairs = [("Submitted", past(job.submitted_at)), ("Started", past(job.started_at))]
    if job.state.is_final:
        return [*pairs, ("Ended", past(job.finished_at))]
    return pairs + forecast_facts(job, now)


def _parent_lines(details: JobDetails, width: int, palette: Palette) -> list[Line]:
    lines = [_parent_line(ref, found, width, palette) for ref, found in details.parents.items()]
    return _with_remainder(lines, len(details.job.parent_refs), palette)


def _dependant_lines(page: JobPage, width: int, palette: Palette) -> list[Line]:
    return _with_remainder(
        [_related_job_line(job, width, palette) for job in reversed(page.jobs)], page.total, palette
    )


def _with_remainder(lines: list[Line], total: int, palette: Palette) -> list[Line]:
    """Add a line that says how many of `total` are missing from `lines`."""
    more = total - len(lines)
    if more <= 0:
        return lines
    return [*lines, [Segment(f"and {more:,} more", palette.muted)]]


def _related_job_line(job: Job, width: int, palette: Palette) -> Line:
    return job_line(job.id, _job_style(job), job.name or command_text(job.cmd), width, palette)


def _parent_line(
    ref: JobRef, found: Job | ArrayStatus | None, width: int, palette: Palette
) -> Line:
    """Describe a dependency: a job on its own line, and an array by its members' states."""
    if isinstance(found, Job):
        return _related_job_line(found, width, palette)
    counts = found.states.items() if found else ()
    text = ", ".join(f"{count:,} {state_style(state).word}" for state, count in counts if count)
    return [Segment(f"{ref} ", palette.strong), Segment(text, palette.muted)]


def history_lines(details: JobDetails, now: float, width: int, palette: Palette) -> list[Line]:
    """Lay out the History page: the job's attempts, then its events."""
    attempts: list[Line] = []
    for attempt in details.attempts:
        attempts += _attempt_lines(attempt, now, width, palette, has_ranks=details.job.nodes > 1)
    events: list[Line] = []
    for event in details.events:
        events += _event_lines(event, now, width, palette)
    lines = stack_blocks(
        [section("Attempts", attempts, width, palette), section("Events", events, width, palette)]
    )
    return lines or [[Segment("No events are recorded.", palette.muted)]]


def timing_lines(timings: Sequence[Timing], width: int, palette: Palette) -> list[Line]:
    """Lay out the Timings page as a tree of stages.

    A bar shows a stage's share of its parent, so that a long wait hides no short stage.
    """
    rows = list(_walk_timings(timings, sum(timing.ms for timing in timings), None))
    if not rows:
        return [[Segment("No timings are recorded.", palette.muted)]]
    name_width = min(
        max(len(lead + timing.name) for lead, timing, _ in rows) + 1, width - _TIME_WIDTH
    )
    bar_width = min(60, width - name_width - _TIME_WIDTH - 7)
    lines = []
    for lead, timing, share in rows:
        halves = max(0, round(share * bar_width * 2))
        bar = "━" * (halves // 2) + "╸" * (halves % 2)
        name = fit(one_line(timing.name), name_width - len(lead))
        lines.append(
            [
                Segment(lead, palette.faint),
                Segment(name, palette.text if lead else palette.strong),
                Segment(fit(_milliseconds_text(timing.ms), _TIME_WIDTH, right=True), palette.text),
                Segment(f"{share:5.0%} ", palette.muted),
                Segment(bar, palette.info if lead else palette.accent),
            ]
        )
    return lines


def _walk_timings(
    timings: Sequence[Timing], whole_ms: float, lead: str | None
) -> Iterator[tuple[str, Timing, float]]:
    """Yield each stage, depth first, with its branch lines and its share of its parent."""
    for timing in timings:
        is_last = timing is timings[-1]
        branch, below = ("└ ", "  ") if is_last else ("├ ", "│ ")
        share = min(1, timing.ms / whole_ms) if whole_ms > 0 else 0
        yield "" if lead is None else lead + branch, timing, share
        yield from _walk_timings(timing.children, timing.ms, "" if lead is None else lead + below)


def _milliseconds_text(ms: float) -> str:
    if ms < 1000:
        return f"{ms:.1f} ms"
    return f"{ms / 1000:.1f} s" if ms < 60_000 else format_duration(ms / 1000)


def _attempt_lines(
    attempt: Attempt, now: float, width: int, palette: Palette, *, has_ranks: bool
) -> list[Line]:
    parts = [f"rank {attempt.rank}"] if has_ranks else []
    parts.append(place_text(attempt.worker, attempt.gpu_indices))
    if attempt.started_at:
        start = attempt.started_at.timestamp()
        end = attempt.finished_at.timestamp() if attempt.finished_at else now
        parts.append(f"{clock_time(start, now)} for {format_duration(end - start)}")
    if attempt.exit_code is not None:
        parts.append(f"exit code {attempt.exit_code}")
    sizes = {"peak VRAM": attempt.peak_vram_gb, "peak RAM": attempt.peak_ram_gb}
    sizes["log"] = attempt.log_bytes / GIB
    usage = [f"pid {attempt.pid}"] if attempt.pid else []
    usage += [f"{name} {format_size(size)}" for name, size in sizes.items() if size]
    lead = Segment(f"{attempt.number}  ", palette.strong)
    lines = wrap_hanging([lead], ", ".join(parts), palette.text, width)
    for note in filter(None, (attempt.termination_detail, ", ".join(usage))):
        lines += wrap_hanging([Segment(" " * lead.cell_length)], note, palette.muted, width)
    return lines


def _event_lines(event: Event, now: float, width: int, palette: Palette) -> list[Line]:
    at = event.ts.timestamp()
    when = clock_time(at, now)
    if ":" in when:
        when += f":{datetime.fromtimestamp(at).astimezone():%S}"
    name = one_line(event.event.removeprefix("job_").replace("_", " "))
    lead = [Segment(f"{when}  ", palette.muted), Segment(f"{name:10} ", palette.text)]
    return wrap_hanging(lead, _payload_text(event.payload), palette.muted, width)


def _payload_text(payload: dict[str, Any]) -> str:
    """Word an event's payload: the sentence in the payload if there is one, or else the fields."""
    rest = {key: value for key, value in payload.items() if value not in (None, "", [])}
    detail = rest.get("detail") or rest.get("warning")
    if detail:
        return str(detail)
    if rest.get("changes"):
        return f"by {rest.get('by')}; {changes_text(rest['changes'])}"
    rest.pop("changes", None)
    where = place_text(rest.pop("worker", None), rest.pop("gpu_indices", None))
    parts = [where] if where else []
    for key, value in rest.items():
        text = " ".join(map(str, value)) if isinstance(value, list) else value
        parts.append(f"{key.replace('_', ' ')} {text}")
    return ", ".join(parts)
