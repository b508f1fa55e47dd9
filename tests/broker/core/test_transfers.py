"""Which jobs take files from another host, and when they must wait instead."""

import pytest

from gpudeck_broker.core import lifecycle, transfers


def add_host(sim, name, *, transfers_files=True):
    sim.add_host(name, cpus=1)
    sim.heartbeats[name] = beat = sim.heartbeats[name].model_copy(deep=True)
    beat.facts.features = ["input_from"] if transfers_files else []
    sim.heartbeat(name)


def review(sim):
    transfers.review(sim.cluster)
    sim.settle()


@pytest.fixture(autouse=True)
def hosts(sim):
    add_host(sim, "a")


def test_an_older_agent_is_passed_over_with_the_reason(sim):
    add_host(sim, "old", transfers_files=False)
    parent = sim.submit(host_pin="a")
    [error] = sim.draft(input_from=parent.id, host_pin="old").messages("error")
    assert "too old for input_from" in error
    child = sim.submit(input_from=parent.id)
    sim.submit(host_pin="a", priority_delta=5)
    sim.end(parent, wrote_files=True)
    assert child.state == "queued"


def test_what_has_no_outputs_to_take_is_refused(sim):
    in_a_folder = sim.submit(cwd="/data")
    sim.submit_all(count=101)
    for named, message in [
        (in_a_folder.id, "no private folder"),
        ("A2", "not from a whole array"),
        ("2-102", "at most 100"),
    ]:
        assert message in sim.draft(input_from=named).messages("error")[0]


def test_outputs_are_kept_until_the_child_has_ended(sim):
    parent = sim.submit()
    child = sim.submit(input_from=parent.id)
    kept = transfers.folders_to_keep(sim.cluster, "a")
    sim.end(parent, wrote_files=True)
    assert kept == transfers.folders_to_keep(sim.cluster, "a") == [f"1.{parent.spec.nonce}"]
    sim.end(child)
    assert transfers.folders_to_keep(sim.cluster, "a") == []


def test_a_queued_child_follows_its_parents_host(sim):
    add_host(sim, "b")
    parent = sim.run_once(1, {"wrote_files": True}, host_pin="a")
    busy = sim.submit(host_pin="b")
    child = sim.submit(input_from=parent.id, host_pin="b")
    sim.fall_silent("a")
    review(sim)
    sim.end(busy)
    assert sim.wait_reason(child) == "waits for a, which has the outputs of job 1 but is stale"
    assert sim.eta_fields(child).get("eta_start_p50_s") is None
    sim.heartbeat("a")
    review(sim)
    assert child.state == "running"


@pytest.mark.parametrize("is_able", [True, False])
def test_a_preempted_job_moves_only_to_a_host_that_can_receive_it(sim, is_able):
    job = sim.submit(preemptible=True)
    sim.submit(priority_delta=10)
    sim.wait(10)
    sim.end(job, 143, checkpointed=True)
    review(sim)
    assert "waits for a, which has its checkpoint" in sim.wait_reason(job)
    add_host(sim, "b", transfers_files=is_able)
    review(sim)
    expected = ("running", "b") if is_able else ("queued", "a")
    assert (job.state, job.adjustments.resume_on) == expected


def test_a_move_is_called_off_when_the_host_with_the_files_goes_away(sim):
    job = sim.submit(preemptible=True)
    sim.submit(priority_delta=10)
    sim.wait(10)
    sim.end(job, 143, checkpointed=True)
    add_host(sim, "b")
    transfers.review(sim.cluster)
    lifecycle.schedule(sim.cluster)
    assert job.worker == "b"
    sim.fall_silent("a")
    lifecycle.preempt(sim.cluster, job.live, "the absence of a")
    review(sim)
    assert job.state == "queued"
    assert sim.wait_reason(job).startswith("waits for a, which has its checkpoint")


def test_a_job_keeps_the_host_that_is_being_cleared_for_it_through_a_review(sim):
    job = sim.submit(preemptible=True)
    urgent = sim.submit(priority_delta=10)
    sim.wait(10)
    sim.end(job, 143, checkpointed=True)
    sim.act("hold", job)
    sim.end(urgent)
    sim.submit(preemptible=True, priority_delta=-5)
    sim.act("release", job)
    sim.wait(10)
    assert sim.wait_reason(job) == "waits for preempted jobs to stop on a"
    review(sim)
    assert sim.wait_reason(job) == "waits for preempted jobs to stop on a"


def test_a_script_that_is_not_sent_along_gets_a_warning(sim):
    parent = sim.submit().id

    def warnings(script, **fields):
        return sim.draft(cmd=["python", script], input_from=parent, **fields).messages("warning")

    [warning] = warnings("eval.py")
    assert "Unless eval.py is among them" in warning
    assert not warnings("/opt/eval.py") and not warnings("eval.py", files={"eval.py": ""})


def test_heartbeats_share_one_search_for_the_folders_to_keep_until_a_job_changes(sim):
    parent = sim.submit()
    child = sim.submit(input_from=parent.id)
    kept = transfers.folders_to_keep(sim.cluster, "a")
    sim.heartbeat("a")
    sim.wait(5)
    assert transfers.folders_to_keep(sim.cluster, "a") is kept
    sim.act("cancel", child)
    assert kept and transfers.folders_to_keep(sim.cluster, "a") == []
