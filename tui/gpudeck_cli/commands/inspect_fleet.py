"""The commands that look at the fleet and its history: `workers`, `events`, `usage`, `report`."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from gpudeck import limits
from gpudeck.booking_text import summary_text
from gpudeck.display import changes_text
from gpudeck.errors import BadValue, GpudeckError, did_you_mean, needs_extra
from gpudeck.models.history import Event, UsageKey, UsageRow
from gpudeck.models.worker import Worker
from gpudeck.refs import parse_ref
from gpudeck.units import format_duration, plural
from gpudeck_cli.commands import Command
from gpudeck_cli.connect import connect
from gpudeck_cli.follow import retry_until_reachable
from gpudeck_cli.job_refs import parse_job_id
from gpudeck_cli.output.spreadsheet import print_csv
from gpudeck_cli.output.table import Cell, TableColumn, print_table
from gpudeck_cli.output.values import format_percent, format_time
from gpudeck_cli.output.workers import print_cards, print_workers
from gpudeck_cli.parser import Parser, UsageError, argument_type, past_moment, whole_number
from gpudeck_cli.terminal import print_json, print_line, print_note, warn

_EVENT_POLL_S = 0.5
_EVENT_COLUMNS = (
    TableColumn("TIME", drop_rank=1),
    TableColumn("EVENT"),
    TableColumn("JOB", right=True),
    TableColumn("SOURCE", drop_rank=2),
    TableColumn("DETAIL", min_width=20),
)
_USAGE_COLUMNS = (
    TableColumn("JOBS", right=True),
    TableColumn("FAILURES", right=True),
    TableColumn("GPU HOURS", right=True),
    TableColumn("IDLE", right=True),
    TableColumn("BOOKED", right=True),
    TableColumn("CPU HOURS", right=True, drop_rank=4),
    TableColumn("MEAN WAIT", right=True, drop_rank=1),
    TableColumn("MAX WAIT", right=True, drop_rank=3),
    TableColumn("RESERVED GiB·h", right=True, drop_rank=2),
    TableColumn("USED GiB·h", right=True, drop_rank=2),
    TableColumn("GPU BUSY", right=True, drop_rank=5),
)


class WorkersCommand(Command):
    """List the workers (hosts), with the free resources of each. Name hosts to see their GPUs
    too."""

    examples = """
    gpudeck workers
    gpudeck workers --cards
    gpudeck workers gpu1 --json
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.add_argument(
            "hosts", nargs="*", default=[], metavar="HOST", help="show only these hosts"
        )
        parser.add_argument(
            "--cards", action="store_true", help="list each GPU, and who is using it"
        )
        parser.add_json()

    def run(self, args: Namespace) -> None:
        with connect(args.url) as client:
            workers = _select_workers(client.workers(), args.hosts)
        if args.json:
            print_json(workers)
            return
        if not workers:
            print_note("No worker has joined yet; run `gpudeck agent` on a host.")
            return
        print_workers(workers)
        if (args.cards or args.hosts) and any(worker.gpus for worker in workers):
            print_line()
            print_cards(workers)
        for worker in workers:
            _print_remarks(worker, with_notes=bool(args.hosts))


def _select_workers(workers: list[Worker], hosts: list[str]) -> list[Worker]:
    """Return the workers named in `hosts`, or all of them if none is named."""
    by_host = {worker.host: worker for worker in workers}
    for host in hosts:
        if host not in by_host:
            guess = did_you_mean(host, by_host)
            raise GpudeckError(f"There is no worker {host!r}{guess}; see `gpudeck workers`.")
    return [by_host[host] for host in hosts or by_host]


def _print_remarks(worker: Worker, *, with_notes: bool) -> None:
    """Print why a worker is drained, its warnings and, if asked, its less urgent notes."""
    warnings = list(worker.warnings)
    reason = worker.drain_reason
    if reason:
        warnings.insert(0, reason if reason.startswith("drained") else f"drained: {reason}")
    warnings += map(summary_text, worker.maintenance)
    for warning in warnings:
        print_note(f"{worker.host}: {warning}", "yellow")
    if with_notes:
        for note in worker.notes:
            print_note(f"{worker.host}: {note}", "dim")


