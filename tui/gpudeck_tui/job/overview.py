"""A job's state, its request, its parents and dependants, and its last lines."""

from datetime import datetime

from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.display import checkpoint_facts, commit_fact
from gpudeck.models.job import ArrayStatus, Job, JobPage, Output
from gpudeck.models.state import State
from gpudeck.refs import JobRef
from gpudeck.submitting.options import described
from gpudeck.submitting.shell import typed_command
from gpudeck.units import format_duration
from gpudeck_tui.job.dossier import Dossier
from gpudeck_tui.job.layout import facts, hanging, job_line, section, stacked
from gpudeck_tui.job.verdicts import ahead, forecast_facts, host_verdicts
from gpudeck_tui.states import Look, look
from gpudeck_tui.text import Line, clip, clock_time, command, joined, place
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.meters import progress_bar

_BAR = 16
_NAMES_SHOWN = 3


def headline(job: Job, now: float, ink: Palette) -> Line:
    state = _look(job)
    parts = [[Segment(str(state), state.style(ink))]]
    if job.worker:
        parts.append([Segment(place(job.worker, job.gpu_indices), ink.text)])
        parts[-1] += [Segment(" simulated", ink.muted)] * job.simulated
    if job.started_at:
        ran = (job.finished_at.timestamp() if job.finished_at else now) - job.started_at.timestamp()
        parts.append([Segment(format_duration(ran), ink.text)])
    if job.state is State.RUNNING and job.progress is not None:
        bar = progress_bar(job.progress, _BAR, ink.accent, ink)
        parts.append([*bar, Segment(f" {int(job.progress * 100)}%", ink.text)])
    if job.state.is_final and job.exit_code is not None:
        parts.append([Segment(f"exit code {job.exit_code}", ink.text)])
    elif job.state is State.RUNNING and (end := ahead(job.eta_finish_p50_s, now)):
        parts.append([Segment(f"ends {end}", ink.muted)])
    elif not job.state.is_final and job.wait_reason:
        parts.append([Segment(one_line(job.wait_reason), ink.muted)])
    return joined(parts, Segment("   "))


def overview_lines(dossier: Dossier, now: float, width: int, ink: Palette) -> list[Line]:
    job = dossier.job
    output = section("Last lines", _last_lines(dossier.output, width, ink), width, ink)
    went_wrong = job.state.is_final and job.state is not State.COMPLETED
    needed_by = "Cancelled because of it" if job.state.is_final else "Waiting for it"
    return stacked(
        [
            _alerts(job, width, ink),
            output if went_wrong else [],
            section("Request", facts(_request(job), width, ink), width, ink),
            section("Depends on", _parents(dossier, width, ink), width, ink),
            section(needed_by, _dependants(dossier.dependants, width, ink), width, ink),
            section("Times", facts(_times(job, now), width, ink), width, ink),
            [] if went_wrong else output,
        ]
    )


def why_lines(dossier: Dossier, now: float, width: int, ink: Palette) -> list[Line]:
    why, state = dossier.why, _look(dossier.job)
    if not why:
        return []
    head = hanging([Segment(f"{state.glyph} ", state.style(ink))], why.summary, ink.strong, width)
    outlook = [] if why.state.is_final else facts(forecast_facts(why, now), width - 2, ink, least=0)
    head += [[Segment("  "), *line] for line in outlook]
    return stacked([head, _alerts(dossier.job, width, ink), host_verdicts(why.hosts, width, ink)])


def _look(job: Job) -> Look:
    return look(job.state, held=job.held, stopping=job.stopping, unreachable=job.unreachable)


def _alerts(job: Job, width: int, ink: Palette) -> list[Line]:
    state, lines = _look(job), []
    cause = job.termination_detail or job.termination_reason
    if job.state.is_final and job.state is not State.COMPLETED and cause:
        lines += hanging([Segment(f"{state.glyph} ", state.style(ink))], cause, ink.strong, width)
    if job.warning:
        lines += hanging([Segment("! ", ink.warn)], job.warning, ink.text, width)
    return lines


def _last_lines(output: Output | None, width: int, ink: Palette) -> list[Line]:
    if not output:
        return []
    if not output.tail.strip():
        return [[Segment("The log was pruned." if output.pruned else "No output.", ink.muted)]]
    *rows, last = (row.expandtabs() for row in output.tail.rstrip().split("\n"))
    # The last line of a traceback is its message, which is worth reading whole.
    lines = [[Segment(clip(one_line(row), width), ink.muted)] for row in rows]
    return lines + hanging([], clip(last, 4 * width), ink.text, width)


def _request(job: Job) -> list[tuple[str, str | None]]:
    member = f"A{job.array_id}, index {job.array_index} of {job.array_size}"
    skipped = ("Name", "Depends on", "Priority", "Count", "Hold")
    return [
        ("Command", typed_command(job.cmd)),
        ("Folder", job.cwd or "a private one on the worker"),
        (
            "Files",
            _some(list(job.files)) or (job.snapshot and f"snapshot {job.snapshot[:12]}"),
        ),
        commit_fact(job),
        *checkpoint_facts(job),
        ("Variables", _some(list(job.env))),
        ("Owner", job.owner),
        ("Array", None if job.array_id is None else member),
        ("Priority", str(job.priority)),
        *((label, text) for label, text in described(job) if label not in skipped),
    ]


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)


def _times(job: Job, now: float) -> list[tuple[str, str | None]]:
    def past(moment: datetime | None) -> str | None:
        if not moment:
            return None
        at = moment.timestamp()
        return f"{clock_time(at, now)}, {format_duration(now - at)} ago"

    pairs = [("Submitted", past(job.submitted_at)), ("Started", past(job.started_at))]
    if job.state.is_final:
        return [*pairs, ("Ended", past(job.finished_at))]
    return pairs + forecast_facts(job, now)


def _parents(dossier: Dossier, width: int, ink: Palette) -> list[Line]:
    lines = [_parent(ref, found, width, ink) for ref, found in dossier.parents.items()]
    return _some_of(lines, len(dossier.job.depends_on), ink)


def _dependants(page: JobPage, width: int, ink: Palette) -> list[Line]:
    return _some_of([_relative(job, width, ink) for job in reversed(page.jobs)], page.total, ink)


def _some_of(lines: list[Line], total: int, ink: Palette) -> list[Line]:
    more = total - len(lines)
    return lines + [[Segment(f"and {more:,} more", ink.muted)]] * (more > 0)


def _relative(job: Job, width: int, ink: Palette) -> Line:
    return job_line(job.id, _look(job), job.name or command(job.cmd), width, ink)


def _parent(ref: JobRef, found: Job | ArrayStatus | None, width: int, ink: Palette) -> Line:
    if isinstance(found, Job):
        return _relative(found, width, ink)
    counts = found.states.items() if found else ()
    tally = ", ".join(f"{count:,} {look(state).word}" for state, count in counts if count)
    return [Segment(f"{ref} ", ink.strong), Segment(tally, ink.muted)]
