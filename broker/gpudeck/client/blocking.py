"""The client for scripts."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self, TypeVar

import httpx

from gpudeck.client import calls
from gpudeck.client.calls import POLL_S, Call, LogCursor
from gpudeck.client.methods import TIMEOUT_S, BaseClient
from gpudeck.client.transport import RETRY_PAUSE_S, RetryPolicy
from gpudeck.connection import Connection
from gpudeck.errors import Unreachable
from gpudeck.models.job import ArrayStatus, Job, JobSubmitted
from gpudeck.models.request import JobRequest

T = TypeVar("T")
JOBS_PER_PAGE = 2000
OnOutage = Callable[[Unreachable], object] | None


class Client(BaseClient):
    """A blocking client of the broker's API.

    With no arguments, the client finds the broker and the token as the `gpudeck` command does.
    """

    def _open_http(self) -> None:
        self._http = httpx.Client(**self._transport.http_options(httpx.HTTPTransport))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def wait(
        self, job_id: int, *, timeout_s: float | None = None, on_outage: OnOutage = None
    ) -> Job:
        """Wait until a job has ended, and return the job.

        The wait outlasts outages, and calls `on_outage` once for each. It raises `TimeoutError`
        after `timeout_s`.
        """
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while True:
            wait_s = max(0, min(POLL_S, deadline - time.monotonic()))
            job = self._send_through_outages(calls.job(job_id, wait_s=wait_s), on_outage, deadline)
            if job.state.is_final:
                return job
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {job_id} is still {job.state}.")

    def wait_array(self, array_id: int, *, on_outage: OnOutage = None) -> ArrayStatus:
        """Wait until every member of an array has ended, and return its tally."""
        call = calls.array(array_id, wait_s=POLL_S)
        while not (status := self._send_through_outages(call, on_outage)).is_final:
            pass
        return status

    def follow(
        self,
        job_id: int,
        *,
        attempt: int | None = None,
        offset: int = 0,
        rank: int = 0,
        on_outage: OnOutage = None,
    ) -> Iterator[bytes]:
        """Yield each byte of a job's log once, through outages and later attempts, to its end."""
        cursor = LogCursor(job_id, attempt, offset, rank=rank)
        while not cursor.done:
            if data := cursor.advance(self._send_through_outages(cursor.next_call(), on_outage)):
                yield data

    def fetch(
        self, job_id: int, path: str | None = None, *, checkpoint: bool = False, rank: int = 0
    ) -> Iterator[bytes]:
        """Stream a tar of the job's private or checkpoint folder, or of `path` in that folder."""
        call = calls.files(job_id, path, checkpoint=checkpoint, rank=rank)
        response = self._open(call, stream=True)
        try:
            yield from response.iter_bytes()
        except httpx.HTTPError as error:
            raise self._transport.explain(error) from None
        finally:
            response.close()

    def read_file(
        self, job_id: int, path: str | os.PathLike[str], *, checkpoint: bool = False, rank: int = 0
    ) -> bytes:
        """Return the content of one file in the job's private or checkpoint folder."""
        from gpudeck.client.files import only_file

        chunks = self.fetch(job_id, os.fspath(path), checkpoint=checkpoint, rank=rank)
        return only_file(b"".join(chunks), os.fspath(path))

    def snapshot(self, folder: str | os.PathLike[str] = ".") -> dict[str, Any]:
        """Upload a folder, and return the fields that make a `JobRequest` run in a copy of it.

        In a git work tree, this sends all that git tracks or does not ignore, as `--snapshot` does.
        """
        from gpudeck.client.files import send_folder

        return send_folder(self, folder)

    def _send(self, call: Call[T]) -> T:
        return call.answer(self._open(call))

    def _send_through_outages(
        self, call: Call[T], on_outage: OnOutage, deadline: float = float("inf")
    ) -> T:
        """Send a call again and again until a broker answers it."""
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
        """Send a call, with retries and failover, and return the successful response."""
        transport, retries = self._transport, RetryPolicy(self._transport, call)
        while True:
            url, sent = transport.url, False
            try:
                if transport.needs_probe:
                    transport.check(self._http.send(transport.probe()))
                sent = True
                response = self._http.send(transport.request(call), stream=stream)
                if not response.is_success:
                    response.read()
                transport.check(response)
                return response
            except transport.failures as error:
                retries.failed(url, error, sent=sent)
            time.sleep(RETRY_PAUSE_S)


def client_of(connection: Connection, *, timeout_s: float = TIMEOUT_S) -> Client:
    """Make a client from a connection that one of gpudeck's own parts has already found.

    This is a function because a constructor argument would be public API.
    """
    client = Client.__new__(Client)
    client._attach(connection, timeout_s)
    return client


def submit_for_id(client: Client, request: JobRequest) -> JobSubmitted:
    """Queue one job as `Client.submit` does, but read only its id and warning from the answer.

    A process that ends after one submit is thus spared building the validator of `Job`.
    """
    call: Call[Any] = calls.submit(request)
    reading_less: Call[JobSubmitted] = replace(call, read=calls.one(JobSubmitted))
    return client._send(reading_less)


def newest_first(client: Client, page_size: int = JOBS_PER_PAGE, **filters: Any) -> Iterator[Job]:
    """Yield the jobs that match `filters`, newest first.

    Pages are fetched by id and not by offset, so a job submitted meanwhile makes none show twice.
    """
    while True:
        page = client.jobs(limit=page_size, **filters).jobs
        yield from page
        if len(page) < page_size:
            return
        filters["before_id"] = page[-1].id
