"""What the broker does to spare itself requests once a fleet is large."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpudeck import JobRequest
from gpudeck.models.agent import LogSize
from gpudeck_broker.service import submissions
from tests.support.waiting import until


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


def test_older_agents_are_always_asked_for_the_python_environment(broker, sampled_agents):
    older = sampled_agents[-1]  # a scripted agent lists no features
    older.missing.add("/venv")
    request = JobRequest(cmd=["train"], env={"VIRTUAL_ENV": "/venv"})
    assert f"missing on {older.name}" in broker.client.submit(request).warning


def test_a_dry_run_asks_every_host(broker, sampled_agents):
    sampled_agents[-1].missing.add("/data")
    answer = broker.http.post("/submit", json={"cmd": ["train"], "cwd": "/data", "dry_run": True})
    files = {host["host"]: host["files"] for host in answer.json()["hosts"]}
    assert files == dict.fromkeys("abcde", "ok") | {sampled_agents[-1].name: "missing"}


def start_jobs(broker, count):
    """Return an agent that runs some jobs and reports only when told to, and job 1's key."""
    broker.client.submit_array(JobRequest(cmd=["train"], count=count))
    agent = broker.agent(listen=False)
    until(lambda: agent.report() and len(agent.held) == count)
    return agent, agent.running(1).key


def upload(agent, key, offset, data):
    answer = agent.http.put(f"/agent/v1/log/{key}", params={"offset": offset}, content=data)
    return LogSize.model_validate_json(answer.content)


def test_no_log_is_paused_while_few_jobs_run(broker):
    agent, key = start_jobs(broker, 49)
    assert upload(agent, key, 0, b"one\n") == LogSize(size=4, pause_s=0)


def test_a_reader_gets_what_an_agent_has_held_back_and_ends_the_pauses(broker):
    agent, key = start_jobs(broker, 60)
    assert upload(agent, key, 0, b"one\n").pause_s > 1
    with ThreadPoolExecutor() as pool:
        read = pool.submit(broker.http.get, "/jobs/1/log")
        assert agent.report(wait_s=30).resend == {key: 3}
        assert upload(agent, key, 3, b"\ntwo\n") == LogSize(size=8, pause_s=0)
        assert read.result().content == b"one\ntwo\n"
    assert not agent.report().resend
    assert upload(agent, key, 8, b"three\n").pause_s == 0


@pytest.mark.slow
def test_a_reader_gets_what_is_stored_if_the_agent_is_silent(broker):
    agent, key = start_jobs(broker, 60)
    upload(agent, key, 0, b"one\n")
    assert broker.http.get("/jobs/1/log").content == b"one\n"
    assert [agent.report().resend for _ in range(2)] == [{key: 3}, {}]


def test_the_ranks_of_an_ended_run_form_no_cycle(broker):
    agents = [broker.agent(name, address="127.0.0.1") for name in "ab"]
    job = broker.client.submit(JobRequest(cmd=["train"], nodes=2))
    until(lambda: all(agent.held for agent in agents))
    ranks = list(broker.service.writer.cluster.attempts.values())
    assert [len(rank.peers) for rank in ranks] == [2, 2]
    broker.client.cancel(job.id)
    broker.client.wait(job.id)
    assert [rank.peers for rank in ranks] == [(), ()]
    for rank in (0, 1):
        assert broker.http.get("/jobs/1/log", params={"rank": rank}).is_success
