"""Loads everything that the broker knows about one job."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gpudeck.client.asynchronous import AsyncClient
from gpudeck.errors import Refused
from gpudeck.models.history import Event
from gpudeck.models.job import ArrayStatus, Attempt, Job, JobPage, Output, Timing
from gpudeck.models.preflight import Why
from gpudeck.models.state import State
from gpudeck.refs import JobRef, parse_ref

T = TypeVar("T")

_RELATIVES_SHOWN = 12
_EVENTS_SHOWN = 200


@dataclass(frozen=True)
class JobDetails:
    """Everything that the job screen shows about one job, from the broker's latest answers."""

    job: Job
    attempts: Sequence[Attempt]
    events: Sequence[Event]
    timings: Sequence[Timing]
    why: Why | None
    output: Output | None
    parents: dict[JobRef, Job | ArrayStatus | None]
    """The first few dependencies. None stands for a range, or a job that the broker forgot."""
    dependants: JobPage


async def load_details(client: AsyncClient, job_id: int, last_lines: int) -> JobDetails:
    """Ask the broker for a job's details, with the last `last_lines` lines of its output."""
    job = await client.job(job_id)
    attempts, events, timings, why, dependants = await asyncio.gather(
        client.attempts(job_id),
        client.events(job_id=job_id, limit=_EVENTS_SHOWN),
        client.timings(job_id),
        _unless_refused(client.why(job_id)),
        client.dependants(job_id, limit=_RELATIVES_SHOWN),
    )
    output = None
    if attempts and job.state is not State.ASSIGNED:
        latest = attempts[-1].number
        output = await _unless_refused(
            client.output(job_id, lines=last_lines, attempt=latest, rank=job.cause_rank)
        )
    refs = [parse_ref(parent) for parent in job.parent_refs[:_RELATIVES_SHOWN]]
    found = await asyncio.gather(*(_load_parent(client, ref) for ref in refs))
    parents = dict(zip(refs, found, strict=True))
    return JobDetails(job, attempts, events, timings, why, output, parents, dependants)


async def _load_parent(client: AsyncClient, ref: JobRef) -> Job | ArrayStatus | None:
    if ref.is_array:
        return await _unless_refused(client.array(ref.first))
    return await _unless_refused(client.job(ref.first)) if ref.first == ref.last else None


async def _unless_refused(answer: Awaitable[T]) -> T | None:
    """Return the broker's answer, or None for a refusal, as of something that was pruned."""
    try:
        return await answer
    except Refused:
        return None
