"""Makes sure that the local broker and agent are running, and starts whichever is not.

Any command may start them, so that is done under `processes.setup_lock`. A broker or an agent that
was started by hand or as a service is used, and is never stopped or doubled. The agent has a token
of its own, and keeps the flags that `gpudeck up` last gave it.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from gpudeck.client.blocking import Client, client_of
from gpudeck.config import ConfigFile
from gpudeck.connection import Connection, local_url
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.home import Home, host_name, write_private
from gpudeck.models.base import Message
from gpudeck.units import plural
from gpudeck_cli.local import processes
from gpudeck_cli.local.launcher import BackgroundProcess

_RECONNECT_TIMEOUT_S = 10
_RELEASE_TIMEOUT_S = 5


class AgentFlags(Message):
    """What `gpudeck up` was told about the local agent."""

    name: str | None = None
    cpus: float | None = None
    tags: list[str] = []
    simulate_gpus: list[float] | None = None
    visible_devices: str | None = None


class _SavedAgent(Message):
    """The content of agent.json: the local agent's flags and token."""

    format: int = 1
    flags: AgentFlags = AgentFlags()
    token: str | None = None


@dataclass
class StartResult:
    """Which daemons a call had to start, and the error if the agent could not start."""

    broker: bool = False
    agent: bool = False
    agent_error: GpudeckError | None = None


def ensure_running(home: Home) -> StartResult:
    """Start whichever daemon is down. A broker started by hand is given no agent unasked."""
    with processes.setup_lock(home):
        broker_pid = processes.daemon_lock(home, "broker").holder()
        if broker_pid is None and processes.broker_is_running(home):
            processes.wait_for_broker_address(home, None)
            return StartResult()
        if broker_pid is not None and processes.daemon_lock(home, "agent").holder() is not None:
            processes.wait_for_broker_address(home, broker_pid)
            return StartResult()
        return _start_missing(home, saved_flags(home))


def ensure_broker(home: Home) -> StartResult:
    """Start the broker if necessary, without starting an agent."""
    with processes.setup_lock(home):
        return StartResult(broker=_ensure_broker(home))


def bring_up(home: Home, flags: AgentFlags) -> StartResult:
    """Start both daemons. A running agent is restarted if `flags` are new; its jobs go on."""
    with processes.setup_lock(home):
        saved = _read_saved(home)
        old_name = worker_name(home, saved.flags)
        started_broker = False
        if saved.token and worker_name(home, flags) != old_name:
            started_broker = _ensure_broker(home)
            broker = admin_connection(home)
            # The token shows that the worker of that name is this agent, and not another host's.
            if _token_name(broker, saved.token) == old_name:
                with client_of(broker) as admin:
                    _retire_worker(home, admin, old_name)
        if flags != saved.flags:
            _stop_agent(home)
        started = _start_missing(home, flags)
        started.broker |= started_broker
        return started


def become_local_agent(home: Home) -> None:
    """Prepare for this process to be an agent of the local broker.

    The agent's lock is taken in shared mode, so that later commands start no agent in the
    background and more agents can still be started by hand.
    """
    with processes.setup_lock(home):
        _ensure_broker(home)
        if processes.daemon_lock(home, "broker").holder() is not None:
            processes.daemon_lock(home, "agent").acquire(shared=True)


def local_connection(home: Home) -> Connection:
    """Return the connection to the local broker, even if the settings name another."""
    url = local_url(home)
    if not url:
        raise Unreachable(f"The local broker has not written its address to {home.address_file}.")
    return Connection.find(url, home=home)


def admin_connection(home: Home) -> Connection:
    """Return the connection to the local broker with its admin token.

    The token file is trusted only for a background broker: one that was started by hand may have
    been given another token.
    """
    found = local_connection(home)
    if processes.daemon_lock(home, "broker").holder() is None or not home.admin_token_file.exists():
        return found
    return replace(found, token=home.admin_token_file.read_text().strip())


def saved_flags(home: Home) -> AgentFlags:
    """Return the flags that the local agent last started with."""
    return _read_saved(home).flags


def worker_name(home: Home, flags: AgentFlags) -> str:
    """Return the local agent's name: from its flags, the config file or the host's name."""
    configured = ConfigFile.read(home.config_file).values.get("agent", {}).get("name")
    return flags.name or str(configured or host_name())


def heartbeat_check(admin: Client, name: str) -> Callable[[], bool]:
    """Return a function that tells whether the worker `name` has been heard from after this."""
    since = datetime.now(UTC)
    return lambda: any(
        worker.host == name and worker.last_heartbeat is not None and worker.last_heartbeat > since
        for worker in admin.workers()
    )


def _start_missing(home: Home, flags: AgentFlags) -> StartResult:
    """Start the daemons that are down, the agent with `flags`. The caller holds the set-up lock."""
    ConfigFile.read(home.config_file)  # a bad file is reported once, before anything starts
    started = StartResult()
    last_url = local_url(home)
    if processes.daemon_lock(home, "agent").holder() is not None:
        started.broker = _ensure_broker(home)
        if local_url(home) == last_url:
            if started.broker:
                _wait_for_reconnect(home, admin_connection(home))
            return started
        _stop_agent(home)  # the agent would call the broker's old port for ever
        flags = saved_flags(home)
    elif processes.agent_is_running(home, worker_name(home, flags)):  # as a service
        started.broker = _ensure_broker(home)
        return started
    with _spawn_agent(home, flags) as process:
        started.broker |= _ensure_broker(home)
        try:
            _start_agent(home, process, flags, admin_connection(home))
            started.agent = True
        except GpudeckError as error:
            started.agent_error = error
    return started


