"""What the broker does when an agent reports a card's fault, or a job that failed on one."""

from gpudeck.models.worker import CardFault
from gpudeck_broker.core import workers

XID = CardFault(reason="Xid 79, the GPU fell off the bus", remedy="Reboot the host.", id="7f")
ECC = CardFault(reason="uncorrectable ECC errors", remedy="Reset the card.")


def report(sim, index, host="a", **fields):
    beat = sim.heartbeats[host] = sim.heartbeats[host].model_copy(deep=True)
    beat.reading.cards[index] = beat.reading.cards[index].model_copy(update=fields)
    sim.heartbeat(host)
    sim.settle()


def card_events(sim):
    events = [event for event in sim.store.events if event.event.startswith("gpu_")]
    return [(event.event, event.payload["gpu"]) for event in events]


def test_a_fault_is_announced_once_even_across_a_restart_and_so_is_the_recovery(sim):
    worker = sim.add_host(cards=[24, 24])
    report(sim, 1, fault=XID)
    assert f"GPU 1 takes no jobs: {XID.reason}. {XID.remedy}" in workers.worker_warnings(worker)
    sim.restart()
    report(sim, 1, lost="GPU is lost")
    waiting = sim.submit(gpus=2)
    assert (card_events(sim), waiting.state) == ([("gpu_faulty", 1)], "queued")
    report(sim, 1, fault=None, lost=None)
    assert (card_events(sim)[1:], waiting.state) == ([("gpu_recovered", 1)], "running")


def test_a_slowed_card_gets_a_warning_and_still_takes_jobs(sim):
    worker = sim.add_host(cards=[24])
    report(sim, 0, slowdown="too hot")
    assert "GPU 0 is throttled (too hot)" in workers.worker_warnings(worker)[0]
    assert (sim.submit(gpus=1).state, card_events(sim)) == ("running", [])


def test_undrain_dismisses_the_remembered_faults_of_the_cards_that_it_names(sim):
    worker = sim.add_host(cards=[24, 24, 24])
    for index, fault in enumerate([XID, XID.model_copy(update={"id": "80"}), ECC]):
        report(sim, index, fault=fault)
    workers.undrain(sim.cluster, "a", 1)
    assert worker.dismissed_faults == ["80"]
    workers.undrain(sim.cluster, "a", None)
    assert worker.dismissed_faults == ["7f", "80"]


def test_a_job_that_a_card_killed_is_retried_on_another_whatever_its_exit_code(sim):
    sim.add_host(cards=[24, 24])
    job = sim.submit(gpus=1, max_retries=1, fail_codes=[1])
    report(sim, 0, fault=XID)
    sim.end(job, 1, reason="faulty_gpu", detail="Card 0 is faulty.")
    assert (job.state, job.gpu_indices) == ("running", (1,))
    report(sim, 1, fault=ECC)
    sim.end(job, 1, reason="faulty_gpu", detail="Card 1 is faulty.")
    assert (job.state, job.reason, job.detail) == ("failed", "faulty_gpu", "Card 1 is faulty.")


def test_after_a_drain_a_host_takes_jobs_only_once_its_cards_have_been_read_again(sim):
    sim.add_host(cards=[24])
    usual = sim.heartbeats["a"]
    paused = usual.reading.model_copy(update={"paused": True})
    sim.heartbeats["a"] = usual.model_copy(update={"reading": paused})
    sim.heartbeat("a")
    job = sim.submit(gpus=1)
    assert job.state == "queued"
    sim.heartbeats["a"] = usual
    report(sim, 0)
    assert job.state == "running"
