"""A job starts with the umask, limits and niceness of the shell that submitted it."""

import os
import resource

import psutil
import pytest


@pytest.mark.parametrize(("umask", "mode"), [(0o077, 0o600), (0o002, 0o664)])
def test_files_get_the_submitters_umask(shared_broker, tmp_path, umask, mode):
    shared_broker.end(shared_broker.sh("touch made", cwd=str(tmp_path), stdout="out", umask=umask))
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("made", "out")] == [mode, mode]


def test_the_settings_reach_the_job_but_not_its_supervisor_or_the_next_job(shared_broker):
    show = "echo $(umask) $(ulimit -n) $(nice)"
    usual, nice = shared_broker.output(shared_broker.sh(show)), min(19, os.nice(0) + 5)
    key = shared_broker.sh(f"{show}; sleep 999", umask=0o027, rlimits={"NOFILE": 77}, nice=nice)
    assert shared_broker.line(key) == f"0027 77 {nice}"
    supervisor = psutil.Process(shared_broker.started(key)).parent()
    assert supervisor.nice() == os.nice(0)
    assert supervisor.rlimit(resource.RLIMIT_NOFILE) == resource.getrlimit(resource.RLIMIT_NOFILE)
    shared_broker.stop(key), shared_broker.end(key)
    assert shared_broker.output(shared_broker.sh(show)) == usual


@pytest.mark.parametrize("soft", [-1, 2**40, 2**80])
def test_settings_that_the_host_cannot_give_do_not_fail_the_job(shared_broker, soft):
    rlimits = {"NOFILE": soft, "OF_ANOTHER_SYSTEM": 1}
    key = shared_broker.sh("echo $(ulimit -n) $(nice)", rlimits=rlimits, nice=-20)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    assert shared_broker.output(key) == f"{hard} {os.nice(0)}\n"


def test_torchrun_is_given_the_jobs_port_and_grace_time(shared_broker):
    show = "echo $MASTER_PORT $PET_MASTER_PORT $TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    port, torchruns, timeout = shared_broker.output(shared_broker.sh(show, grace_s=119.5)).split()
    assert (torchruns, timeout) == (port, "120")
    assert (
        shared_broker.output(shared_broker.sh(show, env={"MASTER_PORT": "1234"})) == "1234 1234 5\n"
    )
    own = {"MASTER_PORT": "1", "PET_MASTER_PORT": "2", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3"}
    assert shared_broker.output(shared_broker.sh(show, env=own)) == "1 2 3\n"
