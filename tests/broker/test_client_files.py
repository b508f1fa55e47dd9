"""What the Python client does with paths, folders and the caller's token."""

import asyncio
import io
import subprocess
import tarfile
from pathlib import Path

import pytest

from gpudeck import AsyncClient, Client, GpudeckError, JobRequest
from gpudeck.client.files import only_file


def test_a_request_takes_paths_and_a_mapping_of_sweep_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.sh").write_text("echo é")
    request = JobRequest(
        cmd=["sh", Path("run.sh")],
        cwd=Path(),
        env={"DATA": tmp_path},
        stdout=Path("out.txt"),
        files={"run.sh": Path("run.sh")},
        sweep={"seed": range(2), "data": (Path("a"), 0.5)},
    )
    assert (request.cmd, request.stdout) == (["sh", "run.sh"], "out.txt")
    assert (request.cwd, request.env) == (str(tmp_path), {"DATA": str(tmp_path)})
    assert request.files == {"run.sh": "echo é"}
    assert [axis.values for axis in request.sweep] == [["0", "1"], ["a", "0.5"]]


def test_the_token_is_never_sent_in_env(broker):
    token = broker.client.create_token("ana").secret
    env = {"GPUDECK_TOKEN": token, "HEADER": f"Bearer {token}", "SEED": "1"}
    with Client(broker.url, token) as client:
        job = client.submit(JobRequest(cmd=["true"], env=env, hold=True))
        client.edit(job.id, env=env)
        client.bulk("edit", [job.id], changes={"env": env})
        assert set(client.job(job.id).env) == set(client.rerun(job.id, env=env).env) == {"SEED"}


def test_a_snapshot_in_a_work_tree_heeds_gitignore(broker, tmp_path):
    tree = tmp_path / "tree"
    subprocess.run(["git", "init", "-q", tree], check=True)
    (tree / ".gitignore").write_text("*.pt\n")
    token = broker.client.create_token("ana").secret

    async def snapshot():
        async with AsyncClient(broker.url, token) as client:
            return await client.snapshot(tree)

    before = asyncio.run(snapshot())
    (tree / "model.pt").write_text("weights")
    assert broker.client.snapshot(tree) == before
    assert before["snapshot_root"] == str(tree) and before["git_dirty"]
    with pytest.raises(GpudeckError, match="There is no folder"):
        broker.client.snapshot(tree / "absent")


def test_a_folder_with_one_file_is_not_taken_for_that_file():
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("out/empty"))
    assert only_file(archive.getvalue(), "./out/empty") == b""
    with pytest.raises(GpudeckError, match="not a regular file"):
        only_file(archive.getvalue(), "out")
