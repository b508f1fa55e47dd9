"""Commands inside a running job, through a real broker, agent and supervisor."""

import asyncio
import os
import random
import subprocess
import sys

import pytest

from gpudeck import Refused, limits
from gpudeck.client.tunnel import open_tunnel, run_in_job
from gpudeck.connection import Connection
from gpudeck.models.tunnel import Frame
from gpudeck_agent.supervisor import frames
from gpudeck_agent.supervisor.stacks import explain_failure
from tests.support.agent import is_alive, wait_for
from tests.support.cli import finish
from tests.support.waiting import until

WITH_PY_SPY = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"}
HANGS = "import time\ndef stuck_here():\n print('ready'); time.sleep(170)\nstuck_here()"


async def run(connection, job_id, script, stdin=b"", **options):
    """Return a shell line's exit code, output and errors."""
    out, err = bytearray(), bytearray()

    async def chunks():
        yield stdin

    def sink(target):
        async def write(data):
            target.extend(data)

        return write

    streams = {"stdin": chunks(), "stdout": sink(out), "stderr": sink(err)}
    code = await run_in_job(connection, job_id, ["sh", "-c", script], **streams, **options)
    return code, bytes(out), bytes(err)


def connection_as(lab, name, role="user"):
    return Connection((lab.url,), lab.client.create_token(name, role, replace=True).secret)


def test_the_supervisor_has_the_same_frame_kinds():
    assert {kind.name: getattr(frames, kind.name) for kind in Frame} == Frame.__members__


async def test_a_command_has_the_jobs_variables_folder_cards_and_limits(lab, start, tmp_path):
    job_id = start(gpus=1, env={"A": "job", "B": "job"}, rlimits={"NOFILE": 321}, umask=0o027)
    script = 'echo $A $B $CUDA_VISIBLE_DEVICES "$PWD" $(ulimit -n) $(umask); echo oh >&2; exit 9'
    card = lab.client.job(job_id).gpu_indices[0]
    said = f"job own {card} {tmp_path} 321 0027\n".encode()
    assert await run(lab.connection, job_id, script, env={"B": "own"}) == (9, said, b"oh\n")
    assert (await run(lab.connection, job_id, "kill -9 $$"))[0] == 137
    assert (await run(lab.connection, job_id, "pwd", cwd="/usr"))[1] == b"/usr\n"
    with pytest.raises(Refused, match="cannot use '/nowhere'"):
        await run(lab.connection, job_id, "pwd", cwd="/nowhere")


async def test_bytes_pass_unchanged_both_ways_at_once_in_many_tunnels(lab, start):
    job_id = start()
    inputs = [random.Random(n).randbytes(n * n * 40_000) for n in range(12)]
    results = await asyncio.gather(*(run(lab.connection, job_id, "cat", data) for data in inputs))
    assert results == [(0, data, b"") for data in inputs]
    assert await run(lab.connection, job_id, "head -c 1", inputs[-1]) == (0, inputs[-1][:1], b"")


async def test_a_command_ends_with_the_job_and_has_no_part_in_its_result(lab, start, tmp_path):
    job_id = start(f"echo ready; {wait_for(tmp_path / 'go')}")
    left = (await run(lab.connection, job_id, "nohup sleep 170 >/dev/null 2>&1 & echo $!"))[1]
    stubborn = "trap '' HUP TERM; touch go; sleep 170"
    assert (await run(lab.connection, job_id, stubborn))[0] == 137
    job = lab.client.wait(job_id)
    assert (job.state, job.warning, is_alive(left)) == ("completed", None, False)
    with pytest.raises(Refused, match="has ended"):
        await run(lab.connection, job_id, "true")


async def test_a_command_gets_its_own_signals_and_not_the_jobs(lab, start):
    job_id = start("trap 'echo saved' USR1; echo ready; while :; do sleep 0.05; done")
    handler = "import signal as s, sys\nfor n in 10, 12: s.signal(n, lambda n, _: sys.exit(n))\n"
    cmd = [sys.executable, "-c", f"{handler}print(); s.pause()"]
    async with open_tunnel(lab.connection, job_id, kind="exec", cmd=cmd) as tunnel:
        await tunnel.receive()
        lab.client.signal(job_id, "USR1")
        until(lambda: "saved" in lab.client.output(job_id).tail)
        await tunnel.signal("USR2")
        assert (await tunnel.relay(None, asyncio.Queue().put, asyncio.Queue().put)).code == 12


async def test_only_the_owner_and_admins_enter_and_each_use_is_an_event(lab, start):
    ana = connection_as(lab, "ana")
    job_id = start(client=lab.client_with(ana.token))
    for connection, refusal in [
        (connection_as(lab, "bo"), "belongs to ana"),
        (connection_as(lab, "wall", "viewer"), "yours is a viewer's"),
        (connection_as(lab, "box2", "agent"), "yours is an agent's"),
        (Connection((lab.url,), "wrong"), "wrong or revoked"),
        (Connection((lab.url,)), "No token"),
    ]:
        with pytest.raises(Refused, match=refusal):
            await run(connection, job_id, "true")
    assert (await run(ana, job_id, "true secret"))[0] == 0
    assert (await run(lab.connection, job_id, "true"))[0] == 0
    uses = [e.payload for e in lab.client.events(job_id=job_id) if e.event == "tunnel_opened"]
    assert len(uses) == 2
    assert {"kind": "exec", "by": "ana", "worker": "box"} in uses


