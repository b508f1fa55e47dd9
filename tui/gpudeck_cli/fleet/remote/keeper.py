"""A watchdog that restarts the agent on a host that has no systemd to do so.

The names of this module and of its lock file must not change. A failed upgrade starts the host's
previous release by this module's name, and an upgrade finds the running watchdog by its lock.
"""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpudeck.home import Home
from gpudeck_cli.local.processes import ProcessLock, rotate_log

CRASH_MESSAGE = "The agent ended with code"

_MAX_BACKOFF_S = 60


def watch_agent(home: Home) -> None:
    """Run the agent until SIGTERM, restarting it with exponential backoff.

    Returns at once if this home has a watchdog already.
    """
    if not watchdog_lock(home).acquire():
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    backoff_s = 1
    while True:
        began = time.monotonic()
        _run_agent(agent_log_file(home))
        was_stable = time.monotonic() - began > _MAX_BACKOFF_S
        backoff_s = 1 if was_stable else min(2 * backoff_s, _MAX_BACKOFF_S)
        time.sleep(backoff_s)


def watchdog_lock(home: Home) -> ProcessLock:
    return ProcessLock(home.state_dir / "keeper.lock")


def agent_log_file(home: Home) -> Path:
    return home.state_dir / "agent.log"


def _run_agent(log_path: Path) -> None:
    """Run the agent once, until it exits or the watchdog is stopped."""
    rotate_log(log_path)
    command = [sys.executable, "-I", "-m", "gpudeck_cli", "agent"]
    with log_path.open("ab", buffering=0) as log:
        agent = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            code = agent.wait()
        finally:
            _stop(agent)
        with suppress(OSError):
            log.write(f"{CRASH_MESSAGE} {code}, and will be started again.\n".encode())


def _stop(agent: subprocess.Popen[bytes]) -> None:
    agent.terminate()
    try:
        agent.wait(10)
    except subprocess.TimeoutExpired:
        agent.kill()
        agent.wait()


if __name__ == "__main__":
    watch_agent(Home.find())
