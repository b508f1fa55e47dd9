import os
import pty
import stat
import tomllib

import pytest

from tests.support.cli import Cli, finish


@pytest.fixture
def config(tmp_path):
    return tmp_path / "config.toml"


@pytest.fixture
def cli(tmp_path):
    return Cli({"GPUDECK_HOME": tmp_path})


def test_later_commands_use_what_was_saved_and_the_rest_of_the_file_stays(cli, broker, config):
    dotfile = config.with_name("dotfile.toml")
    dotfile.write_text('# mine\n[agent]\ntags = ["a"]  # keep\n')
    config.symlink_to(dotfile)
    token = broker.client.create_token("ana").secret
    typed = broker.url.removeprefix("http://") + "/"

    ran = cli.ok("login", typed, stdin=f"\ufeff {token}\r\n".encode())
    assert "as ana (user)" in ran.out and token not in str(ran)
    saved = {"url": broker.url, "token": token, "agent": {"tags": ["a"]}}
    assert tomllib.loads(dotfile.read_text()) == saved and "# keep" in dotfile.read_text()
    assert config.is_symlink() and stat.S_IMODE(dotfile.stat().st_mode) == 0o600
    cli.ok("submit", "--", "true")
    assert broker.client.job(1).owner == "ana"

    cli.ok("login", "--forget")
    assert tomllib.loads(config.read_text()) == {"agent": {"tags": ["a"]}}


def test_a_terminal_is_asked_for_the_token_and_does_not_show_it(cli, broker, config):
    ours, theirs = pty.openpty()
    login = cli.spawn("login", broker.url, stdin=theirs, start_new_session=True)
    assert login.stderr.read(7) == b"Token: "
    os.write(ours, f"{broker.token}\n".encode())
    assert finish(login).code == 0 and broker.token in config.read_text()
    os.write(theirs, b"end")
    assert os.read(ours, 1000) == b"end"
    os.close(ours), os.close(theirs)


def test_nothing_is_saved_unless_the_broker_takes_the_token(cli, broker, config):
    config.write_text(before := f'token = "{broker.token}"\n')
    assert "No token" in cli.fails("login", broker.url)
    assert "does not know this token" in cli.fails("login", broker.url, stdin=b"wrong\n")
    assert "paste it again" in cli.fails("login", broker.url, stdin="“abc”".encode())
    assert "not a broker's URL" in cli.fails("login", "ftp://head", stdin=b"x")
    assert "Give a URL" in cli.fails("login")
    broker.stop()
    assert "Cannot reach" in cli.fails("login", broker.url, stdin=b"x")
    assert config.read_text() == before


def test_a_variable_that_would_beat_the_login_is_pointed_out(cli, broker):
    env = {"GPUDECK_URL": "http://127.0.0.1:1", "GPUDECK_TOKEN": broker.token}
    assert "GPUDECK_URL is set" in cli.ok("login", broker.url, env=env).err
    assert "GPUDECK_URL" not in cli.ok("login", broker.url, env=broker.env).err
