"""The built wheel, and a fresh virtual environment with only that installed.

Import the fixtures into a test module: `from tests.support.wheel import installed, wheel`.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.services import unavailable

CHECKOUT = Path(__file__).parents[2]


def build_wheel(folder, source=CHECKOUT):
    cmd = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(cmd, cwd=source, check=True, capture_output=True)
    return next(Path(folder).glob("gpudeck-*.whl"))


def install(wheel, folder, extras=(), source=CHECKOUT):
    """Returns the environment's bin folder. Dependencies come from the index, as locked."""
    uv, python = shutil.which("uv"), folder / "bin/python"
    venv.create(folder, with_pip=not uv, symlinks=True)
    wanted = f"{wheel}[{','.join(extras)}]" if extras else wheel
    pip = [uv, "pip", "install", "--python", python] if uv else [python, "-m", "pip", "install"]
    done = subprocess.run(
        [*pip, "--quiet", "--constraint", source / "requirements.lock", wanted],
        cwd=folder,
        env={"UV_NATIVE_TLS": "1", **os.environ},
        capture_output=True,
        text=True,
    )
    if done.returncode and any(sign in done.stderr for sign in ("Failed to fetch", "Retrying")):
        unavailable(f"the package index cannot be reached: {done.stderr}")
    assert done.returncode == 0, done.stderr
    return folder / "bin"


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    """The bin folder, which holds `gpudeck` and `python`."""
    return install(wheel, tmp_path_factory.mktemp("venv"))
