"""Rewrites the rows of printed tables as `name=value` text, which the other parsers then read."""

import re
from collections import deque

from gpudeck.metric_names import is_result
from gpudeck_agent.log_parsing.values import NUMBER

_BORDER = re.compile(r"[|│┃]")
_WIDE_GAP = re.compile(r"\s*[|│┃\t,]\s*|\s{2,}")
_ANY_GAP = re.compile(r"[\s|│┃,]+")
_NUMBER = re.compile(NUMBER)
_FIGURE = re.compile(rf"(?:{NUMBER})[%a-zA-Z]{{0,3}}|\d+/\d+|\d+(?::\d\d)+")
_NAME = re.compile(r"[A-Za-z][\w@./()\-% ]{0,40}")
_TRAILING_BAR = re.compile(r":? +\d+%(?:\|| [━─╸])")
_BLANK_CELLS = {"all", "-", "None", "n/a"}
_HEADERS_KEPT = 3


class TableReader:
    """Remembers the latest header rows, so as to name the numbers in the rows below them."""

    def __init__(self) -> None:
        self._headers: deque[list[str]] = deque(maxlen=_HEADERS_KEPT)
        self._section = ""

    def rewrite(self, text: str) -> str:
        """Return a table's row with a name before each number, and any other line unchanged."""
        if "=" in text and "%" not in text:
            return text
        bar = _TRAILING_BAR.search(text)
        body, rest = (text[: bar.start()], text[bar.start() :]) if bar else (text, "")
        cells = _split(_WIDE_GAP, body)
        if _BORDER.match(body.lstrip()) and 0 < len(cells) <= 2:
            pair = self._name_and_value(cells)
            if pair:
                return pair
        if _is_header(cells) or (len(cells) == 1 and _is_plain_header(cells[0].split())):
            self._remember(cells if len(cells) > 1 else cells[0].split())
            return text
        row = self._named_row(_split(_ANY_GAP, body)) if self._headers else None
        return f"{row} {rest.lstrip(':')}" if row else text

    def _name_and_value(self, cells: list[str]) -> str | None:
        """Read a table that has one name and value in each row, under headings like `train/`."""
        if len(cells) == 1:
            self._section = cells[0] if cells[0].endswith("/") else ""
        elif _NAME.fullmatch(cells[0]) and _NUMBER.fullmatch(cells[1]):
            return f"| {self._section}{cells[0].replace(' ', '_')}={cells[1]}"
        return None

    def _remember(self, cells: list[str]) -> None:
        names = [re.sub(r"[ (]+", "_", cell).replace(")", "") for cell in cells]
        if names in self._headers:
            self._headers.remove(names)
        self._headers.appendleft(names)

    def _named_row(self, cells: list[str]) -> str | None:
        """Pair a row with the newest header of as many columns. Rows of one class are left out."""
        if not all(_FIGURE.fullmatch(cell) or cell in _BLANK_CELLS for cell in cells):
            return None
        names = next((names for names in self._headers if len(names) == len(cells)), None)
        return ", ".join(map("{}={}".format, names, cells)) if names else None


def _split(gap: re.Pattern[str], text: str) -> list[str]:
    return [cell for cell in gap.split(text.strip()) if cell]


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and all(map(_is_column_name, cells)) and any(map(is_result, cells))


def _is_column_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(cell)) and not any(map(_FIGURE.fullmatch, cell.split()))


def _is_plain_header(words: list[str]) -> bool:
    """Return whether words with single spaces are a header, which must start with a counter."""
    return words[0].lower() in ("epoch", "step", "iter") and _is_header(words)
