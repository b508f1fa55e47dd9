"""The kinds of value that an option can have: how each is read from text and written back."""

import csv
import io
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from gpudeck import units
from gpudeck.errors import BadValue
from gpudeck.refs import parse_ref
from gpudeck.signals import parse_signal

# No argument of a command can hold this character.
_HIDDEN_COMMA = "\0"
# A quoted value is one token, so that its brackets do not count.
_AXIS_TOKEN = re.compile(r'(?:^|(?<=,)) *"(?:[^"]|"")*"|.', re.DOTALL)


@dataclass(frozen=True)
class Kind:
    """`read` takes back exactly what `write` gives. Both deal in the words that follow a flag."""

    metavar: str
    read: Callable[[Sequence[str]], Any]
    write: Callable[[Any], list[str]]
    repeats: bool = False


def _single(metavar: str, read: Callable[[str], Any], write: Callable[[Any], str] = str) -> Kind:
    return Kind(metavar, lambda words: read(words[-1]), lambda value: [write(value)])


def _listed(metavar: str, read: Callable[[str], Any]) -> Kind:
    def read_all(words: Sequence[str]) -> list[Any]:
        items = (item.strip() for word in words for item in word.split(","))
        return [read(item) for item in items if item]

    return Kind(metavar, read_all, lambda items: [",".join(map(str, items))], repeats=True)


def text(metavar: str) -> Kind:
    return _single(metavar, str)


def _read_whole(typed: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,15}", typed.strip()):
        raise BadValue(f"{typed!r} is not a whole number")
    return int(typed)


def _read_number(typed: str) -> float:
    if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?|\.[0-9]+", typed.strip()):
        raise BadValue(f"{typed!r} is not a number; write it like 4 or 0.5")
    return float(typed)


def _write_number(value: float) -> str:
    return f"{value:.12f}".rstrip("0").removesuffix(".")


def _write_size(gib: float | str) -> str:
    if isinstance(gib, str):
        return gib
    short = units.format_size(gib)
    return short if units.parse_size(short) == gib else f"{_write_number(gib)}G"


def _read_vram(typed: str) -> float | str:
    return "auto" if typed.strip().lower() == "auto" else units.parse_size(typed)


def _write_duration(seconds: float) -> str:
    short = units.format_duration(seconds)
    return short if units.parse_duration(short) == seconds else f"{_write_number(seconds)}s"


def _read_moment(typed: str) -> str:
    return units.parse_moment(typed, time.time(), ahead=True).isoformat()


def _write_moment(value: datetime | str) -> str:
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    return moment.astimezone().replace(tzinfo=None).isoformat(timespec="seconds")


def _read_warning(typed: str) -> str:
    """Check `USR1` or `USR1@90`. `read_options` moves the time to a field of its own."""
    name, at, before = typed.partition("@")
    return parse_signal(name) + (f"@{_write_number(units.parse_duration(before))}" if at else "")


def _read_axis(typed: str) -> dict[str, Any]:
    key, _, values = typed.partition("=")
    text = io.StringIO(_hide_bracketed_commas(values), newline="")
    try:
        rows = list(csv.reader(text, skipinitialspace=True, strict=True))
    except csv.Error:
        rows = []
    if not key.strip() or len(rows) != 1 or not rows[0]:
        raise BadValue(
            f"{typed!r} is not a key with values; write it like lr=0.1,0.01, "
            'with a value that holds a comma in "quotes"'
        )
    return {"key": key.strip(), "values": [cell.replace(_HIDDEN_COMMA, ",") for cell in rows[0]]}


def _hide_bracketed_commas(values: str) -> str:
    """Keep `[64,64]` in one piece for the CSV reader. An unclosed bracket is ordinary text."""
    tokens = _AXIS_TOKEN.findall(values)
    commas_by_open_bracket: list[list[int]] = []
    for place, token in enumerate(tokens):
        if token in ("(", "[", "{"):
            commas_by_open_bracket.append([])
        elif commas_by_open_bracket and token in (")", "]", "}"):
            for comma in commas_by_open_bracket.pop():
                tokens[comma] = tokens[comma].replace(",", _HIDDEN_COMMA)
        elif commas_by_open_bracket and "," in token:
            commas_by_open_bracket[-1].append(place)
    return "".join(tokens)


def _write_axis(axis: dict[str, Any]) -> str:
    def cell(value: str) -> str:
        plain = re.fullmatch(r'[^\s,"()\[\]{}]+', value)
        return value if plain else '"' + value.replace('"', '""') + '"'

    return f"{axis['key']}={','.join(map(cell, axis['values']))}"


SWITCH = Kind("", lambda words: words == ["yes"], lambda on: ["yes" if on else "no"])
WHOLE = _single("N", _read_whole)
NUMBER = _single("N", _read_number, _write_number)
SIZE = _single("SIZE", units.parse_size, _write_size)
VRAM = _single("SIZE", _read_vram, _write_size)
DURATION = _single("TIME", units.parse_duration, _write_duration)
MOMENT = _single("WHEN", _read_moment, _write_moment)
WARNING = _single("SIGNAL[@TIME]", _read_warning)
TAGS = _listed("TAG", str)
CODES = _listed("CODES", _read_whole)
JOBS = _listed("JOBS", lambda typed: str(parse_ref(typed)))
SWEEP = Kind(
    "KEY=A,B",
    lambda words: [_read_axis(word) for word in words],
    lambda axes: [_write_axis(axis) for axis in axes],
    repeats=True,
)
