"""Cancel, hold, release, preempt, signal and edit, for one job or for many."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from functools import partial

from gpudeck.errors import Refused
from gpudeck.wire.access import Caller
from gpudeck.wire.job import Outcome
from gpudeck.wire.request import Action, Selection
from gpudeck_broker.core import actions, running
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Job
from gpudeck_broker.service import reruns, revisions
from gpudeck_broker.service.access import check_owner, not_theirs
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.queries import show_job
from gpudeck_broker.service.selection import Tally, by_spec, live_jobs, named_ids
from gpudeck_broker.service.stopwatch import Stopwatch
from gpudeck_broker.service.views.encoding import View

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
    if obstacle := running.signal_obstacle(broker.writer.peek(), job.live):
        raise Refused(obstacle, 409)
    await broker.signals.send(job.live.host, job.live.key, signal)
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
        await reruns.rerun_many(broker, caller, ids, selection, tally)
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
