"""A day's work from a machine that can reach the broker's port and nothing else."""

import os
import random
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness.fleet import Fleet

from gpudeck import JobRequest
from tests.support.cli import COMMAND, Cli
from tests.support.laptop import Laptop
from tests.support.services import unavailable
from tests.support.terminal import UserTerminal
from tests.support.waiting import until

pytestmark = pytest.mark.slow

JUPYTER_BIN = Path(__file__).parents[2] / ".peers/jupyter/bin"
RUN_A_CELL = """
import json, sys, httpx
from websockets.sync.client import connect

base, token = sys.argv[1].split("/lab?")
assert httpx.get(f"{base}/api/kernels").status_code == 403
assert httpx.get(sys.argv[1], follow_redirects=True).is_success
kernel = httpx.post(f"{base}/api/kernels?{token}", timeout=60).json()["id"]
cell = {"code": "import os; print(os.environ['GPUDECK_JOB_ID'], 6 * 7)", "silent": False}
header = {"msg_id": "1", "msg_type": "execute_request", "session": "1", "version": "5.3"}
with connect(f"ws{base[4:]}/api/kernels/{kernel}/channels?{token}", open_timeout=60) as channel:
    rest = {"parent_header": {}, "metadata": {}, "channel": "shell"}
    channel.send(json.dumps({"header": header, "content": cell, **rest}))
    print(next(m["content"]["text"] for m in map(json.loads, channel) if m["msg_type"] == "stream"))
"""
ECHO_SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1])
while True:
    with server.accept()[0] as peer:
        peer.sendall(peer.makefile("rb").read()[::-1])
"""
ASK = """
import socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as server:
    server.sendall(b"ab" * 500_000)
    server.shutdown(socket.SHUT_WR)
    sys.exit(server.makefile("rb").read() != b"ba" * 500_000)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.start_agent("gpu1", "--cpus", 8, "--simulate-gpus", "24G,24G,24G")
        with closing(Laptop(fleet.url)) as laptop:
            yield SimpleNamespace(fleet=fleet, client=fleet.client, laptop=laptop)


@pytest.fixture
def user(site, tmp_path):
    """Runs programs on the laptop: `terminal` a gpudeck command, and `run` any other."""
    env = Cli(site.fleet.env | {"GPUDECK_HOME": tmp_path / "home", "HOME": tmp_path}).env
    prefix = site.laptop.prefix

    def run(*command, check=True):
        words = [*prefix, *map(str, command)]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run(words, env=env, cwd=tmp_path, timeout=120, **options)
        assert not (check and done.returncode), done
        return done

    with ExitStack() as opened:

        def terminal(*words):
            command = [*prefix, *COMMAND, *words]
            return opened.enter_context(UserTerminal(command, env, (40, 160), tmp_path))

        yield SimpleNamespace(env=env, run=run, terminal=terminal)


def start(site, **fields):
    job_id = site.client.submit(JobRequest(**fields)).id
    until(lambda: site.client.job(job_id).state == "running")
    return job_id


def test_a_shell_outlives_kill_9_of_broker_and_agent_and_a_dead_link(site, user, tmp_path):
    fleet = site.fleet
    shell = user.terminal("shell", "--gpus", 1, "--", "bash", "--norc")
    shell.wait_for("bash-")
    shell.enter("kept=$((6*7)); echo first$kept", "first42")
    shell.enter(
        "echo waits$kept; until [ -e go ]; do sleep 0.05; done; echo missed$kept", "waits42"
    )
    fleet.broker.kill()
    fleet.agents[0].kill()
    shell.wait_for("reconnecting")
    shell.type("touch typed-into-the-void\r")
    (tmp_path / "go").touch()
    fleet.broker.start()
    fleet.agents[0].start()
    shell.wait_for("missed42")
    shell.enter("echo second$kept", "second42")
    assert shell.text().count("first42") == 1
    assert not (tmp_path / "typed-into-the-void").exists()

    shell.enter("clear; echo third$kept", "third42")
    site.laptop.link.cut()
    site.laptop.link.mend(reset=False)
    shell.wait_for("connected again")
    shell.type("exit $kept\r")
    assert shell.exit_code() == 42


