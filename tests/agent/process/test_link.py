import socket
import ssl
import threading
from contextlib import closing
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import trustme

from tests.support.agent import is_alive, wait_for
from tests.support.dispatcher import Dispatcher
from tests.support.waiting import until


@pytest.mark.slow
def test_no_refusal_stops_a_job_and_each_is_said_once(desk, launch, tmp_path):
    agent = launch()
    key = desk.sh(f"echo one; {wait_for(tmp_path / 'go')}; echo two")
    pid = desk.started(key)
    for status in (503, 426):
        desk.refusing = {"": status}
        agent.says(f"Refused with {status}. Jobs go on")
    assert is_alive(pid)
    (tmp_path / "go").touch()
    desk.refusing = {}
    assert desk.output(key) == "one\ntwo\n"
    assert agent.said().count("Refused with 503. Jobs go on") == 1


def test_a_new_agent_that_is_refused_says_why_and_leaves(desk, launch):
    desk.refusing = {"": 409}
    agent = launch()
    assert agent.process.wait(60) != 0
    assert "Refused with 409." in agent.said()


def test_two_agents_cannot_share_a_state_folder(shared, launch):
    second = launch(env={"GPUDECK_HOME": str(shared.agent.home)})
    assert second.process.wait(60) != 0
    assert "already runs" in second.said()


@pytest.mark.slow
def test_it_moves_past_dead_foreign_and_standby_addresses(desk, launch):
    foreign = HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=foreign.serve_forever, args=(0.02,), daemon=True).start()
    with socket.socket() as dead, closing(Dispatcher()) as standby, foreign:
        dead.bind(("127.0.0.1", 0))
        standby.refusing = {"": 503}
        others = [f"http://127.0.0.1:{p}" for p in (dead.getsockname()[1], foreign.server_port)]
        agent = launch(url=",".join([*others, standby.url, desk.url]))
        assert desk.output(desk.assign("echo", "first")) == "first\n"
        desk.refusing, standby.refusing = {"": 503}, {}
        assert standby.output(standby.assign("echo", "second", job=2)) == "second\n"
        foreign.shutdown()
    assert "Another program, not a gpudeck broker" in agent.said()


@pytest.mark.slow
def test_it_trusts_only_the_certificate_that_it_is_given(launch, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with closing(Dispatcher(tls)) as desk:
        launch(url=desk.url, home="wary").says("is not trusted")
        launch(url=desk.url, env={"GPUDECK_CA_FILE": str(tmp_path / "ca.pem")})
        key = desk.sh("echo up; sleep 999")
        desk.line(key)
        desk.stop(key)
        assert desk.end(key).stopped


def test_a_log_that_the_broker_lost_is_sent_again(shared, tmp_path):
    keys = [shared.sh(f"seq {n}; {wait_for(tmp_path / 'go')}") for n in (10, 100000)]
    until(lambda: shared.text(keys[0]).endswith("10\n") and "100000\n" in shared.text(keys[1]))
    whole = [shared.text(key) for key in keys]
    with shared.changed:
        for key in keys:
            del shared.logs[key][5:]
    (tmp_path / "go").touch()
    assert [shared.output(key) for key in keys] == whole


def test_an_unknown_attempt_runs_on_and_keeps_its_log_for_a_time(desk, launch, tmp_path):
    agent = launch(config="keep_outputs_s = '1s'")
    key = desk.sh(f"echo one; {wait_for(tmp_path / 'go')}; echo two; touch {tmp_path}/done")
    desk.line(key)
    with desk.changed:
        del desk.wanted[key]
    desk.end(desk.assign("true"))
    until(lambda: desk.reports[-1].ignoring == [key])
    assert str(agent.folder(key) / "log") in agent.said()
    (tmp_path / "go").touch()
    until(lambda: not agent.folder(key).exists())
    assert (tmp_path / "done").exists()
    assert desk.text(key) == "one\n"


def test_serials_rise(shared):
    shared.end(shared.assign("true"))
    serials = [report.serial for report in shared.reports]
    assert len(set(serials)) == len(serials) > 1
