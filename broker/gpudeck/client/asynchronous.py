"""The client for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Self, TypeVar

import httpx

from gpudeck.client import calls
from gpudeck.client.blocking import client_of
from gpudeck.client.calls import POLL_S, Call, LogCursor, nothing
from gpudeck.client.methods import BaseClient
from gpudeck.client.transport import RETRY_PAUSE_S, RetryPolicy
from gpudeck.connection import Connection
from gpudeck.errors import Unreachable
from gpudeck.models.job import ArrayStatus, Job
from gpudeck.models.stream import KEEPALIVE_S, Update

T = TypeVar("T")


class AsyncClient(BaseClient):
    """An asyncio client of the broker's API, with the methods of `Client`."""

    def _open_http(self) -> None:
        self._http = httpx.AsyncClient(**self._transport.http_options(httpx.AsyncHTTPTransport))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def wait(self, job_id: int) -> Job:
        """Wait until a job has ended, through outages. Bound the wait with `asyncio.timeout`."""
        call = calls.job(job_id, wait_s=POLL_S)
        while not (job := await self._send_through_outages(call)).state.is_final:
            pass
        return job

    async def wait_array(self, array_id: int) -> ArrayStatus:
        """Wait until every member of an array has ended, and return its tally."""
        call = calls.array(array_id, wait_s=POLL_S)
        while not (status := await self._send_through_outages(call)).is_final:
            pass
        return status

    async def follow(
        self, job_id: int, *, attempt: int | None = None, offset: int = 0, rank: int = 0
    ) -> AsyncGenerator[bytes]:
        """Yield each byte of a job's log once, through outages and later attempts, to its end."""
        cursor = LogCursor(job_id, attempt, offset, rank=rank)
        while not cursor.done:
            if data := cursor.advance(await self._send_through_outages(cursor.next_call())):
                yield data

    def fetch(
        self, job_id: int, path: str | None = None, *, checkpoint: bool = False, rank: int = 0
    ) -> AsyncGenerator[bytes]:
        """Stream a tar of the job's private or checkpoint folder, or of `path` in that folder."""
        return self._stream(calls.files(job_id, path, checkpoint=checkpoint, rank=rank))

    async def read_file(
        self, job_id: int, path: str | os.PathLike[str], *, checkpoint: bool = False, rank: int = 0
    ) -> bytes:
        """Return the content of one file in the job's private or checkpoint folder."""
        from gpudeck.client.files import only_file

        chunks = self.fetch(job_id, os.fspath(path), checkpoint=checkpoint, rank=rank)
        return only_file(b"".join([chunk async for chunk in chunks]), os.fspath(path))

    async def snapshot(self, folder: str | os.PathLike[str] = ".") -> dict[str, Any]:
        """Upload a folder, and return the fields that make a `JobRequest` run in a copy of it.

        In a git work tree, this sends all that git tracks or does not ignore, as `--snapshot` does.
        """

        def send() -> dict[str, Any]:
            with client_of(
                self._transport.connection, timeout_s=self._transport.timeout_s
            ) as client:
                return client.snapshot(folder)

        return await asyncio.to_thread(send)

    async def updates(self) -> AsyncGenerator[Update]:
        """Yield the live stream's updates. After `Unreachable`, a new call starts afresh."""
        silence_s = 4 * KEEPALIVE_S - self._transport.timeout_s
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
        url = self._transport.url
        try:
            async for data in response.aiter_bytes():
                yield data
        except httpx.HTTPError:
            self._transport.fail_over(url)
            raise Unreachable(f"The connection to the broker at {url} broke.") from None
        finally:
            await response.aclose()

    async def _send_through_outages(self, call: Call[T]) -> T:
        """Send a call again and again until a broker answers it."""
        while True:
            try:
                return await self._send(call)
            except Unreachable:
                await asyncio.sleep(RETRY_PAUSE_S)

    async def _open(self, call: Call[Any], *, stream: bool = False) -> httpx.Response:
        """Send a call, with retries and failover, and return the successful response."""
        transport, retries = self._transport, RetryPolicy(self._transport, call)
        while True:
            url, sent = transport.url, False
            try:
                if transport.needs_probe:
                    transport.check(await self._http.send(transport.probe()))
                sent = True
                response = await self._http.send(transport.request(call), stream=stream)
                if not response.is_success:
                    await response.aread()
                transport.check(response)
                return response
            except transport.failures as error:
                retries.failed(url, error, sent=sent)
            await asyncio.sleep(RETRY_PAUSE_S)


def connection_of(client: AsyncClient) -> Connection:
    """Return a client's connection. This is a function because a method would be public API."""
    return client._transport.connection
