"""Builds the lines of text that the screens draw: clipping, joining, wrapping and formatting.

Users' text is never read as markup, and carries no control codes.
"""

import re
import shlex
import time
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.color import Color, blend_rgb
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from gpudeck.ansi import one_line
from gpudeck.display import Fact
from gpudeck.refs import consecutive_runs
from gpudeck.units import format_duration
from gpudeck_tui.theme import Palette, StateStyle

Line = list[Segment]
"""One row of a pane."""

_MAX_COMMAND_LENGTH = 400
_INTERPRETER_PREFIX = re.compile(r"(?:\S*/)?(?:python[\d.]* (?:-u )?([^-].*)|(?:ba)?sh -c '(.+)')$")
_MAX_WRAPPED_WIDTH = 20_000


def literal_text(text: str, style: Style | str = "") -> Text:
    """Return one line of literal text, for a widget or title that would read a `str` as markup."""
    return Text(one_line(text), style)


def command_text(cmd: Sequence[str]) -> str:
    """Return the start of a command, quoted and on one line."""
    words = [word[:_MAX_COMMAND_LENGTH] for word in cmd[:_MAX_COMMAND_LENGTH]]
    return one_line(shlex.join(words)[:_MAX_COMMAND_LENGTH])


def strip_interpreter(command: str) -> str:
    """Return a command without the `python` or `bash -c` that most commands begin with."""
    found = _INTERPRETER_PREFIX.match(command)
    return (found[1] or found[2]).replace("'\"'\"'", "'") if found else command


def is_shell_line(command: str) -> bool:
    """Say whether a command hands a whole line to a shell, as `bash -c 'env | sort'` does."""
    found = _INTERPRETER_PREFIX.match(command)
    return bool(found and found[2])


def clip(text: str, width: int) -> str:
    """Cut `text` to at most `width` cells, ending with an ellipsis if anything was cut."""
    if cell_len(text) <= width:
        return text
    return set_cell_size(text, width - 1) + "…" if width > 0 else ""


def fit(text: str, width: int, *, right: bool = False) -> str:
    """Clip or pad `text` to exactly `width` cells."""
    text = clip(text, width)
    room = " " * (width - cell_len(text))
    return room + text if right else text + room


def width_of(line: Iterable[Segment]) -> int:
    """Return how many terminal cells a line takes."""
    width = 0
    for text, _, _ in line:
        width += len(text) if text.isascii() else cell_len(text)
    return width


def fit_line(line: Line, width: int, *, right: bool = False) -> Line:
    """Clip or pad `line` to exactly `width` cells."""
    room = width - width_of(line)
    if room >= 0:
        pad = [Segment(" " * room)] if room else []
        return pad + line if right else line + pad
    if width < 1:
        return []
    kept = Segment.adjust_line_length(line, width - 1)
    return [*kept, Segment("…", (kept or line)[-1].style)]


def justify(left: Line, right: Line, width: int) -> Line:
    """Put one line at each edge of `width` cells; the left one is cut if both do not fit."""
    return [*fit_line(left, width - width_of(right)), *right]


def join_parts(parts: Iterable[Line], separator: Segment) -> Line:
    """Join the parts that are not empty."""
    line: Line = []
    for part in filter(None, parts):
        line += [separator, *part] if line else part
    return line


def as_text(line: Iterable[Segment]) -> Text:
    """Convert a line to Rich's `Text`, which Textual's own widgets take."""
    return Text.assemble(*((segment.text, segment.style or "") for segment in line))


def join_fitting(parts: Sequence[Line], separator: Segment, width: int) -> Line:
    """Join as many of the parts as fit whole, from the first on."""
    lines = (join_parts(parts[:count], separator) for count in range(len(parts), 0, -1))
    return next((line for line in lines if width_of(line) <= width), [])


def number_ranges(numbers: Iterable[int]) -> list[str]:
    """Write three or more consecutive numbers as a range: 0, 1, 2, 3, 6 gives "0-3" and "6"."""
    texts = []
    for group in consecutive_runs(numbers):
        if len(group) > 2:
            texts.append(f"{group[0]}-{group[-1]}")
        else:
            texts += [str(number) for number in group]
    return texts


def cards_text(indices: Sequence[int]) -> str:
    """Write card indices as `0-3,6`."""
    return ",".join(number_ranges(indices))


