"""Turns the changes of one transaction into a few SQL statements.

There is one statement for each kind of change, run once for all the rows of that kind. Jobs with
consecutive ids and equal values are written as a range, so that submitting or cancelling an array
sends the database one row of parameters, whatever the array's size.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Delete,
    Dialect,
    Insert,
    Integer,
    Table,
    Update,
    bindparam,
    delete,
    insert,
    literal_column,
    select,
    update,
)

from gpudeck.models.history import Sample
from gpudeck_broker.core.cluster import Changes
from gpudeck_broker.core.curves import Curves
from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.store import mapping, tables
from gpudeck_broker.store.backends.base import Backend
from gpudeck_broker.store.bookings import booking_row
from gpudeck_broker.store.mapping import ColumnValues
from gpudeck_broker.store.outside_use import OutsideUse

# The columns of `jobs`, by when they change: never, with an edit of the spec, or at any time.
_FIXED_COLUMNS = ["id", "submitted_at", "array_id", "array_index", "array_size"]
_SPEC_COLUMNS = ["spec_id", "owner", "project", "project_key"]
_STATUS_COLUMNS = [
    column.name for column in tables.jobs.c if column.name not in _FIXED_COLUMNS + _SPEC_COLUMNS
]
# The columns of `attempts` that readings change while the attempt runs.
_RUNNING_TOTAL_COLUMNS = ["peak_vram_gb", "peak_ram_gb", "mean_gpu_percent", "idle_s"]

# Equal for two jobs that one UPDATE can store, and much cheaper to compare than their rows.
_update_key = attrgetter("spec", *_STATUS_COLUMNS)


class StatementBatch(NamedTuple):
    """A statement's SQL and its rows of parameters, ready for `Connection.exec_driver_sql`."""

    sql: str
    parameters: list[tuple[Any, ...]]


