"""Send a signal to running jobs.

It reaches the same processes as the SIGTERM of a stop: the trainer, not its helpers.
"""

from argparse import Namespace

from gpudeck.errors import Refused
from gpudeck.refs import parse_ref
from gpudeck.signals import parse_signal
from gpudeck.wire.job import Outcome, Skipped
from gpudeck.wire.state import State
from gpudeck_cli.acting import report
from gpudeck_cli.connect import connect
from gpudeck_cli.naming import jobs_of, only_id
from gpudeck_cli.parser import Parser, reader

EXAMPLES = """
gpudeck signal 7 USR1
gpudeck signal A42 INT
"""


def arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("job", type=reader(parse_ref), metavar="JOB", help="an id, a range or an array")
    add("signal", type=reader(parse_signal), metavar="NAME", help="like USR1, SIGINT or 10")
    parser.add_json()


def run(args: Namespace) -> int:
    outcome = Outcome(job_ids=[])
    with connect(args.url) as client:
        job_id = only_id([args.job])
        running = (job.id for job in jobs_of(client, args.job) if job.state is State.RUNNING)
        for each in sorted(running) if job_id is None else [job_id]:
            try:
                client.signal(each, args.signal)
                outcome.job_ids.append(each)
            except Refused as refusal:
                outcome.skipped.append(Skipped(job_id=each, detail=str(refusal)))
                outcome.skipped_count += 1
    return report(outcome, [args.job], f"Sent SIG{args.signal} to", as_json=args.json)
