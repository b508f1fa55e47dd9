"""Reads and searches a log of any size from the broker, a block at a time."""

import asyncio
import re
from collections.abc import Callable, Iterator

from gpudeck.ansi import LINE_BYTES
from gpudeck.client.asynchronous import AsyncClient
from gpudeck.client.calls import POLL_S
from gpudeck.errors import GpudeckError
from gpudeck.models.job import LogChunk
from gpudeck.models.state import State
from gpudeck_tui.logs.buffer import LogBuffer, plain_row

BLOCK_BYTES = 32 * 1024
_MAX_BLOCK_BYTES = 256 * 1024
_MARGIN_ROWS = 100
_LOOK_BACK_BYTES = 16 * 2**20
_FRAME_S = 0.08
_RETRY_S = 1.0
_SEARCH_BLOCK_BYTES = 32 * BLOCK_BYTES
_STYLE_CODE = re.compile(rb"\x1b\[[0-9;:]*[mK]")


class LogReader:
    """Keeps a `LogBuffer` filled around the rows on screen, however large the log is.

    `run` reads whatever the view lacks. Cancel it and call it again when the view has moved.
    """

    def __init__(self, client: AsyncClient, job_id: int, on_change: Callable[[], object]) -> None:
        self.job_id = job_id
        self.chosen_attempt: int | None = None
        """None follows the latest attempt."""
        self.rank = 0
        self.latest: LogChunk | None = None
        """The broker's last answer, without its bytes."""
        self.problem: str | None = None
        self.buffer = LogBuffer()
        self.top: int | None = None
        """The first row on screen; None follows the end."""
        self.height = 1
        self.jump_to: int | None = None
        """A byte offset at which to start a new buffer."""
        self.is_catching_up = False
        """Bytes that the view lacks are on their way, and starting again would only delay them."""
        self._client = client
        self._on_change = on_change

    @property
    def size(self) -> int:
        return self.latest.size if self.latest else 0

    @property
    def shown_top(self) -> int:
        """The first row on screen, also while following the end."""
        if self.top is not None:
            return self.top
        return max(self.buffer.first, self.buffer.stop - self.height)

    def lacks_rows(self) -> bool:
        """Say whether the view is near an end of the buffer, and the log goes on there."""
        return self._lacks_earlier() or self._lacks_later()

    def choose_attempt(self, attempt: int | None) -> None:
        """Start over on another attempt; None means the latest."""
        self.chosen_attempt = attempt
        self.latest = None
        self.buffer = LogBuffer()
        self.top = None

    def choose_rank(self, rank: int) -> None:
        """Start over on another host's log of the same attempt."""
        self.rank = rank
        self.choose_attempt(self.chosen_attempt)

    async def run(self) -> None:
        """Read until the job has ended and the view lacks nothing. Errors are shown and retried."""
        looked_back = 0
        while True:
            try:
                if self.latest is None or self.jump_to is not None or self._is_far_behind():
                    await self._open()
                elif self._lacks_later():
                    await self._read_later()
                elif self._lacks_earlier() and looked_back < _LOOK_BACK_BYTES:
                    looked_back += await self._read_earlier(looked_back)
                elif self._has_newer_attempt():
                    self.choose_attempt(None)
                elif self.latest.complete and self.latest.state.is_final:
                    return
                else:
                    await self._wait()
                self.problem = None
                self._on_change()
            except GpudeckError as error:
                self.problem = str(error)
                self._on_change()
                await asyncio.sleep(_RETRY_S)

    async def read(self, offset: int, limit: int, wait_s: float = 0) -> LogChunk:
        """Read a chunk of the attempt that is shown, and note the log's size and state."""
        attempt = self.latest.attempt if self.latest else self.chosen_attempt
        self.is_catching_up = not wait_s
        try:
            chunk = await self._client.read_log(
                self.job_id,
                attempt=attempt,
                rank=self.rank,
                offset=offset,
                limit=limit,
                wait_s=wait_s,
            )
        finally:
            self.is_catching_up = False
        self.latest = chunk.model_copy(update={"data": b""})
        return chunk

    def _is_far_behind(self) -> bool:
        return self.top is None and self.size - self.buffer.end > _MAX_BLOCK_BYTES

    def _lacks_earlier(self) -> bool:
        margin = self.height if self.top is None else _MARGIN_ROWS
        return self.buffer.start > 0 and self.shown_top - self.buffer.first < margin

    def _is_near_end(self) -> bool:
        return self.buffer.stop - self.shown_top - self.height < _MARGIN_ROWS

    def _lacks_later(self) -> bool:
        return self.buffer.end < self.size and self._is_near_end()

    async def _open(self) -> None:
        """Start a new buffer at `jump_to`, or else at the end of the log."""
        chunk = await self.read(-BLOCK_BYTES if self.jump_to is None else self.jump_to, BLOCK_BYTES)
        self.buffer = LogBuffer(chunk.offset, chunk.data)
        self.top = None if self.jump_to is None else self.buffer.first
        self.jump_to = None

    async def _read_later(self, wait_s: float = 0) -> None:
        chunk = await self.read(self.buffer.end, _MAX_BLOCK_BYTES, wait_s)
        if chunk.offset != self.buffer.end or (not chunk.data and chunk.size > chunk.offset):
            raise GpudeckError("The broker no longer has the rest of this log.")
        # Of a flood only the end will be seen, and `_open` goes straight there.
        if self.top is None and len(chunk.data) > 2 * BLOCK_BYTES:
            tail = chunk.data[-BLOCK_BYTES:]
            self.buffer = LogBuffer(chunk.offset + len(chunk.data) - len(tail), tail)
        else:
            self.buffer.append(chunk.data)
        self.buffer.forget_above(self.shown_top - _MARGIN_ROWS)

    async def _read_earlier(self, so_far: int) -> int:
        """Read the block before the buffer, and return its size.

        The blocks grow while a progress bar's redraws, or one vast line, yield no rows.
        """
        size = min(self.buffer.start, max(BLOCK_BYTES, min(so_far, _MAX_BLOCK_BYTES)))
        chunk = await self.read(self.buffer.start - size, size)
        if len(chunk.data) != size:
            raise GpudeckError("The broker no longer has the start of this log.")
        self.buffer.prepend(chunk.data)
        self.buffer.forget_below(self.shown_top + self.height + _MARGIN_ROWS)
        return size

    def _has_newer_attempt(self) -> bool:
        """Say whether a later attempt has begun while the user follows the job's end."""
        latest = self.latest
        if not latest or self.chosen_attempt is not None or self.top is not None:
            return False
        # A queued job's latest attempt has not begun.
        last_begun = latest.latest_attempt
        if latest.state is State.QUEUED:
            last_begun -= 1
        return latest.attempt < last_begun

    async def _wait(self) -> None:
        """Wait for new output; or, far from the end, only keep the log's size current."""
        if self._is_near_end() and self.latest and not self.latest.complete:
            await asyncio.sleep(_FRAME_S)
            await self._read_later(POLL_S)
        else:
            await asyncio.sleep(_RETRY_S)
            await self.read(self.size, 1)