def _ensure_broker(home: Home) -> bool:
    """Make sure that a broker is listening, and return whether one had to be started."""
    broker_pid = processes.daemon_lock(home, "broker").holder()
    if broker_pid is not None or processes.broker_is_running(home):
        processes.wait_for_broker_address(home, broker_pid)
        return False
    _start_broker(home)
    return True


def _start_broker(home: Home) -> None:
    """Start the broker in the background, and return once it has written its address."""
    # Only a first start takes the admin token from this shell. Later it may hold a user's.
    token = os.environ.get("GPUDECK_TOKEN")
    if token and not home.admin_token_file.exists():
        write_private(home.admin_token_file, f"{token.strip()}\n")
    # After a reboot the new broker could have the old one's pid, so the time must differ too.
    stale = _address_mtime(home)
    with BackgroundProcess(home, "broker") as process:
        process.send_settings(port=processes.last_broker_port(home), or_any_port=True)
        pid = process.pid
        process.wait_until(
            lambda: _address_mtime(home) != stale and processes.broker_pid(home) == pid
        )


def _address_mtime(home: Home) -> int | None:
    return home.address_file.stat().st_mtime_ns if home.address_file.exists() else None


def _spawn_agent(home: Home, flags: AgentFlags) -> BackgroundProcess:
    """Create the agent's process, limited to the cards that the agent may use."""
    # One command's CUDA_VISIBLE_DEVICES is meant for its job, but Slurm's is a limit.
    granted = os.environ.get("CUDA_VISIBLE_DEVICES") if "SLURM_JOB_ID" in os.environ else None
    cards = granted if flags.visible_devices is None else flags.visible_devices
    return BackgroundProcess(
        home, "agent", {} if cards is None else {"CUDA_VISIBLE_DEVICES": cards}
    )


def _start_agent(
    home: Home, process: BackgroundProcess, flags: AgentFlags, broker: Connection
) -> None:
    """Send a spawned agent its settings, and return once it has registered.

    The token is saved at once, but the flags only after the agent has started with them.
    """
    name = worker_name(home, flags)
    with client_of(broker) as admin:
        token = _agent_token(admin, name, _read_saved(home).token, broker)
        _write_saved(home, _SavedAgent(flags=saved_flags(home), token=token))
        has_registered = heartbeat_check(admin, name)
        process.send_settings(
            connection=[broker.urls, token, broker.ca_file],
            **flags.model_dump(exclude={"visible_devices"}),
        )
        process.wait_until(has_registered)
    _write_saved(home, _SavedAgent(flags=flags, token=token))


def _stop_agent(home: Home) -> None:
    """Stop the background agent, and wait until another could take its place.

    An exiting process does not release all its locks at once. In between, the old agent would be
    taken for one that runs as a service, and no new one would be started.
    """
    if not processes.daemon_lock(home, "agent").stop_holder():
        return
    name = worker_name(home, saved_flags(home))
    deadline = time.monotonic() + _RELEASE_TIMEOUT_S
    while processes.agent_is_running(home, name) and time.monotonic() < deadline:
        time.sleep(0.02)


def _retire_worker(home: Home, admin: Client, name: str) -> None:
    """Stop the local agent, and delete its worker and token, ahead of a change of name.

    An agent finds its jobs by its name, so the new one would never report those of the old one.
    """
    worker = next((each for each in admin.workers() if each.host == name), None)
    is_background = processes.daemon_lock(home, "agent").holder() is not None
    if worker is None or (processes.agent_is_running(home, name) and not is_background):
        return
    running = admin.drain(name, reason=worker.drain_reason or "its agent was renamed").running
    if running:
        if not worker.draining:
            admin.undrain(name)
        raise GpudeckError(
            f"The agent runs {plural(running, 'job')} under the name {name}; keep that name with "
            f"`--name {name}`, or rename the agent when those jobs have ended."
        )
    _stop_agent(home)
    # The broker takes a moment to see that the agent has gone. An older one keeps the worker.
    deadline = time.monotonic() + _RELEASE_TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(Refused):
            admin.delete_worker(name)
            break
        time.sleep(0.05)
    if _has_agent_token(admin, name):
        admin.revoke_token(name)


def _wait_for_reconnect(home: Home, broker: Connection) -> None:
    """Give a running agent a moment to find its restarted broker."""
    deadline = time.monotonic() + _RECONNECT_TIMEOUT_S
    with client_of(broker) as admin:
        is_back = heartbeat_check(admin, worker_name(home, saved_flags(home)))
        while not is_back() and time.monotonic() < deadline:
            time.sleep(0.05)


def _agent_token(
    admin: Client, name: str, saved_token: str | None, broker: Connection
) -> str | None:
    """Return the saved token if that is still valid for `name`, and otherwise a new one."""
    if saved_token and _token_name(broker, saved_token) == name:
        return saved_token
    return admin.create_token(name, "agent", replace=_has_agent_token(admin, name)).secret


def _token_name(broker: Connection, token: str) -> str | None:
    """Return the name on a token, or None if the broker does not take the token."""
    with suppress(Refused), client_of(replace(broker, token=token)) as client:
        return client.whoami().name
    return None


def _has_agent_token(admin: Client, name: str) -> bool:
    """Tell whether an agent's token has this name. A person's token of that name is left alone."""
    return any(token.name == name and token.role == "agent" for token in admin.tokens())


def _read_saved(home: Home) -> _SavedAgent:
    try:
        return _SavedAgent.model_validate(
            processes.read_json_object(processes.local_dir(home) / "agent.json")
        )
    except ValueError:
        return _SavedAgent()


def _write_saved(home: Home, saved: _SavedAgent) -> None:
    write_private(processes.local_dir(home) / "agent.json", json.dumps(saved.model_dump()))
