"""The process that owns the demo's broker, its three hosts and all their jobs.

It reports the broker's address, or an error, as one JSON line on standard output. It removes
everything when its standard input closes, which happens however its parent ends.
"""

import json
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from gpudeck.client.blocking import client_of
from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError
from gpudeck.home import Home, private_folder, write_private
from gpudeck_agent.supervisor.system import become_subreaper
from gpudeck_cli.demo.workload import Workload
from gpudeck_cli.local import setup
from gpudeck_cli.local.launcher import BackgroundProcess

_HOSTS: dict[str, dict[str, Any]] = {
    "atlas": {"cpus": 64, "simulate_gpus": [80, 80, 80, 80], "tags": ["nvlink"]},
    "boreas": {"cpus": 32, "simulate_gpus": [48, 48], "tags": ["ssd"]},
    "cedar": {"cpus": 16, "simulate_gpus": [24, 24], "tags": []},
}
# Simulated processes from outside the queue, as card:memory:user:name:utilization.
_OUTSIDE_PROCESSES = {"cedar": "0:400M:gdm:Xorg:1,1:9G:guest:blender:35"}
_CONFIG = """
[broker]
port = 0

[projects.language]
priority = 5

[projects.vision]

[projects.speech]

[profiles.small]
vram_gb = "10G"
cpus = 2

[profiles.large]
gpus = 2
vram_gb = "70G"
cpus = 16
"""
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_GRACE_S = 2


def serve(pace: float) -> None:
    """Run the fleet in a temporary folder until told to stop, and then remove the folder."""
    become_subreaper()  # so that a job is still found here after its agent has gone
    for name in [name for name in os.environ if name.startswith("GPUDECK_")]:
        del os.environ[name]
    for number in _STOP_SIGNALS:
        signal.signal(number, _exit_on_signal)
    with tempfile.TemporaryDirectory(prefix="gpudeck-demo-") as folder:
        try:
            threading.Thread(target=_exit_with_parent, daemon=True).start()
            _run_fleet(Path(folder), pace)
        except GpudeckError as fault:
            _report(fault=str(fault))
        finally:
            _ignore_signals()
            _stop_descendants()


def _run_fleet(folder: Path, pace: float) -> None:
    broker = _start_fleet(folder)
    workload = Workload(broker, folder, pace)
    workload.book_all()
    workload.submit_all()
    _report(url=broker.urls[0], token=broker.token, home=str(folder))
    workload.run_forever()


def _start_fleet(folder: Path) -> Connection:
    """Start the broker and the agents, and return once every host has registered."""
    home = Home.at(folder)
    write_private(home.config_file, _CONFIG)
    with ExitStack() as stack:
        agents = {name: stack.enter_context(_spawn_agent(folder, name)) for name in _HOSTS}
        setup.ensure_broker(home)
        broker = setup.local_connection(home)
        admin = stack.enter_context(client_of(broker))
        has_registered = {name: setup.heartbeat_check(admin, name) for name in _HOSTS}
        for name, agent in agents.items():
            token = admin.create_token(name, "agent").secret
            agent.send_settings(connection=[broker.urls, token, None], name=name, **_HOSTS[name])
        for name, agent in agents.items():
            agent.wait_until(has_registered[name])
    return broker


def _spawn_agent(folder: Path, name: str) -> BackgroundProcess:
    env = {
        "TMPDIR": str(private_folder(folder / name / "tmp")),
        "GPUDECK_RUNTIMES": "",
        "GPUDECK_SIMULATE_OUTSIDE": _OUTSIDE_PROCESSES.get(name, ""),
    }
    return BackgroundProcess(Home.at(folder / name), "agent", env)


def _report(**fields: object) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), json.dumps(fields).encode() + b"\n")


def _exit_with_parent() -> None:
    """Stop the main thread once standard input closes."""
    os.read(sys.stdin.fileno(), 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _exit_on_signal(*_: object) -> None:
    _ignore_signals()
    raise SystemExit


def _ignore_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _stop_descendants() -> None:
    """Stop every process under this one.

    SIGTERM comes before SIGKILL, since a supervisor has things of its own to clean up.
    """
    kill_at = time.monotonic() + _GRACE_S
    terminated: set[psutil.Process] = set()
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                if time.monotonic() > kill_at:
                    process.kill()
                elif process not in terminated:
                    process.terminate()
        terminated.update(descendants)
        psutil.wait_procs(descendants, timeout=0.1)
        if time.monotonic() > kill_at + 5 * _GRACE_S:
            return  # what is left runs as another user


if __name__ == "__main__":
    serve(float(sys.argv[1]))
