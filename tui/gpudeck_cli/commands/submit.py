"""`gpudeck submit`: builds a request from flags, a sweep table or standard input, and sends it."""

import sys
from argparse import REMAINDER, Namespace, _ArgumentGroup
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpudeck import limits
from gpudeck.client.blocking import Client, client_of, submit_for_id
from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError, did_you_mean
from gpudeck.home import Home
from gpudeck.models.job import ArraySubmitted, Job, JobSubmitted
from gpudeck.models.request import JobRequest
from gpudeck.submitting.environment import current_folder, env_warnings, inherited_fields
from gpudeck.submitting.options import OPTIONS, Option, build_request
from gpudeck.submitting.shell import shell_command
from gpudeck.submitting.slurm_script import script_warnings
from gpudeck.text import is_utf8
from gpudeck_cli.commands import Command
from gpudeck_cli.connect import find_broker
from gpudeck_cli.job_flags import (
    add_job_flags,
    add_result_flags,
    given_fields,
    has_files,
    stage_files,
)
from gpudeck_cli.parser import Parser, UsageError
from gpudeck_cli.terminal import print_json, print_line, print_note, warn

_Submitted = Job | JobSubmitted | ArraySubmitted


class SubmitCommand(Command):
    """Queue a command, and print the job's id (like 7) or the array's id (like A42).

    The command runs in the current folder with your current environment variables. It does not run
    through a shell unless you give --shell.
    """

    examples = """
    gpudeck submit --vram 16G -- python train.py --lr 3e-4
    gpudeck submit --gpus 4 --dry-run -- torchrun --nproc-per-node 4 train.py
    gpudeck submit --gpus 1 --sweep lr=0.1,0.01 -- python train.py --lr {lr}
    gpudeck submit --wait --shell -- 'make test 2>&1 | tail'
    gpudeck submit --snapshot --depends-on 7 -- python eval.py
    gpudeck submit --config job.toml --gpus 2
    gpudeck submit --stdin --max-parallel 4 < commands.txt
    """

    def add_arguments(self, parser: Parser) -> None:
        add_submit_arguments(parser)

    def run(self, args: Namespace) -> int:
        fields = _request_fields(args)
        build_request(fields)  # reports a bad flag before anything is started or sent
        connection = find_broker(args.url, "worker")
        with client_of(connection) as client:
            request = complete_request(client, connection, args, fields)
            if args.dry_run:
                from gpudeck_cli.output.preflight import print_dry_run

                return print_dry_run(client.preflight(request), args, timings=args.timings)
            return _print_submitted(client, _submit(client, request, args), args)


def add_submit_arguments(parser: Parser) -> None:
    """Declare the flags and operands of `gpudeck submit`."""
    parser.usage = "gpudeck submit [FLAGS] -- COMMAND [ARGUMENT ...]"
    groups = add_request_arguments(parser, can_wait=True)
    parser.add_argument(
        "--timings", action="store_true", help="show how long each stage of the submission took"
    )
    add = groups["Array"].add_argument
    help_text = (
        "Submit one job for each row of a CSV file, with {COLUMN} replaced by the row's value."
    )
    add("--sweep-file", type=Path, metavar="FILE", help=help_text)
    help_text = (
        "Submit one job for each line of standard input. Each line is a shell command or, if "
        "COMMAND is given, replaces {line} in it."
    )
    add("--stdin", dest="stdin_lines", action="store_true", help=help_text)


def add_request_arguments(
    parser: Parser, options: Sequence[Option] = OPTIONS, *, can_wait: bool
) -> dict[str, _ArgumentGroup]:
    """Declare what describes a new job, and return the groups of flags by title."""
    parser.add_argument(
        "cmd", nargs=REMAINDER, metavar="COMMAND", help="the program and its arguments"
    )
    parser.set_defaults(sweep_file=None, stdin_lines=False)
    add_result_flags(parser, can_wait=can_wait)
    help_text = "read the job's options from this TOML file; flags override it"
    parser.add_argument("--config", metavar="FILE", help=help_text)
    return add_job_flags(parser, options)


def complete_request(
    client: Client, connection: Connection, args: Namespace, fields: dict[str, Any]
) -> JobRequest:
    """Add what a job inherits from this shell to its fields, and upload its files."""
    written_env = fields.get("env", {})
    fields |= inherited_fields(Home.find(), connection.token, written_env, with_env=not args.no_env)
    if has_files(args):
        fields |= stage_files(client, args, fields["cmd"], fields.get("env", {}))
    warnings = script_warnings(fields) + fields.get("local_warnings", [])
    if not args.no_env:
        warnings += env_warnings(Home.find(), connection.token, fields["env"])
    return build_request(fields | {"local_warnings": warnings})


def typed_fields(args: Namespace) -> dict[str, Any]:
    """Return the fields that the user gave, as flags or in the file of --config."""
    return _fields_with_job_file(args) if args.config else given_fields(args)


def _request_fields(args: Namespace) -> dict[str, Any]:
    """Return the fields of the request that can be worked out without the broker."""
    if args.wait and args.json and not args.dry_run:
        raise UsageError("--wait prints the job's output; for JSON, use `gpudeck wait --json`.")
    fields = typed_fields(args)
    fields |= _array_fields(args, fields)
    if "cmd" not in fields:
        raise UsageError("Give a command to run, like `gpudeck submit -- python train.py`.")
    return local_fields(fields)


