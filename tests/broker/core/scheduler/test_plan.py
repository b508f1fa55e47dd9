import random

import pytest

from gpudeck.models.worker import AttemptUsage
from tests.support.scheduler_harness import location_of, running

HOUR = 3600


@pytest.mark.parametrize("cards", [4, 8])
@pytest.mark.parametrize("known", ["nothing", "limits", "one run", "history"])
def test_a_wide_job_starts_once_those_running_at_its_arrival_end(harness, known, cards):
    small = {"gpus": 1, "max_wall_s": HOUR if known == "limits" else None}
    if known in ("one run", "history"):
        harness.add_history(HOUR, runs=1 if known == "one run" else 10, **small)
        harness.add_history(20 * HOUR, gpus=4, cmd="wide")
    harness.add_host(cards=[24] * cards)
    for _ in range(cards - 1):
        harness.submit(**small)
        harness.wait(60)
    at_arrival, wide = harness.started[:], harness.submit(gpus=4, cmd="wide")
    for job in at_arrival:
        harness.submit_many(3, **small)
        harness.now = job.live.started_at + HOUR
        harness.finish(job)
    assert harness.started[len(at_arrival)] is wide


def test_backfilled_jobs_that_overrun_do_not_keep_a_wide_job_out_for_ever(harness):
    lengths = random.Random(1)
    for run_s in [60] * 9 + [6000]:
        harness.add_history(run_s, runs=1, gpus=1)
    harness.add_host(cards=[24] * 4)
    harness.submit_many(4, gpus=1)
    wide, ends = harness.submit(gpus=4, cmd="wide"), {harness.started[0]: harness.now + 6000}
    harness.submit_many(2000, gpus=1)
    while not wide.live:
        for job in running(harness.started):
            ends.setdefault(job, harness.now + lengths.choice([60] * 9 + [6000]))
        job = min(ends, key=ends.get)
        harness.now = ends.pop(job)
        harness.finish(job)
    assert harness.now - wide.submitted_at <= 2 * 6000


@pytest.mark.parametrize("never", [{"gpus": 5}, {"gpus": 4, "vram_gb": 80}, {"host_pin": "b"}])
def test_a_job_that_can_never_run_reserves_nothing(harness, never):
    harness.add_host(cards=[24] * 4)
    harness.submit(**never)
    assert len(running(harness.submit_many(5, gpus=1))) == 4


def test_a_job_that_waits_for_a_drained_card_reserves_nothing(harness):
    harness.add_host(cards=[24] * 4)
    harness.change_worker("a", drained_cards=frozenset({"a-3"}))
    harness.submit(gpus=4)
    assert len(running(harness.submit_many(5, gpus=1))) == 3


def test_only_what_should_end_in_time_is_backfilled(harness):
    harness.add_host(cards=[24] * 4)
    harness.submit(gpus=1, max_wall_s=HOUR)
    wide = harness.submit(gpus=4)
    harness.add_history(60, gpus=1, cmd="quick", owner="ben")
    unknown, long = harness.submit(gpus=1), harness.submit(gpus=1, max_wall_s=2 * HOUR)
    short, quick = (
        harness.submit(gpus=1, max_wall_s=600),
        harness.submit(gpus=1, cmd="quick", owner="ben"),
    )
    assert running([wide, unknown, long, short, quick]) == [short, quick]
    assert harness.wait_reason(long) == f"GPUs are reserved for job {wide.id}"


def test_backfill_follows_the_progress_of_the_job_that_is_waited_for(harness):
    harness.add_host(cards=[24] * 4)
    first = harness.submit(gpus=1, max_wall_s=24 * HOUR)
    harness.submit(gpus=4)
    assert harness.submit(gpus=1, max_wall_s=10 * HOUR).live
    first.live.usage, first.live.usage_at = AttemptUsage(key="", remaining_s=300), harness.now
    assert not harness.submit(gpus=1, max_wall_s=12 * HOUR).live


def test_what_the_wide_job_will_not_need_is_open_to_all(harness):
    harness.add_host(cards=[24] * 4, cpus=8)
    first, wide = harness.submit(gpus=2), harness.submit(gpus=3, cpus=4)
    assert len(running(harness.submit_many(3, gpus=1))) == 1
    assert len(running(harness.submit_many(9, cpus=1))) == 3
    harness.finish(first)
    assert wide.live


def test_a_large_share_is_not_starved_by_small_ones(harness):
    harness.add_host(cards=[24])
    small = harness.submit_many(3, vram_gb=7)
    large = harness.submit(vram_gb=20)
    harness.submit_many(9, vram_gb=7)
    for job in small:
        harness.finish(job)
    assert running(harness.started) == [large]


def test_one_host_is_emptied_and_the_others_go_on(harness):
    harness.add_host("a", [24] * 4)
    harness.add_host("b", [24] * 4)
    before = harness.submit_many(8, gpus=1)
    wide, stream = harness.submit(gpus=4), harness.submit_many(20, gpus=1)
    for job in [before[at] for at in (0, 4, 1, 5, 2, 6, 3)]:
        harness.wait(100)
        harness.finish(job)
    assert location_of(wide) == ("a", [0, 1, 2, 3])
    assert [job.live.task.host for job in running(stream)] == ["b"] * 3


def test_the_host_that_is_free_soonest_is_reserved(harness):
    for host, limit_s in (("a", 9 * HOUR), ("b", HOUR)):
        harness.add_host(host, [24] * 2)
        harness.submit(gpus=1, host_pin=host, max_wall_s=limit_s)
    harness.submit(gpus=2)
    assert [location_of(job) for job in harness.submit_many(2, gpus=1)] == [("a", [1]), None]


@pytest.mark.parametrize("order", ["abc", "cba", "bca"])
@pytest.mark.parametrize(("nodes", "left_open"), [(1, ["a", "b"]), (2, ["a"])])
def test_which_of_equal_hosts_is_reserved_depends_only_on_their_names(
    harness, order, nodes, left_open
):
    for host in order:
        harness.add_host(host, [24] * 2, address=host)
        harness.submit(gpus=1, host_pin=host)
    harness.submit(gpus=2, nodes=nodes)
    later = running(harness.submit_many(3, gpus=1))
    assert [job.live.task.host for job in later] == left_open


def test_a_cancelled_job_gives_up_its_reservation(harness):
    harness.add_host(cards=[24] * 2)
    _, wide, small = (harness.submit(gpus=gpus) for gpus in (1, 2, 1))
    assert not small.live
    harness.scheduler.dequeue([wide])
    harness.plan()
    assert small.live


def test_spare_room_is_filled_however_many_subqueues_wait(harness):
    harness.add_host(cards=[24] * 2, cpus=200)
    harness.submit(gpus=1)
    harness.submit(gpus=2, priority=9)
    jobs = [harness.make_job(owner=f"user{n}", gpus=n % 2) for n in range(300)]
    harness.scheduler.enqueue(jobs)
    harness.plan()
    assert running(jobs) == jobs[::2]
