"""The MCP server's client of the broker, which adds waits with a time limit."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from gpudeck.client.asynchronous import AsyncClient
from gpudeck.client.calls import POLL_S, Call, one
from gpudeck.client.methods import TIMEOUT_S
from gpudeck.connection import Connection
from gpudeck.models.job import ArrayStatus, Job, Output

T = TypeVar("T")

_DEADLINE_SLACK_S = 0.05
_LAST_LINES = 20


class JobWithOutput(Job):
    """A job with the last lines of its output, which the broker adds once the job has ended."""

    output: Output | None = None


class McpBrokerClient(AsyncClient):
    """The asynchronous client, with the requests that only the MCP server makes."""

    def __init__(self, connection: Connection) -> None:
        self._attach(connection, TIMEOUT_S)

    async def wait_for_job(self, job_id: int, wait_s: float) -> JobWithOutput:
        """Return the job with its last lines as soon as it ends, or as it is after `wait_s`."""

        def fetch(poll_s: float) -> Awaitable[JobWithOutput]:
            params = {"lines": _LAST_LINES, "wait_s": poll_s or None}
            path = f"/jobs/{job_id}"
            return self._send(Call("GET", path, one(JobWithOutput), params, wait_s=poll_s))

        return await _poll(fetch, lambda job: job.state.is_final, wait_s)

    async def wait_for_array(self, array_id: int, wait_s: float) -> ArrayStatus:
        """Return the array as soon as all its members have ended, or as it is after `wait_s`."""
        return await _poll(
            lambda poll_s: self.array(array_id, wait_s=poll_s), lambda array: array.is_final, wait_s
        )


async def _poll(
    fetch: Callable[[float], Awaitable[T]], has_ended: Callable[[T], bool], wait_s: float
) -> T:
    """Repeat a long poll until its result has ended or `wait_s` has passed."""
    deadline = time.monotonic() + wait_s
    while True:
        left_s = max(0, deadline - time.monotonic())
        found = await fetch(min(POLL_S, left_s))
        if has_ended(found) or time.monotonic() >= deadline - _DEADLINE_SLACK_S:
            return found
