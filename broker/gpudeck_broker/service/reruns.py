"""Reruns many jobs at once, keeping their arrays and the dependencies among them."""

import asyncio
from dataclasses import dataclass, field

from gpudeck.errors import Refused
from gpudeck.wire.access import Caller
from gpudeck.wire.request import Selection
from gpudeck.wire.state import State
from gpudeck_broker.core.model import Job
from gpudeck_broker.core.readiness import parents_of
from gpudeck_broker.service import revisions, submits
from gpudeck_broker.service.access import not_theirs
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.selection import Tally, any_jobs, by_spec
from gpudeck_broker.service.stopwatch import Stopwatch

_LATEST_FAILURES_S = 86400


@dataclass
class _Successors:
    """By the id of a job or an array, what now stands in its place."""

    jobs: dict[int, int] = field(default_factory=dict)
    arrays: dict[int | None, list[int | str]] = field(default_factory=dict)

    def parents(self, job: Job) -> revisions.Fields:
        jobs, arrays = parents_of(job.spec.request)
        if not any(n in self.jobs for n in jobs) and not any(n in self.arrays for n in arrays):
            return {}
        of_arrays = [new for n in sorted(arrays) for new in self.arrays.get(n, [f"A{n}"])]
        return {"depends_on": [self.jobs.get(n, n) for n in sorted(jobs)] + of_arrays}


async def rerun_many(
    broker: Broker, caller: Caller, ids: list[int], selection: Selection, tally: Tally
) -> None:
    jobs = []
    for job in await _choose(broker, ids, selection, tally):
        if why := not_theirs(caller, job):
            tally.skip(job.id, why)
        else:
            jobs.append(job)
    successors, groups = _Successors(), by_spec(jobs)
    changes = selection.changes | ({"resume": True} if selection.resume else {})
    for group in groups:
        try:
            await _rerun(broker, group, changes, successors, tally)
        except Refused as refusal:
            if len(groups) == 1:
                raise
            for job in group:
                tally.skip(job.id, f"Job {job.id}: {refusal}")


async def _choose(broker: Broker, ids: list[int], selection: Selection, tally: Tally) -> list[Job]:
    jobs = await any_jobs(broker, ids, tally)
    if host := selection.failed_on:
        since = broker.writer.clock() - _LATEST_FAILURES_S
        there = await asyncio.to_thread(broker.history.failures_on, host, since)
        named = set(ids)
        jobs = [job for job in there if job.id in named or not selection.jobs]
    if selection.failed:
        jobs = [job for job in jobs if job.state.is_final and job.state is not State.COMPLETED]
    if selection.chain:
        causes = {job.id for job in jobs} | {job.array_id for job in jobs if job.array_id}
        jobs += await asyncio.to_thread(broker.history.cancelled_because_of, causes)
    return sorted({job.id: job for job in jobs}.values(), key=lambda job: job.id)


async def _rerun(
    broker: Broker, jobs: list[Job], changes: revisions.Fields, after: _Successors, tally: Tally
) -> None:
    watch, changes = Stopwatch(), after.parents(jobs[0]) | changes
    _, draft = await revisions.rerun_draft(broker, jobs, changes, watch, as_array=len(jobs) > 1)
    first = (await submits.enqueue(broker, draft, None, watch)).first_id
    new_ids = range(first, first + len(draft.indices))
    tally.job_ids += new_ids
    tally.array_ids += [first] if draft.is_array else []
    after.jobs |= zip((job.id for job in jobs), new_ids, strict=False)
    after.arrays.setdefault(jobs[0].array_id, []).append(f"A{first}" if draft.is_array else first)
