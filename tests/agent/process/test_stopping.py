import subprocess

from tests.support.agent import is_alive, wait_for
from tests.support.waiting import until

STUBBORN = """setsid sh -c 'trap "" TERM; echo $$; while :; do sleep 0.1; done' & sleep 999"""


def test_a_stop_reaches_a_grandchild_that_left_the_session_and_ignores_term(shared_broker):
    bystander = shared_broker.sh("echo $$; exec sleep 999")
    key = shared_broker.sh(STUBBORN, grace_s=0.3)
    grandchild, other = shared_broker.line(key), shared_broker.line(bystander)
    shared_broker.stop(key)
    assert shared_broker.end(key).stopped
    assert not is_alive(grandchild)
    assert is_alive(other)
    shared_broker.stop(bystander)
    assert shared_broker.end(bystander).exit_code == 143


def test_the_end_waits_for_the_grace_time_to_be_used(shared_broker, tmp_path):
    save = f"echo saving; {wait_for(tmp_path / 'go')}; echo saved; exit 7"
    key = shared_broker.sh(f'trap "{save}" TERM; echo up; sleep 999 & wait', grace_s=99)
    shared_broker.line(key)
    shared_broker.stop(key)
    until(lambda: "saving" in shared_broker.text(key))
    assert key not in shared_broker.ends
    (tmp_path / "go").touch()
    assert shared_broker.output(key) == "up\nsaving\nsaved\n"
    assert (shared_broker.end(key).exit_code, shared_broker.end(key).stopped) == (7, True)


def test_a_leftover_is_stopped_and_noted(shared_broker):
    key = shared_broker.sh("sleep 999 & echo $!", grace_s=999)
    end = shared_broker.end(key)
    assert (end.exit_code, end.stopped) == (0, False)
    assert "left behind 1 process" in end.note
    assert not is_alive(shared_broker.line(key))


def test_a_job_that_kills_its_process_group_harms_nobody_else(shared_broker):
    assert shared_broker.end(shared_broker.sh("kill -9 0")).exit_code == 137
    assert shared_broker.output(shared_broker.assign("echo", "fine")) == "fine\n"


def test_a_stop_that_comes_first_keeps_the_job_from_starting(shared_broker, tmp_path):
    with shared_broker.changed:
        key = shared_broker.assign("touch", str(tmp_path / "ran"))
        shared_broker.stop(key)
    assert shared_broker.end(key).stopped
    assert not (tmp_path / "ran").exists()


def test_a_stop_works_where_the_disk_takes_no_new_file(shared_broker):
    key = shared_broker.sh("trap 'exit 7' TERM; echo up; sleep 999 & wait")
    shared_broker.line(key), shared_broker.started(key)
    (shared_broker.agent.folder(key) / "stop").symlink_to("no/room")
    shared_broker.stop(key)
    end = shared_broker.end(key)
    assert (end.exit_code, end.stopped, end.reason) == (7, True, None)


def test_an_adopted_process_is_watched_until_it_ends(shared_broker, tmp_path):
    with subprocess.Popen(["sh", "-c", wait_for(tmp_path / "go")], cwd=tmp_path) as outside:
        found = shared_broker.probe(pid=outside.pid).process
        key = shared_broker.assign("sh", adopt_pid=outside.pid)
        pid = shared_broker.started(key)
        refusal = shared_broker.probe(pid=outside.pid).refusal
        (tmp_path / "go").touch()
    assert (pid, found.cmd[:2], found.cwd) == (outside.pid, ["sh", "-c"], str(tmp_path))
    assert "already counted" in refusal
    assert shared_broker.end(key).reason == "adopted_process_ended"


def test_a_stop_ends_an_adopted_process(shared_broker):
    with subprocess.Popen(["sleep", "60"]) as outside:
        key = shared_broker.assign("sleep", adopt_pid=outside.pid)
        shared_broker.started(key)
        shared_broker.stop(key)
        assert shared_broker.end(key).stopped
    assert outside.returncode == -15


def test_what_cannot_be_adopted_is_refused(shared_broker):
    assert "no process" in shared_broker.probe(pid=2**22 + 1).refusal
    assert "agent itself" in shared_broker.probe(pid=shared_broker.agent.process.pid).refusal
