"""Finds the broker for a command, and starts the local one where no other is set."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from gpudeck.connection import Connection, configured_url
from gpudeck.home import Home
from gpudeck_cli.terminal import say, warn

if TYPE_CHECKING:
    from gpudeck.client.blocking import Client

Need = Literal["broker", "both", "worker"]
"""What to start locally. With "worker", a fleet in which no agent can run is an error."""


def connect(url: str | None, need: Need = "both") -> Client:
    return _client(find_broker(url, need))


def find_broker(url: str | None, need: Need = "both") -> Connection:
    home = Home.find()
    if url or configured_url(home):
        return Connection.find(url, home=home)
    from gpudeck_cli.local import setup

    started = setup.ensure_broker(home) if need == "broker" else setup.ensure(home)
    connection = setup.connection(home)
    if started.agent_fault:
        if need == "worker" and not _has_worker(connection):
            raise started.agent_fault
        warn(str(started.agent_fault))
    elif parts := ["broker"] * started.broker + ["agent"] * started.agent:
        them = "them" if len(parts) > 1 else "it"
        say(f"Started the local {' and '.join(parts)}; `gpudeck down` stops {them}.", "dim")
    return connection


def _client(connection: Connection) -> Client:
    from gpudeck.client.blocking import client_of

    return client_of(connection)


def _has_worker(connection: Connection) -> bool:
    with _client(connection) as client:
        return any(worker.state == "online" for worker in client.workers())
