"""With nothing configured, the command starts this user's broker and agent."""

import os
import pty
import signal
import socket
import stat
import subprocess

import psutil
import pytest

from gpudeck_cli.local import processes
from tests.support.cli import COMMAND, finish, is_alive
from tests.support.local import Local
from tests.support.services import free_port
from tests.support.waiting import until

UNTIL_GO = "echo before; until test -e go; do sleep 0.05; done; echo after; exit 3"


@pytest.fixture
def deck(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    deck = Local(tmp_path / "home")
    yield deck
    (tmp_path / "go").touch()
    deck.ok("down")


def holder(deck, role):
    return psutil.Process(processes.daemon_lock(deck.home, role).holder() or -1)


@pytest.mark.slow
def test_racing_commands_start_one_set_up_though_the_port_is_taken(deck):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        deck.home.config_file.write_text(f"[broker]\nport = {squatter.getsockname()[1]}\n")
        racers = [deck.spawn("submit", "--wait", "--", "echo", n) for n in range(3)]
        results = [finish(racer) for racer in racers]
    assert [(ran.code, ran.out) for ran in results] == [(0, "0\n"), (0, "1\n"), (0, "2\n")]
    assert sum("Started the local broker and agent" in ran.err for ran in results) == 1
    assert len(deck.ok("list", "--json").json) == 3

    [token] = deck.ok("token", "list", "--json").json
    assert token["role"] == "agent"
    admin, agent = deck.home.admin_token_file.read_text().strip(), holder(deck, "agent")
    assert admin not in str([agent.cmdline(), agent.environ()])
    for path in (deck.home.admin_token_file, *processes.local_dir(deck.home).glob("*.json")):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_job_outlives_the_terminal_and_down(deck, tmp_path):
    ours, theirs = pty.openpty()
    line = [*COMMAND, "submit", "--wait", "--shell", "--", UNTIL_GO]
    login = {"preexec_fn": lambda: os.login_tty(os.dup(theirs)), "stdin": theirs}
    with subprocess.Popen(line, env=deck.env, **login) as waiter:
        os.close(theirs)
        seen = b""
        while b"before" not in seen:
            seen += os.read(ours, 1000)
        os.close(ours)
    assert waiter.returncode == -signal.SIGHUP
    daemons = [holder(deck, "broker"), holder(deck, "agent")]
    assert deck.job(1)["state"] == "running"

    assert "1 job will keep running" in deck.ok("down").out
    until(lambda: not any(map(is_alive, daemons)))
    assert "not running" in deck.ok("down").out
    (tmp_path / "go").touch()
    assert deck("wait", 1).code == 3
    assert deck.ok("logs", 1).out == "before\nafter\n"


@pytest.mark.slow
def test_followers_go_on_from_the_same_byte_after_a_crash(deck, tmp_path):
    deck.home.config_file.unlink()
    deck.home.config_file.write_text(f"[broker]\nport = {free_port()}\n")
    waiter = deck.spawn("submit", "--wait", "--shell", "--", UNTIL_GO, bufsize=0)
    assert waiter.stdout.readline() == b"before\n"
    follower = deck.spawn("logs", "-f", 1, bufsize=0)
    assert follower.stdout.readline() == b"before\n"

    broker = holder(deck, "broker")
    broker.kill()
    assert b"trying again" in follower.stderr.readline()
    (tmp_path / "go").touch()
    until(lambda: not is_alive(broker))
    assert "The broker started" in deck.ok("up").out
    assert [finish(each)[:2] for each in (waiter, follower)] == [(3, b"after\n"), (0, b"after\n")]


@pytest.mark.slow
def test_new_flags_restart_the_agent_under_its_jobs_and_are_kept(deck, tmp_path):
    job_id = deck.submit("--shell", "--", UNTIL_GO)
    deck.until_state(job_id, "running")
    assert "3 CPUs" in deck.ok("up", "--cpus", 3).out
    agent = holder(deck, "agent")
    assert "is running" in deck.ok("up").out
    assert holder(deck, "agent") == agent
    deck.ok("down")
    assert deck.ok("workers", "--json").json[0]["cpus"] == 3
    (tmp_path / "go").touch()
    assert deck("wait", job_id).code == 3


@pytest.mark.slow
def test_what_up_was_given_stays_until_it_is_reset(deck):
    deck.ok("up", "--cpus", 3)
    assert "3 CPUs and 1× Simulated" in deck.ok("up", "--simulate-gpus", "8G").out
    deck.ok("down")
    assert "3 CPUs and 1× Simulated" in deck.ok("up").out
    assert "Simulated" not in deck.ok("up", "--reset").out


@pytest.mark.slow
def test_a_renamed_agent_leaves_no_worker_or_job_behind(deck, tmp_path):
    deck.ok("up", "--name", "old", "--simulate-gpus", "8G")
    deck.ok("drain", "old")
    assert "online" in deck.fails("forget", "old")
    deck.ok("undrain", "old")
    job_id = deck.submit("--shell", "--", UNTIL_GO)
    assert "1 job under the name old" in deck.fails("up", "--reset")
    assert not deck.ok("workers", "--json").json[0]["draining"]
    (tmp_path / "go").touch()
    assert deck("wait", job_id).code == 3

    deck.ok("up", "--reset")
    [worker], [token] = deck.ok("workers", "--json").json, deck.ok("token", "list", "--json").json
    assert worker["host"] == token["name"] != "old" and not worker["simulated"]
    deck.ok("down")
    assert "The broker started" in deck.ok("up", "--name", "new").out
    assert [worker["host"] for worker in deck.ok("workers", "--json").json] == ["new"]


@pytest.mark.slow
def test_only_a_first_start_takes_the_admin_token_from_the_shell(deck):
    deck.ok("up", env={"GPUDECK_TOKEN": "the-first-one"})
    ana = {"GPUDECK_TOKEN": deck.ok("token", "create", "ana").out.strip()}
    deck.ok("down")
    assert "Started the local broker and agent" in deck.ok("list", env=ana).err
    deck.fails("token", "list", env=ana)
    deck.ok("token", "list", env={"GPUDECK_TOKEN": "the-first-one"})


@pytest.mark.slow
def test_what_was_started_by_hand_is_used_and_left_alone(deck):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    by_hand = [deck.spawn("broker", **quiet)]
    try:
        until(lambda: deck.url, timeout=120)
        assert "No worker has joined" in deck.ok("workers").err
        by_hand.append(deck.spawn("agent", **quiet))
        assert deck.ok("submit", "--wait", "--", "echo", "hi").out == "hi\n"
        assert "The agent is running" in deck.ok("up").out
        assert "by hand" in deck.ok("down").out
        assert [process.poll() for process in by_hand] == [None, None]
    finally:
        for process in by_hand:
            process.terminate()
    assert [process.wait(60) for process in by_hand] == [0, 0]


def test_a_broker_that_cannot_start_says_why(deck):
    deck.home.config_file.write_text("[broker]\nprot = 1\n")
    [sentence] = deck.fails("list").splitlines()
    assert "line 2" in sentence and "'port'" in sentence