class EventsCommand(Command):
    """List the events of jobs and workers, oldest first."""

    examples = """
    gpudeck events --job 7
    gpudeck events --since 2h --event job_failed
    gpudeck events -f --json
    """

    def add_arguments(self, parser: Parser) -> None:
        add = parser.add_argument
        count = whole_number(1, limits.PAGE_SIZE)
        add(
            "--since",
            type=past_moment,
            metavar="WHEN",
            help="only events since this time, like 2h (ago) or 2031-05-01",
        )
        add("--job", type=parse_job_id, metavar="ID", help="only this job's events")
        add("--project", metavar="NAME", help="only this project's events")
        add("--event", metavar="NAME", help="only events of this type, like job_failed")
        add("--source", metavar="NAME", help="only events from this source, like broker or worker")
        add(
            "-n",
            "--limit",
            type=count,
            default=100,
            metavar="N",
            help="show the latest N events (default: 100)",
        )
        add(
            "-f",
            "--follow",
            action="store_true",
            help="keep printing new events; with --json, one event per line",
        )
        parser.add_json()

    def run(self, args: Namespace) -> None:
        filters = {name: getattr(args, name) for name in ("since", "project", "event", "source")}
        with connect(args.url) as client:
            fetch = partial(client.events, job_id=args.job, limit=args.limit, **filters)
            events = fetch()
            if args.follow:
                _follow_events(fetch, events, as_json=args.json)
            elif args.json:
                print_json(events)
            elif events:
                rows = (
                    [
                        format_time(event.ts),
                        event.event,
                        event.job_id,
                        event.source,
                        _format_payload(event),
                    ]
                    for event in events
                )
                print_table(_EVENT_COLUMNS, rows)
            else:
                print_note("No event matches.")
            if len(events) == args.limit and not args.follow:
                _note_if_cut(len(events), client.count_events(job_id=args.job, **filters))


def _note_if_cut(shown: int, total: int) -> None:
    if total > shown:
        print_note(
            f"These are the latest {shown:,} of {total:,} events; use -n or a filter to see "
            "others.",
            "dim",
        )


def _follow_events(
    fetch: Callable[..., list[Event]], events: list[Event], *, as_json: bool
) -> None:
    """Print `events`, and then poll for newer ones until interrupted."""
    last_id = 0
    while True:
        for event in events:
            last_id = event.id
            if as_json:
                print_json(event, indent=None)
            else:
                what = f"{event.event:18} {event.job_id or '':>6}"
                print_line(f"{format_time(event.ts)}  {what}  {_format_payload(event)}")
        sys.stdout.flush()
        time.sleep(0 if events else _EVENT_POLL_S)
        events = retry_until_reachable(partial(fetch, after_id=last_id, limit=limits.PAGE_SIZE))


def _format_payload(event: Event) -> str:
    filled = {key: value for key, value in event.payload.items() if value not in (None, [], "")}
    changes = filled.pop("changes", None)
    if changes:
        filled.pop("fields", None)
    words = [f"{key}={_format_value(value)}" for key, value in filled.items()]
    return " ".join([*words, changes_text(changes or {})]).strip()


