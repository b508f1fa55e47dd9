"""Renders a log as a terminal would have drawn it, and removes what a terminal would obey.

A job's output is untrusted: an escape sequence in it could retitle or garble the viewer's terminal.
A progress bar redraws one line thousands of times, and only its last state is worth showing.
"""

import re
from collections.abc import Callable, Iterator

LINE_BYTES = 16 * 1024
_BLOCK = 256 * 1024
_SCAN_BYTES = 128 * 2**20
_REDRAWS_KEPT = 200

_MOVE = re.compile(r"(\r|\n|\x1b\[\d{0,4}A)")
_UP = re.compile(rb"\x1b\[(\d{0,4})A")
_CONTROL = re.compile(
    r"(?P<colour>\x1b\[[0-9;:]*m)"
    r"|\x1b\[[0-?]*[ -/]*[@-~]"
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?"
    r"|\x1b[ -/]*[0-~]?"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
)


def strip_controls(text: str, *, keep_colours: bool = False) -> str:
    """Remove escape sequences and control characters, but keep tabs and newlines."""
    return _CONTROL.sub(r"\g<colour>" if keep_colours else "", text)


def one_line(text: str) -> str:
    """Make a name, command or error safe for a table's cell by escaping what is unprintable."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def draw(data: bytes, *, keep_colours: bool = False) -> list[str]:
    """Return the lines that are left on screen once progress bars have redrawn themselves."""
    rows = [""]
    row = 0
    for piece in _MOVE.split(data.decode(errors="replace")):
        if piece == "\n":
            row += 1
            rows.extend([""] * (row + 1 - len(rows)))
        elif piece != "\r" and _MOVE.fullmatch(piece):
            row = max(0, row - int(piece[2:-1] or 1))
        elif piece != "\r" and strip_controls(piece):
            rows[row] = strip_controls(piece, keep_colours=keep_colours)
    return rows if rows[-1] else rows[:-1]


def last_lines(
    read: Callable[[int, int], bytes], size: int, count: int, *, keep_colours: bool = False
) -> tuple[list[str], bool]:
    """Return the last `count` drawn lines of a log, and whether more stand before them.

    `read(offset, length)` is called from the end backwards, so memory does not grow with the log.
    """
    kept: list[bytes] = []
    rows = 0
    for line in _lines_backwards(read, size):
        added = 1 - sum(int(up or 1) for up in _UP.findall(line))
        if added > 0 or len(kept) < count + _REDRAWS_KEPT:
            kept.append(line)
            rows += added
        if rows > count + 1:
            break
    lines = draw(b"\n".join(reversed(kept)), keep_colours=keep_colours)
    return lines[max(0, len(lines) - count) :], len(lines) > count or size > _SCAN_BYTES


def _lines_backwards(read: Callable[[int, int], bytes], size: int) -> Iterator[bytes]:
    """Yield a log's lines from the last to the first, each cut to its last `LINE_BYTES`."""
    end, rest = size, b""
    while end > max(0, size - _SCAN_BYTES):
        start = max(0, end - _BLOCK)
        first, *others = (read(start, end - start) + rest).split(b"\n")
        for line in reversed(others):
            yield line[-LINE_BYTES:]
        end, rest = start, first[-LINE_BYTES:]
    yield rest
