"""Staying with jobs until they end, through outages."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from gpudeck.client.blocking import Client
from gpudeck.client.calls import POLL_S, LogCursor
from gpudeck.errors import Unreachable
from gpudeck.models.job import Job, LogChunk
from gpudeck_cli.show.jobs import ending
from gpudeck_cli.terminal import say

T = TypeVar("T")

_RETRY_S = 0.25
# A job that starts within this time gives no cause to say what it waits for.
_QUIET_WAIT_S = 1.5


def outlast(ask: Callable[[], T]) -> T:
    lost = False
    while True:
        try:
            answer = ask()
        except Unreachable as outage:
            if not lost:
                say(f"{outage} Jobs go on; trying again.", "yellow")
            lost = True
            time.sleep(_RETRY_S)
        else:
            if lost:
                say("The broker is back.", "dim")
            return answer


@contextmanager
def detachable(name: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if sys.stderr.isatty():
            say("")
        say(f"Detached, and nothing was stopped; `gpudeck cancel {name}` does that.")
        raise


def run_through(client: Client, job_ids: Sequence[int]) -> int:
    """Copies each job's whole output in turn. Returns the code of the first that ended badly."""
    follower, code = Follower(client), 0
    for job_id in job_ids:
        follower.copy(LogCursor(job_id, 0, 0))
        job = finished(client, job_id)
        if job.wait_code:
            say(ending(job), "red")
        code = code or job.wait_code
    return code


def finished(client: Client, job_id: int) -> Job:
    while not (job := outlast(lambda: client.job(job_id, wait_s=POLL_S))).state.is_final:
        pass
    return job


class Follower:
    """Copies logs to standard output byte for byte, and comments on standard error."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._said: set[str] = set()

    def copy(self, cursor: LogCursor, *, one_attempt: bool = False) -> None:
        wait_s = _QUIET_WAIT_S
        while not cursor.done:
            due = time.monotonic() + wait_s / 2
            chunk = self._read(cursor, wait_s)
            write_bytes(cursor.advance(chunk))
            if cursor.attempt != chunk.attempt:
                if one_attempt:
                    return
                say(f"Job {cursor.job_id} runs again, as attempt {cursor.attempt}.", "yellow")
            elif not (chunk.data or cursor.done) and time.monotonic() > due:
                self._explain_silence(cursor.job_id)
            wait_s = POLL_S

    def _read(self, cursor: LogCursor, wait_s: float) -> LogChunk:
        waits = iter([wait_s])  # after an outage, ask without waiting, to say at once that it ended
        return outlast(
            lambda: self._client.read_log(
                cursor.job_id, attempt=cursor.attempt, offset=cursor.offset, wait_s=next(waits, 0)
            )
        )

    def _explain_silence(self, job_id: int) -> None:
        """Each cause is said once, though its figures change and an array's members share it."""
        job = outlast(lambda: self._client.job(job_id))
        if job.unreachable:
            cause, text = "silent", f"{job.worker} is silent; job {job_id} may well be running."
        elif job.wait_reason:
            cause = "held" if job.held else job.state.value
            text = f"Job {job_id} waits: {job.wait_reason.rstrip('.')}."
        else:
            return
        if cause not in self._said:
            self._said.add(cause)
            say(text, "yellow" if job.unreachable else "dim")


def write_bytes(data: bytes) -> None:
    sys.stdout.flush()
    rest = memoryview(data)
    while rest:  # with PYTHONUNBUFFERED the stream is raw, and may take only a part
        rest = rest[sys.stdout.buffer.write(rest) or 0 :]
    sys.stdout.buffer.flush()
