"""Measures a private one-node Slurm, through its commands."""

import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
from harness.slurm import PrivateSlurm, SlurmUnavailable
from harness.waiting import until

from peer_benchmarks.measurements import JOBS, REQUESTS, SLOTS, idle_cost, median_ms
from peer_benchmarks.results import Figures

_QUEUED = 10_000
_STARTS = 9
_THROUGHPUT_LIMIT_S = 60

# The first group follows Slurm's High Throughput Computing Administration Guide. The guide's
# example of SchedulerParameters is for large clusters, and would leave four slots idle for 20 s at
# a time. So the scheduler runs without delay instead. With an epilog, it also runs whenever a job
# ends, and not only once a second.
_CONF = """\
SchedulerType=sched/builtin
PriorityType=priority/basic
AccountingStorageType=accounting_storage/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/none
MinJobAge=2
MaxJobCount=50000
SlurmctldDebug=error
SlurmdDebug=error

SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
Epilog=/bin/true

MaxArraySize=10001
SelectTypeParameters=CR_CPU
PartitionName=main Nodes=node Default=YES
"""
_MUNGE_THREADS = 10


def measure(folder: Path) -> Figures:
    """Take the measurements that apply to Slurm, or none if it cannot run on this machine."""
    try:
        slurm = PrivateSlurm(f"CPUs={SLOTS}", _CONF, munge_threads=_MUNGE_THREADS)
        with slurm, slurm.network():
            try:
                figures = idle_cost(psutil.Process(slurm.daemons["slurmd"].pid))
                figures["list"] = median_ms(partial(slurm.run, "squeue", check=True), 9)
                figures |= _start(slurm, folder) | _throughput(slurm, folder)
                return figures | _deep_queue(slurm)
            finally:
                _cancel_all(slurm)
    except SlurmUnavailable as cause:
        print(f"Slurm is skipped: {cause}.", file=sys.stderr)
        return {}


def _start(slurm: PrivateSlurm, folder: Path) -> Figures:
    """Measure the time from a submit until the job's shell has opened a pipe.

    Slurm starts new batch jobs once a second, so the submits are spread evenly over that second.
    """
    os.mkfifo(pipe := folder / "started")

    def start_ms(command: list[str], pause_s: float) -> float:
        time.sleep(pause_s)
        began = time.perf_counter()
        with subprocess.Popen(command, env=os.environ | slurm.env, stdout=subprocess.DEVNULL):
            pipe.read_bytes()
            return (time.perf_counter() - began) * 1000

    sbatch = ["sbatch", "--output=/dev/null", f"--wrap=echo > {pipe}"]
    srun = ["srun", "sh", "-c", f"echo > {pipe}"]
    by_sbatch = [start_ms(sbatch, (n + 0.5) / _STARTS) for n in range(_STARTS)]
    by_srun = [start_ms(srun, 0.3) for _ in range(_STARTS)]
    return {"start": statistics.median(by_sbatch), "srun start": statistics.median(by_srun)}


def _throughput(slurm: PrivateSlurm, folder: Path) -> Figures:
    """Measure an array of jobs that do nothing, until the last has started.

    Each job's start makes its output file. An array that is not done within the limit is cancelled,
    and its time is scaled up from the jobs that have started.
    """
    until(lambda: _is_empty(slurm))
    began = time.time()
    slurm.run("sbatch", f"--array=1-{JOBS}", f"--output={folder}/%a.out", "--wrap=true", check=True)
    while not (folder / f"{JOBS}.out").exists() and time.time() < began + _THROUGHPUT_LIMIT_S:
        time.sleep(0.5)
    time.sleep(0.5)
    _cancel_all(slurm)
    starts = [file.stat().st_mtime for file in folder.glob("*.out")]
    if len(starts) < JOBS:
        print(f"Slurm's time for {JOBS} jobs is scaled up from {len(starts)}.", file=sys.stderr)
    return {"throughput": (max(starts) - began) * JOBS / len(starts)}


def _deep_queue(slurm: PrivateSlurm) -> Figures:
    """Measure commands while the slots are blocked and a large array waits."""

    def submit(seconds: float, *options: str) -> str:
        common = ("--parsable", "--output=/dev/null", f"--wrap=sleep {seconds}")
        return slurm.run("sbatch", *common, *options, check=True)

    submit(3600, f"--array=1-{SLOTS}")
    until(lambda: len(slurm.run("squeue", "--noheader", "--states=running").splitlines()) == SLOTS)
    submit(0.1, f"--array=1-{_QUEUED}")
    newest = submit(0.1)
    commands = {
        "submit": partial(submit, 0.1),
        "status": partial(slurm.run, "squeue", f"--jobs={newest}", check=True),
        "page": partial(slurm.run, "squeue", check=True),
    }
    return {f"{name} {_QUEUED}": median_ms(run, REQUESTS) for name, run in commands.items()}


def _cancel_all(slurm: PrivateSlurm) -> None:
    slurm.run("scancel", "--partition=main")
    until(lambda: _is_empty(slurm), 60)


def _is_empty(slurm: PrivateSlurm) -> bool:
    return not slurm.run("squeue", "--noheader", check=True)
