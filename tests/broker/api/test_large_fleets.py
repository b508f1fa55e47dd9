"""What the broker does to spare itself requests once a fleet is large."""

import pytest

from gpudeck import JobRequest
from gpudeck_broker.service import submissions


@pytest.fixture
def sampled_agents(broker, monkeypatch):
    """Five agents, of which a submit first asks the two that come first."""
    monkeypatch.setattr(submissions, "_HOSTS_PROBED_FIRST", 2)
    agents = {name: broker.agent(name) for name in "abcde"}
    first = submissions._sample(list(agents))
    return [agents.pop(name) for name in first] + list(agents.values())


def test_a_submit_asks_no_more_hosts_if_the_sample_has_its_files(broker, sampled_agents):
    sampled_agents[-1].missing.add("/data")
    assert not broker.client.submit(JobRequest(cmd=["train"], cwd="/data")).warning


def test_a_submit_asks_every_host_if_one_of_the_sample_lacks_its_files(broker, sampled_agents):
    lacking = [sampled_agents[0], sampled_agents[-1]]
    for agent in lacking:
        agent.missing.add("/data")
    job = broker.client.submit(JobRequest(cmd=["train"], cwd="/data"))
    assert ", ".join(sorted(agent.name for agent in lacking)) in job.warning


def test_a_dry_run_asks_every_host(broker, sampled_agents):
    sampled_agents[-1].missing.add("/data")
    answer = broker.http.post("/submit", json={"cmd": ["train"], "cwd": "/data", "dry_run": True})
    files = {host["host"]: host["files"] for host in answer.json()["hosts"]}
    assert files == dict.fromkeys("abcde", "ok") | {sampled_agents[-1].name: "missing"}
