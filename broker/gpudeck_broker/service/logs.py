"""Receives attempts' logs from agents, and reads them for clients.

A log is a file that is written and read by byte offset. An agent can therefore send a part twice
without harm, and a reader can go on where it stopped.
"""

import asyncio
import base64
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gpudeck.ansi import last_lines
from gpudeck.errors import Refused, Unreachable
from gpudeck.limits import MIB
from gpudeck.models.agent import End
from gpudeck.models.job import LogChunk, Output
from gpudeck.models.state import State
from gpudeck.units import GIB
from gpudeck_broker.core.errors import NotFound
from gpudeck_broker.core.model import Attempt
from gpudeck_broker.service.log_pacing import LogPacer
from gpudeck_broker.service.records import Records
from gpudeck_broker.service.settings import Config
from gpudeck_broker.service.wakeups import Wakeups
from gpudeck_broker.store import LogFiles, StoreUnavailable

log = logging.getLogger(__name__)

IncompleteLogs = dict[str, int | None]
"""By attempt key, how many bytes of the log the broker has, or None if its disk failed."""

_MIN_FREE_BYTES = MIB
_MISSING = (
    "The job printed output, but its log is missing from the broker's logs folder; "
    "an admin can copy it there from a backup."
)
# A supervisor keeps to the cap, but for its notices of what it left out.
_ROOM_FOR_NOTICES = MIB
_CUT_NOTICE = b"\n[gpudeck: the rest is missing, as the log went over the broker's log_cap_gb]\n"
_PRUNED_NOTICE = "[gpudeck: this log was pruned, as it is older than the broker's keep_logs_s]\n"


@dataclass(frozen=True, slots=True)
class LogLocation:
    """Identifies one attempt's log, with the state of its job from before the log is read.

    Because the state is taken first, a log that is marked `complete` has all its bytes when read.
    """

    key: str | None
    """None if the attempt has not been made."""
    attempt: int
    complete: bool
    pruned: bool
    latest_attempt: int
    state: State
    had_output: bool = False
    """Whether the attempt has ended and printed something, so that its log should exist."""

    def is_missing(self, size: int) -> bool:
        """Whether a log of this size has been deleted, other than by retention."""
        return self.had_output and not size and not self.pruned


class _LogEnd(NamedTuple):
    """The last bytes of an attempt's log, from `offset` on."""

    key: str
    offset: int
    data: bytes

    @property
    def size(self) -> int:
        return self.offset + len(self.data)


