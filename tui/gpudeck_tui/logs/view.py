"""Turns a log's rows into the lines on screen: colours, wrapping and scrolling."""

import re
from bisect import bisect_right
from functools import lru_cache
from typing import NamedTuple

from rich.ansi import AnsiDecoder
from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from gpudeck.ansi import strip_controls
from gpudeck_tui.logs.reader import LogReader
from gpudeck_tui.text import Line, fit_line

_CONSOLE = Console(color_system="truecolor")
_OVERLONG_CODE = re.compile(r"\x1b\[[0-9;:]{65,}m")
_NO_BLINK_OR_CONCEAL = Style(blink=False, blink2=False, conceal=False)


class ScrollPosition(NamedTuple):
    """The top of the screen: a row of the log, and how many of its wrapped lines are above."""

    row: int
    skip: int


class LogView:
    """Picks the lines of a log that are on screen, and scrolls through them.

    A row is one line of the log; when wrapped, a row takes several lines of the screen.
    """

    def __init__(self, reader: LogReader) -> None:
        self.reader = reader
        self.width = 80
        self.wrap = False
        self.left = 0
        self.needle = ""
        self.match_style = Style()
        self._skip = 0
        """How many lines of the top row lie above the screen."""

    def lines(self) -> list[tuple[int, Line]]:
        """Return the lines on screen, each with the number of its row."""
        row, skip = self._top()
        lines: list[tuple[int, Line]] = []
        for number in range(row, self.reader.buffer.stop):
            lines += [(number, line) for line in self._lines_of(number)]
            if len(lines) >= skip + self.reader.height:
                break
        return lines[skip : skip + self.reader.height]

    def scroll(self, lines: int) -> None:
        """Scroll by some lines.

        Scrolling up stops following the log, and reaching the end follows again.
        """
        reader = self.reader
        buffer = self.reader.buffer
        row, skip = self._top()
        skip += lines
        while skip < 0 and row > buffer.first:
            row -= 1
            skip += self._height_of(row)
        while row < buffer.stop and skip >= self._height_of(row):
            skip -= self._height_of(row)
            row += 1
        position = ScrollPosition(row, max(0, skip))
        last = self._last_top()
        is_at_end = position >= last and buffer.end >= reader.size
        if is_at_end and (lines > 0 or not buffer.start):
            reader.top = None
            self._skip = 0
        else:
            reader.top, self._skip = min(position, last)

    def show_start(self) -> None:
        self.reader.top = self.reader.buffer.first
        self._skip = 0

    def show_match(self, row: int) -> None:
        """Scroll so that the match in `row` is near the middle of the screen."""
        above = 0 if self.wrap else self.reader.height // 2
        self.reader.top = max(self.reader.buffer.first, row - above)
        self._skip = 0
        text = "".join(segment.text for segment in self._decoded(row))
        column = max(0, text.lower().find(self.needle.lower()))
        is_beyond = column + len(self.needle) >= self.width
        if self.wrap:
            self._skip = max(0, column // self.width - self.reader.height // 2)
        self.left = max(0, column - self.width // 2) if is_beyond and not self.wrap else 0

    def _top(self) -> ScrollPosition:
        top = self.reader.top
        last = self._last_top()
        if top is None:
            return last
        return min(ScrollPosition(max(top, self.reader.buffer.first), self._skip), last)

    def _last_top(self) -> ScrollPosition:
        """Return the scroll position at which the buffer's last line is at the bottom."""
        buffer = self.reader.buffer
        lines = 0
        row = buffer.stop
        while row > buffer.first and lines < self.reader.height:
            row -= 1
            lines += self._height_of(row)
        return ScrollPosition(row, max(0, lines - self.reader.height))

    def _height_of(self, row: int) -> int:
        return len(self._lines_of(row)) if self.wrap else 1

    def _lines_of(self, row: int) -> list[Line]:
        line = self._decoded(row)
        if self.wrap:
            return wrap_line(line, self.width)
        return [crop_line(line, self.left, self.width)]

    def _decoded(self, row: int) -> Line:
        return decode_row(self.reader.buffer.raw(row), self.needle, self.match_style)


@lru_cache(maxsize=256)
def decode_row(raw: bytes, needle: str, match: Style) -> Line:
    """Decode a row's colours, drop its other control codes, and highlight `needle` in it."""
    source = strip_controls(raw.decode(errors="replace"), keep_colours=True)
    source = _OVERLONG_CODE.sub("", source)
    text = AnsiDecoder().decode_line(source) if "\x1b" in source else Text(source)
    if needle:
        text.highlight_words([needle], match, case_sensitive=False)
    text.expand_tabs()
    segments = text.render(_CONSOLE) if text.spans else [Segment(text.plain)]
    return [Segment(s.text, s.style + _NO_BLINK_OR_CONCEAL if s.style else None) for s in segments]


def wrap_line(line: Line, width: int) -> list[Line]:
    """Wrap a line. A wide character that would lie across the edge goes to the next row whole."""
    rows: list[Line] = [[]]
    room = width
    for text, style, _ in line:
        while cell_len(text[: room + 1]) > room or len(text) > room:
            count = room if text.isascii() else _characters_fitting(text, room)
            rows[-1].append(Segment(text[:count], style))
            rows.append([])
            text = text[count:]
            room = width
        rows[-1].append(Segment(text, style))
        room -= cell_len(text)
    return rows


def crop_line(line: Line, left: int, width: int) -> Line:
    """Return the `width` cells of a line that begin at column `left`."""
    if left:
        pieces = list(Segment.divide(line, [left, left + width + 2]))
        line = pieces[1] if len(pieces) > 1 else []
    return fit_line(line, width)


def _characters_fitting(text: str, room: int) -> int:
    """Return how many characters of `text` fit in `room` cells."""
    return bisect_right(range(1, room + 1), room, key=lambda count: cell_len(text[:count]))
