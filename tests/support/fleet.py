"""Real `gpudeck broker` and `gpudeck agent` processes on loopback."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil

from gpudeck import Client, GpudeckError
from gpudeck.connection import Connection
from gpudeck.home import Home, private_folder
from tests.support.waiting import until


class Process:
    """It can be killed, frozen and started again with the same home and arguments."""

    def __init__(self, folder, words, env, config):
        self.home = Home.at(private_folder(folder))
        self.home.config_file.write_text(config)
        self.words, self.env = list(words), {"GPUDECK_HOME": str(folder), **env}
        self.log_file = folder / "output.log"
        self.process = None

    @property
    def pid(self):
        return self.process.pid

    @property
    def output(self):
        return self.log_file.read_text()

    def start(self):
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "gpudeck_cli", *map(str, self.words)],
                env=os.environ | self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self

    def stop(self):
        self.thaw()
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait(60)

    def restart(self):
        self.kill()
        return self.start()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class BrokerProcess(Process):
    url = None

    def start(self):
        """Returns once it listens, as leader or standby, on the port that it first had."""
        super().start()
        until(self._is_listening, 120)
        self.url = self._address()["url"]
        self.words[self.words.index("--port") + 1] = self.url.rpartition(":")[2]
        return self

    def is_ready(self):
        with suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/readyz", verify=False, timeout=1).is_success
        return False

    def _is_listening(self):
        assert self.process.poll() is None, self.output
        return self._address().get("pid") == self.pid

    def _address(self):
        file = self.home.address_file
        return json.loads(file.read_text()) if file.exists() else {}


class Fleet:
    """At the end it kills its processes, and every supervisor and job that they left."""

    token = "admin-token-of-the-test"

    def __init__(self, folder):
        self.folder = folder
        self.brokers, self.agents = [], []
        self._clients = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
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
    def broker(self):
        """The first broker, started with no options if there is none yet."""
        return self.brokers[0] if self.brokers else self.start_broker()

    @property
    def url(self):
        return ",".join(broker.url for broker in self.brokers or [self.broker])

    @property
    def env(self):
        return {"GPUDECK_URL": self.url, "GPUDECK_TOKEN": self.token}

    @property
    def connection(self):
        return Connection(tuple(self.url.split(",")), self.token)

    @property
    def client(self):
        if self.url not in self._clients:
            self._clients[self.url] = Client.of(self.connection)
        return self._clients[self.url]

    def start_broker(self, *words, config="", env=None):
        folder = self.folder / f"broker-{len(self.brokers)}"
        env = {"GPUDECK_TOKEN": self.token, **(env or {})}
        broker = BrokerProcess(folder, ["broker", "--port", "0", *words], env, config)
        self.brokers.append(broker)
        return broker.start()

    def start_agent(self, name="a", *words, config="", env=None, wait=True):
        """`words` are more arguments, such as "--cpus", 4, "--simulate-gpus", "24G,24G"."""
        folder = self.folder / f"agent-{len(self.agents)}-{name}"
        env = self.env | {"TEST_FLEET": str(self.folder), **(env or {})}
        agent = Process(folder, ["agent", "--name", name, *words], env, config)
        self.agents.append(agent.start())
        if wait:
            until(lambda: self.is_online(name) or agent.process.poll() is not None, 120)
            assert agent.process.poll() is None, agent.output
        return agent

    def is_online(self, name):
        with suppress(GpudeckError):
            return any(w.host == name and w.state == "online" for w in self.client.workers())
        return False

    def leftovers(self):
        """The processes that descend from this fleet's agents, known by an inherited variable."""
        processes = psutil.process_iter(["environ"])
        return [
            p for p in processes if (p.info["environ"] or {}).get("TEST_FLEET") == str(self.folder)
        ]
