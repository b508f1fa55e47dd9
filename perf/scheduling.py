"""What the core alone costs as the queue grows: a pass, a forecast, a submit and a page of ETAs."""

import argparse
import gc
import random
from collections.abc import Callable
from itertools import count, islice, product
from statistics import median
from time import process_time
from typing import Any

from load_generator.unlike_jobs import SCENARIOS, Json, gpu_caps, table_heading, table_row
from load_generator.workload import host_name

from gpudeck.models.agent import End, Heartbeat
from gpudeck.models.request import JobRequest
from gpudeck.models.worker import CardReading, HostFacts, HostReading
from gpudeck_broker.core import lifecycle, preflight, submission, workers
from gpudeck_broker.core.cluster import Cluster, StoredState
from gpudeck_broker.core.eta import eta_fields
from gpudeck_broker.core.presets import Presets
from gpudeck_broker.core.scheduler import Forecast, Policy

OWNERS = 50
WHOLE_CARDS = [{"gpus": gpus} for gpus in (1, 2, 4, 8)]
SHARES = [{"vram_gb": vram_gb} for vram_gb in (4, 7, 12, 20)]
SHAPES: list[dict[str, Any]] = [
    {**cards, "cpus": cpus} for cards in WHOLE_CARDS + SHARES for cpus in (1, 4, 8)
]
TINY_JOBS = 1000
SHORT_JOBS = 200


class CoreBenchmark:
    """A broker core with no store and no network, and a seeded stream of mixed requests."""

    def __init__(self, hosts: int, cards: int, cpus: int) -> None:
        self.cluster = Cluster(StoredState(), 1.8e9, map("{:x}".format, count()).__next__)
        self.random = random.Random(1)
        self.presets = Presets()
        for number in range(hosts):
            workers.register(self.cluster, _heartbeat(host_name(number), cards, cpus))

    def mixed_request(self, size: int | None = None) -> tuple[JobRequest, str]:
        """Return a random request, for an array if `size` is given, and its owner."""
        pick = self.random
        request = JobRequest(
            cmd=[f"train{pick.randrange(3)}.py", f"--lr={pick.random():.3f}"],
            priority_delta=pick.choice([0, 0, 0, 1]),
            count=size,
            **pick.choice(SHAPES),
        )
        return request, f"user{pick.randrange(OWNERS)}"

    def submit(self, request: JobRequest, owner: str) -> int:
        """Take a request through the preflight and into the queue, and return its first id."""
        job_id = self.cluster.next_job_id
        draft = preflight.create_draft(self.cluster, self.presets, request, owner)
        preflight.check_draft(self.cluster, draft, 10**7)
        submission.submit(self.cluster, draft)
        return job_id

    def schedule(self) -> None:
        """Run a pass, and mark the new attempts as running."""
        lifecycle.schedule(self.cluster)
        for attempt in self.cluster.take_changes().new_attempts.values():
            lifecycle.mark_started(self.cluster, attempt, 0, 1)

    def end_oldest(self) -> None:
        """Complete the attempt that has run longest."""
        attempt = next(iter(self.cluster.attempts.values()))
        lifecycle.end_attempt(self.cluster, attempt, End(exit_code=0))

    def end_and_refill(self) -> None:
        """End one attempt, and run the pass that fills its place."""
        self.cluster.now += 1
        self.end_oldest()
        self.schedule()

    def fill(self, queued: int) -> None:
        """Submit jobs and arrays until that many jobs are queued."""
        while len(self.cluster.jobs) - len(self.cluster.attempts) < queued:
            for _ in range(200):
                self.submit(*self.mixed_request(self.random.choice([None] * 9 + [40])))
            if len(self.cluster.jobs) < 10_000:
                self.schedule()

    def forecast(self) -> tuple[Forecast, list[float]]:
        """Make a forecast, and return it with the milliseconds of each slice."""
        began = process_time()
        forecast = self.cluster.scheduler.forecast(self.cluster.now, self.cluster.waiting.blocked)
        slices = []
        done = False
        while not done:
            done = forecast.advance()
            slices.append(1000 * (process_time() - began))
            began = process_time()
        return forecast, slices


class CoreLab:
    """Runs the scenarios with unlike jobs on the core. Its readers get no forecast."""

    def __init__(self, hosts: int) -> None:
        self._bench = CoreBenchmark(hosts, cards=8, cpus=64)
        self.cluster = self._bench.cluster

    def submit(self, request: Json, owner: str) -> int:
        self.cluster.now += 0.005
        job_id = self._bench.submit(JobRequest(**request), owner)
        self._bench.schedule()
        self.read_etas([job_id])
        return job_id

    def await_start(self, job_id: int) -> None:
        assert self.cluster.jobs[job_id].live, f"job {job_id} should have started"

    def running(self) -> list[int]:
        return [attempt.job.id for attempt in self.cluster.attempts.values()]

    def end(self, job_id: int) -> None:
        self.cluster.now += 0.005
        attempt = self.cluster.jobs[job_id].live
        assert attempt
        lifecycle.end_attempt(self.cluster, attempt, End(exit_code=0))
        self._bench.schedule()

    def read_etas(self, job_ids: list[int]) -> None:
        for job in filter(None, map(self.cluster.jobs.get, job_ids)):
            eta_fields(self.cluster, job, None)


