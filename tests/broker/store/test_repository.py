import dataclasses
from contextlib import closing

import pytest
from sqlalchemy import Engine, select
from sqlalchemy import event as sql_event

from gpudeck.errors import GpudeckError
from gpudeck.models.history import Sample
from gpudeck.models.state import State
from gpudeck_broker.core.cluster import Changes, StoredState
from gpudeck_broker.core.model import (
    Adjustments,
    Attempt,
    IdempotencyRecord,
    Job,
    Task,
    Token,
    Worker,
)
from gpudeck_broker.store import Database, EventFilter, StoreUnavailable, mapping, tables
from gpudeck_broker.store.backends import create_backend
from tests.support.records import (
    SPECIAL_TEXT,
    adding,
    array,
    attempt,
    changing,
    contents,
    event,
    full_attempt,
    full_job,
    idempotency_record,
    ids,
    job,
    spec,
    token,
    worker,
)


@pytest.mark.parametrize(
    ("model", "table", "fields_without_column"),
    [
        (Job, tables.jobs, {"spec", "live"}),
        (
            Attempt,
            tables.attempts,
            {
                "job",
                "task",
                "offered",
                "accepts",
                "usage",
                "usage_at",
                "activity",
                "peers",
                "ready_port",
                "is_about_to_end",
                "is_idle",
            },
        ),
        (Task, tables.attempts, set()),
        (
            Worker,
            tables.workers,
            {
                "state",
                "attempts",
                "unknown_attempts",
                "has_unreported_attempts",
                "is_suspect",
                "bookings",
                "dismissed_faults",
                "busy_outsiders",
                "warnings",
            },
        ),
        (Token, tables.tokens, set()),
        (IdempotencyRecord, tables.receipts, set()),
    ],
)
def test_each_field_of_the_core_has_a_column_or_is_known_not_to(
    model, table, fields_without_column
):
    fields = {field.name for field in dataclasses.fields(model)}
    assert fields - set(table.c.keys()) == fields_without_column


def test_a_new_database_is_empty(db):
    assert contents(db.load()) == contents(StoredState())


def test_every_field_survives_a_restart(db, url, connect):
    made, host = full_job(), worker("a")
    run = full_attempt(made)
    adas_token = token("ada", digest="ab" * 32, created_at=8.5)
    submit = idempotency_record(
        SPECIAL_TEXT, at=9.5, owner=SPECIAL_TEXT, first_job_id=made.id, warnings=(SPECIAL_TEXT,)
    )
    logged = event(
        2**42, source="worker", job_id=made.id, project=SPECIAL_TEXT, payload={"a": [SPECIAL_TEXT]}
    )
    changes = adding(made, run, logged)
    changes.workers = {"a": host}
    changes.tokens = {"ada": adas_token}
    changes.idempotency_records = [submit]
    db.commit(changes)
    db.close()

    again = connect(url)
    stored = again.load()
    found = [*stored.jobs, *stored.open_attempts, *stored.workers, *stored.tokens]
    assert contents(found) == contents([made, run, host, adas_token])
    assert stored.open_attempts[0].job is stored.jobs[0]
    next_ids = stored.next_job_id, stored.next_spec_id, stored.next_event_id
    assert next_ids == (made.id + 1, made.spec.id + 1, logged.id + 1)
    assert again.history.idempotency_records_since(9.5) == [submit]
    assert again.history.events(EventFilter(), 10) == [logged]


def test_changes_replace_and_delete(db):
    made = job(1)
    run = attempt(made)
    changes = adding(made, run)
    changes.workers = {"a": worker("a"), "b": worker("b")}
    changes.tokens = {"old": token("old", digest="1"), "new": token("new", digest="2")}
    db.commit(changes)

    made.spec, made.state, made.finished_at = spec(2, project="Edited"), State.FAILED, 9.0
    run.state, run.finished_at, run.exit_code = State.FAILED, 9.0, 3
    tokens = {"old": None, "new": token("new", role="admin", digest="3", created_at=2)}
    changes = Changes(specs=[made.spec], jobs={1: made}, attempts={run.key: run}, tokens=tokens)
    changes.workers = {"a": None}
    db.commit(changes)

    stored = db.load()
    assert (stored.jobs, stored.open_attempts) == ([], [])
    assert contents(stored.recent_jobs + stored.recent_attempts) == contents([made, run])
    assert [host.host for host in stored.workers] == ["b"]
    assert stored.tokens == [tokens["new"]]
    assert stored.state_counts == {State.FAILED: 1}


