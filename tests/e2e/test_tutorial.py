"""docs/tutorial.md, typed into a terminal as a new user would, with a real broker and agent."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpudeck.version import __version__
from tests.support.local import Local
from tests.support.terminal import UserTerminal
from tests.support.waiting import until
from tests.trainers.conftest import conda

__all__ = ["conda"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/tutorial.md").read_text()
INSTALL, *STEPS = re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL)
KEYS = {"Enter": "\r", "Esc": "\x1b"}


@pytest.fixture
def terminal(tmp_path):
    """Bash in an empty folder. Its prompt is the page's, and so is that of a shell in a job."""
    deck = Local(tmp_path / "home")
    (tmp_path / ".bashrc").write_text("PS1='$ '\n")
    (tmp_path / "work").mkdir()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = deck.env | {"HOME": str(tmp_path), "SHELL": "/bin/bash", "PATH": path}
    try:
        with UserTerminal(["bash"], env, size=(40, 120), cwd=tmp_path / "work") as terminal:
            wait_for_prompt(terminal)
            yield terminal
    finally:
        # After a failure the page's shell may still be running, and `down` ends no job.
        deck("cancel", "1-9", env={"GPUDECK_URL": deck.url or ""})
        deck("down")


def wait_for_prompt(terminal):
    def is_at_prompt():
        terminal.text()
        cursor = terminal.screen.cursor
        return terminal.screen.display[cursor.y][: cursor.x].endswith("$ ")

    try:
        until(is_at_prompt, 60)
    except AssertionError:
        pytest.fail(f"No prompt came:\n{terminal.text()}")


def pattern_for(shown):
    """Return a regex for some output on the page, where `...` is any lines or part of one."""
    return "".join(
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in shown.splitlines()
    )


def type_commands(terminal, transcript):
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", transcript, re.MULTILINE):
        terminal.screen.reset()
        terminal.type(f"{command}\r")
        wait_for_prompt(terminal)
        screen = terminal.text().rstrip()
        assert re.fullmatch(rf"{re.escape(command)}\n{pattern_for(shown)}\$", screen), screen


def tour_the_cockpit(terminal, command):
    terminal.screen.reset()
    terminal.type(command)
    terminal.wait_for("A2")
    rows = re.findall(r"^\| `?(\w+)`? \|.*\| `(\w+)`.*\|$", PAGE, re.MULTILINE)
    assert len(rows) == 4
    for key, shown in rows:
        assert shown not in terminal.text()
        terminal.type(KEYS.get(key, key))
        terminal.wait_for(shown)
    terminal.screen.reset()
    terminal.type("q")
    wait_for_prompt(terminal)


def test_the_steps_print_what_the_page_shows(terminal, tmp_path):
    for language, text in STEPS:
        if language == "python":
            (tmp_path / "work/train.py").write_text(text)
        elif language == "sh":
            tour_the_cockpit(terminal, text)
        else:
            type_commands(terminal, text)
    assert "gpudeck down" in terminal.text()


def test_the_install_step_gives_a_working_command(conda, tmp_path):
    _, commands = INSTALL
    set_up_conda = f"source {conda.parent}/etc/profile.d/conda.sh"
    script = f"{set_up_conda}\nset -e\n{commands}command -v gpudeck\ngpudeck --version"
    env = os.environ | {"CONDA_ENVS_PATH": str(tmp_path), "CONDA_REGISTER_ENVS": "false"}
    env.pop("PYTHONPATH", None)
    output = subprocess.check_output(["bash", "-c", script], cwd=ROOT, env=env, text=True)
    assert output.splitlines()[-2:] == [f"{tmp_path}/gpudeck/bin/gpudeck", f"gpudeck {__version__}"]
