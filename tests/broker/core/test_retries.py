"""What the end of an attempt means for its job: a final state, a retry or a requeue."""

import pytest

from gpudeck.models.state import State
from gpudeck_broker.core import workers

OOM = {"reason": "cuda_out_of_memory"}


@pytest.mark.parametrize(
    ("options", "end", "attempts", "state"),
    [
        ({}, {"exit_code": 1}, 1, "failed"),
        ({"max_retries": 2}, {"exit_code": 1}, 3, "failed"),
        ({"max_retries": 2, "fail_codes": [1]}, {"exit_code": 1}, 1, "failed"),
        ({"max_retries": 2, "retry_codes": [75]}, {"exit_code": 1}, 1, "failed"),
        ({"retry_codes": [75]}, {"exit_code": 75}, 4, "failed"),
        ({"success_codes": [0, 3]}, {"exit_code": 3}, 1, "completed"),
        ({"success_codes": [3]}, {"exit_code": 0}, 1, "failed"),
        ({"max_retries": 2}, {"exit_code": 0, "reason": "wall_timeout"}, 1, "failed"),
        ({"max_retries": 1}, {"exit_code": 143, "reason": "idle_timeout"}, 2, "failed"),
        ({"max_retries": 2}, {"exit_code": None, "reason": "host_rebooted"}, 1, "orphaned"),
        ({"requires": {"idempotent": True}}, {"reason": "host_rebooted"}, 4, "orphaned"),
    ],
)
def test_what_an_end_means(sim, options, end, attempts, state):
    sim.add_host()
    job = sim.submit(**options)
    while job.live:
        sim.end(job, **end)
    assert [start.attempt for start in sim.assignments] == list(range(attempts))
    assert (job.state, job.exit_code) == (state, end.get("exit_code", 0))


def test_a_retry_waits_for_its_delay_and_frees_its_room(sim):
    sim.add_host(cpus=1)
    job = sim.run_once(1, {"exit_code": 1}, max_retries=1, retry_delay_s=60)
    sim.run_once(59)
    assert sim.wait_reason(job) == "retries in 1s"
    sim.wait(1)
    assert (job.state, job.attempt) == ("running", 1)


def test_a_cancelled_job_is_not_retried(sim):
    sim.add_host()
    job = sim.submit(max_retries=3)
    sim.act("cancel", job)
    assert job.state is State.RUNNING
    sim.end(job, 1, stopped=False)
    assert (job.state, job.detail) == ("cancelled", "Cancelled by ana.")


def test_a_job_that_finishes_before_the_cancel_reaches_it_has_completed(sim):
    sim.add_host()
    job = sim.submit()
    sim.act("cancel", job)
    sim.end(job, stopped=False)
    assert job.state is State.COMPLETED


def test_a_host_without_the_program_is_left_for_another(sim):
    sim.add_host("a")
    sim.add_host("b")
    job, tried = sim.submit(), []
    while job.live:
        tried.append(job.live.task.host)
        job.live.started_at = sim.agent_attempts[job.live.task.host][job.live.key].started_ago_s = (
            None
        )
        sim.end(job, 127, reason="program_missing")
    assert (tried, job.state, job.reason) == (["a", "b"], "failed", "program_missing")


def test_out_of_memory_asks_for_more_as_far_as_a_card_allows(sim):
    sim.add_host(cards=[24])
    job = sim.submit(vram_gb=12, retry_on_oom=True)
    while job.live:
        sim.end(job, 1, **OOM)
    assert [start.claim.vram_gb for start in sim.assignments] == [12, 18, 22.5]
    assert (job.state, job.reason) == ("failed", "cuda_out_of_memory")


def test_out_of_memory_on_a_whole_card_moves_to_a_larger_one(sim):
    sim.add_host(cards=[24, 80])
    job = sim.run_once(1, {"exit_code": 1, **OOM}, gpus=1, retry_on_oom=True)
    assert job.gpu_indices == (1,)


def test_out_of_memory_is_retried_only_by_choice(sim):
    sim.add_host(cards=[24])
    assert sim.run_once(1, {"exit_code": 1, **OOM}, vram_gb=4).state is State.FAILED


def preempted(sim, **options):
    sim.add_host("a", [24])
    victim = sim.submit(gpus=1, preemptible=True, **options)
    child = sim.submit(depends_on=[victim.id])
    urgent = sim.submit(gpus=1, priority_delta=5)
    sim.wait(10)
    assert sim.agent_attempts["a"][victim.live.key].stopping
    return victim, child, urgent


def test_a_victim_keeps_its_id_and_dependants_and_resumes_at_its_checkpoint(sim):
    victim, child, urgent = preempted(sim)
    sim.end(victim, 0, checkpointed=True)
    sim.add_host("b", [24])
    assert [job.state for job in (victim, child, urgent)] == ["queued", "queued", "running"]
    sim.end(urgent)
    first, second = (start for start in sim.assignments if start.job_id == victim.id)
    assert (victim.worker, second.attempt, second.job_key) == ("a", 1, first.job_key)


def test_a_victim_without_a_checkpoint_goes_anywhere(sim):
    victim, _, _ = preempted(sim)
    sim.end(victim, 143)
    sim.add_host("b", [24])
    assert victim.worker == "b"


def test_a_checkpoint_on_a_host_that_is_gone_is_not_waited_for(sim):
    victim, _, _ = preempted(sim)
    sim.end(victim, 0, checkpointed=True)
    sim.add_host("b", [24])
    sim.fall_silent("a")
    workers.give_up_after_silence(sim.cluster, sim.cluster.workers["a"], 86400)
    sim.settle()
    assert victim.worker == "b"
    assert "starts from scratch" in victim.warning


def test_a_preempted_attempt_names_the_job_that_it_made_room_for(sim):
    sim.add_host("a", [24])
    victim = sim.submit(owner="bo", gpus=1, preemptible=True)
    urgent = sim.submit(owner="ana", gpus=1, priority_delta=10)
    sim.wait(10)
    attempt = victim.live
    sim.end(victim, 143)
    assert attempt.detail == f"Preempted by job {urgent.id} (ana, priority 10)."
    assert sim.cluster.preempted_by == {}


def test_a_manual_preemption_names_the_user(sim):
    sim.add_host()
    job = sim.submit(owner="bo", preemptible=True, requeue=False)
    sim.act("preempt", job)
    sim.end(job, 143)
    assert (job.state, job.detail) == ("preempted", "Preempted by ana.")


def test_a_preemption_names_no_cause_after_a_restart(sim):
    victim, _, _ = preempted(sim, requeue=False)
    sim.restart()
    victim = sim.cluster.jobs[victim.id]
    sim.end(victim, 143)
    assert (victim.state, victim.detail) == ("preempted", "Preempted.")


def test_without_requeue_a_victim_ends_as_preempted(sim):
    victim, child, _ = preempted(sim, requeue=False)
    sim.end(victim, 143)
    assert (victim.state, child.state) == ("preempted", "cancelled")


def test_a_run_cut_short_from_outside_gives_no_run_time_estimate(sim):
    victim, _, _ = preempted(sim)
    sim.end(victim, 143)
    assert sim.dry_run().eta_p50_s is None
