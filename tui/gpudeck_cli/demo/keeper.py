"""The process that owns the demo's fleet.

It clears everything away when its standard input closes, which happens however its parent ends.
"""

import json
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from gpudeck.errors import GpudeckError
from gpudeck_agent.supervisor.system import become_subreaper
from gpudeck_cli.demo import hosts
from gpudeck_cli.demo.director import Director
from gpudeck_cli.lean import skip_unused_imports

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_GRACE_S = 2


def keep(pace: float) -> None:
    become_subreaper()  # so that a job is still found here after its agent has gone
    for name in [name for name in os.environ if name.startswith("GPUDECK_")]:
        del os.environ[name]
    for number in _STOP_SIGNALS:
        signal.signal(number, _leave)
    with tempfile.TemporaryDirectory(prefix="gpudeck-demo-") as folder:
        try:
            threading.Thread(target=_leave_with_parent, daemon=True).start()
            _play(Path(folder), pace)
        except GpudeckError as fault:
            _tell(fault=str(fault))
        finally:
            _ignore_signals()
            _end_descendants()


def _play(folder: Path, pace: float) -> None:
    broker = hosts.start(folder)
    director = Director(broker, folder, pace)
    director.open()
    _tell(url=broker.urls[0], token=broker.token, home=str(folder))
    director.carry_on()


def _tell(**news: object) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), json.dumps(news).encode() + b"\n")


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _leave(*_: object) -> None:
    _ignore_signals()
    raise SystemExit


def _ignore_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _end_descendants() -> None:
    """TERM comes first, since a supervisor has things of its own to clear away."""
    kill_at = time.monotonic() + _GRACE_S
    told: set[psutil.Process] = set()
    while family := psutil.Process().children(recursive=True):
        for process in family:
            with suppress(psutil.Error):
                if time.monotonic() > kill_at:
                    process.kill()
                elif process not in told:
                    process.terminate()
        told.update(family)
        psutil.wait_procs(family, timeout=0.1)
        if time.monotonic() > kill_at + 5 * _GRACE_S:
            return  # what is left runs as another user


if __name__ == "__main__":
    skip_unused_imports()
    keep(float(sys.argv[1]))