class WriteStatements:
    """The statements that store the broker's changes, compiled for one backend."""

    def __init__(self, backend: Backend) -> None:
        def compiled(statement: Insert | Update | Delete) -> _CompiledStatement:
            return _CompiledStatement(statement, backend.dialect)

        self._insert_base_environment = compiled(insert(tables.base_environments))
        self._save_spec = compiled(_upsert(backend, tables.specs, keep=["unused_before"]))
        self._insert_job = compiled(insert(tables.jobs))
        self._insert_job_range = compiled(_insert_job_range())
        self._update_status = compiled(_update_job_range(_STATUS_COLUMNS))
        self._update_status_and_spec = compiled(_update_job_range(_STATUS_COLUMNS + _SPEC_COLUMNS))
        self._save_attempt = compiled(_upsert(backend, tables.attempts, keep=["job_id"]))
        self._delete_attempt = compiled(_delete_by_key(tables.attempts))
        self._save_worker = compiled(_upsert(backend, tables.workers))
        self._delete_worker = compiled(_delete_by_key(tables.workers))
        self._save_token = compiled(_upsert(backend, tables.tokens))
        self._delete_token = compiled(_delete_by_key(tables.tokens))
        self._save_idempotency_record = compiled(_upsert(backend, tables.receipts))
        self._save_booking = compiled(_upsert(backend, tables.bookings))
        self._insert_event = compiled(insert(tables.events))
        self._save_attempt_samples = compiled(_upsert(backend, tables.attempt_samples))
        self._update_running_totals = compiled(_update_running_totals())
        self._save_outside_use = compiled(_upsert(backend, tables.outside_use))
        self._save_curves = compiled(_upsert(backend, tables.job_curves))
        self._update_metrics = compiled(_update_job_range(["metrics"]))
        self._save_worker_sample = compiled(_upsert(backend, tables.worker_samples))

    def for_changes(
        self, changes: Changes, base_rows: Sequence[ColumnValues] = ()
    ) -> list[StatementBatch]:
        """Return, in order, the batches that store `changes` and their new base environments."""
        attempts = (changes.new_attempts | changes.attempts).values()
        workers = changes.workers.items()
        tokens = changes.tokens.items()
        batches = [
            self._save_spec.batch(_spec_rows(changes)),
            *self._for_new_jobs(changes.new_jobs),
            self._for_changed_jobs(changes),
            self._save_attempt.batch(mapping.attempt_row(a) for a in attempts if not a.is_revoked),
            self._delete_attempt.batch({"key": a.key} for a in attempts if a.is_revoked),
            self._save_worker.batch(mapping.worker_row(worker) for _, worker in workers if worker),
            self._delete_worker.batch({"host": host} for host, worker in workers if not worker),
            self._save_token.batch(mapping.token_row(token) for _, token in tokens if token),
            self._delete_token.batch({"name": name} for name, token in tokens if not token),
            self._save_idempotency_record.batch(
                map(mapping.idempotency_row, changes.idempotency_records)
            ),
            self._insert_event.batch(map(mapping.event_row, changes.events)),
        ]
        if base_rows:
            batches.append(self._insert_base_environment.batch(base_rows))
        if changes.bookings:
            batches.append(self._save_booking.batch(map(booking_row, changes.bookings.values())))
        return [batch for batch in batches if batch.parameters]

    def for_samples(
        self,
        attempts: Mapping[str, Sequence[Sample]],
        workers: Mapping[str, Sequence[Sample]],
        running: Iterable[Attempt],
    ) -> list[StatementBatch]:
        """Return the batches that store samples, by attempt key and by host, and running totals."""
        attempt_rows = [mapping.attempt_samples_row(key, attempts[key]) for key in attempts]
        worker_rows = []
        for host, samples in workers.items():
            worker_rows += [mapping.worker_sample_row(host, sample) for sample in samples]
        batches = [
            self._save_attempt_samples.batch(attempt_rows),
            self._save_worker_sample.batch(worker_rows),
            self._update_running_totals.batch(map(_running_totals_row, running)),
        ]
        return [batch for batch in batches if batch.parameters]

    def for_outside_use(self, totals: Iterable[OutsideUse]) -> list[StatementBatch]:
        """Return the batch that stores totals of outside use, each over its earlier value."""
        rows = (asdict(use) | {"account": mapping.sanitize(use.account)} for use in totals)
        return [self._save_outside_use.batch(rows)]

    def for_curves(self, curves: Mapping[Job, Curves]) -> list[StatementBatch]:
        """Return the batches that store jobs' curves, and their latest values with them."""
        latest = (
            {"first_id": job.id, "last_id": job.id, "metrics": mapping.to_json(job.metrics)}
            for job in curves
        )
        batches = [
            self._save_curves.batch(mapping.curves_row(job.id, curves[job]) for job in curves),
            self._update_metrics.batch(latest),
        ]
        return [batch for batch in batches if batch.parameters]

    def _for_new_jobs(self, jobs: Mapping[int, Job]) -> list[StatementBatch]:
        ranges = list(_job_ranges(jobs, _insert_key))
        single_jobs = (first for first, last_id in ranges if last_id == first.id)
        range_rows = (
            mapping.job_row(first) | {"last_offset": last_id - first.id}
            for first, last_id in ranges
            if last_id > first.id
        )
        return [
            self._insert_job.batch(map(mapping.job_row, single_jobs)),
            self._insert_job_range.batch(range_rows),
        ]

    def _for_changed_jobs(self, changes: Changes) -> StatementBatch:
        # Only a new spec can replace a job's spec. Setting the column anyway rewrites its index.
        if changes.specs:
            statement, to_row = self._update_status_and_spec, mapping.job_row
        else:
            statement, to_row = self._update_status, mapping.job_status_row
        return statement.batch(
            to_row(first) | {"first_id": first.id, "last_id": last_id}
            for first, last_id in _job_ranges(changes.jobs, _update_key)
        )