def place_text(host: str | None, indices: Sequence[int] | None) -> str:
    """Write a host and its cards as `atlas:0-3`."""
    return one_line(host or "") + (f":{cards_text(indices)}" if host and indices else "")


def reading_text(value: float | None, unit: str) -> str:
    """Write a reading as a whole number with its unit, or a dash if there is none."""
    return "–" if value is None else f"{value:.0f}{unit}"


def clock_time(moment: float, now: float) -> str:
    """Write a moment in local time, as exactly as is useful at that distance from now."""
    then = time.localtime(moment)
    if then[:3] == time.localtime(now)[:3]:
        return f"{then.tm_hour:02}:{then.tm_min:02}"
    is_near = abs(moment - now) < 6 * 86400
    return time.strftime("%a %H:%M" if is_near else f"%b {then.tm_mday}", then)


def eta_text(moment: float, now: float, as_clock_time: bool, prefix: str = "in ") -> str:
    """Write an estimate, rounded: seconds that tick down for an hour would claim too much."""
    seconds = moment - now
    if as_clock_time:
        return f"~{clock_time(moment, now)}"
    if seconds < 1:
        return "soon"
    if seconds < 90:
        return f"{prefix}{seconds:.0f}s"
    unit_s = 3600 if seconds >= 36_000 else 60
    return prefix + format_duration(round(seconds / unit_s) * unit_s)


def wrap(text: str, width: int) -> list[str]:
    """Wrap text, at spaces where possible. Control characters are spelled out."""
    width = max(2, width)
    rows = [""]
    for number, word in enumerate(clip(one_line(text), _MAX_WRAPPED_WIDTH).split(" ")):
        longer = f"{rows[-1]} {word}" if number else word
        if cell_len(longer) <= width:
            rows[-1] = longer
        elif cell_len(word) <= width:
            rows.append(word)
        else:
            rows[-1:] = chop_cells(longer, width)
    return rows


def wrap_hanging(lead: Line, text: str, style: Style, width: int) -> list[Line]:
    """Wrap `text` after `lead`, and indent the further lines as far as `lead` reaches."""
    indent = width_of(lead)
    first, *rest = wrap(text, width - indent)
    further = [[Segment(" " * indent), Segment(row, style)] for row in rest]
    return [[*lead, Segment(first, style)], *further]


def fact_lines(
    pairs: Sequence[Fact], width: int, palette: Palette, min_label_width: int = 11
) -> list[Line]:
    """Lay out labels and values in two columns. Pairs without a value are left out."""
    filled = [(label, value) for label, value in pairs if value]
    label_width = max([min_label_width, *(cell_len(label) for label, _ in filled)]) + 2
    lines: list[Line] = []
    for label, value in filled:
        lead = [Segment(fit(label, label_width), palette.muted)]
        lines += wrap_hanging(lead, value, palette.text, width)
    return lines


def section(title: str, lines: list[Line], width: int, palette: Palette) -> list[Line]:
    """Put a title and a rule above some lines. A section without lines is left out."""
    rule = Segment(" " + "─" * (width - cell_len(title) - 1), palette.faint)
    return [[Segment(title, palette.strong), rule], *lines] if lines else []


def stack_blocks(blocks: Iterable[list[Line]]) -> list[Line]:
    """Put blocks one under the other, with an empty line between blocks that are not empty."""
    lines: list[Line] = []
    for block in blocks:
        if lines and block:
            lines.append([])
        lines += block
    return lines


def job_line(job_id: int, state: StateStyle, label: str, width: int, palette: Palette) -> Line:
    """Describe a job on one line. A click on its id opens the job."""
    link = Style.from_meta({"@click": f"app.open_job({job_id})"})
    line = [
        Segment(str(job_id), palette.strong + link),
        Segment(f" {state} ", state.style(palette)),
    ]
    return fit_line([*line, Segment(one_line(label), palette.text)], width)


def faded(style: Style, palette: Palette, strength: float) -> Style:
    """Fade a style's colour towards the screen's background. A `strength` of 1 means no fading."""
    background = palette.match.color  # A search match is written in the background's colour.
    if not (style.color and background):
        return style
    blend = blend_rgb(background.get_truecolor(), style.color.get_truecolor(), strength)
    return Style(color=Color.from_triplet(blend))
