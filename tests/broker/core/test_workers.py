"""Workers that are drained, fall silent and return, and reconciliation with their agents."""

import pytest

from gpudeck.models.agent import End
from gpudeck.models.state import State
from gpudeck.models.worker import AttemptUsage
from gpudeck_broker.core import lifecycle, workers
from gpudeck_broker.core.errors import Conflict, NotFound
from tests.support.simulator import CoreSimulator


def give_up(sim, host="a"):
    sim.fall_silent(host)
    workers.give_up_after_silence(sim.cluster, sim.cluster.workers[host], 86400)
    sim.settle()


def come_back(sim, host="a"):
    sim.heartbeat(host)
    sim.settle()


def test_a_drained_host_or_card_takes_no_new_job(sim):
    sim.add_host(cards=[24, 24])
    workers.drain(sim.cluster, "a", 0, "fan")
    first, second = sim.submit_all(count=2, gpus=1)
    workers.drain(sim.cluster, "a", None, "repair")
    assert (first.gpu_indices, first.state) == ((1,), "running")
    sim.end(first)
    assert sim.wait_reason(second) == "a is draining"
    workers.undrain(sim.cluster, "a", None)
    sim.settle()
    assert second.gpu_indices == (0,)


@pytest.mark.parametrize(("host", "gpu", "words"), [("aa", None, "mean 'a'"), ("a", 7, "are: 0")])
def test_draining_what_is_not_there_is_refused(sim, host, gpu, words):
    sim.add_host(cards=[24])
    with pytest.raises(NotFound, match=words):
        workers.drain(sim.cluster, host, gpu, "")


def test_a_lost_order_is_given_again_for_the_same_attempt(sim):
    sim.add_host()
    [job] = sim.queue()
    lifecycle.schedule(sim.cluster)
    sim.report("a", hears=False)
    sim.settle()
    assert (job.state, job.attempt, len(sim.assignments)) == ("running", 0, 1)


def test_a_silent_hosts_job_is_unreachable_and_its_late_result_counts(sim):
    sim.add_host()
    job = sim.submit()
    sim.fall_silent("a")
    sim.end(job, 3, ended_ago_s=50)
    sim.wait(60)
    assert (job.state, sim.eta_fields(job)["unreachable"]) == ("running", True)
    come_back(sim)
    assert (job.state, job.exit_code, job.finished_at) == ("failed", 3, sim.now - 50)


def test_a_job_that_a_silent_host_was_never_told_of_goes_elsewhere(sim):
    sim.add_host("a")
    sim.add_host("b")
    [job] = sim.queue()
    lifecycle.schedule(sim.cluster)
    sim.fall_silent(job.worker)
    sim.settle()
    assert (job.worker, len(sim.assignments)) == ("b", 1)


def test_a_job_that_was_given_up_keeps_its_card_until_its_host_reports_the_end(sim):
    sim.add_host(cards=[24])
    job, waiting = sim.submit_all(count=2, gpus=1)
    attempt = job.live
    give_up(sim)
    come_back(sim)
    assert (job.state, waiting.state) == ("orphaned", "queued")
    assert not sim.agent_attempts["a"][attempt.key].stopping
    sim.end(attempt)
    assert (job.state, attempt.state, waiting.state) == ("orphaned", "completed", "running")


def test_an_idempotent_job_is_rerun_and_the_old_attempt_is_stopped(sim):
    sim.add_host("a")
    job = sim.submit(requires={"idempotent": True})
    old = job.live
    sim.add_host("b")
    give_up(sim)
    come_back(sim)
    assert (job.worker, job.attempt, sim.agent_attempts["a"][old.key].stopping) == ("b", 1, True)
    sim.end(old, 143)
    assert (job.state, old.reason) == ("running", "superseded")


@pytest.mark.parametrize("meanwhile", [CoreSimulator.settle, CoreSimulator.restart])
def test_a_deleted_host_that_returns_still_has_its_card_taken(sim, meanwhile):
    sim.add_host(cards=[24])
    sim.submit_all(count=2, gpus=1)
    sim.fall_silent("a")
    workers.delete(sim.cluster, "a", "ops")
    meanwhile(sim)
    come_back(sim)
    assert [sim.cluster.find(n).state for n in (1, 2)] == ["orphaned", "queued"]


def test_an_attempt_that_its_agent_no_longer_has_is_orphaned(sim):
    sim.add_host()
    job = sim.submit()
    sim.agent_attempts["a"].clear()
    sim.settle()
    assert (job.state, job.reason) == ("orphaned", "attempt_lost")


def test_a_replaced_database_leaves_running_jobs_alone_and_their_cards_taken(sim):
    sim.add_host(cards=[24])
    key = sim.submit(gpus=1).live.key
    fresh = CoreSimulator()
    job = fresh.submit(gpus=1)
    fresh.cluster.nonce, fresh.agent_attempts = lambda: "beef", sim.agent_attempts
    worker = fresh.add_host(cards=[24])
    assert (job.state, fresh.agent_attempts["a"][key].stopping) == ("queued", False)
    assert "unknown to this broker's database" in workers.worker_warnings(worker)[0]
    fresh.agent_attempts["a"][key].end = End(exit_code=0)
    fresh.settle()
    assert job.state is State.RUNNING


def test_a_second_agent_with_the_same_name_is_refused(sim):
    sim.add_host()
    with pytest.raises(Conflict, match="Another agent already has the name 'a'"):
        workers.register(sim.cluster, sim.heartbeats["a"].model_copy(update={"agent_id": "other"}))


def test_a_job_over_its_reservation_gets_one_warning(sim):
    worker = sim.add_host(cards=[24])
    job = sim.submit(vram_gb=4)
    sim.heartbeat("a", AttemptUsage(key=job.live.key, vram_gb=9))
    workers.set_job_warnings(sim.cluster, workers.new_job_warnings(worker))
    assert "more VRAM than the 4G" in job.warning
    assert workers.new_job_warnings(worker) == []


def test_a_jobs_own_progress_gives_its_times(sim):
    sim.add_host()
    job = sim.submit()
    sim.wait(20)
    usage = AttemptUsage(key=job.live.key, progress=0.2, remaining_s=80, progress_source="tqdm")
    sim.heartbeat("a", usage)
    sim.wait(5)
    seen = sim.eta_fields(job)
    assert (seen["progress"], seen["eta_remaining_p50_s"], seen["eta_p50_s"]) == (0.2, 75, 100)
    assert seen["eta_basis"] == "the job's own progress (tqdm)"


def test_history_and_fair_share_survive_a_restart(sim):
    sim.add_host(cpus=1)
    sim.run_once(7200)
    sim.submit(owner="zoe")
    sim.submit()
    sim.submit(owner="ben")
    sim.restart()
    _, zoes, anas, bens = map(sim.cluster.find, (1, 2, 3, 4))
    assert sim.eta_fields(anas)["eta_p50_s"] == 7200
    sim.end(zoes)
    assert (anas.state, bens.state) == ("queued", "running")
