"""Jobs that wait for other jobs or arrays, and what a parent's end means for them."""

import random

import pytest

from gpudeck.models.state import State
from gpudeck_broker.core import lifecycle
from gpudeck_broker.core.model import RunOutcome


@pytest.fixture(autouse=True)
def host(sim):
    sim.add_host()


def chain(sim, length, **first):
    jobs = sim.queue(**first)
    for _ in range(length - 1):
        jobs += sim.queue(depends_on=[jobs[-1].id])
    sim.settle()
    return jobs


def states(jobs):
    return [job.state for job in jobs]


def test_a_chain_runs_in_turn(sim):
    a, b, c = chain(sim, 3)
    assert sim.wait_reason(c) == f"waits for job {b.id}"
    sim.end(a)
    assert states([a, b, c]) == ["completed", "running", "queued"]
    assert sim.events(a) == ["job_submitted", "job_dispatched", "job_started", "job_completed"]


@pytest.mark.parametrize("how", ["failed", "was cancelled", "timed out in the queue"])
def test_a_bad_end_cancels_the_whole_chain_and_names_the_cause(sim, how):
    first = {"cpus": 9, "force": True, "scheduling_timeout_s": 5} if "timed" in how else {}
    a, b, c = chain(sim, 3, **first)
    if how == "was cancelled":
        sim.act("cancel", a)
    sim.wait(5)
    if a.live:
        sim.end(a, 1)
    for job in (b, c):
        assert (job.state, job.reason, job.cause_id) == ("cancelled", "dependency_failed", a.id)
        assert f"job {a.id}, which {how}" in job.detail


def test_a_chain_of_thousands_is_cancelled(sim):
    jobs = chain(sim, 1500)
    sim.end(jobs[0], 1)
    assert set(states(jobs[1:])) == {"cancelled"}


def test_a_success_that_has_left_memory_still_counts(sim):
    parent = sim.run_once(1)
    sim.cluster.recent.clear()
    assert sim.submit(depends_on=[parent.id]).state is State.RUNNING


def test_a_parent_that_has_already_failed_cancels_at_once(sim):
    parent = sim.run_once(1, {"exit_code": 1})
    assert "cancelled at once" in sim.draft(depends_on=[parent.id]).messages("warning")[0]
    assert sim.submit(depends_on=[parent.id]).cause_id == parent.id


def test_a_large_array_with_a_failed_parent_ends_once(sim):
    parent = sim.run_once(1, {"exit_code": 1})
    assert {job.cause_id for job in sim.submit_all(count=7000, depends_on=[parent.id])} == {
        parent.id
    }
    assert sim.events()[-3:] == ["job_submitted", "job_cancelled", "array_ended"]


def test_an_unknown_parent_is_refused(sim):
    [error] = sim.draft(depends_on=[sim.submit().id, 99, "A7"]).messages("error")
    assert "99, A7" in error


def test_any_exit_waits_for_the_end_whatever_it_is(sim):
    parents = [sim.submit(), sim.submit()]
    child = sim.submit(depends_on=["1-2"], depends_on_any_exit=True)
    sim.end(parents[0], 1)
    assert child.state is State.QUEUED
    sim.end(parents[1])
    assert child.state is State.RUNNING


def test_a_retry_is_not_an_end(sim):
    a, b = chain(sim, 2, max_retries=1)
    sim.end(a, 1)
    assert states([a, b]) == ["running", "queued"]
    sim.end(a)
    assert b.state is State.RUNNING


def test_a_job_waits_for_a_whole_array(sim):
    members = sim.submit_all(count=3)
    child = sim.submit(depends_on=["A1"])
    for member in members:
        assert sim.wait_reason(child) == "waits for A1"
        sim.end(member)
    assert child.state is State.RUNNING


def test_one_failed_member_cancels_the_arrays_dependants(sim):
    members = sim.submit_all(count=3)
    strict = sim.submit_all(count=2, depends_on=["A1"])
    lenient = sim.submit(depends_on=["A1"], depends_on_any_exit=True)
    sim.end(members[1], 1)
    assert states([*strict, lenient]) == ["cancelled", "cancelled", "queued"]
    sim.end(members[0])
    sim.end(members[2])
    assert lenient.state is State.RUNNING


def test_a_held_child_is_cancelled_only_if_its_parent_fails(sim):
    good, bad = sim.submit(), sim.submit()
    kept, cancelled = (sim.submit(depends_on=[job.id], hold=True) for job in (good, bad))
    sim.end(good)
    sim.end(bad, 1)
    assert states([kept, cancelled]) == ["queued", "cancelled"]
    sim.act("release", kept)
    assert kept.state is State.RUNNING


