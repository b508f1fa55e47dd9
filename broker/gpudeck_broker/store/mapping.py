"""Converts the core's objects to database rows, and rows back to objects.

Columns are matched by name in both directions. A field that has a column of the same name in
`tables` is stored and loaded with no code here. The functions below deal only with the rest:
values that are kept as JSON, users' text, references, and columns copied for an index.

`*_row` functions return the values to write, by column name. `read_*` functions take the rows of a
query that selected the whole table.
"""

import dataclasses
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from operator import attrgetter, itemgetter
from types import MappingProxyType
from typing import Any

import pydantic_core
from sqlalchemy import Row, Table

from gpudeck.models.agent import Claim
from gpudeck.models.history import Sample
from gpudeck.models.request import JobRequest, SweepAxis
from gpudeck.models.slurm import SlurmJob
from gpudeck.models.state import State
from gpudeck.models.worker import HostFacts, HostReading
from gpudeck_broker.core.compaction import DEFAULT_REQUEST, compact_request, shared
from gpudeck_broker.core.curves import Curve, Curves
from gpudeck_broker.core.environments import (
    BaseEnvironment,
    SharedEnvironment,
    TextPool,
    Variables,
    without_values,
)
from gpudeck_broker.core.model import (
    NO_ADJUSTMENTS,
    Adjustments,
    Attempt,
    Event,
    FileSource,
    IdempotencyRecord,
    Job,
    Spec,
    Task,
    TaskStatus,
    Token,
    Worker,
)
from gpudeck_broker.core.submit_timings import SubmitTimings
from gpudeck_broker.store import tables

ResultRow = Row[*tuple[Any, ...]]
"""A row that a query returned."""
ColumnValues = dict[str, Any]
"""The values of one row, by column name."""

SAMPLE_FIELDS = ("at", "cpu_percent", "ram_gb", "vram_gb", "gpu_percent", "cache_gb")
"""An attempt's stored series has a JSON list of these for each sample, so only add at the end."""

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# Many times faster than calling `State`.
_STATES = {state.value: state for state in State}


class _StoredFields:
    """The fields of a dataclass that have a column of the same name in a table."""

    def __init__(self, model: type[Any], table: Table) -> None:
        self.names = [field.name for field in dataclasses.fields(model) if field.name in table.c]
        self._get_values = attrgetter(*self.names)

    def of_object(self, source: object) -> ColumnValues:
        """Return an object's values for these fields, as the start of a row."""
        return dict(zip(self.names, self._get_values(source), strict=True))

    def of_row(self, row: ColumnValues) -> dict[str, Any]:
        """Return a row's values for these fields, as keyword arguments for the dataclass."""
        return {name: row[name] for name in self.names}


_JOB = _StoredFields(Job, tables.jobs)
_ATTEMPT = _StoredFields(Attempt, tables.attempts)
_TASK = _StoredFields(Task, tables.attempts)
_EVENT = _StoredFields(Event, tables.events)
_WORKER = _StoredFields(Worker, tables.workers)
_TOKEN = _StoredFields(Token, tables.tokens)
_IDEMPOTENCY = _StoredFields(IdempotencyRecord, tables.receipts)

_JOB_TEXT_COLUMNS = ("cancel_wish", "reason", "detail", "warning")

# The column for each argument of `Job`, whose stored fields and `spec` come before its others.
_JOB_ARGUMENT_COLUMNS = [
    "spec_id" if field.name == "spec" else field.name
    for field in dataclasses.fields(Job)[: len(_JOB.names) + 1]
]


# Specs


