"""`gpudeck fleet add`, over a real ssh and sshd, to a real broker."""

import os
import shutil
import stat
import subprocess
import sys
import tomllib
from dataclasses import replace

import pytest

from gpudeck import JobRequest
from gpudeck_cli.fleet.build import Build
from tests.support.broker import ThreadBroker
from tests.support.cli import Cli, is_alive
from tests.support.sshd import sshd, start_sshd_in
from tests.support.systemd_host import systemd_host
from tests.support.waiting import until
from tests.support.wheel import install, wheel

__all__ = ["sshd", "systemd_host", "wheel"]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

UNIT = "gpudeck-agent.service"
UNTIL_GO = "echo before; until test -e go; do sleep 0.05; done; echo after; exit 3"


@pytest.fixture
def cli(broker, tmp_path):
    settings = {"GPUDECK_URL": broker.url, "GPUDECK_TOKEN": broker.token}
    return Cli({"GPUDECK_HOME": tmp_path / "home", **settings})


@pytest.fixture(scope="module")
def host(systemd_host, tmp_path_factory):
    """A host with systemd, where every login has DOCKER_HOST set."""
    host = systemd_host
    host.share_python()
    host.open_journal()
    host.path("/etc/environment").write_text("DOCKER_HOST=unix:///nowhere\nGPUDECK_RUNTIMES=\n")
    flags = start_sshd_in(host, tmp_path_factory.mktemp("ssh"))
    host.add_flags = [*flags, "--python", os.path.realpath(sys.executable)]
    return host


def fleet_home_in(host, login):
    return next(host.path(f"/home/{login}").glob(".local/state/gpudeck/*/fleet"))


def output_of(broker, *cmd):
    job = broker.client.submit(JobRequest(cmd=cmd, cwd="/"))
    return b"".join(broker.client.follow(job.id)).decode()


def add(sshd, *flags):
    return ["fleet", "add", "box", *sshd.flags, *flags]


def saved(sshd):
    return tomllib.loads((sshd.fleet_home / "config.toml").read_text())


def agent_process(sshd):
    return next((p for p in sshd.processes() if (p.info["cmdline"] or [])[-1:] == ["agent"]), None)


def start_long_job(broker, folder):
    job = broker.client.submit(JobRequest(cmd=["sh", "-c", UNTIL_GO], cwd=str(folder)))
    until(lambda: "before" in broker.client.output(job.id).tail, 120)
    return job.id


def assert_it_went_on(broker, job_id, folder):
    (folder / "go").touch()
    job = broker.client.wait(job_id, timeout_s=120)
    assert (job.exit_code, job.attempt) == (3, 0)
    assert b"".join(broker.client.follow(job_id)) == b"before\nafter\n"


def test_an_installed_wheel_adds_a_bare_host_and_upgrades_it_while_a_job_runs(
    broker, cli, sshd, wheel, tmp_path
):
    installed = install(shutil.copy(wheel, tmp_path), tmp_path / "venv")
    (tmp_path / wheel.name).unlink()
    (sshd.home / ".bashrc").write_text("printf 'Welcome, without a newline'")

    def gpudeck(*words):
        command = [installed / "gpudeck", *words]
        return subprocess.check_output(command, env=cli.env, cwd=tmp_path, text=True)

    said = gpudeck(*add(sshd, "--name", "gpu1", "--tag", "fast", "--simulate-gpus", "24G"))
    assert "Added gpu1" in said and "no systemd" in said and "@reboot" in said
    [worker] = broker.client.workers()
    assert (worker.host, worker.state, len(worker.gpus)) == ("gpu1", "online", 1)
    token, first_agent = saved(sshd)["token"], agent_process(sshd)
    job_id = start_long_job(broker, tmp_path)

    [version_file] = installed.parent.glob("lib/*/site-packages/gpudeck/version.py")
    version_file.write_text('__version__ = "99.0"\n')
    assert "Upgraded gpu1: gpudeck 99.0" in gpudeck(*add(sshd))
    [worker] = broker.client.workers()
    assert (worker.version, worker.job_ids, len(worker.gpus)) == ("99.0", [job_id], 1)
    assert "fast" in worker.tags and saved(sshd)["token"] == token and not is_alive(first_agent)
    assert cli.ok("fleet", "status", "--json").json["workers"][0]["drift"] == "newer"
    assert_it_went_on(broker, job_id, tmp_path)


def test_the_token_is_an_agents_and_is_seen_by_no_one(broker, cli, sshd, tmp_path):
    spy = tmp_path / "spy" / "ssh"
    spy.parent.mkdir()
    spy.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/words\nexec {shutil.which("ssh")} "$@"\n')
    spy.chmod(0o755)
    ran = cli.ok(*add(sshd), env={"PATH": f"{spy.parent}:{cli.env['PATH']}"})

    [token] = broker.client.tokens()
    assert (token.name, token.role) == (broker.client.workers()[0].host, "agent")
    words = (tmp_path / "words").read_text()
    assert words.count("\n") == 1, "one login"
    seen = [words, ran, *(each.info for each in sshd.processes())]
    assert saved(sshd)["token"] not in str(seen) and broker.token not in str(seen)
    assert broker.token not in str(saved(sshd))
    assert stat.S_IMODE((sshd.fleet_home / "config.toml").stat().st_mode) == 0o600

    doctor = subprocess.run(
        [sshd.fleet_home / "gpudeck", "doctor"], capture_output=True, env={"GPUDECK_RUNTIMES": ""}
    )
    assert b"has the role agent" in doctor.stdout, doctor


