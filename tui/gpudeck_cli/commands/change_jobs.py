"""The commands that change jobs, from `cancel` and `hold` to `edit`, `rerun` and `adopt`.

Most take ids, ranges and arrays, and send them as one bulk request. The broker skips the jobs that
the action does not apply to, and `_print_skipped` decides whether that is a failure.
"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from gpudeck.client.blocking import Client
from gpudeck.home import Home
from gpudeck.models.actions import Action, Outcome
from gpudeck.refs import JobRef
from gpudeck.signals import parse_signal
from gpudeck.units import plural
from gpudeck_cli.commands import Command
from gpudeck_cli.connect import connect
from gpudeck_cli.follow import announce_and_follow
from gpudeck_cli.job_flags import (
    add_job_flags,
    add_result_flags,
    given_fields,
    has_files,
    stage_files,
)
from gpudeck_cli.job_refs import add_job_argument, add_jobs_argument, flatten_refs, single_job_id
from gpudeck_cli.output.preflight import print_dry_run
from gpudeck_cli.output.values import format_ids, id_ranges
from gpudeck_cli.parser import Parser, UsageError, argument_type, whole_number
from gpudeck_cli.terminal import print_json, print_line, print_note, warn

_NEW_SNAPSHOT_HINT = (
    "To run the current code, rerun with --snapshot (or --file) in the folder where you first "
    "submitted the job."
)
_MAX_SNAPSHOT_CHECKS = 20
_MAX_SKIPS_SHOWN = 5
_GIVE_ONE_ID = "give a single id"


class _BulkCommand(Command):
    """A command for any number of jobs, given as operands or by their owner."""

    def add_arguments(self, parser: Parser) -> None:
        add_jobs_argument(parser, optional=True)
        help_text = "all of this person's queued and running jobs"
        parser.add_argument("--owner", metavar="NAME", help=help_text)
        parser.add_json()


class CancelCommand(_BulkCommand):
    """Cancel jobs. A running job gets SIGTERM, and SIGKILL when its grace time (--grace) is
    over."""

    examples = """
    gpudeck cancel 7
    gpudeck cancel 3-9 A42 --reason "wrong data set"
    gpudeck cancel --owner cy
    """

    def add_arguments(self, parser: Parser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--reason", metavar="TEXT", help="a note that is stored with the job")

    def run(self, args: Namespace) -> int:
        return _apply_action(args, "cancel", "Cancelled", args.reason)


class HoldCommand(_BulkCommand):
    """Keep queued jobs from starting, until `gpudeck release`.

    If an admin holds another person's job, only an admin can release it.
    """

    examples = """
    gpudeck hold 7
    gpudeck hold 3-9 A42
    gpudeck hold --owner cy
    """

    def run(self, args: Namespace) -> int:
        return _apply_action(args, "hold", "Held")


class ReleaseCommand(_BulkCommand):
    """Let held jobs start, including array members that --max-failures held."""

    examples = """
    gpudeck release 7
    gpudeck release A42
    """

    def run(self, args: Namespace) -> int:
        return _apply_action(args, "release", "Released")


class PreemptCommand(_BulkCommand):
    """Stop running jobs to free their resources, and put them back in the queue.

    Each job gets SIGTERM, and SIGKILL when its grace time is over. Users can preempt their own
    preemptible jobs, and admins can preempt any job.
    """

    examples = "gpudeck preempt 7"

    def run(self, args: Namespace) -> int:
        return _apply_action(args, "preempt", "Preempting")


class RequeueCommand(_BulkCommand):
    """Restart running jobs, such as one that hangs: stop them, and queue them again.

    Each job gets SIGTERM, and SIGKILL when its grace time is over. It keeps its id and its
    checkpoint, and the jobs that depend on it go on waiting. Unlike `gpudeck preempt`, this needs
    no --preemptible, and the job goes behind the jobs that are already waiting.
    """

    examples = """
    gpudeck requeue 7
    gpudeck requeue A42
    """

    def run(self, args: Namespace) -> int:
        return _apply_action(args, "requeue", "Requeuing")


class SignalCommand(Command):
    """Send a signal to running jobs.

    The signal goes to the same processes that get SIGTERM when the job is stopped: the training
    processes, not their helpers such as data loader workers.
    """

    examples = """
    gpudeck signal 7 USR1
    gpudeck signal A42 INT
    """

    def add_arguments(self, parser: Parser) -> None:
        add = parser.add_argument
        add_job_argument(parser)
        add(
            "signal",
            type=argument_type(parse_signal),
            metavar="NAME",
            help="the signal, like USR1, SIGINT or 10",
        )
        parser.add_json()

    def run(self, args: Namespace) -> int:
        with connect(args.url) as client:
            outcome = client.bulk("signal", [str(args.job)], signal=args.signal)
        return _print_outcome(outcome, [args.job], f"Sent SIG{args.signal} to", as_json=args.json)


class EditCommand(Command):
    """Change the options of jobs. Options that you leave out stay as they are.

    An empty value ('') unsets an option. For a running job, only --max-wall, --name and --priority
    can be changed.
    """

    examples = """
    gpudeck edit 7 --vram 24G --priority 10
    gpudeck edit 7 --max-wall 3d
    gpudeck edit A42 --max-parallel 8
    gpudeck edit 7 --host '' -- python train.py --lr 1e-4
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.usage = "gpudeck edit JOB ... [FLAGS] [-- COMMAND ...]"
        add_jobs_argument(parser)
        add_result_flags(parser, can_wait=False)
        add_job_flags(parser)

    def run(self, args: Namespace) -> int:
        refs = flatten_refs(args.jobs)
        fields = given_fields(args)
        if not (fields or args.no_env):
            raise UsageError(
                "Give something to change, like --vram 24G; see `gpudeck edit --help`."
            )
        job_id = single_job_id(refs)
        with connect(args.url) as client:
            changes = _changes(client, args, fields, job_id)
            if job_id is None:
                outcome = client.bulk("edit", [str(ref) for ref in refs], changes=changes)
            elif args.dry_run:
                return print_dry_run(client.preflight_edit(job_id, **changes), args)
            else:
                job = client.edit(job_id, **changes)
                if job.warning:
                    warn(job.warning)
                outcome = Outcome(job_ids=[job_id])
        return _print_outcome(outcome, refs, "Changed", as_json=args.json)


