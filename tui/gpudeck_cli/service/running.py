"""What a unit runs. It takes over from a broker or an agent that runs in the background."""

import os
import time

from gpudeck.connection import Connection, configured_url, local_url
from gpudeck.home import Home
from gpudeck_cli.local import broker, places
from gpudeck_cli.service.record import Record
from gpudeck_cli.terminal import say


def serve(home: Home, role: places.Role) -> None:
    record = Record.read(home, role)
    os.environ.update(record.env)
    places.claim(home, role).stop_holder()
    if role == "broker":
        from gpudeck_broker.main import run_broker

        record.flags.setdefault("port", broker.last_port(home))
        run_broker(home, **record.flags)
    else:
        from gpudeck_agent.main import run_agent

        if not configured_url(home):
            _await_broker(home)
        run_agent(home, Connection.find(home=home), **record.flags)


def _await_broker(home: Home) -> None:
    """Starting one, as `gpudeck agent` would, could race with the broker's own unit."""
    if not places.broker_runs(home):
        say("Waiting for this host's broker.")
    while not (places.broker_runs(home) and local_url(home)):
        time.sleep(0.5)
    broker.await_address(home, None)
