"""Writes values and tables as Slurm does, since scripts cut its output by column and separator."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Generic, TypeVar

from gpudeck.ansi import one_line
from gpudeck.errors import GpudeckError

Row = TypeVar("Row")

NULL = "(null)"
_WIDEST = 10_000
_NAMED_WIDTH = 20


def short_duration(seconds: float | None) -> str:
    """Write a length of time as squeue and sinfo do: 0:04, 1:30:00 or 2-00:00:00."""
    if seconds is None:
        return "UNLIMITED"
    text = long_duration(seconds)
    return text if "-" in text else text.removeprefix("00:").removeprefix("0")


def long_duration(seconds: float | None) -> str:
    """Write a length of time as sacct and scontrol do: 00:00:04 or 2-00:00:00."""
    if seconds is None:
        return "UNLIMITED"
    minutes, second = divmod(max(0, int(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hour:02}:{minute:02}:{second:02}"


def timestamp(moment: datetime | None, missing: str = "Unknown") -> str:
    """Write a moment in local time, in any strftime format that SLURM_TIME_FORMAT gives."""
    pattern = os.environ.get("SLURM_TIME_FORMAT", "")
    if moment is None:
        return missing
    return moment.astimezone().strftime(pattern if "%" in pattern else "%Y-%m-%dT%H:%M:%S")


def memory(gib: float | None, unit: str | None = None) -> str:
    """Write a size in `unit` (K to P), or else in the largest unit that gives a whole number."""
    if not gib:
        return "0"
    mib = round(gib * 1024)
    sizes = {name: mib / 1024 ** (power - 1) for power, name in enumerate("KMGTP")}
    unit = unit or next(name for name in "PTGM" if sizes[name].is_integer())
    return f"{sizes[unit]:.{0 if sizes[unit].is_integer() else 2}f}{unit}"


def format_tres(amounts: Mapping[str, object]) -> str:
    """Write amounts of resources as `cpu=2,mem=2G`, leaving out each that is zero."""
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)


def print_date() -> None:
    """Print the line with which the `--long` forms begin."""
    print(datetime.now(UTC).astimezone().strftime("%a %b %d %H:%M:%S %Y"))


# The tables of squeue and sinfo


@dataclass(frozen=True)
class Field(Generic[Row]):
    """Something that squeue or sinfo can show."""

    letter: str | None
    """The field's letter in `--format`."""
    name: str | None
    """The field's name in `--Format`, in lower case."""
    title: str
    read: Callable[[Row], object]
    order: Callable[[Row], float] | None = None
    """What to sort by, if not by the text."""


@dataclass(frozen=True)
class FormatColumn(Generic[Row]):
    """A field's place in a line. A width of 0 means as wide as each value is."""

    field: Field[Row]
    width: int = 0
    is_right_aligned: bool = False
    prefix: str = ""
    suffix: str = ""

    def cell(self, value: object) -> str:
        text = one_line(str(value))
        if self.width:
            text = text[: self.width]
            text = text.rjust(self.width) if self.is_right_aligned else text.ljust(self.width)
        return f"{self.prefix}{text}{self.suffix}"


def parse_format(text: str, fields: Sequence[Field[Row]]) -> list[FormatColumn[Row]]:
    """Read a `--format`, such as `%.18i %9P|%j`."""
    if text == "%all":
        return [FormatColumn(field, suffix="|") for field in fields if field.letter]
    prefix, *parts = text.split("%")
    columns = []
    for part in parts:
        match = re.fullmatch(r"(\.?)([0-9]{0,9})(.?)(.*)", part, re.DOTALL)
        assert match
        dot, digits, letter, suffix = match.groups()
        field = field_for_letter(letter, fields)
        columns.append(
            FormatColumn(field, min(int(digits or 0), _WIDEST), bool(dot), prefix, suffix)
        )
        prefix = ""
    if not columns:
        raise GpudeckError(f"The format {text!r} has no field; write it like '%i %T'.")
    return columns


def parse_named_format(text: str, fields: Sequence[Field[Row]]) -> list[FormatColumn[Row]]:
    """Read a `--Format`, such as `JobID,State:.12,Name:|`."""
    by_name = {field.name: field for field in fields if field.name}
    columns = []
    for part in text.split(","):
        name, has_layout, layout = part.partition(":")
        if name.lower() not in by_name:
            known = ", ".join(sorted(by_name))
            raise GpudeckError(f"Invalid format specification: {name}. gpudeck has {known}.")
        match = re.fullmatch(r"(\.?)([0-9]{0,9})(.*)", layout, re.DOTALL)
        assert match
        width = min(int(match[2] or 0), _WIDEST) if has_layout else _NAMED_WIDTH
        columns.append(FormatColumn(by_name[name.lower()], width, bool(match[1]), suffix=match[3]))
    return columns


def field_for_letter(letter: str, fields: Sequence[Field[Row]]) -> Field[Row]:
    field = next((field for field in fields if field.letter == letter), None)
    if field is None:
        known = " ".join(sorted(f"%{field.letter}" for field in fields if field.letter))
        raise GpudeckError(f"Invalid format specification: %{letter}. gpudeck has {known}.")
    return field


def sort_rows(rows: list[Row], keys: str, fields: Sequence[Field[Row]]) -> None:
    """Sort by a `--sort`, such as `P,-t`."""
    for key in reversed(keys.split(",")):
        field = field_for_letter(key.lstrip("+-"), fields)
        rows.sort(key=field.order or _text_of(field), reverse=key.startswith("-"))


def _text_of(field: Field[Row]) -> Callable[[Row], str]:
    return lambda row: str(field.read(row))


def print_table(
    columns: Sequence[FormatColumn[Row]], rows: Iterable[Row], *, has_header: bool
) -> None:
    if has_header:
        print("".join(column.cell(column.field.title) for column in columns))
    for row in rows:
        print("".join(column.cell(column.field.read(row)) for column in columns))
