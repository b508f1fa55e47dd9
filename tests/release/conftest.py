"""Each released version of gpudeck, built from git history and installed as its users have it."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.services import unavailable
from tests.support.wheel import CHECKOUT, build_wheel, install

RELEASES = ["c94fa48"]


class Release(NamedTuple):
    commit: str
    source: Path
    python: Path


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    source = tmp_path_factory.mktemp("released-source")
    archive = subprocess.run(["git", "archive", request.param], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        unavailable(f"this clone lacks commit {request.param}: {archive.stderr.decode()}")
    subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
    wheel = build_wheel(tmp_path_factory.mktemp("released-dist"), source)
    programs = install(wheel, tmp_path_factory.mktemp("released-venv"), ["mcp"], source)
    return Release(request.param, source, programs / "python")
