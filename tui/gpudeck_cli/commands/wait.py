"""Wait for jobs to end. Exits with 0 if all completed, and otherwise with the code of the first
that did not: its own, 128+N after signal N, or 1."""

import signal
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gpudeck import limits
from gpudeck.client.blocking import Client
from gpudeck.client.calls import POLL_S
from gpudeck.models.job import ArrayStatus, Job
from gpudeck.units import format_duration, parse_duration
from gpudeck_cli.connect import connect
from gpudeck_cli.following import detachable, finished, outlast
from gpudeck_cli.naming import ENDED_BADLY, add_jobs, is_single, look_up, refs_of
from gpudeck_cli.parser import Parser, reader
from gpudeck_cli.show.detail import tally
from gpudeck_cli.show.jobs import ending
from gpudeck_cli.terminal import print_json, say

EXAMPLES = """
gpudeck wait 7 && python plot.py
gpudeck wait A42 --timeout 2h
"""

_TIMED_OUT = 124  # as timeout(1) exits


class _TimeIsUp(BaseException):
    """Like KeyboardInterrupt, it must pass through whatever is running."""


def arguments(parser: Parser) -> None:
    add_jobs(parser)
    about = f"give up after this long, with exit code {_TIMED_OUT}"
    parser.add_argument("--timeout", type=reader(parse_duration), metavar="TIME", help=about)
    parser.add_json()


def run(args: Namespace) -> int:
    refs = refs_of(args.jobs)
    names = " ".join(map(str, refs))
    with connect(args.url) as client:
        # Looked up first, so that a wrong id or address fails now and is not waited out.
        awaited = look_up(client, refs)
        try:
            with detachable(names), _time_limit(None if _over(awaited) else args.timeout):
                ended = [_await(client, item) for item in awaited]
        except _TimeIsUp:
            say(f"Gave up on {names} after {format_duration(args.timeout)}; nothing was stopped.")
            return _TIMED_OUT
        codes = [_report(client, item) for item in ended]
    if args.json:
        print_json(ended[0] if is_single(refs) else ended)
    return next(filter(None, codes), 0)


def _over(items: Sequence[Job | ArrayStatus]) -> bool:
    return all(item.state.is_final if isinstance(item, Job) else item.is_final for item in items)


def _await(client: Client, item: Job | ArrayStatus) -> Job | ArrayStatus:
    if isinstance(item, Job):
        return item if item.state.is_final else finished(client, item.id)
    array_id = item.array_id
    while not item.is_final:
        item = outlast(lambda: client.array(array_id, wait_s=POLL_S))
    return item


def _report(client: Client, item: Job | ArrayStatus) -> int:
    if isinstance(item, Job):
        if item.wait_code:
            say(ending(item), "red")
        return item.wait_code
    if not (bad := sum(item.states.get(state, 0) for state in ENDED_BADLY)):
        return 0
    say(f"Array A{item.array_id} ended: {tally(item)}.", "red")
    oldest = outlast(
        lambda: client.jobs(array_id=item.array_id, states=ENDED_BADLY, limit=1, offset=bad - 1)
    )
    return _report(client, oldest.jobs[0]) if oldest.jobs else 1


@contextmanager
def _time_limit(seconds: float | None) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise _TimeIsUp

    if seconds is not None:
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, min(max(seconds, 1e-3), limits.SECONDS))
    try:
        yield
    finally:
        if seconds is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)
