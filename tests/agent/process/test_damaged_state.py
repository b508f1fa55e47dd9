"""The agent's files are deleted or emptied, its supervisors are stopped, or it has few files."""

import os
import shutil
import signal

import psutil
import pytest

from gpudeck_agent.supervisor.journal import read_status
from tests.support.agent import is_alive, wait_for
from tests.support.waiting import until

SLOW_TO_STOP = "trap 'sleep 0.3; exit 1' TERM; echo $$; sleep 999 & wait"


def status_of(agent, key):
    return read_status(str(agent.folder(key)))


def first_report_of_new_run(broker):
    first = broker.reports[0].instance
    return until(lambda: next((each for each in broker.reports if each.instance != first), None))


@pytest.mark.parametrize("folders", [["attempts"], ["attempts", "started"]], ids="+".join)
def test_jobs_whose_folders_were_deleted_are_stopped_before_they_are_given_up(
    broker, start_agent, folders
):
    agent = start_agent()
    keys = [broker.sh(SLOW_TO_STOP) for _ in range(2)]
    pids = [broker.line(key) for key in keys]
    until(lambda: all(broker.seen[key].pid for key in keys))
    tmp_dirs = [status_of(agent, key).tmp_dir for key in keys]
    agent.kill()
    if "started" not in folders:
        os.kill(status_of(agent, keys[1]).supervisor, signal.SIGKILL)
    for name in folders:
        shutil.rmtree(agent.state / name)
    agent.start()
    assert {each.key for each in first_report_of_new_run(broker).attempts} == set(keys)
    for key, pid in zip(keys, pids, strict=True):
        assert broker.end(key).reason == "attempt_lost"
        assert not is_alive(pid)
    until(lambda: not any(map(os.path.exists, tmp_dirs)))
    until(lambda: not [*agent.state.glob("attempts/*"), *agent.state.glob("started/*")])


def test_an_emptied_status_file_starts_nothing_again(broker, start_agent, tmp_path):
    agent = start_agent()
    ended, deleted, running = keys = [
        broker.sh(f"echo >> {tmp_path}/ran; {wait_for(tmp_path / name)}; exit 3", env={"A": "a"})
        for name in ("now", "now", "later")
    ]
    supervisors = [broker.started(key) and status_of(agent, key).supervisor for key in keys]
    agent.kill()
    (tmp_path / "now").touch()
    until(lambda: not any(map(is_alive, supervisors[:2])))
    for key in keys:
        (agent.folder(key) / "status").write_text("")
    shutil.rmtree(agent.folder(deleted))
    del broker.seen[deleted]  # as if no report had listed it, so it is offered again
    agent.start()
    assert broker.end(ended).reason == broker.end(deleted).reason == "attempt_lost"
    (tmp_path / "later").touch()
    assert (broker.end(running).exit_code, broker.end(running).reason) == (3, None)
    assert (tmp_path / "ran").read_text() == "\n" * 3


@pytest.mark.slow
def test_a_stopped_supervisor_is_continued(broker, start_agent):
    agent = start_agent()
    script = "kill -STOP $PPID; echo up; exec sleep 999"
    limited, cancelled = broker.sh(script, max_wall_s=0.5), broker.sh(script)
    assert broker.end(limited).reason == "wall_timeout"
    for helper in psutil.Process(agent.process.pid).children(recursive=True):
        helper.suspend()  # the fork server and the spare supervisor too
    assert broker.output(broker.assign("echo", "fine")) == "fine\n"
    agent.kill()
    os.kill(status_of(agent, cancelled).supervisor, signal.SIGSTOP)
    agent.start()
    broker.stop(cancelled)
    assert broker.end(cancelled).stopped


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "jobs"), [("-Sn 256", 300), ("-n 96", 110)])
def test_more_jobs_run_at_once_than_the_agent_was_given_open_files(
    broker, start_agent, limit, jobs
):
    agent = start_agent(wrapper=["sh", "-c", f'ulimit {limit}; exec "$@"', "sh"])
    keys = [broker.sh("ulimit -Sn; exec sleep 999") for _ in range(jobs)]
    assert {broker.line(key) for key in keys} == {limit.split()[1]}
    assert broker.usage(keys[-1], "ram_gb")
    assert not broker.ends
    broker.stop(keys[0])
    assert broker.end(keys[0]).stopped
    assert "failed" not in agent.log_text()
