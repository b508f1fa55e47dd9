import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from gpudeck.models.agent import Assignment, Claim
from gpudeck_agent.attempts import AttemptStore, Phase
from gpudeck_agent.supervisor.journal import AttemptStatus, Journal, is_locked


def order(number):
    return Assignment(
        key=f"{number}.0.a",
        job_id=number,
        attempt=0,
        job_key=f"{number}.b",
        cmd=["true"],
        env={"NAME": "bär"},
        claim=Claim(),
        log_cap_bytes=1,
    )


def hidden(root):
    return list((root / "attempts").glob(".*"))


@pytest.fixture
def store(tmp_path):
    """A store with one ended attempt, and a blank folder for its successor."""
    store = AttemptStore(tmp_path, remote=False)
    store.accept(order(1)).phase = Phase.ENDED
    store.make_blanks()
    assert len(hidden(tmp_path)) == 1
    return store


def test_an_attempt_in_a_blank_folder_is_like_one_in_a_new_folder(store, tmp_path):
    folders = [store.accept(order(number)).folder for number in (2, 3)]
    assert not hidden(tmp_path)
    for number, folder in enumerate(folders, 2):
        assert folder.record().assignment == order(number)
        assert folder.status() == AttemptStatus()
        assert not os.path.exists(folder.start_record)
        with closing(Journal(folder.path)) as journal:
            assert journal.is_new
            journal.add(boot="this", pid=7)
            journal.copy_to_start_record(folder.start_record)
            assert is_locked(folder.start_record)
        assert sorted(os.listdir(folder.path)) == ["attempt.json", "env.json", "status"]
        shutil.rmtree(folder.path)
        assert folder.status() == AttemptStatus(boot="this", pid=7)


def test_a_blank_that_was_deleted_only_delays_the_attempt(store, tmp_path):
    shutil.rmtree(*hidden(tmp_path))
    assert store.accept(order(2)) is None
    assert store.accept(order(2)).folder.record().assignment == order(2)


def test_unused_blanks_are_removed_even_after_a_crash(store, tmp_path):
    store.remove_blanks()
    assert not hidden(tmp_path)
    store.make_blanks()
    restarted = AttemptStore(tmp_path, remote=False)
    restarted.recover()
    assert (list(restarted.attempts), hidden(tmp_path)) == (["1.0.a"], [])


def forget_a_started_attempt(store, log_size):
    """Return the folder and the still open status file of an attempt that was just forgotten."""
    used = store.accept(order(2))
    journal = Journal(used.folder.path)
    journal.add(boot="this", pid=7)
    journal.copy_to_start_record(used.folder.start_record)
    Path(used.folder.log).write_text("private output")
    used.folder.request_stop()
    used.log_size = log_size
    store.forget(used)
    return used.folder, journal


def test_a_forgotten_folder_serves_the_next_attempt_with_nothing_of_the_last(store, tmp_path):
    used, journal = forget_a_started_attempt(store, log_size=14)
    inode = os.stat(used.path).st_ino
    with closing(journal):
        store.make_blanks()
        folder = store.accept(order(3)).folder
        journal.add(ended_at=1, exit_code=0)
        assert os.stat(folder.path).st_ino == inode
        assert sorted(os.listdir(folder.path)) == ["attempt.json", "blank", "env.json", "status"]
        assert (folder.record().assignment, folder.status()) == (order(3), AttemptStatus())
        assert not is_locked(f"{folder.path}/status")
    assert not (store.forgotten or hidden(tmp_path) or os.path.exists(used.start_record))


def test_a_reused_folder_with_its_old_files_after_a_power_cut_is_a_lost_attempt(store, tmp_path):
    used, journal = forget_a_started_attempt(store, log_size=14)
    with closing(journal):
        journal.add(ended_at=1, exit_code=0)
    os.rename(used.hide(), tmp_path / "attempts" / order(3).key)
    ((attempt, gone),) = AttemptStore(tmp_path, remote=False).recover().items()
    assert (attempt.key, gone.reason) == (order(3).key, "attempt_lost")
    assert (attempt.status, attempt.folder.log_size()) == (AttemptStatus(), 0)


def test_a_folder_with_a_large_log_is_left_for_a_thread_to_delete(store):
    used, journal = forget_a_started_attempt(store, log_size=2**30)
    journal.close()
    store.make_blanks()
    assert os.path.exists(used.log) and store.forgotten


def test_a_forgotten_folder_that_cannot_be_emptied_is_deleted(store, tmp_path):
    used, journal = forget_a_started_attempt(store, log_size=14)
    journal.close()
    os.mkdir(f"{used.path}/stray")
    store.make_blanks()
    store.delete_forgotten()
    assert os.listdir(tmp_path / "attempts") == ["1.0.a"]
