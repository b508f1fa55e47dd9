"""Carries out users' actions on jobs, one at a time or in bulk.

The actions are cancel, hold, release, preempt, requeue and signal; in bulk, also edit and rerun,
whose single forms are in `revisions`. `core.actions` decides whether a job's state allows an
action. An action on one job fails if it does not. A bulk action skips that job, says why, and goes
on.
"""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from gpudeck import limits
from gpudeck.errors import Refused
from gpudeck.models.access import Caller
from gpudeck.models.actions import Action, Outcome, Selection, Skipped
from gpudeck.models.request import PARENT_FIELDS
from gpudeck.models.state import UNSUCCESSFUL_STATES, State
from gpudeck.refs import parse_ref
from gpudeck_broker.core import actions, multi_node, rules
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.errors import Conflict, NotFound
from gpudeck_broker.core.model import Job
from gpudeck_broker.service import revisions, submissions
from gpudeck_broker.service.arrays import latest_runs
from gpudeck_broker.service.auth import check_owner, ownership_error
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.metrics import Stopwatch
from gpudeck_broker.service.queries import show_job
from gpudeck_broker.service.records import no_such_job
from gpudeck_broker.service.revisions import RequestFields
from gpudeck_broker.service.views import View

# The errors for which a bulk action skips a job. Any other, such as an outage, ends the action.
_REFUSALS = (Refused, NotFound, Conflict)

_MAX_SELECTED_JOBS = 10 * limits.ARRAY_SIZE
_MAX_SKIP_REASONS = 100
_FAILED_ON_WINDOW_S = 86400
# Other requests get their turn between the commits of a large action.
_JOBS_PER_COMMIT = 5000
_PAUSE_BETWEEN_COMMITS_S = 0.01


async def act_on_job(
    broker: Broker, caller: Caller, action: str, job_id: int, reason: str | None = None
) -> View:
    """Cancel, hold, release, preempt or requeue one job, and return the updated job."""
    found = await broker.records.job(job_id)
    check_owner(caller, found)

    def change(cluster: Cluster) -> None:
        job = cluster.find(job_id) or found
        if action == "cancel" and job.state.is_final:
            # The job stays as it ended, but an attempt that was given up may still be running.
            actions.stop_orphan(cluster, job_id, caller.name)
            return
        conflict = actions.why_not_allowed(action, job, caller=caller)
        if conflict:
            raise Conflict(conflict)
        actions.apply_action(cluster, action, [job], caller, reason)

    await broker.writer.write(change)
    return show_job(broker, await broker.records.job(job_id))


async def send_signal(broker: Broker, caller: Caller, job_id: int, signal: str) -> View:
    """Send a signal to a running job, and record it once the agent has confirmed it."""
    job = await broker.records.job(job_id)
    await _signal_job(broker, caller, job, signal)
    return show_job(broker, await broker.records.job(job_id))


async def act_on_many(
    broker: Broker, caller: Caller, action: Action, selection: Selection
) -> Outcome:
    """Apply an action to the selected jobs, and report which were changed and which skipped."""
    _check_selection(action, selection)
    result = _BulkResult()
    job_ids = await _selected_ids(broker, selection, result)
    if selection.owner is not None:
        owned_ids = await _live_ids_of(broker, caller, selection.owner)
        job_ids = sorted(set(job_ids).intersection(owned_ids)) if selection.jobs else owned_ids
    if action == "rerun":
        await _rerun_many(broker, caller, job_ids, selection, result)
        return result.to_response()
    if action == "cancel":
        job_ids = await _stop_orphans(broker, caller, job_ids, result)
    jobs = await _find_live_jobs(broker, job_ids, action, result)
    if action == "signal" and selection.signal:
        await _signal_many(broker, caller, jobs, selection.signal, result)
    elif action == "edit":
        await _edit_many(broker, caller, jobs, selection.changes, result)
    else:
        await _change_states(broker, caller, action, jobs, selection.reason, result)
    return result.to_response()


