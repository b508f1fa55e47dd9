"""The part of a log that is in memory, split into rows as a terminal would draw them.

The buffer follows the rules of `gpudeck.ansi.draw`, a piece at a time. A test checks that the two
agree.
"""

import re
from typing import NamedTuple

from gpudeck.ansi import LINE_BYTES, strip_controls

MAX_ROWS = 6000
MAX_BYTES = 4 * 2**20
_CURSOR_MOVE = re.compile(rb"(\r|\n|\x1b\[\d{0,4}A)")
_LINE_BREAK = re.compile(rb"[\r\n]")
_COLOUR_CODE = re.compile(rb"\x1b\[[0-9;:]{0,64}m")
_RESETS = (b"\x1b[m", b"\x1b[0m", b"\x1b[00m", b"\x1b[0;")
# An escape code or a UTF-8 character that the end of the data cuts short.
_UNFINISHED = re.compile(
    rb"(?:\x1b(?:\[[0-?]*)?|[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z"
)
_COLOURS_CARRIED = 4
_MAX_ROWS_ABOVE = 100
_ELLIPSIS = "…".encode()


class LogRow(NamedTuple):
    """One row of the log, as bytes with their colour codes."""

    offset: int
    """Where in the log the newline is that began this row."""
    raw: bytes


class LogBuffer:
    """The rows that a terminal would draw from one stretch of a log's bytes.

    The stretch runs from byte `start` to byte `end`, and the rows from number `first` to `stop`. It
    can grow and shrink at either end. Rows keep their numbers, which may be negative, for as long
    as they are held.
    """

    def __init__(self, offset: int = 0, data: bytes = b"") -> None:
        # A stretch from the middle of a log begins at its first line break.
        first_break = _LINE_BREAK.search(data) if offset else None
        skip = first_break.start() if first_break else 0
        self.start = offset + skip
        self.end = self.start
        self.first = 0
        self._rows = [LogRow(self.start, b"")]
        self._cursor = 0
        self._origin = 0
        """The row on which the byte at `start` falls. Those above it were reached by moving up."""
        self._pending = b""
        """The bytes after the last cursor movement, which the next append may continue."""
        self._colours: list[bytes] = []
        self.append(data[skip:])

    def __len__(self) -> int:
        """Count the rows, without an empty last one, where the cursor waits after a newline."""
        has_last = self._rows[-1].raw or self.raw(self.first + len(self._rows) - 1)
        return len(self._rows) if has_last else len(self._rows) - 1

    @property
    def stop(self) -> int:
        return self.first + len(self)

    def offset_of(self, number: int) -> int:
        """Return where in the log a row begins."""
        return self._rows[number - self.first].offset if number < self.stop else self.end

    def raw(self, number: int) -> bytes:
        """Return a row's bytes, without a character or code that has only partly arrived."""
        index = number - self.first
        if index == self._cursor and self._pending:
            tail = _UNFINISHED.search(self._pending, max(0, len(self._pending) - 32))
            piece = self._pending[: tail.start()] if tail else self._pending
            if _is_visible(piece):
                return self._with_colours(piece)
        return self._rows[index].raw

    def append(self, data: bytes) -> None:
        """Add the bytes that follow `end`."""
        *parts, pending = _CURSOR_MOVE.split(self._pending + data)
        offset = self.end - len(self._pending)
        for piece, move in zip(parts[::2], parts[1::2], strict=True):
            self._write(piece)
            offset += len(piece)
            if move == b"\n":
                self._move_down(offset)
            elif move != b"\r":
                self._move_up(int(move[2:-1] or 1))
            offset += len(move)
        self._pending = pending[-LINE_BYTES - 1 :]
        self.end += len(data)

    def prepend(self, data: bytes) -> None:
        """Add the bytes that come just before `start`."""
        earlier = LogBuffer(self.start - len(data), data)
        earlier._write(earlier._pending)
        shift = earlier._cursor - self._origin
        while shift < 0 and earlier.start:
            earlier._add_row_above()
            shift += 1
        rows = earlier._rows
        for index, row in enumerate(self._rows, shift):
            if index >= len(rows):
                rows.append(row)
            elif row.raw:
                rows[max(0, index)] = LogRow(rows[max(0, index)].offset, row.raw)
        self._rows = rows
        self.start = earlier.start
        self._origin = earlier._origin
        self._cursor = max(0, self._cursor + shift)
        self.first -= shift

    def forget_above(self, number: int) -> None:
        """Drop rows from the top until the limits hold, but none from row `number` on."""
        count = min(self._excess(self._rows), number - self.first - 1, self._cursor)
        if count > self._origin:
            self.start = self._rows[count + 1].offset if count + 1 < len(self._rows) else self.end
            self._rows[: count + 1] = [LogRow(self.start, b"")]
            self.first += count
            self._cursor -= count
            self._origin = 0

    def forget_below(self, number: int) -> None:
        """Drop rows from the bottom until the limits hold, but none up to row `number`."""
        kept = len(self._rows) - self._excess(self._rows[::-1])
        kept = max(kept, number + 1 - self.first, self._origin + 1)
        if kept < len(self._rows):
            self.end = self._rows[kept].offset
            del self._rows[kept:]
            self._cursor = kept - 1
            self._pending = b""
            self._colours = []

    def _excess(self, rows: list[LogRow]) -> int:
        """Return how many rows must go from the front of `rows` for the limits to hold."""
        count = max(0, len(rows) - MAX_ROWS)
        size = sum(len(row.raw) for row in rows[count:])
        while size > MAX_BYTES:
            size -= len(rows[count].raw)
            count += 1
        return count

    def _write(self, piece: bytes) -> None:
        """Replace the cursor's row with `piece`, and note the colours in force at the row's end."""
        if _is_visible(piece):
            self._rows[self._cursor] = LogRow(
                self._rows[self._cursor].offset, self._with_colours(piece)
            )
        if b"\x1b" in piece:
            for code in _COLOUR_CODE.findall(piece[-LINE_BYTES:]):
                kept = [] if code.startswith(_RESETS) else self._colours
                self._colours = [*kept, code][-_COLOURS_CARRIED:] if code not in _RESETS else []

    def _with_colours(self, piece: bytes) -> bytes:
        """Cut `piece` if it is vast, and prefix the colours that earlier rows left on."""
        if len(piece) > LINE_BYTES:
            piece = _ELLIPSIS + piece[-LINE_BYTES:].lstrip(bytes(range(0x80, 0xC0)))
        return b"".join(self._colours) + piece if self._colours else piece

    def _move_down(self, offset: int) -> None:
        self._cursor += 1
        if self._cursor == len(self._rows):
            self._rows.append(LogRow(offset, b""))

    def _move_up(self, rows: int) -> None:
        """Move the cursor up. In the middle of a log, that may reach rows not read so far."""
        while (
            self.start
            and self._cursor < min(rows, _MAX_ROWS_ABOVE)
            and self._origin < _MAX_ROWS_ABOVE
        ):
            self._add_row_above()
        self._cursor = max(0, self._cursor - rows)

    def _add_row_above(self) -> None:
        self._rows.insert(0, LogRow(self.start, b""))
        self.first -= 1
        self._cursor += 1
        self._origin += 1


def plain_row(raw: bytes) -> str:
    """Return a row as plain text."""
    return strip_controls(raw.decode(errors="replace"))


def _is_visible(piece: bytes) -> bool:
    """Say whether a piece of a row has anything to show besides control codes."""
    if not piece or 0x20 <= piece[0] < 0x7F:
        return bool(piece)
    return bool(strip_controls(piece[-2 * LINE_BYTES :].decode(errors="replace")))
