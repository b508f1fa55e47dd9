"""A job runs as it would in the shell that submitted it."""

import os
import subprocess
import venv
from pathlib import Path

import pytest

from tests.support.cli import COMMAND, Cli

SETTINGS = "echo $(umask) $(ulimit -Sn) $(ulimit -Ss) $(nice)"


def from_shell(deck, setup, *words):
    """Run `gpudeck` from a shell that has first run `setup`, and return its output."""
    shell = ["bash", "-c", f'{setup} "$@"', "bash", *COMMAND, *words]
    return subprocess.check_output(shell, env=deck.env, text=True)


@pytest.mark.parametrize("umask", ["0077", "0002"])
def test_the_umask_limits_and_niceness_are_the_submitters(deck, umask):
    setup = f"umask {umask}; ulimit -Sn 333 -Ss 4000; nice -n 19"
    seen = from_shell(deck, setup, "submit", "--wait", "--shell", "--", SETTINGS)
    assert seen == f"{umask} 333 4000 19\n"
    [job] = deck.ok("list", "--json", "-n", 1).json
    assert deck.ok("rerun", "--wait", job["id"]).out == seen


def test_without_the_environment_only_the_umask_is_inherited(deck):
    setup = "umask 077; ulimit -Sn 333;"
    seen = from_shell(deck, setup, "submit", "--wait", "--no-env", "--shell", "--", SETTINGS)
    assert seen.split()[0] == "0077" and seen.split()[1] != "333"


@pytest.mark.parametrize(
    ("flags", "env", "threads"),
    [
        (["--cpus", 1], {}, "1"),
        (["--cpus", 3.5], {}, "3"),
        (["--cpus", 0.5], {}, "1"),
        (["--cpus", 2], {"OMP_NUM_THREADS": "5"}, "5"),
        (["--cpus", 2, "--env", "OMP_NUM_THREADS=6"], {}, "6"),
    ],
)
def test_the_thread_count_follows_the_cpus_unless_it_is_set(deck, monkeypatch, flags, env, threads):
    monkeypatch.delitem(deck.env, "OMP_NUM_THREADS", raising=False)
    assert deck.ok("submit", "--wait", *flags, "--", "nproc", env=env).out == f"{threads}\n"


def test_a_job_that_asks_for_no_cpus_gets_no_thread_count(deck):
    seen = deck.ok("submit", "--wait", "--no-env", "--shell", "echo $OMP_NUM_THREADS").out
    assert seen.strip() == deck.env.get("OMP_NUM_THREADS", "")


@pytest.mark.slow
def test_a_script_passes_over_a_host_that_lacks_the_active_venv(fleet, tmp_path, monkeypatch):
    # Each agent resolves this path in its own folder, as if the hosts had separate disks.
    prefix = "/proc/self/cwd/env"
    for name in ("lacks", "has"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        agent = fleet.start_agent(name)
    venv.create(os.readlink(f"/proc/{agent.process.pid}/cwd") + "/env", symlinks=True)
    Path("run.sh").write_text("true")
    cli = Cli({**fleet.env, "VIRTUAL_ENV": prefix})
    ran = cli.ok("submit", "--wait", "--count", 4, "--", "bash", "run.sh")
    assert "missing on lacks" in ran.err
    assert {job.worker for job in fleet.client.jobs().jobs} == {"has"}


def test_a_host_that_lacks_the_venv_when_the_job_starts_does_not_run_it(deck):
    prefix = Path("env").absolute()
    prefix.mkdir()
    job_id = deck.submit("--hold", "--", "touch", "ran", env={"VIRTUAL_ENV": str(prefix)})
    prefix.rmdir()
    deck.ok("release", job_id)
    assert "is not on this host" in deck.fails("wait", job_id)
    assert not Path("ran").exists()
