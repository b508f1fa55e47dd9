"""Installs or upgrades the agent on one host, with the agent's name, token and broker URL."""

import shlex
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field

from gpudeck.client.blocking import Client, client_of
from gpudeck.client.proxies import is_loopback
from gpudeck.connection import VERSION_HEADER, Connection, parse_urls, read_certificates
from gpudeck.errors import GpudeckError, Refused
from gpudeck.models.access import NewToken
from gpudeck.models.base import Message
from gpudeck.models.validation import validated
from gpudeck.models.worker import Worker
from gpudeck.units import format_size, plural
from gpudeck_cli.fleet.build import Build
from gpudeck_cli.fleet.ssh import InstallerSession
from gpudeck_cli.output.workers import hardware_summary
from gpudeck_cli.terminal import print_line, print_note, warn

_REGISTER_TIMEOUT_S = 90
_LISTEN_FIX = (
    "Let the broker listen on the network, with `gpudeck service install --host 0.0.0.0` or with "
    '`host = "0.0.0.0"` under [broker] in config.toml and a restart; or give --broker-url.'
)
_FIREWALL_FIX = "Check the firewall, or give --broker-url with an address that the host can reach."


class HostInfo(Message):
    """What a host reports about itself and its earlier installation, from `Installer.inspect`."""

    host: str
    full_name: str
    own_address: str
    caller_address: str = Field(description="This machine's, as ssh shows it there.")
    python: str
    platform: str
    tags: frozenset[str] = Field(description="Those of the wheels that its Python can use.")
    has_build: bool
    was_added: bool
    url: str | None
    token: str | None = Field(repr=False)
    name: str | None


@dataclass(frozen=True)
class HostAdder:
    """Adds hosts to one broker, each with the same build and settings."""

    admin: Client
    broker: Connection
    build: Build
    python: str | None
    """The interpreter to use on the host, if the user named one."""
    broker_url: str | None
    """The broker as the host reaches it, if the user named that."""
    agent_settings: dict[str, Any]

    def add(self, ssh: InstallerSession, destination: str) -> str:
        """Install this build on a host, see its agent register, and return the worker's name.

        The name and the broker's URL are checked before anything is installed. If the new agent
        does not register, the host goes back to its earlier build and settings.
        """
        with ssh:
            ssh.start(self.python, self.build.bootstrap_wheels)
            host = HostInfo.model_validate(ssh.call("inspect", build=self.build.name))
            token_owner = _token_owner(self.broker, host.token)
            name = self.agent_settings.get("name") or host.name or host.host
            url = self._choose_broker_url(ssh, host, saved=host.url if token_owner else None)
            # A host whose token was revoked is still ours.
            former_name = token_owner or (host.name if host.url == url else None)
            _check_name(self.admin, name, former_name)
            if not host.has_build:
                install_build(ssh, self.build, host, destination)
            token = host.token if token_owner == name else self._new_token(name)
            settings = {"url": url, "token": token, "agent": self.agent_settings | {"name": name}}
            runner = ssh.call(
                "start", settings=settings, certificate=read_certificates(self.broker)
            )
            print_note(f"{destination}: waiting for its agent to call {url}.", "dim")
            worker = self._wait_for_worker(ssh, name)
            if worker is None:
                raise GpudeckError(rollback_message(ssh.call("roll_back"), host))
            ssh.call("commit")
        if token_owner and token_owner != name:
            self.admin.revoke_token(token_owner)
            print_note(
                f"The host was named {token_owner} before; `gpudeck forget {token_owner}` deletes "
                "that entry.",
                "dim",
            )
        _print_added(worker, host, runner)
        return name

    def _choose_broker_url(self, ssh: InstallerSession, host: HostInfo, saved: str | None) -> str:
        """Return the URL by which the host reaches the broker, trying each candidate there."""

        def probe(url: str) -> str | None:
            certificate = read_certificates(self.broker)
            fault: str | None = ssh.call(
                "probe", url=url, certificate=certificate, header=VERSION_HEADER
            )
            return fault

        if self.broker_url:
            return first_reachable([self.broker_url], probe, ())
        # With a standby, the saved URL is not reused: it may date from before the standby.
        choices = candidate_urls(self.broker.urls, host)
        if saved and len(self.broker.urls) == 1:
            choices.insert(0, saved)
        return first_reachable(choices, probe, self.broker.urls)

    def _new_token(self, name: str) -> str | None:
        return self.admin.create_token(name, "agent", replace=True).secret

    def _wait_for_worker(self, ssh: InstallerSession, name: str) -> Worker | None:
        """Return the worker once it sends a heartbeat, or None if its agent crashes or stays
        silent.
        """
        since = self.admin.health().time
        deadline = time.monotonic() + _REGISTER_TIMEOUT_S
        while time.monotonic() < deadline and not ssh.call("has_crashed"):
            for worker in self.admin.workers():
                if worker.host == name and worker.last_heartbeat and worker.last_heartbeat > since:
                    return worker
            time.sleep(0.25)
        return None


def install_build(ssh: InstallerSession, build: Build, host: HostInfo, destination: str) -> None:
    """Send the wheels that suit the host, which then fetches the rest from its own index."""
    fitting = [wheel for wheel in build.libraries if wheel.fits(host.tags, host.python)]
    size = format_size(sum(len(wheel.data) for wheel in (build.own, *fitting)) / 2**30)
    print_note(
        f"{destination}: sending gpudeck {build.name} ({size}), for Python {host.python}.",
        "dim",
    )
    ssh.call("create_release")
    for wheel in (build.own, *fitting):
        ssh.call("unpack", wheel.data)
    same_python = host.python.startswith(f"3.{sys.version_info.minor}.")
    if len(fitting) < len(build.libraries) or not same_python or host.platform != sys.platform:
        print_note(
            f"{destination}: fetching the libraries that must match this host's Python.", "dim"
        )
        ssh.call("fetch_missing", own_wheel=build.own.file_name, pins=build.pins)
    ssh.call("verify_release")


