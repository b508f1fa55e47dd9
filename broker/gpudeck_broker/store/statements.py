"""A transaction's changes as few statements, written once in the SQL that both databases speak."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter

from sqlalchemy import Table

from gpudeck.models.history import Sample
from gpudeck_broker.core.cluster import Changes
from gpudeck_broker.core.model import Job
from gpudeck_broker.store import rows, tables
from gpudeck_broker.store.specs import spec_row
from gpudeck_broker.store.text import Row, to_json

Batch = tuple[str, list[Row]]
"""A statement with `?` for each parameter, and the rows to run it with."""


def _marks(count: int) -> str:
    return ", ".join("?" * count)


def _into(table: Table) -> str:
    return f"INSERT INTO {table.name} ({', '.join(table.c.keys())})"


def insert_sql(table: Table) -> str:
    return f"{_into(table)} VALUES ({_marks(len(table.c))})"


def _upsert_sql(table: Table, fixed: Sequence[str] = ()) -> str:
    keys = table.primary_key.columns.keys()
    names = [column.name for column in table.c if column.name not in (*keys, *fixed)]
    updates = ", ".join(f"{name} = excluded.{name}" for name in names)
    return f"{insert_sql(table)} ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {updates}"


def _update_sql(names: Sequence[str]) -> str:
    return f"UPDATE jobs SET {', '.join(f'{name} = ?' for name in names)} WHERE id BETWEEN ? AND ?"


_SAVE_SPEC = _upsert_sql(tables.specs, fixed=["unused_before"])
_INSERT_JOB = insert_sql(tables.jobs)
_INSERT_MEMBERS = (
    f"{_into(tables.jobs)} "
    "WITH RECURSIVE steps(step) AS (SELECT 0 UNION ALL SELECT step + 1 FROM steps WHERE step < ?) "
    f"SELECT CAST(? AS BIGINT) + step, ? + step, {_marks(len(tables.jobs.c) - 2)} FROM steps"
)
_UPDATE_JOBS = _update_sql(tables.jobs.c.keys()[rows.SPEC_ID :])
_UPDATE_STATUS = _update_sql(tables.jobs.c.keys()[rows.SPEC_ID + 1 :])
_SAVE_ATTEMPT = _upsert_sql(tables.attempts, fixed=["job_id"])
_SAVE_WORKER = _upsert_sql(tables.workers)
_SAVE_TOKEN = _upsert_sql(tables.tokens)
_SAVE_RECEIPT = _upsert_sql(tables.receipts)
_INSERT_EVENT = insert_sql(tables.events)
_SAVE_SERIES = _upsert_sql(tables.attempt_samples)
_SAVE_SAMPLE = _upsert_sql(tables.worker_samples)

_submitted_at = attrgetter("submitted_at")


def for_changes(changes: Changes) -> list[Batch]:
    attempts = (changes.new_attempts | changes.attempts).values()
    workers, tokens = changes.workers, changes.tokens
    batches = [
        (_SAVE_SPEC, _spec_rows(changes)),
        *_new_jobs(changes.new_jobs),
        _changed_jobs(changes),
        (_SAVE_ATTEMPT, [rows.attempt_row(a) for a in attempts if not a.taken_back]),
        ("DELETE FROM attempts WHERE key = ?", [(a.key,) for a in attempts if a.taken_back]),
        (_SAVE_WORKER, [rows.worker_row(worker) for worker in workers.values() if worker]),
        ("DELETE FROM workers WHERE host = ?", [(host,) for host in workers if not workers[host]]),
        (_SAVE_TOKEN, [rows.token_row(token) for token in tokens.values() if token]),
        ("DELETE FROM tokens WHERE name = ?", [(name,) for name in tokens if not tokens[name]]),
        (_SAVE_RECEIPT, [rows.receipt_row(receipt) for receipt in changes.receipts]),
        (_INSERT_EVENT, [rows.event_row(event) for event in changes.events]),
    ]
    return [batch for batch in batches if batch[1]]


def for_samples(
    attempts: Mapping[str, Sequence[Sample]], workers: Mapping[str, Sequence[Sample]]
) -> list[Batch]:
    series = [(key, to_json(list(map(rows.sample_row, attempts[key])))) for key in attempts]
    points = [(host, *rows.sample_row(sample)) for host in workers for sample in workers[host]]
    batches: list[Batch] = [(_SAVE_SERIES, series), (_SAVE_SAMPLE, points)]
    return [batch for batch in batches if batch[1]]


def _spec_rows(changes: Changes) -> list[Row]:
    if not changes.specs:
        return []
    jobs = chain(changes.new_jobs.values(), changes.jobs.values())
    earliest = min(map(_submitted_at, jobs), default=0.0)
    return [spec_row(spec, earliest) for spec in changes.specs]


def _new_jobs(jobs: Mapping[int, Job]) -> list[Batch]:
    runs = list(_runs(jobs, _as_member))
    return [
        (_INSERT_JOB, [rows.job_row(job) for job, last in runs if last == job.id]),
        (
            _INSERT_MEMBERS,
            [(last - job.id, *rows.job_row(job)) for job, last in runs if last > job.id],
        ),
    ]


def _changed_jobs(changes: Changes) -> Batch:
    """Only a new spec can replace a job's; setting it anyway would rewrite its index."""
    sql, first = (_UPDATE_JOBS, 0) if changes.specs else (_UPDATE_STATUS, 1)
    runs = _runs(changes.jobs, rows.job_status)
    return sql, [(*rows.job_changes(job)[first:], job.id, last) for job, last in runs]


def _as_member(job: Job) -> object:
    start = None if job.array_index is None else job.id - job.array_index
    return start, job.submitted_at, job.array_id, job.array_size, rows.job_status(job)


def _runs(jobs: Mapping[int, Job], likeness: Callable[[Job], object]) -> Iterator[tuple[Job, int]]:
    """The first job and the last id of each run of consecutive ids whose jobs are alike."""
    first: Job | None = None
    last, pattern = 0, None
    for job_id in sorted(jobs):
        job = jobs[job_id]
        values = likeness(job)
        if job_id != last + 1 or values != pattern:
            if first:
                yield first, last
            first, pattern = job, values
        last = job_id
    if first:
        yield first, last
