"""Start no more jobs on a host, or on one of its cards. Those that run there go on."""

from argparse import Namespace

from gpudeck_cli.connect import connect
from gpudeck_cli.parser import Parser, whole_number
from gpudeck_cli.show.values import some_ids
from gpudeck_cli.terminal import line, print_json

EXAMPLES = """
gpudeck drain gpu1 --reason "new driver"
gpudeck drain gpu1 --gpu 2
"""


def arguments(parser: Parser) -> None:
    add_target(parser)
    parser.add_argument("--reason", metavar="TEXT", help="shown with the worker")


def add_target(parser: Parser) -> None:
    parser.add_argument("host", metavar="HOST", help="a worker's name")
    parser.add_argument("--gpu", type=whole_number(0, 100_000), metavar="N", help="only this card")
    parser.add_json()


def target(args: Namespace) -> str:
    return str(args.host) if args.gpu is None else f"card {args.gpu} of {args.host}"


def run(args: Namespace) -> None:
    with connect(args.url) as client:
        worker = client.drain(args.host, gpu=args.gpu, reason=args.reason)
    if args.json:
        print_json(worker)
        return
    ids = next((gpu.job_ids for gpu in worker.gpus if gpu.index == args.gpu), worker.job_ids)
    running = f"still running there: {some_ids(ids)}" if ids else "nothing runs there"
    line(f"No new job will start on {target(args)}; {running}.")
