"""Changing jobs that exist, one by one and in bulk."""

import pytest

from gpudeck import GpudeckError, JobRequest, Refused
from tests.support.waiting import until


def submit(broker, *cmd, **fields):
    return broker.client.submit(JobRequest(cmd=list(cmd or ["train"]), **fields))


def test_cancel_stops_a_running_job_and_is_harmless_twice(broker):
    agent = broker.agent()
    job = submit(broker)
    agent.running(job.id)
    assert broker.client.cancel(job.id, reason="wrong data").stopping == "cancelled"
    assert "wrong data" in broker.client.wait(job.id).termination_detail
    assert broker.http.post(f"/jobs/{job.id}/cancel").json()["state"] == "cancelled"
    with pytest.raises(Refused, match="already ended"):
        broker.client.hold(job.id)


def test_a_preempted_job_comes_back_under_its_id(broker):
    agent = broker.agent()
    job = submit(broker, preemptible=True)
    agent.write(job.id, "first\n")
    following = broker.client.follow(job.id)
    assert next(following) == b"first\n"
    broker.client.preempt(job.id)
    broker.client.read_log(job.id, attempt=0, offset=6, wait_s=30)
    agent.finish(job.id, output="second\n")
    assert list(following) == [b"second\n"]
    assert [a.termination_reason for a in broker.client.attempts(job.id)] == ["preempted", None]


def test_an_edit_changes_only_what_it_names(broker):
    agent = broker.agent("a", [24], tags=["fast"])
    needs = {"needs": ["fast"]}
    job = submit(broker, hold=True, env={"A": "1", "B": "2"}, name="old", requires=needs, gpus=1)
    assert not broker.client.preflight_edit(job.id, vram_gb=99).ok
    changes = {"env": {"A": "***", "B": None, "C": "3"}, "requires": {"idempotent": True}}
    edited = broker.client.edit(job.id, name=None, priority_delta=5, **changes)
    assert (edited.held, edited.name, edited.priority, edited.gpus) == (True, None, 5, 1)
    assert (edited.requires.needs, edited.requires.idempotent) == (["fast"], True)
    broker.restart()
    broker.client.release(job.id)
    assert agent.running(job.id).env == {"A": "1", "C": "3"}
    with pytest.raises(Refused, match="only its time limit"):
        broker.client.edit(job.id, gpus=2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"count": 3}, "cannot be edited"),
        ({"nmae": "x"}, "'name'"),
        ({"depends_on": [1]}, "before"),
    ],
)
def test_a_bad_edit_leaves_the_job_as_it_was(broker, changes, cause):
    job = submit(broker, name="kept")
    with pytest.raises(Refused, match=cause):
        broker.client.edit(job.id, **{"name": "lost"} | changes)
    assert broker.client.job(job.id).name == "kept"


def test_a_rerun_has_the_owner_and_the_secrets_of_the_original(broker):
    agent = broker.agent()
    job = broker.client_as("ana").submit(JobRequest(cmd=["t"], env={"KEY": "secret"}, hold=True))
    again = broker.client.rerun(job.id, cpus=2)
    assert (again.id, again.owner, again.held, again.cpus) == (2, "ana", False, 2)
    assert agent.running(again.id).env == {"KEY": "secret", "OMP_NUM_THREADS": "2"}


def test_the_failed_members_of_an_array_run_again_with_their_values(broker):
    agent = broker.agent()
    sweep = [{"key": "lr", "values": ["a", "b", "c"]}]
    broker.client.submit_array(JobRequest(cmd=["t", "{lr}"], sweep=sweep))
    for job_id, code in ((1, 1), (2, 0), (3, 1)):
        agent.finish(job_id, code)
    broker.restart()
    outcome = broker.client.bulk("rerun", ["A1"], failed=True)
    assert (outcome.job_ids, outcome.array_ids) == ([4, 5], [4])
    assert [agent.running(job_id).cmd[1] for job_id in (4, 5)] == ["a", "c"]
    assert broker.client.rerun(2).cmd == ["t", "b"]


def test_a_failed_chain_runs_again_in_order(broker):
    agent = broker.agent()
    submit(broker, "a"), submit(broker, "b", depends_on=[1]), submit(broker, "c", depends_on=[2])
    agent.finish(1, 1)
    assert "job 1" in broker.client.job(3).termination_detail
    with pytest.raises(Refused, match="--chain"):
        broker.client.rerun(2)
    assert broker.client.bulk("rerun", [1], chain=True).job_ids == [4, 5, 6]
    assert [broker.client.job(n).depends_on for n in (4, 5, 6)] == [[], [4], [5]]
    for job_id in (4, 5, 6):
        agent.finish(job_id)
    assert broker.client.job(6).state == "completed"


def test_one_action_reruns_the_failures_of_a_host(broker):
    bad, good = broker.agent("bad"), broker.agent("good")
    submit(broker, host_pin="bad"), submit(broker, host_pin="good")
    bad.finish(1, 1), good.finish(2, 1)
    outcome = broker.client.bulk("rerun", failed_on="bad", changes={"host_pin": "good"})
    assert outcome.job_ids == [3]
    good.running(3)


