"""The live stream brings a viewer to the broker's state, and keeps it there."""

from contextlib import contextmanager

from gpudeck import JobRequest
from gpudeck.models.stream import JobRow, Update


class Viewer:
    def __init__(self, response):
        self.lines = (line for line in response.iter_lines() if line)
        self.updates, self.jobs, self.workers = [], {}, {}

    def read_until(self, condition):
        while not (self.updates and condition()):
            update = Update.model_validate_json(next(self.lines).removeprefix("data: "))
            assert update.seq == len(self.updates)
            self.updates.append(update)
            self.jobs |= {job.id: job for job in update.jobs}
            self.workers |= {worker.host: worker for worker in update.workers}
            for host in update.removed_workers:
                del self.workers[host]


@contextmanager
def watching(broker):
    with broker.http.stream("GET", "/stream") as response:
        yield Viewer(response)


def test_running_jobs_come_first_and_a_long_queue_in_parts(broker):
    agent = broker.agent("a", cpus=1)
    broker.client.submit_array(JobRequest(cmd=["t", "{i}"], count=2500, hold=True))
    last = broker.client.submit(JobRequest(cmd=["t"]))
    agent.running(last.id)
    with watching(broker) as viewer:
        viewer.read_until(lambda: not viewer.updates[-1].loading)
    first = viewer.updates[0]
    assert (first.caller.role, first.loading, first.jobs[0].id) == ("admin", True, last.id)
    assert first.arrays[0].states == {"queued": 2500}
    assert viewer.jobs == {job.id: JobRow.of(job) for job in broker.client.jobs(limit=9999).jobs}


def test_one_update_has_every_worker_of_a_fleet_that_is_encoded_in_slices(broker):
    hosts = {f"h{number}" for number in range(40)}
    for host in hosts:
        broker.agent(host)
    with watching(broker) as viewer:
        viewer.read_until(lambda: True)
    assert viewer.workers.keys() == hosts


def test_changes_follow_the_snapshot(broker):
    with watching(broker) as viewer:
        viewer.read_until(lambda: True)
        agent = broker.agent("a", [24])
        job = broker.client.submit(JobRequest(cmd=["t"], gpus=1))
        viewer.read_until(lambda: viewer.workers and viewer.workers["a"].gpus[0].job_ids == [1])
        agent.finish(job.id, 2)
        viewer.read_until(lambda: viewer.jobs[1].exit_code == 2)
        agent.fall_silent()
        broker.advance_clock(20)
        viewer.read_until(lambda: viewer.workers["a"].state == "stale")
        broker.client.delete_worker("a")
        viewer.read_until(lambda: not viewer.workers)
        broker.client.submit_array(JobRequest(cmd=["t"], count=2100))
        viewer.read_until(lambda: len(viewer.jobs) == 2101)


def test_every_member_of_a_large_cancel_is_shown_as_cancelled(broker):
    broker.client.submit_array(JobRequest(cmd=["t"], count=6500))
    with watching(broker) as viewer:
        viewer.read_until(lambda: True)
        broker.client.bulk("cancel", ["A1"])
        viewer.read_until(lambda: sum(j.state == "cancelled" for j in viewer.jobs.values()) == 6500)
    assert not viewer.updates[-1].loading


def test_the_last_tally_of_an_array_comes_though_the_broker_has_let_it_go(broker):
    for count in (1000, 10_000):
        broker.client.submit_array(JobRequest(cmd=["t"], count=count))
    with watching(broker) as viewer:
        viewer.read_until(lambda: not viewer.updates[-1].loading)
        broker.client.bulk("cancel", ["A1", "A1001"])
        viewer.read_until(lambda: all(job.state == "cancelled" for job in viewer.jobs.values()))
    tallies = {array.array_id: array.states for update in viewer.updates for array in update.arrays}
    assert tallies == {1: {"cancelled": 1000}, 1001: {"cancelled": 10_000}}


def test_readings_follow_though_nothing_else_changes(broker):
    agent = broker.agent("a", [24])
    with watching(broker) as viewer:
        viewer.read_until(lambda: True)
        agent.reading.cards[0].temperature_c = 71
        agent.beat()
        viewer.read_until(lambda: viewer.workers["a"].gpus[0].temperature_c == 71)
    assert not any(update.jobs for update in viewer.updates)


def test_a_stream_ends_when_the_broker_stops(broker):
    with watching(broker) as viewer:
        viewer.read_until(lambda: True)
        broker.stop()
        assert len(list(viewer.lines)) < 5
