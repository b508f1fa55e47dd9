"""Turns the cluster's jobs, attempts, arrays, events and workers into what the API sends.

A view is a plain dict with the fields of a wire model, since building a model costs ten times as
much as encoding one. The tests check each view against its model.
"""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw
from pydantic import BaseModel

from gpudeck.models.job import TASK_USAGE_FIELDS, LatestMetrics, Outlook
from gpudeck.models.request import MASK, JobOptions
from gpudeck.models.state import State
from gpudeck.models.stream import JobRow
from gpudeck_broker.core.arrays import ArrayMember, member_values
from gpudeck_broker.core.card_health import fault_of
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.compaction import DEFAULT_REQUEST, changed_fields
from gpudeck_broker.core.environments import SharedEnvironment
from gpudeck_broker.core.eta import SharedFields, eta_fields
from gpudeck_broker.core.idle import flag_fields
from gpudeck_broker.core.model import (
    Attempt,
    Booking,
    Event,
    Job,
    JobArray,
    Spec,
    TaskStatus,
    Worker,
)
from gpudeck_broker.core.presets import redacted_request
from gpudeck_broker.core.scheduler import CardBudget, Forecast, card_budgets, host_budget
from gpudeck_broker.core.shape import shape_of
from gpudeck_broker.core.slurm_jobs import job_path
from gpudeck_broker.core.workers import card_availability, worker_warnings
from gpudeck_broker.service.sessions import AgentSessions
from gpudeck_broker.service.settings import Config
from gpudeck_broker.service.telemetry import Telemetry

View = dict[str, Any]

_EMPTY_OUTLOOK = {name: field.default for name, field in Outlook.model_fields.items()}
_NO_METRICS = {name: field.default for name, field in LatestMetrics.model_fields.items()}
_JOB_DEFAULTS: View = {"id": 0} | redacted_request(DEFAULT_REQUEST) | _EMPTY_OUTLOOK | _NO_METRICS
_ROW_DEFAULTS = {name: field.default for name, field in JobRow.model_fields.items()}
_ROW_OPTIONS = JobRow.model_fields.keys() & JobOptions.model_fields.keys()
_FIELDS_WITH_PLACEHOLDERS = ("name", "cwd", "stdin", "stdout", "stderr")
_OUTSIDE_PROCESS_FIELDS = {"pid", "user", "name", "vram_gb"}
_PAUSED_NOTE = (
    "While the host is drained, the agent does not read its GPUs, so that they can be reset."
)


def _encode_object(value: BaseModel | SharedEnvironment) -> object:
    if isinstance(value, SharedEnvironment):
        return _encode_masked(tuple(iter(value)))
    return Raw(value.model_dump_json())


@lru_cache(maxsize=32)
def _encode_masked(names: tuple[str, ...]) -> Raw:
    """Encode an environment with its values masked. A page's jobs mostly have the same names."""
    return Raw(encode_json(dict.fromkeys(names, MASK)))


encode_json = msgspec.json.Encoder(enc_hook=_encode_object).encode
"""Encodes views as JSON, with any pydantic models and already encoded `Raw` parts in them."""


@lru_cache(maxsize=512)
def format_timestamp(seconds: float | None) -> str | None:
    """Format seconds since 1970 as an ISO 8601 time in UTC."""
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")


def job_view(
    cluster: Cluster, job: Job, forecast: Forecast | None, shared: SharedFields | None = None
) -> View:
    """Return all that the API says of a job: its status, its request and its estimates."""
    view = _JOB_DEFAULTS | _status_fields(job)
    view |= _request_fields(job.spec)
    if job.metrics:
        view |= job.metrics
    view |= eta_fields(cluster, job, forecast, shared)
    worker = cluster.workers.get(job.worker or "") if job.gpu_indices else None
    view["simulated"] = worker is not None and worker.facts.simulated
    view["tasks"] = _task_views(job, with_usage=True)
    view["checkpoint_dir"] = job.adjustments.checkpoint_dir
    view["resume_on"] = job.adjustments.resume_on
    view["resumed_from"] = job.adjustments.resumed_from
    view["timeout_retries"] = job.adjustments.timeout_retries
    if job.array_index is not None:
        values = view["sweep_values"]
        view["sweep"] = [{"key": key, "values": [value]} for key, value in values.items()]
    _fill_in_job_values(job, view)
    return view


