"""Runs the other queues, each from a virtual environment of its own under .peers/."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from harness.api import Api
from harness.waiting import until

from peer_benchmarks.measurements import JOBS, SLOTS, QueueUnderTest

_HOME = Path(__file__).parents[2] / ".peers"
_PACKAGES = {"jobd": "jobd[worker,mcp]==0.5.52", "hyperqueue": "hyperqueue==0.27.0"}
# With systemd-run on its PATH and no user bus, jobd can start nothing.
_JOBD_MAY_RUN = ("sh", "bash", "true", "sleep", "yes", "head", "date", "seq")


def programs_of(peer: str) -> Path:
    """Install a peer if need be, and return the folder of its programs."""
    folder = _HOME / peer
    if not (folder / ".installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", _PACKAGES[peer]], check=True)
        (folder / ".installed").touch()
    return folder / "bin"


@contextmanager
def jobd(folder: Path) -> Iterator[QueueUnderTest]:
    """Run jobd's server and one worker for the measurements."""
    programs, env = programs_of("jobd"), _jobd_env(folder)
    api = Api(env["JOBD_URL"], env["JOBD_API_TOKEN"])

    def workers() -> object:
        with suppress(OSError):
            return [Api(api.url, api.token).get("/workers")]
        return None

    with ExitStack() as held:
        held.enter_context(_running(programs / "jobd", env, folder))
        until(workers, 120)
        worker = held.enter_context(_running(programs / "jobd-worker", env, folder))
        until(lambda: workers() != [[]], 120)
        yield QueueUnderTest(
            api, folder, worker, [str(programs / "job"), "list"], env, largest_array=1000
        )


def hyperqueue(folder: Path) -> dict[str, float]:
    """Measure HyperQueue, in a network namespace because it listens on every interface."""
    python = programs_of("hyperqueue") / "python"
    script = Path(__file__).with_name("hyperqueue_driver.py")
    set_up = 'ip link set lo up && hostname localhost && exec "$@"'
    command = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c", set_up, "sh"]
    words = [str(word) for word in (python, "-P", script, folder, JOBS, SLOTS)]
    output = subprocess.run([*command, *words], capture_output=True, check=True).stdout
    return dict(json.loads(output.splitlines()[-1]))


def task_spooler(folder: Path) -> dict[str, float]:
    """Measure task-spooler's throughput, if it is installed."""
    if not shutil.which("tsp"):
        print("task-spooler is skipped: tsp is not on the PATH.", file=sys.stderr)
        return {}
    place = {"TS_SOCKET": str(folder / "socket"), "TMPDIR": str(folder), "TS_SLOTS": str(SLOTS)}
    script = f"for n in $(seq {JOBS}); do tsp true; done >/dev/null; tsp -w"
    began = time.perf_counter()
    subprocess.run(["sh", "-c", script], env=os.environ | place, check=True)
    seconds = time.perf_counter() - began
    subprocess.run(["tsp", "-K"], env=os.environ | place, check=True)
    return {"throughput": seconds}


def _jobd_env(folder: Path) -> dict[str, str]:
    for name in ("bin", "config", "logs"):
        (folder / name).mkdir()
    for name in _JOBD_MAY_RUN:
        (folder / "bin" / name).symlink_to(str(shutil.which(name)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return {
        "HOME": str(folder),
        "PATH": str(folder / "bin"),
        "JOBD_HOST": "127.0.0.1",
        "JOBD_PORT": str(port),
        "JOBD_URL": f"http://127.0.0.1:{port}",
        "JOBD_API_TOKEN": os.urandom(16).hex(),
        "JOBD_CONFIG_DIR": str(folder / "config"),
        "JOBD_DB_URL": f"sqlite:///{folder}/jobd.db",
        "JOBD_LOGS_DIR": str(folder / "logs"),
        "JOBD_WORKER_MAX_CONCURRENT_JOBS": str(SLOTS),
    }


@contextmanager
def _running(program: Path, env: dict[str, str], folder: Path) -> Iterator[psutil.Process]:
    with (folder / f"{program.name}.log").open("wb") as log:
        process = psutil.Popen([str(program)], env=env, cwd=folder, stdout=log, stderr=log)
    try:
        yield process
    finally:
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                member.kill()
        process.wait()
