"""Joins a client's WebSocket to an agent's, as `gpudeck.models.tunnel` describes.

The broker decides who may enter which job, records that they did, and then only passes messages
on. It reads the next message once the last has been written, so a slow reader holds up the writer
at the far end and the broker's memory stays flat. Tunnels are not stored, and end with the broker.
"""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from gpudeck import limits
from gpudeck.errors import Refused, Unreachable
from gpudeck.models.access import Caller
from gpudeck.models.tunnel import KEEPALIVE_S, Frame, OpenTunnel, TunnelRequest
from gpudeck_broker.core.actions import why_order_is_not_accepted
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.errors import Conflict, NotFound
from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.core.workers import why_not_online
from gpudeck_broker.service.auth import check_host, check_owner
from gpudeck_broker.service.wakeups import Wakeups
from gpudeck_broker.service.writer import Writer

_AGENT_TIMEOUT_S = 15
_RESEND_S = 1
_TOKEN_CHECK_S = 0.5
# A browser opens many connections through one forward, which count as one use.
_SAME_FORWARD_S = 600


class Disconnected(Exception):
    """The other end of a WebSocket has gone."""


class Peer(Protocol):
    """An accepted WebSocket. `receive` and `send` raise Disconnected."""

    @property
    def caller(self) -> Caller: ...

    def is_token_valid(self) -> bool: ...

    async def receive(self) -> bytes: ...

    async def send(self, message: bytes) -> None: ...


@dataclass(eq=False)
class _Tunnel:
    """One tunnel, from the client's request until the client's handler is done."""

    order: OpenTunnel
    host: str
    job_id: int
    user: str
    agent: Peer | None = None
    send_at: float = 0
    closed: asyncio.Event = field(default_factory=asyncio.Event)


class Tunnels:
    """The open tunnels of this broker."""

    def __init__(self, writer: Writer, wakeups: Wakeups) -> None:
        self._writer = writer
        self._wakeups = wakeups
        self._open: dict[str, _Tunnel] = {}
        self._awaiting_agent: set[_Tunnel] = set()
        self._forwarded_at: dict[tuple[str, int, int], float] = {}
        self._used_jobs: set[int] = set()

    def take_used_jobs(self) -> set[int]:
        """Return the ids of the jobs that have had an open tunnel since the last call."""
        used = self._used_jobs
        self._used_jobs = {tunnel.job_id for tunnel in self._open.values()}
        return used

    async def serve_client(self, client: Peer, job: Job, request: TunnelRequest) -> None:
        """Connect a client to a job and relay until either side goes, or raise why not."""
        check_owner(client.caller, job)
        attempt = _attempt_to_enter(self._writer.peek(), job, request)
        with self._register(client.caller, attempt, request) as tunnel:
            agent = await self._wait_for_agent(tunnel)
            await self._record_use(client.caller, job, tunnel.host, request)
            checked = request.model_dump_json(exclude_defaults=True).encode()
            await _relay(client, agent, bytes([Frame.REQUEST]) + checked)

    async def serve_agent(self, agent: Peer, tunnel_id: str) -> None:
        """Hand an agent's WebSocket to the client that waits for it, until that client is done."""
        tunnel = self._open.get(tunnel_id)
        if not tunnel or tunnel.agent:
            raise NotFound("Nobody is waiting for this tunnel any more.")
        check_host(agent.caller, tunnel.host)
        tunnel.agent = agent
        self._awaiting_agent.discard(tunnel)
        self._wakeups.wake(tunnel)
        await tunnel.closed.wait()

    def take_due(self, host: str) -> list[OpenTunnel]:
        """Return the orders to send now. An order may be repeated: agents obey each id once."""
        now = time.monotonic()
        due = [each for each in self._awaiting_agent if each.host == host and each.send_at <= now]
        for tunnel in due:
            tunnel.send_at = now + _RESEND_S
        return [tunnel.order for tunnel in due]

    @contextmanager
    def _register(
        self, caller: Caller, attempt: Attempt, request: TunnelRequest
    ) -> Iterator[_Tunnel]:
        """Count an open tunnel against the limits."""
        self._check_limits(caller.name, attempt.task.host)
        order = OpenTunnel(
            id=os.urandom(12).hex(), key=attempt.key, attach=request.kind == "attach"
        )
        tunnel = _Tunnel(order, attempt.task.host, attempt.job.id, caller.name)
        self._open[order.id] = tunnel
        self._awaiting_agent.add(tunnel)
        self._used_jobs.add(tunnel.job_id)
        try:
            yield tunnel
        finally:
            del self._open[order.id]
            self._awaiting_agent.discard(tunnel)
            tunnel.closed.set()

    def _check_limits(self, user: str, host: str) -> None:
        """Refuse a tunnel that would be one too many for a person, a host or the broker."""
        tunnels = self._open.values()
        counts = [
            ("You have", sum(each.user == user for each in tunnels), limits.TUNNELS_PER_USER),
            (f"{host} has", sum(each.host == host for each in tunnels), limits.TUNNELS_PER_HOST),
            ("The broker has", len(tunnels), limits.TUNNELS),
        ]
        for subject, count, limit in counts:
            if count >= limit:
                raise Refused(f"{subject} {count:,} open tunnels, which is the limit.", 429)

    async def _wait_for_agent(self, tunnel: _Tunnel) -> Peer:
        deadline = time.monotonic() + _AGENT_TIMEOUT_S
        while not tunnel.agent:
            if time.monotonic() > deadline:
                raise Unreachable(f"{tunnel.host} did not open the tunnel; see its agent's log.")
            self._writer.peek()  # raises once this broker no longer leads
            self._wakeups.wake(("host", tunnel.host))
            await self._wakeups.wait(_RESEND_S, tunnel)
        return tunnel.agent

    async def _record_use(
        self, caller: Caller, job: Job, host: str, request: TunnelRequest
    ) -> None:
        """Store an event before anything reaches the job.

        Events are public, so the command is omitted.
        """
        if request.kind in ("ssh", "forward") and not (request.public_key or request.port):
            return  # a check of access, which is followed by the use itself
        payload: dict[str, Any] = {"kind": request.kind, "by": caller.name, "worker": host}
        if request.port:
            payload["port"] = request.port
            if self._continues_forward((caller.name, job.id, request.port)):
                return
        await self._writer.write(lambda cluster: cluster.emit("tunnel_opened", job, **payload))

    def _continues_forward(self, forward: tuple[str, int, int]) -> bool:
        """Note a forwarded connection, and return whether a like one was recorded lately."""
        now = time.monotonic()
        self._forwarded_at = {
            each: at for each, at in self._forwarded_at.items() if at > now - _SAME_FORWARD_S
        }
        is_known = forward in self._forwarded_at
        self._forwarded_at.setdefault(forward, now)
        return is_known


