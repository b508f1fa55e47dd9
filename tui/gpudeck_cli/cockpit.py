"""`gpudeck` with no command."""

import sys

from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck_cli.connect import find_broker


def open_cockpit(url: str | None) -> int:
    require_terminal()
    connection = find_broker(url, "worker")
    from gpudeck_tui.app import run_cockpit

    run_cockpit(connection, Home.find())
    return 0


def require_terminal() -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise GpudeckError("The cockpit needs a terminal; in a script, use `gpudeck list`.")
