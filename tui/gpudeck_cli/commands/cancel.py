"""Cancel jobs. A running one gets SIGTERM and, after its grace time, SIGKILL."""

from argparse import Namespace

from gpudeck_cli import acting
from gpudeck_cli.parser import Parser

EXAMPLES = """
gpudeck cancel 7
gpudeck cancel 3-9 A42 --reason "wrong data set"
"""


def arguments(parser: Parser) -> None:
    acting.arguments(parser)
    parser.add_argument("--reason", metavar="TEXT", help="kept with the job")


def run(args: Namespace) -> int:
    return acting.act(args, "cancel", "Cancelled", args.reason)
