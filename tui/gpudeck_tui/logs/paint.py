"""A row of a log as segments: its colours decoded, and every other control code gone."""

import re
from bisect import bisect_right
from functools import lru_cache

from rich.ansi import AnsiDecoder
from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from gpudeck.ansi import strip_controls
from gpudeck_tui.text import Line, fit_line

_CONSOLE = Console(color_system="truecolor")
_OVERLONG_CODE = re.compile(r"\x1b\[[0-9;:]{65,}m")
_CALM = Style(blink=False, blink2=False, conceal=False)


def text_of(raw: bytes) -> str:
    return strip_controls(raw.decode(errors="replace"))


@lru_cache(maxsize=256)
def painted(raw: bytes, needle: str, match: Style) -> Line:
    source = strip_controls(raw.decode(errors="replace"), keep_colours=True)
    source = _OVERLONG_CODE.sub("", source)
    text = AnsiDecoder().decode_line(source) if "\x1b" in source else Text(source)
    if needle:
        text.highlight_words([needle], match, case_sensitive=False)
    text.expand_tabs()
    segments = text.render(_CONSOLE) if text.spans else [Segment(text.plain)]
    return [Segment(s.text, s.style + _CALM if s.style else None) for s in segments]


def wrapped(line: Line, width: int) -> list[Line]:
    """A wide character that would lie across the edge goes to the next row whole."""
    rows: list[Line] = [[]]
    room = width
    for text, style, _ in line:
        while cell_len(text[: room + 1]) > room or len(text) > room:
            count = room if text.isascii() else _fitting(text, room)
            rows[-1].append(Segment(text[:count], style))
            rows.append([])
            text, room = text[count:], width
        rows[-1].append(Segment(text, style))
        room -= cell_len(text)
    return rows


def cropped(line: Line, left: int, width: int) -> Line:
    if left:
        line = [*Segment.divide(line, [left, left + width + 2]), [], []][1]
    return fit_line(line, width)


def _fitting(text: str, room: int) -> int:
    return bisect_right(range(1, room + 1), room, key=lambda count: cell_len(text[:count]))