async def test_revoking_a_token_closes_its_tunnel_and_hangs_up_on_the_command(lab, start):
    cy = connection_as(lab, "cy")
    job_id = start(client=lab.client_with(cy.token))
    cmd = ["sh", "-c", "echo $$; exec sleep 170"]
    async with open_tunnel(cy, job_id, kind="exec", cmd=cmd) as tunnel:
        _, pid = await tunnel.receive()
        lab.client.revoke_token("cy")
        with pytest.raises(Refused, match="revoked"):
            await tunnel.receive()
    until(lambda: not is_alive(pid))


async def test_the_limit_on_open_tunnels(lab, start, monkeypatch):
    monkeypatch.setattr(limits, "TUNNELS_PER_USER", 1)
    dee = connection_as(lab, "dee")
    job_id = start(client=lab.client_with(dee.token))
    async with open_tunnel(dee, job_id, kind="exec", cmd=["cat"]):
        with pytest.raises(Refused, match="which is the limit"):
            await run(dee, job_id, "true")
        assert (await run(lab.connection, job_id, "true"))[0] == 0
    assert (await run(dee, job_id, "true"))[0] == 0


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"kind": "attach"}, "has no terminal"),
        ({"kind": "exec", "rank": 1}, "no rank 1"),
        ({"kind": "exec", "cmd": ["true"], "env": {"A=B": ""}}, "not valid"),
        ({"kind": "exec", "cmd": ["true", "\0"]}, "not valid"),
        ({"kind": "forward", "port": 80, "host": "elsewhere"}, "host"),
        ({"kind": "ssh", "public_key": "ssh-ed25519 AAAA\nmore"}, "public_key"),
        ({"kind": "stack"}, "no Python process"),
    ],
)
async def test_a_request_that_cannot_be_met_says_why(lab, start, fields, refusal):
    with pytest.raises(Refused, match=refusal):
        async with open_tunnel(lab.connection, start(), **fields):
            pass


def test_the_command_line_passes_bytes_and_codes_and_names_mistakes(cli, start, tmp_path):
    job_id = start()
    data = bytes(range(256)) * 2000
    (tmp_path / "in").write_bytes(data)
    with open(tmp_path / "in") as file:
        ran = cli.run_in_subprocess("exec", job_id, "--", "sh", "-c", "cat; exit 3", stdin=file)
    assert ran == (3, data, "")
    missing = cli.run_in_subprocess("exec", job_id, "--", "nope")
    assert (missing.code, "'nope': it was not found" in missing.err) == (127, True)
    assert "needs a terminal" in cli.fails("attach", job_id)
    assert "needs a terminal" in cli.fails("shell")
    assert "always on localhost" in cli.fails("forward", job_id, "80:example.org:80")
    assert "1 to 65535" in cli.fails("forward", job_id, "70000")
    held = cli.ok("submit", "--hold", "--", "true").out.strip()
    assert "has not started" in cli.fails("stack", held)


def test_stacks_of_every_python_process_and_of_a_job_that_goes_silent(lab, cli, start):
    twice = '"$0" -c "$1" & "$0" -c "$1"'
    job_id = start(cmd=["sh", "-c", twice, sys.executable, HANGS], env=WITH_PY_SPY)
    until(lambda: lab.client.output(job_id).tail.count("ready") == 2)
    printed = cli.ok("stack", job_id).out
    assert (printed.count("Process "), printed.count("stuck_here (<string>:3)")) == (2, 2)

    silent = cli.ok("submit", "--idle-timeout", "1s", "--", sys.executable, "-c", HANGS).out.strip()
    assert lab.client.wait(int(silent)).termination_reason == "idle_timeout"
    assert "stuck_here (<string>:3)" in cli.ok("logs", silent).out


def test_a_refusal_by_yama_is_named():
    denied = "Permission Denied: Try running again with elevated permissions"
    assert "ptrace_scope is 1" in explain_failure(denied, "py-spy", "1")
    assert denied in explain_failure(denied, "py-spy", "")


@pytest.mark.slow
def test_a_reader_that_stalls_holds_up_the_command_and_loses_nothing(lab, cli, start, tmp_path):
    job_id = start()
    script = "for n in $(seq 200); do head -c 1000000 /dev/zero; echo $n >> written; done"
    reader = cli.spawn("exec", job_id, "--", "sh", "-c", script)
    assert os.read(reader.stdout.fileno(), 1)

    def written_mb():
        return len((tmp_path / "written").read_text().split())

    until((tmp_path / "written").exists)
    seen = [0]
    until(lambda: seen.append(written_mb()) or seen[-20:] == [seen[-1]] * 20)
    assert written_mb() < 50  # most of it lies in the kernel's socket buffers
    assert lab.client.workers()[0].state == "online"
    ran = finish(reader)
    assert (ran.code, len(ran.data) + 1) == (0, 200 * 10**6)


@pytest.mark.slow
def test_a_client_that_dies_while_its_input_is_held_back_is_noticed(cli, start):
    with open("/dev/zero") as endless:
        writer = cli.spawn("exec", start(), "--", "sh", "-c", "echo $$; sleep 170", stdin=endless)
        pid = writer.stdout.readline()
        offsets = []

        def is_held_back():
            with open(f"/proc/{writer.pid}/io") as counts:
                offsets.append(counts.readline())
            return offsets[-20:] == [offsets[-1]] * 20

        until(is_held_back)
    writer.kill()
    finish(writer)
    until(lambda: not is_alive(pid))


def test_the_websocket_library_is_left_to_those_who_open_a_tunnel():
    modules = "gpudeck_agent.main, gpudeck_tui.app, gpudeck_cli.commands.sessions"
    check = f"import sys, {modules}; sys.exit('websockets' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
