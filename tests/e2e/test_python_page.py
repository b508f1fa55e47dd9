"""The examples of docs/python.md, as a reader would paste them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpudeck import AsyncClient, Client

PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text()


@pytest.mark.slow
def test_the_examples_run_in_order(fleet, tmp_path):
    fleet.start_agent("a", "--cpus", 4, "--simulate-gpus", "24G,24G")
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "examples.py").write_text("\n".join(examples))
    command = [sys.executable, "-W", "error", tmp_path / "examples.py"]
    done = subprocess.run(command, env=os.environ | fleet.env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"best loss \d\.\d+ with \{'lr'", done.stdout)
    assert re.search(r"training on GPU \d\n", done.stdout) and "\n422 " in done.stdout


def test_both_clients_have_each_method_that_is_listed():
    listed = set(re.findall(r"`(\w+)`", PAGE.partition("## Methods")[2])) - {"gpudeck"}
    assert len(listed) > 30
    assert listed <= set(dir(Client)) & set(dir(AsyncClient))
