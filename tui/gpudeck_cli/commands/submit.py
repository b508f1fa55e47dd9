"""Queue a command and print its id, or A42 for an array.

It runs as it would here, in this folder and with these variables, but not through a shell.
"""

from argparse import REMAINDER, Namespace
from pathlib import Path
from typing import Any

from gpudeck.client.blocking import Client, client_of
from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck.models.job import ArraySubmitted, Job
from gpudeck.submitting.environment import current_folder, inherited_fields
from gpudeck.submitting.options import build_request
from gpudeck.submitting.slurm_script import script_warnings
from gpudeck_cli.asking.answers import add_answer_flags, attend, show_dry_run
from gpudeck_cli.asking.arrays import array_fields
from gpudeck_cli.asking.flags import add_job_flags, given_fields, has_files
from gpudeck_cli.connect import find_broker
from gpudeck_cli.parser import Parser, UsageError, is_text
from gpudeck_cli.show.timings import timing_lines
from gpudeck_cli.terminal import line, print_json, say, warn

EXAMPLES = """
gpudeck submit --vram 16G -- python train.py --lr 3e-4
gpudeck submit --gpus 4 --dry-run -- torchrun --nproc-per-node 4 train.py
gpudeck submit --gpus 1 --sweep lr=0.1,0.01 -- python train.py --lr {lr}
gpudeck submit --wait --shell -- 'make test 2>&1 | tail'
gpudeck submit --snapshot --depends-on 7 -- python eval.py
gpudeck submit --stdin --max-parallel 4 < commands.txt
"""


def arguments(parser: Parser) -> None:
    parser.usage = "gpudeck submit [FLAGS] -- COMMAND [ARGUMENT ...]"
    parser.add_argument(
        "cmd", nargs=REMAINDER, metavar="COMMAND", help="the program and its arguments"
    )
    add_answer_flags(parser, can_wait=True)
    parser.add_argument("--timings", action="store_true", help="show where the time went")
    add = add_job_flags(parser)["Array"].add_argument
    about = "A job for each row of a CSV table, with {COLUMN} replaced by its cell."
    add("--sweep-file", type=Path, metavar="FILE", help=about)
    about = "A job for each line of input: a shell command, or the {line} of COMMAND."
    add("--stdin", dest="stdin_lines", action="store_true", help=about)


def run(args: Namespace) -> int:
    fields = _fields(args)
    build_request(fields)  # a fault in the flags is said before anything is started or sent
    connection = find_broker(args.url, "worker")
    written_env = fields.get("env", {})
    fields |= inherited_fields(Home.find(), connection.token, written_env, with_env=not args.no_env)
    with client_of(connection) as client:
        if has_files(args):
            from gpudeck_cli.asking.files import stage

            fields |= stage(client, args, fields["cmd"], fields.get("env", {}))
        warnings = script_warnings(fields) + fields.get("local_warnings", [])
        request = build_request(fields | {"local_warnings": warnings})
        if args.dry_run:
            return show_dry_run(client.preflight(request), args, timings=args.timings)
        made = client.submit_array(request) if request.array_count else client.submit(request)
        return _report(client, made, args)


def _fields(args: Namespace) -> dict[str, Any]:
    if args.wait and args.json and not args.dry_run:
        raise UsageError("--wait prints the job's output; for JSON, use `gpudeck wait --json`.")
    fields = given_fields(args)
    fields |= array_fields(args, fields)
    if "cmd" not in fields:
        raise UsageError("Give a command to run, like `gpudeck submit -- python train.py`.")
    if "cwd" not in fields:
        fields["cwd"] = current_folder()
        if not is_text(fields["cwd"]):
            raise GpudeckError("This folder's name is not UTF-8 text; rename it, or give --cwd.")
    return fields | {"submitted_via": "cli"}


def _report(client: Client, made: Job | ArraySubmitted, args: Namespace) -> int:
    if isinstance(made, Job):
        name, ids, warnings = str(made.id), [made.id], [made.warning or ""]
    else:
        name, ids, warnings = f"A{made.array_id}", made.job_ids, made.warnings
    if args.json:
        print_json(made)
    elif not args.wait:
        line(name)
    for warning in filter(None, warnings):
        warn(warning)
    code = attend(client, [name], ids) if args.wait else 0
    for text in timing_lines(client.timings(ids[0])) if args.timings else ():
        say(text)
    return code
