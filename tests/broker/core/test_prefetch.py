"""Jobs are assigned ahead of time only to the CPUs of jobs that have shown themselves short."""

import random

import pytest

from gpudeck.models.agent import CPUS_STAYED_BUSY, End


def live(jobs):
    return [job for job in jobs if job.live]


def run_short_jobs(sim, count=20, features=("prefetch",), cards=(), run_s=0.01, **request):
    """Run the first members of an array one after another on one CPU, and return all members."""
    sim.add_host("a", cards, cpus=1, features=list(features))
    jobs = sim.submit_all(count=60, **request)
    for _ in range(count):
        sim.wait(run_s)
        sim.end(live(jobs)[0])
    return jobs


def test_after_twenty_short_runs_three_more_jobs_are_assigned_for_the_agent_to_hold(sim):
    jobs = run_short_jobs(sim, count=19)
    assert live(jobs) == [jobs[19]]
    assert {order.host_cpus for order in sim.assignments} == {None}
    sim.end(jobs[19])
    assert live(jobs) == jobs[20:24]
    assert [order.host_cpus for order in sim.assignments[-3:]] == [1, 1, 1]
    sim.end(jobs[20])
    assert live(jobs) == jobs[21:25]


@pytest.mark.parametrize(
    "case",
    [
        {"features": ["start_deadline"]},
        {"run_s": 0.2},
        {"cards": [24], "gpus": 1},
        {"ram_gb": 40},
        {"max_failures": 3},
        {"max_parallel": 9},
    ],
    ids=["older agent", "longer jobs", "GPU", "memory", "max_failures", "max_parallel"],
)
def test_nothing_is_assigned_ahead(sim, case):
    jobs = run_short_jobs(sim, count=25, **case)
    assert live(jobs) == [jobs[25]]


def test_a_failure_ends_the_series(sim):
    jobs = run_short_jobs(sim)
    sim.end(jobs[20], exit_code=1)
    sim.end(jobs[21])
    assert live(jobs) == jobs[22:24]


def test_the_next_assignment_goes_by_the_usual_order(sim):
    jobs = run_short_jobs(sim)
    urgent = sim.submit(cmd=["other"], priority_delta=50)
    sim.end(jobs[20])
    assert urgent.live and live(jobs) == jobs[21:24]


def test_a_job_that_is_handed_back_loses_nothing_and_waits_for_really_free_cpus(sim):
    jobs = run_short_jobs(sim, count=19)
    sim.is_slow_to_stage = True
    sim.end(jobs[19])
    sim.wait(1)
    for job in jobs[21:24]:
        sim.end(job, exit_code=None, reason=CPUS_STAYED_BUSY)
        assert (job.state, job.attempt, job.retries, job.preemptions) == ("queued", 0, 0, 0)
    assert "ran for longer than expected" in sim.store.events[-1].payload["why"]
    assert live(jobs) == [jobs[20]]
    assert not sim.cluster.prefetching_hosts
    sim.end(jobs[20])
    assert live(jobs) == [jobs[21]]


def test_an_order_that_is_repeated_after_a_restart_still_has_the_agent_wait(sim):
    jobs = run_short_jobs(sim)
    sim.silent.add("a")
    sim.end(jobs[20])
    sim.report("a", hears=False)
    sim.settle()
    assert not jobs[24].live.accepted
    sim.silent.clear()
    sim.restart()
    sim.settle()
    assert (sim.assignments[-1].job_id, sim.assignments[-1].host_cpus) == (jobs[24].id, 1)
    assert len(sim.cluster.attempts) == 4


def test_a_job_that_needs_no_cpu_never_waits_for_one(sim):
    run_short_jobs(sim)
    job = sim.submit(cmd=["other"], cpus=0)
    assert (sim.assignments[-1].job_id, sim.assignments[-1].host_cpus) == (job.id, None)


def act_as_agent(sim, run_s):
    """Let 5 ms pass on a host that runs eight attempts at a time, in order."""
    sim.cluster.now += 0.005
    held = sim.agent_attempts["a"]
    for key in held.keys() & sim.started_at.keys():
        held[key].started_ago_s = sim.now - sim.started_at[key]
        if held[key].started_ago_s >= run_s[sim.cluster.attempts[key].job.id]:
            held[key].end = End(exit_code=0)
    for item in [item for item in held.values() if not item.end][:8]:
        if item.key not in sim.started_at:
            item.started_ago_s, sim.started_at[item.key] = 0, sim.now
    sim.settle()


def test_short_jobs_are_not_backfilled_for_ever_ahead_of_a_job_that_needs_the_host(sim):
    sim.add_host("a", cpus=8, features=["prefetch"])
    sim.is_slow_to_stage = True
    jobs, rng = sim.submit_all(count=400), random.Random(1)
    run_s = {job.id: rng.uniform(0.01, 0.03) for job in jobs}
    while jobs[60].state != "completed":
        act_as_agent(sim, run_s)
    assert len(live(jobs)) == 32
    queued = [job for job in jobs if job.state == "queued"]
    wide = sim.submit(cmd=["wide"], cpus=8, priority_delta=50, owner="ben")
    while not wide.live:
        act_as_agent(sim, run_s)
    assert {job.state for job in queued} == {"queued"}
