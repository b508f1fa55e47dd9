"""Erases and deletes the data that has been kept long enough.

Each function handles one batch, inside the caller's transaction, so that the writer is never held
up for long. Data expires in three stages, each with its own setting: a job's environment values,
which may be secrets; its logs; and the job itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import (
    Connection,
    Table,
    bindparam,
    delete,
    exists,
    insert,
    or_,
    select,
    text,
    tuple_,
    update,
)

from gpudeck_broker.core.environments import without_values
from gpudeck_broker.store import queries
from gpudeck_broker.store.environments import EnvironmentStore
from gpudeck_broker.store.mapping import from_json, to_json
from gpudeck_broker.store.tables import (
    HOLDS_LOG,
    HOLDS_SECRETS,
    attempt_samples,
    attempts,
    broker,
    events,
    job_curves,
    jobs,
    pruned_jobs,
    specs,
)

BATCH_SIZE = 1000


class AttemptIds(NamedTuple):
    """Identifies an attempt whose log file is to be deleted."""

    job_id: int
    key: str


class PrunedBatch(NamedTuple):
    """What one call of `prune_jobs` deleted."""

    deleted_rows: int
    """The number of jobs, plus the number of events that belonged to no job."""
    attempts: list[AttemptIds]


def erase_env(
    connection: Connection, ended_before: float, environments: EnvironmentStore
) -> list[int]:
    """Erase the environment values of specs that no recent job uses, and return the specs' ids."""
    expired = select(specs.c.id, specs.c.env, specs.c.base_environment).where(
        text(HOLDS_SECRETS),
        specs.c.unused_before < ended_before,
        ~queries.spec_is_in_use(ended_before),
    )
    rows = connection.execute(expired.limit(BATCH_SIZE)).all()
    if rows:
        erase = update(specs).where(specs.c.id == bindparam("spec_id")).values(env_erased=True)
        erased = []
        for row in rows:
            names = without_values(from_json(row.env, secret=True))
            erased.append({"spec_id": row.id, "env": to_json(names)})
        connection.execute(erase, erased)
        environments.erase_unused(connection, {row.base_environment for row in rows})
    return sorted(row.id for row in rows)


def find_expired_logs(connection: Connection, ended_before: float) -> list[AttemptIds]:
    """Return attempts whose logs have expired. All the logs of a job expire with its last."""
    job_is_old = exists().where(jobs.c.id == attempts.c.job_id, jobs.c.finished_at < ended_before)
    expired = select(attempts.c.job_id, attempts.c.key).where(
        text(HOLDS_LOG), attempts.c.finished_at < ended_before, job_is_old
    )
    return _fetch_attempt_ids(connection, expired.limit(BATCH_SIZE))


def mark_logs_pruned(connection: Connection, keys: Sequence[str]) -> int:
    """Record that these attempts' logs are deleted, and return how many attempts matched."""
    mark = update(attempts).where(queries.in_keys(attempts.c.key)).values(log_pruned=True)
    return sum(
        connection.execute(mark, {"keys": chunk}).rowcount for chunk in queries.chunked(keys)
    )


