"""`gpudeck broker` as a process: its files, its port, TLS and a full disk."""

import os
import shutil
import stat
import subprocess
import sys
from contextlib import suppress

import pytest
import trustme

from gpudeck import Client, JobRequest, Unreachable
from tests.support.services import unavailable
from tests.support.waiting import until


def refusal(home, *words):
    command = [sys.executable, "-m", "gpudeck_cli", "broker", *map(str, words)]
    env = os.environ | {"GPUDECK_HOME": str(home)}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def test_its_files_are_private_and_it_stops_cleanly(fleet):
    broker = fleet.start_broker(env={"GPUDECK_TOKEN": ""})
    with Client(broker.url, broker.home.admin_token_file.read_text()) as client:
        client.submit(JobRequest(cmd=["train"], files={"a": "text"}))
    folder = broker.home.broker_dir
    assert [p for p in (folder, *folder.rglob("*")) if stat.S_IMODE(p.stat().st_mode) & 0o77] == []
    assert broker.stop() == 0


@pytest.mark.slow
def test_a_second_broker_is_told_what_is_in_its_way(fleet, tmp_path):
    first, other = fleet.broker, tmp_path / "other"
    assert "running for" in refusal(first.home.state_dir, "--port", 0)
    assert "is taken" in refusal(other, "--port", first.url.rpartition(":")[2])
    assert "Another broker" in refusal(other, "--port", 0, "--data-dir", first.home.broker_dir)


@pytest.mark.slow
def test_tls_with_a_certificate_that_clients_and_agents_trust(fleet, tmp_path):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "broker.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    assert "Cannot serve TLS" in refusal(tmp_path / "other", "--tls-cert", ca)
    url = fleet.start_broker("--tls-cert", pem).url
    with pytest.raises(Unreachable, match="GPUDECK_CA_FILE"):
        fleet.client.workers()
    plain = Client(url.replace("https:", "http:"), fleet.token)
    with plain, pytest.raises(Unreachable, match="https:// if it serves TLS"):
        plain.workers()
    fleet.start_agent(env={"GPUDECK_CA_FILE": str(ca)}, wait=False)
    with Client(url, fleet.token, ca_file=str(ca)) as client:
        job = client.submit(JobRequest(cmd=["echo", "hi"]))
        assert b"".join(client.follow(job.id)) == b"hi\n"


@pytest.mark.slow
def test_it_warns_beyond_loopback_without_tls(tmp_path):
    isolate = ["unshare", "--user", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"]).returncode:
        unavailable("this machine cannot make a network namespace")
    command = [*isolate, sys.executable, "-m", "gpudeck_cli", "broker", "--host", "0.0.0.0"]
    env = os.environ | {"GPUDECK_HOME": str(tmp_path)}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as broker:
        try:
            assert any("without TLS" in line for line in broker.stderr)
        finally:
            broker.kill()


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "small"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        unavailable("only root can mount a small disk")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("under", ["database", "logs"])
def test_a_full_disk_refuses_submits_loses_nothing_and_heals(small_disk, fleet, tmp_path, under):
    db, data = (small_disk, tmp_path / "data") if under == "database" else (tmp_path, small_disk)
    fleet.start_broker("--db", f"sqlite:///{db}/gpudeck.db", "--data-dir", data)
    fleet.start_agent()
    client, ballast = fleet.client, small_disk / "ballast"
    script = "until [ -e go ]; do sleep 0.05; done; seq 100000; touch printed; exit 3"
    job = client.submit(JobRequest(cmd=["sh", "-c", script], cwd=str(tmp_path)))
    until(lambda: client.job(job.id).state == "running")
    with suppress(OSError):
        ballast.write_bytes(bytes(32 * 2**20))
    taken = [job.id]

    def try_submit():
        try:
            taken.append(client.submit(JobRequest(cmd=["true"], hold=True)).id)
        except Unreachable as outage:
            return str(outage)

    assert "is full" in until(try_submit)
    (tmp_path / "go").touch()
    until((tmp_path / "printed").exists)
    until(lambda: "is full" in (try_submit() or "") and is_degraded(client))
    ballast.unlink()
    assert client.wait(job.id, timeout_s=90).exit_code == 3
    assert b"".join(client.follow(job.id)).split() == [b"%d" % n for n in range(1, 100_001)]
    until(lambda: not try_submit())
    assert sorted(job.id for job in client.jobs(limit=10_000).jobs) == taken


def is_degraded(client):
    with suppress(Unreachable):
        return client.health().status == "degraded"