def candidate_urls(urls: Sequence[str], host: HostInfo) -> list[str]:
    """List the URLs by which `host` may reach the broker that this terminal reaches at `urls`.

    Where this terminal uses loopback, another machine needs this one's name or address. Each
    candidate lists a broker and its standbys, separated by commas.
    """
    own_name = socket.gethostname()
    is_same_machine = host.caller_address == host.own_address or is_loopback(host.caller_address)
    if not _is_local(urls) or (is_same_machine and host.full_name == own_name):
        return [",".join(urls)]
    names = [name for name in (own_name, host.caller_address) if name and not is_loopback(name)]
    return [_with_host_in_all(urls, name) for name in names]


def first_reachable(
    choices: Sequence[str], probe: Callable[[str], str | None], own_urls: Sequence[str]
) -> str:
    """Return the first choice in which some broker answers, or raise an error with each failure.

    `probe` returns why a URL cannot be reached, or None if it can.
    """
    faults = []
    for choice in dict.fromkeys(choices):
        for url in parse_urls(choice):
            fault = probe(url)
            if not fault:
                return choice
            faults.append(f"{url} ({fault})")
    fix = _LISTEN_FIX if _is_local(own_urls) else _FIREWALL_FIX
    raise GpudeckError(f"The host cannot reach the broker at {' or '.join(faults) or 'all'}. {fix}")


def _is_local(urls: Sequence[str]) -> bool:
    return any(map(_is_local_url, urls))


def _is_local_url(url: str) -> bool:
    name = urlsplit(url).hostname or ""
    return is_loopback(name) or name in ("0.0.0.0", "::")


def _with_host_in_all(urls: Sequence[str], name: str) -> str:
    return ",".join(_with_host(url, name) for url in urls)


def _with_host(url: str, name: str) -> str:
    """Replace a loopback or wildcard address in `url` with the host `name`."""
    if not _is_local_url(url):
        return url
    parts = urlsplit(url)
    place = f"[{name}]" if ":" in name else name
    return parts._replace(netloc=f"{place}:{parts.port}" if parts.port else place).geturl()


def _token_owner(broker: Connection, token: str | None) -> str | None:
    """Return the worker that a host's saved token is for, if this broker still takes the token."""
    if token:
        with suppress(Refused), client_of(replace(broker, token=token)) as client:
            caller = client.whoami()
            return caller.name if caller.role == "agent" else None
    return None


def _check_name(admin: Client, name: str, former_name: str | None) -> None:
    """Raise an error if the host may not be called `name`.

    A name, and so its token, is never taken from another machine or from a person. `former_name` is
    the name that this same host has had until now.
    """
    validated(NewToken, {"name": name})
    workers = {worker.host: worker for worker in admin.workers()}
    other = workers.get(name)
    if other and name != former_name:
        if other.state == "online":
            upgrade = " To upgrade that one, add --run-as-owner." if other.run_as_owner else ""
            raise GpudeckError(
                f"Another agent is online as {name}; stop that one, or give this one a --name."
                f"{upgrade}"
            )
        if other.running:
            raise GpudeckError(
                f"A worker named {name} is not responding but still has jobs; delete it with "
                f"`gpudeck forget {name}`, or give this host another --name."
            )
    if (
        former_name
        and former_name != name
        and former_name in workers
        and workers[former_name].running
    ):
        raise GpudeckError(
            f"The host runs {plural(workers[former_name].running, 'job')} under the name "
            f"{former_name}; drain it, and rename it when those jobs have ended."
        )
    if any(token.name == name and token.role != "agent" for token in admin.tokens()):
        raise GpudeckError(f"A person's token is named {name}; give the host another --name.")


def rollback_message(failure: dict[str, str], host: HostInfo) -> str:
    """Word the result of the installer's `roll_back`."""
    cause = failure["cause"].rstrip(".") or "it gave no reason"
    outcome = (
        "it was rolled back to its earlier version and settings"
        if host.was_added
        else "it was stopped"
    )
    return (
        f"The host's agent did not register ({cause}), so {outcome}; see {failure['log']} on the "
        "host."
    )


def _print_added(worker: Worker, host: HostInfo, runner: dict[str, str]) -> None:
    """Print what was done to the host, and how its agent is kept running."""
    if not host.was_added:
        verb = "Added"
    elif host.has_build:
        verb = "Restarted"
    else:
        verb = "Upgraded"
    jobs = f"; {plural(worker.running, 'job')} running" if worker.running else ""
    print_line(f"{verb} {worker.host}: gpudeck {worker.version}, {hardware_summary(worker)}{jobs}.")
    print_line(f"  The gpudeck command on that host is {runner['command']}.")
    if worker.run_as_owner:
        print_line(f"  The agent runs as the system service {runner['service']}.")
        print_line("  Each job runs under its owner's account.")
    elif "service" in runner:
        print_line(f"  The agent runs as the systemd user service {runner['service']}.")
    else:
        print_line(f"  The agent runs in the background and not as a service: {runner['reason']}.")
        print_line(
            "  It is restarted after a crash. To start it at boot too, add with `crontab -e`:"
        )
        print_line(f"    @reboot {shlex.quote(runner['script'])}")
    for warning in worker.warnings:
        warn(f"{worker.host}: {warning}")
