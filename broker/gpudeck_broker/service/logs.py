"""Takes in attempts' logs, and hands them out."""

import asyncio
import base64
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from gpudeck.ansi import last_lines
from gpudeck.errors import Refused, Unreachable
from gpudeck.limits import MIB
from gpudeck.models.agent import End
from gpudeck.models.job import LogChunk, Output
from gpudeck.models.state import State
from gpudeck_broker.core.model import Attempt
from gpudeck_broker.service.records import Records
from gpudeck_broker.service.wakeups import Wakeups
from gpudeck_broker.store import LogFiles, StoreUnavailable

log = logging.getLogger(__name__)

_LEAST_FREE_BYTES = MIB
_PRUNED = "[gpudeck: this log was pruned, as it is older than the broker's keep_logs_s]\n"


@dataclass(frozen=True, slots=True)
class Place:
    """One attempt's log, and its job at the moment before its size is looked at."""

    key: str | None
    attempt: int
    complete: bool
    pruned: bool
    latest_attempt: int
    state: State


class Logs:
    def __init__(self, files: LogFiles, records: Records, wakeups: Wakeups) -> None:
        self.files = files
        self.fault: str | None = None
        self._records, self._wakeups = records, wakeups

    async def append(self, attempt: Attempt, offset: int, data: bytes) -> int:
        try:
            size = await asyncio.to_thread(self.files.write, attempt.key, offset, data)
        except StoreUnavailable as error:
            self._note(str(error))
            raise
        self._wakeups.wake(("log", attempt.job.id))
        return size

    async def seal(self, ends: Sequence[tuple[str, End]]) -> dict[str, int | None]:
        """The logs that are not safely whole: each with its size, or None if the disk failed."""
        if not (ends := [(key, end) for key, end in ends if end.log_size]):
            return {}
        sizes = await asyncio.to_thread(lambda: [self._seal(key, end) for key, end in ends])
        pairs = zip(ends, sizes, strict=True)
        return {key: size for (key, end), size in pairs if size is None or size < end.log_size}

    def check(self) -> None:
        if self.fault:
            raise Unreachable(self.fault)

    async def check_room(self) -> None:
        try:
            full = await asyncio.to_thread(self.files.free_bytes) < _LEAST_FREE_BYTES
        except StoreUnavailable as error:
            self._note(str(error))
            return
        folder = self.files.folder
        self._note(f"The disk under {folder} is full; free some space there." if full else None)

    async def locate(self, job_id: int, number: int | None) -> Place:
        """With no `number`, the latest attempt that has been made."""
        job = await self._records.job(job_id)
        latest, state = job.attempt, job.state
        if number is None:
            number = max(0, latest - (state is State.QUEUED))
        complete = number < latest or state.is_final
        attempt = await self._records.attempt(job, number)
        key, pruned = (attempt.key, attempt.task.log_pruned) if attempt else (None, False)
        return Place(key, number, complete, pruned, latest, state)

    async def chunk(
        self, job_id: int, number: int | None, offset: int, limit: int, wait_s: float
    ) -> LogChunk:
        """A negative offset counts from the end. Waits while there is nothing to tell."""
        deadline = time.monotonic() + wait_s
        while True:
            left_s = deadline - time.monotonic()
            with self._wakeups.listening(left_s, ("log", job_id), ("job", job_id)) as rung:
                place = await self.locate(job_id, number)
                chunk = await self.read(place, offset, limit)
                if chunk.data or place.complete or left_s <= 0:
                    return chunk
                await rung

    async def read(self, place: Place, offset: int, limit: int) -> LogChunk:
        size, data = 0, b""
        if place.key:
            size, offset, data = await asyncio.to_thread(self._read, place.key, offset, limit)
        return LogChunk(
            data=data,
            offset=max(0, offset),
            attempt=place.attempt,
            size=size,
            complete=place.complete,
            latest_attempt=place.latest_attempt,
            state=place.state,
            pruned=place.pruned,
        )

    async def output(self, place: Place, tail_bytes: int, lines: int | None) -> Output:
        chunk = await self.read(place, -tail_bytes, 0 if lines else tail_bytes)
        text, truncated = chunk.data.decode(errors="replace"), len(chunk.data) < chunk.size
        if lines and place.key:
            read = partial(self.files.read, place.key)
            drawn, truncated = await asyncio.to_thread(last_lines, read, chunk.size, lines)
            text = "".join(f"{line}\n" for line in drawn)
        return Output(
            tail=_PRUNED if place.pruned else text,
            size_bytes=chunk.size,
            returned_bytes=len(text.encode() if lines else chunk.data),
            truncated=truncated,
            pruned=place.pruned,
            state=place.state,
        )

    def _read(self, key: str, offset: int, limit: int) -> tuple[int, int, bytes]:
        size = self.files.size(key)
        offset = max(0, size + offset) if offset < 0 else offset
        length = min(limit, size - offset)
        return size, offset, self.files.read(key, offset, length) if length > 0 else b""

    def _seal(self, key: str, end: End) -> int | None:
        try:
            tail = base64.b64decode(end.log_tail)
        except ValueError:
            raise Refused("log_tail is not base64.") from None
        try:
            size = self.files.write(key, end.log_size - len(tail), tail)
            if size >= end.log_size:
                self.files.sync(key)
        except StoreUnavailable as error:
            self._note(str(error))
            return None
        return size

    def _note(self, fault: str | None) -> None:
        if bool(fault) != bool(self.fault):
            log.warning("%s", fault or "Logs can be written again.")
        self.fault = fault
