import io
import os
import tarfile

import pytest

from tests.support.waiting import until


def contents(tar):
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        return {m.name: m.linkname or archive.extractfile(m).read() for m in archive}


def test_a_job_runs_its_staged_files_and_only_what_it_wrote_comes_back(shared_broker):
    script = b"#!/bin/sh\ncat link; echo more >> ../data; mkdir out; echo 42 > out/result"
    files = {"src/run": script, "data": b"text\n", "docs/untouched": b"x"}
    manifest = shared_broker.manifest(files, links={"src/link": "../data"}, workdir="src")
    key = shared_broker.assign("./run", manifest=manifest)
    assert shared_broker.output(key) == "text\n"
    assert "stage files" in shared_broker.seen[key].timings_ms
    assert contents(shared_broker.fetch(key)) == {
        "data": b"text\nmore\n",
        "src/out/result": b"42\n",
    }
    assert contents(shared_broker.fetch(key, "out")) == {"out/result": b"42\n"}
    assert contents(shared_broker.fetch(key, "data")) == {"data": b"text\nmore\n"}
    work = shared_broker.agent.state / "work" / shared_broker.wanted[key].job_key
    assert sorted(os.listdir(work)) == ["data", "src"]


def test_a_sweep_downloads_once_and_no_member_harms_another(shared_broker):
    manifest = shared_broker.manifest({"shared.txt": b"as submitted\n"})
    script = "cat shared.txt; echo spoilt > shared.txt"
    keys = [shared_broker.sh(script, manifest=manifest) for _ in range(5)]
    assert {shared_broker.output(key) for key in keys} == {"as submitted\n"}
    assert shared_broker.output(shared_broker.sh(script, manifest=manifest)) == "as submitted\n"
    assert shared_broker.downloads.count(shared_broker.blob(b"as submitted\n")) == 1


def test_a_retry_finds_its_files_and_what_it_wrote(shared_broker):
    manifest = shared_broker.manifest({"input": b"in\n"})
    for attempt, seen in enumerate(("in\n0\n", "in\n0\n1\n")):
        script = "echo $GPUDECK_ATTEMPT >> made; cat input made"
        key = shared_broker.sh(script, manifest=manifest, job=9100, attempt=attempt)
        assert shared_broker.output(key) == seen


def test_a_link_that_a_job_makes_leads_no_fetch_or_cleaning_outside(shared_broker, tmp_path):
    manifest = shared_broker.manifest({"sub/file": b"mine"})
    key = shared_broker.sh(
        f"mv sub {tmp_path}/out; ln -s {tmp_path}/out sub; mkfifo p", manifest=manifest
    )
    shared_broker.end(key)
    assert (tmp_path / "out/file").read_bytes() == b"mine"
    assert contents(shared_broker.fetch(key)) == {"sub": f"{tmp_path}/out"}
    assert "wrote no" in shared_broker.fetch(key, "sub/file")
    assert "not a path inside" in shared_broker.fetch(key, "../../id")


@pytest.mark.parametrize(
    ("stored", "words"), [(b"rotten", "damaged"), (None, "did not send the job's files")]
)
def test_a_bad_blob_fails_the_start_plainly(shared_broker, stored, words):
    manifest = shared_broker.manifest({"file": words.encode()})
    digest = shared_broker.blob(words.encode())
    shared_broker.blobs[digest] = stored
    if stored is None:
        del shared_broker.blobs[digest]
    end = shared_broker.end(shared_broker.assign("true", manifest=manifest))
    assert end.reason == "start_failed"
    assert words in end.detail


def test_staging_outlasts_an_outage_and_a_restart_and_can_be_stopped(broker, start_agent):
    agent, broker.refusing = start_agent(), {"/blobs": 503}
    manifest = broker.manifest({"file": b"here\n"})
    kept = broker.sh("cat file; echo $SECRET", manifest=manifest, env={"SECRET": "kept"})
    stopped = broker.assign("cat", "file", manifest=manifest)
    assert broker.usage(stopped, "wait_reason").wait_reason == "Staging its files"
    broker.stop(stopped)
    assert (broker.end(stopped).stopped, broker.text(stopped)) == (True, "")
    agent.kill()
    broker.refusing = {}
    agent.start()
    assert broker.output(kept) == "here\nkept\n"


def test_the_cache_keeps_to_its_cap_and_outputs_expire(broker, start_agent):
    agent = start_agent(config="cache_gb = '1M'\nkeep_outputs_s = 1")
    manifest = broker.manifest({name: name.encode() * 600_000 for name in ("a", "b", "cc")})
    key = broker.sh(
        'cat * | wc -c; mkdir -m 500 out; :> "$GPUDECK_CHECKPOINT_DIR/c"', manifest=manifest
    )
    assert broker.output(key).strip() == "2400000"
    assert sum(blob.stat().st_size for blob in (agent.state / "cache").iterdir()) <= 2**20
    until(lambda: not os.listdir(agent.state / "work"))
    assert "expired" in broker.fetch(key)
    assert os.listdir(agent.state / "checkpoints")


def test_a_jobs_variables_leave_the_disk_once_it_runs(shared_broker):
    key = shared_broker.assign("sleep", "999", env={"KEY": "hunter2"})
    shared_broker.started(key)
    assert not any(
        b"hunter2" in file.read_bytes() for file in shared_broker.agent.folder(key).iterdir()
    )
    assert shared_broker.agent.folder(key).stat().st_mode & 0o077 == 0
    shared_broker.stop(key)