def _attempt_to_enter(cluster: Cluster, job: Job, request: TunnelRequest) -> Attempt:
    """Return the running attempt that a tunnel is for, or raise the reason for a refusal."""
    if job.state.is_final:
        raise Conflict(f"Job {job.id} has ended ({job.state}); see `gpudeck logs {job.id}`.")
    if not job.live:
        raise Conflict(f"Job {job.id} has not started; see `gpudeck why {job.id}`.")
    if request.kind == "attach" and not job.spec.request.tty:
        raise Conflict(
            f"Job {job.id} has no terminal, because it was not submitted with --tty; `gpudeck "
            f"exec {job.id}` opens a shell in the job."
        )
    ranks = job.live.ranks
    if request.rank >= len(ranks):
        raise NotFound(f"Job {job.id} has no rank {request.rank}; its last is {len(ranks) - 1}.")
    attempt = ranks[request.rank]
    worker = cluster.workers.get(attempt.task.host)
    if not worker or not attempt.is_live:
        raise Conflict(f"Rank {request.rank} of job {job.id} has ended.")
    refusal = why_not_online(worker)
    if refusal:
        raise Unreachable(refusal)
    if "tunnel" not in attempt.accepts:
        raise Conflict(
            f"Cannot connect to job {job.id}: {why_order_is_not_accepted(cluster, attempt)}."
        )
    if attempt.started_at is None:
        raise Conflict(f"Job {job.id} is just starting; try again in a moment.")
    return attempt


async def _relay(client: Peer, agent: Peer, request: bytes) -> None:
    """Pass messages both ways until the client goes. Raise if the tunnel ends for another cause."""

    async def copy(source: Peer, target: Peer) -> None:
        while True:
            message = await source.receive()
            if message:
                await target.send(message)

    async def keep_alive(peer: Peer) -> None:
        while True:
            await asyncio.sleep(KEEPALIVE_S)
            await peer.send(b"")

    async def check_tokens() -> None:
        while client.is_token_valid():
            if not agent.is_token_valid():
                raise Unreachable("The token of the job's agent was revoked.")
            await asyncio.sleep(_TOKEN_CHECK_S)
        raise Refused("The token was revoked, so its tunnels are closed.", 401)

    await agent.send(request)
    work = (copy(client, agent), copy(agent, client), keep_alive(client), keep_alive(agent))
    tasks = [asyncio.create_task(each) for each in (*work, check_tokens())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
