"""Job references on the command line (`7`, `3-9`, `A42`), and the jobs that they stand for."""

from collections.abc import Sequence
from itertools import takewhile

from gpudeck import limits
from gpudeck.client.blocking import JOBS_PER_PAGE, Client, newest_first
from gpudeck.errors import BadValue, GpudeckError
from gpudeck.models.job import ArrayStatus, Job
from gpudeck.models.state import State
from gpudeck.refs import JobRef, parse_ref
from gpudeck_cli.parser import Parser, argument_type

_JOB_HELP = "an id (7), a range (3-9) or an array (A42)"


def add_job_argument(parser: Parser) -> None:
    """Add the JOB operand of a command that takes one reference."""
    parser.add_argument("job", type=argument_type(parse_ref), metavar="JOB", help=_JOB_HELP)


def add_jobs_argument(parser: Parser, *, optional: bool = False) -> None:
    """Add the JOB operands. Each may list several references, separated by commas."""
    parser.add_argument(
        "jobs",
        nargs="*" if optional else "+",
        type=argument_type(_parse_refs),
        metavar="JOB",
        help=_JOB_HELP,
    )


def flatten_refs(given: Sequence[list[JobRef]]) -> list[JobRef]:
    """Join the parsed JOB operands into one list of references."""
    return [ref for refs in given for ref in refs]


@argument_type
def parse_job_id(text: str) -> int:
    """Parse an argument that must name exactly one job."""
    job_id = single_job_id([parse_ref(text)])
    if job_id is None:
        raise BadValue(f"{text!r} is more than one job; give one id, like 7")
    return job_id


def single_job_id(refs: Sequence[JobRef]) -> int | None:
    """Return the job's id if `refs` name exactly one job, and otherwise None."""
    return refs[0].first if is_single_ref(refs) and not refs[0].is_array else None


def is_single_ref(refs: Sequence[JobRef]) -> bool:
    """Return whether `refs` are one id or one array, whose JSON is an object and not a list."""
    return len(refs) == 1 and refs[0].first == refs[0].last


def look_up(client: Client, refs: Sequence[JobRef]) -> list[Job | ArrayStatus]:
    """Fetch what `refs` name: each job of an id or a range, and one summary for each array."""
    found: list[Job | ArrayStatus] = []
    for ref in refs:
        found += [client.array(ref.first)] if ref.is_array else expand_ref(client, ref)
    return found


def expand_ref(client: Client, ref: JobRef) -> list[Job]:
    """Fetch every job of an id, a range or an array, in order. A member is its latest run."""
    if ref.is_array:
        return latest_runs(client, client.array(ref.first))
    if ref.first == ref.last:
        return [client.job(ref.first)]
    # One more than the range holds, so that the first page shows where the range ends.
    page_size = min(JOBS_PER_PAGE, ref.last - ref.first + 2)
    older = newest_first(client, page_size, before_id=min(ref.last + 1, limits.LARGEST_ID))
    found = list(takewhile(lambda job: job.id >= ref.first, older))
    if not found:
        raise GpudeckError(f"There is no job from {ref.first} to {ref.last}; see `gpudeck list`.")
    return found[::-1]


def latest_runs(client: Client, array: ArrayStatus) -> list[Job]:
    """Fetch an array's members in order, with a rerun in place of each that did not complete."""
    if not array.reruns:  # as ever with an older broker, which has no route for the members
        return list(newest_first(client, array_id=array.array_id))[::-1]
    offsets = range(0, array.count, JOBS_PER_PAGE)
    pages = (
        client.members(array.array_id, limit=JOBS_PER_PAGE, offset=offset) for offset in offsets
    )
    return [job for page in pages for job in page.jobs]


def members_in_states(
    client: Client, array: ArrayStatus, states: Sequence[State], limit: int, offset: int = 0
) -> list[Job]:
    """Fetch a page of the members whose latest run is in one of `states`, the last member first."""
    if not array.reruns:
        return client.jobs(array_id=array.array_id, states=states, limit=limit, offset=offset).jobs
    matching = [job for job in reversed(latest_runs(client, array)) if job.state in states]
    return matching[offset : offset + limit]


def _parse_refs(text: str) -> list[JobRef]:
    return [parse_ref(part) for part in text.strip(",").split(",")]
