"""The commands that collect what jobs produce: `wait`, `logs` and `fetch`."""

import signal
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gpudeck import limits
from gpudeck.ansi import draw, last_lines
from gpudeck.client.blocking import Client
from gpudeck.client.calls import POLL_S, LogCursor
from gpudeck.errors import Refused
from gpudeck.models.job import ArrayStatus, Job, LogChunk
from gpudeck.models.state import UNSUCCESSFUL_STATES, State
from gpudeck.staging.unpack import unpack
from gpudeck.units import format_duration, parse_duration
from gpudeck_cli.commands import Command
from gpudeck_cli.connect import connect
from gpudeck_cli.follow import LogFollower, detachable, retry_until_reachable, wait_for_job
from gpudeck_cli.job_refs import (
    add_job_argument,
    add_jobs_argument,
    expand_ref,
    flatten_refs,
    is_single_ref,
    look_up,
    members_in_states,
    single_job_id,
)
from gpudeck_cli.output.jobs import end_message, job_label, state_counts
from gpudeck_cli.parser import Parser, UsageError, argument_type, whole_number
from gpudeck_cli.terminal import has_colour, print_json, print_line, print_note, warn, write_bytes

_TIMEOUT_EXIT_CODE = 124  # as timeout(1) exits
_JSON_LINES = 1000


class WaitCommand(Command):
    """Wait for jobs to end.

    The exit code is 0 if all the jobs completed. Otherwise it comes from the first job that did
    not: that job's own exit code, 128+N if signal N killed it, or 1.
    """

    examples = """
    gpudeck wait 7 && python plot.py
    gpudeck wait A42 --timeout 2h
    """

    def add_arguments(self, parser: Parser) -> None:
        add_jobs_argument(parser)
        help_text = (
            f"stop waiting after this long, like 2h, and exit with code {_TIMEOUT_EXIT_CODE}"
        )
        parser.add_argument(
            "--timeout", type=argument_type(parse_duration), metavar="TIME", help=help_text
        )
        parser.add_json()

    def run(self, args: Namespace) -> int:
        refs = flatten_refs(args.jobs)
        names = " ".join(map(str, refs))
        with connect(args.url) as client:
            # Looked up first, so that a wrong id or address fails now and is not waited out.
            awaited = look_up(client, refs)
            try:
                with (
                    detachable(names),
                    _time_limit(None if _have_all_ended(awaited) else args.timeout),
                ):
                    ended = [_wait_for_end(client, item) for item in awaited]
            except _WaitTimeout:
                timeout = format_duration(args.timeout)
                print_note(f"Stopped waiting for {names} after {timeout}; nothing was cancelled.")
                return _TIMEOUT_EXIT_CODE
            codes = [_report_end(client, item) for item in ended]
        if args.json:
            print_json(ended[0] if is_single_ref(refs) else ended)
        return next(filter(None, codes), 0)


class _WaitTimeout(BaseException):
    """Raised at --timeout. Like KeyboardInterrupt, this must pass through any handler of errors."""


def _have_all_ended(items: Sequence[Job | ArrayStatus]) -> bool:
    return all(item.state.is_final if isinstance(item, Job) else item.is_final for item in items)


def _wait_for_end(client: Client, item: Job | ArrayStatus) -> Job | ArrayStatus:
    if isinstance(item, Job):
        return item if item.state.is_final else wait_for_job(client, item.id)
    array_id = item.array_id
    while not item.is_final:
        item = retry_until_reachable(lambda: client.array(array_id, wait_s=POLL_S))
    return item


def _report_end(client: Client, item: Job | ArrayStatus) -> int:
    """Report a job or an array that did not complete, and return the command's exit code.

    An array's code is that of its oldest member that did not complete.
    """
    if isinstance(item, Job):
        if item.wait_code:
            print_note(end_message(item), "red")
        return item.wait_code
    unsuccessful = sum(item.states.get(state, 0) for state in UNSUCCESSFUL_STATES)
    if not unsuccessful:
        return 0
    print_note(f"Array A{item.array_id} ended: {state_counts(item)}.", "red")
    oldest = retry_until_reachable(
        lambda: members_in_states(client, item, UNSUCCESSFUL_STATES, 1, offset=unsuccessful - 1)
    )
    return _report_end(client, oldest[0]) if oldest else 1


