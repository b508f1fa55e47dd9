"""One real broker under 500 simulated agents, 100,000 queued jobs, a million ended, 20 viewers.

It runs at a tenth of that size first, to show how the cost grows.
"""

import argparse
import multiprocessing
import random
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
from harness.api import Api
from harness.fleet import Fleet
from harness.waiting import until
from load_generator import clients, workload
from load_generator.reads import timing_reads
from load_generator.workload import write_history

Figures = dict[str, float]

_SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Size:
    """The scale of one run."""

    hosts: int
    queued: int
    history: int
    viewers: int


def fill_queue(api: Api, size: Size, rng: random.Random) -> None:
    """Fill the queue as a lab does: most submits are single jobs, most jobs come in arrays."""
    while (missing := size.queued - api.count("state_filter=queued")) > 0:
        while missing > 0:
            count = rng.choices([None, 10, 100, 1000], [70, 15, 13, 2])[0]
            count = count and min(count, missing)
            api.post(
                "/submit",
                workload.random_request(rng) | {"count": count},
                rng.choice(workload.OWNERS),
            )
            missing -= count or 1
        if api.count("state_filter=queued") > 0.99 * size.queued:
            return


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def steady_state(api: Api, size: Size, broker: psutil.Process, seconds: float) -> Figures:
    """Measure reads and the broker's CPU while jobs start and end."""
    ended, cpu_s = api.count("state_filter=completed"), sum(broker.cpu_times()[:2])
    with timing_reads(api, size.history, size.queued) as reads:
        time.sleep(seconds)
    return {
        "jobs running": api.count("state_filter=running"),
        "jobs ending each second": (api.count("state_filter=completed") - ended) / seconds,
        "broker CPU, % of a core": (sum(broker.cpu_times()[:2]) - cpu_s) / seconds * 100,
        "reads, p50 ms": reads.percentile_ms(50),
        "reads, p99 ms": reads.percentile_ms(99),
    }


def large_array(api: Api, size: Size) -> Figures:
    """Measure the submit and the cancel of an array as long as the queue."""
    made: dict[str, int] = {}
    request = {"cmd": ["python", "sweep.py", "{i}"], "gpus": 1, "count": size.queued}
    with timing_reads(api, size.history, size.queued) as reads:
        submit_s = timed(lambda: made.update(api.post("/submit", request)))
        cancel_s = timed(lambda: api.post("/bulk/cancel", {"jobs": [f"A{made['array_id']}"]}))
    return {
        "array as long as the queue: submit, s": submit_s,
        "its cancel, s": cancel_s,
        "reads meanwhile, p50 ms": reads.percentile_ms(50),
        "reads meanwhile, slowest ms": max(reads) * 1000,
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


def peak_memory_mb(pid: int) -> float:
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else float("nan")


def measure(fleet: Fleet, size: Size, seconds: float) -> Figures:
    """Take every measurement of a running fleet."""
    api = Api(fleet.url, fleet.token)
    await_workers(api, size)
    fill_queue(api, size, random.Random(2))
    figures = steady_state(api, size, psutil.Process(fleet.broker.pid), seconds)
    figures |= large_array(api, size)
    figures["peak memory, MB"] = peak_memory_mb(fleet.broker.pid)
    figures |= restart(fleet, size)
    time.sleep(min(seconds, 20))  # longer than it takes to go stale
    stale = Api(fleet.url, fleet.token).get("/events?event=worker_stale")
    return figures | {"workers falsely stale": len(stale)}


def run(size: Size, seconds: float) -> Figures:
    """Set up a fleet of this size, with its history and its load, and measure that fleet."""
    with (
        tempfile.TemporaryDirectory(prefix="gpudeck-fleet-") as folder,
        Fleet(Path(folder)) as fleet,
    ):
        url = f"sqlite:///{folder}/gpudeck.db"
        with ProcessPoolExecutor(1, _SPAWN) as apart:
            apart.submit(write_history, url, size.history, size.hosts, random.Random(1)).result()
        port = int(fleet.start_broker("--db", url).url.rpartition(":")[2])
        queued_ids = range(size.history + 1, size.history + size.queued)
        settings = port, fleet.token, size.hosts, size.viewers, queued_ids
        load = _SPAWN.Process(target=clients.simulate, args=settings, daemon=True)
        load.start()
        try:
            return dict(vars(size)) | measure(fleet, size, seconds)
        finally:
            load.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=float, nargs="+", default=[0.1, 1])
    parser.add_argument("--seconds", type=float, default=60, help="how long reads are timed")
    options = parser.parse_args()
    sizes = [Size(*(max(1, round(n * k)) for n in (500, 1e5, 1e6, 20))) for k in options.scales]
    columns = [run(size, options.seconds) for size in sizes]
    for name in columns[0]:
        first, last = columns[0][name], columns[-1][name]
        growth = f"{last / first:8.1f}×" if first and len(columns) > 1 else ""
        print(f"{name:40}", *(f"{column[name]:12,.1f}" for column in columns), growth)


if __name__ == "__main__":
    main()
