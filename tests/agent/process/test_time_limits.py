"""A running job's time limit can be changed, and a signal can warn of it."""

import pytest

from tests.support.agent import wait_for
from tests.support.waiting import until

LOOP = "echo up; while :; do sleep 0.05; done"


def test_a_limit_can_be_set_on_a_running_job(shared_broker):
    key = shared_broker.assign("sleep", "999")
    shared_broker.started(key)
    assert shared_broker.seen[key].accepts == ["signal", "time_limit", "tunnel"]
    shared_broker.set_time_limit(key, 0.5)
    assert shared_broker.end(key).reason == "wall_timeout"
    assert "0.5 s" in shared_broker.end(key).detail


@pytest.mark.slow
@pytest.mark.parametrize("new_limit", [999, None])
def test_an_extended_limit_holds_through_a_restart_of_the_agent(broker, start_agent, new_limit):
    agent = start_agent()
    key = broker.sh("sleep 3; echo done", max_wall_s=2)
    broker.started(key)
    broker.set_time_limit(key, new_limit)
    agent.kill()
    broker.time_limits.clear()
    agent.start()
    assert (broker.output(key), broker.end(key).reason) == ("done\n", None)
    assert broker.seen[key].max_wall_s == new_limit


def test_the_limit_of_a_job_that_has_not_started_can_be_changed(broker, start_agent):
    agent, broker.refusing = start_agent(), {"/blobs": 503}
    key = broker.assign("sleep", "999", manifest=broker.manifest({"file": b""}), max_wall_s=999)
    broker.set_time_limit(key, 0.3)
    assert broker.signal(key, "USR1") == "The job has not started yet."
    agent.kill()
    broker.time_limits.clear()
    broker.refusing = {}
    agent.start()
    assert "0.3 s" in broker.end(key).detail


def test_a_job_that_is_past_its_limit_says_that_it_takes_no_new_one(shared_broker, tmp_path):
    key = shared_broker.sh(f"trap '' TERM; {wait_for(tmp_path / 'go')}", max_wall_s=0.3, grace_s=99)
    until(
        lambda: (
            key in shared_broker.seen and shared_broker.seen[key].accepts == ["signal", "tunnel"]
        )
    )
    (tmp_path / "go").touch()
    assert shared_broker.end(key).reason == "wall_timeout"


def test_the_warning_comes_once_and_again_after_an_extension(shared_broker):
    script = f"trap 'echo warned' USR1; {LOOP}"
    key = shared_broker.sh(script, max_wall_s=999, warn_signal="USR1", warn_before_s=998.5)
    until(lambda: "warned" in shared_broker.text(key))
    shared_broker.set_time_limit(key, 998.9)  # the new time for the warning has passed too
    shared_broker.set_time_limit(key, 1001)
    until(lambda: shared_broker.text(key).count("warned") == 2)
    shared_broker.stop(key)
    assert shared_broker.output(key).count("warned") == 2


@pytest.mark.parametrize(("code", "reason"), [(0, None), (3, "wall_timeout")])
def test_an_exit_after_the_warning_is_a_timeout_unless_the_code_is_0(shared_broker, code, reason):
    script = f"trap 'exit {code}' USR2; {LOOP}"
    end = shared_broker.end(
        shared_broker.sh(script, max_wall_s=999, warn_signal="USR2", warn_before_s=998.5)
    )
    assert (end.exit_code, end.reason, end.stopped) == (code, reason, False)
    assert ("SIGUSR2" in end.detail) if code else ("counts as completed" in end.note)


def test_a_failure_before_the_warning_is_no_timeout(shared_broker):
    end = shared_broker.end(
        shared_broker.sh("exit 3", max_wall_s=999, warn_signal="USR1", warn_before_s=60)
    )
    assert (end.exit_code, end.reason) == (3, None)


def test_a_warning_that_would_precede_the_start_comes_half_way(shared_broker):
    script = f"sleep 0.3; trap 'exit 3' USR1; {LOOP}"
    assert (
        shared_broker.end(
            shared_broker.sh(script, max_wall_s=3, warn_signal="USR1", warn_before_s=60)
        ).exit_code
        == 3
    )


def test_a_job_starts_only_before_its_deadline(shared_broker, tmp_path):
    late = shared_broker.sh(f"touch {tmp_path}/ran", start_within_s=0)
    in_time = shared_broker.sh("echo ran", start_within_s=60)
    assert shared_broker.end(late).reason == "missed_start_deadline"
    assert shared_broker.output(in_time) == "ran\n"
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
def test_staging_is_given_up_at_the_deadline_or_a_restart(broker, start_agent, restarts):
    agent, broker.refusing = start_agent(), {"/blobs": 503}
    manifest = broker.manifest({"file": b""})
    key = broker.assign("true", manifest=manifest, start_within_s=600 if restarts else 0.5)
    until(lambda: key in broker.seen)
    if restarts:
        agent.kill()
        broker.refusing = {}
        agent.start()
    assert broker.end(key).reason == "missed_start_deadline"
    assert broker.seen[key].started_ago_s is None