class RerunCommand(Command):
    """Submit jobs again as new jobs, with any changes that you give, and print the new ids.

    The new jobs keep the folder, environment variables and files of the original submission. So a
    job with a snapshot runs the old code, unless you give --snapshot again.
    """

    examples = """
    gpudeck rerun 7 --vram 24G
    gpudeck rerun 7 --resume
    gpudeck rerun 7 --snapshot
    gpudeck rerun A42 --failed --skip-cancelled
    gpudeck rerun 7 --chain
    gpudeck rerun --failed-on gpu1
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.usage = "gpudeck rerun [JOB ...] [FLAGS] [-- COMMAND ...]"
        add_jobs_argument(parser, optional=True)
        add = parser.add_argument
        add("--failed", action="store_true", help="rerun only the jobs that did not complete")
        add("--skip-cancelled", action="store_true", help="leave out the jobs that were cancelled")
        add(
            "--chain",
            action="store_true",
            help="also rerun dependent jobs that were cancelled because of these jobs",
        )
        add(
            "--failed-on",
            metavar="HOST",
            help="rerun the jobs that most recently failed on this host",
        )
        add(
            "--resume",
            action="store_true",
            help="start from the old job's checkpoint folder and private folder",
        )
        add_result_flags(parser, can_wait=True)
        add_job_flags(parser)

    def run(self, args: Namespace) -> int:
        refs = flatten_refs(args.jobs)
        fields = given_fields(args)
        if not (refs or args.failed_on):
            raise UsageError(
                "Give a job to rerun, or --failed-on HOST; see `gpudeck rerun --help`."
            )
        # These flags leave it to the broker which jobs are rerun, even if one id is given.
        selectors = {"--failed": args.failed, "--chain": args.chain, "--failed-on": args.failed_on}
        selectors["--skip-cancelled"] = args.skip_cancelled
        selector = next((flag for flag, value in selectors.items() if value), None)
        job_id = None if selector else single_job_id(refs)
        fix = f"give a single id, without {selector}" if selector else _GIVE_ONE_ID
        with connect(args.url, "worker") as client:
            changes = _changes(client, args, fields, job_id, fix)
            if job_id is not None and args.dry_run:
                return print_dry_run(
                    client.preflight_rerun(job_id, **_with_resume(changes, args)), args
                )
            if job_id is None or "count" in fields or "sweep" in fields:
                outcome = _rerun_in_bulk(client, refs, changes, args)
            else:
                outcome = _rerun_one(client, job_id, _with_resume(changes, args))
            arrays = [f"A{array_id}" for array_id in outcome.array_ids]
            new_refs = arrays or id_ranges(outcome.job_ids)
            code = _print_skipped(outcome, refs)
            if args.wait and new_refs:
                return announce_and_follow(client, new_refs, outcome.job_ids) or code
        if args.json:
            print_json(outcome)
        else:
            for ref in new_refs:
                print_line(ref)
        return code


class AdoptCommand(Command):
    """Track a process that was started outside the queue as a job, and print the job's id.

    The GPUs that the process uses count as taken by that job until the process ends.
    """

    examples = """
    gpudeck adopt 31337
    gpudeck adopt 31337 --host gpu1 --name notebook
    """

    def add_arguments(self, parser: Parser) -> None:
        add = parser.add_argument
        add(
            "pid",
            type=whole_number(1, 2**31 - 1),
            metavar="PID",
            help="the id of the process on its host",
        )
        add("--host", help="the host that runs the process (default: this host)")
        add("--name", help="a name to show in place of the command")
        add("--project", metavar="NAME", help="the project that the job counts towards")
        parser.add_json()

    def run(self, args: Namespace) -> None:
        from gpudeck_cli.local.setup import saved_flags, worker_name

        home = Home.find()
        host = args.host or worker_name(home, saved_flags(home))
        with connect(args.url, "worker") as client:
            job = client.adopt(host, args.pid, name=args.name, project=args.project)
        if args.json:
            print_json(job)
        else:
            print_line(str(job.id))


def _apply_action(args: Namespace, action: Action, verb: str, reason: str | None = None) -> int:
    """Apply `action` to the jobs in `args`, print the outcome, and return the exit code."""
    refs = flatten_refs(args.jobs)
    if not (refs or args.owner):
        raise UsageError(f"Give a JOB, or --owner NAME; see `gpudeck {action} --help`.")
    with connect(args.url) as client:
        outcome = client.bulk(action, [str(ref) for ref in refs], owner=args.owner, reason=reason)
    if not (refs or outcome.job_ids or outcome.skipped or args.json):
        print_note(f"{args.owner} has no queued or running job; `gpudeck list` shows the owners.")
        return 1
    return _print_outcome(outcome, refs, verb, as_json=args.json)


def _changes(
    client: Client,
    args: Namespace,
    fields: dict[str, Any],
    job_id: int | None,
    fix: str = _GIVE_ONE_ID,
) -> dict[str, Any]:
    """Return the changes to send: the typed `fields`, and the changes that need the broker's help.

    `job_id` is None if several jobs may be changed. A flag that works on one job only is then
    refused, with `fix` as the advice.
    """
    changes = dict(fields)
    if args.dry_run and job_id is None:
        raise UsageError(f"--dry-run works on one job at a time; {fix}.")
    if args.no_env:
        changes |= {"env": None, "rlimits": None, "nice": None}
        if "env" in fields:
            if job_id is None:
                raise UsageError(f"--no-env together with --env works on one job at a time; {fix}.")
            # Variables are merged, so each of the job's present ones is unset by name.
            changes["env"] = dict.fromkeys(client.job(job_id).env) | fields["env"]
    if has_files(args):
        cmd = fields.get("cmd") or (client.job(job_id).cmd if job_id else [])
        # The job's earlier variables are masked, so only those given now can be checked.
        changes |= stage_files(client, args, cmd, fields.get("env", {}))
    return changes


def _with_resume(changes: dict[str, Any], args: Namespace) -> dict[str, Any]:
    return changes | {"resume": True} if args.resume else changes


def _rerun_one(client: Client, job_id: int, changes: dict[str, Any]) -> Outcome:
    """Rerun one job. Unlike a bulk request, this one is refused with suggested fixes."""
    job = client.rerun(job_id, **changes)
    if job.warning:
        warn(job.warning)
    if job.snapshot and "snapshot" not in changes:
        print_note(_NEW_SNAPSHOT_HINT)
    return Outcome(job_ids=[job.id])


def _rerun_in_bulk(
    client: Client, refs: list[JobRef], changes: dict[str, Any], args: Namespace
) -> Outcome:
    """Rerun several jobs, or one as an array, and warn if the new jobs keep an old snapshot."""
    options = {"failed": args.failed, "failed_on": args.failed_on, "chain": args.chain}
    options["skip_cancelled"] = args.skip_cancelled
    names = [str(ref) for ref in refs]
    outcome = client.bulk("rerun", names, changes=changes, resume=args.resume, **options)
    if "snapshot" not in changes and _any_has_snapshot(client, outcome):
        warn("These reruns run the old code: the files that were sent with the original jobs.")
        print_note(_NEW_SNAPSHOT_HINT)
    return outcome


def _any_has_snapshot(client: Client, outcome: Outcome) -> bool:
    """Return whether a new job has a snapshot.

    To stay quick, only the first few jobs and the first member of each array are checked.
    """
    ids = {*outcome.job_ids[:_MAX_SNAPSHOT_CHECKS], *outcome.array_ids[:_MAX_SNAPSHOT_CHECKS]}
    return any(client.job(job_id).snapshot for job_id in ids)


def _print_outcome(outcome: Outcome, refs: Sequence[JobRef], verb: str, *, as_json: bool) -> int:
    """Print which jobs changed, like `Held 3 jobs: 7-9.`, and return the exit code."""
    ids = outcome.job_ids
    if as_json:
        print_json(outcome)
    elif len(ids) == 1:
        print_line(f"{verb} job {ids[0]}.")
    elif ids:
        print_line(f"{verb} {plural(len(ids), 'job')}: {format_ids(ids)}.")
    return _print_skipped(outcome, refs)


def _print_skipped(outcome: Outcome, refs: Sequence[JobRef]) -> int:
    """Explain which jobs the broker skipped, and return the exit code.

    The code is 1 if nothing changed, or if a job that was named by its own id was skipped. A range
    or an array is expected to hold jobs that the action does not apply to.
    """
    named = {ref.first for ref in refs if ref.first == ref.last and not ref.is_array}
    named_skips = [skip for skip in outcome.skipped if skip.job_id in named]
    if outcome.job_ids and outcome.skipped and not named_skips:
        first = outcome.skipped[0]
        count = plural(outcome.skipped_count, "job")
        print_note(f"Skipped {count}. {_skip_message(first.job_id, first.detail)}", "dim")
        return 0
    skips = named_skips[:_MAX_SKIPS_SHOWN] or outcome.skipped[:1]
    for skip in skips:
        print_note(_skip_message(skip.job_id, skip.detail))
    more = outcome.skipped_count - len(skips)
    if more > 0:
        print_note(f"{plural(more, 'more job')} stayed the same.", "dim")
    if not (outcome.job_ids or skips):
        print_note("The action applies to none of those jobs; see `gpudeck list`.")
    return 1 if named_skips or not outcome.job_ids else 0


def _skip_message(job_id: int, detail: str) -> str:
    return detail if str(job_id) in detail else f"Job {job_id}: {detail}"
