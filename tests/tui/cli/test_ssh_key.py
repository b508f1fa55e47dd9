"""The key with which ssh logs in to jobs."""

import shutil

import pytest

from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck_cli.ssh_client import key_file, public_key
from tests.support.services import unavailable


def test_the_key_is_made_once_and_a_failed_try_leaves_nothing(tmp_path, monkeypatch):
    if not shutil.which("ssh-keygen"):
        unavailable("needs OpenSSH's client")
    home = Home.at(tmp_path / "home")
    with monkeypatch.context() as without_ssh:
        without_ssh.setenv("PATH", str(tmp_path))
        with pytest.raises(GpudeckError, match="ssh-keygen"):
            key_file(home)
    assert list(home.state_dir.iterdir()) == []

    assert public_key(home) == public_key(home)
    assert list(home.state_dir.iterdir()) == [key_file(home).parent]
