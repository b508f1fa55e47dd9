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


def fail_until_it_ends(deck, job, run_s=1, **end):
    hosts = []
    while job.live:
        hosts.append(job.worker)
        deck.wait(run_s)
        deck.end(job, 1, **end)
    return hosts


def preempted_on_a(deck, **end):
    """The job waits, with `a` taken for an hour and `b` idle."""
    deck.host("a", [24])
    job = deck.submit(gpus=1, preemptible=True)
    deck.submit(cmd=["urgent"], gpus=1, priority_delta=5, max_wall_s=7200)
    deck.wait(10)
    deck.end(job, 0, **end)
    deck.host("b", [24])
    return job


def give_up(deck, host):
    deck.fall_silent(host)
    workers.give_up_after_silence(deck.cluster, deck.cluster.workers[host], 86400)
    deck.settle()


@pytest.mark.parametrize("exit_code", [0, 143])
def test_a_job_is_queued_again_at_its_time_limit(deck, exit_code):
    deck.host()
    job = deck.submit(max_wall_s=60, max_timeout_retries=2, max_retries=5)
    while job.live:
        deck.end(job, exit_code, **TIME_LIMIT, **CHECKPOINT)
    assert [start.resumes for start in deck.assignments] == [False, True, True]
    assert (job.state, job.reason) == ("failed", "wall_timeout")
    assert (job.adjustments.timeout_retries, job.retries) == (2, 0)


def test_timeout_retries_are_not_for_failures_or_cancelled_jobs(deck):
    deck.host()
    failed, cancelled = deck.array(count=2, max_wall_s=60, max_timeout_retries=2)
    deck.end(failed, 1)
    deck.act("cancel", cancelled)
    deck.end(cancelled, 0, stopped=False, **TIME_LIMIT)
    assert (failed.state, cancelled.state, len(deck.assignments)) == ("failed", "cancelled", 2)


def test_a_job_at_its_time_limit_gives_a_waiting_job_its_turn(deck):
    deck.host(cpus=1)
    job, waiting = deck.array(count=2, max_wall_s=60, max_timeout_retries=1)
    deck.wait(60)
    deck.end(job, 0, **TIME_LIMIT)
    assert (job.state, waiting.state) == ("queued", "running")


@pytest.mark.parametrize("end", [{}, {"exit_code": 1}, TIME_LIMIT, {"reason": "host_rebooted"}])
def test_an_ended_job_knows_where_its_checkpoint_is(deck, end):
    deck.host()
    deck.run_once(1, end | CHECKPOINT)
    deck.restart()
    saved = deck.cluster.find(1).adjustments
    assert (saved.resume_on, saved.checkpoint_dir) == ("a", "/ckpt/1")


def test_an_orphan_knows_of_the_checkpoint_that_its_host_reports_late(deck):
    deck.host()
    job = deck.submit()
    attempt = job.live
    give_up(deck, "a")
    deck.heartbeat("a")
    deck.end(attempt, 1, **CHECKPOINT)
    assert (job.state, job.adjustments.checkpoint_dir) == ("orphaned", "/ckpt/1")


@pytest.mark.parametrize(("end", "what"), [(CHECKPOINT, "checkpoint"), (FILES, "files")])
def test_a_job_waits_for_the_host_with_its_files_and_says_so(deck, end, what):
    job = preempted_on_a(deck, **end)
    waits = f"waits for a, which has its {what} and is"
    assert deck.wait_reason(job) == f"{waits} busy"
    assert deck.outlook(job)["eta_start_p50_s"] == 3600
    elsewhere = deck.cluster.scheduler.verdicts(job, deck.now, cards=False)[1]
    assert elsewhere.summary in ("its checkpoint is on a", "its files are on a")
    workers.drain(deck.cluster, "a", 0, "fan")
    assert "but cannot run it now" in deck.wait_reason(job)
    workers.drain(deck.cluster, "a", None, "repair")
    assert deck.wait_reason(job) == f"{waits} draining"
    assert "eta_start_p50_s" not in deck.outlook(job)
    workers.undrain(deck.cluster, "a", None)
    deck.fall_silent("a")
    assert deck.wait_reason(job) == f"{waits} stale"
    assert "eta_start_p50_s" not in deck.outlook(job)