@dataclass
class _BulkResult:
    """Collects what a bulk action did. Every skipped job is counted, and the first have reasons."""

    job_ids: list[int] = field(default_factory=list)
    array_ids: list[int] = field(default_factory=list)
    skip_reasons: dict[int, str] = field(default_factory=dict)
    skipped_count: int = 0

    def skip(self, job_id: int, reason: str) -> None:
        self.skipped_count += 1
        if len(self.skip_reasons) < _MAX_SKIP_REASONS:
            self.skip_reasons[job_id] = reason

    def to_response(self) -> Outcome:
        reasons = sorted(self.skip_reasons.items())
        return Outcome(
            job_ids=sorted(self.job_ids),
            array_ids=self.array_ids,
            skipped=[Skipped(job_id=job_id, detail=reason) for job_id, reason in reasons],
            skipped_count=self.skipped_count,
        )


# Selecting the jobs


def _check_selection(action: Action, selection: Selection) -> None:
    if action == "rerun" and selection.owner is not None:
        raise Refused(
            "owner selects only queued and running jobs, so it cannot be used with rerun; name "
            "the jobs."
        )
    if not (selection.jobs or selection.owner or (action == "rerun" and selection.failed_on)):
        raise Refused("jobs is empty; name the jobs by id (7), range (3-9) or array (A42).")
    if "dry_run" in selection.changes:
        raise Refused("A bulk action has no dry run; try the change on one job.")
    if action == "signal" and not selection.signal:
        raise Refused("signal is missing; give its name, like USR1.")
    if action == "edit" and not selection.changes:
        raise Refused("changes is empty; give the fields to change.")


async def _selected_ids(broker: Broker, selection: Selection, result: _BulkResult) -> list[int]:
    """Expand ids, ranges and arrays into sorted job ids. A range may reach beyond the last job."""
    job_ids: set[int] = set()
    count = 0
    for ref in dict.fromkeys(map(parse_ref, selection.jobs)):
        if ref.is_array:
            existing: Sequence[int] = (await latest_runs(broker, ref.first)).job_ids()
        else:
            existing = range(max(ref.first, 1), min(ref.last + 1, broker.writer.next_saved_id))
        if not existing:
            result.skip(ref.first, str(no_such_job(ref.first)))
        count += len(existing)
        if count > _MAX_SELECTED_JOBS:
            raise Refused(f"One action applies to at most {_MAX_SELECTED_JOBS:,} jobs; name fewer.")
        job_ids.update(existing)
    return sorted(job_ids)


async def _live_ids_of(broker: Broker, caller: Caller, owner: str) -> list[int]:
    """Return the sorted ids of all of a person's jobs that have not ended."""
    if not caller.may_change(owner):
        raise Refused(f"Only {owner} or an admin can change {owner}'s jobs.", 403)
    live = (await broker.writer.read_committed()).jobs.values()
    return sorted(job.id for job in live if job.spec.owner == owner)


async def _find_live_jobs(
    broker: Broker, job_ids: Sequence[int], action: str, result: _BulkResult
) -> list[Job]:
    """Return the jobs that have not ended, and skip the others."""
    live = (await broker.writer.read_committed()).jobs
    jobs = [live[job_id] for job_id in job_ids if job_id in live]
    ended_ids = [job_id for job_id in job_ids if job_id not in live]
    # Only the jobs whose reasons can be shown are worth reading from the database.
    for job in await _find_jobs(broker, ended_ids[:_MAX_SKIP_REASONS], result):
        result.skip(job.id, actions.why_not_allowed(action, job) or "")
    result.skipped_count += len(ended_ids[_MAX_SKIP_REASONS:])
    return jobs


async def _find_jobs(broker: Broker, job_ids: Sequence[int], result: _BulkResult) -> list[Job]:
    """Return the jobs, live or ended, and skip those that have been pruned."""
    jobs = await broker.records.jobs(job_ids)
    for job_id in sorted(set(job_ids).difference(job.id for job in jobs)):
        result.skip(job_id, f"Job {job_id} is no longer kept.")
    return jobs


def _eligible_jobs(
    caller: Caller,
    action: str,
    jobs: Sequence[Job],
    result: _BulkResult,
    edited_fields: Collection[str] = (),
) -> list[Job]:
    """Return the jobs whose owner and state allow the action, and skip the others."""
    eligible = []
    for job in jobs:
        reason = ownership_error(caller, job) or actions.why_not_allowed(
            action, job, edited_fields, caller
        )
        if reason:
            result.skip(job.id, reason)
        else:
            eligible.append(job)
    return eligible