def without_job_defaults(view: View) -> View:
    """Return the part of a job's view from which `with_job_defaults` makes the whole again."""
    defaults = _JOB_DEFAULTS
    return {
        name: value
        for name, value in view.items()
        if name not in defaults or value is not defaults[name]
    }


def with_job_defaults(fields: View) -> View:
    """Return a job's view, given the fields that do not have their defaults."""
    return _JOB_DEFAULTS | fields


def row_view(job: Job) -> View:
    """Return a job's row for the live stream."""
    return row_without_metrics(job) | (job.metrics or {})


def row_without_metrics(job: Job) -> View:
    """Return the part of a job's row that changes only with a commit.

    Fields that have their defaults are left out, since the stream sends the whole queue.
    """
    request = job.spec.request
    view = _status_fields(job) | {name: getattr(request, name) for name in _ROW_OPTIONS}
    if job.tasks:  # a single task would only repeat the row's own fields
        view["tasks"] = _task_views(job, with_usage=False)
    _fill_in_job_values(job, view)
    return {name: value for name, value in view.items() if value != _ROW_DEFAULTS[name]}


def array_view(cluster: Cluster, array: JobArray, forecast: Forecast | None) -> View:
    """Return how many of an array's members are in each state, and when the last may end."""
    end = forecast.array_finish_at(array.id) if forecast and array.is_live else None
    return {
        "array_id": array.id,
        "count": array.size,
        "states": {state.value: count for state, count in array.states.items() if count},
        "eta_finish_p50_s": seconds_until(cluster, end),
    }


def attempt_view(attempt: Attempt, log_bytes: int) -> View:
    """Return where and when an attempt ran, and how it ended."""
    return {
        "job_id": attempt.job.id,
        "number": attempt.number,
        "rank": attempt.task.rank,
        "worker": attempt.task.host,
        "gpu_indices": attempt.task.claim.gpu_indices,
        "pid": attempt.task.pid,
        "assigned_at": format_timestamp(attempt.assigned_at),
        "started_at": format_timestamp(attempt.started_at),
        "finished_at": format_timestamp(attempt.finished_at),
        "exit_code": attempt.exit_code,
        "termination_reason": attempt.reason,
        "termination_detail": attempt.detail,
        "peak_vram_gb": attempt.peak_vram_gb,
        "peak_ram_gb": attempt.peak_ram_gb,
        "log_bytes": log_bytes,
    }


def event_view(event: Event) -> View:
    """Return an entry of the event log."""
    return {
        "id": event.id,
        "ts": format_timestamp(event.at),
        "source": event.source,
        "event": event.event,
        "job_id": event.job_id,
        "project": event.project,
        "payload": event.payload,
    }


def booking_summary(booking: Booking) -> View:
    """Return whose a booking is, and its period."""
    return {
        "id": booking.id,
        "kind": booking.kind,
        "state": booking.state,
        "owner": booking.owner,
        "project": booking.project,
        "start": format_timestamp(booking.start),
        "end": format_timestamp(booking.end),
    }


def _next_bookings(worker: Worker, card: str | None) -> list[View]:
    """Return the first two bookings of a card or, for None, the next outages of the whole host."""
    found = []
    for booking in worker.bookings:
        cards = booking.place_on(worker.host).cards
        if not cards or card in cards:
            found.append(booking_summary(booking))
            if len(found) == 2:
                break
    return found


def seconds_until(cluster: Cluster, at: float | None) -> float | None:
    """Return the time left until `at`, which is zero once that has passed."""
    return None if at is None else round(max(0, at - cluster.now), 2)


def forget_requests() -> None:
    """Drop the specs whose views are cached, so that their erased values leave memory."""
    _request_fields.cache_clear()


@lru_cache(maxsize=1024)
def _request_fields(spec: Spec) -> View:
    """Return a spec's request for display, without its defaults. Callers must copy the result."""
    return redacted_request(spec.request, changed_fields(spec.request).keys())


