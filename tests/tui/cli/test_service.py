"""`gpudeck service` with no systemd to start it. See also tests/e2e/test_user_services.py."""

import os
import shutil
import stat
import subprocess
import sys

import pytest

from gpudeck.home import Home
from gpudeck_cli.local import environment
from gpudeck_cli.service.settings import ServiceSettings, settings_file
from gpudeck_cli.service.systemd import SystemdUnit
from tests.support.cli import Cli
from tests.support.services import unavailable

BROKER, AGENT = "gpudeck-broker.service", "gpudeck-agent.service"


@pytest.fixture
def home(tmp_path):
    return Home.at(tmp_path / "home")


@pytest.fixture
def units(tmp_path):
    return tmp_path / "config/systemd/user"


@pytest.fixture
def cli(home, tmp_path):
    """No systemctl is on its PATH."""
    folders = {"XDG_CONFIG_HOME": tmp_path / "config", "PATH": tmp_path / "bin", "HOME": tmp_path}
    cli = Cli({"GPUDECK_HOME": home.state_dir, **folders})
    for name in environment.for_private_file(cli.env, "agent"):
        del cli.env[name]
    return cli


def verify(tmp_path, *paths):
    if not shutil.which("systemd-analyze"):
        unavailable("needs systemd-analyze")
    command = ["systemd-analyze", "--user", "--man=no", "verify", *paths]
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "gpudeck" not in done.stderr, done.stderr


def test_without_systemd_the_units_are_written_and_pass_its_own_check(cli, units, tmp_path):
    ran = cli.ok("service", "install")
    assert "Nothing was started" in ran.err and "gpudeck up" in ran.err
    verify(tmp_path, units / BROKER, units / AGENT)
    assert "\nKillMode=process\n" in (units / AGENT).read_text()


def test_odd_paths_and_a_shared_folder_make_a_valid_unit(tmp_path):
    odd = tmp_path / 'it\'s "100%" $HOME\\ é'
    odd.mkdir()
    (odd / "python").symlink_to(sys.executable)
    unit = SystemdUnit("agent", Home.at(odd), tmp_path, only_on="gpu1")
    unit.write(str(odd / "python"), {"GPUDECK_HOME": str(odd), "LANG": "a\nUser=root"})
    verify(tmp_path, unit.path)
    assert unit.read_environment() == {"GPUDECK_HOME": str(odd), "LANG": "a\nUser=root"}
    lines = unit.path.read_text().splitlines()
    assert unit.name == "gpudeck-agent-gpu1.service" and unit.is_installed
    assert "ConditionHost=|gpu1" in lines and not any(line.startswith("User") for line in lines)


def test_a_terminal_of_a_remote_broker_gets_only_an_agent_and_the_token_stays_private(
    cli, home, units
):
    joined = {"GPUDECK_URL": "http://127.0.0.1:1", "GPUDECK_TOKEN": "very-secret"}
    cli.ok("service", "install", "--no-start", "--tag", "fast", env=joined)
    assert [path.name for path in units.iterdir()] == [AGENT]
    assert "very-secret" not in (units / AGENT).read_text()
    assert stat.S_IMODE(settings_file(home, "agent").stat().st_mode) == 0o600

    cli.ok("service", "install", "--no-start", "--cpus", "2")
    assert [path.name for path in units.iterdir()] == [AGENT]
    assert ServiceSettings.read(home, "agent") == ServiceSettings(
        joined, {"tags": ["fast"], "cpus": 2}
    )


def test_the_choice_of_gpus_is_kept_until_another_is_made(cli, home, units):
    cli.env = {name: value for name, value in cli.env.items() if "VISIBLE_DEVICES" not in name}

    def choice_after_install(**env):
        cli.ok("service", "install", "--no-start", env=env)
        written = SystemdUnit("agent", home, units).read_environment()
        return {name: value for name, value in written.items() if "VISIBLE_DEVICES" in name}

    for choice in ({"CUDA_VISIBLE_DEVICES": ""}, {"ROCR_VISIBLE_DEVICES": "1,2"}):
        assert choice_after_install(**choice) == choice
        assert choice_after_install() == choice
    cli.ok("service", "uninstall")
    assert choice_after_install() == {}


def test_mistakes_are_named_and_write_nothing(cli, home, units):
    remote = {"GPUDECK_URL": "http://127.0.0.1:1"}
    assert "no broker" in cli.fails("service", "install", "agent")
    assert "no token" in cli.fails("service", "install", env=remote)
    assert "broker or agent" in cli.fails("service", "install", "worker")
    assert "apply to the broker" in cli.fails("service", "install", "agent", "--port", "9")
    home.config_dir.mkdir()
    home.config_file.write_text("[broker]\nprot = 1\n")
    assert "line 2" in cli.fails("service", "install")
    assert not units.exists()


def test_the_units_of_another_home_are_left_alone(cli, units, tmp_path):
    cli.ok("service", "install", "--no-start")
    before, other = (units / BROKER).read_text(), {"GPUDECK_HOME": str(tmp_path / "other")}
    assert "another gpudeck set-up" in cli.fails("service", "install", env=other)
    assert "No service" in cli.ok("service", "uninstall", env=other).out
    assert (units / BROKER).read_text() == before
    cli.ok("service", "uninstall")
    assert list(units.iterdir()) == []
