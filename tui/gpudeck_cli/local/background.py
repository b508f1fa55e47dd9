"""The program that `BackgroundProcess` starts: a broker or an agent.

The settings come as JSON on standard input, so that no token shows on a command line or in an
environment.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck_cli.local.processes import Daemon, daemon_lock


def serve(role: Daemon) -> None:
    """Wait for the settings, take the role's lock, and run the broker or the agent."""
    # Loaded before the settings come, so that an agent gets ready while its broker starts.
    program = import_module(f"gpudeck_{role}.main")
    settings = _read_settings()
    if not settings:
        return
    home = Home(*map(Path, settings.pop("home")))
    if not daemon_lock(home, role).acquire():
        raise GpudeckError(f"The local {role} is running already.")
    if role == "broker":
        program.run_broker(home, **settings)
    else:
        urls, token, ca_file = settings.pop("connection")
        program.run_agent(home, Connection(tuple(urls), token, ca_file), **settings)


def _read_settings() -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(sys.stdin.read() or "{}")
    with open(os.devnull) as devnull:
        os.dup2(devnull.fileno(), sys.stdin.fileno())
    return settings


if __name__ == "__main__":
    try:
        serve("broker" if sys.argv[1] == "broker" else "agent")
    except GpudeckError as error:
        sys.exit(str(error))