def prune_jobs(
    connection: Connection, ended_before: float, environments: EnvironmentStore
) -> PrunedBatch:
    """Delete old jobs with their attempts, events and specs, and old events that have no job.

    Each job leaves its final state in `pruned_jobs`, for the jobs that depend on it.
    """
    # Saved first, so that the ids of the deleted rows are never given out again.
    connection.execute(update(broker).values(queries.next_ids(connection)))
    jobless = select(events.c.id).where(events.c.job_id.is_(None), events.c.at < ended_before)
    delete_jobless = delete(events).where(events.c.id.in_(jobless.limit(BATCH_SIZE)))
    deleted_events = connection.execute(delete_jobless).rowcount

    query = _expired_jobs(ended_before, _rerun_arrays_in_use(connection, ended_before))
    expired = connection.execute(query.limit(BATCH_SIZE)).all()
    if not expired:
        return PrunedBatch(deleted_events, [])
    ids = [job.id for job in expired]
    their_attempts = select(attempts.c.job_id, attempts.c.key).where(attempts.c.job_id.in_(ids))
    deleted_attempts = _fetch_attempt_ids(connection, their_attempts)

    kept_columns = pruned_jobs.c.keys()
    kept_values = select(*(jobs.c[name] for name in kept_columns)).where(jobs.c.id.in_(ids))
    attempt_keys = their_attempts.with_only_columns(attempts.c.key)
    # This also covers the specs that an edit left behind, which are older than their replacements.
    newest_spec_id = max(job.spec_id for job in expired)
    spec_is_unused = ~exists().where(jobs.c.spec_id == specs.c.id)
    for statement in (
        insert(pruned_jobs).from_select(kept_columns, kept_values),
        delete(attempt_samples).where(attempt_samples.c.key.in_(attempt_keys)),
        delete(attempts).where(attempts.c.job_id.in_(ids)),
        delete(events).where(events.c.job_id.in_(ids)),
        delete(job_curves).where(job_curves.c.job_id.in_(ids)),
        delete(jobs).where(jobs.c.id.in_(ids)),
    ):
        connection.execute(statement)
    unused_specs = (specs.c.id <= newest_spec_id, spec_is_unused)
    base_ids = set(connection.scalars(select(specs.c.base_environment).where(*unused_specs)))
    connection.execute(delete(specs).where(*unused_specs))
    environments.erase_unused(connection, base_ids)
    return PrunedBatch(deleted_events + len(expired), deleted_attempts)


def delete_older_than(connection: Connection, table: Table, before: float) -> int:
    """Delete rows whose `at` is before the given time, and return how many were deleted."""
    key_columns = list(table.primary_key)
    expired = select(*key_columns).where(table.c.at < before).limit(5 * BATCH_SIZE)
    return connection.execute(delete(table).where(tuple_(*key_columns).in_(expired))).rowcount


def _rerun_arrays_in_use(connection: Connection, ended_before: float) -> set[int]:
    """Return the arrays that are linked by reruns to a job that has not expired.

    A sweep's tally is worked out from its members and all their reruns, so those expire together.
    """
    is_recent = or_(jobs.c.finished_at.is_(None), jobs.c.finished_at >= ended_before)
    original = specs.c.rerun_of_array
    originals = select(original).where(original.is_not(None))
    reruns = originals.add_columns(jobs.c.array_id, is_recent.label("is_recent"))
    links = connection.execute(reruns.join(jobs, jobs.c.spec_id == specs.c.id).distinct()).all()
    if not links:
        return set()
    recent_members = select(jobs.c.array_id).where(jobs.c.array_id.in_(originals), is_recent)
    in_use = set(connection.scalars(recent_members.distinct()))
    in_use |= {link.rerun_of_array for link in links if link.is_recent}
    # Reruns that form an array can be rerun in their turn.
    pairs = [{link.rerun_of_array, link.array_id} for link in links if link.array_id]
    while linked := [pair for pair in pairs if len(pair & in_use) == 1]:
        in_use.update(*linked)
    return in_use


def _expired_jobs(ended_before: float, kept_arrays: set[int]) -> queries.SelectQuery:
    """Select the old jobs, but none with an open attempt, and none of a live or a kept array.

    The reruns of a kept array's members are kept too.
    """
    live = jobs.alias()
    # "+ 0" makes the database use the index of states, instead of walking every array.
    live_arrays = select(live.c.array_id).where(
        live.c.state.in_(queries.LIVE_STATE_VALUES), live.c.array_id + 0 > 0
    )
    with_open_attempt = select(attempts.c.job_id).where(attempts.c.finished_at.is_(None))
    kept_reruns = select(specs.c.id).where(specs.c.rerun_of_array.in_(kept_arrays))
    return (
        select(jobs.c.id, jobs.c.spec_id)
        .where(or_(jobs.c.array_id.is_(None), jobs.c.array_id.not_in(kept_arrays)))
        .where(jobs.c.spec_id.not_in(kept_reruns))
        .where(jobs.c.finished_at < ended_before, jobs.c.id.not_in(with_open_attempt))
        .where(or_(jobs.c.array_id.is_(None), jobs.c.array_id.not_in(live_arrays.distinct())))
        .order_by(jobs.c.finished_at, jobs.c.id)
    )


def _fetch_attempt_ids(connection: Connection, query: queries.SelectQuery) -> list[AttemptIds]:
    return [AttemptIds(job_id=row.job_id, key=row.key) for row in connection.execute(query)]
