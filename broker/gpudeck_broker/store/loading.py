"""Reading what a broker starts from."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Table, select

from gpudeck_broker.core.cluster import StoredState
from gpudeck_broker.core.model import Token
from gpudeck_broker.store import queries, rows, tables
from gpudeck_broker.store.specs import read_specs

_RECENT_ATTEMPTS = 5000
_RECENT_JOBS = 500


@contextmanager
def _without_collection() -> Iterator[None]:
    """Millions of new objects, none of them garbage: looking for cycles would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def load(connection: Connection) -> StoredState:
    def fetch(query: queries.Query) -> Sequence[Sequence[Any]]:
        return connection.execute(query).all()

    attempts = tables.attempts
    live = fetch(select(tables.jobs).where(tables.jobs.c.state.in_(queries.LIVE)))
    ended = fetch(_last_to_end(tables.jobs, _RECENT_JOBS))[::-1]
    is_open = attempts.c.finished_at.is_(None)
    open_attempts = fetch(select(attempts).where(is_open).order_by(attempts.c.assigned_at))
    closed_attempts = fetch(_last_to_end(attempts, _RECENT_ATTEMPTS))[::-1]

    job_rows = {row[0]: row for row in (*live, *ended)}
    others = {row[1] for row in (*open_attempts, *closed_attempts)} - job_rows.keys()
    job_rows |= {row[0]: row for row in queries.fetch_among(connection, queries.JOBS_BY_ID, others)}
    spec_ids = {row[rows.SPEC_ID] for row in job_rows.values()}
    spec_rows = queries.fetch_among(connection, queries.SPECS_BY_ID, spec_ids)
    specs = {spec.id: spec for spec in read_specs(spec_rows)}
    jobs = {id_: rows.read_job(row, specs[row[rows.SPEC_ID]]) for id_, row in job_rows.items()}

    stored = StoredState(
        jobs=[jobs[id_] for id_ in sorted(row[0] for row in live)],
        recent_jobs=[jobs[row[0]] for row in ended],
        open_attempts=[rows.read_attempt(row, jobs[row[1]]) for row in open_attempts],
        recent_attempts=[rows.read_attempt(row, jobs[row[1]]) for row in closed_attempts],
        workers=[rows.read_worker(row) for row in fetch(select(tables.workers).order_by("host"))],
        tokens=[Token(*row) for row in fetch(select(tables.tokens).order_by("name"))],
        state_counts=queries.count_states(connection),
    )
    array_ids = {job.array_id for job in stored.jobs + stored.recent_jobs if job.array_id}
    stored.arrays = queries.count_arrays(connection, array_ids)
    vars(stored).update(queries.next_ids(connection))
    return stored


def _last_to_end(table: Table, count: int) -> queries.Query:
    end, (key,) = table.c.finished_at, table.primary_key
    return select(table).where(end.is_not(None)).order_by(end.desc(), key.desc()).limit(count)