def test_a_child_has_a_start_time_from_its_parent(sim):
    sim.run_once(60)
    *_, last = chain(sim, 3)
    assert sim.eta_fields(last)["eta_start_p50_s"] == 120
    assert sim.dry_run(depends_on=[last.id]).eta_start_p50_s == 180


@pytest.mark.parametrize(("exit_code", "state"), [(1, "running"), (0, "cancelled")])
def test_after_failure_runs_only_if_the_parent_fails(sim, exit_code, state):
    parent = sim.submit()
    waiting = sim.submit(after_failure=[parent.id])
    sim.end(parent, exit_code)
    late = sim.submit(after_failure=[parent.id])
    assert states([waiting, late]) == [state, state]
    if state == "cancelled":
        assert waiting.detail == "The job depends on a failure of job 1, which completed."


@pytest.mark.parametrize(("exit_code", "state"), [(1, "running"), (0, "cancelled")])
def test_after_the_failure_of_an_array_waits_for_its_end(sim, exit_code, state):
    first, second = sim.submit_all(count=2)
    child = sim.submit(after_failure=["A1"])
    sim.end(first, exit_code)
    assert child.state is State.QUEUED
    sim.end(second)
    assert states([child, sim.submit(after_failure=["A1"])]) == [state, state]


def test_one_job_mixes_the_kinds(sim):
    parents = [sim.submit() for _ in range(3)]
    child = sim.submit(depends_on=[1], after_end=["1-2"], after_failure=[3])
    for parent, exit_code in zip(parents, (0, 1, 1), strict=True):
        assert child.state is State.QUEUED
        sim.end(parent, exit_code)
    assert child.state is State.RUNNING


def test_parents_that_end_together_are_each_held_to_their_condition(sim):
    parents = sim.submit_all(count=2, hold=True)
    child = sim.submit(after_end=[1], depends_on=[2])
    sim.act("cancel", *parents)
    assert child.state is State.CANCELLED


def test_each_member_follows_its_own_parent(sim):
    parents = sim.submit_all(count=4)
    sim.end(parents[0], 1)
    children = sim.submit_all(count=4, after_each=["A1"])
    sim.end(parents[2])
    sim.end(parents[3], 1)
    assert states(children) == ["cancelled", "queued", "running", "cancelled"]
    assert sim.wait_reason(children[1]) == "waits for job 2"
    assert [children[0].cause_id, children[3].cause_id] == [1, 4]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"after_each": ["A1"]}, "Only an array can wait for A1"),
        ({"after_each": ["A1"], "count": 3}, "A1 has no member 2"),
        ({"after_failure": [1], "depends_on": [1]}, "both to complete and to fail"),
        ({"after_end": [9]}, "no such job"),
        ({"after_failure": ["1-20000"]}, "depend on at most 10,000 jobs"),
    ],
)
def test_impossible_dependencies_are_refused_at_their_field(sim, fields, message):
    sim.submit_all(count=2)
    [problem] = sim.draft(**fields).problems
    assert (problem.field, problem.severity) == (next(iter(fields)), "error")
    assert message in problem.message


def test_overlapping_ranges_count_each_parent_once(sim):
    parents = sim.submit_all(count=300, hold=True)
    child = sim.submit(after_end=["3-200", "150-290", 7])
    assert sim.wait_reason(child).endswith("and 285 more")
    sim.act("cancel", *parents[:289])
    assert sim.wait_reason(child) == "waits for job 290"
    sim.act("cancel", parents[289])
    assert child.state is State.RUNNING


@pytest.mark.parametrize("seed", range(4))
def test_the_counts_by_block_agree_with_a_look_at_every_parent(sim, seed):
    rng = random.Random(seed)
    parents = sim.queue(count=80, hold=True)
    live = {job.id: job for job in parents}
    children = {}
    while live:
        first = rng.choice(parents).id
        ids = range(first, min(first + rng.randint(2, 70), parents[-1].id + 1))
        [child] = sim.queue(after_end=[f"{ids[0]}-{ids[-1]}"])
        children[child] = set(ids)
        start = rng.choice(list(live))
        ended = [live.pop(n) for n in range(start, start + rng.randint(1, 9)) if n in live]
        lifecycle.finish_jobs(sim.cluster, ended, RunOutcome(State.CANCELLED))
        sim.settle()
        for child, named in children.items():
            blocked = sim.cluster.waiting.blocked.get(child.id)
            expected = sorted(named & live.keys())
            assert bool(blocked) == bool(expected)
            if blocked:
                assert (list(blocked.parents), len(blocked.parents)) == (expected, len(expected))