def _status_fields(job: Job) -> View:
    shape = shape_of(job)
    return {
        "id": job.id,
        "state": job.state,
        "owner": job.spec.owner,
        "priority": job.spec.priority,
        "held": job.held,
        "held_by": job.held_by if job.held else None,
        "private": False,
        "stopping": job.live.stop if job.live else None,
        "worker": job.worker,
        "gpu_indices": job.gpu_indices if job.worker else None,
        "gpu_count": shape.gpus,
        "whole_gpus": shape.exclusive,
        "attempt": job.attempt,
        "submitted_at": format_timestamp(job.submitted_at),
        "started_at": format_timestamp(job.started_at),
        "finished_at": format_timestamp(job.finished_at),
        "exit_code": job.exit_code,
        "termination_reason": job.reason,
        "termination_detail": job.detail,
        "array_id": job.array_id,
        "array_index": job.array_index,
        "array_size": job.array_size,
        "sweep_values": _sweep_values(job),
    }


def _sweep_values(job: Job) -> dict[str, str]:
    request = job.spec.request
    if job.array_index is None or not request.sweep:
        return {}
    return member_values(request, job.array_index)


def _task_views(job: Job, *, with_usage: bool) -> list[View]:
    """Return the tasks of a job's live or last attempt, by rank."""
    if job.worker is None:
        return []
    tasks = job.tasks or [TaskStatus(job.worker, job.gpu_indices, job.state, job.exit_code)]
    views = []
    for rank, (host, gpu_indices, state, exit_code, is_cause) in enumerate(tasks):
        view = {
            "rank": rank,
            "worker": host,
            "gpu_indices": gpu_indices,
            "state": state,
            "exit_code": exit_code,
            "is_cause": is_cause,
        }
        if with_usage:
            usage = job.live.ranks[rank].usage if job.live and state is State.RUNNING else None
            view |= {name: getattr(usage, name, None) for name in TASK_USAGE_FIELDS}
        views.append(view)
    return views


def _fill_in_job_values(job: Job, view: View) -> None:
    """Overwrite the spec's values with the job's own: adjusted VRAM and filled placeholders."""
    if job.adjustments.vram_gb:
        view["vram_gb"] = job.adjustments.vram_gb
    if job.array_index is not None:
        member = ArrayMember(job.spec, job.array_index)
        view["cmd"] = member.command()
        for name in _FIELDS_WITH_PLACEHOLDERS:
            if view.get(name):
                view[name] = member.text(view[name]) or None
    if job.spec.request.slurm:
        for name in ("stdin", "stdout", "stderr"):
            if view.get(name):
                view[name] = job_path(job, view[name])


def changed_hosts(changes: Changes) -> set[str]:
    """Return the hosts whose views a commit has changed."""
    attempts = (*changes.new_attempts.values(), *changes.attempts.values())
    hosts = {*changes.workers, *(attempt.task.host for attempt in attempts)}
    for booking in changes.bookings.values():
        hosts.update(place.host for place in booking.places)
    return hosts


