"""Fits a row's cells into the columns."""

import shlex
from collections.abc import Mapping
from functools import lru_cache
from posixpath import basename

from rich.segment import Segment

from gpudeck.command_parsing import inner_command
from gpudeck.models.state import State
from gpudeck_tui.queue.cells import Cells
from gpudeck_tui.queue.columns import Column
from gpudeck_tui.text import Line, fit_line, joined, width_of
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.meters import Part, progress_bar, stacked_bar

_RUN_COLUMNS = ("where", "elapsed", "progress")
_MEASURED = ("id", "name", "owner", "project", "priority", "asks", "where", "start", "finish")


def needs(rows: list[Cells]) -> dict[str, int]:
    return {name: max(width_of(row.texts.get(name, [])) for row in rows) for name in _MEASURED}


def fitted(cells: Cells, widths: Mapping[Column, int], gap: int, ink: Palette) -> Line:
    sizes = {column.name: size for column, size in widths.items()}
    texts = cells.texts | {"progress": _progress(cells, sizes.get("progress", 0), ink)}
    if cells.is_command and width_of(texts["name"]) > sizes["name"]:
        *lead, command = texts["name"]
        texts["name"] = [*lead, Segment(_gist(command.text), command.style)]
    drawn = {c.name: fit_line(texts.get(c.name, []), n, right=c.right) for c, n in widths.items()}
    if "note" not in sizes and texts["note"]:
        spare = [name for name in _spare_columns(cells, texts) if name in sizes]
        room = sum(sizes[name] + gap for name in spare) - gap
        is_cut = width_of(texts["note"]) > room and len(spare) == 1
        note = texts.get("brief", texts["note"]) if is_cut else texts["note"]
        drawn |= {name: [] if n else fit_line(note, room) for n, name in enumerate(spare)}
    return joined(drawn.values(), Segment(" " * gap))


def _spare_columns(cells: Cells, texts: Mapping[str, Line]) -> tuple[str, ...]:
    """With no column of its own, the note takes those that the job leaves empty."""
    if cells.tally and texts["progress"]:
        return _RUN_COLUMNS[:2]
    used = [n + 1 for n, name in enumerate(_RUN_COLUMNS) if texts.get(name)]
    return _RUN_COLUMNS[max(used, default=0) :]


@lru_cache(maxsize=512)
def _gist(command: str) -> str:
    """`train.py --lr 1` for `uv run python /home/ana/train.py --lr 1`."""
    try:
        program, *arguments = inner_command(shlex.split(command))
    except ValueError:
        return command
    return " ".join([basename(program) or program, *arguments])


def _progress(cells: Cells, width: int, ink: Palette) -> Line:
    if cells.tally:
        return _tally_bar(cells.tally, width, ink)
    if cells.fraction is None:
        return []
    figure = f"{min(99, int(cells.fraction * 100))}%".rjust(_figure_width(width))
    bar = progress_bar(cells.fraction, max(0, width - len(figure)), ink.accent, ink)
    return [*bar, Segment(figure, ink.text)]


def _figure_width(width: int) -> int:
    return 6 if width >= 16 else 4


def _tally_bar(tally: Mapping[State, int], width: int, ink: Palette) -> Line:
    total, good = sum(tally.values()), tally.get(State.COMPLETED, 0)
    if tally.get(State.QUEUED) == total:
        return []
    ended = sum(count for state, count in tally.items() if state.is_final)
    count = f" {ended}/{total}".rjust(_figure_width(width))
    if len(count) > width // 2:
        count = f" {ended * 100 // total}%".rjust(_figure_width(width))
    parts = [Part(good, "━", ink.good), Part(ended - good, "╍", ink.bad)]
    bar = stacked_bar([*parts, Part(total - ended, "─", ink.faint)], max(0, width - len(count)))
    return [*bar, Segment(count, ink.text)]
