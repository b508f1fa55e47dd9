"""Erasing and deleting what has been kept long enough, a batch at a time."""

from collections.abc import Sequence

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

from gpudeck_broker.store import queries
from gpudeck_broker.store.specs import without_values
from gpudeck_broker.store.tables import (
    HOLDS_LOG,
    HOLDS_SECRETS,
    attempt_samples,
    attempts,
    broker,
    events,
    jobs,
    pruned_jobs,
    specs,
)

BATCH = 1000


def erase_env(connection: Connection, ended_before: float) -> list[int]:
    due = select(specs.c.id, specs.c.env).where(
        text(HOLDS_SECRETS),
        specs.c.unused_before < ended_before,
        ~queries.spec_is_in_use(ended_before),
    )
    found = connection.execute(due.limit(BATCH)).all()
    if found:
        erase = update(specs).filter_by(id=bindparam("spec")).values(env_erased=True)
        connection.execute(erase, [{"spec": id_, "env": without_values(env)} for id_, env in found])
    return sorted(id_ for id_, _ in found)


def logs_to_prune(connection: Connection, ended_before: float) -> list[tuple[int, str]]:
    """A job keeps the logs of all its attempts for as long as that of its last."""
    job_is_old = exists().where(jobs.c.id == attempts.c.job_id, jobs.c.finished_at < ended_before)
    due = select(attempts.c.job_id, attempts.c.key).where(
        text(HOLDS_LOG), attempts.c.finished_at < ended_before, job_is_old
    )
    return [(job_id, key) for job_id, key in connection.execute(due.limit(BATCH))]


def mark_pruned(connection: Connection, keys: Sequence[str]) -> int:
    mark = update(attempts).where(queries.among(attempts.c.key)).values(log_pruned=True)
    return sum(connection.execute(mark, {"values": some}).rowcount for some in queries.chunks(keys))


def prune_jobs(connection: Connection, ended_before: float) -> tuple[int, list[tuple[int, str]]]:
    """How many jobs and events of no job went, and the attempts of those jobs."""
    connection.execute(update(broker).values(queries.next_ids(connection)))
    of_no_job = select(events.c.id).where(events.c.job_id.is_(None), events.c.at < ended_before)
    others = connection.execute(delete(events).where(events.c.id.in_(of_no_job.limit(BATCH))))
    due = connection.execute(_prunable(ended_before).limit(BATCH)).all()
    if not due:
        return others.rowcount, []
    ids = [job.id for job in due]
    theirs = select(attempts.c.job_id, attempts.c.key).where(attempts.c.job_id.in_(ids))
    gone = [(job_id, key) for job_id, key in connection.execute(theirs)]
    remains = select(*(jobs.c[column.name] for column in pruned_jobs.c)).where(jobs.c.id.in_(ids))
    # Also the specs that an edit left behind, which are older than the one that replaced them.
    unused = ~exists().where(jobs.c.spec_id == specs.c.id)
    for statement in (
        insert(pruned_jobs).from_select(pruned_jobs.c.keys(), remains),
        delete(attempt_samples).where(
            attempt_samples.c.key.in_(theirs.with_only_columns(attempts.c.key))
        ),
        delete(attempts).where(attempts.c.job_id.in_(ids)),
        delete(events).where(events.c.job_id.in_(ids)),
        delete(jobs).where(jobs.c.id.in_(ids)),
        delete(specs).where(specs.c.id <= max(job.spec_id for job in due), unused),
    ):
        connection.execute(statement)
    return others.rowcount + len(due), gone


def _prunable(ended_before: float) -> queries.Query:
    live = jobs.alias()
    live_arrays = select(live.c.array_id).where(
        live.c.state.in_(queries.LIVE), live.c.array_id + 0 > 0
    )
    still_open = select(attempts.c.job_id).where(attempts.c.finished_at.is_(None))
    return (
        select(jobs.c.id, jobs.c.spec_id)
        .where(jobs.c.finished_at < ended_before, jobs.c.id.not_in(still_open))
        .where(or_(jobs.c.array_id.is_(None), jobs.c.array_id.not_in(live_arrays.distinct())))
        .order_by(jobs.c.finished_at, jobs.c.id)
    )


def prune_older(connection: Connection, table: Table, before: float) -> int:
    keys = list(table.primary_key)
    due = select(*keys).where(table.c.at < before).limit(5 * BATCH)
    return connection.execute(delete(table).where(tuple_(*keys).in_(due))).rowcount
