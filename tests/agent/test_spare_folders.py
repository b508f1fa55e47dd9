import os

import pytest

from gpudeck_agent.supervisor.spare_folders import SpareFolders


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").mkdir(0o700)
    return tmp_path / "old"


def test_an_unused_folder_becomes_the_next_jobs(old, tmp_path):
    spares, inode = SpareFolders(), old.stat().st_ino
    spares.keep_if_unused(str(old), run_s=0.01)
    assert not old.exists()
    assert spares.move_to(f"{tmp_path}/new")
    assert not spares.move_to(f"{tmp_path}/third")
    assert [(path.name, path.stat().st_ino) for path in tmp_path.iterdir()] == [("new", inode)]


def replace_by_link(path):
    path.symlink_to(path.rename(path.with_name("elsewhere")))


@pytest.mark.parametrize(
    "change",
    [
        lambda path: (path / ".hidden").touch(),
        lambda path: path.chmod(0o755),
        lambda path: os.setxattr(path, "user.note", b"of the last job"),
        replace_by_link,
    ],
    ids=["written", "opened to others", "given an attribute", "a link"],
)
def test_a_folder_that_the_job_changed_is_left_alone(old, change):
    change(old)
    spares = SpareFolders()
    spares.keep_if_unused(str(old), run_s=0.01)
    assert old.exists()
    assert not spares


def test_a_spare_never_replaces_a_folder_and_is_removed_at_last(old, tmp_path):
    spares = SpareFolders()
    spares.keep_if_unused(str(old), run_s=0.01)
    (tmp_path / "in use").mkdir()
    assert not spares.move_to(f"{tmp_path}/in use")
    spares.clear()
    assert os.listdir(tmp_path) == ["in use"]


def test_a_spare_that_someone_removed_is_passed_over(old, tmp_path):
    spares = SpareFolders()
    spares.keep_if_unused(str(old), run_s=0.01)
    next(tmp_path.iterdir()).rmdir()
    assert not spares.move_to(f"{tmp_path}/new")
