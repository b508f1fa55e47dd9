"""What a systemd unit runs, and the saved settings that it runs with."""

import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from gpudeck.connection import Connection, configured_url, local_url
from gpudeck.errors import GpudeckError
from gpudeck.home import Home, write_private
from gpudeck_cli.local import processes
from gpudeck_cli.local.processes import Daemon
from gpudeck_cli.terminal import print_note


@dataclass
class ServiceSettings:
    """The variables and flags that a service was installed with.

    They are kept in a private file and not in the unit, since they may include a token.
    """

    env: dict[str, str] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)
    format: int = 1

    @classmethod
    def read(cls, home: Home, role: Daemon) -> Self:
        """Read the role's settings, which are empty if none were saved."""
        path = settings_file(home, role)
        try:
            saved = json.loads(path.read_text())
            return cls(dict(saved["env"]), dict(saved["flags"]))
        except FileNotFoundError:
            return cls()
        except (ValueError, KeyError, TypeError):
            raise GpudeckError(
                f"{path} is damaged; delete it, and run `gpudeck service install` again."
            ) from None

    def write(self, home: Home, role: Daemon) -> None:
        write_private(settings_file(home, role), json.dumps(asdict(self)))


def settings_file(home: Home, role: Daemon) -> Path:
    return home.state_dir / "service" / f"{role}.json"


def run_service(home: Home, role: Daemon) -> None:
    """Run the broker or the agent in this process, taking over from one in the background."""
    settings = ServiceSettings.read(home, role)
    os.environ.update(settings.env)
    processes.daemon_lock(home, role).stop_holder()
    if role == "broker":
        from gpudeck_broker.main import run_broker

        settings.flags.setdefault("port", processes.last_broker_port(home))
        run_broker(home, **settings.flags)
    else:
        from gpudeck_agent.main import run_agent

        if not configured_url(home):
            _wait_for_local_broker(home)
        run_agent(home, Connection.find(home=home), **settings.flags)


def _wait_for_local_broker(home: Home) -> None:
    """Wait until this host's broker listens.

    Starting one, as `gpudeck agent` would, could race with the broker's own unit.
    """
    if not processes.broker_is_running(home):
        print_note("Waiting for this host's broker.")
    while not (processes.broker_is_running(home) and local_url(home)):
        time.sleep(0.5)
    processes.wait_for_broker_address(home, None)
