"""What cancel, hold, release, preempt, edit and rerun share."""

from argparse import Namespace
from collections.abc import Sequence

from gpudeck.models.job import Outcome
from gpudeck.models.request import Action
from gpudeck.refs import JobRef
from gpudeck.units import plural
from gpudeck_cli.connect import connect
from gpudeck_cli.naming import add_jobs, refs_of
from gpudeck_cli.parser import Parser
from gpudeck_cli.show.values import some_ids
from gpudeck_cli.terminal import line, print_json, say

_MOST_SKIPS_SAID = 5


def arguments(parser: Parser) -> None:
    add_jobs(parser)
    parser.add_json()


def act(args: Namespace, action: Action, done: str, reason: str | None = None) -> int:
    refs = refs_of(args.jobs)
    with connect(args.url) as client:
        outcome = client.bulk(action, [str(ref) for ref in refs], reason=reason)
    return report(outcome, refs, done, as_json=args.json)


def report(outcome: Outcome, refs: Sequence[JobRef], done: str, *, as_json: bool) -> int:
    ids = outcome.job_ids
    if as_json:
        print_json(outcome)
    elif ids:
        line(f"{done} {'job' if len(ids) == 1 else plural(len(ids), 'job') + ':'} {some_ids(ids)}.")
    return say_skipped(outcome, refs)


def say_skipped(outcome: Outcome, refs: Sequence[JobRef]) -> int:
    """The exit code: 1 if nothing changed, or a job named by its own id was passed over."""
    named = {ref.first for ref in refs if ref.first == ref.last and not ref.is_array}
    missed = [skip for skip in outcome.skipped if skip.job_id in named]
    if outcome.job_ids and outcome.skipped and not missed:
        first = outcome.skipped[0]
        passed = plural(outcome.skipped_count, "job")
        say(f"Passed over {passed}. {_sentence(first.job_id, first.detail)}", "dim")
        return 0
    skips = missed[:_MOST_SKIPS_SAID] or outcome.skipped[:1]
    for skip in skips:
        say(_sentence(skip.job_id, skip.detail))
    if (more := outcome.skipped_count - len(skips)) > 0:
        say(f"{plural(more, 'more job')} stayed the same.", "dim")
    if not (outcome.job_ids or skips):
        say("It applies to none of those jobs; see `gpudeck list`.")
    return int(not outcome.job_ids or bool(missed))


def _sentence(job_id: int, detail: str) -> str:
    return detail if str(job_id) in detail else f"Job {job_id}: {detail}"