def spec_row(spec: Spec, unused_before: float) -> ColumnValues:
    """Return a spec's row. The JSON leaves out the values that are defaults."""
    details = {
        "nonce": spec.nonce,
        "owner": spec.owner,
        "account": None if spec.account == spec.owner else spec.account,
        "given": sorted(spec.given),
        "priority": spec.priority,
        "lacking": sorted(spec.lacking) or None,
        "expected_run_s": spec.expected_run_s,
        "adopt_pid": spec.adopt_pid,
        "python_environment": spec.python_environment,
        # Stored when false, so that a row from before this key existed loads as true.
        "plain_placeholders": None if spec.plain_placeholders else False,
        "set_by_admin": spec.set_by_admin,
        "token_seed": spec.token_seed,
        "owner_has_token": spec.owner_has_token or None,
        "timings": spec.timings.by_stage() or None,
    }
    request = spec.request.model_dump(exclude_defaults=True, exclude={"env"}, warnings=False)
    env: Mapping[str, str] = spec.request.env
    base_id = env.base.id if isinstance(env, SharedEnvironment) else None
    variables: Variables = env.changes if isinstance(env, SharedEnvironment) else dict(env)
    if spec.env_erased:
        variables = without_values(variables)
    return {
        "id": spec.id,
        "unused_before": unused_before,
        "manifest": spec.manifest,
        "env_erased": spec.env_erased,
        "rerun_of_array": spec.rerun_of_array,
        "details": to_json({name: value for name, value in details.items() if value is not None}),
        "request": to_json(request),
        "env": to_json(variables) if variables or base_id else None,
        "base_environment": base_id,
    }


def read_specs(
    rows: Iterable[ResultRow],
    bases: Mapping[int, BaseEnvironment] = MappingProxyType({}),
    texts: TextPool | None = None,
) -> Iterator[Spec]:
    """Build specs from their rows. `bases` must have every base environment that the rows name."""
    texts = texts or TextPool()
    envs: dict[str, Variables] = {}
    for row in as_dicts(rows):
        details = from_json(row["details"])
        for field in ("given", "lacking"):
            details[field] = shared(frozenset(details.get(field, ())))
        timings = details.get("timings")
        if isinstance(timings, list):  # as the first release stored them
            timings = {stage["name"]: stage["ms"] for stage in timings}
        details["timings"] = SubmitTimings(timings)
        details.setdefault("plain_placeholders", True)

        fields = from_json(row["request"])
        env_json, base_id = row["env"], row["base_environment"]
        if env_json:
            if env_json not in envs:
                envs[env_json] = texts.share(from_json(env_json, secret=True))
            fields["env"] = envs[env_json]
        if base_id:
            mask = "" if row["env_erased"] else None
            fields["env"] = SharedEnvironment(bases[base_id], fields["env"], mask)
        yield Spec(
            id=row["id"],
            request=_build_request(fields),
            manifest=row["manifest"],
            env_erased=row["env_erased"],
            rerun_of_array=row["rerun_of_array"],
            **details,
        )


def _build_request(fields: dict[str, Any]) -> JobRequest:
    """Build a stored request without validation, so that it loads under any later limits."""
    if "requires" in fields:
        fields["requires"] = DEFAULT_REQUEST.requires.model_copy(update=fields["requires"])
    if "sweep" in fields:
        fields["sweep"] = [SweepAxis.model_construct(**axis) for axis in fields["sweep"]]
    if "slurm" in fields:
        fields["slurm"] = SlurmJob.model_construct(**fields["slurm"])
    if "not_before" in fields:
        fields["not_before"] = datetime.fromisoformat(fields["not_before"])
    return compact_request(fields)


# Jobs


def job_row(job: Job) -> ColumnValues:
    """Return a job's row, with the owner and project copied from the job's spec."""
    spec = job.spec
    return job_status_row(job) | {
        "spec_id": spec.id,
        "owner": sanitize(spec.owner),
        "project": sanitize(spec.request.project),
        "project_key": project_key(spec.request.project),
    }


def job_status_row(job: Job) -> ColumnValues:
    """Return a job's row without the columns that come from its spec, for an update."""
    row = _JOB.of_object(job)
    is_adjusted = job.adjustments is not NO_ADJUSTMENTS
    row["state"] = job.state.value
    row["adjustments"] = to_json(dataclasses.asdict(job.adjustments)) if is_adjusted else None
    row["gpu_indices"] = to_json(job.gpu_indices) if job.gpu_indices else None
    row["metrics"] = to_json(job.metrics) if job.metrics else None
    row["tasks"] = to_json(job.tasks) if job.tasks else None
    for name in _JOB_TEXT_COLUMNS:
        if row[name]:
            row[name] = sanitize(row[name])
    return row


