"""Workers that are drained, fall silent and return, and reconciliation with their agents."""

import pytest

from gpudeck.models.agent import End
from gpudeck.models.state import State
from gpudeck.models.worker import AttemptUsage
from gpudeck_broker.core import lifecycle, workers
from gpudeck_broker.core.errors import Conflict, NotFound
from tests.support.deck import Deck


def give_up(deck, host="a"):
    deck.fall_silent(host)
    workers.give_up_after_silence(deck.cluster, deck.cluster.workers[host], 86400)
    deck.settle()


def come_back(deck, host="a"):
    deck.heartbeat(host)
    deck.settle()


def test_a_drained_host_or_card_takes_no_new_job(deck):
    deck.host(cards=[24, 24])
    workers.drain(deck.cluster, "a", 0, "fan")
    first, second = deck.array(count=2, gpus=1)
    workers.drain(deck.cluster, "a", None, "repair")
    assert (first.gpu_indices, first.state) == ((1,), "running")
    deck.end(first)
    assert deck.wait_reason(second) == "a is draining"
    workers.undrain(deck.cluster, "a", None)
    deck.settle()
    assert second.gpu_indices == (0,)


@pytest.mark.parametrize(("host", "gpu", "words"), [("aa", None, "mean 'a'"), ("a", 7, "are: 0")])
def test_draining_what_is_not_there_is_refused(deck, host, gpu, words):
    deck.host(cards=[24])
    with pytest.raises(NotFound, match=words):
        workers.drain(deck.cluster, host, gpu, "")


def test_a_lost_order_is_given_again_for_the_same_attempt(deck):
    deck.host()
    [job] = deck.queue()
    lifecycle.schedule(deck.cluster)
    deck.report("a", hears=False)
    deck.settle()
    assert (job.state, job.attempt, len(deck.assignments)) == ("running", 0, 1)


def test_a_silent_hosts_job_is_unreachable_and_its_late_result_counts(deck):
    deck.host()
    job = deck.submit()
    deck.fall_silent("a")
    deck.end(job, 3, ended_ago_s=50)
    deck.wait(60)
    assert (job.state, deck.outlook(job)["unreachable"]) == ("running", True)
    come_back(deck)
    assert (job.state, job.exit_code, job.finished_at) == ("failed", 3, deck.now - 50)


def test_a_job_that_a_silent_host_was_never_told_of_goes_elsewhere(deck):
    deck.host("a")
    deck.host("b")
    [job] = deck.queue()
    lifecycle.schedule(deck.cluster)
    deck.fall_silent(job.worker)
    deck.settle()
    assert (job.worker, len(deck.assignments)) == ("b", 1)


def test_a_job_that_was_given_up_keeps_its_card_until_its_host_reports_the_end(deck):
    deck.host(cards=[24])
    job, waiting = deck.array(count=2, gpus=1)
    attempt = job.live
    give_up(deck)
    come_back(deck)
    assert (job.state, waiting.state) == ("orphaned", "queued")
    assert not deck.agent_attempts["a"][attempt.key].stopping
    deck.end(attempt)
    assert (job.state, attempt.state, waiting.state) == ("orphaned", "completed", "running")


def test_an_idempotent_job_is_rerun_and_the_old_attempt_is_stopped(deck):
    deck.host("a")
    job = deck.submit(requires={"idempotent": True})
    old = job.live
    deck.host("b")
    give_up(deck)
    come_back(deck)
    assert (job.worker, job.attempt, deck.agent_attempts["a"][old.key].stopping) == ("b", 1, True)
    deck.end(old, 143)
    assert (job.state, old.reason) == ("running", "superseded")


@pytest.mark.parametrize("meanwhile", [Deck.settle, Deck.restart])
def test_a_deleted_host_that_returns_still_has_its_card_taken(deck, meanwhile):
    deck.host(cards=[24])
    deck.array(count=2, gpus=1)
    deck.fall_silent("a")
    workers.delete(deck.cluster, "a", "ops")
    meanwhile(deck)
    come_back(deck)
    assert [deck.cluster.find(n).state for n in (1, 2)] == ["orphaned", "queued"]


def test_an_attempt_that_its_agent_no_longer_has_is_orphaned(deck):
    deck.host()
    job = deck.submit()
    deck.agent_attempts["a"].clear()
    deck.settle()
    assert (job.state, job.reason) == ("orphaned", "attempt_lost")


def test_a_replaced_database_leaves_running_jobs_alone_and_their_cards_taken(deck):
    deck.host(cards=[24])
    key = deck.submit(gpus=1).live.key
    fresh = Deck()
    job = fresh.submit(gpus=1)
    fresh.cluster.nonce, fresh.agent_attempts = lambda: "beef", deck.agent_attempts
    worker = fresh.host(cards=[24])
    assert (job.state, fresh.agent_attempts["a"][key].stopping) == ("queued", False)
    assert "unknown to this broker's database" in workers.worker_warnings(worker)[0]
    fresh.agent_attempts["a"][key].end = End(exit_code=0)
    fresh.settle()
    assert job.state is State.RUNNING


def test_a_second_agent_with_the_same_name_is_refused(deck):
    deck.host()
    with pytest.raises(Conflict, match="Another agent already has the name 'a'"):
        workers.register(
            deck.cluster, deck.heartbeats["a"].model_copy(update={"agent_id": "other"})
        )


def test_a_job_over_its_reservation_gets_one_warning(deck):
    worker = deck.host(cards=[24])
    job = deck.submit(vram_gb=4)
    deck.heartbeat("a", AttemptUsage(key=job.live.key, vram_gb=9))
    workers.flag(deck.cluster, workers.new_flags(worker))
    assert "more VRAM than the 4G" in job.warning
    assert workers.new_flags(worker) == []


def test_a_jobs_own_progress_gives_its_times(deck):
    deck.host()
    job = deck.submit()
    deck.wait(20)
    usage = AttemptUsage(key=job.live.key, progress=0.2, remaining_s=80, progress_source="tqdm")
    deck.heartbeat("a", usage)
    deck.wait(5)
    seen = deck.outlook(job)
    assert (seen["progress"], seen["eta_remaining_p50_s"], seen["eta_p50_s"]) == (0.2, 75, 100)
    assert seen["eta_basis"] == "its own progress (tqdm)"


def test_history_and_fair_share_survive_a_restart(deck):
    deck.host(cpus=1)
    deck.run_once(7200)
    deck.submit(owner="zoe")
    deck.submit()
    deck.submit(owner="ben")
    deck.restart()
    _, zoes, anas, bens = map(deck.cluster.find, (1, 2, 3, 4))
    assert deck.outlook(anas)["eta_p50_s"] == 7200
    deck.end(zoes)
    assert (anas.state, bens.state) == ("queued", "running")
