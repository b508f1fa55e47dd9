"""The broker's orders to send a signal. test_saving.py checks which processes get one."""

import subprocess

import psutil

from tests.support.agent import is_alive
from tests.support.waiting import until

COUNTING = "trap 'echo usr1' USR1; trap 'exit 0' USR2; echo up; while :; do sleep 0.05; done"


def test_an_order_is_carried_out_once_even_across_a_restart(broker, start_agent):
    agent = start_agent()
    key = broker.sh(COUNTING)
    broker.line(key), broker.started(key)
    assert broker.signal(key, "USR1", "a/b") is None
    until(lambda: "usr1" in broker.text(key))
    assert broker.signal(key, "USR1", "a/b") is None
    agent.kill()
    reports = len(broker.reports)
    agent.start()
    until(lambda: len(broker.reports) > reports)
    assert broker.signal(key, "USR1", "a/b") is None
    assert broker.signal(key, "USR2") is None
    assert broker.output(key) == "up\nusr1\n"


def test_a_shell_gets_its_signal_while_it_is_starting_a_command(shared_broker):
    key = shared_broker.sh(COUNTING.replace("sleep 0.05", "sleep 0"))
    shared_broker.line(key), shared_broker.started(key)
    for count in range(1, 41):
        assert shared_broker.signal(key, "USR1") is None
        until(lambda count=count: shared_broker.text(key).count("usr1") == count, 10)
    shared_broker.signal(key, "KILL")


def test_stop_cont_and_kill_reach_every_process(shared_broker):
    key = shared_broker.sh("sleep 999 | cat & echo up; wait")
    shared_broker.line(key)
    first = psutil.Process(shared_broker.started(key))
    processes = [first, *first.children()]
    assert len(processes) == 3
    assert shared_broker.signal(key, "STOP") is None
    until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))
    assert shared_broker.signal(key, "CONT") is None
    until(lambda: all(each.status() != psutil.STATUS_STOPPED for each in processes))
    assert shared_broker.signal(key, "KILL") is None
    assert (shared_broker.end(key).exit_code, shared_broker.end(key).reason) == (137, "signal")
    assert not any(is_alive(each.pid) for each in processes)


def test_a_paused_job_can_still_save_when_it_is_stopped(shared_broker):
    key = shared_broker.sh("trap 'echo saved; exit' TERM; echo up; sleep 999 & wait", grace_s=99)
    shared_broker.line(key), shared_broker.started(key)
    assert shared_broker.signal(key, "STOP") is None
    shared_broker.stop(key)
    assert shared_broker.output(key) == "up\nsaved\n"


def test_a_signal_that_nothing_handles_ends_the_whole_script(shared_broker):
    key = shared_broker.sh("echo up; sleep 999; echo next")
    shared_broker.line(key), shared_broker.started(key)
    assert shared_broker.signal(key, "HUP") is None
    assert (shared_broker.end(key).exit_code, "next" in shared_broker.text(key)) == (129, False)


def test_a_signal_that_cannot_be_sent_is_explained(shared_broker):
    key = shared_broker.assign("sleep", "999")
    shared_broker.started(key)
    assert shared_broker.signal(key, "INFO") == "The job's host has no signal INFO."
    assert shared_broker.signal("999999.0.a", "USR1") == "The job is not on this worker."
    shared_broker.stop(key)


def test_an_adopted_process_takes_signals_but_no_time_limit(shared_broker):
    with subprocess.Popen(["sleep", "60"]) as outside:
        key = shared_broker.assign("sleep", adopt_pid=outside.pid)
        shared_broker.started(key)
        assert shared_broker.seen[key].accepts == ["signal"]
        assert shared_broker.signal(key, "USR1") is None
    assert outside.returncode == -10


def test_a_supervisor_that_has_not_said_what_it_accepts_is_given_no_orders(broker, start_agent):
    """The status file of the first release's supervisor has no `accepts`."""
    agent = start_agent()
    key = broker.assign("sleep", "999", max_wall_s=999)
    broker.started(key)
    agent.kill()
    status = agent.folder(key) / "status"
    status.write_text(status.read_text().replace('"accepts"', '"unknown"'))
    agent.start()
    until(lambda: broker.seen[key].accepts == [])
    assert "older gpudeck" in broker.signal(key, "USR1")
    broker.stop(key)
    assert broker.end(key).exit_code == 143
