"""Delete a worker whose agent is silent. Its jobs are given up; idempotent ones run again."""

from argparse import Namespace

from gpudeck_cli.connect import connect
from gpudeck_cli.parser import Parser
from gpudeck_cli.terminal import line

EXAMPLES = "gpudeck forget gpu1"


def arguments(parser: Parser) -> None:
    parser.add_argument("host", metavar="HOST", help="a worker's name")


def run(args: Namespace) -> None:
    with connect(args.url, "broker") as client:
        client.delete_worker(args.host)
    line(f"Deleted the worker {args.host}.")
