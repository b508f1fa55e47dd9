"""Which jobs a bulk action is for, and why it leaves some out."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpudeck import limits
from gpudeck.errors import Refused
from gpudeck.refs import parse_ref
from gpudeck.wire.job import Outcome, Skipped
from gpudeck.wire.request import Selection
from gpudeck_broker.core import actions
from gpudeck_broker.core.model import Job
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.records import no_such_job

_MOST_TOLD = 100
_MOST_NAMED = 10 * limits.ARRAY_SIZE


@dataclass
class Tally:
    job_ids: list[int] = field(default_factory=list)
    array_ids: list[int] = field(default_factory=list)
    skipped: dict[int, str] = field(default_factory=dict)
    skipped_count: int = 0

    def skip(self, job_id: int, detail: str) -> None:
        self.skipped_count += 1
        if len(self.skipped) < _MOST_TOLD:
            self.skipped[job_id] = detail

    def outcome(self) -> Outcome:
        return Outcome(
            job_ids=sorted(self.job_ids),
            array_ids=self.array_ids,
            skipped=[Skipped(job_id=n, detail=text) for n, text in sorted(self.skipped.items())],
            skipped_count=self.skipped_count,
        )


async def named_ids(broker: Broker, selection: Selection, tally: Tally) -> list[int]:
    """In order, each once. A range may reach beyond the last job."""
    ids: set[int] = set()
    named = 0
    for ref in dict.fromkeys(map(parse_ref, selection.jobs)):
        first, end = ref.first, min(ref.last + 1, broker.writer.next_saved_id)
        if ref.is_array:
            end = first + (await broker.records.array(first)).size
        if end <= max(first, 1):
            tally.skip(first, str(no_such_job(first)))
        if (named := named + max(0, end - first)) > _MOST_NAMED:
            raise Refused(f"One action takes at most {_MOST_NAMED:,} jobs; name fewer.")
        ids.update(range(max(first, 1), end))
    return sorted(ids)


async def live_jobs(broker: Broker, ids: Iterable[int], action: str, tally: Tally) -> list[Job]:
    """The others are noted as skipped."""
    live = (await broker.writer.settled()).jobs
    jobs = [live[job_id] for job_id in ids if job_id in live]
    ended = [job_id for job_id in ids if job_id not in live]
    for job in await any_jobs(broker, ended[:_MOST_TOLD], tally):
        tally.skip(job.id, actions.obstacle(action, job) or "")
    tally.skipped_count += len(ended[_MOST_TOLD:])
    return jobs


async def any_jobs(broker: Broker, ids: Iterable[int], tally: Tally) -> list[Job]:
    cluster = await broker.writer.settled()
    found = {job_id: cluster.find(job_id) for job_id in ids}
    if old := [job_id for job_id, job in found.items() if job is None]:
        found |= {job.id: job for job in await asyncio.to_thread(broker.history.jobs, old)}
    for job_id in [job_id for job_id in old if found[job_id] is None]:
        tally.skip(job_id, f"Job {job_id} is no longer kept.")
    return [job for job in found.values() if job]


def by_spec(jobs: Iterable[Job]) -> list[list[Job]]:
    groups: dict[int, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.spec.id, []).append(job)
    return list(groups.values())
