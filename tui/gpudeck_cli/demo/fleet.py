"""Starts the demo's fleet in a process of its own, and removes the fleet afterwards."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError
from gpudeck.home import Home


@dataclass(frozen=True)
class DemoFleet:
    """Where a running demo's broker is, its admin token, and a temporary home for the cockpit."""

    url: str
    token: str = field(repr=False)
    home: Home

    @property
    def connection(self) -> Connection:
        return Connection((self.url,), self.token)


@contextmanager
def demo_fleet(pace: float = 1) -> Iterator[DemoFleet]:
    """Run a demo fleet during the `with` block, which starts once the first jobs are queued.

    At a `pace` of 2, everything takes half as long.
    """
    with subprocess.Popen(
        [sys.executable, "-m", "gpudeck_cli.demo.server", str(pace)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd="/",
        start_new_session=True,
    ) as server:
        assert server.stdout
        try:
            ready = json.loads(server.stdout.readline() or "{}")
            if "url" not in ready:
                raise GpudeckError(ready.get("fault", "The demo's fleet stopped during startup."))
            yield DemoFleet(ready["url"], ready["token"], Home.at(Path(ready["home"])))
        finally:
            server.communicate()  # closing its input tells the server to clean up