def test_without_systemd_a_crashed_agent_comes_back_and_a_revoked_token_is_replaced(
    broker, cli, sshd, tmp_path
):
    cli.ok(*add(sshd, "--name", "gpu1"))
    job_id = start_long_job(broker, tmp_path)
    crashed = agent_process(sshd)
    crashed.kill()
    until(lambda: agent_process(sshd) not in (None, crashed), 60)

    assert "drain it" in cli.fails(*add(sshd, "--name", "gpu2"))
    broker.client.revoke_token("gpu1")
    ran = cli.ok(*add(sshd))
    assert "Restarted gpu1" in ran.out and "sending" not in ran.err
    assert_it_went_on(broker, job_id, tmp_path)


def test_with_systemd_it_is_a_service_and_a_failed_upgrade_is_undone(broker, cli, host, tmp_path):
    host.add_account("ana")
    host.run("loginctl", "enable-linger", "ana")
    command = ["fleet", "add", "ana@box", *host.add_flags]

    def systemctl(*words):
        return host.run("systemctl", "--user", *words, UNIT, user="ana")

    def settings():
        return tomllib.loads((fleet_home_in(host, "ana") / "config.toml").read_text())

    assert UNIT in cli.ok(*command, "--name", "gpu1").out
    assert systemctl("is-enabled") == "enabled\n"
    assert output_of(broker, "tail", "-1", "/proc/self/cgroup").endswith(f"/{UNIT}\n")
    assert output_of(broker, "printenv", "DOCKER_HOST") == "unix:///nowhere\n"
    assert "KillMode=process" in systemctl("cat") and settings()["token"] not in systemctl("cat")
    before, agent = settings(), systemctl("show", "--property=MainPID")

    said = cli.fails(*command, "--tag", "x" * 300)
    assert "tags" in said and "nothing was changed" in said
    assert systemctl("show", "--property=MainPID") == agent
    with ThreadBroker(tmp_path / "stranger") as stranger:
        said = cli.fails(*command, "--broker-url", stranger.url)
    assert "token" in said and "rolled back to its earlier version" in said
    assert settings() == before

    job = broker.client.submit(JobRequest(cmd=["sh", "-c", UNTIL_GO], cwd="/home/ana"))
    until(lambda: "before" in broker.client.output(job.id).tail, 120)
    assert "Restarted gpu1" in cli.ok(*command).out
    assert_it_went_on(broker, job.id, host.path("/home/ana"))
    systemctl("stop")


def test_a_library_that_does_not_fit_the_host_comes_from_its_own_index(cli, sshd, monkeypatch):
    build = Build.running()
    library = next(each for each in build.libraries if each.name == "psutil")
    foreign = replace(library, tags=("cp39-cp39-manylinux2014_s390x",))
    libraries = tuple(foreign if each is library else each for each in build.libraries)
    monkeypatch.setattr(Build, "running", lambda: replace(build, libraries=libraries))
    (index := sshd.home / ".config/pip").mkdir(parents=True)
    (index / "pip.conf").write_text(f"[install]\nno-index = true\nfind-links = {index}\n")

    said = cli.fails(*add(sshd))
    assert "package index" in said and "psutil" in said
    (index / library.file_name).write_bytes(library.data)
    assert "Added" in cli.ok(*add(sshd)).out


def test_a_systemd_that_would_end_jobs_at_logout_is_not_used(broker, cli, host):
    # With no polkit on the host, logind lets no user turn lingering on.
    host.add_account("bo")
    assert "enable-linger" in cli.ok("fleet", "add", "bo@box", *host.add_flags).out
    assert not host.path(f"/home/bo/.config/systemd/user/{UNIT}").exists()
    assert output_of(broker, "printenv", "DOCKER_HOST") == "unix:///nowhere\n"
    script = "/" / (fleet_home_in(host, "bo") / "gpudeck").relative_to(host.path("/"))
    host.run(script, "service", "uninstall", user="bo")
    until(lambda: "gpudeck" not in host.try_run("ps", "--user=bo", "-o", "args").stdout)


def test_each_obstacle_is_named_before_anything_is_installed(broker, cli, sshd):
    broker.client.create_token("ana")
    viewer = broker.client.create_token("bo", "viewer").secret
    broker.agent("busy")
    not_a_broker = f"http://127.0.0.1:{sshd.port}"

    assert "needs an admin token" in cli.fails(*add(sshd), env={"GPUDECK_TOKEN": viewer})
    assert "Permission denied" in cli.fails(*add(sshd, "-o", "PubkeyAuthentication=no"))
    assert "--python" in cli.fails(*add(sshd, "--python", "/no such/python; true"))
    assert "cannot reach the broker" in cli.fails(*add(sshd, "--broker-url", not_a_broker))
    assert "Another agent is online as busy" in cli.fails(*add(sshd, "--name", "busy"))
    assert "A person's token" in cli.fails(*add(sshd, "--name", "ana"))
    (sshd.bin / "python3").unlink()
    assert "2 of 2 hosts failed" in cli.fails(
        "fleet", "add", "box", "box", *sshd.flags, "--python", "python3"
    )

    assert sorted(token.name for token in broker.client.tokens()) == ["ana", "bo"]
    assert not (sshd.fleet_home / "releases").exists()
