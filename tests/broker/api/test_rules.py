"""An admin's rules hold for users, and every change says who made it."""

import pytest

from gpudeck import JobRequest, Refused
from tests.support.waiting import until

DAY_S = 86400
RULES = """
[limits]
max_priority = 5
max_wall_s = "3d"

[projects.deadline]
priority = 50
members = ["ana"]
folders = ["/data/deadline"]

[projects.open]
priority = 2

[profiles.greedy]
priority_delta = 100
max_wall_s = "30d"
"""


def request(**fields):
    return JobRequest(**{"cmd": ["train"], "force": True} | fields)


@pytest.fixture
def lab(broker):
    broker.configure(RULES)
    broker.ana, broker.bo = broker.client_as("ana"), broker.client_as("bo")
    broker.boss = broker.client_as("boss", "admin")
    return broker


def test_the_preflight_names_the_rule_that_refuses_a_user(lab):
    cases = [
        ({"priority_delta": 6}, "priority_delta", r"max_priority in \[limits\]"),
        ({"max_wall_s": "4d"}, "max_wall_s", r"max_wall_s in \[limits\]"),
        (
            {"checkpoint_grace_s": "30d"},
            "checkpoint_grace_s",
            r"10m allowed for users \(max_grace_s in \[limits\]",
        ),
        ({"project": "DEADLINE"}, "project", r"members in \[projects.deadline\]"),
    ]
    queued = lab.bo.submit(request())
    for fields, field, rule in cases:
        problems = lab.bo.preflight(request(**fields)).validation.problems
        [error] = [problem for problem in problems if problem.severity == "error"]
        assert error.field == field
        assert lab.bo.preflight(request(**fields | error.offers[0].changes)).ok
        with pytest.raises(Refused, match=rule):
            lab.bo.submit(request(**fields))
        for change in (lab.bo.edit, lab.bo.rerun):
            with pytest.raises(Refused, match=rule):
                change(queued.id, **fields)
        for action in ("edit", "rerun"):
            with pytest.raises(Refused, match=rule):
                lab.bo.bulk(action, [queued.id], changes=fields)
        assert lab.boss.preflight(request(**fields)).ok
    with pytest.raises(Refused, match="chosen because of the job's folder"):
        lab.bo.submit(request(cwd="/data/deadline/run"))
    with pytest.raises(Refused, match="only for its members"):
        lab.bo.adopt("a", 1, project="deadline")
    assert lab.ana.submit(request(project="deadline", priority_delta=5)).priority == 55


def test_the_limits_apply_to_what_a_user_leaves_to_defaults(lab):
    for fields in ({}, {"profile": "greedy"}):
        validation = lab.bo.preflight(request(**fields)).validation
        assert validation.sources["max_wall_s"] == "[limits] max_wall_s"
        job = lab.bo.submit(request(**fields))
        assert (job.max_wall_s, job.priority) == (3 * DAY_S, 5 if fields else 0)
        for editor in (lab.bo, lab.boss):
            edited = editor.edit(job.id, name="renamed")
            assert (edited.max_wall_s, edited.priority) == (job.max_wall_s, job.priority)
        assert lab.boss.rerun(job.id).max_wall_s == 3 * DAY_S
    assert lab.boss.submit(request()).max_wall_s is None


def test_the_grace_time_is_limited_only_where_an_admin_has_set_a_limit(broker):
    bo, profile = broker.client_as("bo"), '[profiles.slow]\ncheckpoint_grace_s = "9h"\n'
    broker.configure(profile)
    older = bo.submit(request(checkpoint_grace_s="2h"))
    broker.configure(f'{profile}[limits]\nmax_grace_s = "1h"')
    assert bo.edit(older.id, name="renamed").checkpoint_grace_s == 7200
    job = bo.submit(request(profile="slow"))
    assert job.checkpoint_grace_s == 3600
    assert broker.client_as("boss", "admin").edit(job.id, name="seen").checkpoint_grace_s == 3600


def test_a_running_job_cannot_be_edited_past_the_limits(lab):
    job = lab.bo.submit(request(max_wall_s="1h"))
    lab.agent().running(job.id)
    for fields in ({"max_wall_s": "4d"}, {"priority_delta": 1000}):
        with pytest.raises(Refused, match=r"\[limits\]"):
            lab.bo.edit(job.id, **fields)
    assert lab.bo.edit(job.id, max_wall_s=None).max_wall_s == 3 * DAY_S


def test_a_job_that_is_older_than_a_rule_can_be_renamed_but_not_rerun(broker):
    bo = broker.client_as("bo")
    job = bo.submit(request(priority_delta=100, max_wall_s="9d", project="deadline"))
    broker.configure(RULES)
    assert bo.edit(job.id, name="old").max_wall_s == 9 * DAY_S
    with pytest.raises(Refused, match="max_priority"):
        bo.rerun(job.id)
    [event] = until(lambda: broker.client.events(event="config_changed"))
    assert event.payload["changes"]["limits.max_priority"] == {"from": None, "to": 5}


