"""Reads sweep tables and lists of commands, in the forms in which people save them.

A table may come from a spreadsheet or a chat, with any common separator, a title above the header
or a rule below it. All of those give the same columns. What could be read in two ways, such as a
decimal comma, is refused with its line number, since a wrong guess would run wrong jobs.
"""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from gpudeck.errors import GpudeckError
from gpudeck.text import decode_text

_MAX_BYTES = 64 * 1024 * 1024
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SEPARATORS = "\t;,|"
_DECLARED_SEPARATOR = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\n', re.IGNORECASE)
_COLUMN_NAME = re.compile(r"-{0,2}[^\W\d][^{}\n,;|\t:]*")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+(?:\.\d{3})*,\d+(?:[eE][-+]?\d+)?")
# Like 0,001: a list would not have a leading zero after its comma.
_CLEAR_DECIMAL_COMMA = re.compile(r"[-+]?(?:0|[1-9]\d*),0\d+(?:[eE][-+]?\d+)?")
_DOTTED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+")
_DECIMAL_POINT = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?")
_SPACED_NUMBER = re.compile(r"[-+]?\d{1,3}(?:[\xa0\u202f]\d{3})+(?:[.,]\d+)?")
# A cell of the line under a header: Markdown's dashes, or a unit such as (ms).
_HEADER_RULE = re.compile(r":?[-=]+:?|\(\w*\)")
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_TOTAL_ROW = re.compile(r"(?:grand |sub)?totals?\b.*", re.IGNORECASE)


def read_sweep_file(path: Path) -> dict[str, list[str]]:
    """Return each column's values under its name in the header. A row is one job."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise GpudeckError(f"Cannot read the sweep file {path}: {error.strerror}.") from error
    if len(data) > _MAX_BYTES:
        raise GpudeckError(f"{path} is larger than 64 MiB; is it the right file?")
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise GpudeckError(f"{path} is a workbook; save its sheet as CSV and pass that.")
    try:
        return _parse_table(_CODE_FENCE.sub("", _to_text(data)))
    except _LineError as error:
        raise GpudeckError(f"{path}, {error}") from None


def read_command_lines(data: bytes) -> list[str]:
    """Return one command for each line of standard input, skipping blank lines and comments.

    As in a shell, a backslash at the end of a line continues the command on the next.
    """
    text = _CODE_FENCE.sub("", _input_text(data))
    text = re.sub(r"(?m)^[ \t]*#.*", "", text)
    # Only an odd number of backslashes escapes the line's end.
    text = re.sub(r"(?<!\\)((?:\\\\)*)\\\n", r"\1", text)
    commands = [line for line in map(_trim, text.split("\n")) if line]
    if not commands:
        raise GpudeckError("Standard input holds no command; give one command per line.")
    return commands


def read_value_lines(data: bytes) -> list[str]:
    """Return each line that is not blank, unchanged, since a line may be the name of a file."""
    values = [line for line in _input_text(data).split("\n") if line.strip()]
    if not values:
        raise GpudeckError("Standard input is empty; give one value per line.")
    return values


class _Row(NamedTuple):
    """A row of the table that is not empty."""

    line: int
    cells: list[str]
    after_gap: bool
    """Whether the line above is empty."""

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def could_be_header(self) -> bool:
        return all(map(_COLUMN_NAME.fullmatch, self.filled))


class _LineError(Exception):
    """A fault at a certain line. The caller adds the name of the file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}.")


def _input_text(data: bytes) -> str:
    try:
        return _to_text(data)
    except _LineError as error:
        raise GpudeckError(f"Standard input, {error}") from None


def _to_text(data: bytes) -> str:
    """Decode `data`, with every kind of line end as a newline."""
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        # Old code pages cannot be told apart, and a wrong guess would change a path unseen.
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _LineError(line, "the text is not UTF-8; save it as UTF-8") from None
    text = re.sub(r"\r*\n|\r", "\n", text)
    # Joining files leaves byte-order marks inside, and Windows' `copy` adds a Ctrl+Z at the end.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    if "\0" in text:  # no argument of a command can hold one
        line = text.count("\n", 0, text.index("\0")) + 1
        raise _LineError(line, "this is binary data, not text; save it as UTF-8 text")
    return text


def _trim(text: str) -> str:
    """Strip white space, including the zero-width spaces that text from the web carries."""
    return text.strip().strip("\u200b").strip()


def _parse_table(text: str) -> dict[str, list[str]]:
    """Find the header and the rows of jobs in `text`, check them, and return the columns."""
    separator = _detect_separator(text)
    rows = _parse_rows(text, separator)
    if not rows:
        raise _LineError(1, "the file is empty; it needs a header, then one row per job")
    header, *body = _without_title(rows)
    # Joined files repeat the header. With one column, such a row could as well be a value.
    body = [row for row in body if row.filled != header.filled or len(header.filled) == 1]
    if len(body) > 1 and all(map(_HEADER_RULE.fullmatch, body[0].filled)):
        del body[0]
    columns = _column_positions(header, body)
    for row in body:
        _check_row(row, header, is_last=row is body[-1])
    if separator != ",":
        _check_decimals(body)
    return {name: [row.cells[position] for row in body] for name, position in columns.items()}


