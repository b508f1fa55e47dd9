"""A commit fails, and the broker loads its state again under requests that are still open."""

import gc
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from gpudeck import JobRequest, Unreachable
from gpudeck_broker.core.environments import BaseEnvironment
from tests.support.broker import ThreadBroker
from tests.support.postgres import shared_server
from tests.support.waiting import until


def run_sql(broker, sql):
    with closing(sqlite3.connect(broker.home.broker_dir / "gpudeck.db", timeout=60)) as database:
        database.executescript(sql)


def refuse(broker, change):
    run_sql(broker, f"CREATE TRIGGER refuse BEFORE {change} BEGIN SELECT RAISE(ABORT, 'no'); END")


def is_ready(broker):
    return broker.http.get("/readyz").is_success


def fail_a_commit(broker):
    refuse(broker, "INSERT ON tokens")
    with pytest.raises(Unreachable):
        broker.client.create_token("ana")


def test_an_end_that_was_not_stored_is_not_acknowledged(broker):
    agent = broker.agent("a", listen=False, runtimes=["podman"])
    agent.beat()
    job = broker.client.submit(JobRequest(cmd=["train"], image="any"))
    key = agent.report().start[0].key
    agent.report()
    refuse(broker, "UPDATE ON jobs")
    agent.end(key, exit_code=7)
    with pytest.raises(Exception, match="503"):
        agent.report()
    run_sql(broker, "DROP TRIGGER refuse")
    until(lambda: is_ready(broker))
    assert broker.client.job(job.id).state == "running"
    assert agent.report().forget == [key]
    assert broker.client.job(job.id).exit_code == 7


def test_a_submit_that_spans_a_reload_sees_how_its_parent_ended(broker):
    parent = broker.client.submit(JobRequest(cmd=["parent"], hold=True))
    agent, other = (broker.agent(name, listen=False) for name in "ab")
    agent.beat(), other.beat()
    child = JobRequest(cmd=["child"], depends_on=[parent.id])
    with ThreadPoolExecutor() as pool:
        submitting = pool.submit(broker.client.submit, child)
        until(lambda: agent.report(wait_s=1).probes or submitting.done())
        fail_a_commit(broker)
        until(lambda: is_ready(broker))
        broker.client.cancel(parent.id)
    with suppress(Unreachable):
        submitting.result()
    assert {job.state for job in broker.client.jobs().jobs} == {"cancelled"}


def test_a_state_that_cannot_be_loaded_is_said_and_tried_again(broker):
    broker.client.submit(JobRequest(cmd=["train"]))
    run_sql(broker, "UPDATE jobs SET gpu_indices = 'damaged'")
    fail_a_commit(broker)
    until(lambda: "see its log" in broker.http.get("/readyz").text)
    run_sql(broker, "UPDATE jobs SET gpu_indices = NULL")
    until(lambda: is_ready(broker))
    assert broker.client.job(1).state == "queued"
    assert len(broker.take_tracebacks()) == 1


@pytest.mark.slow
def test_a_secret_from_before_a_reload_leaves_memory_on_time(broker):
    def is_in_memory():
        gc.collect()
        bases = (each for each in gc.get_objects() if type(each) is BaseEnvironment)
        return any(secret in base.variables.values() for base in bases)

    secret = "from before the reload" * 30
    broker.configure('[broker]\nkeep_env_s = "1h"')
    broker.client.cancel(broker.client.submit(JobRequest(cmd=["train"], env={"KEY": secret})).id)
    fail_a_commit(broker)
    until(lambda: is_ready(broker))
    assert is_in_memory()
    broker.clock_offset_s += 7200
    until(lambda: not is_in_memory())


def test_old_logs_go_though_the_database_takes_no_write(broker):
    broker.configure('[broker]\nkeep_logs_s = "1h"\nkeep_env_s = "1h"')
    agent = broker.agent()
    job = broker.client.submit(JobRequest(cmd=["train"], env={"KEY": "secret"}))
    agent.finish(job.id, output="a log that fills the disk")
    refuse(broker, "UPDATE ON specs")
    broker.clock_offset_s += 7200
    until(lambda: not list(broker.home.broker_dir.glob("logs/*/*.log")))


@pytest.mark.slow
def test_a_job_that_was_stored_after_a_stall_is_acknowledged(tmp_path):
    with ThreadBroker(tmp_path, db=shared_server().new_database()) as broker:
        stalls = iter([3])
        broker.service.writer.on_pass = lambda _: time.sleep(next(stalls, 0))
        assert broker.http.post("/submit", json={"cmd": ["train"]}).status_code == 200