async def find_row(
    reader: LogReader, text: str, row: int, step: int, on_progress: Callable[[float], object]
) -> int | None:
    """Return the next row after `row` that holds `text`, ignoring case and going round the end.

    The rows in the buffer are searched first, and then the rest of the log, a block at a time. A
    match there replaces the reader's buffer. A negative `step` searches backwards, and
    `on_progress` is told what fraction has been read.
    """
    buffer = reader.buffer
    needle = text.lower()
    rows_ahead = range(row + 1, buffer.stop) if step > 0 else range(row - 1, buffer.first - 1, -1)
    found = _first_match(buffer, rows_ahead, needle)
    if found is not None:
        return found
    last_row = buffer.stop - 1
    # The buffer may end in the middle of its last row.
    is_cut = buffer.end < reader.size and buffer.first < last_row and row != last_row
    resume_at = buffer.offset_of(last_row) if is_cut else buffer.end
    after = list(_split_range(resume_at, reader.size, _SEARCH_BLOCK_BYTES))
    before = list(_split_range(0, buffer.start, _SEARCH_BLOCK_BYTES))
    blocks = (after + before)[::step]
    for done, (start, end) in enumerate(blocks):
        on_progress(done / len(blocks))
        # A row that lies across an edge is read whole with the block in which it begins.
        chunk = await reader.read(max(0, start - 1), end - start + 1 + LINE_BYTES)
        hit = _search_block(chunk.offset, chunk.data, end, needle, step)
        if hit:
            reader.buffer, found = hit
            reader.top = found
            return found
    return _first_match(buffer, range(buffer.first, buffer.stop)[::step], needle)


def _search_block(
    offset: int, data: bytes, end: int, needle: str, step: int
) -> tuple[LogBuffer, int] | None:
    """Search the rows that begin before `end`. Return a buffer around the match, and its row."""
    if not _may_contain(data, needle):
        return None
    for start, stop in list(_split_range(0, end - offset, BLOCK_BYTES))[::step]:
        part = data[start : stop + LINE_BYTES]
        if _may_contain(part, needle):
            buffer = LogBuffer(offset + start, part)
            rows = range(buffer.first, buffer.stop)[::step]
            own = [row for row in rows if buffer.offset_of(row) < offset + stop]
            found = _first_match(buffer, own, needle)
            if found is not None:
                return buffer, found
    return None


def _may_contain(data: bytes, needle: str) -> bool:
    """Search the raw bytes quickly, which spares most blocks from being split into rows."""
    data = _STYLE_CODE.sub(b"", data)
    if needle.isascii():
        return needle.encode() in data.lower()
    return needle in data.decode(errors="replace").lower()


def _first_match(buffer: LogBuffer, rows: range | list[int], needle: str) -> int | None:
    return next((row for row in rows if needle in plain_row(buffer.raw(row)).lower()), None)


def _split_range(start: int, end: int, size: int) -> Iterator[tuple[int, int]]:
    return ((at, min(end, at + size)) for at in range(start, end, size))
