"""A snapshot job runs the code that was submitted, or says where it would not."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

IMPORT = [sys.executable, "-c", "import model; print(model.VERSION)"]
GIT_VARIABLES = ["--shell", "--", "echo $GPUDECK_GIT_COMMIT $GPUDECK_GIT_DIRTY"]


def git(*words):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *author, *words], text=True).strip()


def edit_model():
    Path("src/model.py").write_text("VERSION = 'edited'")


@pytest.fixture
def project(deck, tmp_path, monkeypatch):
    folder = tmp_path / "project"
    (folder / "src").mkdir(parents=True)
    monkeypatch.chdir(folder)
    Path(".gitignore").write_text("local.yaml\n.venv\n__pycache__\n")
    Path("local.yaml").write_text("")
    Path("src/model.py").write_text("VERSION = 'submitted'")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Start")
    return folder


@pytest.mark.parametrize("through_a_link", [False, True])
def test_a_path_in_a_variable_means_the_copy(deck, project, through_a_link):
    if through_a_link:
        (project := project.with_name("link")).symlink_to("project")
    env = {"PWD": str(project), "PYTHONPATH": f"/nowhere:{project}/src"}
    ran = deck.ok("submit", "--snapshot", "--hold", "--", *IMPORT, env=env)
    edit_model()
    deck.ok("release", ran.out.strip())
    assert (ran.err, deck.ok("logs", "-f", ran.out.strip()).out) == ("", "submitted\n")


def test_the_commit_and_uncommitted_changes_are_recorded(deck, project):
    commit = git("rev-parse", "HEAD")
    assert deck.ok("submit", "-w", "--snapshot", *GIT_VARIABLES).out == f"{commit} 0\n"
    Path("new.py").write_text("")
    job_id = deck.submit("--snapshot", *GIT_VARIABLES)
    assert deck.ok("logs", "-f", job_id).out == f"{commit} 1\n"
    assert (deck.job(job_id)["git_commit"], deck.job(job_id)["git_dirty"]) == (commit, True)
    assert deck.ok("rerun", "-w", job_id, "--file", "new.py").out == "\n"


def test_a_rerun_says_that_it_runs_the_old_code_and_can_take_the_new(deck, project):
    job_id = deck.submit("--snapshot", "--env", "PYTHONPATH=src", "--", *IMPORT)
    edit_model()
    for jobs in ([job_id], [job_id, job_id]):
        old = deck.ok("rerun", "-w", *jobs)
        assert old.out == "submitted\n"
        assert "the old code" in old.err and "--snapshot" in old.err
    new = deck.ok("rerun", "-w", job_id, "--snapshot")
    assert new.out == "edited\n" and "old code" not in new.err


def test_a_resumed_rerun_finds_the_checkpoint(deck):
    line = 'cd "$GPUDECK_CHECKPOINT_DIR"; echo step >> log; wc -l < log; false'
    job_id = deck.submit("--shell", "--", line)
    deck("wait", job_id)
    for flags, steps in (([], 1), (["--resume"], 2), (["--resume", "--failed"], 3)):
        assert int(deck("rerun", "-w", job_id, *flags).out) == steps


def test_what_still_points_into_the_live_tree_is_warned_of(deck, project):
    words = ["true", f"{project}/src/model.py", "--config=local.yaml", "src", f"{project}/out"]
    env = {
        "CONFIG": f"{project}/local.yaml",
        "OUT": f"{project}/src/new",
        "FLAGS": f"--cfg={project}/src",
    }
    for flags in ([], ["--dry-run"]):
        said = " ".join(deck.ok("submit", "--snapshot", *flags, "--", *words, env=env).err.split())
        assert (
            f"OUT contains {project}/src/new," in said and f"FLAGS contains {project}/src," in said
        )
        assert f"names {project}/src/model.py, which is in your work tree" in said
        assert "names local.yaml, which git ignores" in said
        assert f"CONFIG contains {project}/local.yaml" in said
        assert said.count("names") == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("_model.pth", "{0}/src\n"),
        ("__editable___model_finder.py", "MAPPING: dict[str, str] = {{'model': '{0}/src/model'}}"),
    ],
)
def test_an_editable_install_is_warned_of_until_the_copy_comes_first(deck, project, name, text):
    venv.create(".venv", symlinks=True)
    [site] = Path(".venv").glob("lib/python*/site-packages")
    (site / name).write_text(text.format(project))
    env = {"VIRTUAL_ENV": f"{project}/.venv", "PATH": f"{project}/.venv/bin:{os.defpath}"}
    words = ["submit", "--snapshot", "--", "python", *IMPORT[1:]]
    assert f"set PYTHONPATH={project}/src" in " ".join(deck.ok(*words, env=env).err.split())
    assert deck.ok(*words, env=env | {"PYTHONPATH": f"{project}/src"}).err == ""


def test_a_work_tree_whose_name_is_not_text_can_be_sent(deck, project):
    os.chdir(project.rename(project.with_name(os.fsdecode(b"caf\xe9"))))
    assert "submitted" in deck.ok("submit", "-w", "--snapshot", "cat", "src/model.py").out
