"""Reads a job trace: a CSV file with one job a row, sorted by submit time."""

import csv
from dataclasses import dataclass, fields
from math import isfinite
from pathlib import Path

from gpudeck_broker.core.estimator import Traits


class TraceError(Exception):
    """The trace cannot be read; the message says why."""


@dataclass(frozen=True, slots=True)
class Row:
    """An empty cell is 0 or "", but an empty `requested_s` is None."""

    submit_s: float
    run_s: float
    user: str
    name: str
    gpus: int
    cpus: int
    requested_s: float | None
    status: str
    wait_s: float

    @property
    def completed(self) -> bool:
        return self.status in ("completed", "")


def read_trace(path: Path) -> list[Row]:
    try:
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            reader = csv.DictReader(file)
            _check_header(path, list(reader.fieldnames or ()))
            return [_row(cells, f"{path}, line {reader.line_num}") for cells in reader]
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}.") from error


def traits(row: Row) -> Traits:
    """The job as the broker would know it at submit. A trace has no commands, only names."""
    return Traits(
        owner=row.user,
        cmd=("job",),
        name=row.name or None,
        gpus=row.gpus,
        cpus=row.cpus or 1,
        limit_s=row.requested_s,
    )


def _check_header(path: Path, header: list[str]) -> None:
    if missing := [name for name in ("submit_s", "run_s") if name not in header]:
        columns = ", ".join(field.name for field in fields(Row))
        raise TraceError(f"{path} has no column {missing[0]}; a trace has {columns}.")


def _row(cells: dict[str, str], place: str) -> Row:
    def text(column: str) -> str:
        return (cells.get(column) or "").strip()

    def number(column: str) -> float:
        try:
            if isfinite(value := float(text(column) or 0)):
                return max(value, 0.0)
        except ValueError:
            pass
        raise TraceError(f"{place}: {column} is {text(column)!r}, which is no number.")

    return Row(
        submit_s=number("submit_s"),
        run_s=number("run_s"),
        user=text("user"),
        name=text("name"),
        gpus=int(number("gpus")),
        cpus=int(number("cpus")),
        requested_s=number("requested_s") or None,
        status=text("status").lower(),
        wait_s=number("wait_s"),
    )
