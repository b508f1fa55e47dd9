"""A job that asks for a token can act as its owner, as a user, for as long as it runs."""

import pytest

from gpudeck import JobRequest, Refused
from tests.support.waiting import until

WITH_TOKEN = JobRequest(cmd=["driver"], job_token=True)


@pytest.fixture
def agent(broker):
    return broker.agent(features=["job_token"])


def token_of(agent, job):
    return agent.running(job.id).env.get("GPUDECK_TOKEN")


def status_of(broker, token):
    return broker.http_with(token).get("/whoami").status_code


def test_a_job_acts_as_its_owner_until_it_ends(broker, agent):
    ana = broker.client_with(broker.client.create_token("ana", account="asmith").secret)
    other = broker.client_as("bo").submit(JobRequest(cmd=["train"]))
    job = ana.submit(WITH_TOKEN)
    token = token_of(agent, job)
    assert token_of(agent, other) is None
    ana.edit(job.id, name="renamed")
    broker.restart()

    inside = broker.client_with(token)
    caller = inside.whoami()
    assert (caller.name, caller.role) == ("ana", "user")
    child = inside.submit(JobRequest(cmd=["train"]))
    assert (child.owner, agent.running(child.id).account) == ("ana", "asmith")
    assert inside.events(job_id=child.id)[0].payload["by_job"] == job.id
    with pytest.raises(Refused, match="belongs to bo"):
        inside.cancel(other.id)
    assert status_of(broker, token[:-1] + ("0" if token[-1] != "0" else "1")) == 401
    agent.finish(job.id)
    assert status_of(broker, token) == 401


def test_an_admins_job_gets_only_a_users_rights(broker, agent):
    broker.configure("[limits]\nmax_priority = 0")
    for admin in (broker.client, broker.client_as("boss", "admin")):
        inside = broker.client_with(token_of(agent, admin.submit(WITH_TOKEN)))
        assert (inside.whoami().name, inside.whoami().role) == (admin.whoami().name, "user")
        with pytest.raises(Refused, match="an admin"):
            inside.create_token("more")
        with pytest.raises(Refused, match="max_priority"):
            inside.submit(JobRequest(cmd=["train"], priority_delta=1))
        with pytest.raises(Refused, match="job's token"):
            inside.set_notify_target(None)


def test_it_ends_with_its_owners_token_even_for_a_job_that_starts_later(broker, agent):
    cy = broker.client_as("cy")
    token = token_of(agent, cy.submit(WITH_TOKEN))
    child = broker.client_with(token).submit(WITH_TOKEN.model_copy(update={"hold": True}))
    broker.client.revoke_token("cy")
    broker.client.edit(child.id, hold=False)
    assert status_of(broker, token) == status_of(broker, token_of(agent, child)) == 401
    broker.client_as("cy")
    assert status_of(broker, token) == 401


def test_each_attempt_has_a_token_of_its_own(broker, agent):
    job = broker.client.submit(WITH_TOKEN)
    first = token_of(agent, job)
    broker.client.preempt(job.id)
    until(lambda: len(agent.assignments) == 2)
    assert (status_of(broker, first), status_of(broker, token_of(agent, job))) == (401, 200)


def test_it_is_not_stored_shown_or_passed_on(broker, agent):
    token = token_of(agent, broker.client.submit(WITH_TOKEN))
    inside = broker.client_with(token)
    env = {"GPUDECK_TOKEN": token, "HEADER": f"Bearer {token}", "KEPT": "1"}
    child = agent.running(inside.submit(JobRequest(cmd=["train"], env=env)).id)
    assert child.env == {"KEPT": "1"}
    with pytest.raises(Refused, match="contains this job's token"):
        inside.submit(JobRequest(cmd=["train", f"--token={token}"]))
    shown = [broker.http.get(path).text for path in ("/jobs", "/events", "/jobs/1/attempts")]
    assert token not in "".join(shown)
    broker.stop()
    stored = b"".join(file.read_bytes() for file in broker.home.broker_dir.glob("gpudeck.db*"))
    assert token.encode() not in stored


def test_an_older_agent_is_passed_over_with_the_reason(broker):
    broker.agent("old", features=[])
    [verdict] = broker.client.preflight(WITH_TOKEN).hosts
    assert verdict.verdict == "never"
    assert "too old for job_token" in verdict.summary
