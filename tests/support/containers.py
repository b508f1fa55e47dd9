"""Real container runtimes, each with a store of its own and one image made of BusyBox."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.services import unavailable

# What lets Podman run inside another container, as on a CI machine.
_CONTAINERS_CONF = """\
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
tmp_dir = "{folder}/libpod"
"""
_STORAGE_CONF = """\
[storage]
driver = "vfs"
graphroot = "{folder}/graph"
runroot = "{folder}/run"
"""


@dataclass
class Engine:
    name: str
    image: str
    missing_image: str
    env: dict
    args: list

    @property
    def config(self):
        return f"[agent.containers]\n{self.name}_args = {self.args!r}\n"

    def run(self, *arguments, **options):
        command, env = [self.name, *arguments], os.environ | self.env
        return subprocess.run(command, env=env, check=True, capture_output=True, **options).stdout

    def containers(self):
        """Return the names of the runtime's containers. Apptainer keeps none."""
        if self.name == "apptainer":
            return []
        return self.run("ps", "--all", "--format={{.Names}}", text=True).split()


@contextmanager
def _root_folder(*programs):
    if missing := [name for name in ("busybox", *programs) if not shutil.which(name)]:
        unavailable(f"the container tests need {', '.join(missing)}")
    # Not under pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="images") as folder:
        root = Path(folder, "root")
        for name in ("bin", "dev", "etc", "proc", "sys", "tmp", "var/tmp"):
            (root / name).mkdir(parents=True)
        shutil.copy(shutil.which("busybox"), root / "bin")
        for name in set(subprocess.check_output(["busybox", "--list"], text=True).split()):
            if name != "busybox":
                (root / "bin" / name).symlink_to("busybox")
        (root / "etc/image").write_text("made of BusyBox\n")
        yield root


@pytest.fixture(scope="module")
def podman():
    with _root_folder("podman", "runc") as root:
        folder = root.parent
        (folder / "containers.conf").write_text(_CONTAINERS_CONF.format(folder=folder))
        (folder / "storage.conf").write_text(_STORAGE_CONF.format(folder=folder))
        env = {
            "GPUDECK_RUNTIMES": "podman",
            "CONTAINERS_CONF": f"{folder}/containers.conf",
            "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf",
        }
        args = ["--pull=never", "--network=none"]
        engine = Engine("podman", "localhost/busybox:1", "localhost/missing:1", env, args)
        archive = subprocess.check_output(["tar", "--owner=0", "--group=0", "-C", root, "-c", "."])
        try:
            engine.run("import", "-", engine.image, input=archive)
            engine.run("run", "--rm", *args, engine.image, "/bin/true")
        except subprocess.CalledProcessError as error:
            unavailable(f"Podman cannot run a container here: {error.stderr.decode()[-300:]}")
        yield engine
        engine.run("rm", "--all", "--force", "--time=0")


@pytest.fixture(scope="module")
def apptainer():
    if not shutil.which("apptainer"):
        pytest.skip("Apptainer is not installed")
    with _root_folder() as root:
        env = {"GPUDECK_RUNTIMES": "apptainer", "APPTAINER_CONFIGDIR": f"{root.parent}/config"}
        engine = Engine("apptainer", str(root), f"{root.parent}/missing.sif", env, ["--no-privs"])
        try:
            engine.run("exec", *engine.args, engine.image, "/bin/true")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"Apptainer cannot run a container here: {error.stderr.decode()[-300:]}")
        yield engine


@pytest.fixture(params=["podman", "apptainer"])
def engine(request, monkeypatch):
    engine = request.getfixturevalue(request.param)
    for name, value in engine.env.items():
        monkeypatch.setenv(name, value)
    return engine
