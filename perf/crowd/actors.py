"""Agents that speak the real protocol and run nothing, and viewers that drink the live stream."""

import asyncio
import random
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import uvloop

from crowd import mix
from crowd.line import Line
from gpudeck import __version__

Json = dict[str, Any]

_LONGEST_POLL_S = 25


@dataclass
class _Run:
    claim: Json
    began: float
    ends: float
    stopped: bool = False


class Agent:
    def __init__(self, number: int, port: int, token: str) -> None:
        self._dice = random.Random(number)
        self._host, self._size_gb = mix.host(number), (24, 48, 80)[number % 3]
        self._sender = {"host": self._host, "agent_id": self._host, "instance": "1"}
        self._facts = {"version": __version__, "arch": "x86_64", "os": "linux", "simulated": True}
        self._size = {"cpus": 64, "ram_gb": 512, "tags": ["fast"] if number % 4 == 0 else []}
        self._heart, self._poller = Line(port, token), Line(port, token)
        self._runs: dict[str, _Run] = {}
        self._answers: list[Json] = []

    async def beat(self) -> None:
        await asyncio.sleep(self._dice.uniform(0, 3))
        while True:
            welcome = await self._heart.post("/agent/v1/heartbeat", self._heartbeat())
            await asyncio.sleep(welcome["heartbeat_s"] if welcome else 1)

    async def poll(self) -> None:
        await asyncio.sleep(3)
        for serial in range(10**9):
            orders = await self._poller.post("/agent/v1/next-job", self._report(serial))
            if orders:
                self._obey(orders)
            else:
                await asyncio.sleep(self._dice.uniform(0.2, 1))
                await self._poller.post("/agent/v1/heartbeat", self._heartbeat())

    def _heartbeat(self) -> Json:
        now, noise = time.monotonic(), self._dice.random
        usage = [
            {"key": key, "cpu_percent": 100 * noise(), "ram_gb": 4, "gpu_percent": 100 * noise()}
            | {"progress": min(1, (now - run.began) / (run.ends - run.began))}
            | {"remaining_s": max(0, run.ends - now)}
            for key, run in self._runs.items()
        ]
        reading = {"cards": [self._card(index) for index in range(8)], "cpu_percent": 100 * noise()}
        said = {"facts": self._facts | self._size, "reading": reading, "usage": usage}
        return self._sender | said | {"clock": time.time()}

    def _card(self, index: int) -> Json:
        processes = [
            {"pid": 1, "attempt": key, "vram_gb": (run.claim["vram_gb"] or 20) * 0.8}
            for key, run in self._runs.items()
            if index in run.claim["gpu_indices"]
        ]
        return {
            "uuid": f"GPU-{self._host}-{index}",
            "index": index,
            "model": f"Simulated {self._size_gb}G",
            "total_gb": self._size_gb,
            "used_gb": sum(process["vram_gb"] for process in processes),
            "utilization": self._dice.randint(50, 100) if processes else 0,
            "temperature_c": self._dice.randint(40, 80),
            "processes": processes,
        }

    def _report(self, serial: int) -> Json:
        now = time.monotonic()
        attempts = [
            {"key": key, "claim": run.claim, "started_ago_s": now - run.began, "pid": 1}
            | {"end": {"exit_code": 0, "stopped": run.stopped} if run.ends <= now else None}
            for key, run in self._runs.items()
        ]
        next_end = min((run.ends for run in self._runs.values()), default=float("inf"))
        wait_s = max(0, min(_LONGEST_POLL_S, next_end - now))
        said = {"serial": serial, "attempts": attempts, "wait_s": wait_s}
        answers, self._answers = self._answers, []
        return self._sender | said | {"probe_results": answers}

    def _obey(self, orders: Json) -> None:
        now = time.monotonic()
        for order in orders["start"]:
            self._runs[order["key"]] = _Run(order["claim"], now, now + mix.run_s(self._dice))
        for order in orders["stop"]:
            self._runs[order["key"]] = _Run({"vram_gb": 0, "gpu_indices": []}, now - 1, now, True)
        for key in orders["forget"]:
            self._runs.pop(key, None)
        found = {"folder_found": True, "program_found": True}
        self._answers = [{"id": probe["id"]} | found for probe in orders["probes"]]


async def _view(line: Line, dice: random.Random) -> None:
    while True:
        with suppress(OSError):
            reader = await line.send("GET", "/stream")
            while await reader.read(2**20):
                pass
        line.close()
        await asyncio.sleep(dice.uniform(0.5, 2))


async def _glance(line: Line, ids: range, dice: random.Random) -> None:
    """A cockpit also asks each second for the ETAs of the rows that it shows."""
    while True:
        await asyncio.sleep(dice.uniform(0.5, 1.5))
        first = dice.choice(ids)
        await line.get(f"/outlooks?jobs={','.join(map(str, range(first, first + 40)))}")


def play(port: int, token: str, hosts: int, viewers: int, queued_ids: range) -> None:
    """Runs until its process is killed."""

    async def run() -> None:
        agents, dice = [Agent(n, port, token) for n in range(hosts)], random.Random(0)
        await asyncio.gather(
            *(work for agent in agents for work in (agent.beat(), agent.poll())),
            *(_view(Line(port, token), dice) for _ in range(viewers)),
            *(_glance(Line(port, token), queued_ids, dice) for _ in range(viewers)),
        )

    uvloop.run(run())
