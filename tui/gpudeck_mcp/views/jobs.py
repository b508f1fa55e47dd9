"""Jobs, arrays and events."""

import json
import shlex
from datetime import UTC, datetime

from gpudeck.models.job import ArrayStatus, ArraySubmitted, Etas, Event, Job, Outcome, Output
from gpudeck.models.request import JobOptions
from gpudeck.models.state import State
from gpudeck_mcp.bounds import Answer, clip, log_end, some

_ROW_CHARS = 120
_LAST_LINES_CHARS = 4000
_ETAS = ("eta_start_p50_s", "eta_p50_s", "eta_p90_s", "eta_remaining_p50_s", "eta_basis")
_SHOWN_APART = {"cmd", "name", "project", "env", "files", "submitted_via"}


def row(job: Job) -> Answer:
    remark = job.termination_detail if job.state.is_final else job.wait_reason or job.warning
    return _head(job) | {
        "cmd": clip(shlex.join(job.cmd), _ROW_CHARS),
        "remark": clip(remark, _ROW_CHARS) if remark else None,
        "eta_finish_p50_s": job.eta_finish_p50_s,
    }


def detail(job: Job, output: Output | None = None) -> Answer:
    answer = _head(job) | {
        "cmd": shlex.join(job.cmd),
        "settings": _settings(job) or None,
        "gpu_indices": job.gpu_indices or None,
        "attempt": job.attempt or None,
        "checkpoint_dir": job.checkpoint_dir,
        "resume_on": job.resume_on,
        "resumed_from": job.resumed_from,
        "submitted_at": job.submitted_at,
        "wait_reason": job.wait_reason,
        "stopping": job.stopping,
        "unreachable": job.unreachable or None,
        "warning": job.warning,
        "termination_reason": job.termination_reason,
        "cause": job.termination_detail,
    }
    if not job.state.is_final:
        answer |= etas(job)
    if output and output.tail:
        answer["last_lines"] = log_end(output.tail, _LAST_LINES_CHARS)[0]
    return answer | {"next": _next_step(job)}


def etas(source: Etas) -> Answer:
    return {name: getattr(source, name) for name in _ETAS}


def submitted(array: ArraySubmitted) -> Answer:
    return {
        "array_id": array.array_id,
        "count": array.count,
        "job_ids": _ids(array.job_ids),
        "warnings": some(array.warnings, 5),
        "next": f'Call status with job_id "A{array.array_id}" and wait_s to wait for the end.',
    }


def array(status: ArrayStatus) -> Answer:
    states = {str(state): count for state, count in status.states.items() if count}
    step = None if status.is_final else "Call status with wait_s to wait for the end."
    if states.get(State.FAILED):
        step = f'Call list with array_id {status.array_id} and states ["failed"] for the failures.'
    return {
        "array_id": status.array_id,
        "count": status.count,
        "states": states,
        "ended": status.is_final,
        "eta_finish_p50_s": status.eta_finish_p50_s,
        "next": step,
    }


def outcome(result: Outcome) -> Answer:
    return {
        "count": len(result.job_ids),
        "job_ids": _ids(result.job_ids),
        "array_ids": some(result.array_ids, 20),
        "skipped_count": result.skipped_count or None,
        "skipped": tuple(skipped.detail for skipped in result.skipped[:5]),
    }


def event(entry: Event) -> Answer:
    fits = len(json.dumps(entry.payload)) <= 400
    return {
        "id": entry.id,
        "ts": entry.ts,
        "event": entry.event,
        "job_id": entry.job_id,
        "payload": entry.payload or None if fits else clip(json.dumps(entry.payload), 400),
    }


def _head(job: Job) -> Answer:
    end = job.finished_at or datetime.now(UTC)
    return {
        "job_id": job.id,
        "state": job.state,
        "name": job.name,
        "project": job.project,
        "owner": job.owner,
        "array_id": job.array_id,
        "worker": job.worker,
        "run_s": job.started_at and max(0.0, (end - job.started_at).total_seconds()),
        "progress": None if job.state.is_final else job.progress,
        "exit_code": job.exit_code,
    }


def _settings(job: Job) -> Answer:
    names = set(JobOptions.model_fields) - _SHOWN_APART
    settings = job.model_dump(mode="json", include=names, exclude_defaults=True)
    return {name: value for name, value in settings.items() if value}


def _next_step(job: Job) -> str | None:
    if job.state is State.QUEUED:
        return "Call status with wait_s to wait for the end, or why to see what it waits for."
    if not job.state.is_final:
        return "Call status with wait_s to wait for the end, or logs for its output so far."
    if job.state in (State.COMPLETED, State.CANCELLED):
        return None
    return "Call logs for more of its output, or rerun with changes."


def _ids(ids: list[int]) -> str | tuple[int | str, ...]:
    is_run = len(ids) > 2 and ids == list(range(ids[0], ids[0] + len(ids)))
    return f"{ids[0]}-{ids[-1]}" if is_run else some(ids, 20)
