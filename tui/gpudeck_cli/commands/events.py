"""List what has happened to jobs and workers, oldest first."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial

from gpudeck import limits
from gpudeck.models.job import Event
from gpudeck_cli.connect import connect
from gpudeck_cli.following import outlast
from gpudeck_cli.naming import one_id
from gpudeck_cli.parser import Parser, past_moment, whole_number
from gpudeck_cli.show.table import Column, print_table
from gpudeck_cli.show.values import moment
from gpudeck_cli.terminal import line, print_json, say

EXAMPLES = """
gpudeck events --job 7
gpudeck events --since 2h --event job_failed
gpudeck events -f --json
"""

_POLL_S = 0.5
_COLUMNS = (
    Column("TIME", drop=1),
    Column("EVENT"),
    Column("JOB", right=True),
    Column("SOURCE", drop=2),
    Column("DETAIL", least=20),
)


def arguments(parser: Parser) -> None:
    add, count = parser.add_argument, whole_number(1, limits.PAGE_SIZE)
    add("--since", type=past_moment, metavar="WHEN", help="like 2h or 2031-05-01")
    add("--job", type=one_id, metavar="ID", help="only this job's")
    add("--project", metavar="NAME", help="only this project's")
    add("--event", metavar="NAME", help="only this kind, like job_failed")
    add("--source", metavar="NAME", help="only those from this source")
    add("-n", "--limit", type=count, default=100, metavar="N", help="the latest N (100)")
    add("-f", "--follow", action="store_true", help="go on; with --json, one event a line")
    parser.add_json()


def run(args: Namespace) -> None:
    filters = {name: getattr(args, name) for name in ("since", "project", "event", "source")}
    with connect(args.url) as client:
        fetch = partial(client.events, job_id=args.job, limit=args.limit, **filters)
        events = fetch()
        if args.follow:
            _follow(fetch, events, as_json=args.json)
        elif args.json:
            print_json(events)
        elif events:
            rows = ([moment(e.ts), e.event, e.job_id, e.source, _detail(e)] for e in events)
            print_table(_COLUMNS, rows)
        else:
            say("No event matches.")


def _follow(fetch: Callable[..., list[Event]], events: list[Event], *, as_json: bool) -> None:
    last = 0
    while True:
        for event in events:
            last = event.id
            if as_json:
                print_json(event, indent=None)
            else:
                what = f"{event.event:18} {event.job_id or '':>6}"
                line(f"{moment(event.ts)}  {what}  {_detail(event)}")
        sys.stdout.flush()
        time.sleep(0 if events else _POLL_S)
        events = outlast(partial(fetch, after_id=last, limit=limits.PAGE_SIZE))


def _detail(event: Event) -> str:
    filled = {key: value for key, value in event.payload.items() if value not in (None, [], "")}
    return " ".join(f"{key}={_word(value)}" for key, value in filled.items())


def _word(value: object) -> str:
    if isinstance(value, str) and " " not in value:
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
