"""`srun`: starts tasks on the hosts of the job that it runs in, or else waits for a new job."""

import asyncio
import os
import sys
from typing import NoReturn

from gpudeck.errors import GpudeckError
from gpudeck_slurm.job_options import (
    Options,
    check_options,
    expand_tres_per_task,
    options_from_variables,
    parse_arguments,
    print_help_or_version,
)
from gpudeck_slurm.messages import print_warnings
from gpudeck_slurm.steps.orders import StepOrders, build_orders
from gpudeck_slurm.steps.plan import JobAllocation, reserve_step
from gpudeck_slurm.steps.run import StepRun

_NOT_FOR_A_STEP = ("begin", "deadline", "dependency", "hold", "signal", "test-only")


def main(argv: list[str]) -> int:
    """Run a command as one or more tasks, and return the highest of their exit codes."""
    flags, cmd = parse_arguments("srun", argv)
    if print_help_or_version("srun", flags, "COMMAND [ARGUMENTS...]"):
        return 0
    flags = expand_tres_per_task(flags)
    inherited = options_from_variables("srun", os.environ)
    options = flags.over(inherited)
    # As in Slurm, a lone colon anywhere in the command line begins another component.
    warnings = check_options(options, [":"] if ":" in cmd else [])
    if not cmd:
        raise GpudeckError("No command given to execute.")
    if "pty" in options and not (os.isatty(0) and os.isatty(1)):
        print_warnings("srun", ["there is no terminal, so --pty is disregarded"])
        del options["pty"], flags["pty"]

    job = JobAllocation.find(os.environ)
    if job and options.get("jobid", str(job.job_id)) == str(job.job_id):
        return _run_step(job, flags, inherited, cmd)
    from gpudeck_slurm.commands import srun_outside  # a step needs no HTTP client

    if "jobid" in options:
        srun_outside.run_in_other_job(flags, cmd)
    print_warnings("srun", warnings)
    return srun_outside.run_as_new_job(options, cmd)


def _run_step(job: JobAllocation, flags: Options, inherited: Options, cmd: list[str]) -> int:
    for name in _NOT_FOR_A_STEP:
        if name in flags:
            raise GpudeckError(f"--{name} is not supported for a step; give it to sbatch.")
    if "pty" in flags:
        flags = Options(flags | {"ntasks": "1"})
    # The job's time limit is the supervisor's to enforce.
    inherited.pop("time", None)
    options = flags.over(inherited)
    with reserve_step(job, flags, inherited) as step:
        orders = build_orders(job, step, options, cmd)
        if "pty" in flags:
            _run_on_terminal(job, orders)
        _redirect_output(orders)
        return asyncio.run(StepRun(job, orders, options).run())


def _run_on_terminal(job: JobAllocation, orders: StepOrders) -> NoReturn:
    """Become a step's one task, or a terminal on its host if that is another."""
    from gpudeck_slurm.commands.srun_outside import exec_in_job

    [(host, order)] = orders.by_host.items()
    env = order["env"] | order["tasks"][0]["env"]
    if host != job.own_host:
        variables = [f"{name}={value}" for name, value in env.items() if name.startswith("SLURM")]
        exec_in_job(job.job_id, job.hosts.index(host), ["env", *variables, *order["cmd"]])
    try:
        os.chdir(order["cwd"])
        os.execvpe(order["cmd"][0], order["cmd"], os.environ | env)
    except OSError as error:
        raise GpudeckError(f"{error.filename or order['cmd'][0]}: {error.strerror}") from None


def _redirect_output(orders: StepOrders) -> None:
    """Make the files that all tasks share srun's own output."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if orders.append else os.O_TRUNC)
    sys.stderr.flush()
    for target, path in orders.own_files.items():
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            fd = os.open(path, flags, 0o666)
        except OSError as error:
            raise GpudeckError(f"Could not open {path}: {error.strerror}.") from None
        os.dup2(fd, target)
        os.close(fd)
