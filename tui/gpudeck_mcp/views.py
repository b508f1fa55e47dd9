"""Turns the broker's models into tools' answers, cut down to what a model acts on.

A value of None or `()` is dropped from the answer later, so `x or None` shows a field only when it
says something. Many answers have a `next` field, which names the call to make next.
"""

import json
import shlex
from collections import Counter
from datetime import UTC, datetime

from gpudeck.display import (
    availability_text,
    free_card_count,
    gpus_text,
    name_with_values,
)
from gpudeck.models.actions import Outcome
from gpudeck.models.history import Event
from gpudeck.models.job import ArrayStatus, ArraySubmitted, Etas, Job, Output
from gpudeck.models.preflight import HostVerdict, Preflight
from gpudeck.models.request import JobOptions
from gpudeck.models.state import State
from gpudeck.models.worker import Gpu, Worker
from gpudeck.units import format_size
from gpudeck_mcp.truncation import Answer, count_of_total, first_items, log_tail, truncate

_ROW_CHARS = 120
_LAST_LINES_CHARS = 4000
_ETA_FIELDS = ("eta_start_p50_s", "eta_p50_s", "eta_p90_s", "eta_remaining_p50_s", "eta_basis")
_PAYLOAD_CHARS = 400
# Fields of a request that are shown by themselves, or not at all.
_NOT_SETTINGS = {"cmd", "name", "project", "env", "files", "submitted_via"}
_MAX_VERDICTS = 10
_MAX_VERDICTS_WITH_CARDS = 3
_BEST_FIRST = ("now", "wait", "never")

# Jobs, arrays and events


def job_row(job: Job) -> Answer:
    """Describe a job briefly, for a list."""
    remark = job.termination_detail if job.state.is_final else job.wait_reason or job.warning
    return _job_summary(job) | {
        "cmd": truncate(shlex.join(job.cmd), _ROW_CHARS),
        "remark": truncate(remark, _ROW_CHARS) if remark else None,
        "eta_finish_p50_s": job.eta_finish_p50_s,
    }


