"""Tunnels over TLS, behind nginx, after a failover, to a rank, and into a container."""

import re
import shutil
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import trustme

from tests.support.agent import AgentProcess
from tests.support.cli import COMMAND, Cli
from tests.support.containers import podman  # noqa: F401
from tests.support.postgres import shared_server
from tests.support.services import free_port, unavailable
from tests.support.terminal import UserTerminal
from tests.support.waiting import until

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/configuration.md"
SHELL = [*COMMAND, "shell", "--no-cwd", "--", "bash", "--norc"]


@pytest.fixture
def certificate(tmp_path):
    """Returns the authority's file, and one with a server's key and certificate."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    return str(tmp_path / "ca.pem"), tmp_path / "server.pem"


@contextmanager
def nginx(folder, broker_url, pem, edit=lambda recipe: recipe):
    """Run nginx with the recipe from the docs, and yield its URL."""
    program = shutil.which("nginx", path="/usr/sbin:/usr/bin")
    if not program:
        unavailable("needs nginx")
    port = free_port()
    recipe = edit(re.search(r"```nginx\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    recipe = recipe.replace("listen 443", f"listen 127.0.0.1:{port}")
    recipe = re.sub(r"/etc/gpudeck/\w+\.pem", str(pem), recipe)
    recipe = recipe.replace("http://127.0.0.1:8787", broker_url)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}"
        f"http {{ access_log off; {folders} {recipe} }}"
    )

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "-e", "stderr", "-c", folder / "nginx.conf"]) as server:
        try:
            until(listens)
            yield f"https://127.0.0.1:{port}"
        finally:
            server.kill()


def with_defaults(recipe):
    return re.sub(r".*(Upgrade \$|client_max_body_size).*", "", recipe)


def with_default_bodies(recipe):
    return re.sub(r".*(client_max_body_size|proxy_request_buffering).*", "", recipe)


def start_sleeper(cli):
    job_id = cli.ok("submit", "--no-cwd", "--", "sleep", "170").out.strip()
    until(lambda: cli.ok("status", job_id, "--json").json["state"] == "running")
    return job_id


def assert_bytes_come_back(cli, job_id, path):
    with open(path) as file:
        assert (
            cli.run_in_subprocess("exec", job_id, "--", "cat", stdin=file).data == path.read_bytes()
        )


@pytest.fixture
def large_file(tmp_path):
    path = tmp_path / "large"
    path.write_bytes(bytes(range(256)) * 80_000)
    return path


def test_over_the_brokers_own_tls(fleet, certificate, large_file):
    ca, pem = certificate
    fleet.start_broker("--tls-cert", pem)
    fleet.start_agent(env={"GPUDECK_CA_FILE": ca}, wait=False)
    cli = Cli(fleet.env | {"GPUDECK_CA_FILE": ca})
    until(lambda: cli.ok("workers", "--json").json)
    job_id = start_sleeper(cli)
    assert_bytes_come_back(cli, job_id, large_file)
    assert "GPUDECK_CA_FILE" in Cli(fleet.env).run_in_subprocess("exec", job_id, "--", "true").err


def test_behind_nginx_with_tunnels_large_bodies_and_long_polls(
    fleet, certificate, large_file, tmp_path, monkeypatch
):
    ca, pem = certificate
    monkeypatch.chdir(tmp_path)
    with nginx(tmp_path, fleet.url, pem) as url:
        through = {"GPUDECK_URL": url, "GPUDECK_CA_FILE": ca}
        fleet.start_agent("a", "--cpus", 4, env=through)
        cli = Cli(fleet.env | through)
        job_id = start_sleeper(cli)
        assert_bytes_come_back(cli, job_id, large_file)

        ran = cli.ok("submit", "--wait", "--file", "large", "--", "cp", "large", "copy")
        cli.ok("fetch", re.search(r"job (\d+)", ran.err)[1], "copy")
        assert next(tmp_path.glob("**/copy")).read_bytes() == large_file.read_bytes()

        with UserTerminal(SHELL, cli.env) as shell:
            shell.wait_for("bash-")
            shell.enter("echo $((6*7))nd", "42nd")

    with nginx(tmp_path, fleet.url, pem, with_defaults) as url:
        too_large = ["submit", "--file", "other", "--", "true"]
        (tmp_path / "other").write_bytes(b"x" * 1_100_000)
        assert "client_max_body_size" in cli.fails(*too_large, env={"GPUDECK_URL": url})
        ran = cli.run_in_subprocess("exec", job_id, "--", "true", env={"GPUDECK_URL": url})
        assert "pass the Upgrade header" in ran.err


def test_a_fetch_over_the_limit_of_the_agents_nginx_names_that_limit(
    fleet, certificate, tmp_path, monkeypatch
):
    ca, pem = certificate
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small").touch()
    with nginx(tmp_path, fleet.url, pem, with_default_bodies) as url:
        through = {"GPUDECK_URL": url, "GPUDECK_CA_FILE": ca}
        fleet.start_agent(env=through)
        cli = Cli(fleet.env)
        script = "head -c 30000000 /dev/urandom > large; head -c 3000000 large"
        cli.ok("submit", "--file", "small", "--", "sh", "-c", script)
        cli.ok("wait", 1)
        assert len(cli.ok("logs", 1).data) == 3_000_000, "a log goes up in parts that fit"
        assert "client_max_body_size" in cli.fails("fetch", 1, "large")


def test_nginx_without_its_broker_says_which_of_them_is_down(certificate, tmp_path):
    ca, pem = certificate
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with nginx(tmp_path, f"http://127.0.0.1:{closed.getsockname()[1]}", pem) as url:
            cli = Cli({"GPUDECK_URL": url, "GPUDECK_CA_FILE": ca, "GPUDECK_HOME": tmp_path})
            assert "not the broker behind it (HTTP 502)" in cli.fails("workers")


def test_a_shell_goes_on_at_the_standby(fleet, tmp_path):
    storage = ["--db", shared_server().new_database(), "--data-dir", tmp_path / "shared"]
    leader = fleet.start_broker(*storage)
    until(leader.is_ready)
    fleet.start_broker(*storage)
    fleet.start_agent()
    with UserTerminal(SHELL, Cli(fleet.env).env, (40, 200)) as shell:
        shell.wait_for("bash-")
        shell.enter("kept=$((6*7)); echo first$kept", "first42")
        leader.kill()
        shell.wait_for("connected again")
        shell.type("exit $kept\r")
        assert shell.exit_code() == 42


def test_a_shell_and_exec_in_a_container(fleet, podman):  # noqa: F811
    fleet.start_agent("boxed", "--cpus", 4, config=podman.config, env=podman.env)
    cli = Cli(fleet.env)
    command = [*COMMAND, "shell", "--no-cwd", "--image", podman.image, "--env", "WHO=job"]
    with UserTerminal(command, cli.env, (30, 150)) as shell:
        shell.wait_for("~ #")
        shell.enter("echo $(cat /etc/image; stty size)", "made of BusyBox 30 150")
        shell.enter("sh -c 'echo $((6*7))nd; exec sleep 170'", "42nd")
        shell.type("\x03")
        shell.enter("echo code=$?", "code=130")
        ran = cli.run_in_subprocess(
            "exec", 1, "--", "sh", "-c", "cat /etc/image; echo $WHO; exit 3"
        )
        assert ran == (3, b"made of BusyBox\njob\n", "")
        assert cli.run_in_subprocess("ssh", 1, "--", "cat /etc/image").out == "made of BusyBox\n"
        shell.type("exit 6\r")
        assert shell.exit_code() == 6
    until(lambda: podman.containers() == [])


def test_each_rank_of_a_multi_node_job_is_reached(broker, tmp_path):
    def agent(name):
        options = {"token": broker.token, "config": "address = '127.0.0.1'"}
        return closing(AgentProcess(tmp_path / name, broker.url, "--name", name, **options))

    with agent("a"), agent("b"):
        cli = Cli(broker.env)
        until(lambda: len(broker.client.workers()) == 2)
        code = "import time; print('ready'); time.sleep(170)"
        cli.ok("submit", "--nodes", 2, "--no-cwd", "--", sys.executable, "-c", code)
        until(lambda: [task.state for task in broker.client.job(1).tasks] == ["running"] * 2)
        until(lambda: all(broker.client.output(1, rank=rank).tail for rank in (0, 1)))
        ran = cli.run_in_subprocess("exec", 1, "--rank", 1, "--", "printenv", "NODE_RANK")
        assert ran.out == "1\n"
        stacks = cli.ok("stack", 1).out
        assert (stacks.count("Rank "), stacks.count("<module>")) == (2, 2)
