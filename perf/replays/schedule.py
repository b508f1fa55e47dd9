"""Runs a trace through the scheduler on one host. A job's length is learned only at its end."""

import csv
from heapq import heappop, heappush
from math import inf
from pathlib import Path
from statistics import fmean, median

from gpudeck.models.request import JobRequest
from gpudeck.models.worker import CardReading, HostFacts, HostReading
from gpudeck_broker.core.estimator import Estimator
from gpudeck_broker.core.model import Attempt, Job, Spec, Task, Worker
from gpudeck_broker.core.scheduler import Placement, Policy, Scheduler
from gpudeck_broker.core.shape import traits_of
from replays.trace import Row, read_trace, traits

HOST = "cluster"
WIDE_PART = 0.25
ETA_EVERY = 25
MOST_ETAS = 1200
METHODS = ("forecast", "adding up the queue", "all its work spread over the cluster")


def run(trace: Path, out: Path, gpus: int | None, cpus: int | None) -> None:
    replay = Replay(read_trace(trace), gpus, cpus, Policy())
    with out.open("w", newline="") as file:
        replay.play()
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["start_s"])
        writer.writerows([replay.starts.get(index, "")] for index in range(len(replay.rows)))
    print(waits(replay))
    print(eta_errors(replay))


class Replay:
    """A job's id is the index of its row."""

    def __init__(self, rows: list[Row], gpus: int | None, cpus: int | None, policy: Policy) -> None:
        self.rows = rows
        self.capacity = gpus or cpus or 0
        self.starts: dict[int, float] = {}
        self.etas: dict[int, tuple[float, ...]] = {}
        """For a sample of jobs, the start by each of `METHODS`."""
        self._by_gpus = bool(gpus)
        self._worker = _cluster(gpus or 0, cpus or 10**12)
        self._estimator = Estimator()
        self._scheduler = Scheduler({HOST: self._worker}, self._estimator, policy)
        self._queued: dict[int, Job] = {}
        self._ends: list[tuple[float, int, Attempt]] = []
        self._template = JobRequest(cmd=["job"])
        self._now = 0.0

    def size(self, row: Row) -> int:
        return row.gpus if self._by_gpus else row.cpus

    def play(self) -> None:
        arrivals = sorted(
            (row.submit_s, index)
            for index, row in enumerate(self.rows)
            if row.run_s > 0 and 0 < self.size(row) <= self.capacity
        )
        for submit_s, index in arrivals:
            self._run_until(submit_s)
            self._now = submit_s
            self._submit(index)
        self._run_until(inf)

    def _run_until(self, limit: float) -> None:
        while self._ends and self._ends[0][0] <= limit:
            self._now = self._ends[0][0]
            while self._ends and self._ends[0][0] == self._now:
                self._end(heappop(self._ends)[2])
            self._plan()

    def _plan(self) -> None:
        # No job of a trace is preemptible.
        self._scheduler.plan(self._now, self._start, lambda _victim, _job: None)

    def _submit(self, index: int) -> None:
        row = self.rows[index]
        known = traits(row)
        gpus = row.gpus if self._by_gpus else None
        # Copied, not validated: a trace's sizes and limits may lie beyond those of a request.
        fields = {"name": known.name, "gpus": gpus, "cpus": known.cpus, "max_wall_s": known.limit_s}
        request = self._template.model_copy(update=fields)
        job = self._queued[index] = Job(index, Spec(index, "", row.user, request), self._now)
        self._scheduler.enqueue([job])
        self._plan()
        if job.live is None and index % self._stride() == 0:
            self._note_eta(job)

    def _stride(self) -> int:
        """A forecast costs more with more jobs, so a crowded cluster is sampled more thinly."""
        stride = max(ETA_EVERY, len(self.rows) // MOST_ETAS)
        crowd = (1 + len(self._queued) // 50) * (1 + len(self._ends) // 100)
        return stride << (crowd - 1).bit_length()

    def _note_eta(self, job: Job) -> None:
        scheduler, now = self._scheduler, self._now
        forecast = scheduler.forecast(now, {})
        while not forecast.advance():
            pass
        if (start := forecast.start_at(job)) is None:
            return
        left = {a.job.id: scheduler.remaining(a, now) for a in self._worker.attempts.values()}
        ahead = {j.id: scheduler.estimate(j, now) for j in self._queued.values() if j is not job}
        times = {i: each[0] for i, each in left.items() if each}
        times |= {i: each.p50_s for i, each in ahead.items() if each}
        work = sum(time_s * self.size(self.rows[i]) for i, time_s in times.items())
        self.etas[job.id] = start, now + sum(times.values()), now + work / self.capacity

    def _start(self, job: Job, placement: Placement) -> None:
        now = self.starts[job.id] = self._now
        attempt = job.live = Attempt(str(job.id), job, 1, Task(HOST, placement.claim), now)
        attempt.task.gpu_share, attempt.started_at = placement.gpu_share, now
        self._scheduler.dequeue([self._queued.pop(job.id)])
        self._worker.attempts[attempt.key] = attempt
        self._scheduler.started(attempt, now)
        heappush(self._ends, (now + self.rows[job.id].run_s, job.id, attempt))

    def _end(self, attempt: Attempt) -> None:
        job, row = attempt.job, self.rows[attempt.job.id]
        del self._worker.attempts[attempt.key]
        self._scheduler.ended(attempt, self._now)
        self._estimator.learn(traits_of(job), row.run_s, row.completed, row.submit_s, self._now)


def _cluster(gpus: int, cpus: int) -> Worker:
    cards = [CardReading(uuid=str(at), index=at, model="card", total_gb=40) for at in range(gpus)]
    facts = HostFacts(version="", arch="x86_64", os="linux", cpus=cpus, ram_gb=0)
    return Worker(HOST, HOST, facts, HostReading.model_construct(cards=cards), 0, state="online")


def waits(replay: Replay) -> str:
    waited = [(replay.rows[i], at - replay.rows[i].submit_s) for i, at in replay.starts.items()]
    if not waited:
        return "No job of this trace fits the cluster."
    wide = [wait_s for row, wait_s in waited if replay.size(row) >= WIDE_PART * replay.capacity]
    longest = f"{max(wide) / 3600:.0f} h" if wide else "–"
    mean_s = fmean(wait_s for _, wait_s in waited)
    return f"{len(waited)} jobs: mean wait {mean_s / 60:.1f} min, longest of a wide job {longest}"


def eta_errors(replay: Replay) -> str:
    if not replay.etas:
        return "No sampled job had to wait, so there is no start ETA to score."
    lines = [f"Error of the start ETA at submit, over {len(replay.etas)} sampled jobs that waited:"]
    for column, method in enumerate(METHODS):
        errors = [abs(etas[column] - replay.starts[i]) / 60 for i, etas in replay.etas.items()]
        lines.append(f"  {method}: median {median(errors):.0f} min, mean {fmean(errors):.0f} min")
    return "\n".join(lines)
