"""Change jobs. Only what you give changes, and an empty value ('') unsets an option.

Of a running job, --max-wall, --name and --priority can change.
"""

from argparse import Namespace

from gpudeck.models.job import Outcome
from gpudeck_cli.acting import report
from gpudeck_cli.asking.answers import add_answer_flags, show_dry_run
from gpudeck_cli.asking.changes import with_surroundings
from gpudeck_cli.asking.flags import add_job_flags, given_fields
from gpudeck_cli.connect import connect
from gpudeck_cli.naming import add_jobs, only_id, refs_of
from gpudeck_cli.parser import Parser, UsageError
from gpudeck_cli.terminal import warn

EXAMPLES = """
gpudeck edit 7 --vram 24G --priority 10
gpudeck edit 7 --max-wall 3d
gpudeck edit A42 --max-parallel 8
gpudeck edit 7 --host '' -- python train.py --lr 1e-4
"""


def arguments(parser: Parser) -> None:
    parser.usage = "gpudeck edit JOB ... [FLAGS] [-- COMMAND ...]"
    add_jobs(parser)
    add_answer_flags(parser, can_wait=False)
    add_job_flags(parser)


def run(args: Namespace) -> int:
    refs, fields = refs_of(args.jobs), given_fields(args)
    if not (fields or args.no_env):
        raise UsageError("Give something to change, like --vram 24G; see `gpudeck edit --help`.")
    job_id = only_id(refs)
    with connect(args.url) as client:
        changes = with_surroundings(client, args, fields, job_id)
        if job_id is None:
            outcome = client.bulk("edit", [str(ref) for ref in refs], changes=changes)
        elif args.dry_run:
            return show_dry_run(client.preflight_edit(job_id, **changes), args)
        else:
            if warning := client.edit(job_id, **changes).warning:
                warn(warning)
            outcome = Outcome(job_ids=[job_id])
    return report(outcome, refs, "Changed", as_json=args.json)