def read_jobs(rows: Sequence[ResultRow], specs: Mapping[int, Spec]) -> list[Job]:
    """Build jobs from their rows. `specs` must have the spec of every job.

    A restart reads 100,000 jobs, and keyword arguments would take twice as long. So the columns
    are picked by name once, and the values that need decoding are replaced afterwards.
    """
    jobs = []
    for arguments in pick_columns(rows, _JOB_ARGUMENT_COLUMNS):
        job: Any = Job(*arguments)
        job.spec = specs[job.spec]
        job.state = _STATES[job.state]
        job.adjustments = _read_adjustments(job.adjustments) if job.adjustments else NO_ADJUSTMENTS
        job.gpu_indices = tuple(json.loads(job.gpu_indices)) if job.gpu_indices else ()
        job.tasks = _read_tasks(job.tasks) if job.tasks else ()
        job.metrics = from_json(job.metrics) if job.metrics else None
        jobs.append(job)
    return jobs


def _read_tasks(text: str) -> tuple[TaskStatus, ...]:
    return tuple(
        TaskStatus(host, tuple(gpu_indices), _STATES[state], *end)
        for host, gpu_indices, state, *end in json.loads(text)
    )


def _read_adjustments(text: str) -> Adjustments:
    fields = json.loads(text)
    fields["lacking"] = frozenset(fields["lacking"])
    fields["failed_on"] = tuple(fields.get("failed_on", ()))
    fields["rank_hosts"] = tuple(fields.get("rank_hosts", ()))
    fields["inputs"] = tuple(FileSource(*source) for source in fields.get("inputs", ()))
    return Adjustments(**fields)


# Attempts


def attempt_row(attempt: Attempt) -> ColumnValues:
    """Return an attempt's row, which also holds the attempt's task."""
    task = attempt.task
    return {
        **_ATTEMPT.of_object(attempt),
        **_TASK.of_object(task),
        "job_id": attempt.job.id,
        "state": attempt.state.value,
        "reason": sanitize(attempt.reason),
        "detail": sanitize(attempt.detail),
        "timings_ms": to_json(attempt.timings_ms) if attempt.timings_ms else None,
        "claim": task.claim.model_dump_json(exclude_defaults=True),
        "card_model": sanitize(task.card_model),
        "cpus": task.claim.cpus,
    }


def read_attempts(rows: Iterable[ResultRow], jobs: Mapping[int, Job]) -> Iterator[Attempt]:
    """Build attempts from their rows. `jobs` must have the job of every attempt."""
    for row in as_dicts(rows):
        row["state"] = _STATES[row["state"]]
        row["timings_ms"] = json.loads(row["timings_ms"]) if row["timings_ms"] else {}
        row["claim"] = Claim.model_validate_json(row["claim"])
        yield Attempt(
            job=jobs[row["job_id"]], task=Task(**_TASK.of_row(row)), **_ATTEMPT.of_row(row)
        )


# Events, workers, tokens and receipts


def event_row(event: Event) -> ColumnValues:
    """Return an event's row."""
    return _EVENT.of_object(event) | {
        "source": sanitize(event.source),
        "project": sanitize(event.project),
        "project_key": project_key(event.project),
        "payload": to_json(event.payload) if event.payload else None,
    }


def read_events(rows: Iterable[ResultRow]) -> Iterator[Event]:
    """Build events from their rows."""
    for row in as_dicts(rows):
        row["payload"] = json.loads(row["payload"]) if row["payload"] else {}
        yield Event(**_EVENT.of_row(row))


def worker_row(worker: Worker) -> ColumnValues:
    """Return a worker's row."""
    return _WORKER.of_object(worker) | {
        "agent_id": sanitize(worker.agent_id),
        "facts": to_json(worker.facts.model_dump(exclude_defaults=True)),
        "reading": to_json(worker.reading.model_dump(exclude_defaults=True)),
        "drain_reason": sanitize(worker.drain_reason),
        "drained_cards": to_json(sorted(worker.drained_cards)),
    }


def read_workers(rows: Iterable[ResultRow]) -> Iterator[Worker]:
    """Build workers from their rows. Each is stale until its agent reports."""
    for row in as_dicts(rows):
        row["facts"] = HostFacts.model_validate(json.loads(row["facts"]))
        row["reading"] = HostReading.model_validate(json.loads(row["reading"]))
        row["drained_cards"] = frozenset(json.loads(row["drained_cards"]))
        yield Worker(**_WORKER.of_row(row))


