"""Where and when a job runs again, and what becomes of the files that it left."""

from dataclasses import replace

import pytest

from gpudeck.models.agent import AttemptReport, End
from gpudeck_broker.core import admission, lifecycle, workers
from gpudeck_broker.core.model import Adjustments

CHECKPOINT = {"checkpointed": True, "checkpoint_dir": "/ckpt/1"}
FILES = {"wrote_files": True}
TIME_LIMIT = {"reason": "wall_timeout"}
IDEMPOTENT = {"requires": {"idempotent": True}}


def fail_until_it_ends(sim, job, run_s=1, **end):
    hosts = []
    while job.live:
        hosts.append(job.worker)
        sim.wait(run_s)
        sim.end(job, 1, **end)
    return hosts


def preempted_on_a(sim, **end):
    """The job waits, with `a` taken for an hour and `b` idle."""
    sim.add_host("a", [24])
    job = sim.submit(gpus=1, preemptible=True)
    sim.submit(cmd=["urgent"], gpus=1, priority_delta=5, max_wall_s=7200)
    sim.wait(10)
    sim.end(job, 0, **end)
    sim.add_host("b", [24])
    return job


def give_up(sim, host):
    sim.fall_silent(host)
    workers.give_up_after_silence(sim.cluster, sim.cluster.workers[host], 86400)
    sim.settle()


@pytest.mark.parametrize("exit_code", [0, 143])
def test_a_job_is_queued_again_at_its_time_limit(sim, exit_code):
    sim.add_host()
    job = sim.submit(max_wall_s=60, max_timeout_retries=2, max_retries=5)
    while job.live:
        sim.end(job, exit_code, **TIME_LIMIT, **CHECKPOINT)
    assert [start.resumes for start in sim.assignments] == [False, True, True]
    assert (job.state, job.reason) == ("failed", "wall_timeout")
    assert (job.adjustments.timeout_retries, job.retries) == (2, 0)


def test_timeout_retries_are_not_for_failures_or_cancelled_jobs(sim):
    sim.add_host()
    failed, cancelled = sim.submit_all(count=2, max_wall_s=60, max_timeout_retries=2)
    sim.end(failed, 1)
    sim.act("cancel", cancelled)
    sim.end(cancelled, 0, stopped=False, **TIME_LIMIT)
    assert (failed.state, cancelled.state, len(sim.assignments)) == ("failed", "cancelled", 2)


def test_a_job_at_its_time_limit_gives_a_waiting_job_its_turn(sim):
    sim.add_host(cpus=1)
    job, waiting = sim.submit_all(count=2, max_wall_s=60, max_timeout_retries=1)
    sim.wait(60)
    sim.end(job, 0, **TIME_LIMIT)
    assert (job.state, waiting.state) == ("queued", "running")


@pytest.mark.parametrize("end", [{}, {"exit_code": 1}, TIME_LIMIT, {"reason": "host_rebooted"}])
def test_an_ended_job_knows_where_its_checkpoint_is(sim, end):
    sim.add_host()
    sim.run_once(1, end | CHECKPOINT)
    sim.restart()
    saved = sim.cluster.find(1).adjustments
    assert (saved.resume_on, saved.checkpoint_dir) == ("a", "/ckpt/1")


def test_an_orphan_knows_of_the_checkpoint_that_its_host_reports_late(sim):
    sim.add_host()
    job = sim.submit()
    attempt = job.live
    give_up(sim, "a")
    sim.heartbeat("a")
    sim.end(attempt, 1, **CHECKPOINT)
    assert (job.state, job.adjustments.checkpoint_dir) == ("orphaned", "/ckpt/1")


@pytest.mark.parametrize(("end", "what"), [(CHECKPOINT, "checkpoint"), (FILES, "files")])
def test_a_job_waits_for_the_host_with_its_files_and_says_so(sim, end, what):
    job = preempted_on_a(sim, **end)
    waits = f"waits for a, which has its {what} and is"
    assert sim.wait_reason(job) == f"{waits} busy"
    assert sim.eta_fields(job)["eta_start_p50_s"] == 3600
    elsewhere = sim.cluster.scheduler.host_verdicts(job, sim.now, cards=False)[1]
    assert elsewhere.summary in ("its checkpoint is on a", "its files are on a")
    workers.drain(sim.cluster, "a", 0, "fan")
    assert "but cannot run it now" in sim.wait_reason(job)
    workers.drain(sim.cluster, "a", None, "repair")
    assert sim.wait_reason(job) == f"{waits} draining"
    assert "eta_start_p50_s" not in sim.eta_fields(job)
    workers.undrain(sim.cluster, "a", None)
    sim.fall_silent("a")
    assert sim.wait_reason(job) == f"{waits} stale"
    assert "eta_start_p50_s" not in sim.eta_fields(job)


