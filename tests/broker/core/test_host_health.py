"""Draining a host that fails every job, without blaming it for a broken job."""

import pytest

from gpudeck_broker.core import workers


def fail_on(sim, jobs, *hosts):
    while running := [job for job in jobs if job.live and job.live.task.host in hosts]:
        sim.wait(0.1)
        sim.end(min(running, key=lambda job: job.id), 1)


def failed(jobs):
    return sum(job.state == "failed" for job in jobs)


@pytest.mark.parametrize("as_array", [True, False])
def test_a_host_that_fails_every_job_at_once_is_drained(sim, as_array):
    good, bad = sim.add_host("good", cpus=2), sim.add_host("bad", cpus=2)
    jobs = sim.submit_all(count=100) if as_array else [sim.submit() for _ in range(100)]
    fail_on(sim, jobs, "bad")
    assert failed(jobs) <= 6
    assert bad.drain_reason.startswith("5 jobs in a row failed right after starting here")
    assert bad.drain_reason.endswith("but not on good")
    assert good.drain_reason is None


def test_a_host_is_drained_again_after_an_undrain_that_mended_nothing(sim):
    sim.add_host("good", cpus=1)
    bad = sim.add_host("bad", cpus=1)
    jobs = sim.submit_all(count=100)
    fail_on(sim, jobs, "bad")
    workers.undrain(sim.cluster, "bad", None)
    sim.wait(600)
    fail_on(sim, jobs, "bad")
    assert (failed(jobs), bool(bad.drain_reason)) == (10, True)


@pytest.mark.parametrize("order", [("a", "b"), ("a",)])
def test_a_job_that_fails_everywhere_blames_no_host(sim, order):
    hosts = [sim.add_host("a", cpus=2), sim.add_host("b", cpus=2)]
    jobs = sim.submit_all(count=40)
    fail_on(sim, jobs, *order)
    fail_on(sim, jobs, "a", "b")
    assert (failed(jobs), [host.drain_reason for host in hosts]) == (40, [None, None])


def test_a_lone_host_is_never_drained(sim):
    sim.add_host()
    jobs = sim.submit_all(count=20)
    fail_on(sim, jobs, "a")
    assert failed(jobs) == 20


def test_a_success_or_a_slow_failure_ends_the_streak(sim):
    sim.add_host("a", cpus=1)
    host = sim.add_host("b", cpus=1)
    jobs = sim.submit_all(count=30)
    for run_s, code in [(1, 1)] * 4 + [(1, 0)] + [(1, 1)] * 4 + [(100, 1)] + [(1, 1)] * 4:
        sim.wait(run_s)
        sim.end(next(job for job in jobs if job.live and job.worker == "b"), code)
    assert host.drain_reason is None


def test_a_broken_host_is_found_while_the_others_are_busy_with_other_work(sim):
    sim.add_host("good", cpus=1)
    sim.submit(cmd=["long"], owner="zoe")
    bad = sim.add_host("bad", cpus=1)
    sim.wait(3600)
    jobs = [sim.submit(cmd=[f"program{n}"], owner=f"user{n % 3}") for n in range(30)]
    fail_on(sim, jobs, "bad")
    assert failed(jobs) <= 10
    assert "failed right after starting" in bad.drain_reason


def test_one_user_who_tries_many_commands_drains_no_host(sim):
    sim.add_host("good", cpus=1)
    sim.submit(cmd=["long"], owner="zoe")
    host = sim.add_host("other", cpus=1)
    fail_on(sim, [sim.submit(cmd=[f"program{n}"]) for n in range(30)], "other")
    assert host.drain_reason is None


def test_jobs_that_come_one_by_one_turn_away_from_a_failing_host_for_a_while(sim):
    sim.add_host("bad", cpus=2)
    sim.add_host("good", cpus=4)
    hosts = []
    for _ in range(8):
        job = sim.submit()
        hosts.append(job.worker)
        sim.end(job, int(job.worker == "bad"))
    assert hosts == ["bad"] * 3 + ["good"] * 5
    sim.wait(600)
    sim.heartbeat("bad")
    assert sim.submit().worker == "bad"


def test_members_of_a_sweep_that_diverge_at_once_blame_no_host(sim):
    sim.add_host("slow", cpus=1, features=["stop_on_nan"])
    host = sim.add_host("quick", cpus=1, features=["stop_on_nan"])
    sim.submit_all(count=20, stop_on_nan=True)
    for _ in range(10):
        [attempt] = host.attempts.values()
        sim.end(attempt, nan_metric="loss")
        assert (attempt.reason, host.drain_reason) == ("nan_loss", None)
