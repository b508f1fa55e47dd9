"""What a job leaves on its host, and what a later attempt or a resumed job finds there."""

import os
import sys

import pytest

from tests.agent.process.test_staging import contents
from tests.support.waiting import until

SAVE = 'echo weights > "$GPUDECK_CHECKPOINT_DIR/last"'


def test_a_checkpoint_is_reported_and_can_be_probed_for_and_fetched(shared_broker):
    key = shared_broker.sh(f"{SAVE}; echo $GPUDECK_CHECKPOINT_DIR")
    end = shared_broker.end(key)
    assert (end.checkpointed, end.checkpoint_dir, end.wrote_files) == (
        True,
        shared_broker.line(key),
        False,
    )
    found = shared_broker.probe(job_key=shared_broker.wanted[key].job_key)
    assert (found.has_checkpoint, found.has_private_folder) == (True, False)
    assert contents(shared_broker.fetch(key, checkpoint=True)) == {"last": b"weights\n"}
    assert contents(shared_broker.fetch(key, "last", checkpoint=True)) == {"last": b"weights\n"}


def test_a_job_without_a_checkpoint_says_so(shared_broker):
    key = shared_broker.sh("touch made")
    assert (shared_broker.end(key).checkpointed, shared_broker.end(key).checkpoint_dir) == (
        False,
        None,
    )
    assert "no checkpoint files" in shared_broker.fetch(key, checkpoint=True)
    found = shared_broker.probe(job_key=shared_broker.wanted[key].job_key)
    assert (found.has_checkpoint, found.has_private_folder) == (False, True)
    assert shared_broker.probe(job_key="..").has_checkpoint is False
    assert shared_broker.probe().has_checkpoint is None


@pytest.mark.parametrize(
    ("script", "wrote_files"),
    [
        ("cat code.py; echo oops >&2", False),
        ("mkdir empty __pycache__; touch __pycache__/code.pyc", False),
        ("mkdir ckpt; touch ckpt/last", True),
        ("echo >> code.py", True),
    ],
)
def test_only_what_a_job_could_resume_from_counts_as_written(shared_broker, script, wrote_files):
    manifest = shared_broker.manifest({"src/code.py": b"pass\n"}, workdir="src")
    key = shared_broker.sh(script, manifest=manifest, stdout="logs/out", stderr="./err")
    assert shared_broker.end(key).wrote_files is wrote_files


def test_a_resumed_job_runs_its_new_code_beside_the_old_jobs_files(shared_broker):
    def run(code, other, **fields):
        manifest = shared_broker.manifest({"model.py": code, "state": b"0", other: b""})
        script = f"{sys.executable} -c 'import model'; echo $(ls -I __pycache__) $(cat state)"
        key = shared_broker.sh(
            f"{script}; printf 1 >> state",
            manifest=manifest,
            job_key="resumed",
            stdout="out",
            **fields,
        )
        assert (shared_broker.end(key).wrote_files, shared_broker.end(key).note) == (True, None)
        return contents(shared_broker.fetch(key))["out"].decode()

    first = run(b"print('old')", "dropped")
    assert first == "old\ndropped model.py out state 0\n"
    second = run(b"print('new')", "added", resumes=True)
    assert second == f"{first}new\nadded model.py out state 01\n"


def test_a_job_whose_files_are_gone_is_told_so(shared_broker):
    key = shared_broker.sh("echo ran", manifest=shared_broker.manifest({"code": b""}), resumes=True)
    note = shared_broker.end(key).note
    assert "starts without them" in note
    assert shared_broker.text(key) == f"[gpudeck: {note}]\nran\n"


def test_a_job_that_has_lost_one_of_its_two_folders_is_told_so_once(broker, start_agent):
    agent = start_agent(config="keep_outputs_s = 1")
    broker.end(broker.sh(f"{SAVE}; touch made", job=7))
    until(lambda: not os.listdir(agent.state / "work"))
    key = broker.sh('cat "$GPUDECK_CHECKPOINT_DIR/last"', job=7, attempt=1, resumes=True)
    assert "private folder of the earlier run has expired" in broker.end(key).note
    assert broker.text(key).endswith("]\nweights\n")
    assert broker.end(broker.sh("true", job=7, attempt=2, resumes=True)).note is None


def test_paths_into_the_live_tree_lead_to_the_snapshots_copy(shared_broker, tmp_path):
    (root := tmp_path / "repo").mkdir()
    (tmp_path / "link").symlink_to(root)
    manifest = shared_broker.manifest({"src/pkg/a.py": b"", "run/conf.yaml": b""}, workdir="run")
    env = {
        "A": f"{root}/src:{root}/.venv/bin:{root}2/src::src:{root}",
        "B": f"{root}/run/../src/pkg/:{tmp_path}/link/run/conf.yaml:{root}/src/data",
    }
    script = 'dirname "$PWD"; echo "$A"; echo "$B"'
    key = shared_broker.sh(script, manifest=manifest, env=env, snapshot_root=str(root))
    copy, *values = shared_broker.output(key).splitlines()
    assert values == [
        f"{copy}/src:{root}/.venv/bin:{root}2/src::src:{copy}",
        f"{copy}/src/pkg/:{copy}/run/conf.yaml:{root}/src/data",
    ]
