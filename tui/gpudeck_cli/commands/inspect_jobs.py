"""The commands that look at jobs: `list`, `status` and `why`."""

from argparse import Namespace
from itertools import islice
from typing import Any

from gpudeck import limits
from gpudeck.client.blocking import Client, newest_first
from gpudeck.errors import BadValue, did_you_mean
from gpudeck.leaderboard import Leaderboard
from gpudeck.models.job import ArrayStatus, Job
from gpudeck.models.state import FINAL_STATES, LIVE_STATES, UNSUCCESSFUL_STATES, State
from gpudeck.refs import parse_ref
from gpudeck_cli.commands import Command
from gpudeck_cli.connect import connect
from gpudeck_cli.job_refs import (
    add_jobs_argument,
    flatten_refs,
    is_single_ref,
    look_up,
    members_in_states,
)
from gpudeck_cli.output.jobs import print_array, print_job, print_jobs
from gpudeck_cli.output.values import timing_lines
from gpudeck_cli.parser import Parser, UsageError, argument_type, whole_number
from gpudeck_cli.terminal import print_json, print_line, print_note, warn

_DEFAULT_LIMIT = 50
_HELD = "held"
# What --state takes, and the states that each name stands for.
_STATE_FILTERS: dict[str, list[str]] = {
    **{state.value: [state] for state in State},
    _HELD: [_HELD],
    "live": sorted(LIVE_STATES),
    "ended": list(FINAL_STATES),
}
# What other queues call these states. They are only suggested.
_STATE_SYNONYMS = {"pending": "queued", "waiting": "queued", "done": "completed", "active": "live"}
_MAX_FAILURES = 10


class ListCommand(Command):
    """List the newest jobs.

    Older jobs that are still running are listed too, unless --state or --limit is given.
    """

    examples = """
    gpudeck list --mine --state live
    gpudeck list --array A42 --state failed
    gpudeck list --project vision --sort val_loss
    gpudeck list --all --json
    """

    def add_arguments(self, parser: Parser) -> None:
        add = parser.add_argument
        help_text = f"only jobs in these states: {', '.join(_STATE_FILTERS)}"
        add(
            "--state",
            type=argument_type(_parse_states),
            action="extend",
            default=[],
            help=help_text,
        )
        add("--project", metavar="NAME", help="only this project's jobs")
        add("--owner", metavar="NAME", help="only this person's jobs")
        add("--mine", action="store_true", help="only your own jobs")
        add("--host", help="only jobs on this host")
        add(
            "--array",
            type=argument_type(parse_ref),
            help="only the members of this array, like A42",
        )
        add("--warnings", action="store_true", help="only jobs with a warning")
        add(
            "--sort",
            metavar="METRIC",
            help="sort by the latest value of this metric, like val_loss, lowest first",
        )
        add("--reverse", action="store_true", help="with --sort, put the highest value first")
        help_text = (
            f"list at most N jobs (default: {_DEFAULT_LIMIT}, or {limits.PAGE_SIZE:,} with --json)"
        )
        add("-n", "--limit", type=whole_number(1, 10**9), metavar="N", help=help_text)
        add("--all", dest="limit", action="store_const", const=10**9, help="list all matching jobs")
        parser.add_json()

    def run(self, args: Namespace) -> None:
        if args.reverse and not args.sort:
            raise UsageError("--reverse needs --sort METRIC.")
        limit = args.limit or (limits.PAGE_SIZE if args.json else _DEFAULT_LIMIT)
        with connect(args.url) as client:
            filters = {
                "project": args.project,
                "owner": client.whoami().name if args.mine else args.owner,
                "worker": args.host,
                "array_id": args.array.first if args.array else None,
                "warnings_only": args.warnings,
            }
            fetched = max(limit, limits.PAGE_SIZE) if args.sort else limit
            jobs, total = _fetch_jobs(client, args, filters, fetched)
        column = None
        if args.sort and jobs:
            if len(jobs) < total:
                warn(f"Only the newest {len(jobs):,} jobs were sorted; use --all to sort them all.")
            board = Leaderboard(jobs)
            column = board.column_named(args.sort)
            jobs = board.ranked(column, reverse=args.reverse)[:limit]
        if args.json:
            print_json(jobs)
        elif column:
            print_jobs(jobs, column)
        elif jobs:
            print_jobs(reversed(jobs))
        elif args.state or any(filters.values()):
            print_note("No job matches.")
        else:
            print_note("There are no jobs yet; try `gpudeck submit -- nvidia-smi`.")
        if len(jobs) < total:
            print_note(f"{len(jobs):,} of {total:,} jobs; --limit or --all shows more.", "dim")


