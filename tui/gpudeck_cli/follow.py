"""Waits for jobs and streams their output, carrying on through outages of the broker."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from gpudeck.client.blocking import Client
from gpudeck.client.calls import POLL_S, LogCursor
from gpudeck.errors import Unreachable
from gpudeck.models.job import Job, LogChunk
from gpudeck_cli.output.jobs import end_message
from gpudeck_cli.output.values import format_time_until, waiting_message
from gpudeck_cli.terminal import print_note, write_bytes

T = TypeVar("T")
_RETRY_DELAY_S = 0.25
# A job that starts within this time gives no cause to say what it waits for.
_QUIET_WAIT_S = 1.5


def announce_and_follow(client: Client, refs: Sequence[str], job_ids: Sequence[int]) -> int:
    """Carry out --wait: copy each new job's whole output in turn, and return an exit code.

    Standard output is left to the jobs, so their `refs` are announced on standard error. The code
    is that of the first job that did not complete, or 0.
    """
    names = " ".join(refs)
    follower = LogFollower(client)
    code = 0
    with detachable(names):
        noun = "job " if names.isdigit() else ""
        print_note(f"Submitted {noun}{names}.", "dim")
        for job_id in job_ids:
            follower.copy(LogCursor(job_id, 0, 0))
            job = wait_for_job(client, job_id)
            if job.wait_code:
                print_note(end_message(job), "red")
            code = code or job.wait_code
    return code


def wait_for_job(client: Client, job_id: int) -> Job:
    """Return the job once it has ended."""
    while True:
        job = retry_until_reachable(lambda: client.job(job_id, wait_s=POLL_S))
        if job.state.is_final:
            return job


def wait_for_start(client: Client, job_id: int) -> Job:
    """Return the job once it runs or has ended, and meanwhile show its wait reason and ETA."""
    began_at = time.monotonic()
    shown = None
    while True:
        job = retry_until_reachable(lambda: client.job(job_id))
        if job.state == "running" or job.state.is_final:
            return job
        waited_s = time.monotonic() - began_at
        # The forecast moves all the time, so only its first coming is news.
        news = (job.wait_reason, job.eta_start_p50_s is None)
        if job.wait_reason and news != shown and waited_s > _QUIET_WAIT_S:
            shown = news
            start = format_time_until(job.eta_start_p50_s)
            forecast = f" Expected start: {start}." if start else ""
            print_note(waiting_message(f"Job {job_id} waits", job.wait_reason) + forecast, "dim")
        time.sleep(min(1, 0.02 + waited_s / 10))


def retry_until_reachable(request: Callable[[], T]) -> T:
    """Repeat `request` until the broker answers, and tell the user of an outage once."""
    was_down = False
    while True:
        try:
            answer = request()
        except Unreachable as outage:
            if not was_down:
                print_note(f"{outage} Jobs keep running; trying again.", "yellow")
            was_down = True
            time.sleep(_RETRY_DELAY_S)
        else:
            if was_down:
                print_note("The broker is back.", "dim")
            return answer


@contextmanager
def detachable(refs: str) -> Iterator[None]:
    """On Ctrl+C, tell the user that the jobs `refs` go on, and how to cancel them."""
    try:
        yield
    except KeyboardInterrupt:
        if sys.stderr.isatty():
            print_note("")
        print_note(f"Detached without stopping anything; to cancel, run `gpudeck cancel {refs}`.")
        raise


class LogFollower:
    """Copies logs to standard output byte for byte, and explains delays on standard error."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._reported_causes: set[str] = set()

    def copy(self, cursor: LogCursor, *, one_attempt: bool = False) -> None:
        """Copy a log from `cursor` until the job ends, or with `one_attempt` until that attempt
        does.
        """
        wait_s = _QUIET_WAIT_S
        while not cursor.done:
            idle_after = time.monotonic() + wait_s / 2
            chunk = self._read(cursor, wait_s)
            write_bytes(cursor.advance(chunk))
            if cursor.attempt != chunk.attempt:
                if one_attempt:
                    return
                print_note(
                    f"Job {cursor.job_id} runs again, as attempt {cursor.attempt}.", "yellow"
                )
            elif not (chunk.data or cursor.done) and time.monotonic() > idle_after:
                self._explain_silence(cursor.job_id)
            wait_s = POLL_S

    def _read(self, cursor: LogCursor, wait_s: float) -> LogChunk:
        """Long-poll for the next chunk of the log.

        A retry after an outage does not wait, so that the user hears at once that it is over.
        """
        waits = iter([wait_s])
        return retry_until_reachable(
            lambda: self._client.read_log(
                cursor.job_id,
                attempt=cursor.attempt,
                rank=cursor.rank,
                offset=cursor.offset,
                wait_s=next(waits, 0),
            )
        )

    def _explain_silence(self, job_id: int) -> None:
        """Say why no output is coming, if the job is waiting or its host is unreachable.

        Each cause is reported once, though its figures change and an array's members share it.
        """
        job = retry_until_reachable(lambda: self._client.job(job_id))
        if job.unreachable:
            cause = "silent"
            host = "One of its hosts" if job.nodes > 1 else job.worker
            text = f"{host} is not responding; job {job_id} may still be running."
        elif job.wait_reason:
            cause = "held" if job.held else job.state.value
            text = waiting_message(f"Job {job_id} waits", job.wait_reason)
        else:
            return
        if cause not in self._reported_causes:
            self._reported_causes.add(cause)
            print_note(text, "yellow" if job.unreachable else "dim")
