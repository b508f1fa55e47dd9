"""jobd's stock clients, as black boxes. GPUDECK_TEST_JOBD names the bin folder of their venv."""

import asyncio
import json
import os
import re
import subprocess
from pathlib import Path

import mcp
import pytest

from gpudeck import JobRequest
from tests.support.services import unavailable
from tests.support.waiting import until

pytestmark = pytest.mark.slow


class Jobd:
    def __init__(self, programs, broker, folder):
        self.programs, self.folder = programs, folder
        self.env = {"JOBD_URL": broker.url, "JOBD_API_TOKEN": broker.token, "HOME": str(folder)}

    def __call__(self, *words, code=0):
        done = subprocess.run(
            [self.programs / "job", *map(str, words)],
            env=self.env | {"COLUMNS": "200"},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr[-300:]
        self.said = done.stderr
        return done.stdout

    def submit(self, *words):
        return json.loads(self("submit", "--project", "demo", *words))

    def mcp(self):
        program = str(self.programs / "jobd-mcp")
        return mcp.Client(mcp.StdioServerParameters(command=program, env=self.env))


@pytest.fixture
def programs():
    folder = Path(os.environ.get("GPUDECK_TEST_JOBD", "/nonexistent"))
    if not (folder / "job").exists():
        unavailable("set GPUDECK_TEST_JOBD to the bin folder of a venv with jobd[mcp]==0.5.52")
    return folder.absolute()


@pytest.fixture
def job(programs, broker, tmp_path):
    return Jobd(programs, broker, tmp_path)


@pytest.fixture
def real_job(programs, fleet, tmp_path):
    fleet.start_agent("a", "--cpus", 8, "--simulate-gpus", "24G,24G")
    return Jobd(programs, fleet, tmp_path)


def lose_worker(broker, name):
    broker.agent(name, listen=False).beat()
    broker.advance_clock(3600)
    until(lambda: any(w.host == name and w.state == "offline" for w in broker.client.workers()))


def test_waiting_gives_the_output_and_the_exit_code(real_job, tmp_path):
    script = 'echo "in $PWD on card $CUDA_VISIBLE_DEVICES"; exit 3'
    out = real_job("submit", "-p", "demo", "--gpu", "--wait", "--", "sh", "-c", script, code=3)
    line = rf"in {re.escape(str(tmp_path))} on card \d\n"
    assert re.search(line, out)
    assert re.search(line, real_job("wait", 1, code=3))
    assert re.search(line, real_job("logs", "-f", 1, code=3))
    assert re.match(line, real_job("logs", 1))
    assert re.search(
        r"state=failed.*worker=a.*exit_code=3", real_job("status", 1, code=3), re.DOTALL
    )


def test_a_wait_outlasts_a_long_silence(real_job):
    script = "sleep 12; echo at last"
    assert "at last\n" in real_job("submit", "-p", "demo", "--wait", "--", "sh", "-c", script)


def test_arrays_sweeps_and_dependencies(real_job, fleet):
    assert real_job.submit("--count", 2, "--", "echo", "n{i}")["job_ids"] == [1, 2]
    real_job.submit("--sweep", "lr=1,2", "--sweep", "m=a,b", "--", "echo", "{m}{lr}")
    child = real_job.submit("--depends-on", 1, "--depends-on", 6, "--", "echo", "child")
    assert "child" in real_job("wait", child["id"])
    fleet.client.wait_array(1), fleet.client.wait_array(3)
    outputs = [fleet.client.output(n).tail.strip() for n in range(1, 7)]
    assert outputs[:2] == ["n0", "n1"] and sorted(outputs[2:]) == ["a1", "a2", "b1", "b2"]
    assert "4/4 terminal" in real_job("status", "A3")
    assert real_job("list", "--array", "A3").count("completed") == 4
    assert {"  1 -> 7;", "  6 -> 7;"} <= set(real_job("graph", "--format", "dot").splitlines())


def test_gpu_flags_take_a_whole_card_a_share_or_none(job, broker):
    agent = broker.agent("a", [24, 24], tags=["fast"])
    job.submit("--gpu", "--", "train")
    job.submit("--gpu", "--vram-required", 7, "--needs", "fast", "--max-wall", 99, "--", "train")
    job.submit("--no-gpu", "--priority-delta", 5, "--retries", 2, "--idempotent", "--", "train")
    claims = [agent.running(n).claim for n in (1, 2, 3)]
    assert [(len(c.cards), c.exclusive) for c in claims] == [(1, True), (1, False), (0, False)]
    assert claims[1].vram_gb == 7 and broker.client.job(3).priority == 5
    job("submit", "-p", "demo", "--vram-required", 9999, "--", "train", code=1)
    assert "9999" in job.said


def test_lists_show_jobs_that_came_from_gpudecks_own_clients(job, broker):
    agent = broker.agent("a", [24])
    broker.client.submit(JobRequest(cmd=["first"], gpus=1))
    agent.finish(1)
    broker.client.submit(JobRequest(cmd=["first"], gpus=1))
    agent.running(2)
    broker.client.submit_array(JobRequest(cmd=["member"], count=2, gpus=1))
    broker.client.submit(JobRequest(cmd=["last"], depends_on=["A3", 2], vram_gb=1))
    rows = re.findall(r"^ +(\d) +(\w+) ", job("list"), re.M)
    assert rows == [(n, "queued") for n in "543"] + [("2", "running"), ("1", "completed")]
    assert "member" not in job("list", "--all", "--state", "running")
    assert job("list", "--warnings", "--project", "none").count("queued") == 0
    assert "last" in job("graph") and "state=queued" in job("status", 5)


def test_cancel_preempt_and_the_audit_log(job, broker):
    agent = broker.agent()
    job.submit("--preemptible", "--", "train")
    agent.running(1)
    job("preempt", 1)
    until(lambda: broker.client.job(1).attempt == 1)
    job("cancel", 1, "--reason", "wrong data")
    assert "wrong data" in broker.client.wait(1).termination_detail
    assert json.loads(job("cancel", 1))["state"] == "cancelled"

    events = job("audit", "--job-id", 1, "--since", "2w", "--format", "json").splitlines()
    names = [json.loads(line)["event"] for line in events]
    assert names[:3] == ["job_submitted", "job_dispatched", "job_started"]
    assert "job_cancelled" in job("audit", "--project", "demo")


def test_workers_and_ping(job, broker):
    assert "health:  ok" in job("ping")
    lose_worker(broker, "gone")
    broker.agent("a", [24])
    states = {worker["host"]: worker["state"] for worker in json.loads(job("workers"))}
    assert states == {"a": "online", "gone": "offline"}
    job("delete-worker", "a", code=1)
    assert "online" in job.said
    job("delete-worker", "gone")
    assert [worker.host for worker in broker.client.workers()] == ["a"]


async def test_the_nine_tools_of_its_mcp_server(job, broker):
    lose_worker(broker, "gone")
    agent, unused = broker.agent("a", [24]), set()

    async def call(name, **arguments):
        unused.discard(f"jobd_{name}")
        result = await client.call_tool(f"jobd_{name}", arguments)
        answer = json.loads(result.content[0].text)
        assert not result.is_error and "error" not in answer, answer
        return answer

    request = {"command": "train", "project": "demo", "cwd": "/data"}
    async with job.mcp() as client:
        unused |= {tool.name for tool in (await client.list_tools()).tools}
        assert len(unused) == 9
        assert (await call("submit", **request, gpu=True, dry_run=True))["would_use_worker"] == "a"
        waited, _ = await asyncio.gather(
            call("submit", **request, wait=True), asyncio.to_thread(agent.finish, 1, 3, "boom\n")
        )
        assert (waited["exit_code"], waited["log_tail"]) == (3, "boom\n")
        assert (await call("status", job_id=1))["state"] == "failed"
        assert (await call("logs", job_id=1, tail_bytes=2))["log_tail"] == "m\n"

        extra = {"preemptible": True, "vram_gb": 0, "count": 1, "env": {"A": "b"}, "priority": 1}
        await call("submit", **request, extra=extra)
        assert agent.running(2).claim.cards == []
        assert [each["job_id"] for each in (await call("list"))["jobs"]] == [2]
        await call("preempt", job_id=2)
        await call("cancel", job_id=2)
        assert broker.client.wait(2).state == "cancelled"
        assert (await call("submit", **request, extra={"count": 2}))["job_ids"] == [3, 4]
        assert (await call("events", job_id=1))["events"][0]["event"] == "job_submitted"
        await call("worker_delete", host="gone")
        assert (await call("workers"))["fleet_health"] == "healthy"
    assert not unused
