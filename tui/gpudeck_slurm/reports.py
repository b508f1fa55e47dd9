"""Prints the tables of Slurm's accounting commands: sacct, sacctmgr and sshare."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic

from gpudeck.ansi import one_line
from gpudeck.errors import GpudeckError
from gpudeck_slurm.flags import Flag, Flags
from gpudeck_slurm.formats import Row

REPORT_FLAGS = (Flag("n noheader"), Flag("p parsable"), Flag("P parsable2"))


@dataclass(frozen=True)
class ReportField(Generic[Row]):
    """A column of a report. A negative width aligns the column to the left."""

    title: str
    width: int
    read: Callable[[Row], object]

    def pad(self, text: str, cut_mark: str) -> str:
        width = abs(self.width)
        if len(text) > width:
            text = text[: width - len(cut_mark)] + cut_mark
        return text.ljust(width) if self.width < 0 else text.rjust(width)


def choose_fields(
    names: Iterable[str], fields: Sequence[ReportField[Row]]
) -> list[ReportField[Row]]:
    """Find fields by names such as `JobID`, `elap` or `State%-20`. `ALL` names every field."""
    chosen: list[ReportField[Row]] = []
    for typed in names:
        match = re.fullmatch(r"\s*(\w+)(?:%(-?[0-9]{1,4}))?\s*", typed)
        name = match[1].lower() if match else None
        if match and name == "all":
            chosen += (replace(each, width=int(match[2] or 0) or each.width) for each in fields)
            continue
        matches = [field for field in fields if name and field.title.lower().startswith(name)]
        if not match or not matches:
            known = ", ".join(field.title for field in fields)
            raise GpudeckError(f'Invalid field requested: "{typed}". gpudeck has {known}.')
        field = min(matches, key=lambda field: len(field.title))
        chosen.append(replace(field, width=int(match[2] or 0) or field.width))
    return chosen


def print_report(
    fields: Sequence[ReportField[Row]], rows: Iterable[Row], flags: Flags, delimiter: str = "|"
) -> None:
    """Print a table in the form that `REPORT_FLAGS` choose. None is printed as nothing."""
    is_parsable = "parsable" in flags or "parsable2" in flags

    def print_line(values: Sequence[object], cut_mark: str = "+") -> None:
        texts = ["" if value is None else one_line(str(value)) for value in values]
        if is_parsable:
            print(delimiter.join(texts), end="\n" if "parsable2" in flags else f"{delimiter}\n")
        else:
            cells = zip(fields, texts, strict=True)
            print("".join(f"{field.pad(text, cut_mark)} " for field, text in cells))

    if "noheader" not in flags:
        print_line([field.title for field in fields], cut_mark="")
        if not is_parsable:
            print_line(["-" * abs(field.width) for field in fields])
    for row in rows:
        print_line([field.read(row) for field in fields])
