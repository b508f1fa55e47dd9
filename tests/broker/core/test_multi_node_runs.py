"""A multi-node job as one job: its start, its failures, its files, and outages."""

import pytest

from gpudeck.models.agent import End, ProbeResult
from gpudeck.models.state import State
from gpudeck.models.worker import AttemptUsage
from gpudeck_broker.core import checkpoints, lifecycle, nan_runs, workers
from gpudeck_tui.dashboard import queue_cells
from tests.support.simulator import CoreSimulator


@pytest.fixture
def sim():
    sim = CoreSimulator()
    for name in "abc":
        sim.add_host(name, [24], address=f"10.0.0.{name}")
    return sim


def held(sim, attempt):
    return sim.agent_attempts[attempt.task.host][attempt.key]


def assigned(sim, **request):
    """Return a job of two nodes of which only rank 0 has told the broker that it is ready."""
    [job] = sim.queue(nodes=2, gpus=1, **request)
    lifecycle.schedule(sim.cluster)
    for _ in range(3):
        sim.report("a")
    return job


def test_no_rank_starts_until_all_are_ready(sim):
    job = assigned(sim, stdout="out.txt")
    assert (job.state, sim.launched) == (State.ASSIGNED, [])
    assert sim.eta_fields(job)["wait_reason"] == "starting on b"
    sim.settle()
    assert [task.state for task in job.tasks] == [State.RUNNING] * 2
    assert [(each.group.rank, each.stdout) for each in sim.assignments] == [
        (0, "out.txt"),
        (1, "out.txt.rank1"),
    ]
    assert sim.assignments[1].group.addresses == ["10.0.0.a", "10.0.0.b"]


def test_a_host_that_falls_silent_before_the_start_is_replaced_at_no_cost(sim):
    job = assigned(sim)
    sim.report("b")
    sim.fall_silent("b")
    sim.settle()
    assert [task.host for task in job.tasks] == ["a", "c"]
    assert (job.state, job.retries) == (State.RUNNING, 0)
    sim.heartbeat("b")
    sim.settle()
    assert not sim.agent_attempts["b"]
    assert len(sim.launched) == 2


@pytest.mark.parametrize("reason", ["program_missing", "account_missing"])
def test_a_host_that_lacks_something_is_replaced_before_any_rank_starts(sim, reason):
    job = assigned(sim)
    sim.report("b")
    item = held(sim, job.live.ranks[1])
    item.ready_port, item.end = None, End(reason=reason)
    sim.settle()
    assert [task.host for task in job.tasks] == ["a", "c"]
    assert len(sim.launched) == 2


def test_the_job_completes_with_its_last_rank_and_frees_each_host_at_once(sim):
    job = sim.submit(nodes=3, gpus=1)
    first, *others = job.live.ranks
    sim.end(first)
    assert sim.submit(gpus=1).worker == "a"
    sim.restart()
    job = sim.cluster.jobs[job.id]
    assert (job.state, job.live.stop) == (State.RUNNING, None)
    for attempt in others:
        sim.end(attempt)
    assert (job.state, job.exit_code, job.worker) == (State.COMPLETED, 0, "a")


@pytest.mark.parametrize("restart", [False, True])
def test_the_first_failure_stops_the_others_and_is_the_cause(sim, restart):
    job = sim.submit(nodes=3, gpus=1)
    ranks = job.live.ranks
    sim.wait(60)
    sim.end(ranks[1], 7)
    assert held(sim, ranks[0]).stopping
    if restart:
        sim.restart()
        job = sim.cluster.jobs[job.id]
    sim.wait(1)
    sim.end(ranks[2], 1, stopped=False)
    sim.end(ranks[0], 143)
    assert (job.state, job.exit_code) == (State.FAILED, 7)
    assert job.detail == "Rank 1 on b: The job exited with code 7."
    assert [task.state for task in job.tasks] == ["cancelled", "failed", "failed"]


def test_a_rank_that_lost_its_peer_is_not_the_cause_even_if_it_ended_first(sim):
    job = sim.submit(nodes=2, gpus=1)
    first, second = job.live.ranks
    sim.wait(60)
    sim.end(first, 1, reason="peer_lost")
    sim.wait(1)
    sim.end(second, 137, reason="out_of_memory", stopped=False)
    assert (job.exit_code, job.reason) == (137, "out_of_memory")


@pytest.mark.parametrize(
    ("end", "result"),
    [
        ({"exit_code": 7}, ("failed", 7)),
        ({"exit_code": None, "reason": "attempt_lost"}, ("orphaned", None)),
        ({"exit_code": 143, "stopped": True}, ("failed", 143)),
    ],
)
def test_a_rank_stopped_by_an_order_that_a_restore_erased_is_not_the_cause(sim, end, result):
    job = sim.submit(nodes=2, gpus=1)
    first, second = job.live.ranks
    sim.wait(60)
    sim.end(first, 143, stopped=True)
    sim.wait(1)
    sim.end(second, **{"stopped": False} | end)
    assert (job.state, job.exit_code) == result


