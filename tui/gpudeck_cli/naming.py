"""The jobs that ids, ranges and arrays stand for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from gpudeck import limits
from gpudeck.errors import BadValue, GpudeckError
from gpudeck.models.state import State
from gpudeck.refs import JobRef, parse_ref
from gpudeck_cli.parser import Parser, reader

if TYPE_CHECKING:
    from gpudeck.client.blocking import Client
    from gpudeck.models.job import ArrayStatus, Job
    from gpudeck_cli.glance import Glance

ENDED_BADLY = [state for state in State if state.is_final and state is not State.COMPLETED]
_PAGE = 2000


def add_jobs(parser: Parser, *, optional: bool = False) -> None:
    parser.add_argument(
        "jobs",
        nargs="*" if optional else "+",
        type=reader(_refs),
        metavar="JOB",
        help="an id (7), a range (3-9) or an array (A42)",
    )


def refs_of(given: Sequence[list[JobRef]]) -> list[JobRef]:
    return [ref for refs in given for ref in refs]


def _refs(text: str) -> list[JobRef]:
    return [parse_ref(part) for part in text.strip(",").split(",")]


@reader
def one_id(text: str) -> int:
    if (job_id := only_id([parse_ref(text)])) is None:
        raise BadValue(f"{text!r} is more than one job; give one id, like 7")
    return job_id


def only_id(refs: Sequence[JobRef]) -> int | None:
    """The id, if just one job is named."""
    return refs[0].first if is_single(refs) and not refs[0].is_array else None


def is_single(refs: Sequence[JobRef]) -> bool:
    """One id or one array, whose JSON is an object and not a list."""
    return len(refs) == 1 and refs[0].first == refs[0].last


def look_up(client: Client, refs: Sequence[JobRef]) -> list[Job | ArrayStatus]:
    """An array stays one item."""
    found: list[Job | ArrayStatus] = []
    for ref in refs:
        found += [client.array(ref.first)] if ref.is_array else jobs_of(client, ref)
    return found


def jobs_of(client: Client, ref: JobRef) -> list[Job]:
    """Oldest first."""
    if ref.is_array:
        client.array(ref.first)
        return list(newest_first(client, array_id=ref.first))[::-1]
    if ref.first == ref.last:
        return [client.job(ref.first)]
    size = min(_PAGE, ref.last - ref.first + 2)
    below = newest_first(client, size, before_id=min(ref.last + 1, limits.LARGEST_ID))
    if not (found := list(takewhile(lambda job: job.id >= ref.first, below))):
        raise GpudeckError(f"There is no job from {ref.first} to {ref.last}; see `gpudeck list`.")
    return found[::-1]


def newest_first(client: Client | Glance, size: int = _PAGE, **filters: Any) -> Iterator[Job]:
    """Pages by id, so that a job submitted meanwhile makes none show twice."""
    while True:
        page = client.jobs(limit=size, **filters).jobs
        yield from page
        if len(page) < size:
            return
        filters["before_id"] = page[-1].id
