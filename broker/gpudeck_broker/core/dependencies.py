"""Dependencies between jobs: which jobs wait for which, and what a parent's end means for them.

A request's `depends_on` names its parents, which are jobs or whole arrays. The rules are:

- A job may be scheduled once all its parents have completed. An array has completed when all its
  members have.
- A parent that ends in any other way cancels its children at once, and they cancel theirs. One
  such member of an array is enough. With `depends_on_any_exit`, any end counts as completion.
- A retry or a requeue is not an end, so the children go on waiting.
- Parents are always older than their children, so there can be no cycle. The preflight sees to it.

`Parents` and `failure_from_parents` judge a request when it is submitted or edited. From then on
the `DependencyIndex` tracks the parents that are still live. This module only decides: `lifecycle`
cancels or unblocks the children.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpudeck import limits
from gpudeck.models.request import JobRequest
from gpudeck.models.state import Ending, State
from gpudeck.refs import parse_ref
from gpudeck_broker.core.model import Job, JobArray, RunOutcome, Spec

ParentKey = tuple[Literal["job", "array"], int]
"""One parent, such as ("job", 7) or ("array", 42)."""


class ParentIds(NamedTuple):
    """The ids of the jobs and of the arrays that a request depends on."""

    jobs: set[int]
    arrays: set[int]


@dataclass
class Parents:
    """What the broker has found out about each parent of a new request, by id.

    A parent in memory is held as an object, so that its state is still true when it is next read.
    An older job is only a `State`, and None stands for a parent that does not exist.
    """

    jobs: dict[int, Job | State | None] = field(default_factory=dict)
    arrays: dict[int, JobArray | None] = field(default_factory=dict)

    def unknown(self) -> list[str]:
        """Return the parents that do not exist, as a user writes them: "7", "A42"."""
        jobs = [str(job_id) for job_id, found in sorted(self.jobs.items()) if found is None]
        return jobs + [f"A{n}" for n, found in sorted(self.arrays.items()) if found is None]


def parents_of(request: JobRequest) -> ParentIds:
    """Return the ids that a request depends on, with its ranges expanded."""
    parents = ParentIds(set(), set())
    for ref in map(parse_ref, request.depends_on):
        ids = parents.arrays if ref.is_array else parents.jobs
        ids.update(range(ref.first, ref.last + 1))
    return parents


def has_too_many_parents(request: JobRequest) -> bool:
    """Whether a request is past the limit on parents. Its ranges are counted, not expanded."""
    refs = map(parse_ref, request.depends_on)
    return sum(ref.last - ref.first + 1 for ref in refs) > limits.DEPENDENCIES


def failure_from_parents(request: JobRequest, parents: Parents) -> RunOutcome | None:
    """Return the outcome that cancels a new job, if a parent has already failed to complete."""
    if request.depends_on_any_exit:
        return None
    for job_id, found in parents.jobs.items():
        state = found.state if isinstance(found, Job) else found
        if state and _is_unsuccessful(state):
            cause_id = found.cause_id if isinstance(found, Job) else None
            return _cancelled_by(cause_id or job_id, _describe_end(job_id, state))
    for array in filter(None, parents.arrays.values()):
        failures = sum(count for state, count in array.states.items() if _is_unsuccessful(state))
        if failures:
            return _cancelled_by(array.id, f"A{array.id}, of which {failures} did not complete")
    return None


@dataclass(eq=False)
class Barrier:
    """The unfinished parents of one spec, and the queued jobs of that spec that wait for them.

    An array's members share one barrier, so a parent's end costs the same whatever their number.
    """

    spec_id: int
    any_exit: bool
    """Whether a parent that ends without completing also counts as done."""
    unfinished: ParentIds
    children: dict[int, Job] = field(default_factory=dict)

    def parent_keys(self) -> list[ParentKey]:
        """Return the keys under which the index lists this barrier."""
        keys: list[ParentKey] = [("job", job_id) for job_id in self.unfinished.jobs]
        keys += [("array", array_id) for array_id in self.unfinished.arrays]
        return keys


class Resolution(NamedTuple):
    """Children whose wait is over, because a parent has ended."""

    children: list[Job]
    failure: RunOutcome | None
    """The outcome to cancel them with, or None if they may now run."""


class DependencyIndex:
    """The queued jobs that have live parents, indexed both by spec and by parent.

    A barrier exists only while it has children. Nothing here is stored: a restart rebuilds it from
    the requests. That needs only the live parents, since a parent that failed has already
    cancelled its children.
    """

    def __init__(self, live_jobs: Mapping[int, Job], arrays: Mapping[int, JobArray]) -> None:
        self._live_jobs = live_jobs
        self._arrays = arrays
        self._by_spec: dict[int, Barrier] = {}
        self._by_parent: dict[ParentKey, dict[int, Barrier]] = {}

    def live_parents(self, request: JobRequest) -> ParentIds:
        """Return the parents of a request that have not ended."""
        parents = parents_of(request)
        return ParentIds(
            {n for n in parents.jobs if n in self._live_jobs},
            {n for n in parents.arrays if n in self._arrays and self._arrays[n].is_live},
        )

    def children_of(self, parent: Job) -> dict[int, Job]:
        """Return, by id, the queued jobs that wait for `parent` or for its array."""
        keys: list[ParentKey] = [("job", parent.id), ("array", parent.array_id or 0)]
        children: dict[int, Job] = {}
        for key in keys:
            for barrier in self._by_parent.get(key, {}).values():
                children.update(barrier.children)
        return children

    def barrier_for(self, spec: Spec) -> Barrier | None:
        """Return the barrier to add a spec's queued jobs to, or None if no parent is live."""
        if not spec.request.depends_on or spec.id in self._by_spec:
            return self._by_spec.get(spec.id)
        unfinished = self.live_parents(spec.request)
        if not unfinished.jobs and not unfinished.arrays:
            return None
        barrier = Barrier(spec.id, spec.request.depends_on_any_exit, unfinished)
        self._by_spec[spec.id] = barrier
        for key in barrier.parent_keys():
            self._by_parent.setdefault(key, {})[spec.id] = barrier
        return barrier

    def remove_child(self, job: Job) -> None:
        """Take a job out of its barrier, if it is in one."""
        barrier = self._by_spec.get(job.spec.id)
        if barrier:
            barrier.children.pop(job.id, None)
            if not barrier.children:
                self._remove_barrier(barrier)

    def job_ended(self, parent: Job, outcome: RunOutcome) -> Iterator[Resolution]:
        """Yield the children that a job's end cancels or unblocks."""
        for barrier in self._by_parent.pop(("job", parent.id), {}).values():
            if outcome.state is not State.COMPLETED and not barrier.any_exit:
                yield _cancel_children(barrier, parent, outcome)
            else:
                barrier.unfinished.jobs.discard(parent.id)
                yield from _unblock_if_done(barrier)

    def member_ended(
        self, array: JobArray, member: Job, outcome: RunOutcome
    ) -> Iterator[Resolution]:
        """Yield the children of an array that the end of one member cancels or unblocks."""
        barriers = list(self._by_parent.get(("array", array.id), {}).values())
        if not array.is_live:
            self._by_parent.pop(("array", array.id), None)
        for barrier in barriers:
            if outcome.state is not State.COMPLETED and not barrier.any_exit:
                yield _cancel_children(barrier, member, outcome)
            elif not array.is_live:
                barrier.unfinished.arrays.discard(array.id)
                yield from _unblock_if_done(barrier)

    def _remove_barrier(self, barrier: Barrier) -> None:
        del self._by_spec[barrier.spec_id]
        for key in barrier.parent_keys():
            barriers = self._by_parent.get(key)
            if barriers:
                barriers.pop(barrier.spec_id, None)
                if not barriers:
                    del self._by_parent[key]


