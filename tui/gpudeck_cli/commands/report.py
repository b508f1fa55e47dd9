"""Write one HTML page that shows what ran where and when, and what it used.

The page needs no network, so it can be mailed or kept. It needs the extra `report`.
"""

from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from gpudeck.errors import BadValue, GpudeckError, needs_extra
from gpudeck.refs import parse_ref
from gpudeck.units import plural
from gpudeck_cli.connect import connect
from gpudeck_cli.parser import Parser, UsageError, past_moment, reader
from gpudeck_cli.terminal import line, warn

EXAMPLES = """
gpudeck report -o today.html
gpudeck report --array A42 -o sweep.html
gpudeck report --project vision --since 7d -o week.html
"""


def arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the page to write")
    add("--array", type=reader(_array_id), help="only this array's members")
    add("--project", metavar="NAME", help="only this project's jobs")
    about = "like 7d or 2031-05-01 (a day ago; for an array or a project, its start)"
    add("--since", type=past_moment, metavar="WHEN", help=about)
    add("--until", type=past_moment, metavar="WHEN", help="the end of the period (now)")


def run(args: Namespace) -> None:
    if find_spec("bokeh") is None:
        raise GpudeckError(needs_extra("A report", "report"))
    if args.since and args.until and args.since >= args.until:
        raise UsageError("The period ends before it starts; give --since the earlier time.")
    from gpudeck_cli.report.gathering import Scope, gather
    from gpudeck_cli.report.page import render

    with connect(args.url, "broker") as client:
        run = gather(client, Scope(args.array, args.project, args.since, args.until))
    args.output.expanduser().write_text(render(run), encoding="utf-8")
    for note in run.notes:
        warn(note)
    line(f"Wrote {args.output}, with {plural(run.job_count, 'job')}.")


def _array_id(text: str) -> int:
    ref = parse_ref(text)
    if ref.first != ref.last:
        raise BadValue(f"{text!r} is a range; give an array, like A42")
    return ref.first
