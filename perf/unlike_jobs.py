"""A real broker's CPU time for each short job, as a queue of jobs that all differ grows.

The time is all that the broker's process uses: requests, commits, heartbeats, wait reasons and the
forecast. load_generator/unlike_jobs.py has the scenarios.
"""

import argparse
import asyncio
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import psutil
from harness.api import Api
from harness.fleet import Fleet
from harness.waiting import until
from load_generator.agents import SimulatedAgent, Totals
from load_generator.connection import RawConnection
from load_generator.unlike_jobs import SCENARIOS, Json, gpu_caps, table_heading, table_row

_UNTIL_TOLD_S = 10**6
_WARM_UP_JOBS = 50
# The hosts and caps of each scenario, unless flags choose others.
_DEFAULT_SETUPS = {
    "cpu-only": (50, "off"),
    "urgent": (1, "on"),
    "backfill": (1, "off"),
    "turnover": (50, "off"),
}


class BrokerLab:
    """A broker process, with simulated agents on an event loop in a thread of this process."""

    def __init__(self, fleet: Fleet, hosts: int) -> None:
        self._api = Api(fleet.url, fleet.token)
        connect = partial(RawConnection, int(fleet.url.rpartition(":")[2]), fleet.token)
        self._agents = [SimulatedAgent(n, connect, Totals(), _UNTIL_TOLD_S) for n in range(hosts)]
        self._has_submitted = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._runs = [
            asyncio.run_coroutine_threadsafe(agent.run(), self._loop) for agent in self._agents
        ]
        until(lambda: sum(w["state"] == "online" for w in self._api.get("/workers")) == hosts, 60)

    def close(self) -> None:
        for run in self._runs:
            run.cancel()

    def submit(self, request: Json, owner: str) -> int:
        self._has_submitted = True
        return int(self._api.post("/submit", request, owner)["id"])

    def await_start(self, job_id: int) -> None:
        _poll(lambda: job_id in self._running())

    def running(self) -> list[int]:
        # Between a job's end and the next start there may be none, unless none was ever submitted.
        _poll(lambda: bool(self._running()) or not self._has_submitted)
        began = {job_id: at for job_id, (at, _) in self._running().items()}
        return sorted(began, key=began.__getitem__)

    def end(self, job_id: int) -> None:
        _, agent = self._running()[job_id]
        asyncio.run_coroutine_threadsafe(agent.finish({job_id}), self._loop).result()

    def read_etas(self, job_ids: list[int]) -> None:
        self._api.get(f"/outlooks?jobs={','.join(map(str, job_ids))}")

    def _running(self) -> dict[int, tuple[float, SimulatedAgent]]:
        return {
            job.id: (job.began_at, agent)
            for agent in self._agents
            for job in list(agent.jobs.values())
            if job.began_at and not job.has_ended
        }


def _poll(condition: Callable[[], bool]) -> None:
    """Wait in steps far shorter than a job, since the broker's timers cost CPU meanwhile."""
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("A job that should have started is still waiting.")
        time.sleep(0.0005)


def config_with_caps(hosts: int, projects: int) -> str:
    owner_cap, project_caps = gpu_caps(hosts, projects)
    tables = [f"[projects.{name}]\nmax_gpus = {cap}\n" for name, cap in project_caps.items()]
    return f"[scheduling]\nmax_gpus_per_owner = {owner_cap}\n" + "".join(tables)


def measure(name: str, hosts: int, caps: bool, lengths: list[int], seconds: float) -> list[float]:
    """Return the broker's CPU milliseconds for each short job, at each length of the queue."""
    with (
        tempfile.TemporaryDirectory(prefix="gpudeck-unlike-") as folder,
        Fleet(Path(folder)) as fleet,
    ):
        config = config_with_caps(hosts, max(lengths)) if caps else ""
        broker = psutil.Process(fleet.start_broker(config=config).pid)
        lab = BrokerLab(fleet, hosts)
        scenario = SCENARIOS[name](lab, hosts)
        costs = []
        for length in lengths:
            scenario.grow_queue(length)
            for _ in range(_WARM_UP_JOBS):
                scenario.run_short_job()
            jobs, cpu_s, ends_at = 0, sum(broker.cpu_times()[:2]), time.monotonic() + seconds
            while time.monotonic() < ends_at:
                scenario.run_short_job()
                jobs += 1
            costs.append(1000 * (sum(broker.cpu_times()[:2]) - cpu_s) / jobs)
        lab.close()
        return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--hosts", type=int, nargs="+", help="default: 1 or 50, by scenario")
    parser.add_argument("--caps", nargs="+", choices=["off", "on"], help="default: by scenario")
    parser.add_argument("--queued", type=int, nargs="+", default=[300, 3000])
    parser.add_argument(
        "--seconds",
        type=float,
        default=10,
        help="of short jobs, for each figure; it should span a forecast and the pause after it",
    )
    options = parser.parse_args()
    lengths = sorted(options.queued)
    print(table_heading(lengths))
    for name in options.scenarios:
        usual_hosts, usual_caps = _DEFAULT_SETUPS[name]
        for hosts, caps in product(options.hosts or [usual_hosts], options.caps or [usual_caps]):
            costs = measure(name, hosts, caps == "on", lengths, options.seconds)
            print(table_row(f"{name}, hosts {hosts}, caps {caps}", costs), flush=True)


if __name__ == "__main__":
    main()