def _detect_separator(text: str) -> str:
    """Return the separator that cuts most lines into equally many cells, a header among them."""
    if declared := _DECLARED_SEPARATOR.match(text):
        return declared[1]

    def score(separator: str) -> tuple[bool, int]:
        rows = _parse_rows(text[:65536], separator, strict=False)
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        if not widths:
            return False, 0
        first = next(row for row in rows if len(row.cells) > 1)
        is_table = first is rows[0] or widths.total() > len(rows) / 2
        has_header = any(row.could_be_header and len(row.cells) > 1 for row in rows)
        return is_table and has_header, max(widths.values())

    best = max(_SEPARATORS, key=score)
    return best if score(best)[0] else ","


def _parse_rows(text: str, separator: str, strict: bool = True) -> list[_Row]:
    """Split `text` into its rows that are not empty. Unless `strict`, a cell may span lines."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows: list[_Row] = []
    line = 1
    after_gap = False
    try:
        for cells in reader:
            if strict and any("\n" in cell.strip() for cell in cells):
                raise _LineError(
                    line, "a quoted cell runs over the end of the line; close its quote"
                )
            row = _Row(line, [_trim(cell) for cell in cells], after_gap)
            if row.filled:
                rows.append(row)
            line = reader.line_num + 1
            after_gap = not row.filled
    except csv.Error:
        raise _LineError(
            line, "a cell is too long; look for a quote that is never closed"
        ) from None
    return rows[1:] if _DECLARED_SEPARATOR.match(text) else rows


def _without_title(rows: list[_Row]) -> list[_Row]:
    """Drop the rows above the header, such as a title or the date of an export."""
    width = Counter(len(row.filled) for row in reversed(rows)).most_common(1)[0][0]
    for position, row in enumerate(rows[:-1]):
        if not _is_title(row, rows[position + 1 :], width):
            return rows[position:]
    return rows[-1:]


def _is_title(row: _Row, below: list[_Row], width: int) -> bool:
    """Judge whether `row` is a title above the header, in a table that is mostly `width` cells
    wide.
    """
    header = next((other for other in below[:-1][:20] if other.could_be_header), None)
    if header is None:
        return False
    if len(row.filled) == 1 and (len(header.filled) > 1 or not row.could_be_header):
        return width > 1 or any(letter in row.filled[0] for letter in " :#")
    # A row as wide as the table is its header, unless several signs say otherwise.
    signs = (
        not row.could_be_header,
        len(row.filled) != width,
        " " in "".join(row.filled) and " " not in "".join(header.filled),
        header.after_gap and not below[-1].after_gap,
        width == 1 and not below[-1].could_be_header,
    )
    return sum(signs) >= 2


def _column_positions(header: _Row, body: list[_Row]) -> dict[str, int]:
    """Check the header, and return the position of each named column."""
    columns: dict[str, int] = {}
    for position, cell in enumerate(header.cells):
        if cell and not _COLUMN_NAME.fullmatch(cell):
            raise _LineError(
                header.line, f"{cell!r} is not a column name; add a header like lr,seed"
            )
        if cell in columns:
            raise _LineError(header.line, f"two columns are named {cell!r}; rename one")
        if cell:
            columns[cell] = position
    if not body:
        raise _LineError(header.line, "there is no row under the header; add one row per job")
    return columns


def _check_row(row: _Row, header: _Row, is_last: bool) -> None:
    """Refuse a row that does not match the header, or that looks like a note or a total."""
    names = header.cells
    for position, cell in enumerate(row.cells):
        is_row_number = position == 0 and cell.isdecimal()
        if cell and not is_row_number and (position >= len(names) or not names[position]):
            cause = "name that column, or put quotes around a value that holds the separator"
            raise _LineError(row.line, f"{cell!r} is in a column that has no name; {cause}")
        if _SPACED_NUMBER.fullmatch(cell):
            raise _LineError(
                row.line, f"{cell!r} has a thousands separator; write the digits alone"
            )
    missing = [name for name in names[len(row.cells) :] if name]
    if missing:
        raise _LineError(
            row.line, f"the row ends before column {missing[0]!r}; complete or delete it"
        )
    is_note = row.after_gap and len(row.filled) == 1 and len(header.filled) > 1
    if is_note or (is_last and _TOTAL_ROW.fullmatch(row.filled[0])):
        raise _LineError(
            row.line, f"{row.filled[0]!r} looks like a note, not a job; delete the row"
        )


def _check_decimals(body: list[_Row]) -> None:
    """Refuse a cell that may be a number with a decimal comma.

    A spreadsheet that separates with semicolons writes 0.1 as 0,1, which is also a list. If other
    cells have decimal points, a comma is taken for a list unless the cell is clearly a number.
    """
    # Such a spreadsheet also writes three thousand as 3.000, so that shows no decimal point.
    has_decimal_points = any(
        _DECIMAL_POINT.fullmatch(cell) and not _DOTTED_THOUSANDS.fullmatch(cell)
        for row in body
        for cell in row.cells
    )
    suspect = _CLEAR_DECIMAL_COMMA if has_decimal_points else _DECIMAL_COMMA
    for row in body:
        for cell in filter(suspect.fullmatch, row.cells):
            number = cell.replace(".", "").replace(",", ".")
            fix = f"write {number} if that is a decimal comma, or separate the cells with commas"
            raise _LineError(row.line, f"{cell!r} may be a number or a list; {fix}")