def _group_by_spec(jobs: Iterable[Job]) -> list[list[Job]]:
    groups: dict[int, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.spec.id, []).append(job)
    return list(groups.values())


# Cancel, hold, release and preempt


async def _change_states(
    broker: Broker,
    caller: Caller,
    action: str,
    jobs: list[Job],
    reason: str | None,
    result: _BulkResult,
) -> None:
    """Apply an action to live jobs, in as many commits as their number needs."""

    def change(batch: list[Job], cluster: Cluster) -> None:
        current = [cluster.find(job.id) or job for job in batch]
        eligible = _eligible_jobs(caller, action, current, result)
        eligible.sort(key=lambda job: job.id)
        actions.apply_action(cluster, action, eligible, caller, reason)
        result.job_ids += [job.id for job in eligible]

    if action != "release":
        # The jobs that would start next go last, so that stopping them makes no room for the rest.
        jobs = jobs[::-1]
    with broker.writer.bulk_operation() if len(jobs) > _JOBS_PER_COMMIT else nullcontext():
        for start in range(0, len(jobs), _JOBS_PER_COMMIT):
            await asyncio.sleep(_PAUSE_BETWEEN_COMMITS_S if start else 0)
            await broker.writer.write(partial(change, jobs[start : start + _JOBS_PER_COMMIT]))


async def _stop_orphans(
    broker: Broker, caller: Caller, job_ids: list[int], result: _BulkResult
) -> list[int]:
    """Stop the given-up attempts of ended jobs among `job_ids`, and return the other ids."""
    orphaned_jobs = actions.orphaned_jobs(await broker.writer.read_committed())
    own_ids = {job.id for job in orphaned_jobs if not ownership_error(caller, job)}
    to_stop = own_ids.intersection(job_ids)

    def change(cluster: Cluster) -> None:
        for job_id in to_stop:
            actions.stop_orphan(cluster, job_id, caller.name)

    if to_stop:
        await broker.writer.write(change)
        result.job_ids += to_stop
    return [job_id for job_id in job_ids if job_id not in to_stop]


# Signal


async def _signal_many(
    broker: Broker, caller: Caller, jobs: list[Job], signal: str, result: _BulkResult
) -> None:
    """Signal all the jobs at once, so that one slow host does not delay the others."""

    async def signal_or_skip(job: Job) -> None:
        try:
            await _signal_job(broker, caller, job, signal)
            result.job_ids.append(job.id)
        except _REFUSALS as refusal:
            result.skip(job.id, str(refusal))

    await asyncio.gather(*map(signal_or_skip, _eligible_jobs(caller, "signal", jobs, result)))


async def _signal_job(broker: Broker, caller: Caller, job: Job, signal: str) -> None:
    check_owner(caller, job)
    conflict = actions.why_not_allowed("signal", job)
    if conflict:
        raise Conflict(conflict)
    assert job.live
    ranks = list(filter(multi_node.runs_command, multi_node.live_ranks(job.live)))
    for rank in ranks:
        conflict = actions.why_cannot_signal(broker.writer.peek(), rank)
        if conflict:
            raise Conflict(conflict)
    await asyncio.gather(*(broker.signals.send(rank.task.host, rank.key, signal) for rank in ranks))
    await broker.writer.write(
        lambda cluster: cluster.emit("job_signalled", job, signal=signal, by=caller.name)
    )


# Edit


async def _edit_many(
    broker: Broker, caller: Caller, jobs: list[Job], changes: RequestFields, result: _BulkResult
) -> None:
    """Edit jobs in groups that share a spec. With only one group, its refusal is the answer."""
    jobs = _eligible_jobs(caller, "edit", jobs, result, changes)
    groups = _group_by_spec(job for job in jobs if not job.live)
    # Each running job is checked alone, since a time limit may suit one and not the next.
    groups += [[job] for job in jobs if job.live]
    for group in groups:
        try:
            _, draft = await revisions.prepare_edit(broker, caller, group, changes, Stopwatch())
            edited_ids = set(await revisions.commit_edit(broker, group, draft, changes))
            skip_reason = "The job started or changed meanwhile."
        except _REFUSALS as refusal:
            if len(groups) == 1:
                raise
            edited_ids = set()
            skip_reason = str(refusal)
        result.job_ids += edited_ids
        for job in group:
            if job.id not in edited_ids:
                result.skip(job.id, f"Job {job.id}: {skip_reason}")


