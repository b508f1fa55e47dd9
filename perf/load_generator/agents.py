"""Simulated agents, which speak the real protocol and run nothing."""

import asyncio
import ctypes
import random
import time
from collections.abc import Callable
from itertools import count

from gpudeck import __version__
from load_generator import workload
from load_generator.connection import RawConnection
from load_generator.jobs import SimulatedJob
from load_generator.workload import Json

CARDS = 8

_LONGEST_POLL_S = 25
_JOIN_WITHIN_S = 3
_NO_CLAIM = {"gpus": 0, "vram_gb": 0, "gpu_indices": []}


class Totals(ctypes.Structure):
    """What the broker has sent or acknowledged over all clients, possibly in shared memory."""

    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in ("multi_node_starts", "preemptions", "metric_points", "log_bytes", "snapshots")
    )


class SimulatedAgent:
    """A host of eight cards, which sends heartbeats, reports and logs as a real agent does."""

    def __init__(
        self,
        number: int,
        connect: Callable[[], RawConnection],
        totals: Totals,
        run_s: float | None = None,
    ) -> None:
        """Jobs end after `run_s`, or else after a random time."""
        self.jobs: dict[str, SimulatedJob] = {}
        self._connect, self._totals, self._run_s = connect, totals, run_s
        self._rng = random.Random(number)
        self._host, self._size_gb = workload.host_name(number), (24, 48, 80)[number % 3]
        self._sender = {"host": self._host, "agent_id": self._host, "instance": "1"}
        self._facts = {
            "version": __version__,
            "arch": "x86_64",
            "os": "linux",
            "cpus": 64,
            "ram_gb": 512,
            "tags": ["fast"] if number % 4 == 0 else [],
            "address": self._host,
            "simulated": True,
            "features": ["job_token", "input_from", "stop_on_nan", "tty", "interactive"],
            "runtimes": [],
            "warnings": [],
            "notes": [],
        }
        self._serials = count(1)
        self._answers: list[Json] = []
        self._unsent_logs: asyncio.Queue[SimulatedJob] = asyncio.Queue()
        self._second_line = connect()

    async def run(self) -> None:
        """Serve the broker for ever."""
        await asyncio.gather(self._send_heartbeats(), self._send_reports(), self._send_logs())

    async def finish(self, job_ids: set[int]) -> None:
        """End whichever of the given jobs run here, and report that ahead of the open long poll."""
        ending = [job for job in self.jobs.values() if job.id in job_ids]
        for job in ending:
            job.end(stopped=False)
        if ending:
            # The orders in the answer are repeated in the answer to the next long poll.
            await self._second_line.post("/agent/v1/next-job", self._report())

    async def _send_heartbeats(self) -> None:
        line = self._connect()
        await asyncio.sleep(self._rng.uniform(0, _JOIN_WITHIN_S))
        while True:
            beat = self._heartbeat()
            welcome = await line.post("/agent/v1/heartbeat", beat)
            if welcome:
                self._totals.metric_points += sum(map(_point_count, beat["usage"]))
                for job in filter(None, map(self.jobs.get, welcome["resend_metrics"])):
                    job.steps_sent = 0
            await asyncio.sleep(welcome["heartbeat_s"] if welcome else 1)

    async def _send_reports(self) -> None:
        line = self._connect()
        await asyncio.sleep(_JOIN_WITHIN_S)
        while True:
            orders = await line.post("/agent/v1/next-job", self._report())
            if orders:
                self._obey(orders)
            else:
                await asyncio.sleep(self._rng.uniform(0.2, 1))
                await line.post("/agent/v1/heartbeat", self._heartbeat())

    async def _send_logs(self) -> None:
        line = self._connect()
        while True:
            job = await self._unsent_logs.get()
            if job.has_ended:
                continue
            data = job.unsent_log()
            answer = data and await line.put(f"/agent/v1/log/{job.key}?offset={job.log_sent}", data)
            if answer:
                self._totals.log_bytes += answer["size"] - job.log_sent
                job.log_sent = answer["size"]
            self._send_next_line(job, answer["pause_s"] if answer else 0)

    def _send_next_line(self, job: SimulatedJob, pause_s: float = 0) -> None:
        if job.print_interval_s:
            delay_s = max(job.print_interval_s, pause_s)
            asyncio.get_running_loop().call_later(delay_s, self._unsent_logs.put_nowait, job)

    def _heartbeat(self) -> Json:
        running = [job for job in self.jobs.values() if job.began_at and not job.has_ended]
        reading = {
            "cards": [self._card(index, running) for index in range(CARDS)],
            "cpu_percent": 100 * self._rng.random(),
        }
        usage = [job.usage(self._rng) for job in running]
        said = {"facts": self._facts, "reading": reading, "usage": usage}
        return self._sender | said | {"clock": time.time()}

    def _card(self, index: int, running: list[SimulatedJob]) -> Json:
        jobs = [job for job in running if index in job.claim["gpu_indices"]]
        return {
            "uuid": f"GPU-{self._host}-{index}",
            "index": index,
            "model": f"Simulated {self._size_gb}G",
            "total_gb": self._size_gb,
            "used_gb": sum(job.vram_gb for job in jobs),
            "utilization": self._rng.randint(50, 100) if jobs else 0,
            "temperature_c": self._rng.randint(40, 80),
            "processes": [{"pid": 1, "attempt": job.key, "vram_gb": job.vram_gb} for job in jobs],
        }

    def _report(self) -> Json:
        next_end = min((job.ends_at for job in self.jobs.values()), default=float("inf"))
        answers, self._answers = self._answers, []
        return self._sender | {
            "serial": next(self._serials),
            "attempts": [job.report() for job in self.jobs.values()],
            "wait_s": max(0, min(_LONGEST_POLL_S, next_end - time.monotonic())),
            "probe_results": answers,
            "signal_results": [],
            "ignoring": [],
        }

    def _obey(self, orders: Json) -> None:
        for order in orders["start"]:
            job = self.jobs[order["key"]] = SimulatedJob(order["key"], order["claim"], self._run_s)
            if order["group"] is None:
                self._start(job)
            else:
                job.rank = order["group"]["rank"]
        for job in filter(None, map(self.jobs.get, orders["launch"])):
            self._totals.multi_node_starts += job.rank == 0
            self._start(job)
        for order in orders["stop"]:
            job = self.jobs.setdefault(order["key"], SimulatedJob(order["key"], _NO_CLAIM))
            self._totals.preemptions += order["reason"] == "preempted"
            job.end(stopped=True)
        for key, size in orders["resend"].items():
            self.jobs[key].log_sent = size
        for key in orders["forget"]:
            self.jobs.pop(key, None)
        found = {"folder_found": True, "program_found": True}
        self._answers = [
            {"id": probe["id"]} | ({"port": 29400} if probe["listen"] else found)
            for probe in orders["probes"]
        ]

    def _start(self, job: SimulatedJob) -> None:
        job.start()
        self._send_next_line(job)


def _point_count(usage: Json) -> int:
    metrics = usage.get("metrics")
    return sum(len(series["points"]) for series in metrics["series"].values()) if metrics else 0
