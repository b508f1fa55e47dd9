"""Dependencies between jobs: which jobs wait for which, and what a parent's end means for them.

A request names its parents, which are jobs or whole arrays, in several fields. A job may be
scheduled once every parent meets the condition of its field:

    depends_on, input_from   the parent has completed; an array has when all its members have
    after_end                the parent has ended, in any way
    after_failure            the parent has ended without completing; an array, with such a member
    after_each               the array's member with the job's own index has completed

- `depends_on_any_exit` makes `depends_on` mean the same as `after_end`.
- A parent that can no longer meet its condition cancels its children at once, and they cancel
  theirs.
- A retry or a requeue is not an end, so the children go on waiting.
- A rerun stands in for an array's member only if it was submitted before the child.
- Parents are always older than their children, so there can be no cycle. The preflight sees to it.

`Parents` and `failure_from_parents` judge a request when it is submitted or edited. From then on
the `DependencyIndex` tracks the parents that are still live. This module only decides: `lifecycle`
cancels or unblocks the children.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

from gpudeck import limits
from gpudeck.models.request import PARENT_FIELDS, JobRequest
from gpudeck.models.state import Ending, State
from gpudeck.refs import JobRef, parse_ref
from gpudeck_broker.core.id_ranges import (
    BlockStatus,
    LiveIds,
    aligned_blocks,
    blocks_containing,
    merge_ranges,
)
from gpudeck_broker.core.model import Job, JobArray, RunOutcome

Condition = Literal["completed", "ended", "failed", "member"]
"""What a child needs of a parent. "member" applies to arrays only."""

_CONDITIONS: dict[str, Condition] = {
    "depends_on": "completed",
    "input_from": "completed",
    "after_end": "ended",
    "after_failure": "failed",
    "after_each": "member",
}

BarrierKey = tuple[int, int | None]
"""A spec's id, and an array index if the spec's members each have parents of their own."""


class Dependency(NamedTuple):
    """One parent or range of parents in a request, with the condition that the child sets."""

    ref: JobRef
    condition: Condition
    field: str

    @property
    def ids(self) -> range:
        return range(self.ref.first, self.ref.last + 1)


def has_parents(request: JobRequest) -> bool:
    """Whether a request depends on anything."""
    return any(getattr(request, name) for name in PARENT_FIELDS)


def dependencies_of(request: JobRequest) -> list[Dependency]:
    """Return the parents that a request names, without expanding its ranges."""
    found = []
    for name in PARENT_FIELDS:
        for ref in map(parse_ref, getattr(request, name)):
            condition = _CONDITIONS[name]
            if name == "depends_on" and request.depends_on_any_exit:
                condition = "ended"
            elif condition == "member" and not ref.is_array:
                condition = "completed"
            found.append(Dependency(ref, condition, name))
    return found


def job_ranges(dependencies: list[Dependency]) -> list[range]:
    """Return the ids of the parents that are jobs, in order and each once."""
    return merge_ranges(each.ids for each in dependencies if not each.ref.is_array)


def input_ids(request: JobRequest) -> list[int]:
    """Return the jobs whose outputs a request takes, in the order given and each once."""
    refs = [ref for ref in map(parse_ref, request.input_from) if not ref.is_array]
    return list(dict.fromkeys(n for ref in refs for n in range(ref.first, ref.last + 1)))


def has_too_many_parents(request: JobRequest) -> bool:
    """Whether a request is past the limit on parents. Its ranges are counted, not expanded."""
    return sum(len(each.ids) for each in dependencies_of(request)) > limits.DEPENDENCIES


# Judging a new request


class Member(NamedTuple):
    """One member of a parent array: the job in memory, or else its final state."""

    id: int
    found: Job | State


@dataclass
class Parents:
    """What the broker has found out about each parent of a new request.

    A parent in memory is held as an object, so that its state is still true when it is next read.
    An older job is only a `State`, and None stands for a parent that does not exist.
    """

    jobs: dict[int, Job | State | None] = field(default_factory=dict)
    """By id, the jobs that were not live, and all those of `input_from`.

    Of a long range, the first job in each final state stands for the others.
    """
    arrays: dict[int, JobArray | None] = field(default_factory=dict)
    blocks: list[BlockStatus] = field(default_factory=list)
    """The blocks of ids that hold the jobs, which record the ends that come after the lookup."""
    members: dict[int, dict[int | None, Member]] = field(default_factory=dict)
    """For each array of `after_each`, its members by index."""
    reruns: dict[int, list[Job]] = field(default_factory=dict)
    """For each array, the latest run of each unsuccessful member that has been rerun."""

    def unknown(self) -> list[str]:
        """Return the parents that do not exist, as a user writes them: "7", "A42"."""
        jobs = [str(n) for n in sorted(n for n, found in self.jobs.items() if found is None)]
        return jobs + [f"A{n}" for n, found in sorted(self.arrays.items()) if found is None]


def with_live_reruns(request: JobRequest, parents: Parents, older_than: float) -> JobRequest:
    """Return a request that also names the unfinished reruns of its parent arrays.

    They are written into the request because a restart rebuilds the index from the requests alone.
    """
    named = dependencies_of(request)
    for name in ("depends_on", "after_end"):
        in_field = [each for each in named if each.field == name]
        arrays = [each.ref.first for each in in_field if each.ref.is_array]
        reruns = chain.from_iterable(parents.reruns.get(array_id, ()) for array_id in arrays)
        live_ids = {job.id for job in reruns if not job.state.is_final and job.id < older_than}
        if live_ids:
            live_ids.difference_update(*job_ranges(in_field))
            ranges = merge_ranges(range(job_id, job_id + 1) for job_id in live_ids)
            refs = [ids[0] if len(ids) == 1 else str(JobRef(ids[0], ids[-1])) for ids in ranges]
            request = request.model_copy(update={name: [*getattr(request, name), *refs]})
    return request


def failure_from_parents(request: JobRequest, parents: Parents) -> RunOutcome | None:
    """Return the outcome that cancels a new job, if a parent can no longer meet its condition."""
    if not (parents.jobs or parents.arrays or parents.blocks):
        return None
    ended = dict(end for block in parents.blocks for end in block.first_ends) | parents.jobs
    ended_ids = sorted(ended)
    for dependency in dependencies_of(request):
        if dependency.ref.is_array:
            array = parents.arrays.get(dependency.ref.first)
            reruns = parents.reruns.get(dependency.ref.first, ())
            failure = _failure_from_array(array, dependency.condition, reruns) if array else None
            if failure:
                return failure
            continue
        ids = dependency.ids
        for job_id in ended_ids[
            bisect_left(ended_ids, ids.start) : bisect_left(ended_ids, ids.stop)
        ]:
            failure = _failure_from_job(job_id, ended[job_id], dependency.condition)
            if failure:
                return failure
    return None


def failure_from_members(parents: Parents, index: int | None) -> RunOutcome | None:
    """Return the outcome that cancels one new member, if its own parent did not complete."""
    for members in parents.members.values():
        failure = _failure_from_job(*members[index], "completed") if index in members else None
        if failure:
            return failure
    return None


def _failure_from_job(
    job_id: int, found: Job | State | None, condition: Condition
) -> RunOutcome | None:
    state = found.state if isinstance(found, Job) else found
    if state is None or not state.is_final or _is_met(condition, state):
        return None
    cause_id = found.cause_id if isinstance(found, Job) else None
    return _cancelled_by(cause_id or job_id, _describe_end(job_id, state))


def _failure_from_array(
    array: JobArray, condition: Condition, reruns: Sequence[Job] = ()
) -> RunOutcome | None:
    failures = sum(count for state, count in array.states.items() if _is_unsuccessful(state))
    remaining = failures - sum(not _is_unsuccessful(job.state) for job in reruns)
    if condition == "completed" and remaining > 0:
        return _cancelled_by(array.id, f"A{array.id}, of which {remaining} did not complete")
    if condition == "failed" and not failures and not array.is_live:
        return _cancelled_by(array.id, f"a failure in A{array.id}, whose members all completed")
    return None


# Tracking the live parents


@dataclass(eq=False)
class Barrier:
    """The unfinished parents of one spec, and the queued jobs of that spec that wait for them.

    An array's members share one barrier, so a parent's end costs the same whatever their number.
    Only with `after_each` does each member have its own.
    """

    key: BarrierKey
    jobs: LiveIds
    arrays: set[int]
    job_conditions: dict[Condition, list[range]]
    """The parents that must end in a certain way, merged. All of them are under "ended" too."""
    array_conditions: dict[int, set[Condition]]
    children: dict[int, Job] = field(default_factory=dict)

    @property
    def is_done(self) -> bool:
        return not self.jobs and not self.arrays

    def listings(self) -> Iterator[tuple[range, Condition]]:
        """Yield each block of parents, with each condition that its jobs must meet."""
        for condition, ranges in self.job_conditions.items():
            for block in aligned_blocks(ranges):
                yield block, condition


class Resolution(NamedTuple):
    """Children whose wait is over, because a parent has ended."""

    children: list[Job]
    failure: RunOutcome | None
    """The outcome to cancel them with, or None if they may now run."""


class DependencyIndex:
    """The queued jobs that have live parents, indexed both by spec and by parent.

    A barrier exists only while it has children. It is listed under the few aligned blocks of ids
    that make up its ranges, so its size does not grow with the number of its parents. A parent's
    end reaches a barrier only if it misses a condition, or is the last end in a block.

    Nothing here is stored: a restart rebuilds it from the requests. That needs only the live
    parents, since a parent that missed its condition has already cancelled its children.
    """

    def __init__(self, live_jobs: Mapping[int, Job], arrays: Mapping[int, JobArray]) -> None:
        self._live_jobs = live_jobs
        self._arrays = arrays
        self._barriers: dict[BarrierKey, Barrier] = {}
        self._by_block: dict[tuple[range, Condition], dict[BarrierKey, Barrier]] = {}
        self._statuses: WeakValueDictionary[range, BlockStatus] = WeakValueDictionary()
        """The blocks that barriers and drafts hold. Every job's end is recorded in them."""
        self._by_array: dict[int, dict[BarrierKey, Barrier]] = {}
        self._member_ids: dict[int, dict[int | None, int]] = {}
        """For each live array that an `after_each` names, its members' ids by index."""

    def track(self, ranges: Iterable[range]) -> list[BlockStatus]:
        """Return the blocks of some ranges, which stay up to date while the caller holds them.

        No id in the ranges may be one that a new job could still get.
        """
        statuses = []
        for ids in aligned_blocks(ranges):
            status = self._statuses.get(ids)
            if status is None:
                status = self._statuses[ids] = BlockStatus(ids, self._live_jobs)
            statuses.append(status)
        return statuses

    def unfinished(self, request: JobRequest, index: int | None) -> Barrier | None:
        """Return an unlisted barrier for a request's member, or None if no parent is live."""
        if not has_parents(request):
            return None
        ranges: dict[Condition, list[range]] = {}
        arrays: dict[int, set[Condition]] = {}
        for dependency in dependencies_of(request):
            array = self._arrays.get(dependency.ref.first)
            if not dependency.ref.is_array:
                ranges.setdefault(dependency.condition, []).append(dependency.ids)
            elif not (array and array.is_live):
                continue
            elif dependency.condition != "member":
                arrays.setdefault(array.id, set()).add(dependency.condition)
            elif member_id := self._members_of(array).get(index):
                ranges.setdefault("completed", []).append(range(member_id, member_id + 1))
        ranges["ended"] = list(chain(*ranges.values()))
        conditions = {name: merge_ranges(ids) for name, ids in ranges.items()}
        jobs = LiveIds(conditions["ended"], self._live_jobs, self._statuses)
        barrier = Barrier((0, None), jobs, set(arrays), conditions, arrays)
        return None if barrier.is_done else barrier

    def children_of(self, parent: Job) -> dict[int, Job]:
        """Return, by id, the queued jobs that wait for `parent` or for its array."""
        of_array = self._by_array.get(parent.array_id or 0, {}).values()
        children: dict[int, Job] = {}
        for barrier in (*self._barriers_of_job(parent.id, "ended"), *of_array):
            children.update(barrier.children)
        return children

    def barrier_for(self, job: Job) -> Barrier | None:
        """Return the barrier to add a queued job to, or None if none of its parents is live."""
        key = _barrier_key(job)
        if key in self._barriers:
            return self._barriers[key]
        barrier = self.unfinished(job.spec.request, job.array_index)
        if barrier:
            barrier.key = key
            self._barriers[key] = barrier
            self._statuses.update(barrier.jobs.statuses())
            for listing in barrier.listings():
                self._by_block.setdefault(listing, {})[key] = barrier
            for array_id in barrier.arrays:
                self._by_array.setdefault(array_id, {})[key] = barrier
        return barrier

    def remove_child(self, job: Job) -> None:
        """Take a job out of its barrier, if it is in one."""
        barrier = self._barriers.get(_barrier_key(job)) if self._barriers else None
        if barrier:
            barrier.children.pop(job.id, None)
            if not barrier.children:
                self._remove_barrier(barrier)

    def job_ended(self, parent: Job, outcome: RunOutcome) -> Iterator[Resolution]:
        """Yield the children that a job's end cancels or unblocks."""
        if not (self._statuses or self._by_block):
            return
        statuses = list(filter(None, map(self._statuses.get, blocks_containing(parent.id))))
        for status in statuses:
            status.record_end(parent.id, outcome.state)
        missed: Condition = "failed" if outcome.state is State.COMPLETED else "completed"
        for barrier in self._barriers_of_job(parent.id, missed):
            yield _cancel_children(barrier, parent, outcome)
        for status in statuses:
            if not status.live_count:
                for barrier in list(self._by_block.get((status.ids, "ended"), {}).values()):
                    yield from _unblock_if_done(barrier)

    def member_ended(
        self, array: JobArray, member: Job, outcome: RunOutcome
    ) -> Iterator[Resolution]:
        """Yield the children of an array that the end of one member cancels or unblocks."""
        barriers = list(self._by_array.get(array.id, {}).values())
        if not array.is_live:
            self._by_array.pop(array.id, None)
            self._member_ids.pop(array.id, None)
        for barrier in barriers:
            conditions = barrier.array_conditions[array.id]
            if "completed" in conditions and outcome.state is not State.COMPLETED:
                yield _cancel_children(barrier, member, outcome)
            elif array.is_live:
                continue
            elif "failed" in conditions and (failure := _failure_from_array(array, "failed")):
                yield Resolution(list(barrier.children.values()), failure)
            else:
                barrier.arrays.discard(array.id)
                yield from _unblock_if_done(barrier)

    def _barriers_of_job(self, job_id: int, condition: Condition) -> list[Barrier]:
        if not self._by_block:
            return []
        listed = (self._by_block.get((block, condition)) for block in blocks_containing(job_id))
        return [barrier for barriers in listed if barriers for barrier in barriers.values()]

    def _members_of(self, array: JobArray) -> dict[int | None, int]:
        """Return the ids of an array's members by index. A rerun's indices may have gaps."""
        if array.id not in self._member_ids:
            members = filter(None, map(self._live_jobs.get, range(array.id, array.id + array.size)))
            self._member_ids[array.id] = {job.array_index: job.id for job in members}
        return self._member_ids[array.id]

    def _remove_barrier(self, barrier: Barrier) -> None:
        del self._barriers[barrier.key]
        for listing in barrier.listings():
            del self._by_block[listing][barrier.key]
            if not self._by_block[listing]:
                del self._by_block[listing]
        for array_id in barrier.arrays & self._by_array.keys():
            del self._by_array[array_id][barrier.key]
            if not self._by_array[array_id]:
                del self._by_array[array_id]


