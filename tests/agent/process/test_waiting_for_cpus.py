"""An attempt that was assigned ahead of time starts only once its CPUs are free."""

import time
from contextlib import closing

import pytest

from gpudeck.models.agent import CPUS_STAYED_BUSY, MAX_CPU_WAIT_S
from gpudeck_agent.supervisor.journal import Journal
from gpudeck_agent.supervisor.system import boot_id
from tests.support.agent import wait_for
from tests.support.waiting import until


@pytest.fixture
def blocker(broker, start_agent, tmp_path):
    """An agent whose one CPU is taken until the file `go` exists."""
    agent = start_agent()
    broker.started(broker.sh(wait_for(tmp_path / "go")))
    yield agent
    (tmp_path / "go").touch()


def test_an_attempt_is_handed_back_unstarted_if_the_cpus_stay_busy(broker, blocker, tmp_path):
    too_many = broker.assign("touch", str(tmp_path / "ran"), host_cpus=1)
    assert broker.end(too_many).reason == CPUS_STAYED_BUSY
    assert broker.end(broker.assign("true", host_cpus=2)).exit_code == 0
    assert not (tmp_path / "ran").exists()


def test_a_restarted_agent_goes_on_waiting(broker, blocker, tmp_path):
    key = broker.assign("touch", str(tmp_path / "ran"), host_cpus=1)
    until(lambda: key in broker.seen)
    blocker.kill()
    blocker.start()
    assert broker.end(key).reason == CPUS_STAYED_BUSY
    assert not (tmp_path / "ran").exists()


def test_a_waiting_attempt_that_is_stopped_never_starts(broker, blocker, tmp_path):
    key = broker.assign("touch", str(tmp_path / "ran"), host_cpus=1)
    until(lambda: key in broker.seen)
    broker.stop(key)
    assert broker.end(key).exit_code is None
    (tmp_path / "go").touch()
    assert broker.end(broker.assign("true")).exit_code == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_an_attempt_that_a_stalled_supervisor_runs_meanwhile_is_not_handed_back(broker, blocker):
    assigned_at = time.monotonic()
    key = broker.assign("true", host_cpus=1)
    until(lambda: key in broker.seen)
    blocker.freeze()
    try:
        if time.monotonic() > assigned_at + MAX_CPU_WAIT_S * 0.9:
            pytest.skip("this machine was too slow to catch the attempt while it waited")
        with closing(Journal(str(blocker.folder(key)))) as journal:
            now = time.monotonic()
            journal.add(boot=boot_id(), started_at=now, ended_at=now, exit_code=7)
    finally:
        blocker.thaw()
    assert (broker.end(key).exit_code, broker.end(key).reason) == (7, None)