def _fetch_jobs(
    client: Client, args: Namespace, filters: dict[str, Any], limit: int
) -> tuple[list[Job], int]:
    """Return the jobs to list, newest first, and how many match in all.

    With no --limit and no --state, older jobs that still run are added to the newest ones, so that
    a long queue does not hide them.
    """
    if _HELD in args.state:
        found = _fetch_with_held({*args.state} - {_HELD}, client, filters)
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


def _fetch_with_held(other_states: set[str], client: Client, filters: dict[str, Any]) -> list[Job]:
    """Fetch the held jobs and any in `other_states`. To the broker, a held job is a queued one."""
    jobs = newest_first(client, states=sorted({*other_states, State.QUEUED}), **filters)
    return [job for job in jobs if job.held or job.state in other_states]


def _parse_states(text: str) -> list[str]:
    """Parse the value of --state: names separated by commas."""
    names = [name.strip().lower() for name in text.split(",")]
    states = []
    for name in names:
        if name not in _STATE_FILTERS:
            guess = did_you_mean(_STATE_SYNONYMS.get(name, name), _STATE_FILTERS)
            raise BadValue(f"{name!r} is not a state{guess}")
        states += _STATE_FILTERS[name]
    return states


class StatusCommand(Command):
    """Show the details and attempts of jobs, or the progress of an array."""

    examples = """
    gpudeck status 7
    gpudeck status 7 --timings
    gpudeck status A42 --json
    """

    def add_arguments(self, parser: Parser) -> None:
        add_jobs_argument(parser)
        parser.add_argument(
            "--timings",
            action="store_true",
            help="show how long each stage of the job's start took",
        )
        parser.add_json()

    def run(self, args: Namespace) -> None:
        refs = flatten_refs(args.jobs)
        with connect(args.url) as client:
            found = look_up(client, refs)
            if args.json:
                shown = [_with_timings(client, item) if args.timings else item for item in found]
                print_json(shown[0] if is_single_ref(refs) else shown)
                return
            for index, item in enumerate(found):
                if index:
                    print_line()
                _print_status(client, item, timings=args.timings)


def _print_status(client: Client, item: Job | ArrayStatus, *, timings: bool) -> None:
    if isinstance(item, ArrayStatus):
        states = [state for state in UNSUCCESSFUL_STATES if state is not State.CANCELLED]
        print_array(item, members_in_states(client, item, states, _MAX_FAILURES))
    else:
        print_job(item, client.attempts(item.id))
    if timings:
        for text in ["", *timing_lines(client.timings(_id_of(item)))]:
            print_line(text)


def _with_timings(client: Client, item: Job | ArrayStatus) -> dict[str, object]:
    return {**item.model_dump(), "timings": client.timings(_id_of(item))}


def _id_of(item: Job | ArrayStatus) -> int:
    return item.id if isinstance(item, Job) else item.array_id


class WhyCommand(Command):
    """Explain why a job is waiting: what is missing on each host and GPU, and who is using it."""

    examples = "gpudeck why 7"

    def add_arguments(self, parser: Parser) -> None:
        help_text = "a job's id (7), or an array (A42) to explain its next member"
        parser.add_argument("job", type=argument_type(parse_ref), metavar="JOB", help=help_text)
        parser.add_json()

    def run(self, args: Namespace) -> None:
        from gpudeck_cli.output.preflight import print_why

        with connect(args.url) as client:
            job_id = _next_member(client, args.job.first) if args.job.is_array else args.job.first
            why = client.why(job_id)
        if args.json:
            print_json(why)
        else:
            print_why(why)


def _next_member(client: Client, array_id: int) -> int:
    """Return the id of an array's oldest queued member, or of its first if none is queued."""
    queued = client.array(array_id).states.get(State.QUEUED)
    if not queued:
        return array_id
    page = client.jobs(array_id=array_id, states=[State.QUEUED], limit=1, offset=queued - 1)
    return page.jobs[0].id if page.jobs else array_id
