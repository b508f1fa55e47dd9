"""Text for the screen. Users' words are never read as markup, and carry no control codes."""

import re
import shlex
import time
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from gpudeck.ansi import one_line
from gpudeck.units import format_duration

Line = list[Segment]
"""One row of a pane."""

_LONGEST_COMMAND = 400
_USUAL_START = re.compile(r"(?:\S*/)?(?:python[\d.]* (?:-u )?([^-].*)|(?:ba)?sh -c '(.+)')$")


def plain(text: str, style: Style | str = "") -> Text:
    """One line, for any widget, title or option that would read a `str` as markup."""
    return Text(one_line(text), style)


def command(cmd: Sequence[str]) -> str:
    """The start of a command, on one line."""
    words = [word[:_LONGEST_COMMAND] for word in cmd[:_LONGEST_COMMAND]]
    return one_line(shlex.join(words)[:_LONGEST_COMMAND])


def shortened(command: str) -> str:
    """Without the `python` or `bash -c` that most commands begin with."""
    found = _USUAL_START.match(command)
    return (found[1] or found[2]).replace("'\"'\"'", "'") if found else command


def clip(text: str, width: int) -> str:
    if cell_len(text) <= width:
        return text
    return set_cell_size(text, width - 1) + "…" if width > 0 else ""


def fit(text: str, width: int, *, right: bool = False) -> str:
    """Exactly `width` cells."""
    text = clip(text, width)
    room = " " * (width - cell_len(text))
    return room + text if right else text + room


def width_of(line: Iterable[Segment]) -> int:
    width = 0
    for text, _, _ in line:
        width += len(text) if text.isascii() else cell_len(text)
    return width


def fit_line(line: Line, width: int, *, right: bool = False) -> Line:
    room = width - width_of(line)
    if room >= 0:
        pad = [Segment(" " * room)] if room else []
        return pad + line if right else line + pad
    if width < 1:
        return []
    kept = Segment.adjust_line_length(line, width - 1)
    return [*kept, Segment("…", (kept or line)[-1].style)]


def spread(left: Line, right: Line, width: int) -> Line:
    """One at each edge; the left gives way."""
    return [*fit_line(left, width - width_of(right)), *right]


def joined(parts: Iterable[Line], separator: Segment) -> Line:
    line: Line = []
    for part in filter(None, parts):
        line += [separator, *part] if line else part
    return line


def as_text(line: Iterable[Segment]) -> Text:
    return Text.assemble(*((segment.text, segment.style or "") for segment in line))


def fitting(parts: Sequence[Line], separator: Segment, width: int) -> Line:
    """As many of the parts as fit whole, from the first on."""
    lines = (joined(parts[:count], separator) for count in range(len(parts), 0, -1))
    return next((line for line in lines if width_of(line) <= width), [])


def runs(numbers: Iterable[int]) -> list[str]:
    """0,1,2,3,6 as 0-3 and 6."""
    found: list[list[int]] = []
    for number in sorted(numbers):
        if found and found[-1][-1] == number - 1:
            found[-1].append(number)
        else:
            found.append([number])
    return [str(n) for run in found for n in ([f"{run[0]}-{run[-1]}"] if len(run) > 2 else run)]


def cards(indices: Sequence[int]) -> str:
    return ",".join(runs(indices))


def place(host: str | None, indices: Sequence[int] | None) -> str:
    """A host and its cards, as atlas:0-3."""
    return one_line(host or "") + (f":{cards(indices)}" if host and indices else "")


def clock_time(moment: float, now: float) -> str:
    """Local time, as exact as is useful at that distance from now."""
    then = time.localtime(moment)
    if then[:3] == time.localtime(now)[:3]:
        return f"{then.tm_hour:02}:{then.tm_min:02}"
    is_near = abs(moment - now) < 6 * 86400
    return time.strftime("%a %H:%M" if is_near else f"%b {then.tm_mday}", then)


def eta(moment: float, now: float, as_clock_time: bool, lead: str = "in ") -> str:
    """No finer than a guess can be: seconds ticking down for an hour would claim too much."""
    seconds = moment - now
    if as_clock_time:
        return f"~{clock_time(moment, now)}"
    if seconds < 1:
        return "soon"
    unit = 3600 if seconds >= 36_000 else 60 if seconds >= 90 else None
    return lead + (format_duration(round(seconds / unit) * unit) if unit else f"{seconds:.0f}s")
