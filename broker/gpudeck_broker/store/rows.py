"""The core's objects as rows, and back. A row has its table's columns, in their order."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from operator import attrgetter
from typing import Any

from gpudeck.models.agent import Claim
from gpudeck.models.history import Sample
from gpudeck.models.state import State
from gpudeck.models.worker import HostFacts, HostReading
from gpudeck_broker.core.model import (
    NO_ADJUSTMENTS,
    Adjustments,
    Attempt,
    Event,
    Job,
    Receipt,
    Spec,
    Task,
    Token,
    Worker,
)
from gpudeck_broker.store import tables
from gpudeck_broker.store.text import Row, project_key, storable, to_json

_JOB_COLUMNS = tables.jobs.c.keys()
SPEC_ID = _JOB_COLUMNS.index("spec_id")
"""A job's columns from this one on can change."""
SAMPLE_FIELDS = tables.worker_samples.c.keys()[1:]

_STATES = {state.value: state for state in State}

job_status = attrgetter("spec", *_JOB_COLUMNS[SPEC_ID + 1 : _JOB_COLUMNS.index("owner")])
"""Equal for two jobs whose `job_changes` are equal, and much cheaper."""
sample_row = attrgetter(*SAMPLE_FIELDS)


def job_row(job: Job) -> Row:
    fixed = job.id, job.array_index, job.submitted_at, job.array_id, job.array_size
    return fixed + job_changes(job)


def job_changes(job: Job) -> Row:
    spec = job.spec
    return (
        spec.id,
        job.state.value,
        job.held,
        storable(job.cancel_wish),
        job.attempt,
        job.retries,
        job.preemptions,
        job.retry_at,
        job.ready_at,
        None if job.adjustments is NO_ADJUSTMENTS else to_json(asdict(job.adjustments)),
        job.worker,
        to_json(job.gpu_indices) if job.gpu_indices else None,
        job.started_at,
        job.finished_at,
        job.exit_code,
        storable(job.reason),
        storable(job.detail),
        job.cause_id,
        storable(job.warning),
        storable(spec.owner),
        storable(spec.request.project),
        project_key(spec.request.project),
    )


def read_job(row: Sequence[Any], spec: Spec) -> Job:
    id_, index, submitted_at, array_id, size, _, state, *rest = row
    *waiting, adjustments, worker, cards = rest[:10]
    return Job(  # type: ignore[call-arg]
        id_,
        spec,
        submitted_at,
        _STATES[state],
        array_id,
        index,
        size,
        *waiting,
        _read_adjustments(adjustments) if adjustments else NO_ADJUSTMENTS,
        worker,
        tuple(json.loads(cards)) if cards else (),
        *rest[10:17],
    )


def _read_adjustments(text: str) -> Adjustments:
    fields = json.loads(text)
    fields["lacking"] = frozenset(fields["lacking"])
    fields["failed_on"] = tuple(fields.get("failed_on", ()))
    return Adjustments(**fields)


def attempt_row(attempt: Attempt) -> Row:
    return (
        attempt.key,
        attempt.job.id,
        attempt.number,
        attempt.task.host,
        attempt.task.claim.model_dump_json(exclude_defaults=True),
        attempt.assigned_at,
        attempt.waited_s,
        storable(attempt.task.card_model),
        attempt.task.gpu_share,
        attempt.task.vram_reserved_gb,
        attempt.accepted,
        attempt.task.pid,
        attempt.started_at,
        attempt.stop,
        attempt.given_up,
        attempt.finished_at,
        attempt.state.value,
        attempt.exit_code,
        storable(attempt.reason),
        storable(attempt.detail),
        attempt.peak_vram_gb,
        attempt.peak_ram_gb,
        attempt.mean_gpu_percent,
        attempt.task.log_size,
        attempt.task.log_pruned,
        to_json(attempt.timings_ms) if attempt.timings_ms else None,
        attempt.task.claim.cpus,
    )


def read_attempt(row: Sequence[Any], job: Job) -> Attempt:
    fields = dict(zip(tables.attempts.c.keys(), row, strict=True))
    del fields["job_id"], fields["cpus"]
    timings, fields["claim"] = fields.pop("timings_ms"), Claim.model_validate_json(fields["claim"])
    task = Task(**{name: fields.pop(name) for name in Task.__slots__ if name in fields})
    attempt = Attempt(job=job, task=task, **fields)
    attempt.state = _STATES[attempt.state]
    attempt.timings_ms = json.loads(timings) if timings else {}
    return attempt


def event_row(event: Event) -> Row:
    return (
        event.id,
        event.at,
        event.event,
        storable(event.source),
        event.job_id,
        storable(event.project),
        project_key(event.project),
        to_json(event.payload) if event.payload else None,
    )


def read_event(row: Sequence[Any]) -> Event:
    id_, at, name, source, job_id, project, _, payload = row
    return Event(at, name, source, job_id, project, json.loads(payload) if payload else {}, id_)


def worker_row(worker: Worker) -> Row:
    return (
        worker.host,
        storable(worker.agent_id),
        to_json(worker.facts.model_dump(exclude_defaults=True)),
        to_json(worker.reading.model_dump(exclude_defaults=True)),
        worker.last_heartbeat,
        storable(worker.drain_reason),
        to_json(sorted(worker.drained_cards)),
    )


def read_worker(row: Sequence[Any]) -> Worker:
    host, agent_id, facts, reading, last_heartbeat, drain_reason, drained_cards = row
    return Worker(
        host,
        agent_id,
        HostFacts.model_validate(json.loads(facts)),
        HostReading.model_validate(json.loads(reading)),
        last_heartbeat,
        drain_reason,
        frozenset(json.loads(drained_cards)),
    )


def token_row(token: Token) -> Row:
    return token.name, token.role, token.digest, token.created_at


def receipt_row(receipt: Receipt) -> Row:
    return (
        storable(receipt.owner),
        storable(receipt.key),
        receipt.fingerprint,
        receipt.first_job_id,
        receipt.at,
        to_json(receipt.warnings),
    )


def read_receipt(row: Sequence[Any]) -> Receipt:
    owner, key, fingerprint, first_job_id, at, warnings = row
    return Receipt(owner, key, fingerprint, first_job_id, at, tuple(json.loads(warnings)))


def read_sample(row: Sequence[Any]) -> Sample:
    return Sample(**dict(zip(SAMPLE_FIELDS, row, strict=False)))
