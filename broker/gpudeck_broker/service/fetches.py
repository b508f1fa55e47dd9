"""Relays a job's files from its agent to the client that asked, without storing them."""

import asyncio
import os
import time
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, field

from gpudeck.errors import Refused
from gpudeck.wire.agent import Fetch
from gpudeck_broker.service.bells import Bells

_PATIENCE_S = 45
_RESEND_AFTER_S = 1


@dataclass(eq=False)
class _Relay:
    host: str
    order: Fetch
    chunks: asyncio.Queue[bytes | Refused] = field(default_factory=lambda: asyncio.Queue(8))
    """An empty chunk is the end."""
    send_at: float = 0
    answered: bool = False


class Fetches:
    def __init__(self, bells: Bells) -> None:
        self._bells = bells
        self._relays: dict[str, _Relay] = {}

    async def open(
        self, host: str, job_key: str, path: str | None, *, checkpoint: bool
    ) -> AsyncIterator[bytes]:
        """Waits for the first chunk, so that a refusal is still a plain error."""
        order = Fetch(id=os.urandom(12).hex(), job_key=job_key, path=path, checkpoint=checkpoint)
        relay = _Relay(host, order)
        self._relays[relay.order.id] = relay
        self._bells.ring(("host", host))
        try:
            return self._rest(relay, await _next_chunk(relay))
        except BaseException:
            self._close(relay)
            raise

    def take(self, host: str) -> list[Fetch]:
        """Those to send now. One whose order may have been lost is sent again."""
        now = time.monotonic()
        awaited = (r for r in self._relays.values() if r.host == host and not r.answered)
        due = [relay for relay in awaited if relay.send_at <= now]
        for relay in due:
            relay.send_at = now + _RESEND_AFTER_S
        return [relay.order for relay in due]

    def host_of(self, fetch_id: str) -> str:
        return self._find(fetch_id).host

    async def deliver(self, fetch_id: str, body: AsyncIterable[bytes], error: str | None) -> None:
        relay = self._find(fetch_id)
        if relay.answered:
            return
        relay.answered = True
        try:
            async for chunk in body:
                if chunk:
                    await self._put(relay, chunk)
        except Exception:
            error = f"{relay.host} broke off while it sent the files; try again."
            raise
        finally:
            if fetch_id in self._relays:
                await self._put(relay, Refused(error, 404) if error else b"")

    async def _put(self, relay: _Relay, chunk: bytes | Refused) -> None:
        self._find(relay.order.id)
        try:
            await asyncio.wait_for(relay.chunks.put(chunk), _PATIENCE_S)
        except TimeoutError:
            self._close(relay)

    async def _rest(self, relay: _Relay, chunk: bytes) -> AsyncIterator[bytes]:
        try:
            while chunk:
                yield chunk
                chunk = await _next_chunk(relay)
        finally:
            self._close(relay)

    def _find(self, fetch_id: str) -> _Relay:
        if fetch_id not in self._relays:
            raise Refused("Nobody is waiting for these files any more.", 404)
        return self._relays[fetch_id]

    def _close(self, relay: _Relay) -> None:
        self._relays.pop(relay.order.id, None)
        while not relay.chunks.empty():
            relay.chunks.get_nowait()


async def _next_chunk(relay: _Relay) -> bytes:
    try:
        chunk = await asyncio.wait_for(relay.chunks.get(), _PATIENCE_S)
    except TimeoutError:
        raise Refused(f"{relay.host} did not send the files in time; try again.", 409) from None
    if isinstance(chunk, Refused):
        raise chunk
    return chunk
