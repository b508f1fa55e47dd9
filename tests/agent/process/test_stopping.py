import subprocess

from tests.support.agent import is_alive, wait_for
from tests.support.waiting import until

STUBBORN = """setsid sh -c 'trap "" TERM; echo $$; while :; do sleep 0.1; done' & sleep 999"""


def test_a_stop_reaches_a_grandchild_that_left_the_session_and_ignores_term(shared):
    bystander = shared.sh("echo $$; exec sleep 999")
    key = shared.sh(STUBBORN, grace_s=0.3)
    grandchild, other = shared.line(key), shared.line(bystander)
    shared.stop(key)
    assert shared.end(key).stopped
    assert not is_alive(grandchild)
    assert is_alive(other)
    shared.stop(bystander)
    assert shared.end(bystander).exit_code == 143


def test_the_end_waits_for_the_grace_time_to_be_used(shared, tmp_path):
    save = f"echo saving; {wait_for(tmp_path / 'go')}; echo saved; exit 7"
    key = shared.sh(f'trap "{save}" TERM; echo up; sleep 999 & wait', grace_s=99)
    shared.line(key)
    shared.stop(key)
    until(lambda: "saving" in shared.text(key))
    assert key not in shared.ends
    (tmp_path / "go").touch()
    assert shared.output(key) == "up\nsaving\nsaved\n"
    assert (shared.end(key).exit_code, shared.end(key).stopped) == (7, True)


def test_a_leftover_is_stopped_and_noted(shared):
    key = shared.sh("sleep 999 & echo $!", grace_s=999)
    end = shared.end(key)
    assert (end.exit_code, end.stopped) == (0, False)
    assert "left behind 1 process" in end.note
    assert not is_alive(shared.line(key))


def test_a_job_that_kills_its_process_group_harms_nobody_else(shared):
    assert shared.end(shared.sh("kill -9 0")).exit_code == 137
    assert shared.output(shared.assign("echo", "fine")) == "fine\n"


def test_a_stop_that_comes_first_keeps_the_job_from_starting(shared, tmp_path):
    with shared.changed:
        key = shared.assign("touch", str(tmp_path / "ran"))
        shared.stop(key)
    assert shared.end(key).stopped
    assert not (tmp_path / "ran").exists()


def test_a_stop_works_where_the_disk_takes_no_new_file(shared):
    key = shared.sh("trap 'exit 7' TERM; echo up; sleep 999 & wait")
    shared.line(key), shared.started(key)
    (shared.agent.folder(key) / "stop").symlink_to("no/room")
    shared.stop(key)
    end = shared.end(key)
    assert (end.exit_code, end.stopped, end.reason) == (7, True, None)


def test_an_adopted_process_is_watched_until_it_ends(shared, tmp_path):
    with subprocess.Popen(["sh", "-c", wait_for(tmp_path / "go")], cwd=tmp_path) as outside:
        found = shared.probe(pid=outside.pid).process
        key = shared.assign("sh", adopt_pid=outside.pid)
        pid = shared.started(key)
        refusal = shared.probe(pid=outside.pid).refusal
        (tmp_path / "go").touch()
    assert (pid, found.cmd[:2], found.cwd) == (outside.pid, ["sh", "-c"], str(tmp_path))
    assert "already counted" in refusal
    assert shared.end(key).reason == "adopted_process_ended"


def test_a_stop_ends_an_adopted_process(shared):
    with subprocess.Popen(["sleep", "60"]) as outside:
        key = shared.assign("sleep", adopt_pid=outside.pid)
        shared.started(key)
        shared.stop(key)
        assert shared.end(key).stopped
    assert outside.returncode == -15


def test_what_cannot_be_adopted_is_refused(shared):
    assert "no process" in shared.probe(pid=2**22 + 1).refusal
    assert "agent itself" in shared.probe(pid=shared.agent.process.pid).refusal
