"""Prints tables that fit the terminal, and are plain and whole in a pipe.

Rich is not used, because importing it would double the time that a command takes to start.
"""

import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpudeck.ansi import one_line
from gpudeck_cli.terminal import colourize, terminal_width

_GAP = "  "
_NO_VALUE = "–"


class TableColumn(NamedTuple):
    """A column's title, and how the column gives way on a narrow terminal."""

    title: str
    right: bool = False
    """Whether cells are aligned to the right."""
    min_width: int | None = None
    """How narrow the column may be cut; None for never."""
    drop_rank: int = 0
    """Where cutting is not enough, the column with the highest rank goes first; 0 always stays."""
    keeps_end: bool = False
    """Whether to cut cells in the middle, since they tend to differ at the end."""


class Styled(NamedTuple):
    """Text with the name of a style, such as "red" or "dim"."""

    text: str
    style: str


Cell = Styled | str | int | None


def print_table(columns: Sequence[TableColumn], rows: Iterable[Sequence[Cell]]) -> None:
    """Print rows under a header. On a terminal, empty columns go and the rest are made to fit."""
    header = [Styled(column.title, "bold") for column in columns]
    body = [list(map(_to_styled, row)) for row in rows]
    available = terminal_width()
    widths: dict[int, int] = {}
    for index, title in enumerate(header):
        texts = [row[index].text for row in body]
        if not available or any(text not in ("", _NO_VALUE) for text in texts):
            widths[index] = max(map(_display_width, [title.text, *texts]))
    if available:
        widths = _fit_widths(columns, widths, available)
    for row in (header, *body):
        cells = (_render_cell(row[index], width, columns[index]) for index, width in widths.items())
        print(_GAP.join(cells).rstrip())


def print_fields(fields: Iterable[tuple[str, Cell]]) -> None:
    """Print labelled values, leaving out empty ones. None is cut, so a command can be copied."""
    filled = [(label, _to_styled(value)) for label, value in fields if value not in (None, "")]
    width = max((_display_width(label) for label, _ in filled), default=0)
    for label, value in filled:
        heading = _render_cell(Styled(one_line(label), "dim"), width, TableColumn(label))
        print(f"{heading}{_GAP}{colourize(value.text, value.style, sys.stdout)}")


def _fit_widths(
    columns: Sequence[TableColumn], wanted: dict[int, int], available: int
) -> dict[int, int]:
    """Choose the columns to show and their widths, both by index, within `available` characters.

    Every column starts at its narrowest. Columns are dropped by rank until the rest fit, and the
    space left over goes to the columns that are cut, narrowest first.
    """
    widths = {
        index: min(width, columns[index].min_width or width) for index, width in wanted.items()
    }
    for index in sorted(widths, key=lambda index: -columns[index].drop_rank):
        if columns[index].drop_rank and _row_width(widths) > available:
            del widths[index]
    while _row_width(widths) < available:
        cut = [index for index in widths if widths[index] < wanted[index]]
        if not cut:
            break
        widths[min(cut, key=lambda index: widths[index])] += 1
    return widths


def _row_width(widths: dict[int, int]) -> int:
    return sum(widths.values()) + len(_GAP) * (len(widths) - 1)


def _to_styled(cell: Cell) -> Styled:
    if isinstance(cell, Styled):
        return Styled(one_line(cell.text), cell.style)
    return Styled(_NO_VALUE if cell is None else one_line(str(cell)), "")


def _render_cell(cell: Styled, width: int, column: TableColumn) -> str:
    """Cut or pad a cell to exactly `width` columns, and apply its style."""
    text = cell.text
    if _display_width(text) > width:
        end = _truncate(text[::-1], width // 2 if column.keeps_end else 0)[::-1]
        text = f"{_truncate(text, width - 1 - _display_width(end))}…{end}"
    padding = " " * (width - _display_width(text))
    text = colourize(text, cell.style, sys.stdout)
    return padding + text if column.right else text + padding


def _truncate(text: str, width: int) -> str:
    text = text[:width]
    while _display_width(text) > width:
        text = text[:-1]
    return text


def _display_width(text: str) -> int:
    """Count the columns that `text` fills: two for a wide character, none for an accent."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)
