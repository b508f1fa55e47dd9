"""Installs and removes the services: writes the units, starts them, and waits until they serve."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gpudeck.client.blocking import client_of
from gpudeck.client.transport import login_name
from gpudeck.connection import Connection, configured_url
from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck_cli.doctor import check_config
from gpudeck_cli.fleet.remote import keeper
from gpudeck_cli.local import environment, processes, setup
from gpudeck_cli.local.processes import DAEMONS, Daemon
from gpudeck_cli.service import systemd
from gpudeck_cli.service.settings import ServiceSettings, settings_file
from gpudeck_cli.service.systemd import SystemdUnit
from gpudeck_cli.terminal import print_line, warn

_START_TIMEOUT_S = 60
# An agent's token may not list workers, so the agent is only watched for this long.
_AGENT_WATCH_S = 4
_CONNECTION_VARIABLES = ("GPUDECK_URL", "GPUDECK_TOKEN", "GPUDECK_CA_FILE")


def default_roles(home: Home) -> list[Daemon]:
    """Return the services to install if none is named.

    Those are the ones installed already, or else both, or only the agent if a broker's URL is set.
    """
    installed = [role for role in DAEMONS if SystemdUnit.find(role, home).is_installed]
    if installed:
        return installed
    return ["agent"] if configured_url(home) else list(DAEMONS)


def install(home: Home, flags: dict[Daemon, dict[str, Any]], *, start: bool) -> None:
    """Install a service for each role in `flags`, with that role's flags, and start them if asked.

    Everything is checked before anything is written or stopped.
    """
    # What is running must not be stopped for something that cannot start.
    for finding in check_config(home):
        if finding.status == "fault":
            raise GpudeckError(finding.detail)
    units = [SystemdUnit.find(role, home) for role in flags]
    settings = {role: _updated_settings(home, role, given) for role, given in flags.items()}
    for unit in units:
        unit.check_not_foreign()
    if list(flags) == ["agent"]:
        _check_has_broker(home, settings["agent"])
    for unit in units:
        settings[unit.role].write(home, unit.role)
        unit.write(sys.executable, _environment(unit))
        print_line(f"Wrote {unit.path}.")
    names = " ".join(unit.name for unit in units)
    if not start:
        print_line(f"Start with `systemctl --user enable --now {names}`.")
        return
    fault = systemd.unavailable_reason()
    if fault:
        warn(f"Nothing was started, as this session has no systemd user manager. {fault}")
        warn("Run this again from an ssh or console login, or use `gpudeck up` instead.")
    else:
        _start_units(units)


def uninstall(home: Home, roles: Sequence[Daemon]) -> None:
    """Remove the services of `roles`, and stop an agent that `fleet add` left without systemd."""
    units = [SystemdUnit.find(role, home) for role in roles]
    units = [unit for unit in units if unit.is_installed]
    for unit in units:
        systemd.remove(unit)
        settings_file(home, unit.role).unlink(missing_ok=True)
        print_line(f"Removed {unit.name}.")
    had_watchdog = "agent" in roles and keeper.watchdog_lock(home).stop_holder()
    if had_watchdog:
        print_line(
            "Stopped the agent that `fleet add` left in the background; remove its crontab line."
        )
    print_line(
        "Jobs keep running, and the data is kept."
        if units or had_watchdog
        else "No service is installed."
    )
    if "agent" in roles and SystemdUnit.of_system().is_installed:
        warn(
            "The agent's system service is still installed; `gpudeck service uninstall "
            "--run-as-owner` removes it."
        )


def _updated_settings(home: Home, role: Daemon, given: dict[str, Any]) -> ServiceSettings:
    """Return the service's settings with the `given` flags and this shell's variables applied.

    What is not given now stays as it was, in the service or in `gpudeck up`.
    """
    settings = ServiceSettings.read(home, role)
    if role == "agent" and not settings_file(home, role).exists():
        last = setup.saved_flags(home)
        settings.flags = last.model_dump(exclude={"visible_devices"}, exclude_defaults=True)
    settings.env |= environment.for_private_file(os.environ, role)
    # With a URL set, the token is a client's, and must not become a broker's admin token.
    if role == "agent" or not configured_url(home):
        settings.env |= {
            name: os.environ[name] for name in _CONNECTION_VARIABLES if os.environ.get(name)
        }
    ca_file = settings.env.get("GPUDECK_CA_FILE")
    if ca_file:
        settings.env["GPUDECK_CA_FILE"] = os.path.abspath(os.path.expanduser(ca_file))
    settings.flags |= given
    return settings


def _environment(unit: SystemdUnit) -> dict[str, str]:
    """Return a unit's variables. The GPUs come from this shell, the unit or `gpudeck up`."""
    home = unit.home
    cards = setup.saved_flags(home).visible_devices
    from_up = {} if cards is None else {"CUDA_VISIBLE_DEVICES": cards}
    env = environment.for_unit(os.environ, unit.read_environment(), from_up)
    if env.get("GPUDECK_HOME"):  # the shell's value may be a relative path
        env["GPUDECK_HOME"] = str(home.state_dir)
    return env


def _check_has_broker(home: Home, settings: ServiceSettings) -> None:
    """Raise an error if an agent that is installed alone would have no broker or no token."""
    url = settings.env.get("GPUDECK_URL") or configured_url(home)
    if url:
        token = settings.env.get("GPUDECK_TOKEN")
        ca_file = settings.env.get("GPUDECK_CA_FILE")
        if not Connection.find(url, token, ca_file, home).token:
            raise GpudeckError("The agent has no token; set GPUDECK_TOKEN, and run this again.")
    elif not SystemdUnit.find("broker", home).is_installed:
        raise GpudeckError(
            "The agent has no broker; run `gpudeck login URL` first, or install the broker too."
        )


def _start_units(units: Sequence[SystemdUnit]) -> None:
    for unit in units:
        # The unit does this too, but a background broker must not answer in the unit's place.
        processes.daemon_lock(unit.home, unit.role).stop_holder()
        systemd.start(unit)
        _wait_until_serving(unit)
        print_line(f"The {unit.role} runs as {unit.name}; its log: `{systemd.log_command(unit)}`.")
    if not systemd.enable_linger():
        warn(
            "systemd will end these services and their jobs when you log out; have an "
            f"administrator run `loginctl enable-linger {login_name()}`."
        )


def _wait_until_serving(unit: SystemdUnit) -> None:
    """Wait until a broker answers or an agent has stayed up a while, or raise its last error."""
    began = time.monotonic()
    while not systemd.has_crashed(unit):
        waited_s = time.monotonic() - began
        if waited_s >= _START_TIMEOUT_S:
            break
        is_up = _broker_answers(unit.home) if unit.role == "broker" else waited_s > _AGENT_WATCH_S
        if is_up:
            return
        time.sleep(0.25)
    cause = systemd.last_log_line(unit) or "the cause is in no log that this account can read."
    raise GpudeckError(
        f"The {unit.role} does not start: {cause} See `{systemd.log_command(unit)}`."
    )


def _broker_answers(home: Home) -> bool:
    with suppress(GpudeckError), client_of(setup.local_connection(home), timeout_s=2) as client:
        return processes.broker_is_running(home) and bool(client.health())
    return False
