import dataclasses

import pytest
from sqlalchemy import Engine
from sqlalchemy import event as sql_event

from gpudeck.errors import GpudeckError
from gpudeck.models.state import State
from gpudeck_broker.core.cluster import Changes, StoredState
from gpudeck_broker.core.model import Attempt, Job, Receipt, Task, Token, Worker
from gpudeck_broker.store import Database, EventFilter, StoreUnavailable, tables
from tests.support.records import (
    ODD,
    adding,
    array,
    attempt,
    changing,
    event,
    full_attempt,
    full_job,
    ids,
    job,
    plain,
    spec,
    worker,
)


@pytest.mark.parametrize(
    ("model", "table", "kept_otherwise"),
    [
        (Job, tables.jobs, {"spec", "live"}),
        (Attempt, tables.attempts, {"job", "task", "offered", "accepts", "usage", "usage_at"}),
        (Task, tables.attempts, {"rank"}),
        (
            Worker,
            tables.workers,
            {"state", "attempts", "unknown_attempts", "unaccounted", "is_suspect", "warnings"},
        ),
        (Token, tables.tokens, set()),
        (Receipt, tables.receipts, set()),
    ],
)
def test_each_field_of_the_core_has_a_column_or_is_known_not_to(model, table, kept_otherwise):
    fields = {field.name for field in dataclasses.fields(model)}
    assert fields - set(table.c.keys()) == kept_otherwise


def test_a_new_database_is_empty(db):
    assert plain(db.load()) == plain(StoredState())


def test_every_field_survives_a_restart(db, url, connect):
    made, host, token = full_job(), worker("a"), Token("ada", "user", "ab" * 32, 8.5)
    run, receipt = full_attempt(made), Receipt(ODD, ODD, "f", made.id, 9.5, (ODD,))
    told = event(2**42, source="worker", job_id=made.id, project=ODD, payload={"a": [ODD]})
    changes = adding(made, run, told)
    changes.workers, changes.tokens, changes.receipts = {"a": host}, {"ada": token}, [receipt]
    db.commit(changes)
    db.close()

    again = connect(url)
    stored = again.load()
    found = [*stored.jobs, *stored.open_attempts, *stored.workers, *stored.tokens]
    assert plain(found) == plain([made, run, host, token])
    assert stored.open_attempts[0].job is stored.jobs[0]
    next_ids = stored.next_job_id, stored.next_spec_id, stored.next_event_id
    assert next_ids == (made.id + 1, made.spec.id + 1, told.id + 1)
    assert again.history.receipts_since(9.5) == [receipt]
    assert again.history.events(EventFilter(), 10) == [told]


def test_changes_replace_and_delete(db):
    made = job(1)
    run = attempt(made)
    changes = adding(made, run)
    changes.workers = {"a": worker("a"), "b": worker("b")}
    changes.tokens = {"old": Token("old", "user", "1", 1), "new": Token("new", "user", "2", 1)}
    db.commit(changes)

    made.spec, made.state, made.finished_at = spec(2, project="Edited"), State.FAILED, 9.0
    run.state, run.finished_at, run.exit_code = State.FAILED, 9.0, 3
    tokens = {"old": None, "new": Token("new", "admin", "3", 2)}
    changes = Changes([made.spec], jobs={1: made}, attempts={run.key: run}, tokens=tokens)
    changes.workers = {"a": None}
    db.commit(changes)

    stored = db.load()
    assert (stored.jobs, stored.open_attempts) == ([], [])
    assert plain(stored.recent_jobs + stored.recent_attempts) == plain([made, run])
    assert [host.host for host in stored.workers] == ["b"]
    assert stored.tokens == [tokens["new"]]
    assert stored.state_counts == {State.FAILED: 1}


def test_members_that_differ_keep_their_differences(db):
    members = array(1, 9) + array(10, 3)
    members[2].held = True
    members[5].array_index = 77
    db.commit(adding(*members))
    assert plain(db.load().jobs) == plain(members)

    changed = [members[i] for i in (0, 1, 3, 4, 8, 9)]
    for member in changed:
        member.warning = "mind the gap"
    members[4].retries = 2
    db.commit(changing(*changed))
    stored = db.load()
    assert plain(stored.jobs) == plain(members)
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
def test_a_bad_url_is_refused_with_the_right_forms(typed):
    with pytest.raises(GpudeckError, match="give sqlite:///PATH or postgresql://"):
        Database(typed)