def test_a_pinned_job_names_the_host_that_is_full(sim):
    sim.add_host("a", [24])
    sim.add_host("b", [24])
    _, job = sim.submit_all(count=2, gpus=1, host_pin="a")
    assert sim.wait_reason(job) == "pinned to a: needs 1 whole GPU; none is free"


@pytest.mark.parametrize("reason", ["host_rebooted", "supervisor_killed", "attempt_lost"])
def test_a_lost_attempt_keeps_the_checkpoint(sim, reason):
    sim.add_host("a")
    job = sim.run_once(1, TIME_LIMIT | CHECKPOINT, max_timeout_retries=1, **IDEMPOTENT)
    sim.add_host("b")
    workers.drain(sim.cluster, "a", None, "repair")
    sim.end(job, None, reason=reason)
    assert (job.state, job.adjustments.checkpoint_dir) == ("queued", "/ckpt/1")


def test_a_job_whose_host_has_lost_the_program_fails_there_with_its_checkpoint(sim):
    sim.add_host("a")
    job = sim.run_once(1, TIME_LIMIT | CHECKPOINT, max_timeout_retries=1)
    sim.add_host("b")
    job.live.started_at = sim.agent_attempts["a"][job.live.key].started_ago_s = None
    sim.end(job, 127, reason="program_missing")
    assert (job.state, job.adjustments.checkpoint_dir) == ("failed", "/ckpt/1")


@pytest.mark.parametrize(("end", "folder"), [(CHECKPOINT, "/ckpt/1"), (FILES, "work/1.")])
def test_files_on_a_forgotten_host_are_named(sim, end, folder):
    job = preempted_on_a(sim, **end)
    sim.fall_silent("a")
    workers.delete(sim.cluster, "a", "ops")
    sim.settle()
    assert (job.worker, job.adjustments.checkpoint_dir) == ("b", None)
    assert folder in job.warning
    assert "behind on a" in job.warning
    assert "job_warning" in sim.events(job)


def test_a_running_job_that_is_given_up_is_told_where_its_files_may_be(sim):
    sim.add_host("a")
    job = sim.submit(**IDEMPOTENT)
    sim.add_host("b")
    give_up(sim, "a")
    assert job.worker == "b"
    assert job.warning.startswith("Anything that attempt 0 saved is on a")


def test_a_resumed_job_keeps_its_folders_name_and_its_warning(sim):
    sim.add_host("a")
    sim.add_host("b")
    sim.fall_silent("a")
    [job] = sim.queue(max_retries=1)
    admission.withdraw(sim.cluster, [job])
    job.adjustments = Adjustments(resume_on="a", resumed_from=9, resumed_key="9.f")
    admission.admit(sim.cluster, [job])
    give_up(sim, "a")
    sim.end(job, 1)
    assert [start.job_key for start in sim.assignments] == ["9.f", "9.f"]
    assert "behind on a" in job.warning


def test_each_retry_goes_to_the_host_that_failed_it_longest_ago(sim):
    for host in "abc":
        sim.add_host(host)
    assert fail_until_it_ends(sim, sim.submit(max_retries=4)) == list("abcab")


def test_a_retry_does_not_wait_for_another_host(sim):
    sim.add_host("a", cpus=1)
    sim.add_host("b", cpus=1)
    sim.submit(host_pin="b")
    assert fail_until_it_ends(sim, sim.submit(max_retries=2)) == list("aaa")


@pytest.mark.parametrize(("run_s", "end"), [(1, CHECKPOINT), (600, FILES)])
def test_a_retry_stays_with_its_checkpoint_or_the_files_of_a_real_run(sim, run_s, end):
    sim.add_host("a")
    sim.add_host("b")
    job = sim.submit(max_retries=2)
    assert (fail_until_it_ends(sim, job, run_s, **end), job.warning) == (list("aaa"), None)


