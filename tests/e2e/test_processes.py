"""A real broker and a real agent, from a submit to the job's own processes and files."""

import io
import os
import signal
import subprocess
import tarfile

import psutil

from gpudeck import JobRequest
from tests.support.agent import is_alive, wait_for
from tests.support.waiting import until


def sh(client, script, **fields):
    return client.submit(JobRequest(cmd=["sh", "-c", script], **fields)).id


def first_line(client, job_id, **which):
    return until(lambda: client.read_log(job_id, **which).data).decode().split("\n")[0]


def output(client, job_id):
    return b"".join(client.follow(job_id)).decode()


def test_a_card_is_offered_only_when_the_last_process_is_gone(broker, join):
    client, _ = broker.client, join("--simulate-gpus", "24G")
    stubborn = """setsid sh -c 'trap "" TERM; echo $$; exec sleep 999' & sleep 999"""
    first = sh(client, stubborn, gpus=1, checkpoint_grace_s=0.5)
    grandchild = first_line(client, first)
    second = sh(client, f"kill -0 {grandchild} 2>&- || echo gone $CUDA_VISIBLE_DEVICES", gpus=1)
    client.cancel(first)
    assert output(client, second) == "gone 0\n"
    assert client.job(first).state == "cancelled"

    left = client.wait(sh(client, "sleep 999 & echo ok"))
    assert left.state == "completed"
    assert "left behind" in left.warning

    orphan = sh(client, "echo $$; sleep 999", gpus=1)
    pid = int(first_line(client, orphan))
    os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)
    job = client.wait(orphan)
    assert (job.state, job.termination_reason) == ("orphaned", "supervisor_killed")
    assert not is_alive(pid)


def test_six_shares_run_three_to_a_card(broker, join, tmp_path):
    client, _ = broker.client, join("--simulate-gpus", "24G,24G", "--cpus", "8")
    script = f"echo $CUDA_VISIBLE_DEVICES; {wait_for(tmp_path / 'never')}"
    jobs = [sh(client, script, vram_gb=7) for _ in range(6)]
    cards = [int(first_line(client, job)) for job in jobs]
    assert sorted(cards) == [0, 0, 0, 1, 1, 1]
    assert [[card] for card in cards] == [client.job(job).gpu_indices for job in jobs]


def test_a_preempted_job_resumes_from_its_checkpoint(broker, join):
    client, _ = broker.client, join()
    script = """cd "$GPUDECK_CHECKPOINT_DIR"; [ -e state ] && exec cat state
        trap 'echo saved > state; exit 1' TERM; echo up; sleep 999 & wait"""
    job = sh(client, script, preemptible=True)
    first_line(client, job)
    client.preempt(job)
    assert client.wait(job).state == "completed"
    assert first_line(client, job, attempt=1) == "saved"


def test_files_go_out_and_come_back(broker, join):
    client, _ = broker.client, join()
    job = sh(client, "tr a-z A-Z < in.txt > out.txt", files={"in.txt": "text"})
    assert client.wait(job).state == "completed"
    with tarfile.open(fileobj=io.BytesIO(b"".join(client.fetch(job)))) as tar:
        assert {each.name: tar.extractfile(each).read() for each in tar} == {"out.txt": b"TEXT"}

    faults = client.preflight(JobRequest(cmd=["no-such"], cwd="/no/such", vram_gb=9999))
    assert len(faults.validation.errors) == 3


def test_an_adopted_process_is_a_job_until_it_ends(broker, join, tmp_path):
    client, agent = broker.client, join("--simulate-gpus", "24G")
    with subprocess.Popen(["sh", "-c", wait_for(tmp_path / "go")]) as outside:
        try:
            job = client.adopt("box", outside.pid).id
            until(lambda: client.job(job).state == "running")
            agent.kill()
            agent.start()
            client.wait(sh(client, "true"))
            assert client.job(job).state == "running"
        finally:
            (tmp_path / "go").touch()
    assert client.wait(job).state == "completed"