class JobLogs:
    """Writes and reads the log files in threads, and watches the disk that holds them."""

    def __init__(self, files: LogFiles, records: Records, wakeups: Wakeups, config: Config) -> None:
        self.files = files
        self.pacer = LogPacer(wakeups)
        self.fault: str | None = None
        """Why logs cannot be written now. Submits are refused for as long as this is set."""
        self._config = config
        self._records = records
        self._wakeups = wakeups
        self._just_written: _LogEnd | None = None

    # Reading

    async def locate(self, job_id: int, number: int | None, rank: int = 0) -> LogLocation:
        """Find the log of a job's attempt; with no `number`, of the latest that has been made."""
        job = await self._records.job(job_id)
        # Copied now, since the job may move on during the next await.
        latest = job.attempt
        state = job.state
        if number is None:
            # A queued job already has the number of its next attempt.
            number = max(0, latest - 1) if state is State.QUEUED else latest
        attempt = await self._records.attempt(job, number, rank)
        return LogLocation(
            key=attempt.key if attempt else None,
            attempt=number,
            complete=number < latest or state.is_final,
            pruned=attempt.task.log_pruned if attempt else False,
            latest_attempt=latest,
            state=state,
            had_output=bool(attempt and attempt.finished_at and attempt.task.log_size),
        )

    async def read(self, location: LogLocation, offset: int, limit: int) -> LogChunk:
        """Return up to `limit` bytes of a log. A negative offset counts from the end."""
        chunk = await self._read(location, offset, limit)
        if location.is_missing(chunk.size):
            raise NotFound(_MISSING)
        return chunk

    async def _read(self, location: LogLocation, offset: int, limit: int) -> LogChunk:

        def read_file(key: str) -> tuple[int, int, bytes]:
            size = self.files.size(key)
            start = max(0, size + offset) if offset < 0 else offset
            length = min(limit, size - start)
            data = self.files.read(key, start, length) if length > 0 else b""
            return size, start, data

        if location.key:
            await self.pacer.catch_up(location.key)
        end = self._just_written
        if end and end.key == location.key and offset == end.offset and not location.complete:
            size, start, data = end.size, offset, end.data[:limit]
        elif location.key:
            size, start, data = await asyncio.to_thread(read_file, location.key)
        else:
            size, start, data = 0, max(0, offset), b""
        return LogChunk(
            data=data,
            offset=start,
            attempt=location.attempt,
            size=size,
            complete=location.complete,
            latest_attempt=location.latest_attempt,
            state=location.state,
            pruned=location.pruned,
        )

    async def wait_for_chunk(
        self, job_id: int, number: int | None, offset: int, limit: int, wait_s: float, rank: int = 0
    ) -> LogChunk:
        """Read a log as `read` does, but wait up to `wait_s` for new bytes or for its end."""
        deadline = time.monotonic() + wait_s
        while True:
            left_s = deadline - time.monotonic()
            with self._wakeups.subscribe(left_s, ("log", job_id), ("job", job_id)) as wakeup:
                location = await self.locate(job_id, number, rank)
                chunk = await self.read(location, offset, limit)
                if chunk.data or location.complete or left_s <= 0:
                    return chunk
                await wakeup

    async def tail(self, location: LogLocation, tail_bytes: int, lines: int | None) -> Output:
        """Return the end of a log as text: its last bytes, or `lines` as a terminal shows them."""
        chunk = await self._read(location, -tail_bytes, 0 if lines else tail_bytes)
        text = chunk.data.decode(errors="replace")
        truncated = len(chunk.data) < chunk.size
        if lines and location.key:
            read = partial(self.files.read, location.key)
            rendered, truncated = await asyncio.to_thread(last_lines, read, chunk.size, lines)
            text = "".join(f"{line}\n" for line in rendered)
        notice = f"[gpudeck: {_MISSING}]\n" if location.is_missing(chunk.size) else None
        return Output(
            tail=_PRUNED_NOTICE if location.pruned else notice or text,
            size_bytes=chunk.size,
            returned_bytes=len(text.encode() if lines else chunk.data),
            truncated=truncated,
            pruned=location.pruned,
            state=location.state,
        )

    # Writing

    async def append(self, attempt: Attempt, offset: int, data: bytes) -> int:
        """Write bytes at an offset, wake the log's followers, and return the log's size.

        The bytes stay in memory until the next write, so that the followers get them at once
        instead of each reading the file in a thread.
        """
        try:
            size = await asyncio.to_thread(self._write, attempt.key, offset, data)
        except StoreUnavailable as error:
            self._set_fault(str(error))
            raise
        end = _LogEnd(attempt.key, offset, data)
        is_stored = data and end.size == size <= self._max_bytes
        self._just_written = end if is_stored else None
        self._wakeups.wake(("log", attempt.job.id))
        return size

    async def finalize(self, ends: Mapping[str, End]) -> IncompleteLogs:
        """Complete and sync the logs of ended attempts, and return those that are not whole."""
        with_output = {key: end for key, end in ends.items() if end.log_size}
        if not with_output:
            return {}
        self._just_written = None

        def finalize_files() -> IncompleteLogs:
            incomplete: IncompleteLogs = {}
            for key, end in with_output.items():
                size = self._finalize_file(key, end)
                if size is None or size < end.log_size:
                    incomplete[key] = size
            return incomplete

        return await asyncio.to_thread(finalize_files)

    def check_writable(self) -> None:
        """Raise `Unreachable` with the cause if logs cannot be written now."""
        if self.fault:
            raise Unreachable(self.fault)

    async def check_free_space(self) -> None:
        """Set or clear `fault` according to the free space on the logs' disk."""
        try:
            free_bytes = await asyncio.to_thread(self.files.free_bytes)
        except StoreUnavailable as error:
            self._set_fault(str(error))
            return
        if free_bytes < _MIN_FREE_BYTES:
            self._set_fault(f"The disk under {self.files.folder} is full; free some space there.")
        else:
            self._set_fault(None)

    @property
    def _max_bytes(self) -> int:
        return int(self._config.broker.log_cap_gb * GIB) + _ROOM_FOR_NOTICES

    def _write(self, key: str, offset: int, data: bytes) -> int:
        """Store the bytes that lie within the cap, and return where the agent should go on.

        Bytes past the cap are acknowledged and dropped. An agent would send refused bytes for
        ever, and its job's end would wait for them.
        """
        max_bytes = self._max_bytes
        size = self.files.write(key, offset, data[: max(0, max_bytes - offset)])
        return size if size < max_bytes else max(size, offset + len(data))

    def _mark_if_cut(self, key: str, sent_bytes: int) -> None:
        """End a log whose last bytes were dropped with a line that says so, once."""
        if sent_bytes > self._max_bytes:
            size = self.files.size(key)
            ending = self.files.read(key, size - len(_CUT_NOTICE), len(_CUT_NOTICE))
            if size < sent_bytes and ending != _CUT_NOTICE:
                self.files.write(key, size, _CUT_NOTICE)

    def _finalize_file(self, key: str, end: End) -> int | None:
        """Write the last bytes, which come with the end. Return the size, or None on a failure."""
        try:
            tail = base64.b64decode(end.log_tail)
        except ValueError:
            raise Refused("log_tail is not base64.") from None
        try:
            size = self._write(key, end.log_size - len(tail), tail)
            if size >= end.log_size:
                self._mark_if_cut(key, end.log_size)
                self.files.sync(key)
        except StoreUnavailable as error:
            self._set_fault(str(error))
            return None
        return size

    def _set_fault(self, fault: str | None) -> None:
        if bool(fault) != bool(self.fault):
            log.warning("%s", fault or "Logs can be written again.")
        self.fault = fault
