"""One real broker under 500 simulated agents, 100,000 queued jobs, a million ended, 20 viewers.

The lab is the one in load_generator/workload.py. The benchmark runs at a tenth of that size first,
to show how the cost grows. `--scales 2` doubles every number, for 1,000 hosts.
"""

import argparse
import multiprocessing
import random
import re
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing.sharedctypes import RawValue
from pathlib import Path
from statistics import mean, median

import psutil
from harness.api import Api
from harness.fleet import Fleet
from harness.processes import BrokerProcess
from harness.waiting import until
from load_generator import clients, workload
from load_generator.agents import Totals
from load_generator.history import write_history
from load_generator.reads import timing_reads

from gpudeck import limits

Figures = dict[str, float]

_SPAWN = multiprocessing.get_context("spawn")
_FULL_COLLECTION_HOOK = Path(__file__).parent / "load_generator" / "full_collection"
_JOBS_PER_HOST = 10
# This replaces the jobs about as fast as they end.
_SUBMITS_PER_HOST_AND_S = 0.001
_BOOKINGS_AT_ONCE = 50
# Time for the empty hosts to fill.
_SETTLE_S = 25
_MAX_WAIT_FOR_VIEWERS_S = 60


@dataclass(frozen=True)
class Size:
    """The scale of one run."""

    hosts: int
    queued: int
    history: int
    viewers: int


def submit(api: Api, rng: random.Random, most_jobs: int) -> int:
    """Make one of the lab's submits, and return the number of its jobs."""
    owner = rng.choice(workload.OWNERS)
    request = workload.random_submit(rng, owner, most_jobs)
    api.post("/submit", request, owner)
    return int(request.get("count", 1))


def fill_queue(api: Api, size: Size) -> None:
    """Submit the queue, plus as many jobs as the hosts will start."""
    rng, missing = random.Random(2), size.queued + _JOBS_PER_HOST * size.hosts
    while missing > 0:
        missing -= submit(api, rng, missing)


def make_bookings(api: Api, size: Size) -> None:
    """Make the lab's bookings, many at once, since each waits for a commit of a busy broker."""

    def book(request: workload.Json) -> None:
        Api(api.url, api.token).post("/bookings", request)

    with ThreadPoolExecutor(_BOOKINGS_AT_ONCE) as pool:
        list(pool.map(book, workload.booking_requests(random.Random(5), size.hosts)))


def time_submits(api: Api, size: Size, seconds: float) -> list[float]:
    """Submit at the lab's pace, and return the time that each submit took."""
    rng, interval_s = random.Random(3), 1 / (_SUBMITS_PER_HOST_AND_S * size.hosts)
    times, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        times.append(timed(lambda: submit(api, rng, size.queued)))
        time.sleep(max(0, min(interval_s - times[-1], end - time.monotonic())))
    return times


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def steady_state(api: Api, size: Size, broker: psutil.Process, seconds: float) -> Figures:
    """Measure reads and the broker's CPU while jobs are submitted, start, print and end."""
    ended, cpu_s = api.count("state_filter=completed"), sum(broker.cpu_times()[:2])
    with timing_reads(api, size.history, size.queued) as reads:
        submits = time_submits(api, size, seconds)
    return {
        "jobs running": api.count("state_filter=running"),
        "jobs ending each second": (api.count("state_filter=completed") - ended) / seconds,
        "broker CPU, % of a core": (sum(broker.cpu_times()[:2]) - cpu_s) / seconds * 100,
        "reads, p50 ms": reads.percentile_ms(50),
        "reads, p99 ms": reads.percentile_ms(99),
        "the longest pause (slowest read), ms": max(reads) * 1000,
        "submits, p50 ms": median(submits) * 1000,
    }


def large_array(api: Api, size: Size) -> Figures:
    """Measure the submit and the cancel of an array as long as the queue, up to the limit."""
    made: dict[str, int] = {}
    request = workload.random_request(random.Random(4), workload.OWNERS[0])
    request["count"] = min(size.queued, limits.ARRAY_SIZE)
    with timing_reads(api, size.history, size.queued) as reads:
        submit_s = timed(lambda: made.update(api.post("/submit", request)))
        cancel_s = timed(lambda: api.post("/bulk/cancel", {"jobs": [f"A{made['array_id']}"]}))
    return {
        "array as long as the queue: submit, s": submit_s,
        "its cancel, s": cancel_s,
        "reads meanwhile, p50 ms": reads.percentile_ms(50),
        "reads meanwhile, slowest ms": max(reads) * 1000,
    }


def full_collection(broker: BrokerProcess) -> Figures:
    """Have the broker collect all cycles now, and return that pause and the garbage it found."""
    broker.process.send_signal(signal.SIGUSR2)
    found = until(lambda: re.search(r"full collection: (\S+) s, (\d+)", broker.output), 120)
    return {
        "a full collection of cycles, ms": float(found[1]) * 1000,
        "objects that only it would free": int(found[2]),
    }


