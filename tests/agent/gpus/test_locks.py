import getpass
import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from gpudeck.errors import GpudeckError
from gpudeck.models.worker import CardReading
from gpudeck_agent.gpus import lock_cards, open_cards

A, B = (CardReading(uuid=f"GPU-{n}", index=n, model="Stub") for n in range(2))
URL = "http://127.0.0.1:7001"

HOLDER = f"""
import os, pathlib, sys
from gpudeck.models.worker import CardReading
from gpudeck_agent.gpus import lock_cards
card = CardReading(uuid="GPU-0", index=0, model="Stub")
os.umask(0o077)
os.setuid(int(sys.argv[2]))
lock_cards([card], "{URL}", pathlib.Path(sys.argv[1]))
print("held", flush=True)
sys.stdin.read()
"""


def holder(folder, uid):
    command = [sys.executable, "-c", HOLDER, folder, str(uid)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


def test_the_second_agent_is_told_whose_broker_to_join_and_keeps_no_card(tmp_path):
    first = lock_cards([B], URL, tmp_path)
    with pytest.raises(GpudeckError, match=f"GPU 1 .* of {getpass.getuser()}; .*login {URL}"):
        lock_cards([A, B], "http://127.0.0.1:7002", tmp_path)
    first.hold([A, B])
    first.close()


def test_a_lock_dies_with_its_agent(tmp_path):
    with holder(tmp_path, os.getuid()) as agent:
        assert agent.stdout.readline() == "held\n"
        with pytest.raises(GpudeckError):
            lock_cards([A], URL, tmp_path)
        agent.kill()
    lock_cards([A], URL, tmp_path).close()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as two users")
def test_locks_work_between_users():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o1777)
        with holder(folder, 61001) as first:
            assert first.stdout.readline() == "held\n"
            assert "agent of user 61001" in holder(folder, 61002).communicate()[1]
        assert holder(folder, 61002).communicate()[0] == "held\n"


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_the_locks_place_is_not_written_through(tmp_path, link):
    (tmp_path / "thesis").write_text("years of work")
    link(tmp_path / "thesis", tmp_path / "gpudeck-GPU-0.lock")
    with pytest.raises(GpudeckError, match="Cannot lock GPU 0"):
        lock_cards([A], URL, tmp_path)
    assert (tmp_path / "thesis").read_text() == "years of work"


def test_simulated_cards_are_not_locked(tmp_path):
    lock_cards(open_cards([24], {}).read().cards, URL, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def shared_folder():
    if os.getuid() != 0:
        pytest.skip("only root can act as two users")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o1777)
        yield Path(folder)


def test_an_agent_for_all_users_takes_a_users_lock_but_not_roots(shared_folder, capsys):
    with holder(shared_folder, 61001) as user:
        assert user.stdout.readline() == "held\n"
        who = f"process {user.pid} (user 61001)"
        with pytest.raises(GpudeckError, match=re.escape(f"held by {who}")):
            lock_cards([A], URL, shared_folder)
        with closing(lock_cards([A], URL, shared_folder, overrides_users=True)):
            assert f"GPU 0 was locked by {who}" in capsys.readouterr().err
            assert "agent of root" in holder(shared_folder, 61002).communicate()[1]
            with pytest.raises(GpudeckError, match=f"held by process {os.getpid()} .user root"):
                lock_cards([A], URL, shared_folder, overrides_users=True)


@pytest.mark.parametrize("kind", ["symlink", "link", "mkdir", "mkfifo"])
def test_an_agent_for_all_users_clears_the_locks_place(tmp_path, kind):
    (tmp_path / "thesis").write_text("years of work")
    source = [tmp_path / "thesis"] if "link" in kind else []
    getattr(os, kind)(*source, tmp_path / "gpudeck-GPU-0.lock")
    lock_cards([A], URL, tmp_path, overrides_users=True).close()
    assert (tmp_path / "thesis").read_text() == "years of work"
