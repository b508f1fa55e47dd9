"""Add up GPU hours, waits and failures, and the VRAM that was reserved against what was used."""

import csv
import sys
import unicodedata
from argparse import Namespace
from typing import get_args

from gpudeck.ansi import one_line
from gpudeck.models.history import UsageKey, UsageRow
from gpudeck.units import format_duration
from gpudeck_cli.connect import connect
from gpudeck_cli.parser import Parser, past_moment
from gpudeck_cli.show.table import Cell, Column, print_table
from gpudeck_cli.show.values import percent
from gpudeck_cli.terminal import print_json, say

EXAMPLES = """
gpudeck usage --since 7d
gpudeck usage --by project --since 2031-01-01 --until 2031-04-01 --csv > q1.csv
"""

_FIGURES = (
    Column("JOBS", right=True),
    Column("FAILURES", right=True),
    Column("GPU HOURS", right=True),
    Column("CPU HOURS", right=True, drop=4),
    Column("MEAN WAIT", right=True, drop=1),
    Column("MAX WAIT", right=True, drop=3),
    Column("RESERVED GiB·h", right=True, drop=2),
    Column("USED GiB·h", right=True, drop=2),
    Column("GPU BUSY", right=True, drop=5),
)


def arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--by", choices=get_args(UsageKey), default="owner", help="what to add up by (owner)")
    add("--since", type=past_moment, metavar="WHEN", help="like 30d or 2031-05-01")
    add("--until", type=past_moment, metavar="WHEN", help="the end of the period (now)")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true", help="print CSV for a spreadsheet")
    formats.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace) -> None:
    with connect(args.url) as client:
        rows = client.usage(by=args.by, since=args.since, until=args.until)
    if args.json:
        print_json(rows)
    elif args.csv:
        _print_csv(args.by, rows)
    elif rows:
        print_table([Column(args.by.upper(), least=12), *_FIGURES], map(_cells, rows))
    else:
        say("No job ran in that period.")


def _cells(row: UsageRow) -> list[Cell]:
    return [
        row.key or "(none)",
        f"{row.jobs:,}",
        f"{row.failures:,}",
        _hours(row.gpu_hours),
        _hours(row.cpu_hours),
        format_duration(row.mean_wait_s),
        format_duration(row.max_wait_s),
        _hours(row.vram_reserved_gb_hours),
        _hours(row.vram_used_gb_hours),
        percent(row.mean_gpu_percent),
    ]


def _hours(hours: float | None) -> str | None:
    return None if hours is None else f"{hours:,.2f}"


def _print_csv(by: str, rows: list[UsageRow]) -> None:
    # Text is always quoted, so that a spreadsheet that splits at semicolons keeps it in one cell.
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
    names = [name for name in UsageRow.model_fields if name != "key"]
    writer.writerow([by, *names])
    for row in rows:
        figures = (getattr(row, name) for name in names)
        writer.writerow([_inert(row.key or ""), *(f and round(f, 4) for f in figures)])


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe leads it."""
    text = one_line(text)
    return (
        f"'{text}"
        if unicodedata.normalize("NFKC", text).lstrip().startswith(tuple("=+-@"))
        else text
    )