def test_an_admins_hold_stays_until_an_admin_ends_it(lab):
    job = lab.bo.submit(request())
    lab.bo.hold(job.id)
    lab.boss.hold(job.id)
    lab.restart()
    held = lab.bo.hold(job.id)
    assert (held.held_by, held.wait_reason) == ("boss", "held by the admin boss")
    for undo in (lab.bo.release, lambda job_id: lab.bo.edit(job_id, hold=None)):
        with pytest.raises(Refused, match="only an admin can release"):
            undo(job.id)
    assert lab.bo.bulk("release", owner="bo").job_ids == []
    assert lab.bo.bulk("edit", [job.id], changes={"hold": False}).job_ids == []
    assert lab.bo.edit(job.id, name="renamed").held_by == "boss"

    lab.boss.release(job.id)
    lab.bo.hold(job.id)
    assert not lab.bo.release(job.id).held
    assert lab.boss.edit(job.id, hold=True).held_by == "boss"
    assert lab.bo.cancel(job.id).state == "cancelled"


def test_a_rerun_does_not_get_round_an_admins_hold(lab):
    held, free = lab.bo.submit_array(request(count=2)).job_ids
    lab.boss.hold(held)
    with pytest.raises(Refused, match="is held by the admin boss; only an admin can rerun"):
        lab.bo.rerun(held)
    outcome = lab.bo.bulk("rerun", [f"A{held}"])
    assert (len(outcome.job_ids), [each.job_id for each in outcome.skipped]) == (1, [held])

    lab.bo.cancel(held)
    lab.restart()
    with pytest.raises(Refused, match="ended while held by the admin boss"):
        lab.bo.rerun(held)
    assert lab.boss.rerun(held).owner == "bo"

    lab.boss.hold(free)
    lab.boss.release(free)
    assert not lab.bo.rerun(free).held


@pytest.mark.parametrize("priority", [-10, 500])
def test_an_admins_priority_stays(lab, priority):
    job = lab.ana.submit(request(priority_delta=5))
    lab.boss.edit(job.id, priority_delta=priority)
    lab.restart()
    for undo in ({"priority_delta": 5}, {"priority_delta": None}, {"project": "deadline"}):
        with pytest.raises(Refused, match="admin boss set the"):
            lab.ana.edit(job.id, **undo)
    assert lab.ana.edit(job.id, name="renamed").priority == priority
    with pytest.raises(Refused, match="admin boss set the"):
        lab.ana.edit(job.id, priority_delta=1)
    assert lab.boss.edit(job.id, priority_delta=0).priority == 0


def test_an_admin_limits_and_preempts_any_running_job(broker):
    bo, agent = broker.client_as("bo"), broker.agent()
    job = bo.submit(request())
    key = agent.running(job.id).key
    broker.client.edit(job.id, max_wall_s="2h")
    until(lambda: agent.held[key].max_wall_s == 7200)
    with pytest.raises(Refused, match="set the time limit"):
        bo.edit(job.id, max_wall_s=None)
    with pytest.raises(Refused, match="not submitted as preemptible"):
        bo.preempt(job.id)
    broker.client.preempt(job.id)
    until(lambda: len(agent.assignments) == 2)
    assert agent.assignments[1].max_wall_s == 7200
    assert bo.attempts(job.id)[0].termination_reason == "preempted"


def test_one_request_reaches_all_of_a_persons_jobs(lab):
    lab.bo.submit_array(request(count=3))
    hers = lab.ana.submit(request())
    with pytest.raises(Refused, match="Only bo or an admin"):
        lab.ana.bulk("cancel", owner="bo")
    assert lab.boss.bulk("hold", ["3-4"], owner="bo").job_ids == [3]
    assert lab.boss.bulk("cancel", owner="bo").job_ids == [1, 2, 3]
    assert lab.ana.job(hers.id).state == "queued"


def test_an_edit_is_recorded_with_its_editor_and_values_but_no_secret(lab):
    job = lab.ana.submit(request(env={"KEY": "hunter2", "SAME": "x"}))
    lab.boss.edit(job.id, priority_delta=-3, cmd=["train", "a b"], env={"KEY": "swordfish"})
    [event] = lab.ana.events(event="job_edited")
    assert event.payload["by"] == "boss"
    assert event.payload["changes"] == {
        "cmd": {"from": "train", "to": "train 'a b'"},
        "env.KEY": {"from": "***", "to": "***"},
        "priority_delta": {"from": 0, "to": -3},
        "priority": {"from": 0, "to": -3},
    }


def test_every_change_names_who_made_it(lab):
    agent = lab.agent()
    running = lab.bo.submit(request())
    agent.running(running.id)
    lab.boss.drain("a", reason="new driver")
    queued = lab.boss.rerun(running.id)
    for change in (lab.boss.hold, lab.boss.release, lab.boss.cancel):
        change(queued.id)
    lab.boss.undrain("a")
    lab.boss.cancel(running.id)
    lab.boss.revoke_token("bo")
    assert [event.event for event in lab.boss.events() if event.payload.get("by") == "boss"] == [
        "worker_drained",
        "job_submitted",
        "job_held",
        "job_released",
        "job_cancelled",
        "worker_undrained",
        "job_stopping",
        "token_revoked",
    ]


def test_health_points_out_several_users_without_limits(broker):
    broker.client_as("ana")
    assert broker.client.health().advice == []
    broker.client_as("bo")
    assert "[limits]" in broker.client.health().advice[0]
    broker.configure(RULES)
    assert broker.client.health().advice == []


@pytest.mark.parametrize(
    "line", ['max_wall_s = "3 dayz"', "max_priorty = 5", 'notify_targets = ["ntfy.lab/ana"]']
)
def test_a_mistake_in_the_limits_is_named_and_lifts_no_rule(lab, line):
    lab.configure(f"[limits]\n{line}")
    [warning] = lab.bo.health().warnings
    assert "line 2, in [limits]" in warning
    assert not lab.bo.preflight(request(priority_delta=6)).ok
