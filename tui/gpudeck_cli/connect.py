"""Finds the broker for a command, and starts the local one if no other is configured."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from gpudeck.connection import Connection, configured_url
from gpudeck.home import Home
from gpudeck_cli.terminal import print_note, warn

if TYPE_CHECKING:
    from gpudeck.client.blocking import Client

Need = Literal["broker", "both", "worker"]
"""What a command needs to be running locally.

"broker" starts only the broker, and "both" the agent too. "worker" is like "both", but an agent
that cannot start is an error, not a warning, unless another worker is online.
"""


def connect(url: str | None, need: Need = "both") -> Client:
    """Return a client of the broker that `find_broker` finds."""
    return _client(find_broker(url, need))


def find_broker(url: str | None, need: Need = "both") -> Connection:
    """Return the connection to `url` or the configured broker, or else start the local one."""
    home = Home.find()
    if url or configured_url(home):
        return Connection.find(url, home=home)
    from gpudeck_cli.local import setup

    started = setup.ensure_broker(home) if need == "broker" else setup.ensure_running(home)
    connection = setup.local_connection(home)
    if started.agent_error:
        if need == "worker" and not _has_online_worker(connection):
            raise started.agent_error
        warn(str(started.agent_error))
    elif started.broker and started.agent:
        print_note("Started the local broker and agent; `gpudeck down` stops them.", "dim")
    elif started.broker or started.agent:
        role = "broker" if started.broker else "agent"
        print_note(f"Started the local {role}; `gpudeck down` stops it.", "dim")
    return connection


def _client(connection: Connection) -> Client:
    from gpudeck.client.blocking import client_of

    return client_of(connection)


def _has_online_worker(connection: Connection) -> bool:
    with _client(connection) as client:
        return any(worker.state == "online" for worker in client.workers())
