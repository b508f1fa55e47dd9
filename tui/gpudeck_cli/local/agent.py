"""Starts this home's agent, with a token of its own and the flags that `up` last gave it."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from gpudeck.client.blocking import Client, client_of
from gpudeck.config import ConfigFile
from gpudeck.connection import Connection
from gpudeck.errors import Refused
from gpudeck.home import Home, host_name, write_private
from gpudeck.models.base import Message
from gpudeck_cli.local import places
from gpudeck_cli.local.launch import Launch

_RETURN_PATIENCE_S = 10


class Flags(Message):
    name: str | None = None
    cpus: float | None = None
    tags: list[str] = []
    simulate_gpus: list[float] | None = None
    visible_devices: str | None = None


class _Record(Message):
    format: int = 1
    flags: Flags = Flags()
    token: str | None = None


def last_flags(home: Home) -> Flags:
    return _read(home).flags


def prepare(home: Home, flags: Flags) -> Launch:
    # One command's CUDA_VISIBLE_DEVICES is meant for its job, but Slurm's is a limit.
    granted = os.environ.get("CUDA_VISIBLE_DEVICES") if "SLURM_JOB_ID" in os.environ else None
    cards = granted if flags.visible_devices is None else flags.visible_devices
    return Launch(home, "agent", {} if cards is None else {"CUDA_VISIBLE_DEVICES": cards})


def start(home: Home, launch: Launch, flags: Flags, broker: Connection) -> None:
    """Returns once it has registered."""
    name = worker_name(home, flags)
    with client_of(broker) as admin:
        token = _token(admin, name, _read(home).token, broker)
        _write(home, _Record(flags=last_flags(home), token=token))
        has_registered = heard_from(admin, name)
        launch.begin(
            connection=[broker.urls, token, broker.ca_file],
            **flags.model_dump(exclude={"visible_devices"}),
        )
        launch.wait_until(has_registered)
    _write(home, _Record(flags=flags, token=token))


def await_return(home: Home, broker: Connection) -> None:
    """Gives a running agent a moment to find its restarted broker."""
    deadline = time.monotonic() + _RETURN_PATIENCE_S
    with client_of(broker) as admin:
        is_back = heard_from(admin, worker_name(home, last_flags(home)))
        while not is_back() and time.monotonic() < deadline:
            time.sleep(0.05)


def worker_name(home: Home, flags: Flags) -> str:
    configured = ConfigFile.read(home.config_file).values.get("agent", {}).get("name")
    return flags.name or str(configured or host_name())


def heard_from(admin: Client, name: str) -> Callable[[], bool]:
    since = datetime.now(UTC)
    return lambda: any(
        worker.host == name and worker.last_heartbeat is not None and worker.last_heartbeat > since
        for worker in admin.workers()
    )


def _token(admin: Client, name: str, saved: str | None, broker: Connection) -> str | None:
    if saved:
        with suppress(Refused), client_of(Connection(broker.urls, saved, broker.ca_file)) as agent:
            if agent.whoami().name == name:
                return saved
    # A person's token that happens to have this host's name is not ours to replace.
    ours = any(token.name == name and token.role == "agent" for token in admin.tokens())
    return admin.create_token(name, "agent", replace=ours).secret


def _read(home: Home) -> _Record:
    try:
        return _Record.model_validate(places.read_record(places.folder(home) / "agent.json"))
    except ValueError:
        return _Record()


def _write(home: Home, record: _Record) -> None:
    write_private(places.folder(home) / "agent.json", json.dumps(record.model_dump()))
