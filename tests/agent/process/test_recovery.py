import json
import os
import random
import signal
import time

import psutil
import pytest

from tests.support.agent import is_alive, wait_for
from tests.support.waiting import until


def status_of(agent, key):
    lines = (agent.folder(key) / "status").read_text().splitlines()
    return {name: value for line in lines for name, value in json.loads(line).items()}


def test_jobs_outlive_a_killed_agent(broker, start_agent, tmp_path):
    agent = start_agent()
    goes_on = broker.sh(f"echo $$; {wait_for(tmp_path / 'later')}; echo $$; exit 4")
    ends = broker.sh(f"echo up; {wait_for(tmp_path / 'now')}; seq 100000; exit 5")
    stopped = broker.sh("echo up; sleep 999")
    limited = broker.sh(f"echo up; {wait_for(tmp_path / 'never')}", max_wall_s=2)
    pid, *_ = (broker.line(key) for key in (goes_on, ends, stopped, limited))
    agent.kill()
    (tmp_path / "now").touch()
    until(lambda: all("ended_at" in status_of(agent, key) for key in (ends, limited)))
    broker.stop(stopped)
    agent.start()
    assert broker.output(ends) == "up\n" + "".join(f"{n}\n" for n in range(1, 100001))
    assert broker.end(ends).exit_code == 5
    assert broker.end(stopped).stopped
    assert broker.end(limited).reason == "wall_timeout"
    (tmp_path / "later").touch()
    assert (broker.output(goes_on), broker.end(goes_on).exit_code) == (f"{pid}\n{pid}\n", 4)
    assert len({beat.agent_id for beat in broker.beats}) == 1
    assert len({beat.instance for beat in broker.beats}) == 2


def test_sigterm_ends_the_agent_and_not_its_jobs(broker, start_agent):
    agent = start_agent()
    pid = broker.started(broker.assign("sleep", "999"))
    agent.process.terminate()
    assert agent.process.wait(30) == 0
    assert is_alive(pid)


def test_a_killed_supervisors_job_is_cleared_before_the_end_is_reported(broker, start_agent):
    agent = start_agent()
    script = """(setsid sh -c 'trap "" TERM; echo $$; exec sleep 999' &); exec env -i sleep 999"""
    key, bystander = broker.sh(script, grace_s=0.2), broker.assign("sleep", "999")
    pids, other = [broker.line(key), broker.started(key)], broker.started(bystander)
    status = status_of(agent, key)
    os.kill(status["supervisor"], signal.SIGKILL)
    assert broker.end(key).reason == "supervisor_killed"
    assert not any(map(is_alive, pids))
    assert not os.path.exists(status["tmp_dir"])
    assert is_alive(other)


def test_a_shutdown_is_not_the_jobs_fault(shared_broker):
    key = shared_broker.assign("sleep", "999")
    pid = shared_broker.started(key)
    os.kill(status_of(shared_broker.agent, key)["supervisor"], signal.SIGTERM)
    assert shared_broker.end(key).reason == "supervisor_killed"
    assert not is_alive(pid)


def test_after_a_reboot_nothing_is_started_again_or_signalled(broker, start_agent, tmp_path):
    agent = start_agent()
    script = f"echo >> {tmp_path}/ran; echo up; exec sleep 999"
    ran, unsynced, damaged = keys = [broker.sh(script) for _ in range(3)]
    pids = [broker.line(key) and broker.started(key) for key in keys]
    agent.kill()
    for key in keys:
        os.kill(supervisor := status_of(agent, key)["supervisor"], signal.SIGKILL)
        until(lambda: not is_alive(supervisor))
        boot = status_of(agent, key)["boot"]
        for name in ("status", "attempt.json", f"../../started/{key}"):
            file = agent.folder(key) / name
            file.write_text(file.read_text().replace(boot, "an earlier boot"))
    (agent.folder(unsynced) / "status").write_text("")
    for name in ("status", "attempt.json", f"../../started/{damaged}"):
        (agent.folder(damaged) / name).write_text("")
    agent.start()
    reasons = [broker.end(key).reason for key in keys]
    assert reasons == ["host_rebooted", "host_rebooted", "attempt_lost"]
    assert broker.text(ran) == "up\n"
    assert (tmp_path / "ran").read_text() == "\n" * 3
    # Here they stand for strangers that got the same pids in the new boot.
    assert all(map(is_alive, pids))


def test_a_killed_fork_server_is_replaced(broker, start_agent):
    agent = start_agent()
    broker.end(broker.assign("true"))
    for helper in psutil.Process(agent.process.pid).children(recursive=True):
        helper.kill()
    assert broker.output(broker.assign("echo", "fine")) == "fine\n"


def test_kills_in_the_midst_of_short_jobs_start_none_twice(broker, start_agent, tmp_path):
    agent, dice, keys = start_agent(), random.Random(1), []
    for _ in range(3):
        broker.end(broker.assign("true"))
        keys += [broker.sh(f"echo $GPUDECK_JOB_ID | tee -a {tmp_path}/ran") for _ in range(15)]
        time.sleep(dice.uniform(0.002, 0.03))
        agent.kill()
        agent.start()
    ids = [key.split(".")[0] for key in keys]
    assert [broker.output(key).strip() for key in keys] == ids
    assert sorted((tmp_path / "ran").read_text().split()) == sorted(ids)


@pytest.mark.slow
def test_a_job_whose_status_was_removed_is_not_started_again(broker, start_agent, tmp_path):
    agent = start_agent()
    key = broker.sh(f"echo >> {tmp_path}/ran; echo $$; exec sleep 999")
    pid = broker.line(key)
    agent.kill()
    agent.start()
    until(lambda: len({report.instance for report in broker.reports}) == 2)
    (agent.folder(key) / "status").unlink()
    until((agent.folder(key) / "status").exists)  # the agent has looked
    assert broker.output(broker.assign("echo", "later")) == "later\n"
    assert is_alive(pid) and key not in broker.ends
    broker.stop(key)
    assert broker.end(key).reason == "attempt_lost"
    assert (tmp_path / "ran").read_text() == "\n"
    assert not is_alive(pid)


def test_an_agent_that_can_start_no_thread_goes_on(broker, start_agent):
    starve = "signal.signal(signal.SIGUSR1, lambda *_: threading.stack_size(2**60))"
    agent = start_agent(before=f"import signal, threading; {starve}")
    broker.end(broker.assign("true"))
    agent.process.send_signal(signal.SIGUSR1)
    assert broker.probe(cwd="/").folder_found
    assert (
        broker.output(broker.assign("cat", "a", manifest=broker.manifest({"a": b"fine"}))) == "fine"
    )
