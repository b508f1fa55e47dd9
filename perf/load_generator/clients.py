"""Simulated agents that speak the real protocol and run nothing, and viewers of the live stream."""

import asyncio
import random
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import uvloop

from gpudeck import __version__
from load_generator import workload


class RawConnection:
    """The least HTTP client, so that one core can simulate hundreds of agents."""

    def __init__(self, port: int, token: str) -> None:
        self._port, self._token = port, token
        self._ends: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, method: str, path: str, body: bytes = b"") -> asyncio.StreamReader:
        """Write a request, and return the stream that its answer will come on."""
        self._ends = self._ends or await asyncio.open_connection(
            "127.0.0.1", self._port, limit=2**22
        )
        head = (
            f"{method} {path} HTTP/1.1\r\nHost: broker\r\nAuthorization: Bearer {self._token}\r\n"
        )
        self._ends[1].write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return self._ends[0]

    async def get(self, path: str) -> Any:
        return await self._ask("GET", path, b"")

    async def post(self, path: str, body: object) -> Any:
        return await self._ask("POST", path, msgspec.json.encode(body))

    async def _ask(self, method: str, path: str, body: bytes) -> Any:
        """Return a request's answer, or None if there was none or the broker refused."""
        try:
            reader = await self.send(method, path, body)
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head)
            answer = await reader.readexactly(int(length[1]) if length else 0)
        except (OSError, EOFError):
            self.close()
            return None
        return msgspec.json.decode(answer) if head.startswith(b"HTTP/1.1 200") else None

    def close(self) -> None:
        if self._ends:
            self._ends[1].close()
        self._ends = None


Json = dict[str, Any]

_LONGEST_POLL_S = 25


@dataclass
class _Run:
    """An attempt that a simulated agent pretends to run."""

    claim: Json
    began: float
    ends: float
    stopped: bool = False


class SimulatedAgent:
    """A host of eight cards, whose jobs end after a random time."""

    def __init__(self, number: int, port: int, token: str) -> None:
        self._rng = random.Random(number)
        self._host, self._size_gb = workload.host_name(number), (24, 48, 80)[number % 3]
        self._sender = {"host": self._host, "agent_id": self._host, "instance": "1"}
        self._facts = {"version": __version__, "arch": "x86_64", "os": "linux", "simulated": True}
        self._size = {"cpus": 64, "ram_gb": 512, "tags": ["fast"] if number % 4 == 0 else []}
        self._heartbeats, self._poller = RawConnection(port, token), RawConnection(port, token)
        self._runs: dict[str, _Run] = {}
        self._answers: list[Json] = []

    async def beat(self) -> None:
        """Send heartbeats for ever."""
        await asyncio.sleep(self._rng.uniform(0, 3))
        while True:
            welcome = await self._heartbeats.post("/agent/v1/heartbeat", self._heartbeat())
            await asyncio.sleep(welcome["heartbeat_s"] if welcome else 1)

    async def poll(self) -> None:
        """Report attempts and obey orders for ever."""
        await asyncio.sleep(3)
        for serial in range(10**9):
            orders = await self._poller.post("/agent/v1/next-job", self._report(serial))
            if orders:
                self._obey(orders)
            else:
                await asyncio.sleep(self._rng.uniform(0.2, 1))
                await self._poller.post("/agent/v1/heartbeat", self._heartbeat())

    def _heartbeat(self) -> Json:
        now, noise = time.monotonic(), self._rng.random
        usage = [
            {"key": key, "cpu_percent": 100 * noise(), "ram_gb": 4, "gpu_percent": 100 * noise()}
            | {"progress": min(1, (now - run.began) / (run.ends - run.began))}
            | {"remaining_s": max(0, run.ends - now)}
            for key, run in self._runs.items()
        ]
        reading = {
            "cards": [self._card(index) for index in range(8)],
            "cpu_percent": 100 * noise(),
        }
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
            "utilization": self._rng.randint(50, 100) if processes else 0,
            "temperature_c": self._rng.randint(40, 80),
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
            self._runs[order["key"]] = _Run(
                order["claim"], now, now + workload.random_run_s(self._rng)
            )
        for order in orders["stop"]:
            self._runs[order["key"]] = _Run({"vram_gb": 0, "gpu_indices": []}, now - 1, now, True)
        for key in orders["forget"]:
            self._runs.pop(key, None)
        found = {"folder_found": True, "program_found": True}
        self._answers = [{"id": probe["id"]} | found for probe in orders["probes"]]


async def _follow_stream(line: RawConnection, rng: random.Random) -> None:
    while True:
        with suppress(OSError):
            reader = await line.send("GET", "/stream")
            while await reader.read(2**20):
                pass
        line.close()
        await asyncio.sleep(rng.uniform(0.5, 2))


async def _poll_etas(line: RawConnection, ids: range, rng: random.Random) -> None:
    """Ask each second for the ETAs of one screenful of jobs, as a cockpit does."""
    while True:
        await asyncio.sleep(rng.uniform(0.5, 1.5))
        first = rng.choice(ids)
        await line.get(f"/outlooks?jobs={','.join(map(str, range(first, first + 40)))}")


def simulate(port: int, token: str, hosts: int, viewers: int, queued_ids: range) -> None:
    """Run the agents and viewers until this process is killed."""

    async def run() -> None:
        agents, rng = [SimulatedAgent(n, port, token) for n in range(hosts)], random.Random(0)
        await asyncio.gather(
            *(work for agent in agents for work in (agent.beat(), agent.poll())),
            *(_follow_stream(RawConnection(port, token), rng) for _ in range(viewers)),
            *(_poll_etas(RawConnection(port, token), queued_ids, rng) for _ in range(viewers)),
        )

    uvloop.run(run())
