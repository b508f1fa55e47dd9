"""What submit, edit and rerun do with the broker's answer."""

from argparse import Namespace
from collections.abc import Sequence

from gpudeck.client.blocking import Client
from gpudeck.models.preflight import Preflight
from gpudeck_cli.following import detachable, run_through
from gpudeck_cli.parser import Parser
from gpudeck_cli.show.problems import say_problems
from gpudeck_cli.show.timings import timing_lines
from gpudeck_cli.show.verdicts import print_preflight
from gpudeck_cli.terminal import line, print_json, say


def add_answer_flags(parser: Parser, *, can_wait: bool) -> None:
    add = parser.add_argument
    add("--dry-run", action="store_true", help="say what would happen, and change nothing")
    if can_wait:
        add("-w", "--wait", action="store_true", help="print its output; exit with its code")
    parser.add_json()


def show_dry_run(preflight: Preflight, args: Namespace, *, timings: bool = False) -> int:
    if args.json:
        print_json(preflight)
    else:
        print_preflight(preflight)
        if timings:
            for text in ["", *timing_lines(preflight.timings)]:
                line(text)
        if preflight.validation.problems:
            say("")
        say_problems(preflight.validation.problems)
    return 0 if preflight.ok else 1


def attend(client: Client, names: Sequence[str], job_ids: Sequence[int]) -> int:
    """For --wait, which leaves standard output to the jobs."""
    name = " ".join(names)
    with detachable(name):
        say(f"Submitted {'job ' if name.isdigit() else ''}{name}.", "dim")
        return run_through(client, job_ids)
