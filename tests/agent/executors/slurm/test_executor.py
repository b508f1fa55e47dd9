"""The executor against a real Slurm, without an agent or a broker."""

import os
import shutil
import signal
import time

import pytest

from gpudeck.home import Home
from gpudeck.models.agent import Claim, Probe
from gpudeck.models.worker import HostFacts
from gpudeck_agent.executors.base import Gone, NotStarted
from gpudeck_agent.executors.slurm.executor import SlurmExecutor
from gpudeck_agent.settings import SlurmSettings
from gpudeck_agent.supervisor.journal import request_signal
from gpudeck_slurm.install import write_commands
from tests.support.attempts import AttemptFixture
from tests.support.slurm import PARTITION
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm")]

LOGIN_NODE = HostFacts(version="1", arch="x86_64", os="linux", cpus=1, ram_gb=1)
ONE_CARD = Claim(gpus=1, cpus=1)


@pytest.fixture
def open_executor(tmp_path):
    opened = []

    def open_executor(**settings):
        usual = {"poll_s": 0.5, "gpu_types": {"small": 16, "large": 80}}
        home = Home.at(tmp_path / "50% 'full'")
        opened.append(SlurmExecutor(PARTITION, SlurmSettings(**usual | settings), home, "cluster"))
        return opened[-1]

    yield open_executor
    for executor in opened:
        executor.close()


@pytest.fixture
def executor(open_executor):
    return open_executor()


