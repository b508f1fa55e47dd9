"""How the scheduler places, reserves for, preempts for and explains jobs on several hosts."""

from dataclasses import replace

import pytest

from tests.support.scheduler_harness import SchedulerHarness, hosts_of


def fleet(names="abc", **policy):
    harness = SchedulerHarness(**policy)
    for name in names:
        add(harness, name)
    return harness


def add(harness, name, model="card", vendor="nvidia", **facts):
    card = {"total_gb": 24, "model": model, "vendor": vendor}
    harness.add_host(name, [card, card], **{"address": name} | facts)


def test_a_job_gets_all_its_hosts_or_holds_nothing():
    harness = fleet()
    blocker = harness.submit(gpus=1)
    job = harness.submit(nodes=3, gpus=2)
    assert sum(len(worker.attempts) for worker in harness.workers.values()) == 1
    assert harness.wait_reason(job) == "needs 3 hosts at once; 2 have room"
    assert harness.verdict(job, "b").summary == "has room, but the job needs 3 hosts at once"
    harness.finish(blocker)
    assert hosts_of(job) == ["a", "b", "c"]


def test_hosts_with_one_card_model_are_preferred_but_not_required():
    harness = fleet("")
    for name, model in zip("abcd", ["A100", "H100", "L40", "H100"], strict=True):
        add(harness, name, model)
    assert hosts_of(harness.submit(nodes=2, gpus=2)) == ["b", "d"]
    assert hosts_of(harness.submit(nodes=2, gpus=2)) == ["a", "c"]


@pytest.mark.parametrize(
    ("fact", "values", "words"),
    [
        ("network", ["ib1", "ib2", "IB1"], "on one network"),
        ("vendor", ["amd", "nvidia", "amd"], "with GPUs from one vendor"),
    ],
)
def test_a_job_stays_within_one_group(fact, values, words):
    harness = fleet("")
    for name, value in zip("abc", values, strict=True):
        add(harness, name, **{fact: value})
    cards = {"gpus": 1, "gpu_model": "card"}
    job = harness.make_job(nodes=2, **cards)
    assert harness.verdict(job, "b").summary == f"needs 2 hosts {words}; the group of b has 1"
    assert harness.verdict(job, "c").summary == "rank 1 runs now on GPU 0"
    assert hosts_of(harness.submit(nodes=2, **cards)) == ["a", "c"]
    reason = harness.wait_reason(harness.submit(nodes=3, **cards))
    assert reason.endswith(f"needs 3 hosts {words}; the largest such group has 2")


def test_an_older_agent_and_slurm_are_passed_over_with_the_reason():
    harness = fleet("a")
    add(harness, "old", address=None)
    harness.add_host("slurm", address="x", partition={"name": "gpu", "gpus_per_node": 4})
    job = harness.submit(nodes=2, gpus=1)
    assert harness.wait_reason(job).endswith("needs 2 hosts; only 1 could run it")
    assert harness.verdict(job, "old").summary == "the agent on old is too old for multi-node jobs"
    pinned = harness.submit(nodes=2, gpus=1, host_pin="slurm")
    assert harness.wait_reason(pinned).endswith(
        "Slurm partition, where gpudeck cannot run multi-node jobs"
    )


def test_each_rank_returns_to_the_host_with_its_files():
    harness = fleet("abcd")
    blocker = harness.submit(gpus=2, host_pin="a")
    job = harness.make_job(nodes=3, gpus=2)
    job.adjustments = replace(job.adjustments, resume_on="d", rank_hosts=("d", None, "a"))
    harness.scheduler.enqueue([job])
    harness.plan()
    assert harness.wait_reason(job) == "waits for a, which has the files of rank 2 and is busy"
    harness.finish(blocker)
    assert hosts_of(job) == ["d", "b", "a"]


def test_a_stream_of_small_jobs_cannot_starve_two_multi_node_jobs():
    harness = fleet()
    running = harness.submit_many(6, gpus=1, owner="ben")
    large = [harness.submit(nodes=2, gpus=2), harness.submit(nodes=3, gpus=2, owner="cy")]
    seen = len(harness.started)
    for _ in range(20):
        harness.wait(600)
        harness.submit(gpus=1, owner="ben")
        running += harness.started[seen:]
        seen = len(harness.started)
        harness.finish(running.pop(0))
    assert all(job in harness.started for job in large)


def test_a_short_job_uses_a_reserved_host_until_the_last_one_is_free():
    harness = fleet("ab")
    harness.submit(gpus=2, max_wall_s=3600, cmd="blocker")
    harness.wait(1)
    job = harness.submit(nodes=2, gpus=2)
    harness.wait(1)
    long = harness.submit(gpus=1, max_wall_s=9000, cmd="long")
    assert harness.wait_reason(long) == f"GPUs are reserved for job {job.id}"
    assert hosts_of(harness.submit(gpus=1, max_wall_s=600, cmd="short")) == ["b"]


