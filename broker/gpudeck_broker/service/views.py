"""Memory as the API shows it.

Views are plain dicts with the fields of the wire models, since building a model costs ten times
as much as encoding one. The tests check each view against its model.

Views as JSON.

Jobs, attempts, arrays and events.

Workers and their cards.
"""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw
from pydantic import BaseModel

from gpudeck.models.job import JobRow, Outlook
from gpudeck.models.request import JobOptions
from gpudeck_broker.core.arrays import Member, member_values
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.eta import outlook
from gpudeck_broker.core.model import Array, Attempt, Event, Job, Spec, Worker
from gpudeck_broker.core.presets import shown_request
from gpudeck_broker.core.scheduler import CardBudget, Forecast, card_budgets, host_budget
from gpudeck_broker.core.shape import shape_of
from gpudeck_broker.core.workers import card_availability, worker_warnings
from gpudeck_broker.service.sessions import Sessions
from gpudeck_broker.service.settings import Config
from gpudeck_broker.service.telemetry import Telemetry

View = dict[str, Any]


def _model(value: BaseModel) -> msgspec.Raw:
    return msgspec.Raw(value.model_dump_json())


encode = msgspec.json.Encoder(enc_hook=_model).encode


def moment(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")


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
        "worker": attempt.task.host,
        "gpu_indices": attempt.task.claim.gpu_indices,
        "pid": attempt.task.pid,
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
    shape = shape_of(job)
    return {
        "id": job.id,
        "state": job.state,
        "owner": job.spec.owner,
        "priority": job.spec.priority,
        "held": job.held,
        "stopping": job.live.stop if job.live else None,
        "worker": job.worker,
        "gpu_indices": job.gpu_indices if job.worker else None,
        "gpu_count": shape.gpus,
        "whole_cards": shape.exclusive,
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


_OUTSIDER = {"pid", "user", "name", "vram_gb"}


def hosts_in(changes: Changes) -> set[str]:
    attempts = (*changes.new_attempts.values(), *changes.attempts.values())
    return {*changes.workers, *(attempt.task.host for attempt in attempts)}


class WorkerViews:
    """Each is encoded once for all who look, until its worker changes."""

    def __init__(self, telemetry: Telemetry, sessions: Sessions, config: Config) -> None:
        self._telemetry, self._sessions, self._config = telemetry, sessions, config
        self._encoded: dict[str, Raw] = {}

    def encoded(self, cluster: Cluster, host: str) -> Raw:
        if host not in self._encoded:
            self._encoded[host] = Raw(encode(self._view(cluster, cluster.workers[host])))
        return self._encoded[host]

    def changed(self, host: str) -> None:
        self._encoded.pop(host, None)

    def committed(self, cluster: Cluster, changes: Changes) -> None:
        for host in hosts_in(changes):
            self.changed(host)

    def reset(self) -> None:
        self._encoded.clear()

    def _view(self, cluster: Cluster, worker: Worker) -> View:
        facts, room = worker.facts, host_budget(worker)
        cards = [self._card(cluster, worker, card) for card in card_budgets(worker, cluster.policy)]
        open_cards = [card for card in cards if card["availability"] in ("free", "in_use")]
        twin = self._sessions.turned_away().get(worker.host)
        return {
            "host": worker.host,
            "kind": "slurm" if facts.partition else "host",
            "state": worker.state,
            "last_heartbeat": moment(worker.last_heartbeat),
            "version": facts.version,
            "arch": facts.arch,
            "os": facts.os,
            "tags": facts.tags,
            "runtimes": facts.runtimes,
            "simulated": facts.simulated,
            "draining": worker.drain_reason is not None,
            "drain_reason": worker.drain_reason,
            "running": len(worker.attempts),
            "job_ids": [attempt.job.id for attempt in worker.attempts.values()],
            "cpus": facts.cpus,
            "idle_cpus": round(room.idle_cpus, 3),
            "cpu_percent": worker.reading.cpu_percent,
            "ram_gb": facts.ram_gb,
            "free_ram_gb": round(room.free_ram_gb, 3),
            "ram_used_gb": worker.reading.ram_used_gb,
            "free_vram_gb": round(sum(card["free_gb"] for card in open_cards), 3),
            "gpus": cards,
            "warnings": worker_warnings(worker) + ([twin] if twin else []),
            "notes": facts.notes,
        }

    def _card(self, cluster: Cluster, worker: Worker, budget: CardBudget) -> View:
        card, availability = budget.reading, card_availability(worker, budget)
        track = self._telemetry.card(worker.host, card.uuid)
        idle_s = cluster.now - track.idle_since if track.idle_since and budget.attempts else -1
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
            "recent_utilization": list(track.utilization),
            "temperature_c": card.temperature_c,
            "power_w": card.power_w,
            "power_limit_w": card.power_limit_w,
            "job_ids": [attempt.job.id for attempt in budget.attempts],
            "outsiders": [process.model_dump(include=_OUTSIDER) for process in budget.outsiders],
            "idle_s": round(idle_s) if idle_s >= self._config.broker.idle_card_after_s else None,
            "lost": card.lost,
            "draining": card.uuid in worker.drained_cards,
            "simulated": worker.facts.simulated,
        }
