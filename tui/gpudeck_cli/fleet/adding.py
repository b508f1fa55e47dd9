"""Installs this build on a host, or upgrades it, and sees its agent register."""

import os
import re
import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpudeck.client.blocking import Client
from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError
from gpudeck.models.access import VERSION_HEADER
from gpudeck.models.worker import Worker
from gpudeck.units import format_size, plural
from gpudeck_cli.fleet import address, identity
from gpudeck_cli.fleet.build import Build
from gpudeck_cli.fleet.host import Host
from gpudeck_cli.fleet.ssh import Session
from gpudeck_cli.show.workers import offer
from gpudeck_cli.terminal import line, say, warn

_PATIENCE_S = 90
_CERTIFICATE = r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----"


@dataclass(frozen=True)
class Adding:
    admin: Client
    broker: Connection
    build: Build
    ssh_flags: Sequence[str]
    python: str | None
    broker_url: str | None
    agent_settings: dict[str, Any]

    def add(self, destination: str) -> None:
        with Session(destination, self.ssh_flags) as ssh:
            ssh.start(self.python, self.build.starters)
            host = Host.model_validate(ssh.ask("survey", build=self.build.name))
            known = identity.known_as(self.broker, host.token)
            name = self.agent_settings.get("name") or host.name or host.host
            url = self._url(ssh, host, saved=host.url if known else None)
            # A host whose token was revoked is still ours.
            former = known or (host.name if host.url == url else None)
            identity.check_name(self.admin, name, former)
            if not host.has_build:
                self._install(ssh, host, destination)
            token = host.token if known == name else self._new_token(name)
            settings = {"url": url, "token": token, "agent": self.agent_settings | {"name": name}}
            running = ssh.ask("start", settings=settings, certificate=self._certificate())
            say(f"{destination}: waiting for its agent to call {url}.", "dim")
            worker = self._registered(ssh, name)
            if worker is None:
                raise GpudeckError(_undone(ssh.ask("undo"), host))
            ssh.ask("commit")
        if known and known != name:
            self.admin.revoke_token(known)
            say(f"It was {known} before; `gpudeck forget {known}` drops that entry.", "dim")
        _report(worker, host, running)

    def _url(self, ssh: Session, host: Host, saved: str | None) -> str:
        def fault_of(url: str) -> str | None:
            trust = self._certificate()
            fault: str | None = ssh.ask("probe", url=url, certificate=trust, header=VERSION_HEADER)
            return fault

        if self.broker_url:
            return address.first_reached([self.broker_url], fault_of, ())
        # A standby that was added since must reach the host too.
        guesses = address.guesses(self.broker.urls, host)
        choices = [saved, *guesses] if saved and len(self.broker.urls) == 1 else guesses
        return address.first_reached(choices, fault_of, self.broker.urls)

    def _install(self, ssh: Session, host: Host, destination: str) -> None:
        build = self.build
        fitting = [wheel for wheel in build.libraries if wheel.fits(host.tags, host.python)]
        size = format_size(sum(len(wheel.data) for wheel in (build.own, *fitting)) / 2**30)
        say(
            f"{destination}: sending gpudeck {build.name} ({size}), for Python {host.python}.",
            "dim",
        )
        ssh.ask("begin")
        for wheel in (build.own, *fitting):
            ssh.ask("unpack", wheel.data)
        same_python = host.python.startswith(f"3.{sys.version_info.minor}.")
        if len(fitting) < len(build.libraries) or not same_python or host.platform != sys.platform:
            say(f"{destination}: fetching the libraries that must be built for it.", "dim")
            ssh.ask("fetch_missing", own_wheel=build.own.file_name, pins=build.pins)
        ssh.ask("finish")

    def _new_token(self, name: str) -> str | None:
        return self.admin.create_token(name, "agent", replace=True).secret

    def _certificate(self) -> str | None:
        """Only certificates, in case the file holds the key as well."""
        if not self.broker.ca_file:
            return None
        text = Path(os.path.expanduser(self.broker.ca_file)).read_text(errors="replace")
        return "\n".join(re.findall(_CERTIFICATE, text, re.DOTALL)) + "\n"

    def _registered(self, ssh: Session, name: str) -> Worker | None:
        since = self.admin.health().time
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline and not ssh.ask("has_crashed"):
            for worker in self.admin.workers():
                if worker.host == name and worker.last_heartbeat and worker.last_heartbeat > since:
                    return worker
            time.sleep(0.25)
        return None


def _undone(failure: dict[str, str], host: Host) -> str:
    said = failure["said"].rstrip(".") or "it gave no reason"
    outcome = "it is back on its earlier build and settings" if host.was_added else "it was stopped"
    return f"Its agent did not register ({said}), so {outcome}; see {failure['log']} there."


def _report(worker: Worker, host: Host, running: dict[str, str]) -> None:
    verb = "Added" if not host.was_added else "Restarted" if host.has_build else "Upgraded"
    jobs = f"; {plural(worker.running, 'job')} running" if worker.running else ""
    line(f"{verb} {worker.host}: gpudeck {worker.version}, {offer(worker)}{jobs}.")
    line(f"  Its own gpudeck command is {running['command']}.")
    if "service" in running:
        line(f"  The agent runs as the systemd user service {running['service']}.")
    else:
        line(f"  The agent runs in the background and not as a service: {running['reason']}.")
        line("  It is restarted after a crash. To start it at boot too, add with `crontab -e`:")
        line(f"    @reboot {shlex.quote(running['script'])}")
    for warning in worker.warnings:
        warn(f"{worker.host}: {warning}")