def test_the_files_of_two_crashes_at_the_start_are_left_with_a_warning(sim):
    sim.add_host("a")
    sim.add_host("b")
    job = sim.submit(max_retries=2)
    assert fail_until_it_ends(sim, job, **FILES) == list("aab")
    assert "behind on a, where it failed as soon as it started" in job.warning


def test_no_retry_waits_for_a_broken_host_because_of_what_a_crash_left(sim):
    sim.add_host("good", cpus=1)
    bad = sim.add_host("bad", cpus=1)
    jobs = sim.submit_all(count=10, max_retries=1)
    while running := [job for job in jobs if job.live]:
        job = min(running, key=lambda job: job.worker)
        sim.end(job, int(job.worker == "bad"), **FILES)
    assert bad.drain_reason
    assert all(job.state.is_final for job in jobs)
    assert any("behind on bad" in (job.warning or "") for job in jobs)


def assigned(sim, **options):
    sim.add_host("a", [24])
    [job] = sim.queue(gpus=1, **options)
    lifecycle.schedule(sim.cluster)
    return job


def test_a_job_that_was_unassigned_still_times_out(sim):
    job = assigned(sim, scheduling_timeout_s=60)
    sim.fall_silent("a")
    sim.wait(60)
    assert (job.state, job.attempt) == ("scheduling_timeout", 0)


def test_a_job_that_was_unassigned_runs_as_its_first_attempt(sim):
    job = assigned(sim)
    sim.fall_silent("a")
    sim.add_host("b", [24])
    assert (job.worker, [start.attempt for start in sim.assignments]) == ("b", [0])


def test_a_job_that_is_preempted_before_it_starts_has_not_run(sim):
    job = assigned(sim, preemptible=True, requeue=False)
    attempt = job.live
    lifecycle.order_stop(sim.cluster, attempt, "preempted")
    stopped = End(stopped=True)
    sim.agent_attempts["a"][attempt.key] = AttemptReport(
        key=attempt.key, claim=attempt.task.claim, end=stopped
    )
    sim.settle()
    assert (job.state, job.attempt, job.preemptions) == ("running", 0, 0)


def test_a_running_jobs_new_limit_and_priority_count_at_once(sim):
    sim.add_host(cards=[24, 24])
    job = sim.submit(gpus=1, max_wall_s=3600, preemptible=True)
    wide = sim.submit(cmd=["wide"], gpus=2)
    small = sim.submit(cmd=["small"], gpus=1, max_wall_s=7200)
    assert small.state == "queued"

    def edit(priority, **changes):
        request = job.spec.request.model_copy(update=changes)
        job.spec = replace(job.spec, request=request, priority=priority)
        sim.cluster.scheduler.attempt_running(job.live)
        sim.settle()

    edit(0, max_wall_s=86400)
    assert small.state == "running"
    sim.end(small)
    edit(-1)
    sim.wait(10)
    sim.end(job, 143)
    assert (job.state, wide.state) == ("queued", "running")


@pytest.mark.parametrize("delay_s", [0, 60])
@pytest.mark.parametrize(("slots", "most_tried"), [(1, 3), (4, 6)])
def test_max_failures_holds_the_rest_early_despite_retries(sim, slots, most_tried, delay_s):
    sim.add_host(cpus=slots)
    jobs = sim.submit_all(count=100, max_failures=3, max_retries=1, retry_delay_s=delay_s)
    for _ in range(30):
        if running := [job for job in jobs if job.live]:
            sim.end(running[0], 1)
        else:
            sim.wait(60)
    assert 3 <= len({start.job_id for start in sim.assignments}) <= most_tried
    assert all(job.held or job.state == "failed" for job in jobs)


def test_members_whose_retry_succeeds_hold_nothing(sim):
    sim.add_host(cpus=2)
    jobs = sim.submit_all(count=20, max_failures=2, max_retries=1, retry_delay_s=60)
    sim.end(jobs[0], 1)
    sim.end(jobs[1], 1)
    assert (
        sim.wait_reason(jobs[-1])
        == "2 of its array's members failed or await a retry; retries go first"
    )
    for _ in range(100):
        if running := [job for job in jobs if job.live]:
            sim.end(running[0], int(running[0].attempt == 0))
        else:
            sim.wait(60)
    assert {job.state for job in jobs} == {"completed"}
