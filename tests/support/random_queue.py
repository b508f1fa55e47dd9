"""A seeded lab with a long queue of unlike jobs, for comparing the decisions of two schedulers."""

import random

from gpudeck.models.worker import Partition
from gpudeck_broker.core.model import BookedCards, Booking
from tests.support.scheduler_harness import SchedulerHarness, running

OWNERS = ["ana", "bo", "cy", "di", "ed"]
PROJECTS = ["vision", "speech", "Text", None]


class RandomQueue:
    """Submits, ends and cancels jobs, and changes hosts, caps and bookings, all by one seed.

    The estimator learns only at the start. An estimate is renewed when it is read, so two
    schedulers that read at different times would otherwise go by estimates of different ages.
    """

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.has_caps, self.has_bookings = rng.random() < 0.5, rng.random() < 0.25
        self.sizes_repeat = rng.random() < 0.6
        owner_cap = rng.choice([None, 3, 8]) if self.has_caps else None
        self.harness = SchedulerHarness(max_gpus_per_owner=owner_cap)
        self.scheduler = self.harness.scheduler
        self.jobs, self.bookings = [], []
        for number in range(rng.choice([1, 2, 3, 7])):
            self.add_host(f"h{number}")
        if rng.random() < 0.2:
            partition = Partition(name="gpu", gpus_per_node=4, max_wall_s=7200, max_pending=2)
            self.harness.add_host("hpc", partition=partition)
        for cmd, run_s in (("train", 6000), ("train", 9000), ("score", 25)):
            self.harness.add_history(run_s, runs=2, cmd=cmd)
        self.set_project_caps()
        for _ in range(rng.choice([20, 60, 120])):
            self.submit()

    def step(self):
        """Change something, run a pass, and return everything that the pass decided."""
        rng, harness = self.rng, self.harness
        harness.started.clear()
        harness.preempted.clear()
        harness.now += rng.choice([0, 0, 1, 20, 200, 1500, 5000])
        changes = [self.submit, self.end, self.cancel, self.drain, self.book, self.set_project_caps]
        for change in rng.choices(changes, [12, 12, 1, 1, 1, 0.3], k=rng.choice([1, 1, 2, 5])):
            change()
        harness.plan()
        reserved = self.scheduler._state.reserved_hosts
        probe = harness.make_job(**self.request())
        return {
            "started": [(job.id, _places(job)) for job in harness.started],
            "preempted": [job.id for job in harness.preempted],
            "reserved": {job.id: choice for job, choice in reserved.items()},
            "dry run": self.scheduler.preview_placements(probe, harness.now),
        }

    def add_host(self, name):
        rng = self.rng
        cards = [rng.choice([24, 80])] * rng.choice([0, 2, 4, 8, 8])
        facts = {"cpus": rng.choice([16, 64]), "tags": rng.choice([[], ["fast"]]), "address": name}
        self.harness.add_host(name, cards, **facts)

    def request(self):
        rng = self.rng
        vram_gb = rng.choice([6, 30]) if self.sizes_repeat else rng.uniform(1, 40)
        whole = [{"gpus": gpus} for gpus in (1, 1, 2, 4, 8)]
        request = dict(rng.choice([*whole, {"vram_gb": vram_gb}, {"vram_gb": vram_gb}, {}]))
        if not self.sizes_repeat:
            request |= {"cpus": rng.choice([0.5, 1, 2, 3, 8, 12]), "ram_gb": rng.uniform(1, 80)}
        rare = [
            {"host_pin": rng.choice(sorted(self.harness.workers))},
            {"requires": {"needs": ["fast"]}},
            {"nodes": 2},
            {"preemptible": True},
            {"gpus": 1, "vram_gb": 40},
        ]
        return (request | rng.choice(rare + [{}] * 15)) | {
            "owner": rng.choice(OWNERS),
            "project": rng.choice(PROJECTS),
            "priority": rng.choice([0, 0, 0, 1, -1]),
            "cmd": rng.choice(["train", "tune", "score", "plot"]),
            "max_wall_s": rng.choice([None, 30, 600, 4000, 20_000, 90_000]),
        }

    def submit(self):
        size = self.rng.choice([1] * 8 + [3, 12])
        array = {"count": size, "max_parallel": self.rng.choice([None, 1])} if size > 1 else {}
        jobs = self.harness.make_jobs(size, **self.request(), **array)
        self.jobs += jobs
        self.scheduler.enqueue(jobs)

    def end(self):
        harness, live = self.harness, running(self.jobs)
        if live:
            job = self.rng.choice([job for job in live if job.live.stop] or live)
            harness.finish(job, requeue=job.live.stop is not None)

    def cancel(self):
        self.scheduler.dequeue(self.rng.sample(self.jobs, 3))

    def drain(self):
        host = self.rng.choice(sorted(self.harness.workers))
        self.harness.change_worker(host, drain_reason=self.rng.choice([None, None, "repair"]))

    def set_project_caps(self):
        if self.has_caps:
            caps = {name: self.rng.choice([1, 4, 8]) for name in self.rng.sample(PROJECTS[:3], 2)}
            self.scheduler.configure(self.harness.policy, caps)

    def book(self):
        rng, now = self.rng, self.harness.now
        worker = self.harness.workers[rng.choice(sorted(self.harness.workers))]
        cards = tuple(card.uuid for card in worker.reading.cards)[: rng.choice([1, 8])]
        if not (self.has_bookings and cards):
            return
        start = max([now + rng.choice([0, 3000]), *(each.end for each in self.bookings)])
        places, owner = (BookedCards(worker.host, cards, ()),), rng.choice(OWNERS)
        end, number = start + 9000, len(self.bookings)
        booking = Booking(number, "booking", owner, None, places, start, end, None, now, owner)
        self.bookings.append(booking)
        self.scheduler.booking_added(booking, now)


def _places(job):
    return [(task.host, task.claim.gpu_indices) for task in job.live.tasks] if job.live else None