def test_a_job_that_is_only_usually_short_is_kept_off_the_reserved_hosts():
    harness = fleet("ab")
    harness.add_history(60, gpus=1, cmd="short")
    harness.submit(gpus=2, max_wall_s=3600, cmd="blocker")
    harness.wait(1)
    harness.submit(nodes=2, gpus=2)
    harness.wait(1)
    assert not harness.submit(gpus=1, cmd="short").live


def test_a_host_that_comes_free_replaces_a_reserved_one_that_is_still_busy():
    harness = fleet("abcd")
    running = {name: harness.submit(gpus=2, host_pin=name) for name in "abcd"}
    harness.wait(1)
    job = harness.submit(nodes=3, gpus=2)
    harness.wait(1)
    later = harness.submit_many(4, gpus=2)
    for name in "adc":
        harness.finish(running[name])
    assert hosts_of(job) == ["a", "c", "d"]
    assert not any(each.live for each in later)


@pytest.mark.parametrize(
    ("hosts", "priority", "long_goes_first"), [(4, 0, True), (16, 0, False), (16, 1, True)]
)
def test_in_a_large_fleet_a_long_job_of_a_whole_host_yields_to_short_ones(
    hosts, priority, long_goes_first
):
    harness = fleet([f"h{number}" for number in range(hosts)])
    running = harness.submit_many(hosts, gpus=2, owner="cy")
    harness.add_history(3 * 86400, gpus=2, cmd="long")
    long = harness.submit(gpus=2, cmd="long", priority=priority)
    harness.wait(86400)
    short = harness.submit(gpus=1, owner="ben")
    harness.finish(running[0])
    assert (bool(long.live), bool(short.live)) == (long_goes_first, not long_goes_first)


def test_the_later_jobs_of_a_batch_do_not_yield_to_short_ones_all_over_again():
    harness = fleet([f"h{number}" for number in range(40)])
    running = harness.submit_many(40, gpus=2, owner="cy")
    harness.add_history(30 * 86400, gpus=2, cmd="long")
    *first_eight, ninth = harness.submit_many(9, gpus=2, cmd="long")
    harness.wait(5 * 86400)
    harness.finish(*running[:8])
    assert all(job.live for job in first_eight)
    harness.wait(2 * 86400)
    short = harness.submit(gpus=1, owner="ben")
    harness.finish(running[8])
    assert ninth.live and not short.live


def test_caps_count_the_cards_of_every_host():
    harness = fleet(max_gpus_per_owner=4)
    assert "needs 6 GPUs" in harness.wait_reason(harness.submit(nodes=3, gpus=2))
    assert hosts_of(harness.submit(nodes=2, gpus=2))
    assert harness.wait_reason(harness.submit(gpus=1)) == "ana is at the cap of 4 GPUs"


def test_a_multi_node_job_is_one_member_of_its_array():
    harness = fleet("abcd")
    jobs = harness.submit_many(3, nodes=2, gpus=1, count=3, max_parallel=2)
    assert [bool(job.live) for job in jobs] == [True, True, False]
    harness.finish(jobs[0])
    assert jobs[2].live


def test_preemption_clears_all_the_hosts_or_none():
    harness = fleet()
    harness.submit(gpus=2)
    victim = harness.submit(gpus=2, preemptible=True)
    too_large = harness.submit(nodes=3, gpus=2, priority=5)
    harness.wait(20)
    assert harness.preempted == []
    harness.scheduler.dequeue([too_large])
    job = harness.submit(nodes=2, gpus=2, priority=5)
    harness.wait(20)
    assert harness.preempted == [victim]
    assert not harness.submit(gpus=1, priority=9).live
    harness.finish(victim, requeue=True)
    assert hosts_of(job) == ["b", "c"]


def test_a_multi_node_victim_is_stopped_once_and_costs_all_its_hosts():
    harness = fleet()
    wide = harness.submit(nodes=2, gpus=2, preemptible=True)
    single = harness.submit(gpus=2, preemptible=True)
    harness.submit(gpus=2, priority=5)
    harness.wait(20)
    assert harness.preempted == [single]
    harness.submit(nodes=2, gpus=2, priority=5)
    harness.wait(20)
    assert harness.preempted == [single, wide]


def test_the_forecast_waits_for_the_last_host_and_plans_the_job_on_each():
    harness = fleet("ab")
    for name, run_s in (("short", 100), ("long", 500)):
        harness.add_history(run_s, cmd=name, gpus=2)
        harness.submit(cmd=name, gpus=2)
    harness.add_history(300, nodes=2, gpus=2)
    unqueued = harness.make_job(nodes=2, gpus=2)
    start = harness.forecast().start_if_added(unqueued)
    assert start - harness.now == pytest.approx(500, rel=0.1)
    first, second = harness.submit_many(2, nodes=2, gpus=2)
    forecast = harness.forecast()
    assert forecast.start_at(first) == pytest.approx(start, abs=1)
    assert forecast.start_at(second) - start == pytest.approx(300, rel=0.1)
    assert [plan.host for plan in forecast.planned if plan.job is first] == ["a", "b"]
