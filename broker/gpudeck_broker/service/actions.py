"""Cancel, hold, release, preempt, signal and edit, for one job or for many.

Which jobs a bulk action is for, and why it leaves some out.

Reruns many jobs at once, keeping their arrays and the dependencies among them.
"""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from gpudeck import limits
from gpudeck.errors import Refused
from gpudeck.models.access import Caller
from gpudeck.models.job import Outcome, Skipped
from gpudeck.models.request import Action, Selection
from gpudeck.models.state import State
from gpudeck.refs import parse_ref
from gpudeck_broker.core import actions
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.dependencies import parents_of
from gpudeck_broker.core.model import Job
from gpudeck_broker.service import revisions, submissions
from gpudeck_broker.service.auth import check_owner, not_theirs
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.queries import show_job
from gpudeck_broker.service.records import no_such_job
from gpudeck_broker.service.timings import Stopwatch
from gpudeck_broker.service.views import View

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
    first = (await submissions.enqueue(broker, draft, None, watch)).first_id
    new_ids = range(first, first + len(draft.indices))
    tally.job_ids += new_ids
    tally.array_ids += [first] if draft.is_array else []
    after.jobs |= zip((job.id for job in jobs), new_ids, strict=False)
    after.arrays.setdefault(jobs[0].array_id, []).append(f"A{first}" if draft.is_array else first)


# Other requests get their turn between the commits of a large action.
_JOBS_PER_COMMIT, _PAUSE_S = 5000, 0.01


async def act(
    broker: Broker, caller: Caller, action: str, job_id: int, reason: str | None = None
) -> View:
    found = await broker.records.job(job_id)
    check_owner(caller, found)

    def change(cluster: Cluster) -> None:
        job = cluster.find(job_id) or found
        if action == "cancel" and job.state.is_final:
            actions.stop_orphan(cluster, job_id)
        elif obstacle := actions.obstacle(action, job):
            raise Refused(obstacle, 409)
        else:
            actions.act(cluster, action, [job], caller.name, reason)

    await broker.writer.write(change)
    return show_job(broker, await broker.records.job(job_id))


async def send_signal(broker: Broker, caller: Caller, job_id: int, signal: str) -> View:
    """Send a signal to a running job, and record it once the agent has confirmed it."""
    job = await broker.records.job(job_id)
    await _signal(broker, caller, job, signal)
    return show_job(broker, await broker.records.job(job_id))


async def _signal(broker: Broker, caller: Caller, job: Job, signal: str) -> None:
    check_owner(caller, job)
    if obstacle := actions.obstacle("signal", job):
        raise Refused(obstacle, 409)
    assert job.live
    if obstacle := actions.signal_obstacle(broker.writer.peek(), job.live):
        raise Refused(obstacle, 409)
    await broker.signals.send(job.live.task.host, job.live.key, signal)
    await broker.writer.write(lambda c: c.emit("job_signalled", job, signal=signal, by=caller.name))


async def _signal_many(
    broker: Broker, caller: Caller, jobs: list[Job], signal: str, tally: Tally
) -> None:
    """Signal all the jobs at once, so that one slow host does not delay the others."""

    async def signal_one(job: Job) -> None:
        try:
            await _signal(broker, caller, job, signal)
            tally.job_ids.append(job.id)
        except Refused as refusal:
            tally.skip(job.id, str(refusal))

    await asyncio.gather(*map(signal_one, _permitted(caller, "signal", jobs, tally)))


async def bulk(broker: Broker, caller: Caller, action: Action, selection: Selection) -> Outcome:
    _check(action, selection)
    tally = Tally()
    ids = await named_ids(broker, selection, tally)
    if action == "rerun":
        await rerun_many(broker, caller, ids, selection, tally)
        return tally.outcome()
    if action == "cancel":
        ids = await _stop_orphans(broker, caller, ids, tally)
    jobs = await live_jobs(broker, ids, action, tally)
    if action == "signal" and selection.signal:
        await _signal_many(broker, caller, jobs, selection.signal, tally)
        return tally.outcome()
    if action == "edit":
        jobs = _permitted(caller, action, jobs, tally, selection.changes)
        await _edit_many(broker, jobs, selection, tally)
        return tally.outcome()
    # Those that would start next go last, lest stopping them make room for the rest.
    jobs = jobs if action == "release" else jobs[::-1]
    act_on = partial(_act_on, caller, action, selection.reason, tally)
    with broker.writer.rush() if len(jobs) > _JOBS_PER_COMMIT else nullcontext():
        for at in range(0, len(jobs), _JOBS_PER_COMMIT):
            await asyncio.sleep(_PAUSE_S if at else 0)
            await broker.writer.write(partial(act_on, jobs[at : at + _JOBS_PER_COMMIT]))
    return tally.outcome()


def _check(action: Action, selection: Selection) -> None:
    if not selection.jobs and not (action == "rerun" and selection.failed_on):
        raise Refused("jobs is empty; name the jobs by id (7), range (3-9) or array (A42).")
    if "dry_run" in selection.changes:
        raise Refused("A bulk action has no dry run; try the change on one job.")
    if action == "signal" and not selection.signal:
        raise Refused("signal is missing; give its name, like USR1.")
    if action == "edit" and not selection.changes:
        raise Refused("changes is empty; give the fields to change.")


async def _stop_orphans(broker: Broker, caller: Caller, ids: list[int], tally: Tally) -> list[int]:
    """Returns the other ids."""
    orphans = actions.orphans(await broker.writer.settled())
    stopped = {job.id for job in orphans if not not_theirs(caller, job)}.intersection(ids)

    def change(cluster: Cluster) -> None:
        for job_id in stopped:
            actions.stop_orphan(cluster, job_id)

    if stopped:
        await broker.writer.write(change)
        tally.job_ids += stopped
    return [job_id for job_id in ids if job_id not in stopped]


def _act_on(
    caller: Caller,
    action: str,
    reason: str | None,
    tally: Tally,
    jobs: Sequence[Job],
    cluster: Cluster,
) -> None:
    jobs = _permitted(caller, action, [cluster.find(job.id) or job for job in jobs], tally)
    jobs.sort(key=lambda job: job.id)
    actions.act(cluster, action, jobs, caller.name, reason)
    tally.job_ids += [job.id for job in jobs]


def _permitted(
    caller: Caller, action: str, jobs: Sequence[Job], tally: Tally, fields: Collection[str] = ()
) -> list[Job]:
    kept = []
    for job in jobs:
        if why := not_theirs(caller, job) or actions.obstacle(action, job, fields):
            tally.skip(job.id, why)
        else:
            kept.append(job)
    return kept


async def _edit_many(broker: Broker, jobs: list[Job], selection: Selection, tally: Tally) -> None:
    # Each running job is checked alone, since a time limit may suit one and not the next.
    groups = by_spec(job for job in jobs if not job.live) + [[job] for job in jobs if job.live]
    for group in groups:
        try:
            _, draft = await revisions.edit_draft(broker, group, selection.changes, Stopwatch())
            edited = set(await revisions.edit(broker, group, draft, selection.changes))
            why = "It started or changed meanwhile."
        except Refused as refusal:
            if len(groups) == 1:
                raise
            edited, why = set(), str(refusal)
        tally.job_ids += edited
        for job in (job for job in group if job.id not in edited):
            tally.skip(job.id, f"Job {job.id}: {why}")
