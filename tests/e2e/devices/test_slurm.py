"""A broker and an agent in front of a real Slurm."""

import pytest

from gpudeck import JobRequest
from tests.support.postgres import PostgresServer
from tests.support.slurm import PARTITION
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm")]

CONFIG = """\
[agent.slurm]
poll_s = 1
max_pending = 2
gpu_types = { small = "16G", large = "80G" }
"""


def start_cluster(fleet):
    return fleet.start_agent("cluster", "--slurm", PARTITION, config=CONFIG)


def pinned(script, **asked):
    return JobRequest(cmd=["sh", "-c", script], host_pin="cluster", **asked)


def log(fleet, job_id):
    return b"".join(fleet.client.follow(job_id)).decode()


@pytest.fixture
def postgres(slurm):
    """One of its own, since the shared one is outside Slurm's network."""
    server = PostgresServer()
    server.start()
    yield server
    server.remove()


def test_logs_progress_retries_dependencies_and_cancel_work_as_anywhere(fleet):
    start_cluster(fleet)
    client = fleet.client
    [worker] = client.workers()
    assert (worker.kind, worker.cpus, worker.gpus) == ("slurm", 8, [])

    script = 'cat note; echo "$GPUDECK_ATTEMPT:$CUDA_VISIBLE_DEVICES"; test $GPUDECK_ATTEMPT = 1'
    flaky = client.submit(pinned(script, vram_gb=40, max_retries=1, files={"note": "staged "})).id
    child = client.submit(pinned('echo "[$CUDA_VISIBLE_DEVICES]"; exit 9', depends_on=[flaky])).id
    bar = r'for n in 1 2 3 4; do echo "epoch $n/10"; sleep 0.3; done; sleep 170'
    endless = client.submit(pinned(bar)).id

    assert (client.wait(child).exit_code, log(fleet, child)) == (9, "[]\n")
    assert [attempt.exit_code for attempt in client.attempts(flaky)] == [1, 0]
    assert client.output(flaky).tail == "staged 1:2\n"
    until(lambda: client.job(endless).progress)
    client.cancel(endless)
    assert (client.wait(endless).state, client.job(endless).exit_code) == ("cancelled", 143)


def test_the_queue_shows_slurms_wait_and_keeps_the_rest_in_the_broker(fleet, slurm):
    other = slurm.fill(minutes=30)
    agent, client = start_cluster(fleet), fleet.client
    answer = client.preflight(pinned("true", gpus=1))
    assert (answer.ok, answer.would_use_worker) == (True, "cluster")
    assert 1500 < answer.eta_start_p50_s <= 1860

    ids = client.submit_array(pinned("echo {i}", gpus=1, count=5)).job_ids
    until(lambda: "Resources" in (client.job(ids[0]).wait_reason or ""))
    until(lambda: 1500 < (client.job(ids[0]).eta_start_p50_s or 0) <= 1860)
    assert [client.job(job_id).state for job_id in ids] == ["assigned"] * 2 + ["queued"] * 3
    assert "pending in Slurm" in client.job(ids[4]).wait_reason

    agent.restart()
    client.cancel(ids[1])
    assert client.wait(ids.pop(1)).state == "cancelled"
    slurm.run("scancel", other)
    assert [log(fleet, job_id) for job_id in ids] == ["0\n", "2\n", "3\n", "4\n"]
    names = slurm.jobs("%j")
    assert len(names) == len(set(names)) == 6


def test_a_job_that_saves_and_exits_with_0_is_still_told_why_slurm_ended_it(fleet, slurm):
    start_cluster(fleet)
    script = """trap 'trap "" TERM; sleep 2; sleep 1; exit 0' TERM; echo up; sleep 170 & wait"""
    job_id = fleet.client.submit(pinned(script)).id
    until(lambda: fleet.client.output(job_id).tail)
    slurm.run("scancel", *slurm.jobs())
    job = fleet.client.wait(job_id)
    assert (job.exit_code, job.termination_reason) == (0, "attempt_lost")


def test_slurms_refusal_is_told_before_the_submit(fleet):
    fleet.start_agent("cluster", "--slurm", PARTITION, config=CONFIG + 'sbatch_args = ["-C", "x"]')
    answer = fleet.client.preflight(pinned("true"))
    assert not answer.ok
    assert "Invalid feature specification" in str(answer.validation.errors)


def test_only_a_job_that_allows_it_spills_over(fleet):
    start_cluster(fleet)
    fleet.start_agent("home", "--cpus", 1)
    client = fleet.client
    client.submit(JobRequest(cmd=["sleep", "170"], max_wall_s=7200))
    spills = client.submit(JobRequest(cmd=["true"], spill_after_s=600))
    stays = client.submit(JobRequest(cmd=["true"])).id
    spills = client.wait(spills.id, timeout_s=90)
    assert (spills.state, spills.worker, client.job(stays).state) == (
        "completed",
        "cluster",
        "queued",
    )


def test_a_sweep_across_a_host_and_slurm_outlives_the_leader(postgres, fleet, tmp_path):
    words = ["--db", postgres.new_database(), "--data-dir", tmp_path / "data"]
    leader = fleet.start_broker(*words)
    until(leader.is_ready)
    standby = fleet.start_broker(*words)
    start_cluster(fleet)
    fleet.start_agent("home", "--simulate-gpus", "24G,24G")
    client, starts = fleet.client, tmp_path / "starts"

    script = (
        "echo {code} >> starts; seq 20000; until test -e go; do sleep 0.2; done;"
        "seq 20001 40000; exit {code}"
    )
    codes = [str(code) for code in range(16)]
    sweep = JobRequest(
        cmd=["sh", "-c", script],
        cwd=str(tmp_path),
        gpus=1,
        sweep=[{"key": "code", "values": codes}],
        success_codes=list(range(12)),
        spill_after_s=0,
    )
    array = client.submit_array(sweep)
    until(lambda: client.array(array.array_id).states.get("running") == 6, 90)
    leader.kill()
    (tmp_path / "go").touch()
    until(standby.is_ready)

    jobs = [client.wait(job_id) for job_id in array.job_ids]
    assert [job.exit_code for job in jobs] == list(range(16))
    assert [job.state for job in jobs] == ["completed"] * 12 + ["failed"] * 4
    assert {job.worker for job in jobs} == {"home", "cluster"}
    whole = "".join(f"{number}\n" for number in range(1, 40001))
    assert [job.id for job in jobs if log(fleet, job.id) != whole] == []
    assert sorted(starts.read_text().split()) == sorted(codes)
