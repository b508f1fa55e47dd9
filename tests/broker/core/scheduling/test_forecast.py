import pytest

from gpudeck.models.worker import AttemptUsage
from gpudeck_broker.core.model import Blocked
from tests.support.lab import Lab, running


def starts(lab, jobs, *blocked):
    forecast = lab.forecast(*blocked)
    return [None if at is None else at - lab.now for at in map(forecast.start_at, jobs)]


def test_eight_jobs_on_four_slots_take_two_rounds(lab):
    lab.teach(4)
    lab.host(cpus=4)
    jobs = [lab.submit() for _ in range(8)]
    assert starts(lab, jobs) == [0] * 4 + [4] * 4
    assert lab.forecast().drains_at == lab.now + 8


def test_with_no_basis_there_is_no_time(lab):
    lab.host(cpus=1)
    jobs = lab.submit_many(3)
    assert starts(lab, jobs) == [0, None, None]
    assert lab.forecast().array_finish_at(jobs[0].id) is None


def test_a_jobs_own_progress_gives_the_next_its_start(lab):
    lab.host(cpus=1)
    first, second = lab.submit(), lab.submit()
    first.live.usage, first.live.usage_at = AttemptUsage(key="", remaining_s=90), lab.now
    lab.wait(30)
    assert starts(lab, [second]) == [60]


def test_a_job_that_can_never_run_has_no_time_and_spoils_no_other(lab):
    lab.teach(10)
    lab.host(cpus=1)
    jobs = [lab.submit(cpus=cpus) for cpus in (1, 9, 1)]
    assert starts(lab, jobs) == [0, None, 10]
    assert lab.forecast().drains_at == lab.now + 20


def test_the_forecast_is_what_then_happens(lab):
    lengths = {"long": 500, "wide": 100, "short": 40}
    lab.host(cards=[24] * 4)
    asks = [("long", 2), ("wide", 4), ("short", 1), ("long", 1), ("wide", 3), ("short", 2)] * 2
    for cmd, gpus in asks[:6]:
        lab.teach(lengths[cmd], cmd=cmd, gpus=gpus)
    jobs = [lab.submit(cmd=cmd, gpus=gpus) for cmd, gpus in asks]
    foreseen, began, seen = starts(lab, jobs), lab.now, {}
    while live := running(jobs):
        seen |= {job: job.live.started_at - began for job in live}
        ends = {job: job.live.started_at + lengths[job.spec.request.cmd[0]] for job in live}
        lab.now = min(ends.values())
        lab.finish(*(job for job in live if ends[job] == lab.now))
    assert foreseen == [seen[job] for job in jobs]


@pytest.mark.parametrize(("max_parallel", "width"), [(None, 8), (2, 2)])
def test_a_long_array_is_extrapolated_beyond_the_horizon(lab, max_parallel, width):
    lab.teach(100, gpus=1)
    lab.host("a", [24] * 4)
    lab.host("b", [24] * 4)
    jobs = lab.submit_many(4000, gpus=1, max_parallel=max_parallel)
    expected = [at // width * 100 for at in range(0, 4000, 250)]
    assert starts(lab, jobs[::250]) == pytest.approx(expected, abs=200)
    finish = lab.forecast().array_finish_at(jobs[0].id) - lab.now
    assert finish == pytest.approx(4000 / width * 100, abs=200)


def test_an_arrays_finish_follows_the_members_that_are_left(lab):
    lab.teach(10)
    lab.host(cpus=1)
    jobs = lab.submit_many(1000)
    lab.submit_many(100)
    lab.scheduler.dequeue(jobs[600:])
    assert lab.forecast().array_finish_at(jobs[0].id) - lab.now == pytest.approx(6000, abs=20)


def test_two_long_sweeps_are_foreseen_to_share(lab):
    lab.teach(3600, gpus=1)
    lab.host(cards=[24] * 8)
    ana, ben = (lab.submit_many(2000, gpus=1, owner=owner) for owner in ("ana", "ben"))
    halfway = 2000 / 8 * 3600
    assert starts(lab, [ana[1000], ben[1000]]) == pytest.approx([halfway] * 2, rel=0.1)


def test_a_chain_and_a_start_time_are_followed(lab):
    lab.teach(10)
    lab.host(cpus=2)
    array = lab.submit_many(4)
    second, third, late = lab.job(), lab.job(), lab.job()
    blocked = [
        Blocked(second, set(), {array[0].id}, None),
        Blocked(third, {second.id}, set(), None),
        Blocked(late, set(), set(), lab.now + 500),
    ]
    assert starts(lab, [second, third, late], *blocked) == [20, 30, 500]


def test_a_long_chain_is_followed_beyond_the_horizon(lab):
    lab.teach(10)
    lab.host(cpus=2)
    jobs = [lab.submit(), *(lab.job() for _ in range(1500))]
    blocked = [Blocked(job, {job.id - 1}, set(), None) for job in jobs[1:]]
    assert starts(lab, jobs[-1:], *blocked) == pytest.approx([15000], rel=0.01)


def test_a_new_job_gets_a_time_from_an_earlier_forecast(lab):
    lab.teach(10)
    lab.host(cpus=1)
    lab.submit_many(5)
    forecast = lab.forecast()
    assert forecast.start_if_added(lab.job()) == lab.now + 50
    assert forecast.start_if_added(lab.job(priority=5)) == lab.now + 10
    assert forecast.start_at(lab.submit()) == lab.now + 50


def test_the_live_state_may_change_between_slices(lab):
    lab.teach(10)
    lab.host("a", cpus=4)
    jobs = [lab.submit(owner=f"user{n % 40}", cpus=1 + n % 3) for n in range(400)]
    forecast = lab.scheduler.forecast(lab.now, {})
    while not forecast.advance():
        lab.finish(*running(jobs)[:1])
        lab.host(f"new{len(lab.workers)}", cpus=1)
    assert len(lab.workers) > 5
    assert forecast.start_at(jobs[-1]) > lab.now


def test_its_work_does_not_grow_with_the_queue():
    def slices(size):
        lab = Lab()
        lab.teach(100)
        lab.host(cpus=16)
        for owner in ("ana", "ben"):
            lab.submit_many(size, owner=owner)
        forecast = lab.scheduler.forecast(lab.now, {})
        return sum(1 for _ in iter(forecast.advance, True))

    assert slices(20_000) <= 1.2 * slices(1000)
