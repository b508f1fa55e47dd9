import hashlib
import os
import subprocess

import pytest

from gpudeck import limits
from gpudeck.errors import GpudeckError
from gpudeck.staging.bundle import build_bundle


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def git(folder, *words):
    subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True)


def listed(bundle):
    return {file.path: file for file in bundle.manifest.files}


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.fixture
def tree(tmp_path):
    top = tmp_path / "tree"
    write(top, {"train.py": "old", "gone.py": "", "src/a.py": "a", ".gitignore": "data/\n"})
    git(top, "init")
    git(top, "add", ".")
    return top


def snapshot(folder, *files, **options):
    return build_bundle(files, snapshot=True, folder=folder, **options)


def test_a_snapshot_is_the_work_tree_as_it_is_now(tree):
    write(tree, {"train.py": "new", "naïve name\n.txt": "", "data/big": "x"})
    (tree / "gone.py").unlink()
    (tree / "train.py").chmod(0o755)
    files = listed(snapshot(tree))
    assert set(files) == {".gitignore", "naïve name\n.txt", "src/a.py", "train.py"}
    assert (files["train.py"].digest, files["train.py"].executable) == (digest("new"), True)


def test_the_same_files_give_the_same_digest(tree):
    first = snapshot(tree).digest
    os.utime(tree / "train.py", (1, 1))
    assert snapshot(tree).digest == first
    write(tree, {"train.py": "new"})
    assert snapshot(tree).digest != first


def test_from_a_subfolder_the_whole_tree_goes_and_the_job_starts_there(tree):
    bundle = snapshot(tree / "src", "../train.py:copy.py")
    assert bundle.manifest.workdir == "src"
    assert {"train.py", "src/copy.py"} <= listed(bundle).keys()


def test_a_nested_repository_goes_too_without_its_git_folder(tree):
    write(tree, {"lib/x.py": "", "lib/.gitignore": "*.o\n", "lib/x.o": ""})
    git(tree / "lib", "init")
    assert {p for p in listed(snapshot(tree)) if "lib" in p} == {"lib/.gitignore", "lib/x.py"}


def test_a_link_inside_the_tree_stays_a_link_and_one_that_leaves_is_refused(tree, tmp_path):
    (tree / "src" / "main").symlink_to(tree / "train.py")
    assert listed(snapshot(tree))["src/main"].link == "../train.py"
    (tree / "out").symlink_to(tmp_path)
    with pytest.raises(GpudeckError, match=r"'out' leads to .* outside"):
        snapshot(tree)


def test_a_snapshot_outside_git_says_what_to_do_instead(tmp_path):
    with pytest.raises(GpudeckError, match=r"not in a git work tree.*--file"):
        snapshot(tmp_path)


@pytest.mark.parametrize(
    ("argument", "paths"),
    [
        ("src/a.py", ["src/a.py"]),
        ("./src/", ["src/a.py"]),
        ("src:lib", ["lib/a.py"]),
        ("src:.", ["a.py"]),
        ("train.py:bin/", ["bin/train.py"]),
        ("../tree/train.py", ["train.py"]),
        ("12:30.txt", ["12:30.txt"]),
    ],
)
def test_where_a_named_file_goes(tree, argument, paths):
    write(tree, {"12:30.txt": ""})
    assert list(listed(build_bundle([argument], snapshot=False, folder=tree))) == paths


def test_a_named_file_replaces_the_snapshots(tree):
    assert listed(snapshot(tree, "src/a.py:train.py"))["train.py"].digest == digest("a")


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("missing.py", "no file or folder 'missing.py'"),
        ("", "no file or folder ''"),
        ("train.py:../x", "outside the job's folder"),
        ("train.py:/x", "outside the job's folder"),
        ("pipe", "not a regular file"),
        ("train.py:src", "both a file and a folder"),
        ("train.py:\udcff", "not UTF-8"),
    ],
)
def test_a_file_that_cannot_go_is_named(tree, argument, complaint):
    os.mkfifo(tree / "pipe")
    with pytest.raises(GpudeckError, match=complaint):
        snapshot(tree, argument)


@pytest.mark.parametrize(("count", "extra", "complaint"), [(1, 1, "one file"), (5, 0, "one job")])
def test_too_much_is_refused_before_it_is_read(tree, count, extra, complaint):
    for number in range(count):
        with open(tree / f"weights{number}", "wb") as sparse:
            sparse.truncate(limits.BLOB_BYTES + extra)
    with pytest.raises(GpudeckError, match=f"the most for {complaint}") as error:
        snapshot(tree)
    assert "weights0" in str(error.value)


def test_a_survey_tells_the_size_without_hashing(tree):
    assert snapshot(tree, hashed=False).size == snapshot(tree).size == 10
