"""Starts the demo's fleet, and takes it away again."""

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
    url: str
    token: str = field(repr=False)
    home: Home

    @property
    def connection(self) -> Connection:
        return Connection((self.url,), self.token)


@contextmanager
def demo_fleet(pace: float = 1) -> Iterator[DemoFleet]:
    """Yields once the first jobs are queued. At a `pace` of 2, everything takes half as long."""
    with subprocess.Popen(
        [sys.executable, "-m", "gpudeck_cli.demo.keeper", str(pace)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd="/",
        start_new_session=True,
    ) as keeper:
        assert keeper.stdout
        try:
            news = json.loads(keeper.stdout.readline() or "{}")
            if "url" not in news:
                raise GpudeckError(news.get("fault", "The demo's fleet ended as it started."))
            yield DemoFleet(news["url"], news["token"], Home.at(Path(news["home"])))
        finally:
            keeper.communicate()