def _heartbeat(host: str, cards: int, cpus: int) -> Heartbeat:
    readings = [
        CardReading(uuid=f"{host}-{at}", index=at, model="card", total_gb=24) for at in range(cards)
    ]
    facts = HostFacts(version="", arch="x86_64", os="linux", cpus=cpus, ram_gb=512)
    reading = HostReading(cards=readings)
    return Heartbeat(host=host, agent_id=host, instance="1", clock=0, facts=facts, reading=reading)


def median_ms(work: Callable[[], object], times: int = 50) -> float:
    """Return the median CPU time of a call, in milliseconds."""

    def once() -> float:
        began = process_time()
        work()
        return 1000 * (process_time() - began)

    return median(once() for _ in range(times))


def measure(bench: CoreBenchmark) -> dict[str, float]:
    """Return the CPU milliseconds of each operation, at the present length of the queue."""
    cluster = bench.cluster
    gc.freeze()
    figures = {"an end and a pass": median_ms(bench.end_and_refill)}
    figures["a pass with no news"] = median_ms(bench.schedule)
    figures["first forecast"] = sum(bench.forecast()[1])
    bench.end_and_refill()
    forecast, slices = bench.forecast()
    figures |= {"next forecast": sum(slices), "its longest slice": max(slices)}
    page = list(islice(reversed(cluster.jobs.values()), 50))
    figures["a job's ETAs"] = median_ms(lambda: eta_fields(cluster, page[0], forecast))
    figures["a page of 50"] = median_ms(lambda: [eta_fields(cluster, j, forecast) for j in page])
    requests = [bench.mixed_request() for _ in range(100)]
    figures["a submit"] = median_ms(lambda: bench.submit(*requests.pop()))

    def dry_run() -> None:
        draft = preflight.create_draft(cluster, bench.presets, *requests.pop())
        preflight.check_draft(cluster, draft, 10**7)
        preflight.dry_run_result(cluster, draft, forecast)

    return figures | {"a dry run": median_ms(dry_run, 10)}


def tiny_job_ms() -> float:
    """Return the CPU milliseconds of one tiny job, from its submit to its end."""
    bench = CoreBenchmark(hosts=1, cards=0, cpus=4)
    requests = [JobRequest(cmd=["echo", str(number)]) for number in range(TINY_JOBS)]
    began = process_time()
    for request in requests:
        bench.submit(request, "user")
        bench.schedule()
    while bench.cluster.attempts:
        bench.cluster.now += 0.005
        bench.end_oldest()
        bench.schedule()
    return 1000 * (process_time() - began) / TINY_JOBS


def short_job_ms(name: str, hosts: int, caps: bool, lengths: list[int]) -> list[float]:
    """Return the CPU milliseconds of a short job, at each length of a queue of unlike jobs."""
    lab = CoreLab(hosts)
    if caps:
        owner_cap, project_caps = gpu_caps(hosts, max(lengths))
        lab.cluster.scheduler.configure(Policy(max_gpus_per_owner=owner_cap), project_caps)
    scenario = SCENARIOS[name](lab, hosts)
    costs = []
    for length in lengths:
        scenario.grow_queue(length)
        for _ in range(SHORT_JOBS // 4):
            scenario.run_short_job()
        gc.freeze()
        began = process_time()
        for _ in range(SHORT_JOBS):
            scenario.run_short_job()
        costs.append(1000 * (process_time() - began) / SHORT_JOBS)
    return costs


def main() -> None:
    """Print tables with a column for each length of the queue."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=500, help="of eight cards each")
    parser.add_argument("--queued", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument(
        "--unlike", action="store_true", help="time short jobs beside queued jobs that all differ"
    )
    arguments = parser.parse_args()
    lengths = sorted(arguments.queued)
    if arguments.unlike:
        print(table_heading(lengths))
        for name, caps in product(SCENARIOS, ("off", "on")):
            costs = short_job_ms(name, arguments.hosts, caps == "on", lengths)
            print(table_row(f"{name}, caps {caps}", costs), flush=True)
        return
    print(f"{TINY_JOBS} tiny jobs through four slots: {tiny_job_ms():.2f} ms each")
    bench = CoreBenchmark(arguments.hosts, cards=8, cpus=64)
    columns = []
    for queued in lengths:
        bench.fill(queued)
        columns.append(measure(bench))
    print(f"{'CPU ms, by jobs queued':24}", *(f"{n:10,}" for n in lengths))
    for name in columns[0]:
        print(f"{name:24}", *(f"{column[name]:10.2f}" for column in columns))


if __name__ == "__main__":
    main()
