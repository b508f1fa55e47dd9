"""What a log pane says around the log, and in place of one."""

from rich.segment import Segment

from gpudeck.ansi import one_line
from gpudeck.models.state import State
from gpudeck.units import GIB, format_size
from gpudeck_tui.feed import Row
from gpudeck_tui.logs.reader import Reader
from gpudeck_tui.states import look
from gpudeck_tui.text import Line, clip, joined
from gpudeck_tui.theme import Palette


def title(job_id: int, row: Row | None, ink: Palette) -> Line:
    label = [Segment(f" {row.label}", ink.text)] if row else []
    return [Segment(f"job {job_id}", ink.muted), *label]


def corner(reader: Reader, row: Row | None, ink: Palette) -> Line:
    parts = []
    if (latest := reader.latest) and latest.latest_attempt:
        style = ink.muted if latest.attempt == latest.latest_attempt else ink.warn
        parts.append([Segment(f"attempt {latest.attempt} of 0-{latest.latest_attempt}", style)])
    if row:
        state = look(row.state, held=row.held, stopping=row.stopping)
        parts.append([Segment(str(state), state.style(ink))])
    return joined(parts, Segment("  "))


def position(reader: Reader, through: float, ink: Palette) -> Line:
    if not (reader.latest and reader.size):
        return []
    size = Segment(format_size(reader.size / GIB), ink.muted)
    if reader.top is None:
        return [size] if reader.latest.complete else [Segment("following  ", ink.muted), size]
    word, through = ("", through) if reader.latest.complete else ("paused at ", min(through, 0.99))
    return [Segment(f"{word}{through:.0%}", ink.warn), Segment(" of ", ink.muted), size]


def instead(reader: Reader, row: Row | None, width: int, ink: Palette) -> list[Line]:
    """For a log with no rows."""
    latest = reader.latest
    if reader.problem or not latest:
        texts = [reader.problem or ""]
    elif latest.pruned:
        texts = ["This log was removed after its retention time."]
    elif latest.state is State.QUEUED:
        texts = ["It has not started.", "Press e to see why it waits."]
    elif not latest.state.is_final:
        texts = ["No output yet."]
    else:
        has_cause = row and latest.state is not State.COMPLETED
        texts = ["It printed nothing.", (row.ending or "") if row and has_cause else ""]
    return [[Segment(clip(one_line(text), width), ink.muted)] for text in texts if text]