@pytest.mark.parametrize(("action", "state"), [("cancel", "cancelled"), ("preempt", "preempted")])
def test_a_stop_reaches_every_rank_and_outweighs_the_failures_that_it_causes(sim, action, state):
    job = sim.submit(nodes=2, gpus=1, preemptible=True, requeue=False)
    first, second = job.live.ranks
    sim.act(action, job)
    assert held(sim, second).stopping
    sim.end(second, 1, stopped=False)
    sim.wait(5)
    sim.end(first, 143)
    assert job.state == state


def test_each_rank_resumes_on_the_host_with_its_files(sim):
    blocker = sim.submit(gpus=1)
    job = sim.submit(nodes=2, gpus=1, max_wall_s=60, max_timeout_retries=1)
    sim.end(blocker)
    sim.wait(60)
    for attempt in job.live.ranks:
        sim.end(attempt, 143, reason="wall_timeout", stopped=False, checkpointed=True)
    assert (job.attempt, [task.host for task in job.tasks]) == (1, ["b", "c"])
    assert [each.resumes for each in sim.assignments[-2:]] == [True, True]


def test_a_silent_host_is_waited_for_until_it_is_given_up(sim):
    job = sim.submit(nodes=2, gpus=1, requires={"idempotent": True})
    first, second = job.live.ranks
    sim.fall_silent("b")
    sim.wait(600)
    assert not held(sim, first).stopping
    assert sim.eta_fields(job)["warning"].startswith("Unreachable: b is not responding")
    sim.end(first, 1, reason="peer_lost", checkpointed=True)
    assert job.state is State.RUNNING
    workers.give_up_after_silence(sim.cluster, sim.cluster.workers["b"], 600)
    sim.settle()
    assert (job.attempt, [task.host for task in job.tasks]) == (1, ["a", "c"])
    sim.heartbeat("b")
    sim.settle()
    assert held(sim, second).stopping


def test_only_the_rank_whose_host_is_gone_leaves_its_files(sim):
    job = sim.submit(nodes=2, gpus=1, max_retries=1, retry_delay_s=10)
    for attempt in job.live.ranks:
        sim.end(attempt, 1, checkpointed=True)
    sim.fall_silent("a")
    sim.wait(20)
    assert sim.wait_reason(job) == "waits for a, which has the files of rank 0 and is stale"
    more_nodes = sim.draft(edit_of=job, nodes=3, gpus=1)
    checkpoints.check_queued_edit(sim.cluster, more_nodes, [job])
    assert "resumes from its files on a, b" in more_nodes.messages("error")[0]
    workers.delete(sim.cluster, "a", "ana")
    sim.settle()
    assert [task.host for task in job.tasks] == ["c", "b"]
    assert job.warning.startswith("The files of rank 0")


def test_with_first_node_only_the_job_ends_with_rank_0(sim):
    job = sim.submit(nodes=2, gpus=1, first_node_only=True)
    first, second = job.live.ranks
    assert [each.group.holds_only for each in sim.assignments] == [False, True]
    sim.end(first)
    assert held(sim, second).stopping
    sim.end(second, 143)
    assert (job.state, job.exit_code) == (State.COMPLETED, 0)


def test_the_idle_timeout_counts_only_when_every_rank_is_silent(sim):
    job = sim.submit(nodes=2, gpus=1, idle_timeout_s=60)
    first, second = job.live.ranks
    held(sim, first).idle = True
    sim.settle()
    assert not first.stop
    held(sim, second).idle = True
    sim.settle()
    sim.end(first, 143)
    sim.end(second, 143)
    assert (job.state, job.reason) == (State.FAILED, "idle_timeout")


def test_progress_comes_from_whichever_rank_prints_it(sim):
    job = sim.submit(nodes=2, gpus=1)
    sim.heartbeat("a")
    sim.heartbeat("b", AttemptUsage(key=job.live.ranks[1].key, progress=0.25, remaining_s=300))
    fields = sim.eta_fields(job)
    assert (fields["progress"], fields["eta_remaining_p50_s"]) == (0.25, 300)


def test_the_preflight_names_the_hosts_and_refuses_too_few(sim):
    assert sim.dry_run(nodes=2, gpus=1, host_pin="c").would_use_workers == ["c", "a"]
    [error] = sim.dry_run(nodes=4).validation.errors
    assert error == "No worker can run the job: needs 4 hosts; only 3 could run it."
    answers = {host: ProbeResult(id="", program_found=host != "b") for host in "abc"}
    assert sim.draft(nodes=2, answers=answers).ok
    [error] = sim.draft(nodes=3, answers=answers).messages("error")
    assert error.startswith("Without b, too few hosts are left for 3 nodes.")


