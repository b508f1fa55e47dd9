"""The client for asyncio."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Self, TypeVar

import httpx

from gpudeck.client import calls
from gpudeck.client.calls import POLL_S, Call, LogCursor, nothing
from gpudeck.client.methods import Methods
from gpudeck.client.transport import RETRY_PAUSE_S, Tries
from gpudeck.connection import Connection
from gpudeck.errors import Unreachable
from gpudeck.models.job import ArrayStatus, Job
from gpudeck.models.stream import KEEPALIVE_S, Update

T = TypeVar("T")


class AsyncClient(Methods):
    """Like `Client`, with each method awaited."""

    def _open_http(self) -> None:
        self._http = httpx.AsyncClient(**self._link.http_options())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def wait(self, job_id: int) -> Job:
        """The job once it has ended. Outlasts outages; bound it with `asyncio.timeout`."""
        call = calls.job(job_id, wait_s=POLL_S)
        while not (job := await self._persist(call)).state.is_final:
            pass
        return job

    async def wait_array(self, array_id: int) -> ArrayStatus:
        call = calls.array(array_id, wait_s=POLL_S)
        while not (status := await self._persist(call)).is_final:
            pass
        return status

    async def follow(
        self, job_id: int, *, attempt: int | None = None, offset: int = 0
    ) -> AsyncGenerator[bytes]:
        """Each byte of the log once, through outages and later attempts, until the job ends."""
        cursor = LogCursor(job_id, attempt, offset)
        while not cursor.done:
            if data := cursor.advance(await self._persist(cursor.next_call())):
                yield data

    def fetch(
        self, job_id: int, path: str | None = None, *, checkpoint: bool = False
    ) -> AsyncGenerator[bytes]:
        """A tar of what the job wrote in its private or checkpoint folder, or of `path` there."""
        params = {"path": path, "checkpoint": checkpoint or None}
        return self._stream(Call("GET", f"/jobs/{job_id}/files", nothing, params, wait_s=60))

    async def updates(self) -> AsyncGenerator[Update]:
        """The live stream. Raises `Unreachable` when it breaks; a new call starts afresh."""
        silence_s = 4 * KEEPALIVE_S - self._link.timeout_s
        pending, expected = bytearray(), 0
        async with aclosing(
            self._stream(Call("GET", "/stream", nothing, wait_s=silence_s))
        ) as body:
            async for data in body:
                pending += data
                while (end := pending.find(b"\n\n")) >= 0:
                    update = Update.model_validate_json(pending[len(b"data: ") : end])
                    del pending[: end + 2]
                    if update.seq != expected:
                        raise Unreachable("The live stream skipped an update.")
                    expected += 1
                    yield update
        raise Unreachable(f"The broker at {self.url} closed the live stream.")

    async def _send(self, call: Call[T]) -> T:
        return call.answer(await self._open(call))

    async def _stream(self, call: Call[None]) -> AsyncGenerator[bytes]:
        response = await self._open(call, stream=True)
        url = self._link.url
        try:
            async for data in response.aiter_bytes():
                yield data
        except httpx.HTTPError:
            self._link.move_on(url)
            raise Unreachable(f"The connection to the broker at {url} broke.") from None
        finally:
            await response.aclose()

    async def _persist(self, call: Call[T]) -> T:
        while True:
            try:
                return await self._send(call)
            except Unreachable:
                await asyncio.sleep(RETRY_PAUSE_S)

    async def _open(self, call: Call[Any], *, stream: bool = False) -> httpx.Response:
        link, tries = self._link, Tries(self._link, call)
        while True:
            url, sent = link.url, False
            try:
                if link.needs_probe:
                    link.check(await self._http.send(link.probe()))
                sent = True
                response = await self._http.send(link.request(call), stream=stream)
                if not response.is_success:
                    await response.aread()
                link.check(response)
                return response
            except (httpx.HTTPError, Unreachable) as error:
                tries.failed(url, error, sent=sent)
            await asyncio.sleep(RETRY_PAUSE_S)


def connection_of(client: AsyncClient) -> Connection:
    """For gpudeck's own parts; a method would be public API."""
    return client._link.connection
