import os
import shutil
from contextlib import closing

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
