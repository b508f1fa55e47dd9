"""Queue jobs again as new ones, with any changes that you give, and print the new ids.

They keep the folder, the variables and the files that they were first submitted with, so a
job with a snapshot runs the old code unless you give --snapshot again.
"""

from argparse import Namespace
from typing import Any

from gpudeck.client.blocking import Client
from gpudeck.models.job import Outcome
from gpudeck.refs import JobRef
from gpudeck_cli.acting import say_skipped
from gpudeck_cli.asking.answers import add_answer_flags, attend, show_dry_run
from gpudeck_cli.asking.changes import with_surroundings
from gpudeck_cli.asking.flags import add_job_flags, given_fields
from gpudeck_cli.connect import connect
from gpudeck_cli.naming import add_jobs, only_id, refs_of
from gpudeck_cli.parser import Parser, UsageError
from gpudeck_cli.show.values import id_ranges
from gpudeck_cli.terminal import line, print_json, say, warn

EXAMPLES = """
gpudeck rerun 7 --vram 24G
gpudeck rerun 7 --resume
gpudeck rerun 7 --snapshot
gpudeck rerun A42 --failed
gpudeck rerun 7 --chain
gpudeck rerun --failed-on gpu1
"""

_NEW_SNAPSHOT_HINT = (
    "To run the current code, rerun with --snapshot (or --file) in the folder of the first submit."
)
_JOBS_CHECKED = 20


def arguments(parser: Parser) -> None:
    parser.usage = "gpudeck rerun [JOB ...] [FLAGS] [-- COMMAND ...]"
    add_jobs(parser, optional=True)
    add = parser.add_argument
    add("--failed", action="store_true", help="only those that did not complete")
    add("--chain", action="store_true", help="also the jobs that were cancelled because of these")
    add("--failed-on", metavar="HOST", help="the jobs that this host failed last")
    add("--resume", action="store_true", help="continue in its checkpoint and private folders")
    add_answer_flags(parser, can_wait=True)
    add_job_flags(parser)


def run(args: Namespace) -> int:
    refs, fields = refs_of(args.jobs), given_fields(args)
    if not (refs or args.failed_on):
        raise UsageError("Give a job to rerun, or --failed-on HOST; see `gpudeck rerun --help`.")
    is_plain = not (args.failed or args.chain or args.failed_on or {"count", "sweep"} & set(fields))
    job_id = only_id(refs) if is_plain else None
    with connect(args.url, "worker") as client:
        changes = with_surroundings(client, args, fields, job_id)
        if job_id is not None and args.resume:
            changes["resume"] = True
        if job_id is not None and args.dry_run:
            return show_dry_run(client.preflight_rerun(job_id, **changes), args)
        outcome = _one(client, job_id, changes) if job_id else _many(client, refs, changes, args)
        names = [f"A{id_}" for id_ in outcome.array_ids] or id_ranges(outcome.job_ids)
        code = say_skipped(outcome, refs)
        if args.wait and names:
            return attend(client, names, outcome.job_ids) or code
    if args.json:
        print_json(outcome)
    else:
        for name in names:
            line(name)
    return code


def _one(client: Client, job_id: int, changes: dict[str, Any]) -> Outcome:
    """Unlike a bulk rerun, it is refused with the ways out."""
    job = client.rerun(job_id, **changes)
    if job.warning:
        warn(job.warning)
    if job.snapshot and "snapshot" not in changes:
        say(_NEW_SNAPSHOT_HINT)
    return Outcome(job_ids=[job.id])


def _many(client: Client, refs: list[JobRef], changes: dict[str, Any], args: Namespace) -> Outcome:
    options = {"failed": args.failed, "failed_on": args.failed_on, "chain": args.chain}
    names = [str(ref) for ref in refs]
    outcome = client.bulk("rerun", names, changes=changes, resume=args.resume, **options)
    if "snapshot" not in changes and _any_has_snapshot(client, outcome):
        warn("These reruns run the old code: the files as they were sent with the first jobs.")
        say(_NEW_SNAPSHOT_HINT)
    return outcome


def _any_has_snapshot(client: Client, outcome: Outcome) -> bool:
    """Look at the first few jobs and the first member of each array, to stay quick."""
    ids = {*outcome.job_ids[:_JOBS_CHECKED], *outcome.array_ids[:_JOBS_CHECKED]}
    return any(client.job(job_id).snapshot for job_id in ids)