def token_row(token: Token) -> ColumnValues:
    """Return a token's row."""
    return _TOKEN.of_object(token)


def read_tokens(rows: Iterable[ResultRow]) -> Iterator[Token]:
    """Build tokens from their rows."""
    for row in as_dicts(rows):
        yield Token(**_TOKEN.of_row(row))


def idempotency_row(record: IdempotencyRecord) -> ColumnValues:
    """Return the row that records a submit with an Idempotency-Key."""
    return _IDEMPOTENCY.of_object(record) | {
        "owner": sanitize(record.owner),
        "key": sanitize(record.key),
        "warnings": to_json(record.warnings),
    }


def read_idempotency_records(rows: Sequence[ResultRow]) -> Iterator[IdempotencyRecord]:
    """Build the records of idempotent submits from their rows."""
    for owner, key, fingerprint, job_id, at, warnings in pick_columns(rows, _IDEMPOTENCY.names):
        warnings = shared(tuple(from_json(warnings)))
        yield IdempotencyRecord(shared(owner), key, fingerprint, job_id, at, warnings)


# Samples

_sample_values = attrgetter(*SAMPLE_FIELDS)


def worker_sample_row(host: str, sample: Sample) -> ColumnValues:
    """Return the row for one reading of a worker."""
    return dict(zip(SAMPLE_FIELDS, _sample_values(sample), strict=True), host=host)


def attempt_samples_row(key: str, samples: Sequence[Sample]) -> ColumnValues:
    """Return the row that holds all the samples of one attempt."""
    return {"key": key, "series": to_json([_sample_values(sample) for sample in samples])}


def read_sample_series(series: str) -> list[Sample]:
    """Build an attempt's samples from its stored series, which may lack the newest fields."""
    return [
        Sample(**dict(zip(SAMPLE_FIELDS, values, strict=False))) for values in json.loads(series)
    ]


# Curves


def curves_row(job_id: int, curves: Curves) -> ColumnValues:
    """Return the row that holds all the curves of one job."""
    return {"job_id": job_id, "curves": pydantic_core.to_json(curves).decode()}


def read_curves(text: str) -> Curves:
    """Build a job's curves from their stored text."""
    return {name: Curve(**fields) for name, fields in from_json(text).items()}


# Columns by name. `Row` offers the same, but looks up every name again for each row, which is
# about ten times slower.


def as_dicts(rows: Iterable[ResultRow]) -> Iterator[ColumnValues]:
    """Yield each row of one query as a new dict."""
    names: list[str] = []
    for row in rows:
        if not names:
            names = [sys.intern(str(name)) for name in row._fields]
        yield dict(zip(names, row, strict=True))


def pick_column(rows: Sequence[ResultRow], name: str) -> Iterator[Any]:
    """Return the named column's value for each row of one query."""
    if not rows:
        return iter(())
    return map(itemgetter(rows[0]._fields.index(name)), rows)


def pick_columns(rows: Sequence[ResultRow], names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """Return the named columns' values for each row of one query, in the order of `names`."""
    if not rows:
        return iter(())
    selected = rows[0]._fields
    columns = [map(itemgetter(selected.index(name)), rows) for name in names]
    return zip(*columns, strict=True)


# Text that both databases accept

# The output is ASCII only, which carries NUL and lone surrogates as escapes.
to_json = json.JSONEncoder(separators=(",", ":"), default=pydantic_core.to_jsonable_python).encode


def from_json(text: str, *, secret: bool = False) -> Any:
    """Parse JSON faster than `json.loads` does, with equal short strings as one object.

    The parser keeps those strings in a cache, which `secret` values must stay out of.
    """
    try:
        return pydantic_core.from_json(text, cache_strings="keys" if secret else "all")
    except ValueError:  # a lone surrogate
        return json.loads(text)


def sanitize(text: str | None) -> str | None:
    """Replace NUL and lone surrogates, which a database would refuse.

    One such character, quoted from a job's output, must not fail a commit that many jobs share.
    """
    return _UNSTORABLE.sub("\ufffd", text) if text else text


def project_key(project: str | None) -> str | None:
    """Return the form of a project's name that filters compare, so that case does not matter."""
    return sanitize(project.casefold()) if project else project
