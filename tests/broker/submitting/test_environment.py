import os
import pwd

import pytest

from gpudeck.errors import BadValue, GpudeckError
from gpudeck.home import Home
from gpudeck.models.request import JobRequest
from gpudeck.submitting.environment import capture_env, current_folder, full_path, read_assignments

TOKEN = "a-token-long-enough"


@pytest.fixture
def capture(tmp_path):
    return lambda **environ: capture_env(Home.at(tmp_path), TOKEN, environ)


def test_the_users_own_variables_travel_and_the_terminals_do_not(capture):
    own = {"FOO": "bar", "PATH": "/venv/bin", "VIRTUAL_ENV": "/venv", "MASTER_PORT": "29500"}
    local = ["TERM", "TMUX_PANE", "SSH_AUTH_SOCK", "PWD", "USER", "TMPDIR", "CUDA_VISIBLE_DEVICES"]
    assert capture(**own, **dict.fromkeys(local, "x")) == own


def test_the_token_never_travels_under_any_name(capture):
    assert capture(GPUDECK_TOKEN="other", HEADER=f"Bearer {TOKEN}", FOO="1") == {"FOO": "1"}


def test_a_job_that_submits_keeps_its_port_to_itself(capture):
    assert capture(GPUDECK_JOB_ID="7", MASTER_PORT="20001") == {}


def test_home_travels_only_if_it_was_moved(capture):
    assert capture(HOME=pwd.getpwuid(os.getuid()).pw_dir) == {}
    assert capture(HOME="/scratch/ana") == {"HOME": "/scratch/ana"}


def test_the_config_can_keep_more_at_home(capture, tmp_path):
    (tmp_path / "config.toml").write_text('never_send_env = ["AWS_*"]\n')
    assert capture(AWS_SECRET="s", FOO="1") == {"FOO": "1"}


def test_whatever_the_shell_holds_the_request_is_accepted(capture):
    large = {f"BIG{n}": "x" * 100_000 for n in range(10)}
    env = capture(FOO="1", BYTES="\udcff", HUGE="x" * 200_000, **large)
    assert JobRequest(cmd=["true"], env=env).env["FOO"] == "1"
    assert not {"BYTES", "HUGE"} & env.keys()


def test_a_bare_name_takes_its_value_from_here():
    assert read_assignments(["A=1=2", "B=", "C"], {"C": "3"}) == {"A": "1=2", "B": "", "C": "3"}
    for wrong in ("D", "=1"):
        with pytest.raises(BadValue, match="NAME=value"):
            read_assignments([wrong], {})


def test_the_folder_is_named_as_the_shell_names_it(tmp_path, monkeypatch):
    (tmp_path / "mount").mkdir()
    (tmp_path / "link").symlink_to("mount")
    monkeypatch.chdir(tmp_path / "link")
    monkeypatch.setenv("PWD", str(tmp_path / "link"))
    assert full_path("a/../b") == str(tmp_path / "link" / "b")
    assert full_path("~/b") == "~/b"
    monkeypatch.setenv("PWD", str(tmp_path))
    assert current_folder() == str(tmp_path / "mount")
    (tmp_path / "mount").rmdir()
    with pytest.raises(GpudeckError, match="no longer exists"):
        current_folder()
