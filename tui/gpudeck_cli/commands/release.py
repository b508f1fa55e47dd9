"""Let held jobs start, also those that --max-failures held."""

from argparse import Namespace

from gpudeck_cli.acting import act, arguments

__all__ = ["EXAMPLES", "arguments", "run"]

EXAMPLES = """
gpudeck release 7
gpudeck release A42
"""


def run(args: Namespace) -> int:
    return act(args, "release", "Released")
