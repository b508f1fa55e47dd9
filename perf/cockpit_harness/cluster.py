"""A real broker with the simulated agents and the jobs of a busy lab."""

import asyncio
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import uvloop
from harness.api import Api
from harness.fleet import Fleet
from harness.waiting import until
from load_generator import workload
from load_generator.agents import SimulatedAgent, Totals
from load_generator.connection import RawConnection
from load_generator.jobs import SimulatedJob

ENDS_A_SECOND = 70
_ROUND_S = 0.05
_FIRST_JOBS = 100
_JOBS_TO_RERUN = 1000
_RERUNS_PER_REQUEST = 100
_RERUNS_AT_ONCE = 32
# Longer than the benchmark, so that jobs end only while the cluster is busy.
_RUN_S = 1500


class BusyCluster:
    """A broker and its simulated agents, whose jobs print metrics and progress.

    While the cluster is busy, jobs end at a steady rate, and as many are queued anew and started.
    """

    def __init__(self, fleet: Fleet, workers: int) -> None:
        self.ended = 0
        self.totals = Totals()
        self.stopped = threading.Event()
        self.env = fleet.env | {"GPUDECK_HOME": str(fleet.folder / "cockpit")}
        self._fleet = fleet
        self._api = Api(fleet.url, fleet.token)
        self._busy_since: float | None = None
        self._connect = partial(RawConnection, int(fleet.url.rpartition(":")[2]), fleet.token)
        self._agents = [
            SimulatedAgent(number, self._connect, self.totals, _RUN_S) for number in range(workers)
        ]
        self._to_rerun: asyncio.Queue[int] = asyncio.Queue()

    def fill(self, jobs: int) -> None:
        """Queue single jobs, since an array folds into one line. Reruns take fewer requests.

        Only the first jobs may take several hosts. Those have priority, so thousands of them would
        keep all other jobs from running.
        """
        rng = random.Random(0)
        for number in range(min(jobs, _FIRST_JOBS + _JOBS_TO_RERUN)):
            draw = workload.random_single_job if number < _FIRST_JOBS else workload.random_request
            owner = rng.choice(workload.OWNERS)
            self._api.post("/submit", draw(rng, owner), owner)

        def rerun(done: int) -> None:
            first = _FIRST_JOBS + done % _JOBS_TO_RERUN + 1
            selection = {"jobs": [f"{first}-{first + _RERUNS_PER_REQUEST - 1}"]}
            Api(self._api.url, self._api.token).post("/bulk/rerun", selection)

        with ThreadPoolExecutor(_RERUNS_AT_ONCE) as pool:
            list(pool.map(rerun, range(_FIRST_JOBS + _JOBS_TO_RERUN, jobs, _RERUNS_PER_REQUEST)))

    def book(self) -> None:
        """Wait for the agents to join, and book some of their cards."""
        until(lambda: len(self._api.get("/workers")) == len(self._agents), 120)
        for request in workload.booking_requests(random.Random(0), len(self._agents)):
            self._api.post("/bookings", request)

    def running(self) -> list[SimulatedJob]:
        jobs = [job for agent in self._agents for job in list(agent.jobs.values())]
        return [job for job in jobs if job.began_at and not job.has_ended]

    def set_busy(self, busy: bool) -> None:
        self.ended = 0
        self._busy_since = time.monotonic() if busy else None

    def write_log(self, size: int) -> int:
        """Write a log straight into the broker's file of a running job; return the job's id."""
        silent = (job for job in self.running() if not job.print_interval_s and job.rank is None)
        job = max(silent, key=lambda job: job.id)
        httpx.put(
            f"{self._api.url}/agent/v1/log/{job.key}?offset=0",
            headers={"Authorization": f"Bearer {self._api.token}"},
            content=b"first line\n",
            trust_env=False,
        )
        block = b"".join(
            b"step %7d  \x1b[32mloss\x1b[0m 0.1234  lr 3e-4\n" % n for n in range(10**5)
        )
        with next(self._fleet.broker.home.broker_dir.rglob(f"{job.key}.log")).open("ab") as log:
            for _ in range(size // len(block) + 1):
                log.write(block)
            log.write(b"last line\n")
        return job.id

    async def serve(self) -> None:
        """Run the agents until the cluster stops."""
        loops = [self._end_jobs(), *(agent.run() for agent in self._agents)]
        loops += [self._rerun_jobs() for _ in range(_RERUNS_AT_ONCE)]
        tasks = [asyncio.create_task(loop) for loop in loops]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)

    async def _end_jobs(self) -> None:
        rng = random.Random(0)
        while not self.stopped.is_set():
            await asyncio.sleep(_ROUND_S)
            since, running = self._busy_since, self.running()
            due = int((time.monotonic() - since) * ENDS_A_SECOND) - self.ended if since else 0
            ids = {job.id for job in rng.sample(running, max(0, min(due, len(running))))}
            self.ended += len(ids)
            for job_id in ids:
                self._to_rerun.put_nowait(job_id)
            await asyncio.gather(*(agent.finish(ids) for agent in self._agents))

    async def _rerun_jobs(self) -> None:
        line = self._connect()
        while True:
            await line.post("/bulk/rerun", {"jobs": [await self._to_rerun.get()]})


@contextmanager
def busy_cluster(jobs: int, workers: int) -> Iterator[BusyCluster]:
    """Start a cluster with a queue of `jobs`, and yield it once its hosts are at work."""
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        cluster = BusyCluster(fleet, workers)
        cluster.fill(jobs)
        thread = threading.Thread(target=lambda: uvloop.run(cluster.serve()))
        thread.start()
        try:
            cluster.book()
            until(lambda: len(cluster.running()) >= min(jobs / 2, 3 * workers), 120)
            yield cluster
        finally:
            cluster.stopped.set()
            thread.join()
