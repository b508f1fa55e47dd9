"""A real supervisor runs each plan in a real container."""

import os
import subprocess
import sys
from threading import Event

import psutil
import pytest

from gpudeck.models.agent import Claim
from gpudeck_agent.executors.base import StartFailed
from gpudeck_agent.executors.containers import HostContainers
from gpudeck_agent.executors.slurm.executor import write_bundle
from gpudeck_agent.settings import ContainerSettings
from gpudeck_agent.supervisor.journal import request_signal
from tests.support.attempts import AttemptFixture
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def containers(engine):
    return HostContainers(ContainerSettings(**{f"{engine.name}_args": engine.args}))


@pytest.fixture
def start(engine, containers, tmp_path):
    write_bundle(tmp_path / "supervisor.pyz")
    started = []

    def start(cmd, image=engine.image, **options):
        attempt = AttemptFixture(tmp_path, cmd, image=image, **options)
        containers.prepare(attempt.assignment, Event())
        attempt.folder.write_plan(containers.wrap(attempt.assignment, attempt.plan))
        command = [sys.executable, "-I", "-S", tmp_path / "supervisor.pyz", attempt.folder.path]
        attempt.supervisor = subprocess.Popen(command)
        started.append(attempt)
        return attempt

    yield start
    for attempt in started:
        attempt.folder.request_stop()
        attempt.supervisor.wait(90)
    assert engine.containers() == []


def test_a_job_has_the_images_programs_and_its_own_folder_variables_and_exit_code(start):
    value = "a b,$(id) 'c'\n\"d\""
    script = (
        'cat /etc/image; printf %s "$FOO" > foo; echo "$PATH" > path; echo $MASTER_PORT > port;'
        'echo "$CUDA_VISIBLE_DEVICES" > cards; touch "$TMPDIR/x" && echo oops >&2; exit 7'
    )
    job = start(script, env={"FOO": value, "PATH": "/my/venv/bin", "CUDA_VISIBLE_DEVICES": "1"})
    assert job.end().exit_code == 7
    assert sorted(job.log.splitlines()) == ["made of BusyBox", "oops"]
    written = {path.name: path.read_text() for path in job.cwd.iterdir()}
    assert (written["foo"], written["cards"]) == (value, "1\n")
    assert "venv" not in written["path"]
    assert int(written["port"]) > 1024


def test_arguments_arrive_as_typed(start):
    job = start(["printf", "%s|", "a b", "$HOME", "", "--rm"])
    assert (job.end().exit_code, job.log) == (0, "a b|$HOME||--rm|")


def test_shared_memory_has_room_for_a_data_loader(start):
    job = start("df -k /dev/shm | tail -n 1")
    assert job.end().exit_code == 0
    assert int(job.log.split()[1]) >= min(psutil.disk_usage("/dev/shm").total // 1024, 2**18)


def test_standard_input_and_output_may_be_files(start, tmp_path):
    (tmp_path / "in").write_text("quiet\n")
    job = start(["tr", "a-z", "A-Z"], stdin=f"{tmp_path}/in", stdout=f"{tmp_path}/out")
    assert job.end().exit_code == 0
    assert (tmp_path / "out").read_text() == "QUIET\n"


def test_a_stop_gives_every_process_its_term_and_the_time_to_save(start):
    child = "trap 'sleep 1; echo child saved; exit' TERM; echo ready; while :; do sleep 0.1; done"
    job = start(f'trap "exit 5" TERM; setsid sh -c "{child}" & wait')
    job.until_logged("ready")
    job.folder.request_stop()
    end = job.end()
    assert (end.stopped, end.exit_code) == (True, 5)
    assert "child saved" in job.log


def test_signals_reach_the_trainer_and_spare_its_script_and_pipeline(start):
    traps = "trap 'echo usr1' USR1; trap 'sleep 1; echo saved; exit' TERM"
    job = start(f'sh -c "{traps}; echo ready; while :; do sleep 0.1; done" | cat; echo next')
    job.until_logged("ready")
    request_signal(job.folder.path, "1", "USR1")
    job.until_logged("usr1")
    job.folder.request_stop()
    assert job.end().signal_results == {"1": None}
    assert job.log.replace("Terminated\n", "") == "ready\nusr1\nsaved\n"


def test_a_job_has_the_submitters_settings_and_torchruns_port(start):
    script = "echo $(umask) $(ulimit -n) $(ulimit -s) $((MASTER_PORT - PET_MASTER_PORT))"
    rlimits = {"NOFILE": 77, "STACK": 2**22, "RTPRIO": 0}
    nice = min(19, os.nice(0) + 5)
    job = start(
        f"{script}; cut -d ' ' -f 19 /proc/self/stat", umask=0o027, rlimits=rlimits, nice=nice
    )
    assert (job.end().exit_code, job.log) == (0, f"0027 77 4096 0\n{nice}\n")


def test_a_job_that_ignores_term_is_killed_at_its_limit(start, containers):
    job = start("trap '' TERM; echo ready; sleep 170", idle_timeout_s=6, grace_s=1)
    job.until_logged("ready")
    roots = map(psutil.Process, [job.supervisor.pid, *containers.pids(job.assignment)])
    tree = [child for root in roots for child in root.children(recursive=True)]
    assert (job.end().reason, job.end().exit_code) == ("idle_timeout", 137)
    until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in tree))


def test_a_leftover_does_not_hold_the_job_open(start):
    job = start("sleep 170 & echo ok", grace_s=170)
    assert (job.end().exit_code, job.log) == (0, "ok\n")


def test_the_containers_processes_can_be_found_from_the_host(start, containers):
    job = start("echo ready; exec sleep 169")
    job.until_logged("ready")
    roots = map(psutil.Process, containers.pids(job.assignment) or [job.folder.status().pid])
    tree = [child for root in roots for child in root.children(recursive=True)]
    until(lambda: any(p.is_running() and p.cmdline() == ["sleep", "169"] for p in tree))


def test_a_folder_may_have_commas_colons_and_quotes_in_its_name(start):
    job = start(["pwd"], folder='a "b",c:d=')
    assert (job.end().exit_code, job.log) == (0, f"{job.cwd}\n")


def test_a_missing_image_or_program_is_named_before_the_job_starts(start, engine):
    with pytest.raises(StartFailed, match="missing"):
        start("true", image=engine.missing_image)
    with pytest.raises(StartFailed, match="'python' was not found in the image") as failure:
        start(["python", "train.py"])
    assert failure.value.reason == "program_missing"


def test_memory_is_limited_or_the_worker_says_that_it_is_not(start, containers):
    job = start("dd if=/dev/zero of=/dev/null bs=200M count=1", claim=Claim(ram_gb=0.05))
    admitted = any("memory" in note for note in containers.notes())
    assert job.end().exit_code == (0 if admitted else 137)


@pytest.mark.parametrize("engine", ["podman"], indirect=True)
def test_podman_without_a_cdi_file_is_found_out_by_the_trial(start, containers):
    with pytest.raises(StartFailed, match=r"podman cannot give a container its GPUs: .*CDI"):
        start("true", claim=Claim(gpus=1, cards=["GPU-aa"], gpu_indices=[0]))
    assert start("true").end().exit_code == 0
