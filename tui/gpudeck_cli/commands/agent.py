"""Run this host's agent in the foreground. A flag beats [agent] in config.toml.

It joins the broker at GPUDECK_URL with GPUDECK_TOKEN. Its jobs go on when it stops.
"""

import re
from argparse import Namespace

from gpudeck.connection import Connection, configured_url
from gpudeck.errors import BadValue
from gpudeck.home import Home
from gpudeck.units import parse_size
from gpudeck_cli.parser import Parser, plain_name, reader

EXAMPLES = """
GPUDECK_URL=http://head:8787 GPUDECK_TOKEN=... gpudeck agent --tag nvlink
gpudeck agent --name test --cpus 4 --simulate-gpus 24G,24G
gpudeck agent --name cluster --slurm gpu
"""


def arguments(parser: Parser) -> None:
    add_worker_flags(parser)
    parser.add_argument("--slurm", metavar="PARTITION", help="hand jobs to this Slurm partition")


def add_worker_flags(parser: Parser) -> None:
    parser.add_argument("--name", type=plain_name, help="the worker's name (this host's)")
    parser.add_argument("--cpus", type=reader(_cpus), metavar="N", help="CPUs to offer (all)")
    parser.add_argument(
        "--tag",
        dest="tags",
        action="extend",
        type=lambda text: [tag.strip() for tag in text.split(",") if tag.strip()],
        default=[],
        metavar="TAG",
        help="a tag that jobs can ask for; may be repeated",
    )
    parser.add_argument(
        "--simulate-gpus",
        type=reader(_card_sizes),
        metavar="SIZES",
        help="pretend to have these cards, like 24G,24G",
    )


def run(args: Namespace) -> None:
    from gpudeck_agent.main import run_agent

    home = Home.find()
    if not (args.url or configured_url(home)):
        from gpudeck_cli.local.setup import join_by_hand

        join_by_hand(home)
    run_agent(
        home,
        Connection.find(args.url, home=home),
        name=args.name,
        cpus=args.cpus,
        tags=args.tags,
        simulate_gpus=args.simulate_gpus,
        slurm=args.slurm,
    )


def _cpus(text: str) -> float:
    if not re.fullmatch(r"\d{1,5}(\.\d+)?", text.strip(), re.ASCII) or float(text) == 0:
        raise BadValue(f"{text!r} is not a number of CPUs; write it like 8")
    return float(text)


def _card_sizes(text: str) -> list[float]:
    sizes = [parse_size(size) for size in text.split(",")]
    if not all(sizes):
        raise BadValue("a card cannot have no memory; write the sizes like 24G,24G")
    return sizes
