import re
import select
import socket
import ssl
import threading
from contextlib import closing
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import trustme

from gpudeck.connection import VERSION_HEADER, Connection
from gpudeck.errors import Unreachable
from gpudeck.models.agent import Orders, Report, Stop
from gpudeck.models.tunnel import OpenTunnel
from gpudeck_agent.broker_client import BrokerClient
from gpudeck_agent.senders import ReportPoller
from gpudeck_agent.threads import WakeupPipe
from tests.support.agent import is_alive, wait_for
from tests.support.stub_broker import StubBroker
from tests.support.waiting import until


@pytest.mark.slow
def test_no_refusal_stops_a_job_and_each_is_logged_once(broker, start_agent, tmp_path):
    agent = start_agent()
    key = broker.sh(f"echo one; {wait_for(tmp_path / 'go')}; echo two")
    pid = broker.started(key)
    for status in (503, 426):
        broker.refusing = {"": status}
        agent.wait_for_log(f"Refused with {status}. Jobs keep running")
    assert is_alive(pid)
    (tmp_path / "go").touch()
    broker.refusing = {}
    assert broker.output(key) == "one\ntwo\n"
    assert agent.log_text().count("Refused with 503. Jobs keep running") == 1


def test_a_new_agent_that_is_refused_says_why_and_leaves(broker, start_agent):
    broker.refusing = {"": 409}
    agent = start_agent()
    assert agent.process.wait(60) != 0
    assert "Refused with 409." in agent.log_text()


def test_two_agents_cannot_share_a_state_folder(shared_broker, start_agent):
    second = start_agent(env={"GPUDECK_HOME": str(shared_broker.agent.home)})
    assert second.process.wait(60) != 0
    assert "already runs" in second.log_text()


@pytest.mark.slow
def test_the_agent_fails_over_past_dead_foreign_and_standby_addresses(broker, start_agent):
    foreign = HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=foreign.serve_forever, args=(0.02,), daemon=True).start()
    with socket.socket() as dead, closing(StubBroker()) as standby, foreign:
        dead.bind(("127.0.0.1", 0))
        standby.refusing = {"": 503}
        others = [f"http://127.0.0.1:{p}" for p in (dead.getsockname()[1], foreign.server_port)]
        agent = start_agent(url=",".join([*others, standby.url, broker.url]))
        assert broker.output(broker.assign("echo", "first")) == "first\n"
        broker.refusing, standby.refusing = {"": 503}, {}
        assert standby.output(standby.assign("echo", "second", job=2)) == "second\n"
        foreign.shutdown()
    assert "Another program, not a gpudeck broker" in agent.log_text()


