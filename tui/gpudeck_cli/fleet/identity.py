"""A host's name and token. Neither is ever taken from another machine or from a person."""

from contextlib import suppress
from dataclasses import replace

from gpudeck.client.blocking import Client, client_of
from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError, Refused
from gpudeck.models.access import NewToken
from gpudeck.models.validation import validated
from gpudeck.units import plural


def known_as(broker: Connection, token: str | None) -> str | None:
    """The worker that a host's saved token is for, if this broker still takes it."""
    if token:
        with suppress(Refused), client_of(replace(broker, token=token)) as client:
            caller = client.whoami()
            return caller.name if caller.role == "agent" else None
    return None


def check_name(admin: Client, name: str, former: str | None) -> None:
    """`former` is the name that this same host has had until now."""
    validated(NewToken, {"name": name})
    workers = {worker.host: worker for worker in admin.workers()}
    if name != former and (other := workers.get(name)):
        if other.state == "online":
            raise GpudeckError(
                f"Another agent is online as {name}; stop that one, or give this one a --name."
            )
        if other.running:
            raise GpudeckError(
                f"A silent worker named {name} still has jobs; give them up with `gpudeck forget "
                f"{name}`, or give this host another --name."
            )
    if former and former != name and former in workers and workers[former].running:
        raise GpudeckError(
            f"It runs {plural(workers[former].running, 'job')} as {former}; drain it, and rename "
            "it when they have ended."
        )
    if any(token.name == name and token.role != "agent" for token in admin.tokens()):
        raise GpudeckError(f"A person's token is named {name}; give the host another --name.")
