"""Show jobs in full, with their attempts, or how far an array has come."""

from argparse import Namespace

from gpudeck.client.blocking import Client
from gpudeck.models.job import ArrayStatus, Job
from gpudeck.models.state import State
from gpudeck_cli.connect import connect
from gpudeck_cli.naming import ENDED_BADLY, add_jobs, is_single, look_up, refs_of
from gpudeck_cli.parser import Parser
from gpudeck_cli.show.detail import print_array, print_job
from gpudeck_cli.show.timings import timing_lines
from gpudeck_cli.terminal import line, print_json

EXAMPLES = """
gpudeck status 7
gpudeck status 7 --timings
gpudeck status A42 --json
"""

_MOST_FAILURES = 10


def arguments(parser: Parser) -> None:
    add_jobs(parser)
    parser.add_argument("--timings", action="store_true", help="show where the time went")
    parser.add_json()


def run(args: Namespace) -> None:
    refs = refs_of(args.jobs)
    with connect(args.url) as client:
        found = look_up(client, refs)
        if args.json:
            shown = [_timed(client, item) if args.timings else item for item in found]
            print_json(shown[0] if is_single(refs) else shown)
            return
        for at, item in enumerate(found):
            if at:
                line()
            _show(client, item, timings=args.timings)


def _show(client: Client, item: Job | ArrayStatus, *, timings: bool) -> None:
    if isinstance(item, ArrayStatus):
        states = [state for state in ENDED_BADLY if state is not State.CANCELLED]
        bad = client.jobs(array_id=item.array_id, states=states, limit=_MOST_FAILURES)
        print_array(item, bad.jobs)
    else:
        print_job(item, client.attempts(item.id))
    if timings:
        for text in ["", *timing_lines(client.timings(_id(item)))]:
            line(text)


def _timed(client: Client, item: Job | ArrayStatus) -> dict[str, object]:
    return {**item.model_dump(), "timings": client.timings(_id(item))}


def _id(item: Job | ArrayStatus) -> int:
    return item.id if isinstance(item, Job) else item.array_id
