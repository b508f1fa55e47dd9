import pytest

from gpudeck.models.worker import AttemptUsage
from gpudeck_broker.core.id_ranges import NO_IDS, LiveIds
from gpudeck_broker.core.model import BlockedJob
from tests.support.scheduler_harness import SchedulerHarness, running


def only(job_id):
    return LiveIds([range(job_id, job_id + 1)], {job_id})


def starts(harness, jobs, *blocked):
    forecast = harness.forecast(*blocked)
    return [None if at is None else at - harness.now for at in map(forecast.start_at, jobs)]


def test_eight_jobs_on_four_slots_run_in_two_waves(harness):
    harness.add_history(4)
    harness.add_host(cpus=4)
    jobs = [harness.submit() for _ in range(8)]
    assert starts(harness, jobs) == [0] * 4 + [4] * 4
    assert harness.forecast().queue_empty_at == harness.now + 8


def test_with_no_basis_there_is_no_time(harness):
    harness.add_host(cpus=1)
    jobs = harness.submit_many(3)
    assert starts(harness, jobs) == [0, None, None]
    assert harness.forecast().array_finish_at(jobs[0].id) is None


def test_a_jobs_own_progress_gives_the_next_its_start(harness):
    harness.add_host(cpus=1)
    first, second = harness.submit(), harness.submit()
    first.live.usage, first.live.usage_at = AttemptUsage(key="", remaining_s=90), harness.now
    harness.wait(30)
    assert starts(harness, [second]) == [60]


def test_a_job_that_can_never_run_has_no_time_and_spoils_no_other(harness):
    harness.add_history(10)
    harness.add_host(cpus=1)
    jobs = [harness.submit(cpus=cpus) for cpus in (1, 9, 1)]
    assert starts(harness, jobs) == [0, None, 10]
    assert harness.forecast().queue_empty_at == harness.now + 20


def test_the_forecast_is_what_then_happens(harness):
    lengths = {"long": 500, "wide": 100, "short": 40}
    harness.add_host(cards=[24] * 4)
    resources = [("long", 2), ("wide", 4), ("short", 1), ("long", 1), ("wide", 3), ("short", 2)] * 2
    for cmd, gpus in resources[:6]:
        harness.add_history(lengths[cmd], cmd=cmd, gpus=gpus)
    jobs = [harness.submit(cmd=cmd, gpus=gpus) for cmd, gpus in resources]
    previewed, began, seen = starts(harness, jobs), harness.now, {}
    while live := running(jobs):
        seen |= {job: job.live.started_at - began for job in live}
        ends = {job: job.live.started_at + lengths[job.spec.request.cmd[0]] for job in live}
        harness.now = min(ends.values())
        harness.finish(*(job for job in live if ends[job] == harness.now))
    assert previewed == [seen[job] for job in jobs]