def job_detail(job: Job, output: Output | None = None) -> Answer:
    """Describe one job in full, with the last lines of `output` if there are any."""
    answer = _job_summary(job) | {
        "cmd": shlex.join(job.cmd),
        "gpus": gpus_text(job),
        "settings": _settings(job) or None,
        "gpu_indices": job.gpu_indices or None,
        "tasks": _tasks(job),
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
        answer |= eta_fields(job)
    if output and output.tail:
        answer["last_lines"] = log_tail(output.tail, _LAST_LINES_CHARS)[0]
    return answer | {"next": _next_step(job)}


def eta_fields(source: Etas) -> Answer:
    return {name: getattr(source, name) for name in _ETA_FIELDS}


def submitted_array(array: ArraySubmitted) -> Answer:
    """Describe an array that has just been queued."""
    return {
        "array_id": array.array_id,
        "count": array.count,
        "job_ids": _format_ids(array.job_ids),
        "warnings": first_items(array.warnings, 5),
        "next": f'Call status with job_id "A{array.array_id}" and wait_s to wait for the end.',
    }


def array_status(status: ArrayStatus) -> Answer:
    """Say how many of an array's members are in each state."""
    states = {str(state): count for state, count in status.states.items() if count}
    step = None if status.is_final else "Call status with wait_s to wait for the end."
    if states.get(State.FAILED):
        step = f'Call list with array_id {status.array_id} and states ["failed"] for the failures.'
    return {
        "array_id": status.array_id,
        "count": status.count,
        "states": states,
        "ended": status.is_final,
        "progress": None if status.is_final else status.progress,
        "members_rerun": len(status.reruns) or None,
        "eta_finish_p50_s": status.eta_finish_p50_s,
        "next": step,
    }


def bulk_outcome(result: Outcome) -> Answer:
    """Say which jobs a bulk action changed, and why it skipped others."""
    return {
        "count": len(result.job_ids),
        "job_ids": _format_ids(result.job_ids),
        "array_ids": first_items(result.array_ids, 20),
        "skipped_count": result.skipped_count or None,
        "skipped": tuple(skipped.detail for skipped in result.skipped[:5]),
    }


def event_row(event: Event) -> Answer:
    """Describe an event. A long payload becomes the start of its JSON text."""
    text = json.dumps(event.payload)
    payload = event.payload if len(text) <= _PAYLOAD_CHARS else truncate(text, _PAYLOAD_CHARS)
    return {
        "id": event.id,
        "ts": event.ts,
        "event": event.event,
        "job_id": event.job_id,
        "payload": payload or None,
    }


def _job_summary(job: Job) -> Answer:
    run_s = None
    if job.started_at:
        end = job.finished_at or datetime.now(UTC)
        run_s = max(0.0, (end - job.started_at).total_seconds())
    return {
        "job_id": job.id,
        "state": job.state,
        "name": job.name and name_with_values(job.name, job.sweep_values),
        "project": job.project,
        "owner": job.owner,
        "array_id": job.array_id,
        "worker": job.worker,
        "run_s": run_s,
        "progress": None if job.state.is_final else job.progress,
        "position": job.position,
        "exit_code": job.exit_code,
    }


def _tasks(job: Job) -> list[Answer] | None:
    """List the first tasks of a multi-node job, and the one that it failed by."""
    shown = [task for task in job.tasks if task.rank < _MAX_VERDICTS or task.is_cause]
    return [task.model_dump(exclude_defaults=True) for task in shown] if len(shown) > 1 else None


def _settings(job: Job) -> Answer:
    """Return the job's options that differ from their defaults."""
    names = set(JobOptions.model_fields) - _NOT_SETTINGS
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


def _format_ids(ids: list[int]) -> str | tuple[int | str, ...]:
    """Return consecutive ids as a range, like "3-9", and others as a short list."""
    is_consecutive = len(ids) > 2 and ids == list(range(ids[0], ids[0] + len(ids)))
    return f"{ids[0]}-{ids[-1]}" if is_consecutive else first_items(ids, 20)


# Workers, and the scheduler's verdicts on them


def worker_row(worker: Worker) -> Answer:
    """Describe a worker briefly, for a list."""
    models = Counter(f"{gpu.model} ({format_size(gpu.total_gb)})" for gpu in worker.gpus)
    return {
        "host": worker.host,
        "state": worker.state,
        "slurm": worker.kind == "slurm" or None,
        "simulated": worker.simulated or None,
        "draining": worker.drain_reason or worker.draining or None,
        "running": worker.running,
        "gpus": ", ".join(f"{count}× {model}" for model, count in models.items()) or None,
        "free_cards": free_card_count(worker) if worker.gpus else None,
        "free_gb_by_card": first_items([_usable_gb(gpu) for gpu in worker.gpus], 16),
        "idle_cpus": worker.idle_cpus,
        "free_ram_gb": worker.free_ram_gb,
        "tags": first_items(worker.tags, 10),
        "warnings": first_items([truncate(warning, 200) for warning in worker.warnings], 2),
    }


def worker_detail(worker: Worker) -> Answer:
    """Describe one worker in full, card by card."""
    return worker_row(worker) | {
        "version": worker.version,
        "arch": worker.arch,
        "os": worker.os,
        "runtimes": tuple(worker.runtimes),
        "last_heartbeat": worker.last_heartbeat,
        "job_ids": first_items(worker.job_ids, 20),
        "cards": first_items([_card(gpu) for gpu in worker.gpus], 64),
        "warnings": first_items(worker.warnings, 10),
        "notes": first_items(worker.notes, 10),
    }


def dry_run(answer: Preflight) -> Answer:
    """Say whether a request would be accepted, and where and when its job would run."""
    offers = []
    for problem in answer.validation.problems:
        offers += [offer.model_dump() for offer in problem.offers]
    head = {
        "state": answer.state,
        "ok": answer.ok,
        "errors": first_items(answer.validation.errors, 10),
        "warnings": first_items(answer.validation.warnings, 5),
        "ways_out": first_items(offers, 5),
        "would_use_worker": answer.would_use_worker,
        "would_use_workers": answer.would_use_workers if answer.would_use_workers[1:] else None,
        "would_route_to": list(first_items(answer.would_route_to, _MAX_VERDICTS)),
        "gpu_indices": answer.gpu_indices or None,
        "wait_reason": answer.wait_reason,
        "array_count": answer.array_count if answer.array_count > 1 else None,
    }
    step = "Call again without dry_run to queue it." if answer.ok else "Fix the errors first."
    return head | eta_fields(answer) | host_verdicts(answer.hosts) | {"next": step}


def host_verdicts(hosts: list[HostVerdict]) -> Answer:
    """Give the verdicts of the hosts that suit a job best, the first few card by card."""
    best = sorted(hosts, key=lambda host: _BEST_FIRST.index(host.verdict))[:_MAX_VERDICTS]
    return {
        "showing_hosts": count_of_total(len(best), len(hosts)) if len(best) < len(hosts) else None,
        "hosts": tuple(
            _verdict(host, rank < _MAX_VERDICTS_WITH_CARDS) for rank, host in enumerate(best)
        ),
    }


def _verdict(host: HostVerdict, with_cards: bool) -> Answer:
    cards = host.cards if with_cards and host.verdict != "now" else []
    return {
        "host": host.host,
        "verdict": host.verdict,
        "summary": host.summary,
        "simulated": host.simulated or None,
        "cards": first_items([f"{card.index}: {truncate(card.text, 200)}" for card in cards], 8),
    }


def _card(gpu: Gpu) -> Answer:
    sizes = ("total_gb", "used_gb", "reserved_gb", "outside_gb", "free_gb")
    return gpu.model_dump(include={"index", "model", *sizes, "whole", "utilization", "lost"}) | {
        "availability": availability_text(gpu) or None,
        "fault": gpu.fault and f"{gpu.fault.reason}. {gpu.fault.remedy}",
        "draining": gpu.draining or None,
        "booking": gpu.bookings[0].model_dump(exclude={"state"}) if gpu.bookings else None,
        "job_ids": first_items(gpu.job_ids, 10),
        "outside_users": first_items(
            sorted({process.user or "unknown" for process in gpu.outsiders}), 5
        ),
    }


def _usable_gb(gpu: Gpu) -> float | None:
    """Return the card's free memory, or 0 if the card takes no new jobs."""
    return gpu.free_gb if gpu.availability in ("free", "in_use", None) else 0
