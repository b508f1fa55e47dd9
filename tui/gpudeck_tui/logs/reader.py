"""Keeps a window on one job's log filled around the rows that the user looks at."""

import asyncio
from collections.abc import Callable

from gpudeck.client.asynchronous import AsyncClient
from gpudeck.client.calls import POLL_S
from gpudeck.errors import GpudeckError
from gpudeck.models.job import LogChunk
from gpudeck.models.state import State
from gpudeck_tui.logs.window import Window

BLOCK = 32 * 1024
_LARGEST_BLOCK = 256 * 1024
_ROWS_NEAR = 100
_LOOK_BACK_BYTES = 16 * 2**20
_FRAME_S = 0.08
_RETRY_S = 1.0


class Reader:
    """`run` reads whatever the view lacks. Cancel it and call it again when the view has moved."""

    def __init__(self, client: AsyncClient, job_id: int, changed: Callable[[], object]) -> None:
        self.job_id = job_id
        self.chosen_attempt: int | None = None
        """None goes with the latest."""
        self.latest: LogChunk | None = None
        """The broker's last answer, without its bytes."""
        self.problem: str | None = None
        self.window = Window()
        self.top: int | None = None
        """The first row on screen; None follows the end."""
        self.height = 1
        self.jump_to: int | None = None
        self.is_catching_up = False
        """Bytes that the view lacks are on their way, and starting again would only delay them."""
        self._client, self._changed = client, changed

    @property
    def size(self) -> int:
        return self.latest.size if self.latest else 0

    @property
    def shown_top(self) -> int:
        return (
            max(self.window.first, self.window.stop - self.height) if self.top is None else self.top
        )

    def lacks_rows(self) -> bool:
        return self._lacks_earlier() or self._lacks_later()

    def choose_attempt(self, attempt: int | None) -> None:
        self.chosen_attempt, self.latest, self.window, self.top = attempt, None, Window(), None

    async def run(self) -> None:
        looked_back = 0
        while True:
            try:
                if self.latest is None or self.jump_to is not None or self._is_far_behind():
                    await self._open()
                elif self._lacks_later():
                    await self._read_later()
                elif self._lacks_earlier() and looked_back < _LOOK_BACK_BYTES:
                    looked_back += await self._read_earlier(looked_back)
                elif self._has_successor():
                    self.choose_attempt(None)
                elif self.latest.complete and self.latest.state.is_final:
                    return
                else:
                    await self._wait()
                self.problem = None
                self._changed()
            except GpudeckError as error:
                self.problem = str(error)
                self._changed()
                await asyncio.sleep(_RETRY_S)

    async def read(self, offset: int, limit: int, wait_s: float = 0) -> LogChunk:
        attempt = self.latest.attempt if self.latest else self.chosen_attempt
        self.is_catching_up = not wait_s
        try:
            chunk = await self._client.read_log(
                self.job_id, attempt=attempt, offset=offset, limit=limit, wait_s=wait_s
            )
        finally:
            self.is_catching_up = False
        self.latest = chunk.model_copy(update={"data": b""})
        return chunk

    def _is_far_behind(self) -> bool:
        return self.top is None and self.size - self.window.end > _LARGEST_BLOCK

    def _lacks_earlier(self) -> bool:
        margin = self.height if self.top is None else _ROWS_NEAR
        return self.window.start > 0 and self.shown_top - self.window.first < margin

    def _is_near_end(self) -> bool:
        return self.window.stop - self.shown_top - self.height < _ROWS_NEAR

    def _lacks_later(self) -> bool:
        return self.window.end < self.size and self._is_near_end()

    async def _open(self) -> None:
        chunk = await self.read(-BLOCK if self.jump_to is None else self.jump_to, BLOCK)
        self.window = Window(chunk.offset, chunk.data)
        self.top = None if self.jump_to is None else self.window.first
        self.jump_to = None

    async def _read_later(self, wait_s: float = 0) -> None:
        chunk = await self.read(self.window.end, _LARGEST_BLOCK, wait_s)
        if chunk.offset != self.window.end or (not chunk.data and chunk.size > chunk.offset):
            raise GpudeckError("The rest of this log is gone from the broker.")
        # Of a flood only the end will be seen, and `_open` goes straight there.
        if not (self.top is None and len(chunk.data) > 2 * BLOCK):
            self.window.append(chunk.data)
        else:
            self.window = Window(chunk.offset + len(chunk.data) - BLOCK, chunk.data[-BLOCK:])
        self.window.forget_above(self.shown_top - _ROWS_NEAR)

    async def _read_earlier(self, so_far: int) -> int:
        """Takes larger steps while a bar's redraws, or one vast line, yield no rows."""
        size = min(self.window.start, max(BLOCK, min(so_far, _LARGEST_BLOCK)))
        chunk = await self.read(self.window.start - size, size)
        if len(chunk.data) != size:
            raise GpudeckError("The start of this log is gone from the broker.")
        self.window.prepend(chunk.data)
        self.window.forget_below(self.shown_top + self.height + _ROWS_NEAR)
        return size

    def _has_successor(self) -> bool:
        """A later attempt has begun, and the user follows the job and not this attempt."""
        latest = self.latest
        if not latest or self.chosen_attempt is not None or self.top is not None:
            return False
        return latest.attempt < latest.latest_attempt - (latest.state is State.QUEUED)

    async def _wait(self) -> None:
        if self._is_near_end() and self.latest and not self.latest.complete:
            await asyncio.sleep(_FRAME_S)
            await self._read_later(POLL_S)
        else:
            await asyncio.sleep(_RETRY_S)
            await self.read(self.size, 1)
