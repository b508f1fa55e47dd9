"""Installs and removes this host's agent as a system service that runs jobs as their owners.

Root must not run code that a user can change, such as the conda environment that this command may
be in. So the installer of `fleet add` is run here through sudo, and makes root a copy of its own.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from gpudeck.client.blocking import client_of
from gpudeck.connection import Connection, read_certificates
from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck.root_owned import find_not_root_owned
from gpudeck_cli.fleet.add import (
    HostAdder,
    HostInfo,
    install_build,
    rollback_message,
)
from gpudeck_cli.fleet.build import Build
from gpudeck_cli.fleet.ssh import LocalRootSession
from gpudeck_cli.service.systemd import SystemdUnit, log_command
from gpudeck_cli.terminal import print_line

_JOIN_TIMEOUT_S = 90
_THIS_HOST = "this host"


def install_system_agent(home: Home, flags: dict[str, Any]) -> None:
    """Install or upgrade the system agent, for the broker that this terminal uses."""
    broker = Connection.find(home=home)
    settings = flags | {"run_as_owner": True}
    build = Build.running()
    with client_of(broker) as client:
        caller = client.whoami()
        if caller.role not in ("admin", "agent"):
            raise GpudeckError(
                f"This needs an admin's or an agent's token, and {caller.name}'s is neither; set "
                "GPUDECK_TOKEN."
            )
        if caller.role == "admin":
            adder = HostAdder(client, broker, build, _own_python(), None, settings)
            adder.add(LocalRootSession(), _THIS_HOST)
        else:
            _install_with_agent_token(broker, build, {"name": caller.name} | settings)


def uninstall_system_agent() -> None:
    """Stop the system agent and remove its unit. The installation stays for the running jobs."""
    unit = SystemdUnit.of_system()
    if not unit.is_installed:
        print_line("No system service is installed.")
        return
    script = 'systemctl disable --now --quiet "$0" && rm "$1" && systemctl daemon-reload'
    sudo = ["sudo"] if os.geteuid() else []
    try:
        subprocess.run([*sudo, "sh", "-c", script, unit.name, unit.path], check=True)
    except (OSError, subprocess.CalledProcessError):
        raise GpudeckError(f"{unit.path} could not be removed; that needs root or sudo.") from None
    print_line(f"Removed {unit.name}. Jobs keep running, and the data is kept.")


def _own_python() -> str | None:
    """Return the interpreter beneath this one if root may trust it. Its libraries all fit."""
    python = Path(sys.executable).resolve()
    return None if find_not_root_owned([python]) else str(python)


def _install_with_agent_token(broker: Connection, build: Build, settings: dict[str, Any]) -> None:
    """Install with a token that cannot list workers, and watch the agent's log for the join."""
    with LocalRootSession() as session:
        session.start(_own_python(), build.bootstrap_wheels)
        host = HostInfo.model_validate(session.call("inspect", build=build.name))
        if not host.has_build:
            install_build(session, build, host, _THIS_HOST)
        config = {"url": ",".join(broker.urls), "token": broker.token, "agent": settings}
        session.call("start", settings=config, certificate=read_certificates(broker))
        deadline = time.monotonic() + _JOIN_TIMEOUT_S
        while not session.call("has_joined"):
            if session.call("has_crashed") or time.monotonic() > deadline:
                raise GpudeckError(rollback_message(session.call("roll_back"), host))
            time.sleep(0.25)
        session.call("commit")
    unit = SystemdUnit.of_system()
    print_line(f"The agent runs as the system service {unit.name}; its log: `{log_command(unit)}`.")