def test_a_bulk_action_says_what_it_left_out(broker):
    broker.client.submit_array(JobRequest(cmd=["t"], count=3))
    broker.client.cancel(2)
    outcome = broker.client.bulk("hold", [f"1-{10**14}", 99])
    assert outcome.job_ids == [1, 3]
    assert [(s.job_id, s.detail[:19]) for s in outcome.skipped] == [
        (2, "Job 2 has already e"),
        (99, "There is no job 99;"),
    ]
    assert broker.client.bulk("edit", ["A1"], changes={"cpus": 3}).job_ids == [1, 3]
    assert (broker.client.job(3).cpus, broker.client.job(3).held) == (3, True)


def test_a_drained_card_takes_no_job_until_it_is_undrained(broker):
    agent = broker.agent("a", [24])
    assert broker.client.drain("a", gpu=0).gpus[0].draining
    broker.restart()
    agent.beat()
    job = submit(broker, gpus=1)
    assert job.state == "queued"
    broker.client.undrain("a")
    agent.running(job.id)
    with pytest.raises(Refused, match="did you mean 'a'"):
        broker.client.drain("A")


def test_the_timeline_has_the_past_and_the_forecast(broker):
    agent = broker.agent("a", [24])
    for _ in range(3):
        submit(broker, "python", "train.py", gpus=1, max_wall_s=600)
    agent.finish(1)
    agent.running(2)
    bars = broker.client.timeline().bars
    assert [(bar.job_id, bar.state, bar.forecast) for bar in bars] == [
        (1, "completed", False),
        (2, "running", False),
        (3, "queued", True),
    ]
    assert {(bar.worker, *bar.gpu_indices, bar.label) for bar in bars} == {
        ("a", 0, "python train.py")
    }
    assert broker.client.timeline(project="other").bars == []


def test_a_follower_ends_with_a_job_that_is_cancelled_between_two_attempts(broker):
    agent = broker.agent()
    job = submit(broker, max_retries=1, retry_delay_s=3600)
    agent.finish(job.id, 1, output="first\n")
    following = broker.client.follow(job.id)
    assert next(following) == b"first\n"
    broker.client.cancel(job.id)
    assert list(following) == []


def test_a_bulk_cancel_stops_an_orphan_when_its_host_returns(broker):
    agent = broker.agent()
    job = submit(broker)
    agent.running(job.id)
    agent.fall_silent()
    until(lambda: broker.advance_clock(2 * 86400) or broker.client.job(job.id).state == "orphaned")
    assert broker.client_as("ana").bulk("cancel", [job.id]).job_ids == []
    assert broker.client.bulk("cancel", [job.id]).job_ids == [job.id]
    agent.report()
    assert [stop.reason for stop in agent.stops] == ["cancelled"]


def test_ranges_that_overlap_cannot_name_jobs_without_end(broker):
    broker.client.submit_array(JobRequest(cmd=["t"], count=1000, hold=True))
    with pytest.raises(Refused, match="name fewer"):
        broker.client.bulk("hold", [f"1-{1000 + n}" for n in range(2000)])


def test_a_new_profile_lies_under_what_the_user_gave_and_replaces_the_old_one(broker):
    broker.configure(
        '[profiles.old]\nenv = {A = "old", B = "old"}\nrequires = {needs = ["slow"]}\n'
        '[profiles.new]\nenv = {A = "new"}\nrequires = {needs = ["fast"]}'
    )
    agent = broker.agent(tags=["slow", "fast"])
    job = submit(broker, profile="old", env={"C": "mine"}, requires={"idempotent": True})
    again = broker.client.rerun(job.id, profile="new")
    assert (again.requires.needs, again.requires.idempotent) == (["fast"], True)
    assert agent.running(again.id).env == {"A": "new", "C": "mine"}


def test_an_edit_keeps_the_project_that_the_folder_of_staged_files_implied(broker):
    broker.configure('[projects.vision]\npriority = 7\nfolders = ["/data/vision"]')
    job = submit(broker, cwd="/data/vision", files={"a.txt": "a"})
    edited = broker.client.edit(job.id, name="renamed")
    assert (edited.project, edited.priority) == ("vision", 7)


def test_a_rerun_that_is_repeated_with_its_key_makes_one_job(broker):
    job = submit(broker)
    assert [broker.client.rerun(job.id, idempotency_key="k", cpus=2).id for _ in "ab"] == [2, 2]
    with pytest.raises(GpudeckError, match="bulk"):
        broker.client.rerun(job.id, count=3)
    assert broker.client.jobs().total == 2


def test_the_timeline_bears_a_job_that_expects_to_run_for_ever(broker):
    agent = broker.agent("a", [24])
    submit(broker, gpus=1), submit(broker, gpus=1)
    agent.use(1, progress=1e-12, remaining_s=1e12)
    broker.advance_clock(2)
    assert broker.client.timeline().bars[0].end is None
