"""Makes sure that this home's broker and agent run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gpudeck.config import ConfigFile
from gpudeck.connection import Connection, local_url
from gpudeck.errors import GpudeckError, Unreachable
from gpudeck.home import Home
from gpudeck_cli.local import broker, places

if TYPE_CHECKING:
    from gpudeck_cli.local.agent import Flags


@dataclass
class Started:
    broker: bool = False
    agent: bool = False
    agent_fault: GpudeckError | None = None


def ensure(home: Home) -> Started:
    """Starts what is down. A broker that was started by hand is given no agent unasked."""
    with places.alone(home):
        ours = places.claim(home, "broker").holder()
        if ours is None and places.broker_runs(home):
            broker.await_address(home, None)
            return Started()
        if ours is not None and places.claim(home, "agent").holder() is not None:
            broker.await_address(home, ours)
            return Started()
        from gpudeck_cli.local import agent

        return _start(home, agent.last_flags(home))


def bring_up(home: Home, flags: Flags) -> Started:
    """Restarts a running agent if it is given new flags; its jobs go on."""
    from gpudeck_cli.local import agent

    with places.alone(home):
        if flags != agent.last_flags(home):
            places.claim(home, "agent").stop_holder()
        return _start(home, flags)


def join_by_hand(home: Home) -> None:
    """This process is about to be an agent of the local broker, so no other is needed."""
    with places.alone(home):
        _ensure_broker(home)
        if places.claim(home, "broker").holder() is not None:
            places.claim(home, "agent").take(shared=True)


def ensure_broker(home: Home) -> Started:
    with places.alone(home):
        return Started(broker=_ensure_broker(home))


def connection(home: Home) -> Connection:
    """To the local broker, whichever one the settings name."""
    if not (url := local_url(home)):
        raise Unreachable(f"The local broker has not written its address to {home.address_file}.")
    return Connection.find(url, home=home)


def as_admin(home: Home) -> Connection:
    """A broker that was started by hand may have another admin token than the file's."""
    found = connection(home)
    if places.claim(home, "broker").holder() is None or not home.admin_token_file.exists():
        return found
    return replace(found, token=home.admin_token_file.read_text().strip())


def _start(home: Home, flags: Flags) -> Started:
    from gpudeck_cli.local import agent

    ConfigFile.read(home.config_file)  # a bad file is said once, before anything starts
    started, claim, last_url = Started(), places.claim(home, "agent"), local_url(home)
    if claim.holder() is not None:
        started.broker = _ensure_broker(home)
        if local_url(home) == last_url:
            if started.broker:
                agent.await_return(home, as_admin(home))
            return started
        claim.stop_holder()  # it would call the old port for ever
        flags = agent.last_flags(home)
    elif places.agent_runs(home, agent.worker_name(home, flags)):  # as a service, say
        started.broker = _ensure_broker(home)
        return started
    with agent.prepare(home, flags) as launch:
        started.broker |= _ensure_broker(home)
        try:
            agent.start(home, launch, flags, as_admin(home))
            started.agent = True
        except GpudeckError as fault:
            started.agent_fault = fault
    return started


def _ensure_broker(home: Home) -> bool:
    """Whether it had to be started."""
    ours = places.claim(home, "broker").holder()
    if ours is not None or places.broker_runs(home):
        broker.await_address(home, ours)
        return False
    broker.start(home)
    return True
