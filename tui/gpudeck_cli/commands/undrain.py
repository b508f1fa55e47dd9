"""Let jobs start again on a drained host or card, or on a host that was taken out for failing."""

from argparse import Namespace

from gpudeck_cli.commands.drain import add_target, target
from gpudeck_cli.connect import connect
from gpudeck_cli.parser import Parser
from gpudeck_cli.terminal import line, print_json

EXAMPLES = """
gpudeck undrain gpu1
gpudeck undrain gpu1 --gpu 2
"""


def arguments(parser: Parser) -> None:
    add_target(parser)


def run(args: Namespace) -> None:
    with connect(args.url) as client:
        worker = client.undrain(args.host, gpu=args.gpu)
    if args.json:
        print_json(worker)
    elif worker.draining:
        line(f"{args.host} as a whole is still drained; `gpudeck undrain {args.host}` ends that.")
    else:
        line(f"Jobs may start on {target(args)} again.")
