import hashlib
import subprocess

import pytest

from gpudeck.staging.unpack import unpack
from gpudeck_tui.submit.preflight import progress_lines
from gpudeck_tui.text import as_text
from gpudeck_tui.theme import palette_named
from tests.support.cockpit import open_cockpit
from tests.support.form import fill, open_form, paste, submit


@pytest.fixture
def script(here):
    subprocess.run(["git", "init", "-q", here], check=True)
    (here / "run.sh").write_text("echo submitted > out.txt\n")
    return here / "run.sh"


async def test_a_snapshot_is_offered_and_sent_as_it_is_at_the_submit(broker, here, script):
    broker.agent("atlas").missing = {str(here)}
    async with open_cockpit(broker) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, "sh run.sh")
        await cockpit.wait_for_text("f4 Send a snapshot")
        await cockpit.press("f4")
        await cockpit.wait_for_text("Starts now", "1 file", "--snapshot")
        assert "│ !" not in cockpit.text()
        script.write_text("echo later\n")
        await submit(cockpit)
    job, later = broker.client.job(1), hashlib.sha256(b"echo later\n").hexdigest()
    assert (job.cwd, broker.client.missing_blobs([job.snapshot, later])) == (None, [])


async def test_a_missing_file_is_told_at_its_field_until_it_is_there(broker, here):
    async with open_cockpit(broker) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, "true")
        await cockpit.press("ctrl+o")
        await paste(cockpit, "data.csv")
        await cockpit.wait_for_text("│ ✗ There is no file or folder 'data.csv'")
        (here / "data.csv").write_text("1")
        await submit(cockpit)


@pytest.mark.slow
async def test_a_script_edited_while_queued_runs_as_it_was_submitted(fleet, script, tmp_path):
    fleet.home = fleet.broker.home
    async with open_cockpit(fleet) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, "sh run.sh", files="run.sh")
        await submit(cockpit)
    script.write_text("echo edited > out.txt\n")
    fleet.start_agent()
    assert fleet.client.wait(1).state == "completed"
    unpack(fleet.client.fetch(1), tmp_path / "back")
    assert (tmp_path / "back" / "out.txt").read_text() == "submitted\n"


def test_an_upload_shows_how_far_it_is():
    lines = [as_text(line).plain for line in progress_lines(2**20, 2**22, 8, palette_named("dark"))]
    assert lines == ["Sending files: 1M of 4M", "━━──────"]


async def test_a_rerun_says_that_it_runs_the_old_code_and_offers_a_new_snapshot(broker, script):
    broker.agent("atlas")
    async with open_cockpit(broker) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, f"sh {script}", files="run.sh")
        await submit(cockpit)
        script.write_text("echo later\n")
        await open_form(cockpit, "r")
        await cockpit.wait_for_text("runs the old code", "f2 Send a new snapshot")
        await cockpit.press("f2")
        await cockpit.wait_for_text("$ gpudeck rerun 1 --snapshot", "The command names")
        assert "old code" not in cockpit.text()
        await submit(cockpit)
    old, new = broker.client.job(1), broker.client.job(2)
    assert new.snapshot != old.snapshot
    assert (new.snapshot_root, new.git_dirty) == (str(script.parent), True)


async def test_the_form_sends_what_the_job_inherits(broker, here, monkeypatch):
    agent = broker.agent("atlas")
    monkeypatch.setenv("FORMAT", "{i}")
    (here / "job.sh").write_text("#SBATCH -t 5\n")
    async with open_cockpit(broker) as cockpit:
        await open_form(cockpit)
        await fill(cockpit, "sh job.sh", count="1", env="MINE={i}")
        await cockpit.wait_for_text("#SBATCH lines")
        await submit(cockpit)
    order = agent.running(1)
    assert (order.env["FORMAT"], order.env["MINE"]) == ("{i}", "0")
    assert order.umask == int(subprocess.check_output(["sh", "-c", "umask"]), 8)
    assert order.rlimits["NOFILE"] == int(subprocess.check_output(["sh", "-c", "ulimit -n"]))