class _CompiledStatement:
    """A Core statement that is compiled once, and takes its parameters by name.

    `Connection.execute` would prepare each row's parameters inside the transaction. For a large
    batch that is slow, and a standby takes a leader that is silent for so long to be frozen.
    """

    def __init__(self, statement: Insert | Update | Delete, dialect: Dialect) -> None:
        compiled = statement.compile(dialect=dialect)
        self._sql = compiled.string
        self._parameter_names = compiled.positiontup or []

    def batch(self, rows: Iterable[ColumnValues]) -> StatementBatch:
        """Return the batch that runs this statement for each row. Unused values are ignored."""
        names = self._parameter_names
        return StatementBatch(self._sql, [tuple(map(row.__getitem__, names)) for row in rows])


def _upsert(backend: Backend, table: Table, keep: Collection[str] = ()) -> Insert:
    """Build an INSERT that overwrites an existing row, except for the columns in `keep`."""
    statement = backend.insert(table)
    new_values = {
        column.name: statement.excluded[column.name]
        for column in table.c
        if not column.primary_key and column.name not in keep
    }
    return statement.on_conflict_do_update(index_elements=table.primary_key, set_=new_values)


def _delete_by_key(table: Table) -> Delete:
    (key,) = table.primary_key
    return delete(table).where(key == bindparam(key.name))


def _insert_job_range() -> Insert:
    """Build an INSERT of consecutive array members, from the row of the first member.

    The database counts from 0 to `last_offset`, and adds each number to the id and the index.
    """
    first = select(literal_column("0", Integer).label("n"))
    offsets = first.cte("offsets", recursive=True)
    following = select(offsets.c.n + literal_column("1", Integer))
    offsets = offsets.union_all(following.where(offsets.c.n < bindparam("last_offset")))

    values: dict[str, ColumnElement[Any]] = {
        column.name: bindparam(column.name, type_=column.type) for column in tables.jobs.c
    }
    values["id"] += offsets.c.n
    values["array_index"] += offsets.c.n
    return insert(tables.jobs).from_select(list(values), select(*values.values()))


def _update_job_range(columns: Sequence[str]) -> Update:
    """Build an UPDATE that gives the same values to the jobs from `first_id` to `last_id`."""
    in_range = tables.jobs.c.id.between(bindparam("first_id"), bindparam("last_id"))
    return update(tables.jobs).where(in_range).values({name: bindparam(name) for name in columns})


def _update_running_totals() -> Update:
    """Build an UPDATE of an attempt's totals, which leaves the row of an ended attempt alone."""
    row = tables.attempts.c
    return (
        update(tables.attempts)
        .where(row.key == bindparam("attempt_key"), row.finished_at.is_(None))
        .values({name: bindparam(name) for name in _RUNNING_TOTAL_COLUMNS})
    )


def _running_totals_row(attempt: Attempt) -> ColumnValues:
    totals = {name: getattr(attempt, name) for name in _RUNNING_TOTAL_COLUMNS}
    return totals | {"attempt_key": attempt.key}


def _spec_rows(changes: Changes) -> list[ColumnValues]:
    if not changes.specs:
        return []
    jobs = chain(changes.new_jobs.values(), changes.jobs.values())
    earliest_submit = min(map(attrgetter("submitted_at"), jobs), default=0.0)
    return [mapping.spec_row(spec, unused_before=earliest_submit) for spec in changes.specs]


def _insert_key(job: Job) -> object:
    """Return a value that is equal for array members whose rows differ only in id and index."""
    id_of_index_zero = None if job.array_index is None else job.id - job.array_index
    return id_of_index_zero, job.submitted_at, job.array_id, job.array_size, _update_key(job)


def _job_ranges(jobs: Mapping[int, Job], key: Callable[[Job], object]) -> Iterator[tuple[Job, int]]:
    """Yield the first job and the last id of each range of consecutive ids with an equal `key`."""
    first: Job | None = None
    range_key = None
    last_id = 0
    for job_id in sorted(jobs):
        job = jobs[job_id]
        job_key = key(job)
        if job_id != last_id + 1 or job_key != range_key:
            if first:
                yield first, last_id
            first = job
            range_key = job_key
        last_id = job_id
    if first:
        yield first, last_id
