"""What a child that has given up root keeps, and what root believes of other processes."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpudeck.models.agent import Assignment, Claim
from gpudeck_agent.attempt_folder import start_records
from gpudeck_agent.deleted_attempts import replace_deleted_folders
from gpudeck_agent.output_follower import _FollowedFile
from gpudeck_agent.owners import AccountOwner
from gpudeck_agent.supervisor.container_processes import SCRIPT_NAME, ContainerProcesses
from gpudeck_agent.supervisor.privileges import NOBODY, call_as
from gpudeck_agent.supervisor.system import SUPERVISOR_NAME
from tests.support.services import unavailable
from tests.support.waiting import until

# pytest's own threads take no lock that the children need.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def _needs_root():
    if sys.platform != "linux" or os.geteuid() != 0:
        unavailable("needs root on Linux")


def test_a_child_has_only_the_accounts_ids_and_its_memory_is_closed():
    def describe():
        lines = Path("/proc/self/status").read_text().splitlines()
        status = dict(line.split(":\t", 1) for line in lines)
        return status, os.stat("/proc/self/mem").st_uid, dict(os.environ)

    account = NOBODY._replace(groups=[4242])
    status, owner_of_memory, env = call_as(account, describe)
    assert status["Uid"].split() == status["Gid"].split() == [str(NOBODY.uid)] * 4
    assert status["Groups"].split() == ["4242"]
    assert {int(status[name], 16) for name in ("CapPrm", "CapEff", "CapAmb")} == {0}
    assert (owner_of_memory, env) == (0, account.login_env())


def test_another_accounts_process_does_not_pass_for_a_jobs_container(tmp_path):
    stop_file = str(tmp_path / "stop")
    command = ["sh", "-c", "(sleep 60; :) & sleep 60; :", SCRIPT_NAME, stop_file]
    with subprocess.Popen(command, user=NOBODY.uid, cwd="/", start_new_session=True) as script:
        try:
            until(lambda: ContainerProcesses(stop_file, NOBODY).processes())
            assert ContainerProcesses(stop_file, NOBODY._replace(uid=4242)).processes() == []
        finally:
            os.killpg(script.pid, signal.SIGKILL)


def test_output_to_a_device_does_not_cost_a_fork_at_each_turn():
    class CountingOwner(AccountOwner):
        forks = 0

        def call(self, work):
            self.forks += 1
            return super().call(work)

    owner = CountingOwner(NOBODY)
    assignment = Assignment(
        key="1.0.a", job_id=1, attempt=0, job_key="1", cmd=["a"], claim=Claim(), log_cap_bytes=1
    )
    file = _FollowedFile(owner, os.devnull, assignment)
    for _ in range(100):
        file.advance(1)
    assert 0 < owner.forks < 10


@pytest.mark.parametrize(("uid", "is_believed"), [(0, True), (NOBODY.uid, False)])
def test_a_deleted_status_file_counts_only_if_it_is_the_agents_own(tmp_path, uid, is_believed):
    parent = tmp_path / "attempts"
    status = parent / "1.0.a" / "status"
    status.parent.mkdir(parents=True)
    os.mkdir(start_records(parent))
    status.touch(0o600)
    os.chown(status, uid, -1)
    (tmp_path / SUPERVISOR_NAME).symlink_to("/bin/sh")
    command = [tmp_path / SUPERVISOR_NAME, "-c", "read line"]
    with status.open("ab") as file, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file):
        shutil.rmtree(status.parent)
        replace_deleted_folders(parent)
    assert status.parent.exists() is is_believed
