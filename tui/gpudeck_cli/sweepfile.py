"""Reads sweep tables and lists of commands, in the forms in which people save them."""

import codecs
import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from gpudeck.errors import GpudeckError

_MOST_BYTES = 64 * 1024 * 1024
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SEPARATORS = "\t;,|"
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_NAME = re.compile(r"-{0,2}[^\W\d][^{}\n,;|\t:]*")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+(?:\.\d{3})*,\d+(?:[eE][-+]?\d+)?")
_NO_LIKELY_LIST = re.compile(r"[-+]?(?:0|[1-9]\d*),0\d+(?:[eE][-+]?\d+)?")
_DOTTED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+")
_DECIMAL_POINT = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?")
_SPACED_NUMBER = re.compile(r"[-+]?\d{1,3}(?:[\xa0\u202f]\d{3})+(?:[.,]\d+)?")
_RULE = re.compile(r":?[-=]+:?|\(\w*\)")
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_SUMMARY = re.compile(r"(?:grand |sub)?totals?\b.*", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]
    after_gap: bool

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def is_names(self) -> bool:
        return all(map(_NAME.fullmatch, self.filled))


class _Fault(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}.")


def read_sweep_file(path: Path) -> dict[str, list[str]]:
    """Each column's values, under its name in the header. A row is one job."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise GpudeckError(f"Cannot read the sweep file {path}: {error.strerror}.") from error
    if len(data) > _MOST_BYTES:
        raise GpudeckError(f"{path} is larger than 64 MiB; is it the right file?")
    if data.startswith(_WORKBOOKS):
        raise GpudeckError(f"{path} is a workbook; save its sheet as CSV and pass that.")
    try:
        return _table(_CODE_FENCE.sub("", _decode(data)))
    except _Fault as fault:
        raise GpudeckError(f"{path}, {fault}") from None


def read_command_lines(data: bytes) -> list[str]:
    """One command a line. Blank lines and comments are left out; a final backslash continues."""
    text = re.sub(r"(?m)^[ \t]*#.*", "", _CODE_FENCE.sub("", _decode_input(data)))
    lines = map(_trim, re.sub(r"(?<!\\)((?:\\\\)*)\\\n", r"\1", text).split("\n"))
    if commands := [line for line in lines if line]:
        return commands
    raise GpudeckError("Standard input holds no command; give one command a line.")


def read_value_lines(data: bytes) -> list[str]:
    """Return each line that is not blank exactly as it is, since it may be the name of a file."""
    if values := [line for line in _decode_input(data).split("\n") if line.strip()]:
        return values
    raise GpudeckError("Standard input is empty; give one value a line.")


def _decode_input(data: bytes) -> str:
    try:
        return _decode(data)
    except _Fault as fault:
        raise GpudeckError(f"Standard input, {fault}") from None


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and data[:2].count(0) == 1:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Old code pages cannot be told apart, and a wrong guess would change a path unseen.
        line = data.count(b"\n", 0, error.start) + 1
        raise _Fault(line, "the text is not UTF-8; save it as UTF-8") from None
    text = re.sub(r"\r*\n|\r", "\n", text.replace("\ufeff", "")).rstrip("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise _Fault(line, "this is binary data, not text; save it as UTF-8 text")
    return text


def _trim(text: str) -> str:
    return text.strip().strip("\u200b").strip()


def _table(text: str) -> dict[str, list[str]]:
    separator = _separator(text)
    rows = _rows(text, separator)
    if not rows:
        raise _Fault(1, "the file is empty; it needs a header, then one row a job")
    header, *body = _without_title(rows)
    body = [row for row in body if row.filled != header.filled or len(header.filled) == 1]
    if len(body) > 1 and all(map(_RULE.fullmatch, body[0].filled)):
        del body[0]
    columns = _columns(header, body)
    for row in body:
        _check_row(row, header, is_last=row is body[-1])
    if separator != ",":
        _check_decimals(body)
    return {name: [row.cells[place] for row in body] for name, place in columns.items()}


def _separator(text: str) -> str:
    """The one that cuts the most lines into the same number of cells, a header among them."""
    if declared := _DECLARED_SEPARATOR.match(text):
        return declared[1]

    def fit(separator: str) -> tuple[bool, int]:
        rows = _rows(text[:65536], separator, strict=False)
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        if not widths:
            return False, 0
        first = next(row for row in rows if len(row.cells) > 1)
        is_table = first is rows[0] or widths.total() > len(rows) / 2
        has_header = any(row.is_names and len(row.cells) > 1 for row in rows)
        return is_table and has_header, max(widths.values())

    best = max(_SEPARATORS, key=fit)
    return best if fit(best)[0] else ","


def _rows(text: str, separator: str, strict: bool = True) -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows: list[_Row] = []
    line, after_gap = 1, False
    try:
        for cells in reader:
            if strict and any("\n" in cell.strip() for cell in cells):
                raise _Fault(line, "a quoted cell runs over the end of the line; close its quote")
            row = _Row(line, [_trim(cell) for cell in cells], after_gap)
            if row.filled:
                rows.append(row)
            line, after_gap = reader.line_num + 1, not row.filled
    except csv.Error:
        raise _Fault(line, "a cell is too long; look for a quote that is never closed") from None
    return rows[1:] if _DECLARED_SEPARATOR.match(text) else rows


def _without_title(rows: list[_Row]) -> list[_Row]:
    width = Counter(len(row.filled) for row in reversed(rows)).most_common(1)[0][0]
    for place, row in enumerate(rows[:-1]):
        if not _is_title(row, rows[place + 1 :], width):
            return rows[place:]
    return rows[-1:]


def _is_title(row: _Row, below: list[_Row], width: int) -> bool:
    header = next((other for other in below[:-1][:20] if other.is_names), None)
    if header is None:
        return False
    if len(row.filled) == 1 and (len(header.filled) > 1 or not row.is_names):
        return width > 1 or any(letter in row.filled[0] for letter in " :#")
    # A row as wide as the table is its header, unless several signs say otherwise.
    signs = (
        not row.is_names,
        len(row.filled) != width,
        " " in "".join(row.filled) and " " not in "".join(header.filled),
        header.after_gap and not below[-1].after_gap,
        width == 1 and not below[-1].is_names,
    )
    return sum(signs) >= 2


def _columns(header: _Row, body: list[_Row]) -> dict[str, int]:
    columns: dict[str, int] = {}
    for place, cell in enumerate(header.cells):
        if cell and not _NAME.fullmatch(cell):
            raise _Fault(header.line, f"{cell!r} is no column name; add a header like lr,seed")
        if cell in columns:
            raise _Fault(header.line, f"two columns are named {cell!r}; rename one")
        if cell:
            columns[cell] = place
    if not body:
        raise _Fault(header.line, "there is no row under the header; add one row a job")
    return columns


def _check_row(row: _Row, header: _Row, is_last: bool) -> None:
    names = header.cells
    for place, cell in enumerate(row.cells):
        is_row_number = place == 0 and cell.isdecimal()
        if cell and not is_row_number and (place >= len(names) or not names[place]):
            cause = "name that column, or put quotes around a value that holds the separator"
            raise _Fault(row.line, f"{cell!r} stands under no column name; {cause}")
        if _SPACED_NUMBER.fullmatch(cell):
            raise _Fault(row.line, f"{cell!r} has a thousands separator; write the digits alone")
    if missing := next(filter(None, names[len(row.cells) :]), None):
        raise _Fault(row.line, f"the row ends before column {missing!r}; complete or delete it")
    is_note = row.after_gap and len(row.filled) == 1 < len(header.filled)
    if is_note or (is_last and _SUMMARY.fullmatch(row.filled[0])):
        raise _Fault(row.line, f"{row.filled[0]!r} looks like a note, not a job; delete the row")


def _check_decimals(body: list[_Row]) -> None:
    """A spreadsheet that separates with semicolons writes 0.1 as 0,1, which is also a list."""
    # Such a spreadsheet also writes three thousand as 3.000, so that shows no decimal point.
    has_decimal_points = any(
        _DECIMAL_POINT.fullmatch(cell) and not _DOTTED_THOUSANDS.fullmatch(cell)
        for row in body
        for cell in row.cells
    )
    suspect = _NO_LIKELY_LIST if has_decimal_points else _DECIMAL_COMMA
    for row in body:
        if cell := next(filter(suspect.fullmatch, row.cells), None):
            number = cell.replace(".", "").replace(",", ".")
            fix = f"write {number} if that is a decimal comma, or separate the cells with commas"
            raise _Fault(row.line, f"{cell!r} may be a number or a list; {fix}")