@pytest.mark.parametrize(("max_parallel", "width"), [(None, 8), (2, 2)])
def test_a_long_array_is_extrapolated_beyond_the_horizon(harness, max_parallel, width):
    harness.add_history(100, gpus=1)
    harness.add_host("a", [24] * 4)
    harness.add_host("b", [24] * 4)
    jobs = harness.submit_many(4000, gpus=1, max_parallel=max_parallel)
    expected = [at // width * 100 for at in range(0, 4000, 250)]
    assert starts(harness, jobs[::250]) == pytest.approx(expected, abs=200)
    finish = harness.forecast().array_finish_at(jobs[0].id) - harness.now
    assert finish == pytest.approx(4000 / width * 100, abs=200)


def test_an_arrays_finish_follows_the_members_that_are_left(harness):
    harness.add_history(10)
    harness.add_host(cpus=1)
    jobs = harness.submit_many(1000)
    harness.submit_many(100)
    harness.scheduler.dequeue(jobs[600:])
    assert harness.forecast().array_finish_at(jobs[0].id) - harness.now == pytest.approx(
        6000, abs=20
    )


def test_two_long_sweeps_are_forecast_to_share(harness):
    harness.add_history(3600, gpus=1)
    harness.add_host(cards=[24] * 8)
    ana, ben = (harness.submit_many(2000, gpus=1, owner=owner) for owner in ("ana", "ben"))
    halfway = 2000 / 8 * 3600
    assert starts(harness, [ana[1000], ben[1000]]) == pytest.approx([halfway] * 2, rel=0.1)


def test_a_chain_and_a_start_time_are_followed(harness):
    harness.add_history(10)
    harness.add_host(cpus=2)
    array = harness.submit_many(4)
    second, third, late = harness.make_job(), harness.make_job(), harness.make_job()
    blocked = [
        BlockedJob(second, NO_IDS, {array[0].id}, None),
        BlockedJob(third, only(second.id), set(), None),
        BlockedJob(late, NO_IDS, set(), harness.now + 500),
    ]
    assert starts(harness, [second, third, late], *blocked) == [20, 30, 500]


def test_a_long_chain_is_followed_beyond_the_horizon(harness):
    harness.add_history(10)
    harness.add_host(cpus=2)
    jobs = [harness.submit(), *(harness.make_job() for _ in range(1500))]
    blocked = [BlockedJob(job, only(job.id - 1), set(), None) for job in jobs[1:]]
    assert starts(harness, jobs[-1:], *blocked) == pytest.approx([15000], rel=0.01)


def test_a_new_job_gets_a_time_from_an_earlier_forecast(harness):
    harness.add_history(10)
    harness.add_host(cpus=1)
    harness.submit_many(5)
    forecast = harness.forecast()
    assert forecast.start_if_added(harness.make_job()) == harness.now + 50
    assert forecast.start_if_added(harness.make_job(priority=5)) == harness.now + 10
    assert forecast.start_at(harness.submit()) == harness.now + 50


def test_the_live_state_may_change_between_slices(harness):
    harness.add_history(10)
    harness.add_host("a", cpus=4)
    jobs = [harness.submit(owner=f"user{n % 40}", cpus=1 + n % 3) for n in range(400)]
    forecast = harness.scheduler.forecast(harness.now, {})
    while not forecast.advance():
        harness.finish(*running(jobs)[:1])
        harness.add_host(f"new{len(harness.workers)}", cpus=1)
    assert len(harness.workers) > 5
    *_, last_waiting = (job for job in jobs if job not in harness.started)
    assert forecast.start_at(last_waiting) > harness.now


def test_its_work_does_not_grow_with_the_queue():
    def slices(size):
        harness = SchedulerHarness()
        harness.add_history(100)
        harness.add_host(cpus=16)
        for owner in ("ana", "ben"):
            harness.submit_many(size, owner=owner)
        forecast = harness.scheduler.forecast(harness.now, {})
        return sum(1 for _ in iter(forecast.advance, True))

    assert slices(20_000) <= 1.2 * slices(1000)


def test_a_later_arrays_members_get_the_times_that_each_would_get_alone(harness):
    harness.add_history(10)
    harness.add_host(cpus=2)
    harness.submit_many(5)
    shared, *own = (harness.forecast() for _ in range(7))
    members = harness.submit_many(6, owner="bo", priority=5)
    alone = [forecast.start_at(job) for forecast, job in zip(own, members, strict=True)]
    assert [shared.start_at(job) for job in members] == alone
    assert len(set(alone)) == 3


@pytest.mark.parametrize("first, last", [(0, 3), (10, 2900), (2990, 3010), (1500, 5999)])
def test_a_dependant_of_a_range_starts_when_the_last_of_its_parents_ends(harness, first, last):
    harness.add_history(10)
    harness.add_host(cpus=2)
    jobs = harness.submit_many(3000) + harness.submit_many(3000, priority=5)
    parents, child = jobs[first : last + 1], harness.make_job()
    ids = range(parents[0].id, parents[-1].id + 1)
    forecast = harness.forecast(BlockedJob(child, LiveIds([ids], ids), set(), None))
    ready_at = forecast._ready_time(BlockedJob(child, LiveIds([ids], ids), set(), None))
    assert ready_at == max(map(forecast.finish_at, parents)) <= forecast.start_at(child)
