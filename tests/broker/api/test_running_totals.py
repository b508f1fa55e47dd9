"""A running attempt's peaks, mean GPU utilization and idle time, across a restart of the broker."""

import sqlite3
from contextlib import closing

import pytest

from gpudeck import JobRequest
from tests.support.waiting import until


class Training:
    """One running job, whose readings come a minute apart."""

    def __init__(self, broker):
        self.broker = broker
        self.agent = broker.agent("a", [24], runtimes=["podman"])
        self.id = broker.client.submit(JobRequest(cmd=["train"], image="any", gpus=1)).id
        self.agent.running(self.id)

    def run(self, minutes, gpu_percent, step_s=59, **usage):
        self.agent.reading.cards[0].utilization = gpu_percent
        for _ in range(minutes * 59 // step_s):
            self.broker.clock_offset_s += step_s
            self.agent.use(self.id, gpu_percent=gpu_percent, **usage)

    def restart_broker(self):
        self.agent.usage.clear()  # or the next heartbeat would repeat the last reading
        self.broker.restart()

    def stored(self):
        """Return two totals as the database has them, which is all that a crash would leave."""
        with closing(sqlite3.connect(self.broker.service.writer.database.name)) as database:
            return database.execute(
                "SELECT peak_vram_gb, mean_gpu_percent FROM attempts"
            ).fetchone()


@pytest.fixture
def training(broker):
    return Training(broker)


@pytest.mark.parametrize("was_read_before", [False, True])
def test_the_mean_and_the_peaks_cover_the_time_before_a_restart(broker, training, was_read_before):
    training.run(3, 90, vram_gb=20, ram_gb=7)
    if was_read_before:
        broker.client.usage()
    training.restart_broker()
    training.run(3, 30, vram_gb=2, ram_gb=1)
    training.agent.finish(training.id)
    [attempt] = broker.client.attempts(training.id)
    assert (attempt.peak_vram_gb, attempt.peak_ram_gb) == (20, 7)
    # The minute up to the first reading after the restart counts as the time before it.
    assert broker.client.usage()[0].mean_gpu_percent == pytest.approx(70, abs=2)


def test_the_mean_does_not_depend_on_how_often_a_host_reports(broker, training):
    training.run(1, 100)
    training.run(1, 0, step_s=14)
    assert broker.client.usage()[0].mean_gpu_percent == pytest.approx(50, abs=3)


def test_idle_time_that_ended_before_a_restart_is_kept(broker, training):
    training.run(9, 0)
    training.run(1, 90)
    training.restart_broker()
    assert broker.client.usage()[0].idle_gpu_hours == pytest.approx(8 * 59 / 3600, abs=0.005)


def test_a_crash_would_lose_only_the_last_minutes(training):
    training.run(7, 90, vram_gb=20)
    until(lambda: training.stored() == (20, 90))