@pytest.fixture
def spy(tmp_path, monkeypatch):
    """Runs shell code around the real command, which is "$@"."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def spy(program, code):
        script = f'#!/bin/sh\nset -- {shutil.which(program)} "$@"\n{code}\n'
        (tmp_path / program).write_text(script)
        (tmp_path / program).chmod(0o755)

    return spy


def start(executor, cmd, **options):
    job = AttemptFixture(executor.root, cmd, **options)
    assert executor.find(job.folder) == NotStarted()
    executor.start(job.folder, job.assignment, job.plan)
    return job


def stop(executor, job):
    job.folder.request_stop()
    executor.stop(job.folder)


def until_waiting(executor, job, words):
    return until(lambda: words in (found := executor.find(job.folder)).wait_reason and found)


def until_gone(executor, job):
    return until(lambda: isinstance(found := executor.find(job.folder), Gone) and found, timeout=60)


def test_the_partition_is_the_worker(executor):
    facts = executor.describe(LOGIN_NODE)
    part = facts.partition
    assert (facts.cpus, facts.ram_gb, facts.warnings) == (8, 8, [])
    assert (part.name, part.gpus_per_node, part.vram_gb, part.max_wall_s) == ("main", 4, 80, 7200)


def test_gpudecks_own_slurm_commands_are_passed_over(open_executor, tmp_path, monkeypatch):
    write_commands(tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    job = start(open_executor(), "echo $SLURM_CLUSTER_NAME")
    job.until_logged("test\n")


def test_a_job_has_the_submitters_settings_and_takes_signals_but_no_new_time_limit(executor):
    script = "trap 'exit 7' USR1; echo $(umask) $(ulimit -n); while :; do sleep 0.1; done"
    job = start(executor, script, umask=0o027, rlimits={"NOFILE": 77})
    job.until_logged("0027 77\n")
    request_signal(job.folder.path, "1", "USR1")
    end = job.end()
    assert (end.exit_code, end.accepts, end.signal_results) == (7, ["signal"], {"1": None})


def test_a_job_gets_what_it_claims_and_its_true_exit_code_comes_back(slurm, executor):
    claim = Claim(gpus=2, vram_gb=40, cpus=3, ram_gb=1.5)
    env = {"FOO": "a,b c", "CUDA_VISIBLE_DEVICES": ""}
    script = 'echo "$FOO $CUDA_VISIBLE_DEVICES $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE"; exit 42'
    job = start(executor, script, claim=claim, env=env, max_wall_s=600)
    assert (job.end().exit_code, job.log) == (42, "a,b c 2,3 3 1536\n")
    assert slurm.jobs("%l") == ["12:00"]
    assert executor.explain(job.folder) is None


def test_a_pending_job_has_slurms_reason_and_estimate_and_can_be_cancelled(slurm, executor):
    slurm.fill(minutes=30)
    job = start(executor, "echo started", claim=ONE_CARD)
    until_waiting(executor, job, "Resources")
    assert 1500 < until(lambda: executor.find(job.folder).start_in_s) <= 1860
    stop(executor, job)
    assert until_gone(executor, job).reason == "cancelled"
    assert (sorted(slurm.jobs("%T")), job.log) == (["CANCELLED", "RUNNING"], "")


def test_a_stop_gives_a_running_job_one_term_and_its_grace(executor):
    script = "trap 'echo term; sleep 2; echo saved; exit 3' TERM; echo ready; sleep 170 & wait"
    job = start(executor, script)
    job.until_logged("ready")
    stop(executor, job)
    assert (job.end().stopped, job.end().exit_code) == (True, 3)
    assert job.log == "ready\nterm\nsaved\n"


def test_a_restart_finds_the_job_and_does_not_submit_it_again(slurm, open_executor):
    other = slurm.fill()
    first = open_executor()
    job = start(first, "echo once", claim=ONE_CARD)
    until_waiting(first, job, "Slurm job")
    first.close()
    until_waiting(open_executor(), job, "Resources")
    slurm.run("scancel", other)
    assert (job.end().exit_code, job.log, len(slurm.jobs())) == (0, "once\n", 2)


def test_a_job_whose_sbatch_output_was_lost_is_found_by_name(slurm, executor, spy):
    slurm.fill()
    spy("sbatch", '"$@" > /dev/null; echo "sbatch: error: Socket timed out on send" >&2; exit 1')
    job = start(executor, "true", claim=ONE_CARD)
    until_waiting(executor, job, "Resources")
    stop(executor, job)
    until_gone(executor, job)
    assert sorted(slurm.jobs("%T")) == ["CANCELLED", "RUNNING"]


def test_an_unanswered_submit_that_never_arrived_is_lost_not_repeated(executor, spy, tmp_path):
    spy("sbatch", f'echo >> {tmp_path}/calls; echo "Socket timed out on send" >&2; exit 1')
    gone = until_gone(executor, start(executor, "true"))
    assert (gone.reason, (tmp_path / "calls").read_text()) == ("attempt_lost", "\n")


def test_jobs_wait_out_a_controller_that_is_down(slurm, open_executor):
    executor = open_executor(poll_s=3)
    slurm.stop("slurmctld")
    job = start(executor, "echo once", claim=ONE_CARD)
    until_waiting(executor, job, "cannot accept the job yet")
    slurm.start_controller()
    assert (job.end().exit_code, job.log) == (0, "once\n")
    assert len(slurm.jobs(states="pending,running,completing,completed")) == 1


def test_a_silent_controller_is_a_warning_and_a_running_job_still_ends(slurm, executor):
    job = start(executor, "echo ready; until test -e go; do sleep 0.2; done; exit 6")
    job.until_logged("ready")
    slurm.stop("slurmctld")
    assert "does not answer" in until(lambda: executor.describe(LOGIN_NODE).warnings, 60)[0]
    assert not isinstance(executor.find(job.folder), Gone)
    (job.cwd / "go").touch()
    assert job.end().exit_code == 6
    until(lambda: not executor.describe(LOGIN_NODE).warnings, 60)


def test_one_squeue_serves_all_jobs_and_is_rate_limited(slurm, open_executor, spy, tmp_path):
    slurm.fill()
    spy("squeue", f'echo >> {tmp_path}/calls; exec "$@"')
    began_at, executor = time.monotonic(), open_executor(poll_s=2)
    jobs = [start(executor, "true", claim=ONE_CARD) for _ in range(12)]
    until(lambda: all(": " in executor.find(job.folder).wait_reason for job in jobs))
    assert len((tmp_path / "calls").read_text()) <= 1 + (time.monotonic() - began_at) / 2


def test_a_refusal_is_in_slurms_words_before_and_after_the_submit(slurm, executor):
    claim = Claim(gpus=5)
    assert "node configuration" in executor.probe(Probe(id="1", claim=claim)).refusal
    assert "node configuration" in until_gone(executor, start(executor, "true", claim=claim)).detail
    assert slurm.jobs(states="pending,running") == []


def test_a_job_that_found_no_node_at_first_is_submitted_again(slurm, executor, spy, tmp_path):
    slurm.fill()
    spy("sbatch", f'mkdir {tmp_path}/once 2>/dev/null || exec "$@"; exec "$@" --gres=gpu:5')
    until_waiting(executor, start(executor, "true", claim=ONE_CARD), "Resources")
    assert sorted(slurm.jobs("%T")) == ["FAILED", "PENDING", "RUNNING"]


def test_a_probe_has_slurms_start_estimate_and_submits_nothing(slurm, executor):
    slurm.fill(minutes=30)
    answer = executor.probe(Probe(id="1", claim=ONE_CARD))
    assert answer.refusal is None
    assert 1500 < answer.start_in_s <= 1860
    assert len(slurm.jobs()) == 1


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["scancel"], "attempt_lost"),
        (["scontrol", "update", "EndTime=now+2", "job"], "wall_timeout"),
    ],
)
def test_an_end_that_slurm_caused_is_named(slurm, executor, command, reason):
    job = start(executor, "echo ready; sleep 170")
    job.until_logged("ready")
    slurm.run(*command, *slurm.jobs())
    assert job.end().exit_code == 143
    assert executor.explain(job.folder).reason == reason


def test_a_killed_supervisor_is_named(executor):
    job = start(executor, "echo ready; while [ -e /proc/$PPID ]; do sleep 1; done")
    job.until_logged("ready")
    os.kill(job.folder.status().supervisor, signal.SIGKILL)
    assert until_gone(executor, job).reason == "supervisor_killed"


def test_a_python_that_the_nodes_lack_is_named(open_executor, tmp_path):
    executor = open_executor(python=f"{tmp_path}/no-python")
    job = start(executor, "true")
    gone = until_gone(executor, job)
    assert gone.reason == "start_failed"
    assert "no-python: not found" in gone.detail


@pytest.mark.parametrize(("default_cpus", "cpus"), [(True, "8"), (False, "1")])
def test_a_job_that_names_no_cpus_gets_the_sites_number_per_gpu(
    slurm, executor, default_cpus, cpus
):
    job = AttemptFixture(executor.root, "echo $SLURM_CPUS_ON_NODE", claim=Claim(gpus=4, cpus=1))
    job.assignment.default_cpus = default_cpus
    executor.start(job.folder, job.assignment, job.plan)
    assert (job.end().exit_code, job.log) == (0, f"{cpus}\n")


def test_a_job_runs_when_a_limit_allows_its_own_time_but_not_the_grace_too(slurm, executor):
    # A QOS needs slurmdbd. A partition's limit that the agent has not read holds a job alike.
    slurm.run("scontrol", "update", f"PartitionName={PARTITION}", "MaxTime=10")
    try:
        job = start(executor, "true", max_wall_s=600)
        assert (job.end().exit_code, slurm.jobs("%l")) == (0, ["10:00"])
    finally:
        slurm.run("scontrol", "update", f"PartitionName={PARTITION}", "MaxTime=120")


def test_a_qos_that_denies_the_grace_time_is_asked_again_without_it(slurm, executor, spy):
    refuse = "echo 'sbatch: error: QOSMaxWallDurationPerJobLimit' >&2; exit 1"
    spy("sbatch", f'case "$*" in *--time=10*) exec "$@" ;; esac; {refuse}')
    assert executor.probe(Probe(id="1", claim=ONE_CARD, max_wall_s=600)).refusal is None
    assert start(executor, "true", max_wall_s=600).end().exit_code == 0
    assert slurm.jobs("%l") == ["10:00"]
    assert "QOSMaxWall" in until_gone(executor, start(executor, "true", max_wall_s=1200)).detail


@pytest.mark.parametrize("state", ["DRAIN", "DOWN"])
def test_a_job_is_not_refused_while_the_nodes_that_fit_it_are_out(slurm, executor, state):
    slurm.run("scontrol", "update", "NodeName=node", f"State={state}", "Reason=test")
    try:
        assert executor.probe(Probe(id="1", claim=ONE_CARD)).refusal is None
        assert "node configuration" in executor.probe(Probe(id="2", claim=Claim(gpus=5))).refusal
        job = start(executor, "true", claim=ONE_CARD)
        until_waiting(executor, job, "Slurm job")
    finally:
        slurm.run("scontrol", "update", "NodeName=node", "State=RESUME")
    assert job.end().exit_code == 0
