"""Runs a fleet's simulated agents, and viewers of the live stream, in one event loop."""

import asyncio
import random
from contextlib import suppress
from functools import partial

import uvloop

from load_generator.agents import SimulatedAgent, Totals
from load_generator.connection import RawConnection


async def _read_past(reader: asyncio.StreamReader, mark: bytes) -> None:
    seen = b""
    while mark not in seen:
        more = await reader.read(2**20)
        if not more:
            raise EOFError
        seen = seen[-len(mark) :] + more


async def _follow_stream(line: RawConnection, rng: random.Random, totals: Totals) -> None:
    while True:
        with suppress(OSError, EOFError):
            reader = await line.send("GET", "/stream")
            await _read_past(reader, b'"loading":false')
            totals.snapshots += 1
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


def simulate(
    port: int, token: str, hosts: int, viewers: int, queued_ids: range, totals: Totals
) -> None:
    """Run the agents and viewers until this process is killed."""
    connect, rng = partial(RawConnection, port, token), random.Random(0)

    async def run() -> None:
        await asyncio.gather(
            *(SimulatedAgent(number, connect, totals).run() for number in range(hosts)),
            *(_follow_stream(connect(), rng, totals) for _ in range(viewers)),
            *(_poll_etas(connect(), queued_ids, rng) for _ in range(viewers)),
        )

    uvloop.run(run())