def test_a_running_rank_whose_host_is_given_up_does_not_tie_the_retry_to_it(sim):
    job = sim.submit(nodes=2, gpus=1, max_retries=1, requires={"idempotent": True})
    for attempt in job.live.ranks:
        sim.end(attempt, 1, checkpointed=True)
    first, _ = job.live.ranks
    sim.fall_silent("b")
    workers.give_up_after_silence(sim.cluster, sim.cluster.workers["b"], 600)
    sim.settle()
    sim.end(first, 143, checkpointed=True)
    assert (job.attempt, [task.host for task in job.tasks]) == (2, ["a", "c"])


def test_a_stop_on_nan_is_not_retried_when_a_rank_dies_of_it_first(sim):
    for beat in sim.heartbeats.values():
        beat.facts.features = ["stop_on_nan"]
        sim.cluster.scheduler.worker_changed(beat.host)
    job = sim.submit(nodes=2, gpus=1, stop_on_nan=True, max_retries=1)
    first, second = job.live.ranks
    sim.heartbeat("a", AttemptUsage(key=first.key, nan_metric="loss"))
    nan_runs.review(sim.cluster, sim.cluster.workers["a"])
    sim.end(second, 1)
    sim.wait(1)
    sim.end(first, 143)
    assert (job.state, job.reason, job.attempt) == (State.FAILED, "nan_loss", 0)


def test_a_rank_that_ends_on_nan_flags_the_job(sim):
    job = sim.submit(nodes=2, gpus=1)
    first, second = job.live.ranks
    sim.end(first, nan_metric="loss")
    sim.end(second)
    assert job.warning.startswith("NaN loss")


@pytest.mark.parametrize("restart", [False, True])
def test_the_estimator_learns_the_length_of_the_whole_run(sim, restart):
    for _ in range(5):
        first, second = sim.submit(nodes=2, gpus=1).live.ranks
        sim.wait(60)
        sim.end(first)
        sim.wait(3540)
        sim.end(second)
    if restart:
        sim.restart()
    assert sim.dry_run(nodes=2, gpus=1).eta_p50_s == pytest.approx(3600, rel=0.3)


def test_a_run_counts_as_whole_after_a_start_that_was_called_off(sim):
    job = assigned(sim)
    sim.report("b")
    sim.fall_silent("b")
    sim.settle()
    sim.wait(3600)
    for rank in job.live.ranks:
        sim.end(rank)
    assert sim.dry_run(nodes=2, gpus=1).eta_p50_s == pytest.approx(3600, rel=0.01)


@pytest.mark.parametrize("cause", ["silence", "program_missing"])
def test_a_start_that_is_called_off_leaves_the_scheduling_timeout_running(sim, cause):
    sim.submit(gpus=1, host_pin="c")
    job = assigned(sim, scheduling_timeout_s=600)
    sim.report("b")
    if cause == "silence":
        sim.fall_silent("b")
    else:
        item = held(sim, job.live.ranks[1])
        item.ready_port, item.end = None, End(reason=cause)
    sim.settle()
    sim.restart()
    job = sim.cluster.jobs[job.id]
    sim.wait(599)
    assert job.state is State.QUEUED
    sim.wait(1)
    assert job.state is State.SCHEDULING_TIMEOUT


@pytest.mark.parametrize("reason", ["peer_lost", None])
@pytest.mark.parametrize(("action", "state"), [("cancel", "cancelled"), ("preempt", "preempted")])
def test_a_rank_that_dies_of_its_peers_stop_is_stored_as_stopped(sim, action, state, reason):
    job = sim.submit(nodes=2, gpus=1, preemptible=True, requeue=False)
    first, second = job.live.ranks
    sim.act(action, job)
    sim.end(first, 143)
    sim.end(second, 1, reason=reason, stopped=False)
    assert [attempt.state for attempt in sim.store.attempts.values()] == [state, state]


@pytest.mark.parametrize(("staging_s", "state"), [(60, State.RUNNING), (900, State.QUEUED)])
def test_a_job_that_staged_too_slowly_to_end_before_a_booking_does_not_start(sim, staging_s, state):
    sim.book("ben", 3600, nodes=3)
    job = assigned(sim, max_wall_s=3000, checkpoint_grace_s=10)
    sim.wait(staging_s)
    assert (job.state, bool(sim.launched)) == (state, state is State.RUNNING)
    sim.wait(7200)
    assert (job.state, job.retries) == (State.RUNNING, 0)


def test_the_cockpit_finds_the_exception_behind_the_name_of_the_rank(sim):
    job = sim.submit(nodes=2, gpus=1)
    sim.end(job.live.ranks[1], 1, error_line="torch.OutOfMemoryError: no room")
    sim.end(job, 143)
    assert queue_cells.exception_name(job.detail) == "OutOfMemoryError"
