"""Keeps the agent running where there is no systemd to do so."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpudeck.home import Home
from gpudeck_cli.local.claim import Claim

CRASHED = "The agent ended with code"

_LONGEST_PAUSE_S = 60
_LOG_BYTES = 10 * 2**20


def claim(home: Home) -> Claim:
    return Claim(home.state_dir / "keeper.lock")


def log_file(home: Home) -> Path:
    return home.state_dir / "agent.log"


def keep(home: Home) -> None:
    if not claim(home).take():
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    pause_s = 1
    while True:
        began = time.monotonic()
        _run_agent(log_file(home))
        had_settled = time.monotonic() - began > _LONGEST_PAUSE_S
        pause_s = 1 if had_settled else min(2 * pause_s, _LONGEST_PAUSE_S)
        time.sleep(pause_s)


def _run_agent(log_path: Path) -> None:
    if log_path.exists() and log_path.stat().st_size > _LOG_BYTES:
        log_path.replace(log_path.with_suffix(".log.old"))
    command = [sys.executable, "-I", "-m", "gpudeck_cli", "agent"]
    with log_path.open("ab", buffering=0) as log:
        agent = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            code = agent.wait()
        finally:
            _stop(agent)
        with suppress(OSError):
            log.write(f"{CRASHED} {code}, and will be started again.\n".encode())


def _stop(agent: subprocess.Popen[bytes]) -> None:
    agent.terminate()
    try:
        agent.wait(10)
    except subprocess.TimeoutExpired:
        agent.kill()
        agent.wait()


if __name__ == "__main__":
    keep(Home.find())
