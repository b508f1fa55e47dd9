"""Finds text in a log of any size, a block at a time. Case does not count."""

import re
from collections.abc import Callable, Iterator

from gpudeck.ansi import LINE_BYTES
from gpudeck_tui.logs.paint import text_of
from gpudeck_tui.logs.reader import BLOCK, Reader
from gpudeck_tui.logs.window import Window

_SCAN_BLOCK = 32 * BLOCK
_CODE = re.compile(rb"\x1b\[[0-9;:]*[mK]")


async def find(
    reader: Reader, text: str, row: int, step: int, scanned: Callable[[float], object]
) -> int | None:
    """The next row that has the text, going round the end. Moves the reader's window there."""
    window, needle = reader.window, text.lower()
    ahead = range(row + 1, window.stop) if step > 0 else range(row - 1, window.first - 1, -1)
    if (found := _among(window, ahead, needle)) is not None:
        return found
    # The window may end in the middle of its last row.
    is_cut = window.end < reader.size and window.first < window.stop - 1 != row
    after = list(
        _blocks(
            window.offset_of(window.stop - 1) if is_cut else window.end, reader.size, _SCAN_BLOCK
        )
    )
    before = list(_blocks(0, window.start, _SCAN_BLOCK))
    blocks = (after + before)[::step]
    for done, (start, end) in enumerate(blocks):
        scanned(done / len(blocks))
        # A row that lies across an edge is read whole with the block in which it begins.
        chunk = await reader.read(max(0, start - 1), end - start + 1 + LINE_BYTES)
        if hit := _in_block(chunk.offset, chunk.data, end, needle, step):
            reader.window, found = hit
            reader.top = found
            return found
    return _among(window, range(window.first, window.stop)[::step], needle)


def _in_block(
    offset: int, data: bytes, end: int, needle: str, step: int
) -> tuple[Window, int] | None:
    if not _may_hold(data, needle):
        return None
    for start, stop in list(_blocks(0, end - offset, BLOCK))[::step]:
        part = data[start : stop + LINE_BYTES]
        if _may_hold(part, needle):
            window = Window(offset + start, part)
            rows = range(window.first, window.stop)[::step]
            own = [row for row in rows if window.offset_of(row) < offset + stop]
            if (found := _among(window, own, needle)) is not None:
                return window, found
    return None


def _may_hold(data: bytes, needle: str) -> bool:
    """A quick look, which spares most blocks from being drawn."""
    data = _CODE.sub(b"", data)
    if needle.isascii():
        return needle.encode() in data.lower()
    return needle in data.decode(errors="replace").lower()


def _among(window: Window, rows: range | list[int], needle: str) -> int | None:
    return next((row for row in rows if needle in text_of(window.raw(row)).lower()), None)


def _blocks(start: int, end: int, size: int) -> Iterator[tuple[int, int]]:
    return ((at, min(end, at + size)) for at in range(start, end, size))
