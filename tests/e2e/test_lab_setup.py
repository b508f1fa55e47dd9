"""The steps that set up a lab's broker do what the docs say."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.cli import COMMAND
from tests.support.local import Local
from tests.support.waiting import until

pytestmark = pytest.mark.slow
DOCS = Path(__file__).parents[2] / "docs"


def test_up_starts_with_a_self_signed_certificate_and_a_job_can_call_it(tmp_path):
    text = (DOCS / "lab.md").read_text().replace("\\\n", "")
    [command] = re.findall(r"^ *openssl req .*", text, re.MULTILINE)
    subprocess.run(shlex.split(command), cwd=tmp_path, check=True, capture_output=True)
    deck = Local(tmp_path / "home")
    deck.home.config_file.write_text(
        f'[broker]\nport = 0\ntls_cert = "{tmp_path}/cert.pem"\ntls_key = "{tmp_path}/key.pem"\n'
    )
    try:
        assert "started at https://" in deck.ok("up", "--cpus", 2).out
        child = ["sh", "-c", "echo child has ${GPUDECK_TOKEN:-none}"]
        parent = [*COMMAND, "submit", "--wait", "--", *child]
        ran = deck.run_in_subprocess("submit", "--job-token", "--wait", "--", *parent)
        assert (ran.code, "child has none" in ran.out) == (0, True), ran
        assert deck.ok("events", "--job", 2, "--json").json[0]["payload"]["by_job"] == 1
    finally:
        deck.ok("down")


def test_the_recipe_without_systemd_starts_a_broker_alone(tmp_path):
    [words] = re.findall(r"^@reboot \S*gpudeck ([^>]*)", (DOCS / "operations.md").read_text(), re.M)
    deck = Local(tmp_path / "home")
    with deck.spawn(*words.split()) as process:
        try:
            until(lambda: deck.url)
            deck.ok("token", "create", "ana")
            deck.ok("submit", "--force", "--", "true")
            assert deck.ok("workers", "--json").json == []
        finally:
            process.terminate()
            deck.ok("down")
