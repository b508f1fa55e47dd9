"""`sbatch`: queues a batch script. Flags beat SBATCH_* variables, which beat `#SBATCH` lines."""

import os
import shutil
import sys
from collections.abc import Callable

from gpudeck import limits
from gpudeck.client.blocking import Client, client_of
from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError
from gpudeck.submitting.environment import full_path
from gpudeck_slurm.batch_script import read_directives, read_script
from gpudeck_slurm.job_options import (
    Options,
    check_options,
    expand_tres_per_task,
    options_from_variables,
    parse_arguments,
    print_help_or_version,
)
from gpudeck_slurm.job_request import Fields, make_request, print_forecast, submit
from gpudeck_slurm.messages import print_warnings


def main(argv: list[str], find_broker: Callable[[], Connection] = Connection.find) -> int:
    """Queue the script, and print its id. With `--wait`, return the job's exit code."""
    flags, operands = parse_arguments("sbatch", argv)
    if print_help_or_version("sbatch", flags, "[SCRIPT [ARGUMENTS...]]"):
        return 0
    check_options(flags, operands)
    program = _program_fields(flags, operands)
    options, warnings = read_directives(program.get("script", ""))
    options = flags.over(options_from_variables("sbatch", os.environ).over(options))
    options = expand_tres_per_task(options)
    if "wrap" in options and "script" in program:
        raise GpudeckError("--wrap is for the command line, in place of a script.")
    print_warnings("sbatch", warnings + check_options(options))

    fields = program | _stream_fields(options)
    fields["name"] = (options.get("job-name") or fields["name"])[: limits.LABEL_CHARS]
    connection = find_broker()
    with client_of(connection) as client:
        request = make_request("sbatch", client, connection.token, options, fields)
        if "test-only" in options:
            print_forecast("sbatch", client, request)
            return 0
        job_id = submit("sbatch", client, request)
        if "parsable" in options:
            print(job_id, flush=True)
        elif "quiet" not in options:
            print(f"Submitted batch job {job_id}", flush=True)
        return _wait(client, job_id, request.count) if "wait" in options else 0


def _program_fields(flags: Options, operands: list[str]) -> Fields:
    """Return the command, the script's text and the default name."""
    if "wrap" in flags:
        if operands:
            raise GpudeckError("Script arguments not permitted with --wrap option.")
        return {"cmd": ["/bin/sh", "-c", flags["wrap"]], "name": "wrap"}
    if not operands:
        return {"cmd": ["(stdin)"], "script": read_script(sys.stdin.buffer), "name": "sbatch"}
    typed = operands[0]
    path = typed if os.path.exists(typed) else shutil.which(typed, os.R_OK) or typed
    try:
        with open(path, "rb") as file:
            script = read_script(file)
    except OSError as error:
        raise GpudeckError(f"Unable to open file {typed}: {error.strerror}.") from None
    cmd = [full_path(path), *operands[1:]]
    return {"cmd": cmd, "script": script, "name": os.path.basename(path)}


def _stream_fields(options: Options) -> Fields:
    default = "slurm-%A_%a.out" if "array" in options else "slurm-%j.out"
    output = options.get("output") or default
    patterns = {
        "stdin": options.get("input"),
        "stdout": output,
        "stderr": options.get("error") or output,
    }
    return {
        name: os.devnull if pattern.lower() == "none" else pattern
        for name, pattern in patterns.items()
        if pattern
    }


def _wait(client: Client, job_id: int, array_size: int | None) -> int:
    """Wait for the end, and return the job's exit code or the highest of an array's."""
    if not array_size:
        return client.wait(job_id).wait_code
    client.wait_array(job_id)
    pages = (client.members(job_id, offset=at) for at in range(0, array_size, limits.PAGE_SIZE))
    return max(job.wait_code for page in pages for job in page.jobs)