def test_array_members_that_differ_keep_their_differences(db):
    members = array(1, 9) + array(10, 3)
    members[2].held = True
    members[5].array_index = 77
    db.commit(adding(*members))
    assert contents(db.load().jobs) == contents(members)

    changed = [members[i] for i in (0, 1, 3, 4, 8, 9)]
    for member in changed:
        member.warning = "mind the gap"
    members[4].retries = 2
    db.commit(changing(*changed))
    stored = db.load()
    assert contents(stored.jobs) == contents(members)
    assert stored.jobs[0].spec is stored.jobs[8].spec
    assert [(a.id, a.size) for a in stored.arrays] == [(1, 9), (10, 3)]


def test_a_failed_commit_leaves_nothing_and_quotes_nothing(db):
    db.commit(adding(job(1), event(1)))
    with pytest.raises(StoreUnavailable) as failure:
        db.commit(adding(job(2, env={"KEY": "hunter2"}), event(1, payload={"a": "hunter2"})))
    assert "hunter2" not in str(failure.value)
    db.commit(adding(job(3)))
    assert ids(db.load().jobs) == [1, 3]


def test_text_that_no_database_takes_does_not_fail_a_commit(db):
    made = job(1, ended=2.0)
    made.detail = "a\0b\ud800c"
    made.spec.request.cmd = [made.detail]
    db.commit(adding(made, attempt(made, detail=made.detail), event(1, payload={"a": made.detail})))
    assert db.history.job(1).detail == "a\ufffdb\ufffdc"
    assert db.history.job(1).spec.request.cmd == [made.detail]


def test_a_submit_is_three_statements_and_rows_whatever_its_size(sqlite_url, connect):
    db, rows = connect(sqlite_url), []

    def count(connection, cursor, statement, parameters, context, many):
        rows.append(len(parameters) if many else 1)

    sql_event.listen(Engine, "before_cursor_execute", count)
    try:
        db.commit(adding(job(1), event(1)))
        db.commit(adding(*array(2, 500), event(2)))
    finally:
        sql_event.remove(Engine, "before_cursor_execute", count)
    assert rows == [1] * 6


@pytest.mark.parametrize("typed", ["", "jobs.db", "sqlite://", "mysql://a:hunter2@b/c", "a://b:c"])
def test_a_bad_url_is_refused_with_the_accepted_forms(typed):
    with pytest.raises(GpudeckError, match="give sqlite:///PATH or postgresql://"):
        Database(typed)


def test_an_attempt_that_was_taken_back_leaves_no_row(db):
    queued = job(1)
    first, second = attempt(queued, host="a"), attempt(queued, host="b")
    second.key += "b"
    db.commit(adding(queued, first))
    first.state, first.finished_at = State.QUEUED, 2.0
    db.commit(Changes(attempts={first.key: first}, new_attempts={second.key: second}))
    assert [(kept.number, kept.task.host) for kept in db.history.attempts(1)] == [(0, "b")]


def test_the_hosts_that_a_job_failed_on_are_kept_in_order(db):
    queued = job(1)
    queued.adjustments = Adjustments(failed_on=("b", "a"), resume_on="a", files_only=True)
    db.commit(adding(queued))
    assert db.history.job(1).adjustments == queued.adjustments


def test_rows_are_read_by_column_name_whatever_their_order(db, url):
    made = full_job()
    run = full_attempt(made)
    db.commit(adding(made, run))
    with closing(create_backend(url)) as backend, backend.snapshot() as connection:

        def reversed_columns(table):
            return connection.execute(select(*reversed(list(table.c)))).all()

        specs = {found.id: found for found in mapping.read_specs(reversed_columns(tables.specs))}
        jobs = mapping.read_jobs(reversed_columns(tables.jobs), specs)
        attempts = mapping.read_attempts(reversed_columns(tables.attempts), {made.id: jobs[0]})
    assert contents([*jobs, *attempts]) == contents([made, run])


def test_a_sample_stores_every_field_and_a_series_keeps_its_released_order():
    assert set(mapping.SAMPLE_FIELDS) == set(Sample.model_fields)
    sample = Sample(at=1, cpu_percent=2, ram_gb=3, vram_gb=4, gpu_percent=5, cache_gb=6)
    assert mapping.read_sample_series("[[1,2,3,4,5,6]]") == [sample]
