"""Jobs that wait for other jobs or arrays, and what a parent's end means for them."""

import pytest

from gpudeck.models.state import State


@pytest.fixture(autouse=True)
def host(deck):
    deck.host()


def chain(deck, length, **first):
    jobs = deck.queue(**first)
    for _ in range(length - 1):
        jobs += deck.queue(depends_on=[jobs[-1].id])
    deck.settle()
    return jobs


def states(jobs):
    return [job.state for job in jobs]


def test_a_chain_runs_in_turn(deck):
    a, b, c = chain(deck, 3)
    assert deck.wait_reason(c) == f"waits for job {b.id}"
    deck.end(a)
    assert states([a, b, c]) == ["completed", "running", "queued"]
    assert deck.events(a) == ["job_submitted", "job_dispatched", "job_started", "job_completed"]


@pytest.mark.parametrize("how", ["failed", "was cancelled", "timed out in the queue"])
def test_a_bad_end_cancels_the_whole_chain_and_names_the_cause(deck, how):
    first = {"cpus": 9, "force": True, "scheduling_timeout_s": 5} if "timed" in how else {}
    a, b, c = chain(deck, 3, **first)
    if how == "was cancelled":
        deck.act("cancel", a)
    deck.wait(5)
    if a.live:
        deck.end(a, 1)
    for job in (b, c):
        assert (job.state, job.reason, job.cause_id) == ("cancelled", "dependency_failed", a.id)
        assert f"job {a.id}, which {how}" in job.detail


def test_a_chain_of_thousands_is_cancelled(deck):
    jobs = chain(deck, 1500)
    deck.end(jobs[0], 1)
    assert set(states(jobs[1:])) == {"cancelled"}


def test_a_success_that_has_left_memory_still_counts(deck):
    parent = deck.run_once(1)
    deck.cluster.recent.clear()
    assert deck.submit(depends_on=[parent.id]).state is State.RUNNING


def test_a_parent_that_has_already_failed_cancels_at_once(deck):
    parent = deck.run_once(1, {"exit_code": 1})
    assert "cancelled at once" in deck.draft(depends_on=[parent.id]).messages("warning")[0]
    assert deck.submit(depends_on=[parent.id]).cause_id == parent.id


def test_a_large_array_with_a_failed_parent_ends_once(deck):
    parent = deck.run_once(1, {"exit_code": 1})
    assert {job.cause_id for job in deck.array(count=7000, depends_on=[parent.id])} == {parent.id}
    assert deck.events()[-3:] == ["job_submitted", "job_cancelled", "array_ended"]


def test_an_unknown_parent_is_refused(deck):
    [error] = deck.draft(depends_on=[deck.submit().id, 99, "A7"]).messages("error")
    assert "99, A7" in error


def test_any_exit_waits_for_the_end_whatever_it_is(deck):
    parents = [deck.submit(), deck.submit()]
    child = deck.submit(depends_on=["1-2"], depends_on_any_exit=True)
    deck.end(parents[0], 1)
    assert child.state is State.QUEUED
    deck.end(parents[1])
    assert child.state is State.RUNNING


def test_a_retry_is_not_an_end(deck):
    a, b = chain(deck, 2, max_retries=1)
    deck.end(a, 1)
    assert states([a, b]) == ["running", "queued"]
    deck.end(a)
    assert b.state is State.RUNNING


def test_a_job_waits_for_a_whole_array(deck):
    members = deck.array(count=3)
    child = deck.submit(depends_on=["A1"])
    for member in members:
        assert deck.wait_reason(child) == "waits for A1"
        deck.end(member)
    assert child.state is State.RUNNING


def test_one_failed_member_cancels_the_arrays_dependants(deck):
    members = deck.array(count=3)
    strict = deck.array(count=2, depends_on=["A1"])
    lenient = deck.submit(depends_on=["A1"], depends_on_any_exit=True)
    deck.end(members[1], 1)
    assert states([*strict, lenient]) == ["cancelled", "cancelled", "queued"]
    deck.end(members[0])
    deck.end(members[2])
    assert lenient.state is State.RUNNING


def test_a_held_child_is_cancelled_only_if_its_parent_fails(deck):
    good, bad = deck.submit(), deck.submit()
    kept, cancelled = (deck.submit(depends_on=[job.id], hold=True) for job in (good, bad))
    deck.end(good)
    deck.end(bad, 1)
    assert states([kept, cancelled]) == ["queued", "cancelled"]
    deck.act("release", kept)
    assert kept.state is State.RUNNING


def test_a_child_has_a_start_time_from_its_parent(deck):
    deck.run_once(60)
    *_, last = chain(deck, 3)
    assert deck.outlook(last)["eta_start_p50_s"] == 120
    assert deck.dry_run(depends_on=[last.id]).eta_start_p50_s == 180
