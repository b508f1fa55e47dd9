"""What the core alone costs as the queue grows: a pass, a forecast, a submit and a page of ETAs."""

import argparse
import gc
import random
from collections.abc import Callable
from itertools import count, islice
from statistics import median
from time import process_time
from typing import Any

from gpudeck.models.agent import End, Heartbeat
from gpudeck.models.request import JobRequest
from gpudeck.models.worker import CardReading, HostFacts, HostReading
from gpudeck_broker.core import lifecycle, preflight, submission, workers
from gpudeck_broker.core.cluster import Cluster, StoredState
from gpudeck_broker.core.eta import eta_fields
from gpudeck_broker.core.presets import Presets
from gpudeck_broker.core.scheduler import Forecast

OWNERS = 50
WHOLE_CARDS = [{"gpus": gpus} for gpus in (1, 2, 4, 8)]
SHARES = [{"vram_gb": vram_gb} for vram_gb in (4, 7, 12, 20)]
SHAPES: list[dict[str, Any]] = [
    {**cards, "cpus": cpus} for cards in WHOLE_CARDS + SHARES for cpus in (1, 4, 8)
]
TINY_JOBS = 1000


class CoreBenchmark:
    """A broker core with no store and no network, and a seeded stream of mixed requests."""

    def __init__(self, hosts: int, cards: int, cpus: int) -> None:
        self.cluster = Cluster(StoredState(), 1.8e9, map("{:x}".format, count()).__next__)
        self.random = random.Random(1)
        self.presets = Presets()
        for number in range(hosts):
            workers.register(self.cluster, _heartbeat(f"host{number}", cards, cpus))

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

    def submit(self, request: JobRequest, owner: str) -> None:
        """Take a request through the preflight and into the queue."""
        draft = preflight.create_draft(self.cluster, self.presets, request, owner)
        preflight.check_draft(self.cluster, draft, 10**7)
        submission.submit(self.cluster, draft)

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


def main() -> None:
    """Print a table with a column for each length of the queue."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=500, help="of eight cards each")
    parser.add_argument("--queued", type=int, nargs="+", default=[10_000, 100_000])
    arguments = parser.parse_args()
    print(f"{TINY_JOBS} tiny jobs through four slots: {tiny_job_ms():.2f} ms each")
    bench = CoreBenchmark(arguments.hosts, cards=8, cpus=64)
    columns = []
    for queued in sorted(arguments.queued):
        bench.fill(queued)
        columns.append(measure(bench))
    print(f"{'CPU ms, by jobs queued':24}", *(f"{n:10,}" for n in sorted(arguments.queued)))
    for name in columns[0]:
        print(f"{name:24}", *(f"{column[name]:10.2f}" for column in columns))


if __name__ == "__main__":
    main()