def proof_of_mix(api: Api, totals: Totals) -> Figures:
    """Count the work that only the realistic jobs cause, as proof that such jobs ran."""
    bookings = api.get("/bookings")
    running = api.get("/jobs?state_filter=running&limit=1000")
    return {
        "multi-node jobs started": totals.multi_node_starts,
        "preemptions": totals.preemptions,
        "bookings": len(bookings),
        "bookings in progress": sum(booking["state"] == "active" for booking in bookings),
        "metric points received": totals.metric_points,
        "running jobs that show metrics, %": 100 * mean(bool(job["metrics"]) for job in running),
        "logs received, MB": totals.log_bytes / 2**20,
    }


def restart(fleet: Fleet, size: Size) -> Figures:
    """Kill the broker, and measure how long its return takes."""
    api, began = Api(fleet.url, fleet.token), time.perf_counter()
    fleet.broker.restart()
    until(fleet.broker.is_ready, 120)
    ready_s = time.perf_counter() - began
    await_workers(api, size)
    return {
        "restart after kill -9, s": ready_s,
        "until all are online, s": time.perf_counter() - began,
    }


def await_workers(api: Api, size: Size) -> None:
    while sum(worker["state"] == "online" for worker in api.get("/workers")) < size.hosts:
        time.sleep(0.25)


def await_viewers(size: Size, totals: Totals) -> Figures:
    """Wait for the viewers to get the whole queue. An overloaded broker is measured without."""
    deadline = time.monotonic() + _MAX_WAIT_FOR_VIEWERS_S
    while totals.snapshots < size.viewers and time.monotonic() < deadline:
        time.sleep(0.25)
    return {"viewers that have the whole queue": totals.snapshots}


def peak_memory_mb(pid: int) -> float:
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else float("nan")


def measure(fleet: Fleet, size: Size, seconds: float, totals: Totals) -> Figures:
    """Take every measurement of a running fleet."""
    api = Api(fleet.url, fleet.token)
    await_workers(api, size)
    make_bookings(api, size)
    time.sleep(_SETTLE_S)
    figures = await_viewers(size, totals)
    figures |= steady_state(api, size, psutil.Process(fleet.broker.pid), seconds)
    figures |= proof_of_mix(api, totals)
    figures |= large_array(api, size)
    figures["peak memory, MB"] = peak_memory_mb(fleet.broker.pid)
    figures |= full_collection(fleet.broker)
    figures |= restart(fleet, size)
    time.sleep(min(seconds, 20))  # longer than a worker takes to go stale
    stale = Api(fleet.url, fleet.token).get("/events?event=worker_stale")
    return figures | {"workers falsely stale": len(stale)}


def prepare_history(database: Path, size: Size, cache: Path | None) -> None:
    """Write the ended jobs to a database, or copy them from an earlier run's."""
    kept = cache and cache / f"history-{size.history}.db"
    if kept and kept.exists():
        shutil.copy(kept, database)
        return
    settings = f"sqlite:///{database}", size.history, size.hosts, random.Random(1)
    with ProcessPoolExecutor(1, _SPAWN) as apart:
        apart.submit(write_history, *settings).result()
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(database, kept)


def run(size: Size, seconds: float, history_cache: Path | None) -> Figures:
    """Set up a fleet of this size, with its history and its load, and measure that fleet."""
    with (
        tempfile.TemporaryDirectory(prefix="gpudeck-fleet-") as folder,
        Fleet(Path(folder)) as fleet,
    ):
        database = Path(folder, "gpudeck.db")
        prepare_history(database, size, history_cache)
        env = {"PYTHONPATH": str(_FULL_COLLECTION_HOOK)}
        url = fleet.start_broker("--db", f"sqlite:///{database}", env=env).url
        fill_queue(Api(url, fleet.token), size)
        port, totals = int(url.rpartition(":")[2]), RawValue(Totals)
        queued_ids = range(size.history + 1, size.history + size.queued)
        settings = port, fleet.token, size.hosts, size.viewers, queued_ids, totals
        load = _SPAWN.Process(target=clients.simulate, args=settings, daemon=True)
        load.start()
        try:
            return dict(vars(size)) | measure(fleet, size, seconds, totals)
        finally:
            load.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=float, nargs="+", default=[0.1, 1])
    parser.add_argument("--seconds", type=float, default=60, help="how long reads are timed")
    parser.add_argument("--history", type=int, help="ended jobs, whatever the scale")
    parser.add_argument("--history-cache", type=Path, help="a folder to keep them in between runs")
    options = parser.parse_args()
    sizes = [Size(*(max(1, round(n * k)) for n in (500, 1e5, 1e6, 20))) for k in options.scales]
    sizes = [replace(size, history=options.history or size.history) for size in sizes]
    columns = [run(size, options.seconds, options.history_cache) for size in sizes]
    for name in columns[0]:
        first, last = columns[0][name], columns[-1][name]
        growth = f"{last / first:8.1f}×" if first and len(columns) > 1 else ""
        print(f"{name:40}", *(f"{column[name]:12,.1f}" for column in columns), growth)


if __name__ == "__main__":
    main()
