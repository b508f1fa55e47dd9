import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from gpudeck.errors import GpudeckError
from gpudeck_broker.store import Database, StoreUnavailable
from tests.support.postgres import execute, shared_server
from tests.support.records import adding, ids, job
from tests.support.waiting import until

LEADER = """
import os, signal, sys
from gpudeck_broker.store import Database, StoreUnavailable
from tests.support.records import adding, job

def freeze():
    print("frozen", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)

class Freezing(list):
    def __iter__(self):
        yield from super().__iter__()
        freeze()

db = Database(sys.argv[1])
assert db.lead()
db.commit(adding(job(1)))
try:
    if sys.argv[2] == "idle":
        freeze()
        db.commit(adding(job(2)))
    else:
        rows = Freezing([(f"{n:01000}",) for n in range(200)])
        with db._writer.transaction() as connection:
            connection.exec_driver_sql("UPDATE jobs SET detail = %s", rows)
except StoreUnavailable:
    print("refused", db.lead())
"""


@contextmanager
def frozen_leader(url, when):
    command = [sys.executable, "-c", LEADER, url, when]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "frozen\n"
            yield process
        finally:
            process.kill()


def test_one_broker_leads_until_it_closes(url, connect):
    first, second = connect(url), connect(url, lead=False)
    assert (first.lead(), second.lead()) == (True, False)
    with pytest.raises(StoreUnavailable):
        second.commit(adding(job(1)))
    first.commit(adding(job(2)))
    first.close()
    until(second.lead)
    assert ids(second.load().jobs) == [2]


@pytest.mark.slow
@pytest.mark.parametrize("when", ["idle", "in a batch"])
def test_a_frozen_leader_is_replaced_and_changes_nothing_on_waking(postgres_url, connect, when):
    # On another database, an idle leader's heartbeats must hold off an equally eager standby.
    quiet_url = shared_server().new_database()
    quiet, rival = connect(quiet_url), connect(quiet_url, lead=False)
    with frozen_leader(postgres_url, when) as leader:
        standby = connect(postgres_url, lead=False)
        until(lambda: rival.lead() or standby.lead())
        leader.send_signal(signal.SIGCONT)
        assert leader.stdout.read() == "refused False\n"
    assert [(found.id, found.detail) for found in standby.load().jobs] == [(1, None)]
    quiet.ping()


def test_a_leader_separated_from_its_lock_cannot_write(postgres_url, connect):
    first = connect(postgres_url)
    with first._writer.transaction() as connection:
        connection.exec_driver_sql("SELECT pg_advisory_unlock_all()")
    second = connect(postgres_url)
    for write in (lambda: first.commit(adding(job(1))), lambda: first.prune_jobs(1), first.ping):
        with pytest.raises(StoreUnavailable, match="Another broker has taken over"):
            write()
    assert not first.lead()
    assert second.load().jobs == []


def test_an_outage_is_reported_and_the_broker_recovers(postgres_url, connect):
    db = connect(postgres_url.replace("@", ":hunter2@"))
    db.commit(adding(job(1)))
    assert db.history.job(1)
    shared_server().crash()
    try:
        for use in (lambda: db.commit(adding(job(2))), db.ping, db.load, db.history.state_counts):
            with pytest.raises(StoreUnavailable, match=postgres_url):
                use()
        with pytest.raises(StoreUnavailable, match="Connection refused") as failure:
            db.lead()
        assert "hunter2" not in str(failure.value)
    finally:
        shared_server().start()
    assert db.history.job(1)
    with pytest.raises(StoreUnavailable):
        db.ping()
    assert db.lead()
    db.commit(adding(job(2)))
    assert ids(db.load().jobs) == [1, 2]


def test_commits_wait_for_the_disk_whatever_the_servers_default(postgres_url, connect):
    name = postgres_url.rpartition("/")[2]
    execute(postgres_url, f"ALTER DATABASE {name} SET synchronous_commit = off")
    with connect(postgres_url)._writer.transaction() as connection:
        assert connection.exec_driver_sql("SHOW synchronous_commit").scalar() == "on"


def test_a_database_that_cannot_hold_all_text_is_refused():
    url = shared_server().new_database("ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(GpudeckError, match="stores text as LATIN1"):
        Database(url).lead()
