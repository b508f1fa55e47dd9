"""The broker's orders to send a signal. test_saving.py checks which processes get one."""

import subprocess

import psutil

from tests.support.agent import is_alive
from tests.support.waiting import until

COUNTING = "trap 'echo usr1' USR1; trap 'exit 0' USR2; echo up; while :; do sleep 0.05; done"


def test_an_order_is_carried_out_once_even_across_a_restart(desk, launch):
    agent = launch()
    key = desk.sh(COUNTING)
    desk.line(key), desk.started(key)
    assert desk.signal(key, "USR1", "a/b") is None
    until(lambda: "usr1" in desk.text(key))
    assert desk.signal(key, "USR1", "a/b") is None
    agent.kill()
    reports = len(desk.reports)
    agent.start()
    until(lambda: len(desk.reports) > reports)
    assert desk.signal(key, "USR1", "a/b") is None
    assert desk.signal(key, "USR2") is None
    assert desk.output(key) == "up\nusr1\n"


def test_stop_cont_and_kill_reach_every_process(shared):
    key = shared.sh("sleep 999 | cat & echo up; wait")
    shared.line(key)
    first = psutil.Process(shared.started(key))
    processes = [first, *first.children()]
    assert len(processes) == 3
    assert shared.signal(key, "STOP") is None
    until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))
    assert shared.signal(key, "CONT") is None
    until(lambda: all(each.status() != psutil.STATUS_STOPPED for each in processes))
    assert shared.signal(key, "KILL") is None
    assert (shared.end(key).exit_code, shared.end(key).reason) == (137, "signal")
    assert not any(is_alive(each.pid) for each in processes)


def test_a_paused_job_can_still_save_when_it_is_stopped(shared):
    key = shared.sh("trap 'echo saved; exit' TERM; echo up; sleep 999 & wait", grace_s=99)
    shared.line(key), shared.started(key)
    assert shared.signal(key, "STOP") is None
    shared.stop(key)
    assert shared.output(key) == "up\nsaved\n"


def test_a_signal_that_nothing_handles_ends_the_whole_script(shared):
    key = shared.sh("echo up; sleep 999; echo next")
    shared.line(key), shared.started(key)
    assert shared.signal(key, "HUP") is None
    assert (shared.end(key).exit_code, "next" in shared.text(key)) == (129, False)


def test_a_signal_that_cannot_be_sent_is_explained(shared):
    key = shared.assign("sleep", "999")
    shared.started(key)
    assert shared.signal(key, "INFO") == "The job's host has no signal INFO."
    assert shared.signal("999999.0.a", "USR1") == "The job is not on this worker."
    shared.stop(key)


def test_an_adopted_process_takes_signals_but_no_time_limit(shared):
    with subprocess.Popen(["sleep", "60"]) as outside:
        key = shared.assign("sleep", adopt_pid=outside.pid)
        shared.started(key)
        assert shared.seen[key].accepts == ["signal"]
        assert shared.signal(key, "USR1") is None
    assert outside.returncode == -10


def test_a_supervisor_that_has_not_said_what_it_accepts_is_given_no_orders(desk, launch):
    """The status file of the first release's supervisor has no `accepts`."""
    agent = launch()
    key = desk.assign("sleep", "999", max_wall_s=999)
    desk.started(key)
    agent.kill()
    status = agent.folder(key) / "status"
    status.write_text(status.read_text().replace('"accepts"', '"unknown"'))
    agent.start()
    until(lambda: desk.seen[key].accepts == [])
    assert "older gpudeck" in desk.signal(key, "USR1")
    desk.stop(key)
    assert desk.end(key).exit_code == 143
