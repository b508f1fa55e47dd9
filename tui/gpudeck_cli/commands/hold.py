"""Keep queued jobs from starting, until `gpudeck release`."""

from argparse import Namespace

from gpudeck_cli.acting import act, arguments

__all__ = ["EXAMPLES", "arguments", "run"]

EXAMPLES = """
gpudeck hold 7
gpudeck hold 3-9 A42
"""


def run(args: Namespace) -> int:
    return act(args, "hold", "Held")
