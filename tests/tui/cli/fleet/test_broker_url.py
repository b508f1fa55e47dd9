import socket

import pytest

from gpudeck.errors import GpudeckError
from gpudeck_cli.fleet.add import HostInfo, candidate_urls, first_reachable

LOCAL = ("http://127.0.0.1:8787",)


def host(name="gpu1", caller="192.0.2.1", own="192.0.2.9"):
    return HostInfo.model_construct(full_name=name, caller_address=caller, own_address=own)


@pytest.fixture(autouse=True)
def named_head(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "head")


def test_a_url_on_the_network_is_handed_on_with_its_standby():
    assert candidate_urls(("https://a:1", "https://b:1"), host()) == ["https://a:1,https://b:1"]


def test_another_machine_gets_this_ones_name_and_then_its_address():
    assert candidate_urls(LOCAL, host()) == ["http://head:8787", "http://192.0.2.1:8787"]
    assert candidate_urls(LOCAL, host(caller="2001:db8::1"))[1] == "http://[2001:db8::1]:8787"


def test_loopback_is_kept_for_this_machine_alone():
    assert candidate_urls(LOCAL, host("head", "127.0.0.1", "127.0.0.2")) == list(LOCAL)
    assert candidate_urls(LOCAL, host("behind-a-tunnel", "127.0.0.1", "127.0.0.1")) == [
        "http://head:8787"
    ]
    assert LOCAL[0] not in candidate_urls(LOCAL, host("head"))


def test_one_broker_that_answers_is_enough():
    faults = {"http://a:1": "timed out", "http://b:1": "refused"}
    choices = ["http://a:1", "http://b:1,http://c:1"]
    assert first_reachable(choices, faults.get, ()) == choices[1]


def test_a_broker_on_loopback_is_told_to_listen_on_the_network():
    with pytest.raises(GpudeckError, match=r"head:8787 \(refused\).*--host 0\.0\.0\.0"):
        first_reachable(["http://head:8787"], lambda url: "refused", LOCAL)