def _barrier_key(job: Job) -> BarrierKey:
    return job.spec.id, job.array_index if job.spec.request.after_each else None


def _unblock_if_done(barrier: Barrier) -> Iterator[Resolution]:
    if barrier.is_done:
        yield Resolution(list(barrier.children.values()), failure=None)


def _cancel_children(barrier: Barrier, parent: Job, outcome: RunOutcome) -> Resolution:
    """Cancel a barrier's children, naming the job whose end started the chain."""
    if outcome.cause_id is None:
        failure = _cancelled_by(parent.id, _describe_end(parent.id, outcome.state))
    else:
        detail = f"The job depends on job {parent.id}, and through it on {outcome.cause}."
        failure = RunOutcome(
            State.CANCELLED, Ending.DEPENDENCY_FAILED, detail, outcome.cause_id, outcome.cause
        )
    return Resolution(list(barrier.children.values()), failure)


def _cancelled_by(cause_id: int, cause: str) -> RunOutcome:
    detail = f"The job depends on {cause}."
    return RunOutcome(State.CANCELLED, Ending.DEPENDENCY_FAILED, detail, cause_id, cause)


def _describe_end(job_id: int, state: State) -> str:
    """Describe an end that missed its condition. A success can only have missed "failed"."""
    if state is State.COMPLETED:
        return f"a failure of job {job_id}, which completed"
    phrases = {State.FAILED: "failed", State.SCHEDULING_TIMEOUT: "timed out in the queue"}
    return f"job {job_id}, which {phrases.get(state, f'was {state}')}"


def _is_met(condition: Condition, final_state: State) -> bool:
    return condition == "ended" or (condition == "completed") == (final_state is State.COMPLETED)


def _is_unsuccessful(state: State) -> bool:
    return state.is_final and state is not State.COMPLETED
