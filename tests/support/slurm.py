"""A throwaway one-node Slurm with four pretend GPUs, in a network namespace of its own.

The `slurm` fixture moves the test into that namespace, and with it every thread and process that
the test starts afterwards. Ask for it before any fixture that starts a broker.
"""

import os
import subprocess
from contextlib import ExitStack

import pytest
from harness.slurm import PrivateSlurm, SlurmUnavailable

from tests.support.services import unavailable
from tests.support.waiting import until

PARTITION = "main"
FIRST_JOB_ID = 701
_ACCOUNTING_PROGRAMS = ("slurmdbd", "mariadbd")

_NODE = "CPUs=8 RealMemory=8192 Gres=gpu:small:2,gpu:large:2"
_CONF = f"""\
FirstJobId={FIRST_JOB_ID}
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
MessageTimeout=5
GresTypes=gpu
PartitionName={PARTITION} Nodes=node Default=YES MaxTime=2:00:00 DefCpuPerGPU=2
"""
_ACCOUNTING_CONF = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={folder}/munge.socket
AccountingStorageTRES=gres/gpu
AccountingStoreFlags=job_comment
"""
_SLURMDBD_CONF = """\
AuthInfo=socket={folder}/munge.socket
DbdHost=localhost
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
"""


class Slurm(PrivateSlurm):
    def __init__(self, has_accounting):
        self.has_accounting = has_accounting
        if has_accounting:
            super().__init__(_NODE, _CONF + _ACCOUNTING_CONF, more_programs=_ACCOUNTING_PROGRAMS)
        else:
            super().__init__(_NODE, _CONF)

    def jobs(self, fields="%i", states="all"):
        """A line for each of this test's jobs."""
        listed = self.run("squeue", "--noheader", f"--states={states}", f"--format=%i {fields}")
        rows = (line.split(" ", 1) for line in listed.splitlines())
        return [text for number, text in rows if int(number) > self._last_before]

    def fill(self, minutes=30):
        """Takes every GPU, as another user would; the answer is that job's id."""
        options = ["--parsable", "--gres=gpu:4", f"--time={minutes}", "--output=/dev/null"]
        number = self.run("sbatch", *options, "--wrap=sleep 170")
        until(lambda: number in self.jobs(states="running"))
        return number

    def begin_test(self):
        self._last_before = 0
        self._last_before = max(map(int, self.jobs()), default=0)

    def end_test(self):
        if "slurmctld" not in self.daemons:
            self.start_controller()
        self.run("scancel", f"--partition={PARTITION}")
        until(lambda: not self.jobs(states="pending,running,completing"), timeout=60)
        # A restarted controller knows of no GPUs until the node has reported again.
        trial, env = ["sbatch", "--test-only", "--gres=gpu:4", "--wrap=true"], os.environ | self.env
        until(lambda: subprocess.run(trial, env=env, capture_output=True).returncode == 0, 120)

    def _start_slurm(self):
        if self.has_accounting:
            self._start_accounting()
        super()._start_slurm()

    def _start_accounting(self):
        """Start what sacct reads from: slurmdbd, on a database with no accounts or passwords."""
        data, socket_file = self.folder / "mariadb", self.folder / "mariadb.socket"
        data.mkdir()
        options = [
            "--no-defaults",
            "--user=root",
            "--skip-grant-tables",
            "--bind-address=127.0.0.1",
        ]
        options += ["--innodb-flush-log-at-trx-commit=0", "--innodb-log-file-size=8M"]
        self._launch("mariadbd", *options, f"--datadir={data}", f"--socket={socket_file}")
        until(lambda: "ready for connections" in (self.folder / "mariadbd.log").read_text(), 60)
        conf = self.folder / "slurmdbd.conf"
        conf.write_text(_SLURMDBD_CONF.format(folder=self.folder))
        conf.chmod(0o600)
        self._launch("slurmdbd", "-D")
        until(lambda: self.run("sacctmgr", "list", "cluster"), 60)

    def _write_files(self):
        super()._write_files()
        folder = self.folder
        for number in range(4):
            (folder / f"gpu{number}").symlink_to("/dev/null")
        (folder / "gres.conf").write_text(
            f"Name=gpu Type=small File={folder}/gpu[0-1]\n"
            f"Name=gpu Type=large File={folder}/gpu[2-3]\n"
        )


@pytest.fixture(scope="module")
def slurm_daemons(request):
    """A test module that needs sacct sets `SLURM_ACCOUNTING = True`."""
    has_accounting = getattr(request.module, "SLURM_ACCOUNTING", False)
    with ExitStack() as stack:
        try:
            cluster = stack.enter_context(Slurm(has_accounting))
        except SlurmUnavailable as cause:
            unavailable(str(cause))
        yield cluster


@pytest.fixture
def slurm(slurm_daemons, monkeypatch):
    cluster = slurm_daemons
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    with cluster.network():
        cluster.begin_test()
        yield cluster
        cluster.end_test()
