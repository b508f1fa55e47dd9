import json
import sqlite3
import stat
import threading
from contextlib import closing

import pytest

from gpudeck.errors import GpudeckError
from gpudeck.models.history import Sample
from gpudeck.models.state import State
from gpudeck_broker.core.curves import Curve
from gpudeck_broker.core.model import BookedCards, Booking
from gpudeck_broker.store import BlobStore, LogFiles, tables
from gpudeck_broker.store.backends import create_backend
from gpudeck_broker.store.backup import back_up, move, restore
from gpudeck_broker.store.outside_use import OutsideUse
from tests.support.postgres import shared_server
from tests.support.records import (
    adding,
    array,
    attempt,
    event,
    full_job,
    idempotency_record,
    ids,
    job,
    token,
    worker,
)


def fill(db, data):
    """Put a row in every table and a file in each folder, and return the blob's digest."""
    done = job(2, ended=50.0, env={"KEY": "tab\there \\N\n", "LARGE": "x" * 1000})
    changes = adding(job(1, ended=2.0), done, attempt(done), *array(3, 3), full_job(), event(1))
    changes.events[0].at = 60
    changes.workers, changes.tokens = {"a": worker("a")}, {"t": token("t")}
    changes.idempotency_records = [idempotency_record("k", at=1, first_job_id=2)]
    place = BookedCards("a", ("GPU-0",), (0,))
    changes.bookings = {
        1: Booking(1, "booking", "ana", None, (place,), 70.0, 80.0, "ü", 1.0, "ana")
    }
    db.commit(changes)
    db.save_samples({"2.0.n": [Sample(at=1, ram_gb=2)]}, {"a": [Sample(at=0.1 + 0.2)]})
    db.save_curves({done: {"loss": Curve([(1, 0.5, 9.0), (2, None, 9.5)])}})
    db.save_outside_use([OutsideUse(at=1.0, host="a", account="a", until=1.0)])
    db.prune_jobs(10)
    LogFiles(data / "logs").write("2.0.n", 0, b"output")
    return BlobStore(data / "blobs").put(b"staged")


def rows_of(url):
    with closing(create_backend(url)) as backend, backend.snapshot() as connection:
        found = {
            name: connection.execute(table.select().order_by(*table.primary_key)).all()
            for name, table in tables.METADATA.tables.items()
        }
    # Every new leader raises the epoch.
    found["broker"] = [row._asdict() | {"epoch": None} for row in found["broker"]]
    return found


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def backup(sqlite_url, connect, data, tmp_path):
    with closing(connect(sqlite_url)) as db:
        fill(db, data)
    back_up(sqlite_url, data, tmp_path / "backup")
    return tmp_path / "backup"


@pytest.fixture(params=["sqlite", "postgres"])
def new_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/new/gpudeck.db"
    return shared_server().new_database()


def test_a_restored_backup_has_every_row_and_file(db, url, new_url, data, tmp_path, connect):
    digest, folder, new = fill(db, data), tmp_path / "a?b #c/backup", tmp_path / "new"
    assert back_up(url, data, folder).jobs.total() == 5
    assert restore(folder, new_url, new).files == 2

    assert all(rows_of(url).values())
    expected = rows_of(url)
    next_job_id = expected["broker"][0]["next_job_id"] = db.load().next_job_id + 1_000_000
    assert rows_of(new_url) == expected
    assert LogFiles(new / "logs").read("2.0.n", 0, 99) == b"output"
    assert BlobStore(new / "blobs").path(digest).read_bytes() == b"staged"
    assert connect(new_url).load().next_job_id == next_job_id
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]}
    assert modes == {0o600, 0o700}


def test_a_backup_beside_a_busy_writer_is_consistent(db, url, data, tmp_path):
    done = threading.Event()

    def write():
        number = 1
        while not done.wait(0.002):
            number += 1
            db.commit(adding(job(number), event(number)))

    db.commit(adding(job(1), event(1)))
    writer = threading.Thread(target=write)
    writer.start()
    try:
        back_up(url, data, tmp_path / "backup")
    finally:
        done.set()
        writer.join()
    found = rows_of(f"sqlite:///{tmp_path}/backup/gpudeck.db")
    assert ids(found["jobs"]) == ids(found["events"]) == ids(found["specs"]) != []


