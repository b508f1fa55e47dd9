"""Open the cockpit on a throwaway fleet: three hosts with simulated cards, and sample jobs.

The broker, the agents and the jobs are real processes on this machine. All go when you quit.
"""

import os
import signal
from argparse import Namespace
from contextlib import ExitStack

from gpudeck_cli.cockpit import require_terminal
from gpudeck_cli.demo.fleet import demo_fleet
from gpudeck_cli.parser import Parser
from gpudeck_cli.terminal import say

EXAMPLES = "gpudeck demo"


def arguments(parser: Parser) -> None:
    return None


def run(args: Namespace) -> None:
    require_terminal()
    say("Starting a broker and three hosts with simulated GPUs…", "dim")
    with ExitStack() as stack:
        _end_on_signals(stack)
        fleet = stack.enter_context(demo_fleet())
        from gpudeck_tui.app import run_cockpit

        run_cockpit(fleet.connection, fleet.home)
    say("The demo's fleet is gone. `gpudeck` opens the cockpit on this machine's own cards.", "dim")


def _end_on_signals(stack: ExitStack) -> None:
    def hang_up(*_: object) -> None:
        stack.close()
        os._exit(128 + signal.SIGHUP)  # there is no terminal left to restore

    def terminate(*_: object) -> None:
        raise SystemExit(128 + signal.SIGTERM)

    signal.signal(signal.SIGHUP, hang_up)
    signal.signal(signal.SIGTERM, terminate)
