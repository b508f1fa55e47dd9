"""List the newest jobs and, unless --state or --limit is given, any older ones that still run."""

from __future__ import annotations

from argparse import Namespace
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any

from gpudeck import limits
from gpudeck.errors import BadValue, did_you_mean
from gpudeck.models.state import LIVE_STATES, State
from gpudeck.refs import parse_ref
from gpudeck_cli.connect import find_broker
from gpudeck_cli.glance import Glance
from gpudeck_cli.naming import newest_first
from gpudeck_cli.parser import Parser, reader, whole_number
from gpudeck_cli.show.jobs import print_jobs
from gpudeck_cli.terminal import print_json, say

if TYPE_CHECKING:
    from gpudeck.models.job import Job

EXAMPLES = """
gpudeck list --mine --state live
gpudeck list --array A42 --state failed
gpudeck list --all --json
"""

_SCREENFUL = 50
_HELD = "held"
_STATES: dict[str, list[str]] = {
    **{state.value: [state] for state in State},
    _HELD: [_HELD],
    "live": sorted(LIVE_STATES),
    "ended": [state for state in State if state.is_final],
}
_ELSEWHERE = {"pending": "queued", "waiting": "queued", "done": "completed", "active": "live"}


def arguments(parser: Parser) -> None:
    add = parser.add_argument
    about = f"only these: {', '.join(_STATES)}"
    add("--state", type=reader(_states), action="extend", default=[], help=about)
    add("--project", metavar="NAME", help="only this project's")
    add("--owner", metavar="NAME", help="only this person's")
    add("--mine", action="store_true", help="only your own")
    add("--host", help="only those on this worker")
    add("--array", type=reader(parse_ref), help="only this array's members")
    add("--warnings", action="store_true", help="only those with a warning")
    about = f"at most so many ({_SCREENFUL}; with --json, {limits.PAGE_SIZE:,})"
    add("-n", "--limit", type=whole_number(1, 10**9), metavar="N", help=about)
    add("--all", dest="limit", action="store_const", const=10**9, help="every one")
    parser.add_json()


def run(args: Namespace) -> None:
    with closing(Glance(find_broker(args.url))) as glance:
        filters = {
            "project": args.project,
            "owner": glance.client.whoami().name if args.mine else args.owner,
            "worker": args.host,
            "array_id": args.array and args.array.first,
            "warnings_only": args.warnings,
        }
        jobs, total = _fetch(glance, args, filters)
    if args.json:
        print_json(jobs)
    elif jobs:
        print_jobs(reversed(jobs))
    elif args.state or any(filters.values()):
        say("No job matches.")
    else:
        say("There are no jobs yet; try `gpudeck submit -- nvidia-smi`.")
    if len(jobs) < total:
        say(f"{len(jobs):,} of {total:,} jobs; --limit or --all shows more.", "dim")


def _fetch(client: Glance, args: Namespace, filters: dict[str, Any]) -> tuple[list[Job], int]:
    limit = args.limit or (limits.PAGE_SIZE if args.json else _SCREENFUL)
    if _HELD in args.state:
        found = _with_held({*args.state} - {_HELD}, client, filters)
        return found[:limit], len(found)
    page = client.jobs(states=args.state, limit=min(limit, limits.PAGE_SIZE), **filters)
    jobs = page.jobs
    if 0 < len(jobs) < page.total:
        if args.limit or args.state:
            older = newest_first(client, states=args.state, before_id=jobs[-1].id, **filters)
            jobs += islice(older, limit - len(jobs))
        else:
            running = [State.ASSIGNED, State.RUNNING]
            jobs += client.jobs(states=running, before_id=jobs[-1].id, limit=limit, **filters).jobs
    return jobs, page.total


def _with_held(others: set[str], client: Glance, filters: dict[str, Any]) -> list[Job]:
    """To the broker, a held job is a queued one."""
    jobs = newest_first(client, states=sorted({*others, State.QUEUED}), **filters)
    return [job for job in jobs if job.held or job.state in others]


def _states(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in _STATES:
            guess = did_you_mean(_ELSEWHERE.get(name, name), _STATES)
            raise BadValue(f"{name!r} is not a state{guess}")
    return [state for name in names for state in _STATES[name]]
