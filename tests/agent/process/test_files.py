import io
import os
import tarfile

import pytest

from tests.support.waiting import until


def contents(tar):
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        return {m.name: m.linkname or archive.extractfile(m).read() for m in archive}


def test_a_job_runs_its_staged_files_and_only_what_it_wrote_comes_back(shared):
    script = b"#!/bin/sh\ncat link; echo more >> ../data; mkdir out; echo 42 > out/result"
    files = {"src/run": script, "data": b"text\n", "docs/untouched": b"x"}
    manifest = shared.manifest(files, links={"src/link": "../data"}, workdir="src")
    key = shared.assign("./run", manifest=manifest)
    assert shared.output(key) == "text\n"
    assert "stage files" in shared.seen[key].timings_ms
    assert contents(shared.fetch(key)) == {"data": b"text\nmore\n", "src/out/result": b"42\n"}
    assert contents(shared.fetch(key, "out")) == {"out/result": b"42\n"}
    assert contents(shared.fetch(key, "data")) == {"data": b"text\nmore\n"}
    work = shared.agent.state / "work" / shared.wanted[key].job_key
    assert sorted(os.listdir(work)) == ["data", "src"]


def test_a_sweep_downloads_once_and_no_member_harms_another(shared):
    manifest = shared.manifest({"shared.txt": b"as submitted\n"})
    script = "cat shared.txt; echo spoilt > shared.txt"
    keys = [shared.sh(script, manifest=manifest) for _ in range(5)]
    assert {shared.output(key) for key in keys} == {"as submitted\n"}
    assert shared.output(shared.sh(script, manifest=manifest)) == "as submitted\n"
    assert shared.downloads.count(shared.blob(b"as submitted\n")) == 1


def test_a_retry_finds_its_files_and_what_it_wrote(shared):
    manifest = shared.manifest({"input": b"in\n"})
    for attempt, seen in enumerate(("in\n0\n", "in\n0\n1\n")):
        script = "echo $GPUDECK_ATTEMPT >> made; cat input made"
        key = shared.sh(script, manifest=manifest, job=9100, attempt=attempt)
        assert shared.output(key) == seen


def test_a_link_that_a_job_makes_leads_no_fetch_or_cleaning_outside(shared, tmp_path):
    manifest = shared.manifest({"sub/file": b"mine"})
    key = shared.sh(f"mv sub {tmp_path}/out; ln -s {tmp_path}/out sub; mkfifo p", manifest=manifest)
    shared.end(key)
    assert (tmp_path / "out/file").read_bytes() == b"mine"
    assert contents(shared.fetch(key)) == {"sub": f"{tmp_path}/out"}
    assert "wrote no" in shared.fetch(key, "sub/file")
    assert "not a path inside" in shared.fetch(key, "../../id")


@pytest.mark.parametrize(("stored", "words"), [(b"rotten", "damaged"), (None, "did not give")])
def test_a_bad_blob_fails_the_start_plainly(shared, stored, words):
    manifest = shared.manifest({"file": words.encode()})
    digest = shared.blob(words.encode())
    shared.blobs[digest] = stored
    if stored is None:
        del shared.blobs[digest]
    end = shared.end(shared.assign("true", manifest=manifest))
    assert end.reason == "start_failed"
    assert words in end.detail


def test_staging_outlasts_an_outage_and_a_restart_and_can_be_stopped(desk, launch):
    agent, desk.refusing = launch(), {"/blobs": 503}
    manifest = desk.manifest({"file": b"here\n"})
    kept = desk.sh("cat file; echo $SECRET", manifest=manifest, env={"SECRET": "kept"})
    stopped = desk.assign("cat", "file", manifest=manifest)
    assert desk.usage(stopped, "wait_reason").wait_reason == "Staging its files"
    desk.stop(stopped)
    assert (desk.end(stopped).stopped, desk.text(stopped)) == (True, "")
    agent.kill()
    desk.refusing = {}
    agent.start()
    assert desk.output(kept) == "here\nkept\n"


def test_the_cache_keeps_to_its_cap_and_outputs_expire(desk, launch):
    agent = launch(config="cache_gb = '1M'\nkeep_outputs_s = 1")
    manifest = desk.manifest({name: name.encode() * 600_000 for name in ("a", "b", "cc")})
    key = desk.sh(
        'cat * | wc -c; mkdir -m 500 out; :> "$GPUDECK_CHECKPOINT_DIR/c"', manifest=manifest
    )
    assert desk.output(key).strip() == "2400000"
    assert sum(blob.stat().st_size for blob in (agent.state / "cache").iterdir()) <= 2**20
    until(lambda: not os.listdir(agent.state / "work"))
    assert "expired" in desk.fetch(key)
    assert os.listdir(agent.state / "checkpoints")


def test_a_jobs_variables_leave_the_disk_once_it_runs(shared):
    key = shared.assign("sleep", "999", env={"KEY": "hunter2"})
    shared.started(key)
    assert not any(b"hunter2" in file.read_bytes() for file in shared.agent.folder(key).iterdir())
    assert shared.agent.folder(key).stat().st_mode & 0o077 == 0
    shared.stop(key)
