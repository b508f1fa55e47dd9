"""The `metrics` command: one job's curves, or the ranked table of an array or a range."""

import math
from argparse import Namespace
from collections.abc import Sequence

from gpudeck.leaderboard import Leaderboard
from gpudeck.metric_text import metric_text, ordered_metrics, trend_text
from gpudeck.models.job import Job
from gpudeck.models.metrics import JobMetrics, MetricPoint
from gpudeck_cli.commands import Command
from gpudeck_cli.connect import connect
from gpudeck_cli.job_refs import add_job_argument, expand_ref, single_job_id
from gpudeck_cli.output.spreadsheet import print_csv
from gpudeck_cli.output.table import Cell, TableColumn, print_table
from gpudeck_cli.parser import Parser, UsageError
from gpudeck_cli.terminal import print_json, print_note

_TREND_WIDTH = 24
_JSON_FIELDS = {"id", "array_index", "name", "state", "sweep_values", "metrics"}
_SUMMARY_COLUMNS = (
    TableColumn("METRIC", min_width=12),
    TableColumn("LATEST", right=True),
    TableColumn("STEP", right=True),
    TableColumn("MIN", right=True, drop_rank=1),
    TableColumn("MAX", right=True, drop_rank=1),
    TableColumn("TREND", drop_rank=2),
)
_HOW_METRICS_ARE_READ = "they are read from output lines such as `step 100 loss=0.42`."


class MetricsCommand(Command):
    """Show the loss and other metrics that a job has printed, or rank an array's members.

    For one job, --csv and --json print every point of its curves. An array's table shows each
    member's latest run, sorted by validation loss or, if there is none, by training loss.
    """

    examples = """
    gpudeck metrics 7
    gpudeck metrics 7 --csv > curves.csv
    gpudeck metrics A42
    gpudeck metrics A42 --sort accuracy --reverse
    """

    def add_arguments(self, parser: Parser) -> None:
        add = parser.add_argument
        add_job_argument(parser)
        add("--sort", metavar="METRIC", help="sort the table by this metric or sweep key")
        add("--reverse", action="store_true", help="put the highest value first")
        parser.add_csv_or_json()

    def run(self, args: Namespace) -> None:
        job_id = single_job_id([args.job])
        if job_id is not None and (args.sort or args.reverse):
            raise UsageError("--sort and --reverse are for an array (A42) or a range (3-9).")
        with connect(args.url) as client:
            if job_id is None:
                _print_leaderboard(Leaderboard(expand_ref(client, args.job)), args)
            else:
                _print_curves(job_id, client.metrics(job_id), args)


def _print_curves(job_id: int, metrics: JobMetrics, args: Namespace) -> None:
    names = [name for name in ordered_metrics(metrics.series, metrics.main) if metrics.series[name]]
    if args.json:
        print_json(metrics)
    elif args.csv:
        print_csv(
            ("metric", "step", "value", "at"),
            (
                (name, point.step, math.nan if point.value is None else point.value, point.at)
                for name in names
                for point in metrics.series[name]
            ),
        )
    elif names:
        print_table(_SUMMARY_COLUMNS, (_summary_row(name, metrics.series[name]) for name in names))
    else:
        print_note(f"Job {job_id} has no metrics; {_HOW_METRICS_ARE_READ}")


def _summary_row(name: str, points: Sequence[MetricPoint]) -> list[Cell]:
    values = [point.value for point in points]
    numbers = [value for value in values if value is not None]
    return [
        name,
        metric_text(values[-1]),
        str(points[-1].step),
        metric_text(min(numbers, default=None)),
        metric_text(max(numbers, default=None)),
        trend_text(values, _TREND_WIDTH),
    ]


def _print_leaderboard(board: Leaderboard, args: Namespace) -> None:
    sort_column = board.column_named(args.sort) if args.sort else board.default_column
    jobs = board.ranked(sort_column, reverse=args.reverse)
    if args.json:
        print_json([job.model_dump(include=_JSON_FIELDS) for job in jobs])
        return
    if args.csv:
        print_csv(
            ["id", "state", *map(board.title, board.columns)],
            ([job.id, job.state, *(column.value(job) for column in board.columns)] for job in jobs),
        )
        return
    # On a narrow terminal the last columns go first, but never the one that gives the order.
    headings = [
        TableColumn(board.title(column), right=True, drop_rank=0 if column == sort_column else n)
        for n, column in enumerate(board.columns, 1)
    ]
    print_table(
        [TableColumn("ID", right=True), TableColumn("STATE"), *headings],
        (_leaderboard_row(board, job) for job in jobs),
    )
    if not board.metric_columns:
        print_note(f"These jobs have no metrics; {_HOW_METRICS_ARE_READ}", "dim")


def _leaderboard_row(board: Leaderboard, job: Job) -> list[Cell]:
    return [job.id, job.state.value, *(column.text(job) or None for column in board.columns)]
