"""The worked examples of docs/scheduling.md give the results that the page states."""

import pytest

from tests.support.scheduler_harness import SchedulerHarness, running

HOUR = 3600
DAY = 24 * HOUR


def fleet_of(hosts, gpus):
    lab = SchedulerHarness()
    for number in range(hosts):
        lab.add_host(f"h{number}", [24] * gpus)
    return lab


@pytest.mark.parametrize(("waited_days", "is_passed"), [(1, True), (3, False)])
def test_a_point_of_priority_is_worth_a_day(waited_days, is_passed):
    lab = fleet_of(hosts=1, gpus=1)
    blocker = lab.submit(gpus=1, owner="cy")
    old = lab.submit(gpus=1)
    lab.wait(waited_days * DAY)
    new = lab.submit(gpus=1, priority=2)
    lab.finish(blocker)
    assert running([old, new]) == [new if is_passed else old]


@pytest.mark.parametrize(("waited_hours", "is_passed"), [(29, True), (31, False)])
def test_half_of_the_fleet_costs_thirty_hours(waited_hours, is_passed):
    lab = fleet_of(hosts=1, gpus=2)
    lab.submit(gpus=1, owner="ana")
    blocker = lab.submit(gpus=1, owner="cy")
    lab.wait(5 * DAY)
    old = lab.submit(gpus=1, owner="ana")
    lab.wait(waited_hours * HOUR)
    new = lab.submit(gpus=1, owner="bo")
    lab.finish(blocker)
    assert running([old, new]) == [new if is_passed else old]


def test_backfill_takes_jobs_that_end_in_time_or_need_no_gpu():
    lab = fleet_of(hosts=1, gpus=4)
    lab.add_history(3 * HOUR, cmd="three-hours", gpus=2)
    lab.submit(cmd="three-hours", gpus=2)
    large = lab.submit(gpus=4)
    short = lab.submit(gpus=1, max_wall_s=HOUR)
    unknown = lab.submit(gpus=1)
    no_gpu = lab.submit(cpus=1)
    assert running([large, short, unknown, no_gpu]) == [short, no_gpu]


def test_preemption_stops_the_younger_job_after_ten_seconds():
    lab = fleet_of(hosts=1, gpus=2)
    lab.submit(gpus=1, preemptible=True)
    lab.wait(5 * HOUR - 600)
    younger = lab.submit(gpus=1, preemptible=True)
    lab.wait(600)
    lab.submit(gpus=1, priority=1)
    lab.wait(9)
    assert lab.preempted == []
    lab.wait(1)
    assert lab.preempted == [younger]
