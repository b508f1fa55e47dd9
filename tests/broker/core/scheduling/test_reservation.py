import random

import pytest

from gpudeck.models.worker import AttemptUsage
from tests.support.lab import running, where

HOUR = 3600


@pytest.mark.parametrize("cards", [4, 8])
@pytest.mark.parametrize("known", ["nothing", "limits", "one run", "history"])
def test_a_wide_job_starts_once_those_running_at_its_arrival_end(lab, known, cards):
    small = {"gpus": 1, "max_wall_s": HOUR if known == "limits" else None}
    if known in ("one run", "history"):
        lab.teach(HOUR, runs=1 if known == "one run" else 10, **small)
        lab.teach(20 * HOUR, gpus=4, cmd="wide")
    lab.host(cards=[24] * cards)
    for _ in range(cards - 1):
        lab.submit(**small)
        lab.wait(60)
    at_arrival, wide = lab.started[:], lab.submit(gpus=4, cmd="wide")
    for job in at_arrival:
        lab.submit_many(3, **small)
        lab.now = job.live.started_at + HOUR
        lab.finish(job)
    assert lab.started[len(at_arrival)] is wide


def test_borrowers_that_overrun_do_not_keep_a_wide_job_out_for_ever(lab):
    lengths = random.Random(1)
    for run_s in [60] * 9 + [6000]:
        lab.teach(run_s, runs=1, gpus=1)
    lab.host(cards=[24] * 4)
    lab.submit_many(4, gpus=1)
    wide, ends = lab.submit(gpus=4, cmd="wide"), {lab.started[0]: lab.now + 6000}
    lab.submit_many(2000, gpus=1)
    while not wide.live:
        for job in running(lab.started):
            ends.setdefault(job, lab.now + lengths.choice([60] * 9 + [6000]))
        job = min(ends, key=ends.get)
        lab.now = ends.pop(job)
        lab.finish(job)
    assert lab.now - wide.submitted_at <= 2 * 6000


@pytest.mark.parametrize("never", [{"gpus": 5}, {"gpus": 4, "vram_gb": 80}, {"host_pin": "b"}])
def test_a_job_that_can_never_run_reserves_nothing(lab, never):
    lab.host(cards=[24] * 4)
    lab.submit(**never)
    assert len(running(lab.submit_many(5, gpus=1))) == 4


def test_a_job_that_waits_for_a_drained_card_reserves_nothing(lab):
    lab.host(cards=[24] * 4)
    lab.change("a", drained_cards=frozenset({"a-3"}))
    lab.submit(gpus=4)
    assert len(running(lab.submit_many(5, gpus=1))) == 3


def test_only_what_should_end_in_time_is_backfilled(lab):
    lab.host(cards=[24] * 4)
    lab.submit(gpus=1, max_wall_s=HOUR)
    wide = lab.submit(gpus=4)
    lab.teach(60, gpus=1, cmd="quick", owner="ben")
    unknown, long = lab.submit(gpus=1), lab.submit(gpus=1, max_wall_s=2 * HOUR)
    short, quick = lab.submit(gpus=1, max_wall_s=600), lab.submit(gpus=1, cmd="quick", owner="ben")
    assert running([wide, unknown, long, short, quick]) == [short, quick]
    assert lab.why(long) == f"cards are reserved for job {wide.id}"


def test_backfill_follows_the_progress_of_the_job_that_is_waited_for(lab):
    lab.host(cards=[24] * 4)
    first = lab.submit(gpus=1, max_wall_s=24 * HOUR)
    lab.submit(gpus=4)
    assert lab.submit(gpus=1, max_wall_s=10 * HOUR).live
    first.live.usage, first.live.usage_at = AttemptUsage(key="", remaining_s=300), lab.now
    assert not lab.submit(gpus=1, max_wall_s=12 * HOUR).live


def test_what_the_wide_job_will_not_need_is_open_to_all(lab):
    lab.host(cards=[24] * 4, cpus=8)
    first, wide = lab.submit(gpus=2), lab.submit(gpus=3, cpus=4)
    assert len(running(lab.submit_many(3, gpus=1))) == 1
    assert len(running(lab.submit_many(9, cpus=1))) == 3
    lab.finish(first)
    assert wide.live


def test_a_large_share_is_not_starved_by_small_ones(lab):
    lab.host(cards=[24])
    small = lab.submit_many(3, vram_gb=7)
    large = lab.submit(vram_gb=20)
    lab.submit_many(9, vram_gb=7)
    for job in small:
        lab.finish(job)
    assert running(lab.started) == [large]


def test_one_host_is_emptied_and_the_others_go_on(lab):
    lab.host("a", [24] * 4)
    lab.host("b", [24] * 4)
    before = lab.submit_many(8, gpus=1)
    wide, stream = lab.submit(gpus=4), lab.submit_many(20, gpus=1)
    for job in [before[at] for at in (0, 4, 1, 5, 2, 6, 3)]:
        lab.wait(100)
        lab.finish(job)
    assert where(wide) == ("a", [0, 1, 2, 3])
    assert [job.live.task.host for job in running(stream)] == ["b"] * 3


def test_the_host_that_is_free_soonest_is_reserved(lab):
    for host, limit_s in (("a", 9 * HOUR), ("b", HOUR)):
        lab.host(host, [24] * 2)
        lab.submit(gpus=1, host_pin=host, max_wall_s=limit_s)
    lab.submit(gpus=2)
    assert [where(job) for job in lab.submit_many(2, gpus=1)] == [("a", [1]), None]


def test_a_cancelled_job_gives_up_its_reservation(lab):
    lab.host(cards=[24] * 2)
    _, wide, small = (lab.submit(gpus=gpus) for gpus in (1, 2, 1))
    assert not small.live
    lab.scheduler.dequeue([wide])
    lab.plan()
    assert small.live


def test_spare_room_is_filled_however_many_lanes_wait(lab):
    lab.host(cards=[24] * 2, cpus=200)
    lab.submit(gpus=1)
    lab.submit(gpus=2, priority=9)
    jobs = [lab.job(owner=f"user{n}", gpus=n % 2) for n in range(300)]
    lab.scheduler.enqueue(jobs)
    lab.plan()
    assert running(jobs) == jobs[::2]
