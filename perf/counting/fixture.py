"""A real broker with four workers, 40 jobs and 128 events, on a clock that stands still.

Its maintenance does not run, so that nothing but the workload is counted. Twelve jobs stay queued
beside idle cards because their project's cap is 0; `sched_pass` lifts the cap.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from pathlib import Path
from typing import Any

import httpx
import mcp

from gpudeck.connection import Connection
from gpudeck.version import __version__
from gpudeck_broker.api.server import Server, listen
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.settings import Config
from gpudeck_broker.store import Database
from gpudeck_mcp.broker import McpBrokerClient
from gpudeck_mcp.main import build_server

CARDS_GB = {"big1": 24, "big2": 24, "small1": 8, "small2": 8}
COMMAND = {"cmd": ["python", "train.py"], "cwd": "/data/project"}
FAILED_JOB = 28

_TOKEN = "counts"
_CAPPED = "[projects.speech]\nmax_gpus = 0\n"


class Fixture:
    """The broker under test, with an HTTP client and an MCP client."""

    broker: Broker
    http: httpx.AsyncClient
    tools: mcp.Client

    def __init__(self, folder: Path) -> None:
        self.now = 1_900_000_000.0
        self.config_file = folder / "config.toml"
        self._serials = count()

    async def call(self, method: str, path: str, body: object = None) -> Any:
        return (await self.http.request(method, path, json=body)).raise_for_status().json()

    async def tool(self, name: str, **arguments: object) -> Any:
        result = await self.tools.call_tool(name, arguments)
        assert not result.is_error, result.content
        return result.structured_content

    async def heartbeat(self, host: str) -> None:
        facts = {"version": __version__, "arch": "x86_64", "os": "linux", "cpus": 8, "ram_gb": 64}
        card = {"uuid": host, "index": 0, "model": "card", "total_gb": CARDS_GB[host], "used_gb": 0}
        beat = {"clock": self.now, "facts": facts, "reading": {"cards": [card]}}
        await self.call("POST", "/agent/v1/heartbeat", _sender(host) | beat)

    async def report(self, host: str, **fields: object) -> Any:
        report = _sender(host) | {"serial": next(self._serials)} | fields
        return await self.call("POST", "/agent/v1/next-job", report)

    async def fill(self) -> None:
        """Register the workers, run 28 jobs to their end, and queue twelve more."""
        for host in CARDS_GB:
            await self.heartbeat(host)
        await asyncio.gather(
            self.call("POST", "/submit", COMMAND | {"dry_run": True}),
            *map(self._answer_probe, CARDS_GB),
        )
        for number in range(1, FAILED_JOB + 1):
            await self._run_job(number, exit_code=int(number >= FAILED_JOB - 1))
        for _ in range(12):
            await self.call("POST", "/submit", COMMAND | {"project": "speech", "gpus": 1})
        assert (self.broker.writer.next_saved_id, self.broker.writer.peek().next_event_id) == (
            41,
            129,
        )

    async def _answer_probe(self, host: str) -> None:
        [probe] = (await self.report(host, wait_s=30))["probes"]
        found = {"id": probe["id"], "folder_found": True, "program_found": True}
        await self.report(host, probe_results=[found])

    async def _run_job(self, number: int, exit_code: int) -> None:
        job = await self.call("POST", "/submit", COMMAND | {"project": "vision", "vram_gb": 6})
        [order] = (await self.report(job["worker"]))["start"]
        log = "".join(f"epoch {epoch} of job {number}\n" for epoch in range(50)).encode()
        await self.http.put(f"/agent/v1/log/{order['key']}?offset=0", content=log)
        self.now += 600 + number
        held = {"key": order["key"], "claim": order["claim"], "started_ago_s": 600 + number}
        end = {"exit_code": exit_code, "log_size": len(log)}
        await self.report(job["worker"], attempts=[held | {"end": end}])


@asynccontextmanager
async def fixture(folder: Path) -> AsyncIterator[Fixture]:
    """Start a fresh broker and fill it."""
    made = Fixture(folder)
    made.config_file.write_text(_CAPPED)
    database = Database(f"sqlite:///{folder}/gpudeck.db")
    made.broker = Broker(Config(made.config_file), database, folder, _TOKEN, lambda: made.now)
    async with AsyncExitStack() as held:
        url = await held.enter_async_context(_serving(made.broker))
        headers = {"Authorization": f"Bearer {_TOKEN}"}
        http = httpx.AsyncClient(base_url=url, headers=headers, verify=False, trust_env=False)
        made.http = await held.enter_async_context(http)
        for_tools = await held.enter_async_context(McpBrokerClient(Connection((url,), _TOKEN)))
        made.tools = await held.enter_async_context(mcp.Client(build_server(for_tools)))
        await made.tools.list_tools()
        await made.fill()
        yield made


@asynccontextmanager
async def _serving(broker: Broker) -> AsyncIterator[str]:
    await broker.leadership.start()
    listener, server = listen("127.0.0.1", 0), Server(broker)
    writing = asyncio.create_task(broker.writer.run())
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        await serving
        writing.cancel()
        broker.writer.close()


def _sender(host: str) -> dict[str, object]:
    return {"host": host, "agent_id": host, "instance": "1"}