def _format_value(value: object) -> str:
    if isinstance(value, str) and " " not in value:
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class UsageCommand(Command):
    """Total the GPU hours, wait times and failures, and compare VRAM reserved with VRAM used.

    GPU use by processes outside the queue is listed at the end, by Unix account or by host.
    """

    examples = """
    gpudeck usage --since 7d
    gpudeck usage --by project --since 2031-01-01 --until 2031-04-01 --csv > q1.csv
    """

    def add_arguments(self, parser: Parser) -> None:
        add = parser.add_argument
        add(
            "--by",
            choices=get_args(UsageKey),
            default="owner",
            help="what to group the totals by (default: owner)",
        )
        add(
            "--since",
            type=past_moment,
            metavar="WHEN",
            help="the start of the period, like 30d (ago) or 2031-05-01",
        )
        add(
            "--until", type=past_moment, metavar="WHEN", help="the end of the period (default: now)"
        )
        parser.add_csv_or_json()

    def run(self, args: Namespace) -> None:
        with connect(args.url) as client:
            rows = client.usage(by=args.by, since=args.since, until=args.until)
        if args.json:
            print_json(rows)
        elif args.csv:
            _print_usage_csv(args.by, rows)
        elif rows:
            print_table(
                [TableColumn(args.by.upper(), min_width=12), *_USAGE_COLUMNS], map(_usage_row, rows)
            )
        else:
            print_note("No job ran in that period.")


def _usage_row(row: UsageRow) -> list[Cell]:
    return [
        f"{row.key} (outside the queue)" if row.outside else row.key or "(none)",
        f"{row.jobs:,}",
        f"{row.failures:,}",
        _format_hours(row.gpu_hours),
        _format_hours(row.idle_gpu_hours),
        _format_hours(row.booked_gpu_hours),
        _format_hours(row.cpu_hours),
        format_duration(row.mean_wait_s),
        format_duration(row.max_wait_s),
        _format_hours(row.vram_reserved_gb_hours),
        _format_hours(row.vram_used_gb_hours),
        format_percent(row.mean_gpu_percent),
    ]


def _format_hours(hours: float | None) -> str | None:
    return None if hours is None else f"{hours:,.2f}"


def _print_usage_csv(by: str, rows: list[UsageRow]) -> None:
    names = [name for name in UsageRow.model_fields if name != "key"]

    def cells(row: UsageRow) -> list[str | float | None]:
        figures = (getattr(row, name) for name in names)
        return [
            row.key or "",
            *(None if figure is None else round(figure, 4) for figure in figures),
        ]

    print_csv([by, *names], map(cells, rows))


class ReportCommand(Command):
    """Write one HTML page that shows which jobs ran where and when, and the resources they used.

    The page works offline, so it can be mailed or archived. This command needs the `report` extra.
    """

    examples = """
    gpudeck report -o today.html
    gpudeck report --array A42 -o sweep.html
    gpudeck report --project vision --since 7d -o week.html
    """

    def add_arguments(self, parser: Parser) -> None:
        add = parser.add_argument
        add(
            "-o",
            "--output",
            type=Path,
            required=True,
            metavar="FILE",
            help="the HTML file to write",
        )
        add("--array", type=argument_type(_parse_array_id), help="only this array's members")
        add("--project", metavar="NAME", help="only this project's jobs")
        help_text = (
            "the start of the period, like 7d (ago) or 2031-05-01 (default: a day ago, or the "
            "start of the array or project)"
        )
        add("--since", type=past_moment, metavar="WHEN", help=help_text)
        add(
            "--until", type=past_moment, metavar="WHEN", help="the end of the period (default: now)"
        )

    def run(self, args: Namespace) -> None:
        if find_spec("bokeh") is None:
            raise GpudeckError(needs_extra("A report", "report"))
        if args.since and args.until and args.since >= args.until:
            raise UsageError("The period ends before it starts; give --since the earlier time.")
        from gpudeck_cli.report.data import ReportScope, fetch_report_data
        from gpudeck_cli.report.page import render

        with connect(args.url, "broker") as client:
            data = fetch_report_data(
                client, ReportScope(args.array, args.project, args.since, args.until)
            )
        args.output.expanduser().write_text(render(data), encoding="utf-8")
        for note in data.notes:
            warn(note)
        print_line(f"Wrote {args.output}, with {plural(data.job_count, 'job')}.")


def _parse_array_id(text: str) -> int:
    ref = parse_ref(text)
    if ref.first != ref.last:
        raise BadValue(f"{text!r} is a range; give an array, like A42")
    return ref.first
