"""Stop running jobs to make room. Each gets SIGTERM and its grace time, and is queued again."""

from argparse import Namespace

from gpudeck_cli.acting import act, arguments

__all__ = ["EXAMPLES", "arguments", "run"]

EXAMPLES = """
gpudeck preempt 7
"""


def run(args: Namespace) -> int:
    return act(args, "preempt", "Preempting")
