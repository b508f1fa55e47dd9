"""`srun` outside a job: queues a job and follows it, or with `--jobid` enters a running one."""

import os
import select
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from gpudeck import limits
from gpudeck.client.blocking import Client, client_of
from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError, Refused, Unreachable
from gpudeck.models.job import Job
from gpudeck.submitting.sessions import SHELL_FIELDS
from gpudeck_slurm.job_options import Options
from gpudeck_slurm.job_request import Fields, make_request, print_forecast, submit
from gpudeck_slurm.messages import print_error, print_warnings
from gpudeck_slurm.option_values import parse_count, parse_immediate

# The CLI has the code for terminals, and this package may not import the CLI.
_GPUDECK = (sys.executable, "-E", "-P", "-m", "gpudeck_cli")
# With any of these, the job's command is an srun that carries them out.
_STEP_OPTIONS = ("input", "output", "error", "label", "unbuffered", "kill-on-bad-exit", "wait")
_QUIET_WAIT_S = 1.5
# A command that ends this soon has its output printed, and gets no terminal.
_SHORT_RUN_S = 0.5


def run_as_new_job(options: Options, cmd: list[str]) -> int:
    """Queue a job for the command, copy its output, and return its exit code.

    As in Slurm, the job is cancelled when srun is interrupted.
    """
    connection = Connection.find()
    with client_of(connection) as client:
        request = make_request(
            "srun", client, connection.token, options, _program_fields(options, cmd)
        )
        assert request.slurm
        step_flags = _as_flags({name: options[name] for name in _STEP_OPTIONS if name in options})
        if not request.tty and (step_flags or request.slurm.task_count(request.nodes) > 1):
            request.cmd = ["srun", *step_flags, "--", *cmd]
        if "test-only" in options:
            print_forecast("srun", client, request)
            return 0
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler)
        job_id = submit("srun", client, request)
        try:
            _wait_for_start(client, job_id, quiet="quiet" in options)
            return _attach(client, job_id) if request.tty else _follow(client, job_id)
        except (KeyboardInterrupt, BrokenPipeError):
            with suppress(Refused):  # the job has ended
                client.cancel(job_id)
                print(f"srun: job {job_id} is cancelled", file=sys.stderr)
            raise


def run_in_other_job(flags: Options, cmd: list[str]) -> NoReturn:
    """Carry out `--jobid`: as a step of a batch job, or else as one command in any job."""
    with Client() as client:
        job = client.job(flags.read("jobid", parse_count) or 0)
    if job.slurm and "pty" not in flags:
        exec_in_job(job.id, 0, ["srun", *_as_flags(flags), "--", *cmd])
    hosts = [task.worker for task in job.tasks]
    host = flags.get("nodelist")
    if host and host not in hosts:
        raise GpudeckError(f"{host} is not one of job {job.id}'s nodes: {','.join(hosts)}.")
    if "pty" not in flags and any(flags.get(name, "1") != "1" for name in ("ntasks", "nodes")):
        raise GpudeckError(f"Job {job.id} did not come from sbatch, so it runs one task at a time.")
    exec_in_job(job.id, hosts.index(host) if host else 0, cmd)


def exec_in_job(job_id: int, rank: int, cmd: Sequence[str]) -> NoReturn:
    """Become `gpudeck exec`."""
    os.execv(sys.executable, [*_GPUDECK, "exec", f"--rank={rank}", str(job_id), "--", *cmd])


def _as_flags(options: dict[str, str]) -> list[str]:
    return [f"--{name}={value}" if value else f"--{name}" for name, value in options.items()]


def _program_fields(options: Options, cmd: list[str]) -> Fields:
    name = options.get("job-name") or os.path.basename(cmd[0]) or "srun"
    fields: Fields = {"cmd": cmd, "name": name[: limits.LABEL_CHARS], "requeue": False}
    if "immediate" in options:
        fields["scheduling_timeout_s"] = options.read("immediate", parse_immediate) or 1
    if "pty" in options:
        return SHELL_FIELDS | fields
    if "input" not in options and _has_input():
        print_warnings("srun", ["standard input does not reach a new job; use --input FILE"])
    return fields


def _has_input() -> bool:
    """Return whether standard input is a file with text, or a pipe that has some waiting."""
    with suppress(OSError):
        found = os.fstat(0)
        if stat.S_ISFIFO(found.st_mode):
            poll = select.poll()
            poll.register(0, select.POLLIN)
            return any(events & select.POLLIN for _, events in poll.poll(0))
        return stat.S_ISREG(found.st_mode) and found.st_size > 0
    return False


def _wait_for_start(client: Client, job_id: int, *, quiet: bool) -> None:
    began_at = time.monotonic()
    has_announced_wait = False
    while True:
        waited_s = time.monotonic() - began_at
        with suppress(Unreachable):
            job = client.job(job_id)
            if job.state == "running" or job.state.is_final:
                break
            if (
                waited_s > _QUIET_WAIT_S
                and job.state == "queued"
                and not (has_announced_wait or quiet)
            ):
                has_announced_wait = True
                print(f"srun: job {job_id} queued and waiting for resources", file=sys.stderr)
        time.sleep(min(1, 0.02 + waited_s / 10))
    if has_announced_wait and job.started_at:
        print(f"srun: job {job_id} has been allocated resources", file=sys.stderr)


def _follow(client: Client, job_id: int) -> int:
    for data in client.follow(job_id, attempt=0):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    return _report_end(client.wait(job_id))


def _attach(client: Client, job_id: int) -> int:
    if client.job(job_id, wait_s=_SHORT_RUN_S).state.is_final:
        return _follow(client, job_id)
    code = subprocess.call([*_GPUDECK, "attach", str(job_id)])
    job = client.job(job_id)
    ended_before_attach = code == 1 and job.state.is_final and job.wait_code != 1
    return _follow(client, job_id) if ended_before_attach else code


def _report_end(job: Job) -> int:
    if job.wait_code:
        print_error("srun", f"job {job.id} {job.state}. {job.termination_detail or ''}".strip())
    return job.wait_code
