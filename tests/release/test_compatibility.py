"""The two promises: programs written against a release, and what it stored, keep working."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpudeck import Client
from tests.support.agent import wait_for
from tests.support.cli import Cli
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

LIST_INTERFACE = Path(__file__).with_name("list_interface.py")
CONFIG_TABLES = [
    "broker=gpudeck_broker.service.settings:BrokerSettings",
    "scheduling=gpudeck_broker.core.scheduler:Policy",
    "projects=gpudeck_broker.core.presets:Project",
    "profiles=gpudeck_broker.core.presets:Profile",
    "limits=gpudeck_broker.core.rules:Limits",
    "idle=gpudeck_broker.core.idle:IdlePolicy",
    "notify=gpudeck_broker.service.settings:NotifyTable",
    "agent=gpudeck_agent.settings:AgentSettings",
]
RELEASED_CONFIG_TABLES = {
    "c94fa48": [
        "broker=gpudeck_broker.service.settings:BrokerSettings",
        "scheduling=gpudeck_broker.core.scheduling:Policy",
        "projects=gpudeck_broker.core.presets:Project",
        "profiles=gpudeck_broker.core.presets:Profile",
        "notify=gpudeck_broker.service.settings:Target",
        "agent=gpudeck_agent.settings:AgentSettings",
    ]
}


def run(python, *words, env, stdin=None, cwd=None):
    """Returns the output of a Python program that must succeed."""
    command = [python, *map(str, words)]
    done = subprocess.run(
        command, env=Cli(env).env, input=stdin, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def command_line(python, env):
    return lambda *words, stdin="": run(python, "-m", "gpudeck_cli", *words, env=env, stdin=stdin)


def includes(new, old):
    """Whether `new` has all that `old` has; it may have more fields."""
    if isinstance(old, dict):
        return all(key in new and includes(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == old


@pytest.fixture
def work(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    return folder


def test_no_released_name_has_gone(release, fleet):
    old_broker = fleet.start_broker(python=release.python)
    new_broker = fleet.start_broker()

    def names(python, broker, tables):
        env = fleet.env | {"GPUDECK_URL": broker.url, "GPUDECK_HOME": os.environ["GPUDECK_HOME"]}
        return set(run(python, LIST_INTERFACE, *tables, env=env).splitlines())

    released = names(release.python, old_broker, RELEASED_CONFIG_TABLES[release.commit])
    one_of_each_kind = {
        "command gpudeck token create",
        "flag gpudeck submit --no-requeue",
        "route GET /jobs query state_filter",
        "route POST /submit body.requires.needs",
        "route GET /jobs/{job_id} answer.state = orphaned",
        "route POST /agent/v1/next-job answer.start.job_key",
        "tool rerun.changes",
        "config agent.slurm",
        "python Client.cancel(reason)",
    }
    assert one_of_each_kind - released == set()
    assert sorted(released - names(sys.executable, new_broker, CONFIG_TABLES)) == []


def test_all_that_a_release_stored_opens_after_the_upgrade(release, fleet, work, tmp_path):
    broker = fleet.start_broker(python=release.python, config="[projects.vision]\npriority = 3\n")
    agent = fleet.start_agent("a", "--cpus", 4, python=release.python)
    env = fleet.env | {"GPUDECK_HOME": broker.env["GPUDECK_HOME"]}
    old, new = command_line(release.python, env), command_line(sys.executable, env)
    (work / "input.txt").write_text("staged\n")

    token = old("token", "create", "ana").strip()
    old("submit", "--wait", "--file", "input.txt", "--shell", "--", "tee out.txt < input.txt")
    old("submit", "--project", "vision", "--shell", "--", "echo bad >&2; exit 3")
    old("submit", "--hold", "--file", "input.txt", "--", "cat", "input.txt")
    old("submit", "--hold", "--sweep", "x=a; echo b", "--shell", "--", "echo {x}")
    old("submit", "--shell", "--", f"echo before; {wait_for(work / 'go')}; echo after; exit 7")
    until(lambda: old("logs", 5) == "before\n" and fleet.client.job(2).state.is_final)
    looks = [("status", n, "--json") for n in (1, 2)] + [("token", "list", "--json")]
    before = [json.loads(old(*look)) for look in looks]
    events = fleet.client.events()
    old("backup", tmp_path / "backup")

    for part in (agent, broker):
        part.stop()
        part.python = sys.executable
    broker.start()
    agent.start()

    for look, stored in zip(looks, before, strict=True):
        assert includes(json.loads(new(*look)), stored), look
    assert fleet.client.events()[: len(events)] == events
    assert [new("logs", n) for n in (1, 2)] == ["staged\n", "bad\n"]
    with Client(fleet.url, token) as ana:
        assert ana.whoami().name == "ana"
    until(lambda: fleet.is_online("a"))
    new("fetch", 1)
    assert (work / "job-1/out.txt").read_text() == "staged\n"

    (work / "go").touch()
    new("release", 3, 4)
    assert [fleet.client.wait(n).exit_code for n in (3, 4, 5)] == [0, 0, 7]
    assert [new("logs", n) for n in (3, 4, 5)] == ["staged\n", "a\nb\n", "before\nafter\n"]
    assert fleet.client.job(5).attempt == 0

    restored = fleet.start_broker()
    restored.stop()
    for stored in restored.home.broker_dir.iterdir():
        subprocess.run(["rm", "-r", stored], check=True)
    from_backup = command_line(sys.executable, restored.env | {"GPUDECK_URL": restored.url})
    from_backup("restore", tmp_path / "backup")
    restored.start()
    for look, stored in zip(looks, before, strict=True):
        assert includes(json.loads(from_backup(*look)), stored), look
    assert from_backup("logs", 1) == "staged\n"


def test_a_released_agent_and_command_line_work_with_this_broker(release, fleet, work):
    fleet.start_agent("a", "--cpus", 4, "--simulate-gpus", "24G", python=release.python)
    old = command_line(release.python, fleet.env | {"GPUDECK_HOME": os.environ["GPUDECK_HOME"]})
    (work / "input.txt").write_text("staged\n")

    assert old("submit", "--wait", "--gpus", 1, "--", "echo", "hi") == "hi\n"
    old("submit", "--wait", "--file", "input.txt", "--", "cp", "input.txt", "out.txt")
    old("fetch", 2)
    assert (work / "job-2/out.txt").read_text() == "staged\n"
    old("submit", "--wait", "--stdin", stdin="echo one && echo two\n")
    assert old("logs", 3) == "one\ntwo\n"
    old("submit", "--wait", "--sweep", "lr=0.1", "--env", "LR={lr}", "--", "printenv", "LR")
    assert old("logs", 4) == "0.1\n"

    old("submit", "--preemptible", "--", "sleep", 600)
    until(lambda: fleet.client.job(5).state == "running")
    old("preempt", 5)
    until(lambda: fleet.client.job(5).attempt == 1)
    old("cancel", 5)
    assert fleet.client.wait(5).state == "cancelled"
    assert old("rerun", 1, "--wait") == "hi\n"
    for words in (["list"], ["workers"], ["why", 1], ["status", 1], ["events"], ["usage"]):
        assert old(*words).strip(), words


@pytest.mark.parametrize("client", ["released", "current"])
def test_the_released_python_examples_run_against_this_broker(release, fleet, work, client):
    fleet.start_agent("a", "--cpus", 4, "--simulate-gpus", "24G,24G", python=release.python)
    page = (release.source / "docs/python.md").read_text()
    (work / "examples.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    python = release.python if client == "released" else sys.executable
    env = fleet.env | {"GPUDECK_HOME": os.environ["GPUDECK_HOME"]}
    assert re.search(r"training on card \d\n", run(python, "examples.py", env=env))


def test_a_released_broker_that_refuses_a_newer_field_is_named_as_the_cause(release, fleet, work):
    fleet.start_broker(python=release.python)
    cli = Cli(fleet.env | {"GPUDECK_HOME": os.environ["GPUDECK_HOME"]})
    assert "upgrade the broker" in cli.fails("submit", "--timeout-retries", 1, "--", "true")
