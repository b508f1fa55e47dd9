"""Which lines of a log are on screen, wrapped or not, and how scrolling moves them."""

from rich.style import Style

from gpudeck_tui.logs.paint import cropped, painted, wrapped
from gpudeck_tui.logs.reader import Reader
from gpudeck_tui.text import Line


class LogView:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.width = 80
        self.wrap = False
        self.left = 0
        self.needle = ""
        self.match_style = Style()
        self._skip = 0
        """How many lines of the top row lie above the screen."""

    def lines(self) -> list[tuple[int, Line]]:
        """Each with the number of its row."""
        row, skip = self._top()
        lines: list[tuple[int, Line]] = []
        for number in range(row, self.reader.window.stop):
            lines += [(number, line) for line in self._lines_of(number)]
            if len(lines) >= skip + self.reader.height:
                break
        return lines[skip : skip + self.reader.height]

    def scroll(self, lines: int) -> None:
        """Scrolling up pauses, and reaching the end follows again."""
        reader, window = self.reader, self.reader.window
        row, skip = self._top()
        skip += lines
        while skip < 0 and row > window.first:
            row -= 1
            skip += self._height_of(row)
        while row < window.stop and skip >= self._height_of(row):
            skip -= self._height_of(row)
            row += 1
        place, last = (row, max(0, skip)), self._last_top()
        is_at_end = place >= last and window.end >= reader.size
        if is_at_end and (lines > 0 or not window.start):
            reader.top, self._skip = None, 0
        else:
            reader.top, self._skip = min(place, last)

    def show_start(self) -> None:
        self.reader.top, self._skip = self.reader.window.first, 0

    def show_match(self, row: int) -> None:
        above = 0 if self.wrap else self.reader.height // 2
        self.reader.top, self._skip = max(self.reader.window.first, row - above), 0
        text = "".join(segment.text for segment in self._painted(row))
        column = max(0, text.lower().find(self.needle.lower()))
        is_beyond = column + len(self.needle) >= self.width
        if self.wrap:
            self._skip = max(0, column // self.width - self.reader.height // 2)
        self.left = max(0, column - self.width // 2) if is_beyond and not self.wrap else 0

    def _top(self) -> tuple[int, int]:
        top, last = self.reader.top, self._last_top()
        return last if top is None else min((max(top, self.reader.window.first), self._skip), last)

    def _last_top(self) -> tuple[int, int]:
        window, lines = self.reader.window, 0
        row = window.stop
        while row > window.first and lines < self.reader.height:
            row -= 1
            lines += self._height_of(row)
        return row, max(0, lines - self.reader.height)

    def _height_of(self, row: int) -> int:
        return len(self._lines_of(row)) if self.wrap else 1

    def _lines_of(self, row: int) -> list[Line]:
        line = self._painted(row)
        return wrapped(line, self.width) if self.wrap else [cropped(line, self.left, self.width)]

    def _painted(self, row: int) -> Line:
        return painted(self.reader.window.raw(row), self.needle, self.match_style)
