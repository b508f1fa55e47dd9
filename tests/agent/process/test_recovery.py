import json
import os
import random
import signal
import time

import psutil

from tests.support.agent import is_alive, wait_for
from tests.support.waiting import until


def status_of(agent, key):
    lines = (agent.folder(key) / "status").read_text().splitlines()
    return {name: value for line in lines for name, value in json.loads(line).items()}


def test_jobs_outlive_a_killed_agent(desk, launch, tmp_path):
    agent = launch()
    goes_on = desk.sh(f"echo $$; {wait_for(tmp_path / 'later')}; echo $$; exit 4")
    ends = desk.sh(f"echo up; {wait_for(tmp_path / 'now')}; seq 100000; exit 5")
    stopped = desk.sh("echo up; sleep 999")
    limited = desk.sh(f"echo up; {wait_for(tmp_path / 'never')}", max_wall_s=2)
    pid, *_ = (desk.line(key) for key in (goes_on, ends, stopped, limited))
    agent.kill()
    (tmp_path / "now").touch()
    until(lambda: all("ended_at" in status_of(agent, key) for key in (ends, limited)))
    desk.stop(stopped)
    agent.start()
    assert desk.output(ends) == "up\n" + "".join(f"{n}\n" for n in range(1, 100001))
    assert desk.end(ends).exit_code == 5
    assert desk.end(stopped).stopped
    assert desk.end(limited).reason == "wall_timeout"
    (tmp_path / "later").touch()
    assert (desk.output(goes_on), desk.end(goes_on).exit_code) == (f"{pid}\n{pid}\n", 4)
    assert len({beat.agent_id for beat in desk.beats}) == 1
    assert len({beat.instance for beat in desk.beats}) == 2


def test_sigterm_ends_the_agent_and_not_its_jobs(desk, launch):
    agent = launch()
    pid = desk.started(desk.assign("sleep", "999"))
    agent.process.terminate()
    assert agent.process.wait(30) == 0
    assert is_alive(pid)


def test_a_killed_supervisors_job_is_cleared_before_the_end_is_told(desk, launch):
    agent = launch()
    script = """(setsid sh -c 'trap "" TERM; echo $$; exec sleep 999' &); exec env -i sleep 999"""
    key, bystander = desk.sh(script, grace_s=0.2), desk.assign("sleep", "999")
    pids, other = [desk.line(key), desk.started(key)], desk.started(bystander)
    status = status_of(agent, key)
    os.kill(status["supervisor"], signal.SIGKILL)
    assert desk.end(key).reason == "supervisor_killed"
    assert not any(map(is_alive, pids))
    assert not os.path.exists(status["tmp_dir"])
    assert is_alive(other)


def test_a_shutdown_is_not_the_jobs_fault(shared):
    key = shared.assign("sleep", "999")
    pid = shared.started(key)
    os.kill(status_of(shared.agent, key)["supervisor"], signal.SIGTERM)
    assert shared.end(key).reason == "supervisor_killed"
    assert not is_alive(pid)


def test_after_a_reboot_nothing_is_started_again_or_signalled(desk, launch, tmp_path):
    agent = launch()
    script = f"echo >> {tmp_path}/ran; echo up; exec sleep 999"
    ran, unsynced, damaged = keys = [desk.sh(script) for _ in range(3)]
    pids = [desk.line(key) and desk.started(key) for key in keys]
    agent.kill()
    for key in keys:
        os.kill(supervisor := status_of(agent, key)["supervisor"], signal.SIGKILL)
        until(lambda: not is_alive(supervisor))
        boot = status_of(agent, key)["boot"]
        for file in (agent.folder(key) / name for name in ("status", "attempt.json")):
            file.write_text(file.read_text().replace(boot, "an earlier boot"))
    for key, name in ((unsynced, "status"), (damaged, "status"), (damaged, "attempt.json")):
        (agent.folder(key) / name).write_text("")
    agent.start()
    reasons = [desk.end(key).reason for key in keys]
    assert reasons == ["host_rebooted", "host_rebooted", "attempt_lost"]
    assert desk.text(ran) == "up\n"
    assert (tmp_path / "ran").read_text() == "\n" * 3
    # Here they stand for strangers that got the same pids in the new boot.
    assert all(map(is_alive, pids))


def test_a_killed_fork_server_is_replaced(desk, launch):
    agent = launch()
    desk.end(desk.assign("true"))
    for helper in psutil.Process(agent.process.pid).children(recursive=True):
        helper.kill()
    assert desk.output(desk.assign("echo", "fine")) == "fine\n"


def test_kills_in_the_midst_of_short_jobs_start_none_twice(desk, launch, tmp_path):
    agent, dice, keys = launch(), random.Random(1), []
    for _ in range(3):
        desk.end(desk.assign("true"))
        keys += [desk.sh(f"echo $GPUDECK_JOB_ID | tee -a {tmp_path}/ran") for _ in range(15)]
        time.sleep(dice.uniform(0.002, 0.03))
        agent.kill()
        agent.start()
    ids = [key.split(".")[0] for key in keys]
    assert [desk.output(key).strip() for key in keys] == ids
    assert sorted((tmp_path / "ran").read_text().split()) == sorted(ids)


def test_a_job_whose_status_was_removed_is_not_started_again(desk, launch, tmp_path):
    agent = launch()
    key = desk.sh(f"echo >> {tmp_path}/ran; echo $$; exec sleep 999")
    pid = desk.line(key)
    agent.kill()
    agent.start()
    until(lambda: len({report.instance for report in desk.reports}) == 2)
    (agent.folder(key) / "status").unlink()
    until((agent.folder(key) / "status").exists)  # the agent has looked
    assert desk.output(desk.assign("echo", "later")) == "later\n"
    assert is_alive(pid) and key not in desk.ends
    desk.stop(key)
    assert desk.end(key).reason == "attempt_lost"
    assert (tmp_path / "ran").read_text() == "\n"
    assert not is_alive(pid)


def test_an_agent_that_can_start_no_thread_goes_on(desk, launch):
    starve = "signal.signal(signal.SIGUSR1, lambda *_: threading.stack_size(2**60))"
    agent = launch(before=f"import signal, threading; {starve}")
    desk.end(desk.assign("true"))
    agent.process.send_signal(signal.SIGUSR1)
    assert desk.probe(cwd="/").folder_found
    assert desk.output(desk.assign("cat", "a", manifest=desk.manifest({"a": b"fine"}))) == "fine"
