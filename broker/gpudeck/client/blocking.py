"""The client for scripts."""

import time
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import httpx

from gpudeck.client import calls
from gpudeck.client.calls import POLL_S, Call, LogCursor, nothing
from gpudeck.client.methods import TIMEOUT_S, Methods
from gpudeck.client.transport import RETRY_PAUSE_S, Tries
from gpudeck.connection import Connection
from gpudeck.errors import Unreachable
from gpudeck.models.job import ArrayStatus, Job

T = TypeVar("T")
OnOutage = Callable[[Unreachable], object] | None


class Client(Methods):
    """With no arguments, it finds the broker and the token as the `gpudeck` command does."""

    def _open_http(self) -> None:
        self._http = httpx.Client(**self._link.http_options())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def wait(
        self, job_id: int, *, timeout_s: float | None = None, on_outage: OnOutage = None
    ) -> Job:
        """The job once it has ended. Outlasts outages; raises TimeoutError after `timeout_s`."""
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while True:
            wait_s = max(0, min(POLL_S, deadline - time.monotonic()))
            job = self._persist(calls.job(job_id, wait_s=wait_s), on_outage, deadline)
            if job.state.is_final:
                return job
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {job_id} is still {job.state}.")

    def wait_array(self, array_id: int, *, on_outage: OnOutage = None) -> ArrayStatus:
        call = calls.array(array_id, wait_s=POLL_S)
        while not (status := self._persist(call, on_outage)).is_final:
            pass
        return status

    def follow(
        self,
        job_id: int,
        *,
        attempt: int | None = None,
        offset: int = 0,
        on_outage: OnOutage = None,
    ) -> Iterator[bytes]:
        """Each byte of the log once, through outages and later attempts, until the job ends."""
        cursor = LogCursor(job_id, attempt, offset)
        while not cursor.done:
            if data := cursor.advance(self._persist(cursor.next_call(), on_outage)):
                yield data

    def fetch(
        self, job_id: int, path: str | None = None, *, checkpoint: bool = False
    ) -> Iterator[bytes]:
        """A tar of what the job wrote in its private or checkpoint folder, or of `path` there."""
        params = {"path": path, "checkpoint": checkpoint or None}
        call = Call("GET", f"/jobs/{job_id}/files", nothing, params, wait_s=60)
        response = self._open(call, stream=True)
        try:
            yield from response.iter_bytes()
        except httpx.HTTPError as error:
            raise self._link.explain(error) from None
        finally:
            response.close()

    def _send(self, call: Call[T]) -> T:
        return call.answer(self._open(call))

    def _persist(self, call: Call[T], on_outage: OnOutage, deadline: float = float("inf")) -> T:
        while True:
            try:
                return self._send(call)
            except Unreachable as outage:
                if time.monotonic() >= deadline:
                    raise
                if on_outage:
                    on_outage(outage)
                on_outage = None
                time.sleep(RETRY_PAUSE_S)

    def _open(self, call: Call[Any], *, stream: bool = False) -> httpx.Response:
        link, tries = self._link, Tries(self._link, call)
        while True:
            url, sent = link.url, False
            try:
                if link.needs_probe:
                    link.check(self._http.send(link.probe()))
                sent = True
                response = self._http.send(link.request(call), stream=stream)
                if not response.is_success:
                    response.read()
                link.check(response)
                return response
            except (httpx.HTTPError, Unreachable) as error:
                tries.failed(url, error, sent=sent)
            time.sleep(RETRY_PAUSE_S)


def client_of(connection: Connection, *, timeout_s: float = TIMEOUT_S) -> Client:
    """For gpudeck's own parts, which have found their broker; a method would be public API."""
    client = Client.__new__(Client)
    client._attach(connection, timeout_s)
    return client