# Rerun


@dataclass
class _Replacements:
    """By the id of an old job or array, what a bulk rerun has queued in its place so far."""

    jobs: dict[int, int] = field(default_factory=dict)
    arrays: dict[int | None, list[int | str]] = field(default_factory=dict)

    def dependency_changes(self, job: Job) -> RequestFields:
        """Return the change that points a job's rerun at the reruns of its parents, if any."""
        changes: RequestFields = {}
        for name in PARENT_FIELDS:
            old: list[int | str] = []
            new: list[int | str] = []
            for ref in map(parse_ref, getattr(job.spec.request, name)):
                if ref.is_array:
                    old.append(str(ref))
                    new += self.arrays.get(ref.first, [str(ref)])
                else:
                    ids = range(ref.first, ref.last + 1)
                    old += ids
                    new += [self.jobs.get(job_id, job_id) for job_id in ids]
            if new != old:
                changes[name] = new
        return changes


async def _rerun_many(
    broker: Broker, caller: Caller, job_ids: list[int], selection: Selection, result: _BulkResult
) -> None:
    """Rerun jobs in order of id, keeping their arrays and the dependencies among them."""
    jobs = []
    for job in await _jobs_to_rerun(broker, job_ids, selection, result):
        reason = ownership_error(caller, job) or rules.why_only_an_admin_may_rerun(caller, job)
        if reason:
            result.skip(job.id, reason)
        else:
            jobs.append(job)
    changes = dict(selection.changes)
    if selection.resume:
        changes["resume"] = True
    replacements = _Replacements()
    groups = _group_by_spec(jobs)
    for group in groups:
        try:
            await _rerun_group(broker, caller, group, changes, replacements, result)
        except _REFUSALS as refusal:
            if len(groups) == 1:
                raise
            for job in group:
                result.skip(job.id, f"Job {job.id}: {refusal}")


async def _jobs_to_rerun(
    broker: Broker, job_ids: list[int], selection: Selection, result: _BulkResult
) -> list[Job]:
    """Narrow the named jobs by the selection's filters, and widen them by `chain`."""
    jobs = await _find_jobs(broker, job_ids, result)
    if selection.failed_on:
        since = broker.writer.clock() - _FAILED_ON_WINDOW_S
        jobs = await asyncio.to_thread(broker.history.failures_on, selection.failed_on, since)
        if selection.jobs:
            named_ids = set(job_ids)
            jobs = [job for job in jobs if job.id in named_ids]
    if selection.failed:
        jobs = [job for job in jobs if job.state in UNSUCCESSFUL_STATES]
    if selection.skip_cancelled:
        jobs = [job for job in jobs if job.state is not State.CANCELLED]
    if selection.chain:
        cause_ids = {job.id for job in jobs} | {job.array_id for job in jobs if job.array_id}
        jobs += await asyncio.to_thread(broker.history.cancelled_because_of, cause_ids)
    by_id = {job.id: job for job in jobs}
    return [by_id[job_id] for job_id in sorted(by_id)]


async def _rerun_group(
    broker: Broker,
    caller: Caller,
    jobs: list[Job],
    changes: RequestFields,
    replacements: _Replacements,
    result: _BulkResult,
) -> None:
    """Rerun jobs of one spec, as an array if there are several."""
    stopwatch = Stopwatch()
    changes = replacements.dependency_changes(jobs[0]) | changes
    as_array = len(jobs) > 1
    _, draft = await revisions.prepare_rerun(
        broker, caller, jobs, changes, stopwatch, as_array=as_array
    )
    first_id = (await submissions.enqueue(broker, draft, None, stopwatch)).first_id
    new_ids = range(first_id, first_id + len(draft.indices))
    result.job_ids += new_ids
    if draft.is_array:
        result.array_ids.append(first_id)
    replacements.jobs.update(zip((job.id for job in jobs), new_ids, strict=False))
    new_ref = f"A{first_id}" if draft.is_array else first_id
    replacements.arrays.setdefault(jobs[0].array_id, []).append(new_ref)
