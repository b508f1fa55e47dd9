"""Extending, signalling and resuming jobs, through a real broker."""

import pytest

from gpudeck import JobRequest
from gpudeck.errors import Refused
from tests.support.waiting import until

SAVED = {"checkpointed": True, "checkpoint_dir": "/state/checkpoints/1"}


def start(broker, agent, **fields):
    job = broker.client.submit(JobRequest(cmd=["train"], **fields))
    agent.running(job.id)
    return job.id


def limit_in_force(agent):
    return next(iter(agent.held.values())).max_wall_s


def preempt_with_checkpoint(broker, agent, job_id):
    """Leaves the job queued, with its checkpoint on a drained host."""
    broker.client.drain(agent.name)
    agent.obeys_stops = False
    broker.client.preempt(job_id)
    until(lambda: agent.stops)
    agent.finish(job_id, 143, stopped=True, **SAVED)


def test_a_running_job_is_extended_renamed_and_raised(broker):
    agent = broker.agent()
    job_id = start(broker, agent, max_wall_s="1h", cpus=3)
    job = broker.client.edit(job_id, max_wall_s="3d", name="long", priority_delta=4)
    assert (job.state, job.name, job.priority, job.cpus) == ("running", "long", 4, 3)
    until(lambda: limit_in_force(agent) == 3 * 86400)
    broker.client.edit(job_id, max_wall_s=None)
    until(lambda: limit_in_force(agent) is None)
    assert len(agent.assignments) == 1


def test_a_new_time_limit_outlives_the_broker_and_reaches_a_host_that_was_silent(broker):
    agent = broker.agent()
    job_id = start(broker, agent, max_wall_s="1h")
    agent.fall_silent()
    broker.client.edit(job_id, max_wall_s="2h")
    broker.restart()
    agent.listen()
    until(lambda: limit_in_force(agent) == 7200)
    agent.finish(job_id)
    assert broker.client.rerun(job_id).max_wall_s == 7200


def test_a_dry_run_on_a_running_job_changes_nothing(broker):
    agent = broker.agent()
    job_id = start(broker, agent, max_wall_s="1h")
    answer = broker.client.preflight_edit(job_id, max_wall_s="2h")
    assert answer.ok and answer.validation.effective["max_wall_s"] == 7200
    assert broker.client.job(job_id).max_wall_s == 3600


def test_what_a_running_job_holds_cannot_be_edited(broker):
    job_id = start(broker, broker.agent())
    with pytest.raises(Refused, match="only its time limit, name and priority"):
        broker.client.edit(job_id, name="x", cpus=2)
    assert broker.client.job(job_id).name is None


def test_a_time_limit_that_has_passed_is_refused(broker):
    job_id = start(broker, broker.agent(), max_wall_s="1h")
    broker.advance_clock(5)
    with pytest.raises(Refused, match="has already run for"):
        broker.client.edit(job_id, max_wall_s=2)


def test_a_job_of_an_earlier_agent_is_renamed_but_not_extended_or_signalled(broker):
    agent = broker.agent()
    agent.accepts = []
    job_id = start(broker, agent, max_wall_s="1h")
    assert broker.client.edit(job_id, name="kept").name == "kept"
    with pytest.raises(Refused, match="earlier version of the agent"):
        broker.client.edit(job_id, max_wall_s="2h")
    with pytest.raises(Refused, match="earlier version of the agent"):
        broker.client.signal(job_id, "USR1")


def test_an_array_is_extended_in_its_running_and_its_queued_members(broker):
    agent = broker.agent()
    broker.client.submit_array(JobRequest(cmd=["train"], count=3, max_parallel=1, max_wall_s=60))
    agent.running(1)
    assert broker.client.bulk("edit", ["A1"], changes={"max_wall_s": 90}).job_ids == [1, 2, 3]
    until(lambda: limit_in_force(agent) == 90)
    assert broker.client.bulk("edit", ["A1"], changes={"cpus": 2}).job_ids == [2, 3]
    assert len(agent.assignments) == 1


@pytest.mark.parametrize("typed", ["USR1", "sigusr1", 10])
def test_a_signal_is_sent_once_and_recorded(broker, typed):
    agent = broker.agent()
    job_id = start(broker, agent)
    broker.client.signal(job_id, typed)
    assert list(agent.signals.values()) == [(agent.assignments[0].key, "USR1")]
    [event] = broker.client.events(event="job_signalled")
    assert (event.job_id, event.payload["signal"]) == (job_id, "USR1")


def test_a_signal_to_an_array_is_for_its_running_members(broker):
    agent = broker.agent()
    broker.client.submit_array(JobRequest(cmd=["train"], count=3, max_parallel=2))
    agent.running(2)
    outcome = broker.client.bulk("signal", ["A1"], signal="HUP")
    assert (outcome.job_ids, [skip.job_id for skip in outcome.skipped]) == ([1, 2], [3])
    assert [name for _, name in agent.signals.values()] == ["HUP", "HUP"]


