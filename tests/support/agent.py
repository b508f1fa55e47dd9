"""A real agent process, with a home of its own."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import until

_RUN = "from gpudeck_cli.main import main; raise SystemExit(main())"
# A test's agent finds no user bus, container runtime or card of the machine that it runs on.
_KEPT = ("PATH", "HOME", "LANG", "PYTHONDONTWRITEBYTECODE")


class AgentProcess:
    def __init__(self, home, url, *flags, token="t", config="", env=None, before="", wrapper=()):
        """`before` is Python that runs first; `wrapper` is a command that runs the agent."""
        self.home = Path(home)
        self.state = self.home / "agents" / "box"
        self._tmp = self.home / "tmp"
        self._tmp.mkdir(parents=True, exist_ok=True)
        (self.home / "config.toml").write_text(
            f"[agent]\nname = 'box'\n{config}\n[agent.containers]\nruntimes = []\n"
        )
        self.env = {name: os.environ[name] for name in _KEPT if name in os.environ} | {
            "GPUDECK_HOME": str(home),
            "GPUDECK_URL": url,
            "GPUDECK_TOKEN": token,
            "TMPDIR": str(self._tmp),
            "CUDA_VISIBLE_DEVICES": "",
            **(env or {}),
        }
        self._command = [*wrapper, sys.executable, "-c", f"{before}\n{_RUN}", "agent", *flags]
        self.start()

    def start(self):
        with open(self.home / "agent.log", "ab") as log_file:
            self.process = subprocess.Popen(
                self._command,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
            )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def log_text(self):
        return (self.home / "agent.log").read_text()

    def wait_for_log(self, text):
        return until(lambda: text in self.log_text())

    def folder(self, key):
        return self.state / "attempts" / key

    def close(self):
        self.kill()
        for process in self.descendants():
            with suppress(psutil.Error):
                process.kill()
        assert "Traceback" not in self.log_text(), self.log_text()

    def descendants(self):
        """Return the agent's processes, found by its home so that orphans are included."""
        found = psutil.process_iter(["environ"])
        home = str(self.home)
        return [p for p in found if (p.info["environ"] or {}).get("GPUDECK_HOME") == home]


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(path):
    """Shell text that waits until the test makes this file."""
    return f"until [ -e '{path}' ]; do sleep 0.05; done"
