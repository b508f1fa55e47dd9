"""Real brokers and agents are killed, frozen and cut off while a job runs."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from harness.proxy import TcpProxy

from gpudeck import JobRequest
from tests.support.agent import is_alive, wait_for
from tests.support.waiting import until

IMPATIENT = "[broker]\nstale_after_s = 1.5\noffline_after_s = 2\n"
LINES = "".join(f"{n}\n" for n in range(1, 30001))


class Witness:
    """A job that records its own starts, and prints and ends when it is told to."""

    def __init__(self, client, folder, **fields):
        self.client, self.folder = client, folder
        script = (
            f"echo $$ >> starts; echo $$; {wait_for('print')}; seq 30000; touch printed; "
            f"{wait_for('end')}; echo $$; exit 3"
        )
        self.id = client.submit(JobRequest(cmd=["sh", "-c", script], cwd=str(folder), **fields)).id
        self.pid = int(until(lambda: client.read_log(self.id).data))
        until(lambda: self.job.state == "running")

    @property
    def job(self):
        return self.client.job(self.id)

    def print(self):
        (self.folder / "print").touch()
        until((self.folder / "printed").exists)

    def end(self):
        self.print()
        (self.folder / "end").touch()
        until(lambda: not is_alive(self.pid))

    def log(self):
        return b"".join(self.client.follow(self.id)).decode()

    def check(self, log=None):
        job = self.client.wait(self.id, timeout_s=90)
        assert (job.state, job.exit_code, job.attempt) == ("failed", 3, 0)
        assert job.submitted_at <= job.started_at <= job.finished_at
        assert (log or self.log()) == f"{self.pid}\n{LINES}{self.pid}\n"
        assert (self.folder / "starts").read_text() == f"{self.pid}\n"


def worker(client):
    return client.workers()[0]


@pytest.mark.slow
def test_both_are_restarted_for_an_upgrade(fleet, tmp_path):
    agent = fleet.start_agent()
    witness = Witness(fleet.client, tmp_path)
    pool = ThreadPoolExecutor()
    follower = pool.submit(witness.log)
    assert (agent.stop(), fleet.broker.stop()) == (0, 0)
    witness.print()
    agent.start()
    fleet.broker.start()
    until(lambda: b"30000" in fleet.client.read_log(witness.id).data)
    assert is_alive(witness.pid)
    witness.end()
    witness.check(follower.result(90))


@pytest.mark.parametrize(
    "victims",
    [
        "broker agent",
        pytest.param("broker", marks=pytest.mark.slow),
        pytest.param("agent", marks=pytest.mark.slow),
    ],
)
def test_a_job_ends_while_they_are_dead(fleet, tmp_path, victims):
    parts = {"broker": fleet.broker, "agent": fleet.start_agent()}
    witness = Witness(fleet.client, tmp_path)
    for name in victims.split():
        parts[name].kill()
    witness.end()
    for name in victims.split():
        parts[name].start()
    witness.check()


@pytest.mark.slow
def test_a_frozen_broker_blames_no_worker(fleet, tmp_path):
    fleet.start_broker(config="[broker]\nstale_after_s = 4\ngive_up_after_s = 5\n")
    fleet.start_agent()
    witness = Witness(fleet.client, tmp_path)
    fleet.broker.freeze()
    witness.end()
    time.sleep(6)
    fleet.broker.thaw()
    witness.check()


@pytest.mark.slow
def test_a_frozen_agents_card_stays_taken_and_its_late_result_counts(broker, join, tmp_path):
    broker.configure(IMPATIENT)
    agent = join("--simulate-gpus", "24G")
    witness = Witness(broker.client, tmp_path, gpus=1)
    agent.freeze()
    witness.end()
    until(lambda: worker(broker.client).state == "offline")
    following = broker.client.submit(JobRequest(cmd=["true"], gpus=1))
    assert (witness.job.state, witness.job.unreachable) == ("running", True)
    assert worker(broker.client).gpus[0].job_ids == [witness.id]
    assert following.state == "queued"
    agent.thaw()
    witness.check()
    assert broker.client.wait(following.id, timeout_s=60).state == "completed"


@pytest.mark.timeout(400)
@pytest.mark.parametrize("cut_s", [0, pytest.param(120, marks=pytest.mark.slow)])
def test_a_job_ends_while_the_link_is_cut(broker, join, tmp_path, cut_s):
    broker.configure(IMPATIENT)
    with closing(TcpProxy(broker.url)) as proxy:
        join(url=proxy.url)
        witness = Witness(broker.client, tmp_path)
        proxy.cut()
        witness.end()
        until(lambda: worker(broker.client).state == "offline")
        time.sleep(cut_s)
        proxy.mend(reset=not cut_s)
        witness.check()
        assert worker(broker.client).state == "online"


@pytest.mark.slow
def test_a_superseded_attempt_is_stopped_when_its_host_returns(broker, join, tmp_path):
    broker.configure(IMPATIENT + "give_up_after_s = 2.5")
    agent = join()
    cmd = ["sh", "-c", "echo $$; [ $GPUDECK_ATTEMPT != 0 ] || sleep 999"]
    job = broker.client.submit(JobRequest(cmd=cmd, requires={"idempotent": True}))
    pid = int(until(lambda: broker.client.read_log(job.id, attempt=0).data))
    agent.freeze()
    until(lambda: broker.client.job(job.id).attempt == 1)
    broker.configure("")
    assert is_alive(pid)
    agent.thaw()
    until(lambda: not is_alive(pid))
    assert broker.client.wait(job.id, timeout_s=60).state == "completed"


def test_a_second_agent_with_the_name_is_turned_away(broker, join, tmp_path):
    join()
    witness = Witness(broker.client, tmp_path)
    second = join()
    assert second.process.wait(60) != 0
    assert "already has the name 'box'" in second.log_text()
    witness.end()
    witness.check()


def test_a_replaced_database_kills_no_job(broker, join, tmp_path):
    join("--simulate-gpus", "24G")
    witness = Witness(broker.client, tmp_path, gpus=1)
    broker.stop()
    shutil.rmtree(broker.home.broker_dir)
    broker.start()
    until(lambda: any("replaced" in text for w in broker.client.workers() for text in w.warnings))
    namesake = broker.client.submit(JobRequest(cmd=["echo", "new"], gpus=1))
    assert (namesake.id, namesake.state) == (witness.id, "queued")
    witness.end()
    assert (tmp_path / "printed").exists()
    assert b"".join(broker.client.follow(namesake.id)) == b"new\n"


@pytest.mark.slow
def test_a_wrong_and_jumping_clock_is_only_a_warning(broker, join, tmp_path):
    skewed = f"""
import os, time
now = time.time
time.time = lambda: now() + (-600 if os.path.exists("{tmp_path}/printed") else 600)
"""
    join(before=skewed)
    until(lambda: "ahead" in " ".join(worker(broker.client).warnings))
    witness = Witness(broker.client, tmp_path)
    witness.print()
    until(lambda: "behind" in " ".join(worker(broker.client).warnings))
    witness.end()
    witness.check()
    assert abs(witness.job.finished_at.timestamp() - time.time()) < 300


@pytest.mark.slow
def test_another_protocol_is_said_and_stops_no_job(broker, join, tmp_path):
    newer = f"""
import os
from gpudeck.models.agent import Heartbeat
if os.path.exists("{tmp_path}/newer"):
    Heartbeat.model_fields["protocol"].default = 2
"""
    agent = join(before=newer)
    witness = Witness(broker.client, tmp_path)
    agent.kill()
    (tmp_path / "newer").touch()
    agent.start()
    agent.wait_for_log("upgrade the older one")
    witness.end()
    agent.kill()
    (tmp_path / "newer").unlink()
    agent.start()
    witness.check()