def test_a_backup_replaces_nothing(backup, sqlite_url, data):
    for taken in (backup, backup / "backup.json"):
        with pytest.raises(GpudeckError, match="already exists"):
            back_up(sqlite_url, data, taken)


def test_a_backup_that_fails_leaves_no_folder(sqlite_url, data, tmp_path):
    with pytest.raises(GpudeckError, match=r"no database at .* on the broker's host"):
        back_up(sqlite_url, data, tmp_path / "out/backup")
    (tmp_path / "junk").write_text("not a database, whatever its name" * 99)
    with pytest.raises(GpudeckError, match="junk: file is not a database"):
        back_up(f"sqlite:///{tmp_path}/junk", data, tmp_path / "out/backup")
    assert list(tmp_path.glob("out/*")) == []


def test_a_restore_takes_an_unused_database_but_no_other(backup, new_url, connect, data):
    idle = connect(new_url)
    with pytest.raises(GpudeckError, match="A broker is using"):
        restore(backup, new_url, data)
    idle.close()
    restore(backup, new_url, data, hold=True)
    before = rows_of(new_url)
    assert {row.held for row in before["jobs"] if row.state == State.QUEUED} == {True}
    with pytest.raises(GpudeckError, match="already holds jobs"):
        restore(backup, new_url, data)
    assert rows_of(new_url) == before


def test_a_restore_keeps_a_log_that_has_grown_since(backup, data, tmp_path):
    logs = LogFiles(data / "logs")
    logs.write("2.0.n", 6, b" and more")
    restore(backup, f"sqlite:///{tmp_path}/new.db", data)
    assert logs.read("2.0.n", 0, 99) == b"output and more"


def test_a_damaged_backup_restores_nothing(backup, new_url, data, connect):
    path = backup / "gpudeck.db"
    path.write_bytes(path.read_bytes()[:-8192])
    with pytest.raises(GpudeckError, match=r"backup/gpudeck\.db: .*malformed"):
        restore(backup, new_url, data)
    assert connect(new_url).load().jobs == []


def test_only_a_backup_of_a_known_format_is_restored(backup, data, tmp_path):
    url = f"sqlite:///{tmp_path}/new.db"
    with pytest.raises(GpudeckError, match="is not a backup"):
        restore(data, url, data)
    with closing(sqlite3.connect(backup / "gpudeck.db", isolation_level=None)) as connection:
        connection.execute("UPDATE gpudeck_version SET version_num = '9999'")
    with pytest.raises(GpudeckError, match="newer gpudeck"):
        restore(backup, url, data)
    (backup / "backup.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(GpudeckError, match="made by a newer gpudeck"):
        restore(backup, url, data)


def test_a_move_is_whole_and_retires_the_old_file(sqlite_url, postgres_url, connect, data):
    old, shared = connect(sqlite_url), data.with_name("shared")
    fill(old, data)
    with pytest.raises(GpudeckError, match="A broker is using"):
        move(sqlite_url, data, postgres_url, shared)
    old.close()

    move(sqlite_url, data, postgres_url, shared)
    assert rows_of(postgres_url) == rows_of(sqlite_url)
    assert LogFiles(shared / "logs").size("2.0.n") == 6
    assert connect(postgres_url).history.final_states([1]) == {1: State.COMPLETED}
    with pytest.raises(GpudeckError, match=f"has moved to {postgres_url}"):
        connect(sqlite_url)
    with pytest.raises(GpudeckError, match="has moved"):
        back_up(sqlite_url, data, data.with_name("stale"))


def test_a_move_that_fails_leaves_the_old_broker_usable(sqlite_url, postgres_url, connect, data):
    with closing(connect(sqlite_url)) as old:
        fill(old, data)
    with pytest.raises(GpudeckError, match="does not exist"):
        move(sqlite_url, data, f"{postgres_url}_typo", data)
    assert len(connect(sqlite_url).load().jobs) == 4
