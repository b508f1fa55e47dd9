"""Clients, tunnels and agents where the proxy variables are set, with real proxies."""

import asyncio
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import pytest

from gpudeck import AsyncClient, Client, GpudeckError, Unreachable
from gpudeck.client.proxies import proxy_for
from gpudeck.client.tunnel import dial
from gpudeck.connection import Connection
from tests.support.agent import AgentProcess
from tests.support.services import free_port, unavailable
from tests.support.waiting import until

# The resolver reads this as 127.0.0.1, and gpudeck as the name of some other machine.
HOST = "127.1"
LOGIN = "ana:s3cret"


@pytest.fixture(autouse=True)
def no_proxies_of_this_machine(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def url(lab):
    return lab.url.replace("127.0.0.1", HOST)


@pytest.fixture
def dead():
    """The address of a proxy that is down."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


@contextmanager
def running_proxy(kind, folder):
    """Run a proxy that wants a password, and yield its address. It logs to proxy.log."""
    port = free_port()
    user, password = LOGIN.split(":")
    config = folder / "tinyproxy.conf"
    config.write_text(f"Listen 127.0.0.1\nPort {port}\nBasicAuth {user} {password}\n")
    command = {
        "http": ["tinyproxy", "-d", "-c", config],
        "socks5": ["microsocks", "-i", "127.0.0.1", "-p", str(port), "-u", user, "-P", password],
    }[kind]
    if not shutil.which(command[0]):
        unavailable(f"needs {command[0]}")

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        (folder / "proxy.log").open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as proxy,
    ):
        try:
            until(listens)
            yield f"127.0.0.1:{port}"
        finally:
            proxy.kill()


def ways_to_dial(url, token):
    """Return a function for each of the two clients and for a tunnel, which contacts the broker."""

    def blocking():
        with Client(url, token) as client:
            return client.workers()

    async def asynchronous():
        async with AsyncClient(url, token) as client:
            return await client.workers()

    return [
        blocking,
        lambda: asyncio.run(asynchronous()),
        lambda: asyncio.run(dial(Connection((url,), token), url, "/")),
    ]


def errors(url, token):
    said = []
    for contact in ways_to_dial(url, token):
        with pytest.raises(GpudeckError) as raised:
            contact()
        said.append(str(raised.value))
    return said


@pytest.mark.slow
@pytest.mark.parametrize(("variable", "kind"), [("http_proxy", "http"), ("ALL_PROXY", "socks5")])
def test_clients_and_tunnels_work_through_a_proxy_and_name_one_that_refuses(
    lab, url, cli, start, tmp_path, monkeypatch, variable, kind
):
    job_id = start()
    with running_proxy(kind, tmp_path) as address:
        env = {"GPUDECK_URL": url, variable: f"{kind}://{LOGIN}@{address}"}
        assert cli.run_in_subprocess("exec", job_id, "--", "echo", "hi", env=env).out == "hi\n"
        monkeypatch.setenv(variable, env[variable])
        assert all(contact() for contact in ways_to_dial(url, lab.token)[:2])
        assert HOST in (tmp_path / "proxy.log").read_text()

        monkeypatch.setenv(variable, f"{kind}://ana:mistyped@{address}")
        for said in errors(url, lab.token):
            assert f"the proxy {address} (from {variable})" in said and "mistyped" not in said


@pytest.mark.parametrize("scheme", ["http://", "", "socks5://", "socks://", "SOCKS5H://"])
def test_a_proxy_that_is_down_is_named_and_no_proxy_goes_around_it(
    lab, url, dead, monkeypatch, scheme
):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}{LOGIN}@{dead}/")
    for said in errors(url, lab.token):
        assert f"the proxy {dead} (from ALL_PROXY)" in said and "s3cret" not in said
        assert f"add {HOST} to no_proxy" in said
    assert ways_to_dial(lab.url, lab.token)[0](), "loopback is dialled directly"
    monkeypatch.setenv("no_proxy", f"10.0.0.0/8, [::1],{HOST}")
    assert all(contact() for contact in ways_to_dial(url, lab.token)[:2])


def test_a_socks_port_that_hangs_up_is_named(lab, url, monkeypatch):
    class HangUp(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(64)

    with socketserver.TCPServer(("127.0.0.1", 0), HangUp) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("all_proxy", f"socks5://127.0.0.1:{server.server_address[1]}")
        said = errors(url, lab.token)
        server.shutdown()
    assert all("(from all_proxy)" in each for each in said)


@pytest.mark.parametrize("value", ["socks4://a:1", "http://a:port", "http://", "http://[a", "a\tb"])
def test_a_value_that_is_no_proxy_is_named(lab, url, monkeypatch, value):
    monkeypatch.setenv("http_proxy", value)
    assert all("http_proxy is not the URL" in said for said in errors(url, lab.token))


def test_socks_without_its_libraries_says_what_to_install(lab, url, dead, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://{dead}")
    for module in ("socksio", "python_socks"):
        monkeypatch.setitem(sys.modules, module, None)
    assert all("pip install socksio" in said for said in errors(url, lab.token))


def test_each_broker_gets_the_proxy_of_its_scheme_and_domain(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://secure:1")
    monkeypatch.setenv("no_proxy", ".lab.example")
    assert proxy_for("https://head.example").setting == "HTTPS_PROXY"
    assert proxy_for("https://head.lab.example:8787") is None
    assert proxy_for("http://head.example") is None


def test_a_standby_is_reached_when_only_the_leaders_proxy_is_down(lab, url, dead, monkeypatch):
    monkeypatch.setenv("http_proxy", dead)
    with Client(f"{url},{lab.url}", lab.token) as client:
        assert client.workers()
    with Client(url, lab.token) as client, pytest.raises(Unreachable):
        client.workers()


@pytest.mark.slow
def test_an_agent_and_its_tunnels_dial_directly(lab, url, cli, start, dead, tmp_path):
    env = {"http_proxy": f"http://{dead}", "ALL_PROXY": f"socks5://{dead}"}
    options = {"token": lab.token, "env": env}
    with closing(AgentProcess(tmp_path / "b", url, "--name", "b", **options)):
        until(lambda: len(lab.client.workers()) == 2)
        job_id = start(host_pin="b")
        assert cli.run_in_subprocess("exec", job_id, "--", "echo", "hi").out == "hi\n"
        lab.client.cancel(job_id)
        lab.client.wait(job_id)
    nowhere = f"http://{dead.replace('127.0.0.1', HOST)}"
    with closing(AgentProcess(tmp_path / "c", nowhere, "--name", "c", **options)) as agent:
        until(lambda: "connects directly, not through the proxy" in agent.log_text())
