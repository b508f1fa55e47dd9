"""A broker and an agent whose cards come through the real binding, from a stub driver."""

import os
from dataclasses import replace

import psutil
import pytest

from gpudeck import JobRequest
from tests.support.nvml import GIB, NOT_AVAILABLE, Card, Code, mig_card
from tests.support.waiting import until

pytestmark = pytest.mark.slow

HOLD = ["sh", "-c", 'echo "$$ $CUDA_DEVICE_ORDER $CUDA_VISIBLE_DEVICES"; exec sleep 170']


class Host:
    def __init__(self, fleet, stub):
        self.fleet, self.show = fleet, stub.show
        self._stub = stub

    def start(self, *cards):
        self.show(*cards)
        self.fleet.start_agent("a", "--cpus", 8, env=self._stub.env)

    @property
    def worker(self):
        return self.fleet.client.workers()[0]

    def submit(self, **asked):
        return self.fleet.client.submit(JobRequest(cmd=HOLD, **asked)).id

    def job(self, job_id):
        return self.fleet.client.job(job_id)

    def seen_by(self, job_id):
        """The job's pid and its CUDA_VISIBLE_DEVICES."""
        pid, order, devices = until(lambda: self.fleet.client.output(job_id).tail, 60).split()
        assert order == "PCI_BUS_ID"
        return int(pid), devices


@pytest.fixture
def host(fleet, driver):
    return Host(fleet, driver)


def test_a_job_lands_on_the_card_shown_and_is_flagged_for_too_much_or_for_straying(host):
    large, small, third = Card("Large", 80, bus=0xC1), Card("Small", 11, bus=1), Card(bus=2)
    host.start(large, small, third)
    job_id = host.submit(vram_gb=40)
    pid, devices = host.seen_by(job_id)
    assert (devices, host.job(job_id).gpu_indices, host.worker.gpus[2].model) == ("2", [2], "Large")

    large.compute = {pid: 50 * GIB, os.getpid(): 2 * GIB}
    host.show(large, small, third)
    assert "more VRAM" in until(lambda: host.job(job_id).warning)
    card = host.worker.gpus[2]
    assert (card.used_gb, card.outside_gb) == (50, 2)
    assert [(p.pid, p.user) for p in card.outsiders] == [(os.getpid(), psutil.Process().username())]

    host.show(large, replace(small, compute={pid: 6 * GIB}), third)
    until(lambda: "uses GPU 0" in host.job(job_id).warning)
    card = host.worker.gpus[0]
    assert (card.used_gb, card.outsiders, card.whole) == (6, [], False)


def test_three_of_four_cards_work_on_when_one_is_lost(host):
    cards = [Card() for _ in range(4)]
    host.start(*cards)
    host.show(cards[0], replace(cards[1], fails={"handle": Code.GPU_IS_LOST}), *cards[2:])
    until(lambda: host.worker.gpus[1].lost)
    ids = [host.submit(gpus=1) for _ in range(4)]
    assert {host.seen_by(job_id)[1] for job_id in ids[:3]} == {"0", cards[2].uuid, cards[3].uuid}
    assert host.job(ids[3]).state == "queued"


def test_a_driver_fault_stops_new_gpu_jobs_alone_until_it_is_mended(host, driver):
    cards = [Card(), Card()]
    host.start(*cards)
    pid, _ = host.seen_by(running := host.submit(gpus=1))
    host.show(*cards, init=Code.VERSION_MISMATCH)
    driver.install()
    assert "differ in version" in until(lambda: host.worker.warnings)[0]

    waiting = host.submit(gpus=1)
    assert (
        host.fleet.client.wait(host.fleet.client.submit(JobRequest(cmd=["true"])).id).exit_code == 0
    )
    assert (host.job(running).state, host.job(waiting).state) == ("running", "queued")
    assert psutil.pid_exists(pid)
    host.show(*cards)
    assert host.seen_by(waiting)[1] == "1"


def test_a_hung_driver_does_not_stop_heartbeats(host):
    card = Card()
    host.start(card)
    host.show(replace(card, fails={"memory": Code.HANG}))
    assert "does not answer" in until(lambda: host.worker.warnings)[0]
    heard_at = host.worker.last_heartbeat
    until(lambda: host.worker.last_heartbeat > heard_at)
    host.show(card)
    until(lambda: not host.worker.warnings)


def test_mig_slices_go_to_jobs_by_uuid(host):
    card = mig_card(10, 40)
    host.start(card)
    assert host.seen_by(host.submit(vram_gb=20))[1] == card.slices[1].uuid


def test_where_a_processs_memory_is_unknown_the_job_is_charged_once(host):
    card = Card()
    host.start(card)
    pid, _ = host.seen_by(host.submit(vram_gb=10))
    host.show(replace(card, compute={pid: NOT_AVAILABLE}, used_gb=9))
    until(lambda: host.worker.gpus[0].reserved_gb < 10 or host.worker.gpus[0].outside_gb)
    assert host.seen_by(host.submit(vram_gb=10))[1] == "0"
    assert host.job(host.submit(vram_gb=10)).state == "queued"


def test_unified_memory_is_one_pool(host):
    host.start(Card("GB10", fails={"memory": Code.NOT_SUPPORTED}))
    before = host.worker
    share_gb = round(before.gpus[0].free_gb * 0.6, 1)
    host.seen_by(host.submit(vram_gb=share_gb))
    assert host.worker.free_ram_gb == pytest.approx(before.free_ram_gb - share_gb, abs=0.2)
    assert host.job(host.submit(ram_gb=before.free_ram_gb - share_gb / 2)).state == "queued"
