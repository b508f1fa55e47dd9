"""A broker or an agent that `Launch` started. Its orders come on standard input, so that no token
shows on a command line or in an environment."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck_cli.lean import skip_unused_imports
from gpudeck_cli.local import places


def serve(role: places.Role) -> None:
    skip_unused_imports()
    # Loaded before the orders come, so that an agent gets ready while its broker starts.
    program = import_module(f"gpudeck_{role}.main")
    if not (orders := _read_orders()):
        return
    home = Home(*map(Path, orders.pop("home")))
    if not places.claim(home, role).take():
        raise GpudeckError(f"The local {role} is running already.")
    if role == "broker":
        program.run_broker(home, **orders)
    else:
        urls, token, ca_file = orders.pop("connection")
        program.run_agent(home, Connection(tuple(urls), token, ca_file), **orders)


def _read_orders() -> dict[str, Any]:
    orders: dict[str, Any] = json.loads(sys.stdin.read() or "{}")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    return orders


if __name__ == "__main__":
    try:
        serve("broker" if sys.argv[1] == "broker" else "agent")
    except GpudeckError as error:
        sys.exit(str(error))
