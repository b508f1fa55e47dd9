"""A scheduler with workers and a virtual clock, driven as the broker drives it."""

from itertools import count

from gpudeck.models.request import JobRequest
from gpudeck.models.worker import CardProcess, CardReading, HostFacts, HostReading
from gpudeck_broker.core.estimator import Estimator
from gpudeck_broker.core.model import Attempt, Job, Spec, Task, Worker
from gpudeck_broker.core.scheduler import Policy, Scheduler, card_budgets
from gpudeck_broker.core.shape import traits_of


class SchedulerHarness:
    """Plays the broker's part: owns the workers and jobs, and carries out each decision."""

    def __init__(self, **policy):
        self.now = 1_000_000.0
        self.policy = Policy(**policy)
        self.workers = {}
        self.estimator = Estimator()
        self.scheduler = Scheduler(self.workers, self.estimator, self.policy)
        self.started = []
        self.preempted = []
        self._ids = count(1)

    def add_host(self, name="a", cards=(), **facts):
        """Add an online worker. A card is a size in GiB, or the fields of its reading."""
        fields = [card if isinstance(card, dict) else {"total_gb": card} for card in cards]
        readings = [
            CardReading(**{"uuid": f"{name}-{i}", "index": i, "model": "card", "used_gb": 0} | card)
            for i, card in enumerate(fields)
        ]
        facts = {"version": "1", "arch": "x86_64", "os": "linux", "cpus": 64, "ram_gb": 256} | facts
        reading = HostReading(cards=readings)
        self.workers[name] = Worker(name, name, HostFacts(**facts), reading, 0, state="online")
        self.scheduler.worker_changed(name)
        return self.workers[name]

    def change_worker(self, host, **fields):
        for name, value in fields.items():
            setattr(self.workers[host], name, value)
        return self.scheduler.worker_changed(host)

    def report_processes(self, host, index, *processes, used_gb=None):
        """Set the processes on a card. A process is (job, GiB), or a CardProcess."""
        card = self.workers[host].reading.cards[index]
        card.processes = [
            p
            if isinstance(p, CardProcess)
            else CardProcess(pid=p[0].id, attempt=p[0].live.key, vram_gb=p[1])
            for p in processes
        ]
        card.used_gb = sum(p.vram_gb or 0 for p in card.processes) if used_gb is None else used_gb
        return self.scheduler.worker_changed(host)

    def budget(self, host="a", index=0):
        return card_budgets(self.workers[host], self.policy)[index]

    def make_jobs(self, size, owner="ana", priority=0, cmd="train", **request):
        """Make an array that is not queued yet or, with a size of 1, a plain job."""
        ids = [next(self._ids) for _ in range(size)]
        spec = Spec(ids[0], "0", owner, JobRequest(cmd=[cmd], **request), priority=priority)
        if size == 1:
            return [Job(ids[0], spec, self.now)]
        return [
            Job(job_id, spec, self.now, array_id=ids[0], array_index=i, array_size=size)
            for i, job_id in enumerate(ids)
        ]

    def make_job(self, **options):
        return self.make_jobs(1, **options)[0]

    def submit_many(self, size, **options):
        jobs = self.make_jobs(size, **options)
        self.scheduler.enqueue(jobs)
        self.plan()
        return jobs

    def submit(self, **options):
        return self.submit_many(1, **options)[0]

    def plan(self):
        self.scheduler.plan(self.now, self._start, self._preempt)

    def wait(self, seconds):
        self.now += seconds
        self.plan()

    def finish(self, *jobs, requeue=False):
        for job in jobs:
            ranks, job.live = job.live.ranks, None
            for attempt in ranks:
                del self.workers[attempt.task.host].attempts[attempt.key]
                self.scheduler.attempt_ended(attempt, self.now)
            if requeue:
                job.preemptions += 1
                self.scheduler.enqueue([job])
        self.plan()

    def add_history(self, run_s, runs=10, **options):
        """Teach the estimator that such jobs have completed in that time."""
        traits = traits_of(self.make_job(**options))
        for _ in range(runs):
            self.estimator.learn(traits, run_s, True, self.now - run_s, self.now)

    def forecast(self, *blocked):
        forecast = self.scheduler.forecast(self.now, {entry.job.id: entry for entry in blocked})
        while not forecast.advance():
            pass
        return forecast

    def verdict(self, job, host="a"):
        return next(
            v for v in self.scheduler.host_verdicts(job, self.now, cards=True) if v.host == host
        )

    def wait_reason(self, job):
        return self.scheduler.wait_reason(job, self.now)

    def _start(self, job, *placements):
        self.scheduler.dequeue([job])
        job.attempt += 1
        ranks = tuple(self._attempt(job, *each) for each in enumerate(placements))
        job.live = ranks[0]
        for attempt in ranks:
            attempt.peers = ranks if len(ranks) > 1 else ()
            self.workers[attempt.task.host].attempts[attempt.key] = attempt
            self.scheduler.attempt_assigned(attempt, self.now)
        self.started.append(job)

    def _attempt(self, job, rank, placement):
        return Attempt(
            f"{job.id}.{job.attempt}.{rank}",
            job,
            job.attempt,
            Task(
                placement.host,
                placement.claim,
                placement.card_model,
                placement.gpu_share,
                placement.vram_reserved_gb,
                rank=rank,
            ),
            self.now,
            started_at=None if self.workers[placement.host].facts.partition else self.now,
        )

    def _preempt(self, victim, _job):
        for attempt in victim.ranks:
            attempt.stop = "preempted"
            self.scheduler.attempt_stopping(attempt)
        self.preempted.append(victim.job)


def hosts_of(job):
    """Return the host of each rank of a job, or None if the job is not running."""
    return [task.host for task in job.live.tasks] if job.live else None


def location_of(job):
    """Return a job's host and card indices, or None if the job is not running."""
    if job.live is None:
        return None
    return job.live.task.host, job.live.task.claim.gpu_indices


def running(jobs):
    return [job for job in jobs if job.live]
