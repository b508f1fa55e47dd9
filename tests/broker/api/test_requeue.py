"""Queueing a running job again under its id, as `scontrol requeue` does."""

import pytest

from gpudeck import JobRequest, Refused
from tests.support.waiting import until


def submit(client, **fields):
    return client.submit(JobRequest(cmd=["train"], **fields)).id


@pytest.mark.parametrize(
    "end",
    [
        {"exit_code": 0},
        {"exit_code": 255},
        {"exit_code": 143, "reason": "signal", "stopped": True},
        {"exit_code": 143, "reason": "wall_timeout"},
    ],
)
def test_the_job_runs_again_however_it_ends_and_through_a_restart(broker, end):
    agent, ana = broker.agent(), broker.client_as("ana")
    agent.obeys_stops = False
    job_id = submit(ana)
    key = agent.running(job_id).key
    assert ana.requeue(job_id).stopping == ana.requeue(job_id).stopping == "requeued"
    broker.restart()
    agent.end(key, **end)
    agent.finish(job_id)
    assert [each.termination_reason for each in ana.attempts(job_id)] == ["requeued", None]
    assert ana.job(job_id).state == "completed"


def test_the_job_goes_behind_those_that_wait(broker):
    agent = broker.agent(cpus=1)
    first, second = submit(broker.client), submit(broker.client)
    agent.running(first)
    broker.client.requeue(first)
    until(lambda: len(agent.assignments) == 2)
    assert agent.assignments[1].job_id == second
    assert broker.client.attempts(first)[0].termination_detail.startswith("Requeued by ")


def test_a_cancel_wins_and_other_refusals_name_their_cause(broker):
    agent, ana = broker.agent(), broker.client_as("ana")
    agent.obeys_stops = False
    job_id, once, held = submit(ana), submit(ana, requeue=False), submit(ana, hold=True)
    agent.running(once)
    agent.running(job_id)
    with pytest.raises(Refused, match="ana"):
        broker.client_as("bo").requeue(job_id)
    ana.requeue(job_id)
    ana.cancel(job_id)
    for refused, why in ((once, "no-requeue"), (held, "in the queue"), (job_id, "stopping")):
        with pytest.raises(Refused, match=why):
            ana.requeue(refused)
    agent.finish(job_id)
    assert ana.job(job_id).state.is_final


def test_a_bulk_requeue_skips_queued_jobs_and_those_of_other_people(broker):
    agent, ana = broker.agent(), broker.client_as("ana")
    own, other = submit(ana), submit(broker.client_as("bo"))
    held = submit(ana, hold=True)
    agent.running(own), agent.running(other)
    outcome = ana.bulk("requeue", [f"{own}-{held}"])
    assert outcome.job_ids == [own]
    assert [skip.job_id for skip in outcome.skipped] == [other, held]
