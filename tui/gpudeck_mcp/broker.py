"""The client, with the one request that only the MCP server makes."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from gpudeck.client.asynchronous import AsyncClient
from gpudeck.client.calls import POLL_S, Call, one
from gpudeck.client.methods import TIMEOUT_S
from gpudeck.connection import Connection
from gpudeck.models.job import ArrayStatus, Job, Output

T = TypeVar("T")

_CLOSE_ENOUGH_S = 0.05

LAST_LINES = 20


class JobWithOutput(Job):
    output: Output | None = None


class Broker(AsyncClient):
    def __init__(self, connection: Connection) -> None:
        self._attach(connection, TIMEOUT_S)

    async def job_within(self, job_id: int, wait_s: float) -> JobWithOutput:
        """The job as soon as it ends, with its last lines, or as it is after `wait_s`."""

        def ask(poll_s: float) -> Awaitable[JobWithOutput]:
            params = {"lines": LAST_LINES, "wait_s": poll_s or None}
            path = f"/jobs/{job_id}"
            return self._send(Call("GET", path, one(JobWithOutput), params, wait_s=poll_s))

        return await _poll(ask, lambda job: job.state.is_final, wait_s)

    async def array_within(self, array_id: int, wait_s: float) -> ArrayStatus:
        return await _poll(
            lambda poll_s: self.array(array_id, wait_s=poll_s), lambda array: array.is_final, wait_s
        )


async def _poll(
    ask: Callable[[float], Awaitable[T]], has_ended: Callable[[T], bool], wait_s: float
) -> T:
    deadline = time.monotonic() + wait_s
    while True:
        left_s = max(0, deadline - time.monotonic())
        found = await ask(min(POLL_S, left_s))
        if has_ended(found) or time.monotonic() >= deadline - _CLOSE_ENOUGH_S:
            return found