def _unblock_if_done(barrier: Barrier) -> Iterator[Resolution]:
    if not barrier.unfinished.jobs and not barrier.unfinished.arrays:
        yield Resolution(list(barrier.children.values()), failure=None)


def _cancel_children(barrier: Barrier, parent: Job, outcome: RunOutcome) -> Resolution:
    """Cancel a barrier's children, naming the job whose failure started the chain."""
    if outcome.cause_id is None:
        failure = _cancelled_by(parent.id, _describe_end(parent.id, outcome.state))
    else:
        detail = f"The job depends on job {parent.id}, and so on {outcome.cause}."
        failure = RunOutcome(
            State.CANCELLED, Ending.DEPENDENCY_FAILED, detail, outcome.cause_id, outcome.cause
        )
    return Resolution(list(barrier.children.values()), failure)


def _cancelled_by(cause_id: int, cause: str) -> RunOutcome:
    detail = f"The job depends on {cause}."
    return RunOutcome(State.CANCELLED, Ending.DEPENDENCY_FAILED, detail, cause_id, cause)


def _describe_end(job_id: int, state: State) -> str:
    phrases = {State.FAILED: "failed", State.SCHEDULING_TIMEOUT: "timed out in the queue"}
    return f"job {job_id}, which {phrases.get(state, f'was {state}')}"


def _is_unsuccessful(state: State) -> bool:
    return state.is_final and state is not State.COMPLETED
