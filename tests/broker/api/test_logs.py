"""Reading a log: by range, by chunk, as rendered lines and as events."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpudeck import JobRequest
from tests.support.waiting import until


@pytest.fixture
def agent(broker):
    agent = broker.agent()
    broker.client.submit(JobRequest(cmd=["train"], max_retries=1))
    return agent


def test_ranges(broker, agent):
    agent.write(1, b"0123456789")
    answers = {
        "bytes=2-4": (206, b"234", "bytes 2-4/10"),
        "bytes=7-": (206, b"789", "bytes 7-9/10"),
        "bytes=-2": (206, b"89", "bytes 8-9/10"),
        "bytes=8-99": (206, b"89", "bytes 8-9/10"),
        "bytes=0-1,4-5": (200, b"0123456789", None),
    }
    for asked, answer in answers.items():
        response = broker.http.get("/jobs/1/log", headers={"Range": asked})
        assert (
            response.status_code,
            response.content,
            response.headers.get("Content-Range"),
        ) == answer
    assert broker.http.get("/jobs/1/log", headers={"Range": "bytes=10-"}).status_code == 416


def test_a_large_log_comes_back_exactly(broker, agent):
    data = bytes(range(256)) * 40_000
    agent.finish(1, output=data)
    broker.restart()
    assert broker.http.get("/jobs/1/log").content == data
    assert b"".join(broker.client.follow(1)) == data
    assert broker.client.read_log(1, offset=-3).data == data[-3:]


def test_a_follower_is_woken_by_new_bytes(broker, agent):
    agent.running(1)
    with ThreadPoolExecutor() as pool:
        chunk = pool.submit(broker.client.read_log, 1, wait_s=60)
        agent.write(1, "news")
        assert chunk.result(30).data == b"news"


def test_each_attempt_has_its_own_log(broker, agent):
    agent.finish(1, 1, "first")
    agent.finish(1, 0, "second")
    logs = [broker.http.get(f"/jobs/1/log?attempt={n}") for n in ("", 0, 1, 2)]
    assert [log.text for log in logs[:3]] == ["second", "first", "second"]
    assert "no attempt 2" in logs[3].json()["detail"]


def test_output_gives_bytes_or_rendered_lines(broker, agent):
    agent.finish(1, output=b"one\n1%\r2%\r3%\n\x1b[31mred\x1b[0m\n")
    tail = broker.http.get("/jobs/1/output?tail=5").json()
    assert (tail["tail"], tail["returned_bytes"], tail["truncated"]) == ("\x1b[0m\n", 5, True)
    assert broker.client.output(1, lines=2).tail == "3%\nred\n"
    assert broker.http.get("/jobs/1?lines=1").json()["output"]["tail"] == "red\n"


def test_wait_sends_text_and_then_the_code_that_wait_exits_with(broker, agent):
    agent.write(1, "caf\xe9".encode()[:-1])
    with broker.http.stream("GET", "/wait/1") as stream:
        agent.write(1, b"\xa9\nevent: terminal\n")
        broker.client.cancel(1)
        events = [e.split("\n") for e in stream.read().decode().split("\n\n") if e[:1] == "e"]
    *logs, (name, end) = events
    assert {lines[0] for lines in logs} == {"event: log"}
    text = "".join("\n".join(line[6:] for line in lines[1:]) for lines in logs)
    assert text == "caf\xe9\nevent: terminal\n"
    assert (name, json.loads(end[6:])) == (
        "event: terminal",
        {"state": "cancelled", "exit_code": 143},
    )


def test_a_pruned_log_says_so(broker, agent):
    agent.finish(1, output="old")
    broker.clock_offset_s += 91 * 86400
    until(lambda: broker.client.output(1).pruned)
    assert "pruned" in broker.client.output(1).tail
    assert not list(broker.home.broker_dir.glob("logs/*/*"))
    assert broker.client.job(1).state == "completed"


def test_a_pruned_job_is_gone_but_its_success_counts_and_its_id_is_not_reused(broker, agent):
    agent.finish(1)
    broker.configure('[broker]\nkeep_jobs_s = "1d"')
    broker.clock_offset_s += 2 * 86400
    until(lambda: broker.http.get("/jobs/1").status_code == 404)
    assert broker.client.jobs().total == 0
    broker.restart()
    child = broker.client.submit(JobRequest(cmd=["next"], depends_on=[1]))
    assert agent.running(child.id).job_id == 2
