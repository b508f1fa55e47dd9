"""Arrays: their placeholders, their limits and their events."""

import pytest

from gpudeck.models.state import State
from gpudeck_broker.core import eta, lifecycle

SWEEP = [{"key": "lr", "values": [0.1, 0.01]}, {"key": "net", "values": ["{i}", "b"]}]


@pytest.fixture(autouse=True)
def host(sim):
    sim.add_host()


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ({"count": 2}, ["0 {lr} {net}", "1 {lr} {net}"]),
        ({"sweep": SWEEP}, ["0 0.1 {i}", "1 0.1 b", "2 0.01 {i}", "3 0.01 b"]),
        ({"sweep": SWEEP, "sweep_mode": "zip"}, ["0 0.1 {i}", "1 0.01 b"]),
        ({}, ["{i} {lr} {net}"]),
    ],
)
def test_placeholders_are_replaced_literally_and_once(sim, shape, words):
    text = "{i} {lr} {net}"
    sim.submit_all(cmd=["run", text, "{}"], env={"TAG": text}, name=text, **shape)
    assert [(a.cmd, a.env["TAG"], a.name) for a in sim.assignments] == [
        (["run", word, "{}"], word, word) for word in words
    ]


def test_an_array_is_stored_once_and_announced_once(sim):
    jobs = sim.submit_all(count=7000)
    assert [job.id for job in jobs if job.live] == [1, 2, 3, 4]
    assert (len(sim.store.specs), sim.events().count("job_submitted")) == (1, 1)
    assert (jobs[-1].array_id, jobs[-1].array_index, jobs[-1].array_size) == (1, 6999, 7000)


def test_max_parallel_holds_across_an_edit(sim):
    jobs = sim.submit_all(count=6, max_parallel=2)
    sim.edit(jobs[4:], priority_delta=1)
    sim.end(jobs[0])
    assert [job.id for job in jobs if job.live] == [2, 5]


def test_max_failures_holds_the_rest_and_a_release_gives_as_many_again(sim):
    jobs = sim.submit_all(count=9, max_parallel=1, max_failures=2)
    for rest in (jobs[2:], jobs[4:]):
        while running := [job for job in jobs if job.live]:
            sim.end(running[0], 1)
        assert [job for job in jobs if job.held] == rest
        assert sim.wait_reason(rest[0]) == f"held: {9 - len(rest)} of its array's members failed"
        sim.act("release", *rest)


def test_the_end_of_an_array_is_one_event_with_its_counts(sim):
    jobs = sim.submit_all(count=6)
    sim.act("cancel", *jobs[4:])
    for job, code in zip(jobs, (0, 0, 0, 1), strict=False):
        sim.end(job, code)
    [ended] = [event for event in sim.store.events if event.event == "array_ended"]
    assert ended.payload["states"] == {"completed": 3, "failed": 1, "cancelled": 2}


def test_finished_members_inform_the_rest(sim):
    jobs = sim.submit_all(count=12)
    assert "eta_p50_s" not in sim.eta_fields(jobs[-1])
    sim.wait(50)
    for job in jobs[:4]:
        sim.end(job)
    sim.wait(40)
    seen = sim.eta_fields(jobs[-1])
    assert (seen["eta_basis"], seen["eta_finish_p50_s"]) == ("4 array members", 60)
    assert jobs[-1].state is State.QUEUED


def test_the_members_in_a_list_share_a_wait_reason_only_where_it_is_the_same(sim):
    sim.add_host("b", [24])
    first, second, third, held, last = sim.queue(count=5, gpus=1)
    lifecycle.set_held(sim.cluster, [held], True)
    shared = {}
    jobs = [first, second, third, held, last]
    reasons = [eta.eta_fields(sim.cluster, job, None, shared)["wait_reason"] for job in jobs]
    assert reasons == [sim.wait_reason(job) for job in jobs]
    assert reasons[:2] + reasons[3:4] == ["about to start", "waits for its turn", "held"]
