"""Reads a job trace: a CSV file with one job a row, sorted by submit time."""

import csv
from dataclasses import dataclass, fields
from math import isfinite
from pathlib import Path

from gpudeck_broker.core.estimator import Traits


class TraceError(Exception):
    """The trace cannot be read; the message says why."""


@dataclass(frozen=True, slots=True)
class TraceJob:
    """One row of a trace. An empty cell is 0 or "", but an empty `requested_s` is None."""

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
    def ran(self) -> bool:
        """Whether the job ever started. Traces also list jobs that were cancelled while queued."""
        return self.run_s > 0

    @property
    def completed(self) -> bool:
        """Whether the job succeeded, which is assumed if the trace does not say."""
        return self.status in ("completed", "")

    def traits(self) -> Traits:
        """Return what the broker would know at submit. A trace has no commands, only names."""
        return Traits(
            owner=self.user,
            cmd=("job",),
            name=self.name or None,
            gpus=self.gpus,
            cpus=self.cpus or 1,
            limit_s=self.requested_s,
        )


def read_trace(path: Path) -> list[TraceJob]:
    """Return the jobs of a trace file, or raise a `TraceError` that names the fault."""
    try:
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            reader = csv.DictReader(file)
            _check_header(path, list(reader.fieldnames or ()))
            return [_parse_row(cells, f"{path}, line {reader.line_num}") for cells in reader]
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}.") from error


def _check_header(path: Path, header: list[str]) -> None:
    missing = [name for name in ("submit_s", "run_s") if name not in header]
    if missing:
        columns = ", ".join(field.name for field in fields(TraceJob))
        raise TraceError(f"{path} has no column {missing[0]}; a trace has {columns}.")


def _parse_row(cells: dict[str, str], place: str) -> TraceJob:
    def text(column: str) -> str:
        return (cells.get(column) or "").strip()

    def number(column: str) -> float:
        try:
            value = float(text(column) or 0)
            if isfinite(value):
                return max(value, 0.0)
        except ValueError:
            pass
        raise TraceError(f"{place}: {column} is {text(column)!r}, which is no number.")

    return TraceJob(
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
