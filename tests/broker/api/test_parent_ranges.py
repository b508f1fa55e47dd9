"""Jobs that depend on a long range of jobs, of which some have ended."""

import asyncio

import pytest

from gpudeck import JobRequest, Refused
from gpudeck_broker.service import submissions


@pytest.fixture
def client(broker):
    broker.client.submit_array(JobRequest(cmd=["parent"], count=400, hold=True))
    return broker.client


def test_ended_parents_are_judged_by_the_field_that_names_them(client):
    def submit(**fields):
        return client.submit(JobRequest(cmd=["child"], **fields))

    client.bulk("cancel", ["51-350"])
    assert submit(after_end=["1-400"]).wait_reason == "waits for job 1, job 2, job 3 and 97 more"
    assert submit(after_failure=["51-350"], depends_on=["351-400"]).state == "queued"
    child = submit(after_end=["1-199"], depends_on=["200-400"])
    assert child.termination_detail == "The job depends on job 200, which was cancelled."
    with pytest.raises(Refused, match=r"depends on 404, 405, .* no such job"):
        submit(after_end=["1-900"])


def test_a_parent_that_fails_between_the_lookup_and_the_write_is_noticed(client, monkeypatch):
    async def enqueue_after_a_cancel(*arguments):
        await asyncio.to_thread(client.cancel, 300)
        return await enqueue(*arguments)

    enqueue = submissions.enqueue
    monkeypatch.setattr(submissions, "enqueue", enqueue_after_a_cancel)
    child = client.submit(JobRequest(cmd=["child"], depends_on=["1-400"]))
    assert child.termination_detail == "The job depends on job 300, which was cancelled."
