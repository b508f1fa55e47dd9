"""Writes the units, starts them, and waits until they serve."""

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
from gpudeck_cli.doctor.settings import check_config
from gpudeck_cli.fleet.remote import keeper
from gpudeck_cli.local import agent, places, setup
from gpudeck_cli.service import systemd
from gpudeck_cli.service.record import Record, record_file
from gpudeck_cli.service.units import Unit, carried
from gpudeck_cli.terminal import line, warn

_PATIENCE_S = 60
# An agent's token may not list workers, so the agent is only watched for this long.
_SETTLE_S = 4
_SECRETS = ("GPUDECK_URL", "GPUDECK_TOKEN", "GPUDECK_CA_FILE")


def usual_roles(home: Home) -> list[places.Role]:
    installed: list[places.Role] = ["broker", "agent"]
    installed = [role for role in installed if Unit.find(role, home).is_installed]
    return installed or (["agent"] if configured_url(home) else ["broker", "agent"])


def install(home: Home, flags: dict[places.Role, dict[str, Any]], *, start: bool) -> None:
    # What is running must not be stopped for something that cannot start.
    for finding in check_config(home):
        if finding.status == "fault":
            raise GpudeckError(finding.detail)
    units = [Unit.find(role, home) for role in flags]
    records = {role: _record(home, role, given) for role, given in flags.items()}
    for unit in units:
        unit.check_free()
    if list(flags) == ["agent"]:
        _check_has_broker(home, records["agent"])
    for unit in units:
        records[unit.role].write(home, unit.role)
        unit.write(sys.executable, _environment(home))
        line(f"Wrote {unit.path}.")
    names = " ".join(unit.name for unit in units)
    if not start:
        line(f"Start with `systemctl --user enable --now {names}`.")
    elif fault := systemd.fault():
        warn(f"Nothing was started, as this session has no systemd user manager. {fault}")
        warn("Run this again from an ssh or console login, or use `gpudeck up` instead.")
    else:
        _start(units)


def uninstall(home: Home, roles: Sequence[places.Role]) -> None:
    units = [unit for role in roles if (unit := Unit.find(role, home)).is_installed]
    for unit in units:
        systemd.remove(unit)
        record_file(home, unit.role).unlink(missing_ok=True)
        line(f"Removed {unit.name}.")
    kept = "agent" in roles and keeper.claim(home).stop_holder()
    if kept:
        line("Stopped the agent that `fleet add` left in the background; drop its crontab line.")
    line(
        "Running jobs go on, and the data is kept." if units or kept else "No service is installed."
    )


def _record(home: Home, role: places.Role, given: dict[str, Any]) -> Record:
    """What is not given now stays as it was, in the service or in `gpudeck up`."""
    record = Record.read(home, role)
    if role == "agent" and not record_file(home, role).exists():
        last = agent.last_flags(home)
        record.flags = last.model_dump(exclude={"visible_devices"}, exclude_defaults=True)
    # With a URL set, the token is a client's, and must not become a broker's admin token.
    if role == "agent" or not configured_url(home):
        record.env |= {name: os.environ[name] for name in _SECRETS if os.environ.get(name)}
    if ca_file := record.env.get("GPUDECK_CA_FILE"):
        record.env["GPUDECK_CA_FILE"] = os.path.abspath(os.path.expanduser(ca_file))
    record.flags |= given
    return record


def _environment(home: Home) -> dict[str, str]:
    cards = agent.last_flags(home).visible_devices
    env = ({} if cards is None else {"CUDA_VISIBLE_DEVICES": cards}) | carried(os.environ)
    return env | ({"GPUDECK_HOME": str(home.state_dir)} if env.get("GPUDECK_HOME") else {})


def _check_has_broker(home: Home, record: Record) -> None:
    if url := record.env.get("GPUDECK_URL") or configured_url(home):
        token, ca_file = record.env.get("GPUDECK_TOKEN"), record.env.get("GPUDECK_CA_FILE")
        if not Connection.find(url, token, ca_file, home).token:
            raise GpudeckError("The agent has no token; set GPUDECK_TOKEN, and run this again.")
    elif not Unit.find("broker", home).is_installed:
        raise GpudeckError(
            "The agent has no broker; run `gpudeck login URL` first, or install the broker too."
        )


def _start(units: Sequence[Unit]) -> None:
    for unit in units:
        # Here too, so that a background broker is not taken for the service.
        places.claim(unit.home, unit.role).stop_holder()
        systemd.start(unit)
        _await(unit)
        line(f"The {unit.role} runs as {unit.name}; its log: `{systemd.log_command(unit)}`.")
    if not systemd.make_linger():
        warn(
            "systemd will end these services and their jobs when you log out; have an "
            f"administrator run `loginctl enable-linger {login_name()}`."
        )


def _await(unit: Unit) -> None:
    began = time.monotonic()
    while not systemd.has_crashed(unit) and (waited_s := time.monotonic() - began) < _PATIENCE_S:
        if _broker_answers(unit.home) if unit.role == "broker" else waited_s > _SETTLE_S:
            return
        time.sleep(0.25)
    said = systemd.last_words(unit) or "it gave no reason."
    raise GpudeckError(f"The {unit.role} does not start: {said} See `{systemd.log_command(unit)}`.")


def _broker_answers(home: Home) -> bool:
    with suppress(GpudeckError), client_of(setup.connection(home), timeout_s=2) as client:
        return places.broker_runs(home) and bool(client.health())
    return False