class WorkerViews:
    """Caches each worker's view as JSON for all its readers, until the worker changes."""

    def __init__(self, telemetry: Telemetry, sessions: AgentSessions, config: Config) -> None:
        self._telemetry = telemetry
        self._sessions = sessions
        self._config = config
        self._encoded: dict[str, Raw] = {}

    def encoded(self, cluster: Cluster, host: str) -> Raw:
        """Return the view of a worker that exists, with its cards."""
        if host not in self._encoded:
            self._encoded[host] = Raw(
                encode_json(self._worker_view(cluster, cluster.workers[host]))
            )
        return self._encoded[host]

    def outdated(self, hosts: set[str]) -> list[str]:
        """Return those of some hosts whose view `encoded` would have to make afresh."""
        return [host for host in hosts if host not in self._encoded]

    def invalidate(self, host: str) -> None:
        self._encoded.pop(host, None)

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        for host in changed_hosts(changes):
            self.invalidate(host)

    def reset(self) -> None:
        self._encoded.clear()

    def _worker_view(self, cluster: Cluster, worker: Worker) -> View:
        facts = worker.facts
        capacity = host_budget(worker)
        budgets = card_budgets(worker, cluster.policy)
        cards = [self._card_view(cluster, worker, budget) for budget in budgets]
        open_cards = [card for card in cards if card["availability"] in ("free", "in_use")]
        warnings = worker_warnings(worker)
        rejection = self._sessions.rejection_warnings().get(worker.host)
        if rejection:
            warnings = [*warnings, rejection]
        drain_reason = worker.drain_reason
        if drain_reason is None and worker.is_in_maintenance():
            reason = worker.maintenance()[0].reason
            drain_reason = f"maintenance: {reason}" if reason else "maintenance"
        return {
            "host": worker.host,
            "kind": "slurm" if facts.partition else "host",
            "state": worker.state,
            "last_heartbeat": format_timestamp(worker.last_heartbeat),
            "version": facts.version,
            "arch": facts.arch,
            "os": facts.os,
            "tags": facts.tags,
            "runtimes": facts.runtimes,
            "simulated": facts.simulated,
            "run_as_owner": facts.run_as_owner,
            "draining": drain_reason is not None,
            "drain_reason": drain_reason,
            "maintenance": _next_bookings(worker, None),
            "running": len(worker.attempts),
            "job_ids": [attempt.job.id for attempt in worker.attempts.values()],
            "cpus": facts.cpus,
            "idle_cpus": round(capacity.idle_cpus, 3),
            "cpu_percent": worker.reading.cpu_percent,
            "ram_gb": facts.ram_gb,
            "free_ram_gb": round(capacity.free_ram_gb, 3),
            "ram_used_gb": worker.reading.ram_used_gb,
            "free_vram_gb": round(sum(card["free_gb"] for card in open_cards), 3),
            "gpus": cards,
            "warnings": warnings,
            "notes": [*facts.notes, _PAUSED_NOTE] if worker.reading.paused else facts.notes,
        }

    def _card_view(self, cluster: Cluster, worker: Worker, budget: CardBudget) -> View:
        card = budget.reading
        availability = card_availability(worker, budget)
        telemetry = self._telemetry.of_card(worker.host, card.uuid)
        shown_idle_s = None
        if telemetry.idle_since and budget.attempts:
            idle_s = cluster.now - telemetry.idle_since
            if idle_s >= self._config.broker.idle_card_after_s:
                shown_idle_s = round(idle_s)
        flags = [flag_fields(attempt, cluster.now) for attempt in budget.attempts]
        if shown_idle_s is None and flags and all("idle_s" in flag for flag in flags):
            shown_idle_s = min(flag["idle_s"] for flag in flags)
        return {
            "index": card.index,
            "uuid": card.uuid,
            "model": card.model,
            "total_gb": budget.total_gb or None,
            "used_gb": round(budget.used_gb, 3),
            "reserved_gb": round(budget.reserved_gb, 3),
            "outside_gb": budget.outside_gb,
            "free_gb": round(budget.free_gb, 3),
            "availability": availability,
            "whole": availability == "free",
            "utilization": card.utilization,
            "recent_utilization": list(telemetry.utilization),
            "temperature_c": card.temperature_c,
            "power_w": card.power_w,
            "power_limit_w": card.power_limit_w,
            "job_ids": [attempt.job.id for attempt in budget.attempts],
            "outsiders": [
                process.model_dump(include=_OUTSIDE_PROCESS_FIELDS) for process in budget.outsiders
            ],
            "idle_s": shown_idle_s,
            "stuck_s": next((flag["stuck_s"] for flag in flags if "stuck_s" in flag), None),
            "lost": card.lost,
            "fault": fault_of(card),
            "slowdown": card.slowdown,
            "vendor": card.vendor,
            "exclusive_process": card.exclusive_process,
            "draining": card.uuid in worker.drained_cards
            or any(card.uuid in each.place_on(worker.host).cards for each in worker.maintenance()),
            "bookings": _next_bookings(worker, card.uuid),
            "simulated": worker.facts.simulated,
        }
