"""Tables that fit the terminal and are plain in a pipe. Rich would double a command's start."""

import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpudeck.ansi import one_line
from gpudeck_cli import terminal

_GAP = "  "
DASH = "–"


class Column(NamedTuple):
    title: str
    right: bool = False
    least: int | None = None
    """How narrow it may be cut; None for never."""
    drop: int = 0
    """Where cutting is not enough, the highest of these goes first; 0 always stays."""
    keeps_end: bool = False
    """Cut in the middle, since its values tend to differ at the end."""


class Styled(NamedTuple):
    text: str
    style: str


Cell = Styled | str | int | None


def print_table(columns: Sequence[Column], rows: Iterable[Sequence[Cell]]) -> None:
    """A column with no value in any row is left out of a terminal."""
    body = [[_styled(cell) for cell in row] for row in rows]
    grid = [[Styled(column.title, "bold") for column in columns], *body]
    widths = {at: max(_width(row[at].text) for row in grid) for at in range(len(columns))}
    if room := terminal.width():
        used = [at for at in widths if any(row[at].text not in ("", DASH) for row in body)]
        widths = _fit(columns, {at: widths[at] for at in used}, room)
    for row in grid:
        cells = (_cell(row[at], size, columns[at]) for at, size in widths.items())
        print(_GAP.join(cells).rstrip())


def print_fields(fields: Iterable[tuple[str, Cell]]) -> None:
    """Labelled values, never cut, so that a command can be copied. Empty ones are left out."""
    filled = [(label, _styled(value)) for label, value in fields if value not in (None, "")]
    size = max((_width(label) for label, _ in filled), default=0)
    for label, value in filled:
        text = terminal.paint(value.text, value.style, sys.stdout)
        print(f"{_cell(_styled(Styled(label, 'dim')), size, Column(label))}{_GAP}{text}")


def _fit(columns: Sequence[Column], wanted: dict[int, int], room: int) -> dict[int, int]:
    least = {at: min(size, columns[at].least or size) for at, size in wanted.items()}
    for at in sorted(least, key=lambda at: -columns[at].drop):
        if columns[at].drop and _total(least) > room:
            del least[at]
    widths = dict(least)
    while _total(widths) < room and (cut := [at for at in widths if widths[at] < wanted[at]]):
        widths[min(cut, key=widths.__getitem__)] += 1
    return widths


def _total(widths: dict[int, int]) -> int:
    return sum(widths.values()) + len(_GAP) * (len(widths) - 1)


def _styled(cell: Cell) -> Styled:
    if isinstance(cell, Styled):
        return Styled(one_line(cell.text), cell.style)
    return Styled(DASH if cell is None else one_line(str(cell)), "")


def _cell(cell: Styled, size: int, column: Column) -> str:
    text = cell.text
    if _width(text) > size:
        end = _within(text[::-1], size // 2 if column.keeps_end else 0)[::-1]
        text = f"{_within(text, size - 1 - _width(end))}…{end}"
    padding = " " * (size - _width(text))
    text = terminal.paint(text, cell.style, sys.stdout)
    return padding + text if column.right else text + padding


def _within(text: str, size: int) -> str:
    text = text[:size]
    while _width(text) > size:
        text = text[:-1]
    return text


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)