def test_stepping_through_pdb(site, user, tmp_path):
    (tmp_path / "train.py").write_text("x = 20\nbreakpoint()\nx += 1\nx *= 2\nprint('x is', x)\n")
    job_id = int(user.run(*COMMAND, "submit", "--tty", "--", sys.executable, "train.py").stdout)
    until(lambda: "(Pdb)" in site.client.output(job_id).tail)
    debugger = user.terminal("attach", job_id)
    debugger.wait_for("(Pdb)")
    debugger.enter("until 4", "-> x *= 2")
    debugger.enter("p x + 100", "121")
    debugger.enter("c", "x is 42")
    assert debugger.exit_code() == 0


def test_a_port_is_listed_and_forwarded_until_the_job_ends(site, user):
    job_id = start(site, cmd=[sys.executable, "-c", ECHO_SERVER])
    port = int(until(lambda: site.client.output(job_id).tail))
    until(lambda: site.client.job(job_id).tasks[0].ports == [port])
    assert f"{port}" in user.run(*COMMAND, "status", job_id).stdout.partition("Ports")[2]
    assert user.run(
        sys.executable, "-c", ASK, port, check=False
    ).returncode  # no way but the tunnel

    forward = user.terminal("forward", job_id, f"9000:{port}")
    forward.wait_for("http://127.0.0.1:9000")
    for _ in range(2):
        user.run(sys.executable, "-c", ASK, 9000)
    assert (
        "it is taken" in user.run(*COMMAND, "forward", job_id, f"9000:{port}", check=False).stderr
    )
    uses = [e.payload for e in site.client.events(job_id=job_id) if e.event == "tunnel_opened"]
    assert [(use["kind"], use["port"]) for use in uses] == [("forward", port)]

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = user.terminal("forward", job_id, f"9001:{unused.getsockname()[1]}")
        closed.wait_for("9001")
        assert user.run(sys.executable, "-c", ASK, 9001, check=False).returncode
        closed.wait_for("Nothing is listening on localhost")
    site.client.cancel(job_id)
    assert forward.exit_code() == 0


def test_a_cell_runs_in_a_real_jupyter_kernel_and_no_log_has_the_token(site, user):
    if not (JUPYTER_BIN / "jupyter-lab").exists():
        unavailable("needs JupyterLab in .peers/jupyter")
    user.env["PATH"] = f"{JUPYTER_BIN}:{os.environ['PATH']}"
    first = user.terminal("jupyter", "--gpus", 1)
    first.wait_for("?token=")
    first.type("\x03")
    assert first.exit_code() == 130
    job = site.client.jobs(limit=1).jobs[0]

    again = user.terminal("jupyter", "--job", job.id)
    again.wait_for("?token=")
    url = next(line for line in again.text().splitlines() if "?token=" in line)
    assert user.run(sys.executable, "-c", RUN_A_CELL, url).stdout.split() == [str(job.id), "42"]

    site.client.cancel(job.id)
    again.exit_code()
    token = url.partition("token=")[2]
    assert len(token) == 48
    assert token not in user.run(*COMMAND, "logs", job.id).stdout
    assert token not in user.run(*COMMAND, "status", job.id, "--json").stdout


def test_stock_ssh_rsync_and_scp(site, user, tmp_path):
    if not (shutil.which("rsync") and shutil.which("sshd", path="/usr/sbin")):
        unavailable("needs rsync and OpenSSH")
    job_id = start(site, cmd=["sleep", "170"], gpus=1, env={"ODD": "it's $a\n'b'"})
    card = site.client.job(job_id).gpu_indices[0]
    said = user.run(*COMMAND, "ssh", job_id, "--", 'printf %s "$CUDA_VISIBLE_DEVICES$ODD"').stdout
    assert said == f"{card}it's $a\n'b'"

    (tmp_path / "config").write_text(user.run(*COMMAND, "ssh", job_id, "--print-config").stdout)
    host = f"gpudeck-{job_id}"
    files = {f"data/part {n}/é.bin": random.Random(n).randbytes(n * 700_000) for n in range(4)}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(content)
    user.run("rsync", "-a", "-e", "ssh -F config", "data", f"{host}:")
    (tmp_path / "back").mkdir()
    user.run("scp", "-r", "-F", "config", f"{host}:data", "back")
    assert {name: (tmp_path / "back" / name).read_bytes() for name in files} == files
    assert user.run("ssh", "-F", "config", host, "exit 9", check=False).returncode == 9

    login = user.terminal("ssh", job_id)
    login.enter("test -t 0 && echo job=$GPUDECK_JOB_ID", f"job={job_id}")
    site.client.cancel(job_id)
    login.exit_code()
