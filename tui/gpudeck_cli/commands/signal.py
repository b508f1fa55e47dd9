"""Send a signal to running jobs.

It reaches the same processes as the SIGTERM of a stop: the trainer, not its helpers.
"""

from argparse import Namespace

from gpudeck.refs import parse_ref
from gpudeck.signals import parse_signal
from gpudeck_cli.acting import report
from gpudeck_cli.connect import connect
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
    with connect(args.url) as client:
        outcome = client.bulk("signal", [str(args.job)], signal=args.signal)
    return report(outcome, [args.job], f"Sent SIG{args.signal} to", as_json=args.json)
