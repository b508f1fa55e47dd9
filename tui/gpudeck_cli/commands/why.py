"""Say, for each host and card, what a job lacks and who holds it."""

from argparse import Namespace

from gpudeck.models.state import State
from gpudeck.refs import parse_ref
from gpudeck_cli.connect import connect
from gpudeck_cli.parser import Parser, reader
from gpudeck_cli.show.verdicts import print_why
from gpudeck_cli.terminal import print_json

EXAMPLES = "gpudeck why 7"


def arguments(parser: Parser) -> None:
    about = "an id (7), or an array (A42) for its next member"
    parser.add_argument("job", type=reader(parse_ref), metavar="JOB", help=about)
    parser.add_json()


def run(args: Namespace) -> None:
    job_id = args.job.first
    with connect(args.url) as client:
        if args.job.is_array and (queued := client.array(job_id).states.get(State.QUEUED)):
            page = client.jobs(array_id=job_id, states=[State.QUEUED], limit=1, offset=queued - 1)
            job_id = page.jobs[0].id if page.jobs else job_id
        why = client.why(job_id)
    if args.json:
        print_json(why)
    else:
        print_why(why)