@contextmanager
def _time_limit(seconds: float | None) -> Iterator[None]:
    """Raise `_WaitTimeout` in the block after `seconds`, even in the middle of a request."""

    def on_alarm(*_: object) -> None:
        raise _WaitTimeout

    if seconds is not None:
        signal.signal(signal.SIGALRM, on_alarm)
        signal.setitimer(signal.ITIMER_REAL, min(max(seconds, 1e-3), limits.SECONDS))
    try:
        yield
    finally:
        if seconds is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)


class LogsCommand(Command):
    """Print a job's output.

    In a pipe or with -f, the exact bytes are printed. On a terminal, a progress bar is reduced to
    its last state. The logs of several jobs follow one another, with a heading for each on standard
    error.
    """

    examples = """
    gpudeck logs -f 7
    gpudeck logs 7 -n 20
    gpudeck logs A42 -n 1 --prefix | sort -k3
    gpudeck logs 7 --attempt 0 > first-try.log
    """

    def add_arguments(self, parser: Parser) -> None:
        add_jobs_argument(parser)
        add = parser.add_argument
        count = whole_number(0, 10**6)
        add(
            "-f",
            "--follow",
            action="store_true",
            help="keep printing new output until the job ends",
        )
        add(
            "-n",
            "--tail",
            type=count,
            metavar="N",
            help="print only the last N lines, as a terminal would show them",
        )
        add(
            "--attempt",
            type=count,
            metavar="N",
            help="print this attempt's log, counted from 0 (default: the latest)",
        )
        parser.add_rank()
        add("--prefix", action="store_true", help="start each line with its job's id and a tab")
        add("--json", action="store_true", help=f"print the last {_JSON_LINES:,} lines as JSON")

    def run(self, args: Namespace) -> None:
        refs = flatten_refs(args.jobs)
        if args.prefix and (args.follow or args.json):
            raise UsageError("--prefix cannot be combined with --follow or --json.")
        with connect(args.url) as client:
            jobs = [job for ref in refs for job in expand_ref(client, ref)]
            for job in jobs:
                if args.json:
                    lines = _JSON_LINES if args.tail is None else args.tail
                    print_json(
                        client.output(job.id, lines=lines, attempt=args.attempt, rank=args.rank),
                        indent=None,
                    )
                    continue
                if len(jobs) > 1 and not args.prefix:
                    print_note(f"==> {job.id}  {job_label(job)}", "bold")
                if args.follow:
                    with detachable(" ".join(map(str, refs))):
                        _follow_log(client, job.id, args)
                else:
                    _print_log(client, job, args)


def _follow_log(client: Client, job_id: int, args: Namespace) -> None:
    """Stream a job's log, from its start or its last lines, until the job ends."""
    end = retry_until_reachable(lambda: _log_end(client, job_id, args))
    if args.tail is not None:
        # An open last line is left open, for what follows to finish or redraw.
        text = "\n".join(_last_lines(client, job_id, args.rank, end, args.tail))
        line_end = end.data if text and end.data in b"\r\n" else b""
        write_bytes(text.encode() + line_end)
    cursor = LogCursor(job_id, end.attempt, 0 if args.tail is None else end.size, rank=args.rank)
    LogFollower(client).copy(cursor, one_attempt=args.attempt is not None)
    job = retry_until_reachable(lambda: client.job(job_id))
    if job.state.is_final and args.attempt in (None, job.attempt):
        print_note(end_message(job), "red" if job.wait_code else "dim")
        _point_to_failed_rank(job, args.rank)


def _point_to_failed_rank(job: Job, shown_rank: int) -> None:
    """Say where the error is, if another rank than the one shown made the job fail."""
    rank = next((task.rank for task in job.tasks if task.is_cause), shown_rank)
    if job.wait_code and rank != shown_rank:
        print_note(f"`gpudeck logs {job.id} --rank {rank}` has that rank's log.", "dim")


def _print_log(client: Client, job: Job, args: Namespace) -> None:
    """Print a job's log as far as it has been written."""
    end = _log_end(client, job.id, args)
    prefix = f"{job.id}\t" if args.prefix else ""
    if args.tail is not None:
        _print_lines(_last_lines(client, job.id, args.rank, end, args.tail), prefix)
    elif prefix or sys.stdout.isatty():
        _print_rendered(_read_blocks(client, job.id, args.rank, end.attempt, 0, end.size), prefix)
    else:
        for block in _read_blocks(client, job.id, args.rank, end.attempt, 0, end.size):
            write_bytes(block)
    if job.state is State.QUEUED and not end.size:
        print_note(f"Job {job.id} has not started; `gpudeck logs -f {job.id}` waits for it.", "dim")
    elif job.state.is_final and job.wait_code and end.attempt == job.attempt:
        print_note(end_message(job), "red")
        _point_to_failed_rank(job, args.rank)