def local_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields, with this folder as the job's unless the job has another."""
    if "cwd" not in fields and not fields.get("input_from"):
        fields["cwd"] = current_folder()
        if not is_utf8(fields["cwd"]):
            raise GpudeckError("This folder's name is not UTF-8 text; rename it, or give --cwd.")
    return fields | {"submitted_via": "cli"}


def _fields_with_job_file(args: Namespace) -> dict[str, Any]:
    """Return the flags' fields over those of --config, and add the file's uploads to `args`."""
    from gpudeck.submitting.job_file import read_job_file

    job_file = read_job_file(args.config)
    if not args.cwd:
        args.files = job_file.files + args.files
        args.snapshot |= job_file.snapshot
    if args.sweep_file or args.stdin_lines:
        for name in ("count", "sweep", "sweep_mode"):
            job_file.fields.pop(name, None)
    if args.image is None:
        args.image = job_file.fields.get("image")  # --shell has to know of a container
    return job_file.under(given_fields(args))


def _array_fields(args: Namespace, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of an array whose members come from --sweep-file or --stdin, if any."""
    if not (args.sweep_file or args.stdin_lines):
        return {}
    sources = [args.sweep_file, args.stdin_lines, fields.get("sweep"), fields.get("count")]
    if sum(map(bool, sources)) > 1:
        raise UsageError("Give only one of --count, --sweep, --sweep-file and --stdin.")
    if args.stdin_lines:
        return _fields_from_stdin(fields)
    return _fields_from_table(args.sweep_file, fields.get("cmd", []))


def _fields_from_table(path: Path, cmd: list[str]) -> dict[str, Any]:
    """Return a sweep with one job for each row of a table.

    A placeholder finds its column in any letter case, since a spreadsheet may capitalise headers.
    """
    from gpudeck.submitting.placeholders import NAMED_PLACEHOLDER
    from gpudeck_cli.sweepfile import read_sweep_file

    columns = read_sweep_file(path)
    name_by_folded = {name.casefold(): name for name in columns}
    placeholders: list[str] = []
    for word in cmd:
        placeholders += NAMED_PLACEHOLDER.findall(word)
    sweep = dict(columns)
    for name in placeholders:
        if name in sweep or name == "i":  # {i} is the member's index
            continue
        header = name_by_folded.get(name.casefold())
        if header is not None:
            sweep[name] = columns[header]
            if header not in placeholders:
                sweep.pop(header, None)
        # Braces inside a word may be code, so the preflight only warns of those.
        elif any(word.rpartition("=")[2] == f"{{{name}}}" for word in cmd):
            missing = f"{path} has no column {name!r}{did_you_mean(name, sweep)}"
            raise GpudeckError(f"{missing}; its columns are {', '.join(sweep)}.")
    axes = [{"key": name, "values": values} for name, values in sweep.items()]
    return {"sweep": axes, "sweep_mode": "zip"}


def _fields_from_stdin(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a sweep with one job for each line of input: a command, or a value for `{line}`."""
    from gpudeck.submitting.placeholders import keys_in
    from gpudeck_cli.sweepfile import read_command_lines, read_value_lines

    cmd = fields.get("cmd") or shell_command("{line}", bool(fields.get("image")))
    if not any(keys_in(word, {"line"}) for word in cmd):
        raise UsageError("With --stdin, give no command, or one with {line} where each line goes.")
    if sys.stdin.isatty():
        print_note(
            f"Type one {('value' if fields.get('cmd') else 'command')} per line, then press "
            "Ctrl+D.",
            "dim",
        )
    data = sys.stdin.buffer.read(limits.REQUEST_BYTES + 1)
    if len(data) > limits.REQUEST_BYTES:
        raise GpudeckError("Standard input is over 32 MiB; submit it in parts.")
    lines = read_value_lines(data) if fields.get("cmd") else read_command_lines(data)
    return {"cmd": cmd, "sweep": [{"key": "line", "values": lines}]}


def _submit(client: Client, request: JobRequest, args: Namespace) -> _Submitted:
    """Queue the job or the array, and return as much of the answer as will be printed."""
    if request.array_count:
        return client.submit_array(request)
    return client.submit(request) if args.json else submit_for_id(client, request)


def _print_submitted(client: Client, submitted: _Submitted, args: Namespace) -> int:
    """Print the new id and any warnings, follow the jobs if asked to, and return the exit code."""
    if isinstance(submitted, Job | JobSubmitted):
        ref = str(submitted.id)
        job_ids = [submitted.id]
        warnings = [submitted.warning] if submitted.warning else []
    else:
        ref = f"A{submitted.array_id}"
        job_ids = submitted.job_ids
        warnings = submitted.warnings
    if args.json:
        print_json(submitted)
    elif not args.wait:
        print_line(ref)
    for warning in warnings:
        warn(warning)
    code = 0
    if args.wait:
        from gpudeck_cli.follow import announce_and_follow

        code = announce_and_follow(client, [ref], job_ids)
    if args.timings:
        from gpudeck_cli.output.values import timing_lines

        for text in timing_lines(client.timings(job_ids[0])):
            print_note(text)
    return code