def test_a_signal_needs_a_real_name_a_running_job_and_its_owner(broker):
    job_id = start(broker, broker.agent())
    held = broker.client.submit(JobRequest(cmd=["train"], hold=True))
    stranger = broker.client_with(broker.client.create_token("bo").secret)
    with pytest.raises(Refused, match="'USR9' is not a signal"):
        broker.client.signal(job_id, "USR9")
    with pytest.raises(Refused, match="only a running job"):
        broker.client.signal(held.id, "USR1")
    with pytest.raises(Refused) as refusal:
        stranger.signal(job_id, "USR1")
    assert refusal.value.status == 403


def test_a_resumed_job_runs_in_the_old_folders_on_the_old_host(broker):
    agent = broker.agent("b")
    old = start(broker, agent)
    agent.finish(old, 143, reason="wall_timeout", **SAVED)
    broker.agent("a")
    broker.client.drain("b")
    assert broker.client.preflight_rerun(old, resume=True).would_route_to == ["b"]
    new = broker.client.rerun(old, resume=True)
    assert (new.state, new.resume_on, new.resumed_from) == ("queued", "b", old)
    broker.restart()
    broker.client.undrain("b")
    assignment = agent.running(new.id)
    assert assignment.resumes and assignment.job_key == agent.assignments[0].job_key


def test_two_jobs_never_write_to_the_same_folders(broker):
    agent = broker.agent()
    old = start(broker, agent)
    with pytest.raises(Refused, match="may still write"):
        broker.client.rerun(old, resume=True)
    agent.finish(old, 1, **SAVED)
    new = broker.client.rerun(old, resume=True)
    with pytest.raises(Refused, match=f"Job {new.id} is already resuming"):
        broker.client.rerun(old, resume=True)
    plain = broker.client.rerun(new.id)
    assert agent.running(plain.id).job_key != agent.running(new.id).job_key


def test_each_member_of_an_array_resumes_its_own_folders(broker):
    agent = broker.agent()
    broker.client.submit_array(JobRequest(cmd=["train", "{i}"], count=3))
    for job_id, code in ((1, 1), (2, 0), (3, 1)):
        agent.finish(job_id, code, **SAVED)
    new_ids = broker.client.bulk("rerun", ["A1"], failed=True, resume=True).job_ids
    keys = {assignment.job_id: assignment.job_key for assignment in agent.assignments}
    assert [agent.running(job_id).job_key for job_id in new_ids] == [keys[1], keys[3]]


def test_a_resume_says_when_there_is_nothing_to_resume_from(broker):
    agent = broker.agent()
    empty, pruned = start(broker, agent), start(broker, agent)
    agent.finish(empty, 1)
    agent.finish(pruned, 1, **SAVED)
    agent.checkpoints.clear()
    assert "left nothing" in broker.client.rerun(empty, resume=True).warning
    with pytest.raises(Refused, match="no longer on a"):
        broker.client.rerun(pruned, resume=True)


@pytest.mark.parametrize("changes", [{"host_pin": "big"}, {"gpus": 2}])
def test_a_resume_that_the_old_host_cannot_run_is_refused(broker, changes):
    agent = broker.agent("small", [24])
    old = start(broker, agent)
    agent.finish(old, 1, **SAVED)
    broker.agent("big", [24, 24])
    with pytest.raises(Refused, match="are on small"):
        broker.client.rerun(old, resume=True, **changes)


def test_an_edit_of_the_host_says_which_checkpoint_it_leaves_behind(broker):
    agent = broker.agent("a")
    job_id = start(broker, agent, preemptible=True)
    preempt_with_checkpoint(broker, agent, job_id)
    other = broker.agent("b")
    for same_place in ("a", None):
        assert broker.client.edit(job_id, host_pin=same_place).resume_on == "a"
    [warning] = broker.client.preflight_edit(job_id, host_pin="b").validation.warnings
    assert "(/state/checkpoints/1) stays behind on a" in warning
    assert broker.client.edit(job_id, host_pin="b").warning == warning
    assert not other.running(job_id).resumes
    assert broker.client.job(job_id).warning == warning


def test_an_edit_that_the_host_of_the_checkpoint_cannot_run_is_refused(broker):
    agent = broker.agent("small", [24])
    job_id = start(broker, agent, preemptible=True)
    preempt_with_checkpoint(broker, agent, job_id)
    broker.agent("big", [24, 24])
    with pytest.raises(Refused, match="resumes from its files on small"):
        broker.client.edit(job_id, gpus=2)
