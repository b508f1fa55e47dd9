import socket

import pytest

from gpudeck_cli.doctor import check_folder, check_job_start
from tests.support.cli import Cli
from tests.support.nvml import Card, Code, driver
from tests.support.waiting import until

__all__ = ["driver"]


@pytest.fixture
def cli(tmp_path):
    return Cli({"GPUDECK_HOME": tmp_path / "home", "GPUDECK_RUNTIMES": ""})


def found(cli, check, env=None):
    """That check's findings, a line each."""
    ran = cli("doctor", "--json", env=env)
    findings = ran.json["findings"]
    assert ran.code == any(each["status"] == "fault" for each in findings) == (not ran.json["ok"])
    return "\n".join(f"{f['status']}: {f['detail']}" for f in findings if f["check"] == check)


def test_a_sound_set_up_passes_each_check(cli, broker):
    broker.agent()
    for check in ("config", "connection", "token", "versions", "clock", "workers"):
        assert found(cli, check, broker.env).startswith("ok: ")
    narrow = cli("doctor", env=broker.env, columns=70).out
    assert "containers" in narrow and broker.token not in narrow


def test_a_trial_job_runs_under_a_real_supervisor():
    assert [each.status for each in check_job_start()] == ["ok"]
    (finding,) = check_job_start(["/no/such/program"])
    assert finding.status == "fault" and "'/no/such/program' was not found" in finding.detail


def test_it_starts_nothing(cli, tmp_path):
    assert "gpudeck up" in found(cli, "connection") and found(cli, "token").startswith("skipped")
    assert not (tmp_path / "home").exists()


def test_faults_in_each_part_of_the_config_are_given_with_their_lines(cli, tmp_path):
    (config := tmp_path / "home/config.toml").parent.mkdir()
    config.write_text('token = "t"\n[agent]\ncpu = 2\n[broker]\nport = "x"\n')
    config.chmod(0o644)
    said = found(cli, "config")
    assert all(part in said for part in ("line 3", "'cpus'", "line 5", "chmod 600"))
    config.write_text('[idle]\nwarn_after_s = "soon"\n')
    assert "line 2" in found(cli, "config")
    config.write_text("url = head")
    assert "not valid TOML" in found(cli, "config") and found(cli, "disk")
    assert found(cli, "connection").startswith("skipped")


def test_faults_on_the_way_to_the_broker(cli, broker):
    assert "gpudeck login" in found(cli, "token", broker.env | {"GPUDECK_TOKEN": "wrong"})
    assert "fault: No token is set" in found(cli, "token", {"GPUDECK_URL": broker.url})
    agent = {"GPUDECK_TOKEN": broker.client.create_token("a", "agent").secret}
    assert found(cli, "clock", broker.env | agent).startswith("ok")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        both = {"GPUDECK_URL": f"{broker.url},http://127.0.0.1:{closed.getsockname()[1]}"}
        assert "A standby is down" in found(cli, "connection", broker.env | both)
    broker.stop()
    assert found(cli, "connection", broker.env).startswith("fault: Cannot reach")


def test_drift_a_wrong_clock_and_troubled_workers(cli, broker):
    assert "fleet add" in found(cli, "workers", broker.env)
    broker.agent("old", version="0.0.1", warnings=["Its disk is full."], listen=False).beat()
    broker.advance_clock(600)
    until(lambda: broker.client.workers()[0].state != "online")
    assert "old; see `gpudeck fleet status`" in found(cli, "versions", broker.env)
    assert "behind the broker's" in found(cli, "clock", broker.env)
    workers = found(cli, "workers", broker.env)
    assert "Not responding: old" in workers and "old: Its disk is full." in workers


def test_cards_and_the_driver(cli, driver):
    driver.show(Card(), Card(), Card(fails={"memory": Code.GPU_IS_LOST}))
    said = found(cli, "nvml", driver.env)
    assert "ok: 2× Stub 24G" in said and "fault: GPU 2 does not answer" in said
    assert "unset it" in found(cli, "nvml", driver.env | {"CUDA_VISIBLE_DEVICES": ""})
    driver.show(Card(), init=Code.VERSION_MISMATCH)
    assert "reboot" in found(cli, "nvml", driver.env)


def test_a_runtime_that_is_installed_but_broken(cli, tmp_path):
    (tmp_path / "docker").write_text("#!/bin/sh\necho 'permission denied' >&2; exit 1\n")
    (tmp_path / "docker").chmod(0o755)
    said = found(cli, "containers", {"PATH": str(tmp_path), "GPUDECK_RUNTIMES": "docker"})
    assert "permission denied" in said and "join the group docker" in said


def test_folders_that_are_short_of_room_or_cannot_be_made(cli, tmp_path):
    assert "free some space" in check_folder(tmp_path / "new", "move", low_gb=1e9).detail
    (tmp_path / "home").touch()
    assert found(cli, "disk").startswith("fault: Cannot write")
