"""Arrays that were queued when every `{key}` was replaced as plain text."""

import sqlite3
from contextlib import closing

import pytest

from gpudeck import JobRequest

LINE = "train {flags} ${i}"
PLAIN = "train -a -b $0"
QUOTED = "train '-a -b' ${i}"


@pytest.fixture
def queued(broker):
    """Job 1 as the first release stored it, and job 2 as it is stored today."""
    sweep = [{"key": "flags", "values": ["-a -b"]}]
    for _ in range(2):
        broker.client.submit_array(JobRequest(cmd=["bash", "-c", LINE], sweep=sweep))
    broker.stop()
    [path] = broker.home.broker_dir.rglob("*.db")
    with closing(sqlite3.connect(path)) as db, db:
        without_key = "json_remove(details, '$.plain_placeholders')"
        db.execute(f"UPDATE specs SET details = {without_key} WHERE id = 1")
    broker.start()


def lines_run(broker, *job_ids):
    agent = broker.agent()
    lines = [agent.running(job_id).cmd[2] for job_id in job_ids]
    assert lines == [broker.client.job(job_id).cmd[2] for job_id in job_ids]
    return lines


def test_a_queued_array_keeps_its_meaning(broker, queued):
    assert lines_run(broker, 1, 2) == [PLAIN, QUOTED]


def test_the_meaning_lasts_through_edits_reruns_and_restarts(broker, queued):
    broker.client.edit(1, priority_delta=1)
    broker.client.rerun(1, cpus=2)
    broker.client.bulk("rerun", [1, 2])
    broker.restart()
    assert lines_run(broker, 1, 3, 4, 5) == [PLAIN, PLAIN, PLAIN, QUOTED]


def test_a_new_command_is_read_by_todays_rules(broker, queued):
    broker.client.rerun(1, cmd=["sh", "-c", LINE])
    broker.client.edit(1, cmd=["sh", "-c", LINE])
    assert lines_run(broker, 1, 3) == [QUOTED, QUOTED]