@pytest.mark.slow
def test_the_agent_trusts_only_the_certificate_that_it_is_given(start_agent, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with closing(StubBroker(tls)) as broker:
        start_agent(url=broker.url, home="wary").wait_for_log("is not trusted")
        start_agent(url=broker.url, env={"GPUDECK_CA_FILE": str(tmp_path / "ca.pem")})
        key = broker.sh("echo up; sleep 999")
        broker.line(key)
        broker.stop(key)
        assert broker.end(key).stopped


def test_a_log_that_the_broker_lost_is_sent_again(shared_broker, tmp_path):
    keys = [shared_broker.sh(f"seq {n}; {wait_for(tmp_path / 'go')}") for n in (10, 100000)]
    until(
        lambda: (
            shared_broker.text(keys[0]).endswith("10\n")
            and "100000\n" in shared_broker.text(keys[1])
        )
    )
    whole = [shared_broker.text(key) for key in keys]
    with shared_broker.changed:
        for key in keys:
            del shared_broker.logs[key][5:]
    (tmp_path / "go").touch()
    assert [shared_broker.output(key) for key in keys] == whole


def test_an_unknown_attempt_runs_on_and_keeps_its_log_for_a_time(broker, start_agent, tmp_path):
    agent = start_agent(config="keep_outputs_s = '1s'")
    key = broker.sh(f"echo one; {wait_for(tmp_path / 'go')}; echo two; touch {tmp_path}/done")
    broker.line(key)
    with broker.changed:
        del broker.wanted[key]
    broker.end(broker.assign("true"))
    until(lambda: broker.reports[-1].ignoring == [key])
    assert str(agent.folder(key) / "log") in agent.log_text()
    (tmp_path / "go").touch()
    until(lambda: not agent.folder(key).exists())
    assert (tmp_path / "done").exists()
    assert broker.text(key) == "one\n"


def test_of_orders_that_were_overtaken_the_requests_still_count(tmp_path):
    tunnel = OpenTunnel.model_construct(id="1")
    late = Orders(stop=[Stop(key="1.0.a", reason="cancelled")], tunnels=[tunnel])
    applied, overtaken = [], threading.Event()

    class SlowFirstAnswer:
        urls = ("unused",)

        def send_report(self, report):
            return late if report.serial == 1 and overtaken.wait() else Orders()

    def report(serial):
        return Report(host="a", agent_id="a", instance="a", serial=serial, wait_s=25)

    def await_answers(count):
        until(lambda: select.select([wakeups.fd], [], [], 0)[0])
        wakeups.drain()
        assert len(applied) == count

    wakeups = WakeupPipe(tmp_path / "wakeups")
    poller = ReportPoller(SlowFirstAnswer(), wakeups, report, applied.append, pytest.fail)
    poller.start()
    poller.set_joined(True)
    poller.step()
    poller.schedule_report()
    poller.step()
    await_answers(1)
    overtaken.set()
    await_answers(2)
    assert (applied[1].stop, applied[1].tunnels) == ([], [tunnel])


def test_serials_rise(shared_broker):
    shared_broker.end(shared_broker.assign("true"))
    serials = [report.serial for report in shared_broker.reports]
    assert len(set(serials)) == len(serials) > 1


def test_the_broker_is_dialled_directly_whatever_proxy_is_set(broker, start_agent):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{dead.getsockname()[1]}"
        start_agent(env={"HTTP_PROXY": proxy, "ALL_PROXY": proxy})
        assert broker.output(broker.assign("echo", "direct")) == "direct\n"


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (None, "(connection refused)"),
        (b"", "(it hung up)"),
        (b"SSH-2.0-other\r\n\r\n", "Another program, not a gpudeck broker"),
    ],
    ids=["closed port", "no reply", "not HTTP"],
)
def test_the_cause_of_an_outage_is_named(reply, message):
    def answer_once():
        with server.accept()[0] as connection:
            connection.recv(2**16)
            connection.sendall(reply)

    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if reply is not None:
            server.listen()
            threading.Thread(target=answer_once, daemon=True).start()
        client = BrokerClient(Connection((f"http://127.0.0.1:{server.getsockname()[1]}",), "t"))
        with pytest.raises(Unreachable, match=re.escape(message)):
            next(client.download_blob("0" * 64))


@pytest.mark.parametrize(
    ("url", "host", "prefix"),
    [
        ("http://localhost:{}", "localhost", ""),
        ("http://ana:secret@127.0.0.1:{}/läb/queue", "127.0.0.1", "/l%C3%A4b/queue"),
        ("http://[::ffff:127.0.0.1]:{}", "[::ffff:127.0.0.1]", ""),
    ],
)
def test_a_request_has_the_host_and_path_of_the_url_and_always_the_token(url, host, prefix):
    lines = []

    def answer_once():
        with server.accept()[0] as connection:
            lines.extend(connection.recv(2**16).decode().splitlines())
            head = f"HTTP/1.1 200 OK\r\n{VERSION_HEADER.upper()}: 1\r\nContent-Length: 2\r\n\r\n"
            connection.sendall(f"{head}ok".encode())

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        threading.Thread(target=answer_once, daemon=True).start()
        client = BrokerClient(Connection((url.format(port),), "t"))
        assert b"".join(client.download_blob("0")) == b"ok"
    assert lines[0] == f"GET {prefix}/blobs/0 HTTP/1.1"
    assert {f"Host: {host}:{port}", "Authorization: Bearer t"} <= set(lines)
