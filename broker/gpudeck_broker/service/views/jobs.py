"""Jobs, attempts, arrays and events."""

from functools import lru_cache

from gpudeck.wire.job import JobRow, Outlook
from gpudeck.wire.request import JobOptions
from gpudeck_broker.core.arrays import Member, member_values
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Array, Attempt, Event, Job, Spec
from gpudeck_broker.core.outlook import outlook
from gpudeck_broker.core.scheduling import Forecast
from gpudeck_broker.core.shown import shown_request
from gpudeck_broker.service.views.encoding import View, moment

_NO_OUTLOOK = {name: field.default for name, field in Outlook.model_fields.items()}
_ROW_DEFAULTS = {name: field.default for name, field in JobRow.model_fields.items()}
_ROW_OPTIONS = JobRow.model_fields.keys() & JobOptions.model_fields.keys()
_TEMPLATES = ("name", "cwd", "stdin", "stdout", "stderr")


def job_view(cluster: Cluster, job: Job, forecast: Forecast | None) -> View:
    view = _status(job) | _options(job.spec) | _NO_OUTLOOK | outlook(cluster, job, forecast)
    worker = cluster.workers.get(job.worker or "") if job.gpu_indices else None
    view["simulated"] = worker is not None and worker.facts.simulated
    view["checkpoint_dir"] = job.adjustments.checkpoint_dir
    view["resume_on"] = job.adjustments.resume_on
    view["resumed_from"] = job.adjustments.resumed_from
    view["timeout_retries"] = job.adjustments.timeout_retries
    if job.array_index is not None:
        values = member_values(job.spec.request, job.array_index)
        view["sweep"] = [{"key": key, "values": [value]} for key, value in values.items()]
    return _own(job, view)


def row_view(job: Job) -> View:
    """Leaves out what has its default, as a stream sends the whole queue."""
    request = job.spec.request
    view = _own(job, _status(job) | {name: getattr(request, name) for name in _ROW_OPTIONS})
    return {name: value for name, value in view.items() if value != _ROW_DEFAULTS[name]}


def array_view(cluster: Cluster, array: Array, forecast: Forecast | None) -> View:
    end = forecast.array_finish_at(array.id) if forecast and array.is_live else None
    return {
        "array_id": array.id,
        "count": array.size,
        "states": {state.value: count for state, count in array.states.items() if count},
        "eta_finish_p50_s": seconds_until(cluster, end),
    }


def attempt_view(attempt: Attempt, log_bytes: int) -> View:
    return {
        "job_id": attempt.job.id,
        "number": attempt.number,
        "worker": attempt.host,
        "gpu_indices": attempt.claim.gpu_indices,
        "pid": attempt.pid,
        "assigned_at": moment(attempt.assigned_at),
        "started_at": moment(attempt.started_at),
        "finished_at": moment(attempt.finished_at),
        "exit_code": attempt.exit_code,
        "termination_reason": attempt.reason,
        "termination_detail": attempt.detail,
        "peak_vram_gb": attempt.peak_vram_gb,
        "peak_ram_gb": attempt.peak_ram_gb,
        "log_bytes": log_bytes,
    }


def event_view(event: Event) -> View:
    return {
        "id": event.id,
        "ts": moment(event.at),
        "source": event.source,
        "event": event.event,
        "job_id": event.job_id,
        "project": event.project,
        "payload": event.payload,
    }


def seconds_until(cluster: Cluster, at: float | None) -> float | None:
    return None if at is None else round(max(0, at - cluster.now), 2)


@lru_cache(maxsize=1024)
def _options(spec: Spec) -> View:
    return shown_request(spec.request)


def _status(job: Job) -> View:
    return {
        "id": job.id,
        "state": job.state,
        "owner": job.spec.owner,
        "priority": job.spec.priority,
        "held": job.held,
        "stopping": job.live.stop if job.live else None,
        "worker": job.worker,
        "gpu_indices": job.gpu_indices if job.worker else None,
        "attempt": job.attempt,
        "submitted_at": moment(job.submitted_at),
        "started_at": moment(job.started_at),
        "finished_at": moment(job.finished_at),
        "exit_code": job.exit_code,
        "termination_reason": job.reason,
        "termination_detail": job.detail,
        "array_id": job.array_id,
        "array_index": job.array_index,
        "array_size": job.array_size,
    }


def _own(job: Job, view: View) -> View:
    """Puts in what is this job's own rather than its spec's."""
    if job.adjustments.vram_gb:
        view["vram_gb"] = job.adjustments.vram_gb
    if job.array_index is not None:
        member = Member(job.spec, job.array_index)
        view["cmd"] = member.command()
        for name in _TEMPLATES:
            if view.get(name):
                view[name] = member.text(view[name]) or None
    return view
