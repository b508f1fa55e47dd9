"""Print a job's output: its exact bytes in a pipe or with -f, and as drawn on a terminal.

With several jobs, their logs come one after another, and a heading for each on standard error.
"""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator

from gpudeck import limits
from gpudeck.ansi import draw, last_lines
from gpudeck.client.blocking import Client
from gpudeck.client.calls import LogCursor
from gpudeck.models.job import Job, LogChunk
from gpudeck.models.state import State
from gpudeck_cli.connect import connect
from gpudeck_cli.following import Follower, detachable, outlast, write_bytes
from gpudeck_cli.naming import add_jobs, jobs_of, refs_of
from gpudeck_cli.parser import Parser, whole_number
from gpudeck_cli.show.jobs import ending, label
from gpudeck_cli.terminal import has_colour, print_json, say

EXAMPLES = """
gpudeck logs -f 7
gpudeck logs 7 -n 20
gpudeck logs 7 --attempt 0 > first-try.log
"""

_JSON_LINES = 1000


def arguments(parser: Parser) -> None:
    add_jobs(parser)
    add, count = parser.add_argument, whole_number(0, 10**6)
    add("-f", "--follow", action="store_true", help="go on until the job ends")
    add("-n", "--tail", type=count, metavar="N", help="the last N lines, as drawn")
    add("--attempt", type=count, metavar="N", help="an earlier attempt; the first is 0")
    add("--json", action="store_true", help=f"print the last lines ({_JSON_LINES:,}) as JSON")


def run(args: Namespace) -> None:
    refs = refs_of(args.jobs)
    with connect(args.url) as client:
        jobs = [job for ref in refs for job in jobs_of(client, ref)]
        for job in jobs:
            if args.json:
                lines = _JSON_LINES if args.tail is None else args.tail
                print_json(client.output(job.id, lines=lines, attempt=args.attempt), indent=None)
                continue
            if len(jobs) > 1:
                say(f"==> {job.id}  {label(job)}", "bold")
            if args.follow:
                with detachable(" ".join(map(str, refs))):
                    _follow(client, job.id, args)
            else:
                _print(client, job, args)


def _follow(client: Client, job_id: int, args: Namespace) -> None:
    end = outlast(lambda: _end_of(client, job_id, args.attempt))
    if args.tail is not None:
        # An open last line is left open, for what follows to finish or redraw.
        text = "\n".join(_tail(client, job_id, end, args.tail))
        write_bytes(text.encode() + (end.data if text and end.data in b"\r\n" else b""))
    cursor = LogCursor(job_id, end.attempt, 0 if args.tail is None else end.size)
    Follower(client).copy(cursor, one_attempt=args.attempt is not None)
    job = outlast(lambda: client.job(job_id))
    if job.state.is_final and args.attempt in (None, job.attempt):
        say(ending(job), "red" if job.wait_code else "dim")


def _print(client: Client, job: Job, args: Namespace) -> None:
    end = _end_of(client, job.id, args.attempt)
    if args.tail is not None:
        _print_lines(_tail(client, job.id, end, args.tail))
    elif sys.stdout.isatty():
        _print_drawn(_blocks(client, job.id, end.attempt, 0, end.size))
    else:
        for block in _blocks(client, job.id, end.attempt, 0, end.size):
            write_bytes(block)
    if job.state is State.QUEUED and not end.size:
        say(f"Job {job.id} has not started; `gpudeck logs -f {job.id}` waits for it.", "dim")
    elif job.state.is_final and job.wait_code and end.attempt == job.attempt:
        say(ending(job), "red")


def _end_of(client: Client, job_id: int, attempt: int | None) -> LogChunk:
    end = client.read_log(job_id, attempt=attempt, offset=-1)
    if end.pruned:
        say(f"The log of job {job_id} has been deleted, as the broker's retention says.", "yellow")
    return end


def _tail(client: Client, job_id: int, end: LogChunk, count: int) -> list[str]:
    def read(offset: int, length: int) -> bytes:
        return b"".join(_blocks(client, job_id, end.attempt, offset, offset + length))

    return last_lines(read, end.size, count, keep_colours=has_colour(sys.stdout))[0]


def _blocks(client: Client, job_id: int, attempt: int, offset: int, end: int) -> Iterator[bytes]:
    while offset < end:
        limit = min(end - offset, limits.LOG_CHUNK_BYTES)
        if not (data := client.read_log(job_id, attempt=attempt, offset=offset, limit=limit).data):
            return
        offset += len(data)
        yield data


def _print_drawn(blocks: Iterable[bytes]) -> None:
    colours, rest = has_colour(sys.stdout), b""
    for block in blocks:
        whole, newline, rest = (rest + block).rpartition(b"\n")
        _print_lines(draw(whole + newline, keep_colours=colours))
        rest = rest[-limits.LOG_CHUNK_BYTES :]
    _print_lines(draw(rest, keep_colours=colours))


def _print_lines(lines: list[str]) -> None:
    if lines:
        print("\n".join(lines), end="\x1b[0m\n" if has_colour(sys.stdout) else "\n")