def _log_end(client: Client, job_id: int, args: Namespace) -> LogChunk:
    """Fetch the last byte of a log, which comes with the log's size and attempt number."""
    end = client.read_log(job_id, attempt=args.attempt, rank=args.rank, offset=-1)
    if end.pruned:
        print_note(
            f"The log of job {job_id} has been deleted, because it was older than the broker "
            "keeps logs.",
            "yellow",
        )
    return end


def _last_lines(client: Client, job_id: int, rank: int, end: LogChunk, count: int) -> list[str]:
    """Return the last `count` lines of a log, as a terminal would show them."""

    def read(offset: int, length: int) -> bytes:
        return b"".join(_read_blocks(client, job_id, rank, end.attempt, offset, offset + length))

    return last_lines(read, end.size, count, keep_colours=has_colour(sys.stdout))[0]


def _read_blocks(
    client: Client, job_id: int, rank: int, attempt: int, offset: int, end: int
) -> Iterator[bytes]:
    """Yield the bytes of a log from `offset` to `end`, one request at a time."""
    while offset < end:
        limit = min(end - offset, limits.LOG_CHUNK_BYTES)
        data = client.read_log(job_id, attempt=attempt, rank=rank, offset=offset, limit=limit).data
        if not data:
            return
        offset += len(data)
        yield data


def _print_rendered(blocks: Iterable[bytes], prefix: str) -> None:
    """Print a log as a terminal would show it, so that a progress bar takes one line."""
    colours = has_colour(sys.stdout)
    rest = b""
    for block in blocks:
        whole, newline, rest = (rest + block).rpartition(b"\n")
        _print_lines(draw(whole + newline, keep_colours=colours), prefix)
        rest = rest[-limits.LOG_CHUNK_BYTES :]
    _print_lines(draw(rest, keep_colours=colours), prefix)


def _print_lines(lines: list[str], prefix: str) -> None:
    if lines:
        text = "\n".join(prefix + line for line in lines)
        print(text, end="\x1b[0m\n" if has_colour(sys.stdout) else "\n")


class FetchCommand(Command):
    """Download the files that a job wrote in its private folder or its checkpoint folder.

    With one job and one PATH, the file or folder is saved at the same path here. Otherwise each
    job's files are saved in job-ID/.
    """

    examples = """
    gpudeck fetch 7
    gpudeck fetch 7 out/model.pt
    gpudeck fetch 7 --checkpoint
    gpudeck fetch A42 metrics.json -o results
    """

    def add_arguments(self, parser: Parser) -> None:
        add = parser.add_argument
        add_job_argument(parser)
        add("path", nargs="?", metavar="PATH", help="download only this file or folder")
        add(
            "--checkpoint",
            action="store_true",
            help="download from the job's checkpoint folder instead of its private folder",
        )
        parser.add_rank()
        add("-o", "--output", type=Path, metavar="DIR", help="save the files in this folder")

    def run(self, args: Namespace) -> int:
        base = args.output or Path()
        with connect(args.url) as client:
            job_id = single_job_id([args.job])
            if job_id is not None:
                folder = base if args.path or args.output else base / f"job-{job_id}"
                return _fetch_files(client, job_id, args, folder)
            ids = [job.id for job in expand_ref(client, args.job)]
            return max(_fetch_files(client, job_id, args, base / f"job-{job_id}") for job_id in ids)


def _fetch_files(client: Client, job_id: int, args: Namespace, folder: Path) -> int:
    """Download one job's files into `folder`, print their paths, and return the exit code."""
    try:
        unpacked = unpack(
            client.fetch(job_id, args.path, checkpoint=args.checkpoint, rank=args.rank), folder
        )
    except Refused as refusal:  # the other jobs' files are still to be fetched
        print_note(str(refusal))
        return 1
    for name in unpacked.written:
        print_line(str(folder / name))
    for name in unpacked.skipped:
        warn(
            f"{name} was skipped, because it is not a regular file or its path leads outside "
            f"{folder}."
        )
    for message in unpacked.unreadable:
        warn(message)
    if unpacked.unreadable:
        return 1
    if not unpacked.written:
        print_note(f"Job {job_id} wrote no file there.")
    return 0
