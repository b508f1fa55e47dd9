"""Starts real brokers and agents for a benchmark or a test."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from gpudeck import Client, GpudeckError
from gpudeck.client.blocking import client_of
from gpudeck.connection import Connection

from .processes import BrokerProcess, GpudeckProcess
from .waiting import until

Env = Mapping[str, str] | None


class Fleet:
    """Brokers and agents with their homes in one folder.

    On exit the fleet kills its processes, and every supervisor and job that they left.
    """

    token = "admin-token-of-the-test"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.brokers: list[BrokerProcess] = []
        self.agents: list[GpudeckProcess] = []
        self._clients: dict[str, Client] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for client in self._clients.values():
            client.close()
        for part in (*self.agents, *self.brokers):
            part.kill()
        for process in self.leftovers():
            with suppress(psutil.Error):
                process.kill()
        for part in (*self.agents, *self.brokers):
            assert "Traceback (most recent" not in part.output, part.output

    @property
    def broker(self) -> BrokerProcess:
        """The first broker, started with no options if there is none yet."""
        return self.brokers[0] if self.brokers else self.start_broker()

    @property
    def url(self) -> str:
        return ",".join(broker.url for broker in self.brokers or [self.broker])

    @property
    def env(self) -> dict[str, str]:
        return {"GPUDECK_URL": self.url, "GPUDECK_TOKEN": self.token}

    @property
    def connection(self) -> Connection:
        return Connection(tuple(self.url.split(",")), self.token)

    @property
    def client(self) -> Client:
        if self.url not in self._clients:
            self._clients[self.url] = client_of(self.connection)
        return self._clients[self.url]

    def start_broker(
        self, *words: object, config: str = "", env: Env = None, python: str = sys.executable
    ) -> BrokerProcess:
        """Start a broker on a free port. `words` are more arguments."""
        folder = self.folder / f"broker-{len(self.brokers)}"
        env = {"GPUDECK_TOKEN": self.token, **(env or {})}
        broker = BrokerProcess(folder, ["broker", "--port", "0", *words], env, config, python)
        self.brokers.append(broker)
        return broker.start()

    def start_agent(
        self,
        name: str = "a",
        *words: object,
        config: str = "",
        env: Env = None,
        wait: bool = True,
        python: str = sys.executable,
    ) -> GpudeckProcess:
        """Start an agent. `words` are more arguments, such as "--cpus", 4."""
        folder = self.folder / f"agent-{len(self.agents)}-{name}"
        own = {"TEST_FLEET": str(self.folder), "GPUDECK_RUNTIMES": "", **(env or {})}
        agent = GpudeckProcess(
            folder, ["agent", "--name", name, *words], self.env | own, config, python
        )
        self.agents.append(agent.start())
        if wait:
            until(lambda: self.is_online(name) or agent.process.poll() is not None, 120)
            assert agent.process.poll() is None, agent.output
        return agent

    def is_online(self, name: str) -> bool:
        with suppress(GpudeckError):
            return any(w.host == name and w.state == "online" for w in self.client.workers())
        return False

    def leftovers(self) -> list[psutil.Process]:
        """Find the agents and all their descendants, by an inherited variable."""
        processes = psutil.process_iter(["environ"])
        mark = str(self.folder)
        return [p for p in processes if (p.info["environ"] or {}).get("TEST_FLEET") == mark]