def test_a_pinned_job_names_the_host_that_is_full(deck):
    deck.host("a", [24])
    deck.host("b", [24])
    _, job = deck.array(count=2, gpus=1, host_pin="a")
    assert deck.wait_reason(job) == "pinned to a: needs 1 whole card; none is free"


@pytest.mark.parametrize("reason", ["host_rebooted", "supervisor_killed", "attempt_lost"])
def test_a_lost_attempt_keeps_the_checkpoint(deck, reason):
    deck.host("a")
    job = deck.run_once(1, TIME_LIMIT | CHECKPOINT, max_timeout_retries=1, **IDEMPOTENT)
    deck.host("b")
    workers.drain(deck.cluster, "a", None, "repair")
    deck.end(job, None, reason=reason)
    assert (job.state, job.adjustments.checkpoint_dir) == ("queued", "/ckpt/1")


def test_a_job_whose_host_has_lost_the_program_fails_there_with_its_checkpoint(deck):
    deck.host("a")
    job = deck.run_once(1, TIME_LIMIT | CHECKPOINT, max_timeout_retries=1)
    deck.host("b")
    job.live.started_at = deck.agent_attempts["a"][job.live.key].started_ago_s = None
    deck.end(job, 127, reason="program_missing")
    assert (job.state, job.adjustments.checkpoint_dir) == ("failed", "/ckpt/1")


@pytest.mark.parametrize(("end", "folder"), [(CHECKPOINT, "/ckpt/1"), (FILES, "work/1.")])
def test_files_on_a_forgotten_host_are_named(deck, end, folder):
    job = preempted_on_a(deck, **end)
    deck.fall_silent("a")
    workers.delete(deck.cluster, "a", "ops")
    deck.settle()
    assert (job.worker, job.adjustments.checkpoint_dir) == ("b", None)
    assert folder in job.warning
    assert "behind on a" in job.warning
    assert "job_warning" in deck.events(job)


def test_a_running_job_that_is_given_up_is_told_where_its_files_may_be(deck):
    deck.host("a")
    job = deck.submit(**IDEMPOTENT)
    deck.host("b")
    give_up(deck, "a")
    assert job.worker == "b"
    assert job.warning.startswith("Anything that attempt 0 saved is on a")


def test_a_resumed_job_keeps_its_folders_name_and_its_warning(deck):
    deck.host("a")
    deck.host("b")
    deck.fall_silent("a")
    [job] = deck.queue(max_retries=1)
    admission.withdraw(deck.cluster, [job])
    job.adjustments = Adjustments(resume_on="a", resumed_from=9, resumed_key="9.f")
    admission.admit(deck.cluster, [job])
    give_up(deck, "a")
    deck.end(job, 1)
    assert [start.job_key for start in deck.assignments] == ["9.f", "9.f"]
    assert "behind on a" in job.warning


def test_each_retry_goes_to_the_host_that_failed_it_longest_ago(deck):
    for host in "abc":
        deck.host(host)
    assert fail_until_it_ends(deck, deck.submit(max_retries=4)) == list("abcab")


def test_a_retry_does_not_wait_for_another_host(deck):
    deck.host("a", cpus=1)
    deck.host("b", cpus=1)
    deck.submit(host_pin="b")
    assert fail_until_it_ends(deck, deck.submit(max_retries=2)) == list("aaa")


@pytest.mark.parametrize(("run_s", "end"), [(1, CHECKPOINT), (600, FILES)])
def test_a_retry_stays_with_its_checkpoint_or_the_files_of_a_real_run(deck, run_s, end):
    deck.host("a")
    deck.host("b")
    job = deck.submit(max_retries=2)
    assert (fail_until_it_ends(deck, job, run_s, **end), job.warning) == (list("aaa"), None)


