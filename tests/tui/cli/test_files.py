import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    subprocess.run(["git", "init", "-q"], check=True)
    Path(".gitignore").write_text("secret\n")
    Path("secret").write_text("stays here")
    Path("run.sh").write_text("ls; mkdir out; echo first draft > out/result.txt")
    return folder


def test_a_snapshot_runs_the_submitted_text_and_its_output_comes_back(deck, project, monkeypatch):
    job_id = deck.submit("--snapshot", "--hold", "--", "sh", "run.sh")
    Path("run.sh").write_text("echo second draft")
    monkeypatch.chdir(project.parent)
    shutil.rmtree(project)  # so the agent cannot see it

    deck.ok("release", job_id)
    deck.ok("wait", job_id)
    assert deck.ok("logs", job_id).out == "run.sh\n"
    assert deck.ok("fetch", job_id).out == f"job-{job_id}/out/result.txt\n"
    assert Path(f"job-{job_id}/out/result.txt").read_text() == "first draft\n"
    fetched = deck.ok("fetch", job_id, "out/result.txt").out.strip()
    assert Path(fetched).read_text() == "first draft\n"
    assert "nothing.txt" in deck.fails("fetch", job_id, "nothing.txt")


def test_a_second_submit_sends_only_what_changed(deck, project):
    Path("data").write_text(str(project) * 1000)
    deck.ok("submit", "--snapshot", "--", "true")
    blobs = {path for path in deck.home.broker_dir.rglob("*") if len(path.name) > 60}
    Path("run.sh").write_text(f"# {project}")
    deck.ok("submit", "--snapshot", "--", "true")
    new = {path for path in deck.home.broker_dir.rglob("*") if len(path.name) > 60} - blobs
    assert len(new) == 2, "the script and the manifest"


def test_named_files_with_a_progress_bar(deck, project):
    Path("a.txt").write_text(f"{project}\n")
    ran = deck.ok("submit", "-w", "--file", "a.txt:in/b.txt", "--", "cat", "in/b.txt", columns=80)
    assert ran.out == f"{project}\n"
    assert "Sending files" in ran.err


def test_an_arrays_files_come_back_a_folder_each(deck):
    array = deck.submit("--no-cwd", "--count", 2, "--shell", "--", "echo {i} > n")
    deck.ok("wait", array)
    fetched = deck.ok("fetch", array, "-o", "results").out.split()
    assert [Path(path).read_text() for path in fetched] == ["0\n", "1\n"]


def test_a_dry_run_with_files(deck, project):
    Path("unsent").write_text(str(project))
    assert "would start" in deck.ok("submit", "--snapshot", "--dry-run", "--", "sh", "run.sh").out


def test_what_cannot_be_sent_or_fetched(deck):
    assert "--file" in deck.fails("submit", "--snapshot", "--", "true")
    assert "absent" in deck.fails("submit", "--file", "absent", "--", "true")
    job_id = deck.submit("--", "true")
    deck.ok("wait", job_id)
    assert str(Path.cwd()) in deck.fails("fetch", job_id)
    assert not list(Path().iterdir())