def test_the_files_of_two_crashes_at_the_start_are_left_with_a_warning(deck):
    deck.host("a")
    deck.host("b")
    job = deck.submit(max_retries=2)
    assert fail_until_it_ends(deck, job, **FILES) == list("aab")
    assert "behind on a, where it failed as soon as it started" in job.warning


def test_no_retry_waits_for_a_broken_host_because_of_what_a_crash_left(deck):
    deck.host("good", cpus=1)
    bad = deck.host("bad", cpus=1)
    jobs = deck.array(count=10, max_retries=1)
    while running := [job for job in jobs if job.live]:
        job = min(running, key=lambda job: job.worker)
        deck.end(job, int(job.worker == "bad"), **FILES)
    assert bad.drain_reason
    assert all(job.state.is_final for job in jobs)
    assert any("behind on bad" in (job.warning or "") for job in jobs)


def assigned(deck, **options):
    deck.host("a", [24])
    [job] = deck.queue(gpus=1, **options)
    lifecycle.schedule(deck.cluster)
    return job


def test_a_job_that_was_unassigned_still_times_out(deck):
    job = assigned(deck, scheduling_timeout_s=60)
    deck.fall_silent("a")
    deck.wait(60)
    assert (job.state, job.attempt) == ("scheduling_timeout", 0)


def test_a_job_that_was_unassigned_runs_as_its_first_attempt(deck):
    job = assigned(deck)
    deck.fall_silent("a")
    deck.host("b", [24])
    assert (job.worker, [start.attempt for start in deck.assignments]) == ("b", [0])


def test_a_job_that_is_preempted_before_it_starts_has_not_run(deck):
    job = assigned(deck, preemptible=True, requeue=False)
    attempt = job.live
    lifecycle.order_stop(deck.cluster, attempt, "preempted")
    stopped = End(stopped=True)
    deck.agent_attempts["a"][attempt.key] = AttemptReport(
        key=attempt.key, claim=attempt.task.claim, end=stopped
    )
    deck.settle()
    assert (job.state, job.attempt, job.preemptions) == ("running", 0, 0)


def test_a_running_jobs_new_limit_and_priority_count_at_once(deck):
    deck.host(cards=[24, 24])
    job = deck.submit(gpus=1, max_wall_s=3600, preemptible=True)
    wide = deck.submit(cmd=["wide"], gpus=2)
    small = deck.submit(cmd=["small"], gpus=1, max_wall_s=7200)
    assert small.state == "queued"

    def edit(priority, **changes):
        request = job.spec.request.model_copy(update=changes)
        job.spec = replace(job.spec, request=request, priority=priority)
        deck.cluster.scheduler.running(job.live)
        deck.settle()

    edit(0, max_wall_s=86400)
    assert small.state == "running"
    deck.end(small)
    edit(-1)
    deck.wait(10)
    deck.end(job, 143)
    assert (job.state, wide.state) == ("queued", "running")


@pytest.mark.parametrize("delay_s", [0, 60])
@pytest.mark.parametrize(("slots", "most_tried"), [(1, 3), (4, 6)])
def test_max_failures_holds_the_rest_early_despite_retries(deck, slots, most_tried, delay_s):
    deck.host(cpus=slots)
    jobs = deck.array(count=100, max_failures=3, max_retries=1, retry_delay_s=delay_s)
    for _ in range(30):
        if running := [job for job in jobs if job.live]:
            deck.end(running[0], 1)
        else:
            deck.wait(60)
    assert 3 <= len({start.job_id for start in deck.assignments}) <= most_tried
    assert all(job.held or job.state == "failed" for job in jobs)


def test_members_whose_retry_succeeds_hold_nothing(deck):
    deck.host(cpus=2)
    jobs = deck.array(count=20, max_failures=2, max_retries=1, retry_delay_s=60)
    deck.end(jobs[0], 1)
    deck.end(jobs[1], 1)
    assert (
        deck.wait_reason(jobs[-1]) == "2 of its array failed or wait for a retry; retries go first"
    )
    for _ in range(100):
        if running := [job for job in jobs if job.live]:
            deck.end(running[0], int(running[0].attempt == 0))
        else:
            deck.wait(60)
    assert {job.state for job in jobs} == {"completed"}
