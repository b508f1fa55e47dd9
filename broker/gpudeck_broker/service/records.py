"""Finds jobs, arrays and attempts: in memory if they are there, or else in the database."""

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from itertools import filterfalse

from gpudeck import limits
from gpudeck.models.request import JobRequest
from gpudeck.models.state import State
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.dependencies import (
    Dependency,
    Member,
    Parents,
    dependencies_of,
    has_parents,
    input_ids,
)
from gpudeck_broker.core.errors import NotFound
from gpudeck_broker.core.model import Attempt, Job, JobArray
from gpudeck_broker.service.writer import Writer, run_in_db_thread

_MAX_CACHED_ATTEMPTS = 1000
_MAX_PARENTS_READ_SINGLY = 100


class Records:
    """Looks up records by id. A result is as committed until the caller next awaits."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._history = writer.database.history
        self._last_attempts: OrderedDict[int, Attempt] = OrderedDict()
        """By job id, attempts that ended lately. Their logs are the likeliest to be read."""

    async def job(self, job_id: int) -> Job:
        """Return a job, or raise `NotFound` if it never existed or has been pruned."""
        cluster = await self._writer.read()
        if not 0 < job_id < self._writer.next_saved_id:
            raise no_such_job(job_id)
        job = cluster.find(job_id) or await run_in_db_thread(self._history.job, job_id)
        if job is None:
            raise NotFound(f"Job {job_id} ended so long ago that it is no longer kept.")
        return job

    async def jobs(self, job_ids: Iterable[int]) -> list[Job]:
        """Return the jobs with these ids, in that order, less any that were pruned."""
        cluster = await self._writer.read()
        found = {job_id: cluster.find(job_id) for job_id in job_ids}
        not_in_memory = [job_id for job_id, job in found.items() if job is None]
        if not_in_memory:
            stored = await run_in_db_thread(self._history.jobs, not_in_memory)
            found |= {job.id: job for job in stored}
        return [job for job in found.values() if job]

    async def array(self, array_id: int) -> JobArray:
        """Return an array, or raise `NotFound`."""
        array = await self._find_array(array_id)
        if array is None:
            raise NotFound(f"There is no array A{array_id}; `gpudeck list` shows the arrays.")
        return array

    async def replaced_members(self, array_id: int) -> list[tuple[Job, Job]]:
        """Pair an array's replaced members with their latest runs. Only reruns cost a query."""
        if array_id not in self._writer.peek().rerun_array_ids:
            return []
        stored = await run_in_db_thread(self._history.replaced_members, array_id)
        cluster = await self._writer.read()
        return [(member, cluster.find(rerun.id) or rerun) for member, rerun in stored]

    async def attempts(self, job: Job) -> list[Attempt]:
        """Return a job's attempts. Open ones come from memory, which has their latest readings."""
        stored = await run_in_db_thread(self._history.attempts, job.id)
        cluster = await self._writer.read()
        return [cluster.attempts.get(attempt.key, attempt) for attempt in stored]

    async def attempt(self, job: Job, number: int, rank: int = 0) -> Attempt | None:
        """Return one rank of a job's attempt, or None if that attempt has not been made."""
        last_number = job.attempt
        if job.state.is_final and job.worker is None:
            # A job that ends in the queue never makes the attempt that its followers wait for.
            last_number += 1
        if number > last_number:
            raise NotFound(f"Job {job.id} has no attempt {number}; its last is {job.attempt}.")
        for in_memory in (job.live, self._last_attempts.get(job.id)):
            if in_memory and in_memory.number == number:
                for attempt in in_memory.ranks:
                    if attempt.task.rank == rank:
                        return attempt
        is_made = number < job.attempt or job.state.is_final
        stored = await self.attempts(job) if is_made else []
        ranks = [attempt for attempt in stored if attempt.number == number]
        check_rank(job, rank, len(ranks))
        return ranks[rank] if ranks else None

    async def parents(self, request: JobRequest) -> Parents:
        """Look up the jobs and arrays that a request depends on. An unknown one maps to None."""
        if not has_parents(request):
            return Parents()
        named = dependencies_of(request)
        cluster = await self._writer.read_committed()
        parents = Parents()
        ended_ids = await self._look_up_ranges(cluster, named, parents)
        parents.jobs = {job_id: cluster.recent.get(job_id) for job_id in ended_ids}
        not_in_memory = [
            job_id
            for job_id, job in parents.jobs.items()
            if job is None and job_id < cluster.next_job_id
        ]
        if not_in_memory:
            parents.jobs.update(await run_in_db_thread(self._history.final_states, not_in_memory))
        for job_id in input_ids(request)[: limits.INPUTS]:
            with suppress(NotFound):
                parents.jobs[job_id] = await self.job(job_id)
        for dependency in named:
            if dependency.ref.is_array:
                array_id = dependency.ref.first
                reruns = [rerun for _, rerun in await self.replaced_members(array_id)]
                array = await self._find_array(array_id)
                parents.arrays[array_id], parents.reruns[array_id] = array, reruns
                if array and dependency.condition == "member":
                    completed = (job for job in reruns if job.state is State.COMPLETED)
                    mended = {job.array_index: Member(job.id, job) for job in completed}
                    parents.members[array_id] = await self._members(array) | mended
        return parents

    async def _look_up_ranges(
        self, cluster: Cluster, named: list[Dependency], parents: Parents
    ) -> list[int]:
        """Add the blocks of the named jobs to `parents`, and return the ids that are not live.

        Of a long range only the first id in each final state is returned, as the rest would
        meet or miss a condition in the same way.
        """
        ended_ids: list[int] = []
        partly_ended: list[range] = []
        for ids in dict.fromkeys(each.ids for each in named if not each.ref.is_array):
            given_out = range(ids.start, min(ids.stop, cluster.next_job_id))
            blocks = cluster.waiting.dependencies.track([given_out])
            parents.blocks += blocks
            not_live_count = len(ids) - sum(block.live_count for block in blocks)
            if not_live_count > _MAX_PARENTS_READ_SINGLY:
                partly_ended.append(ids)
            elif not_live_count:
                ended_ids += filterfalse(cluster.jobs.__contains__, ids)
        for ids in partly_ended:
            first_ids = await run_in_db_thread(self._history.first_in_each_final_state, ids)
            if first_ids is None:  # the refusal names the ids that have no job
                ended_ids += filterfalse(cluster.jobs.__contains__, ids)
            else:
                ended_ids += first_ids
        return ended_ids

    async def _members(self, array: JobArray) -> dict[int | None, Member]:
        """Return an array's members by index."""
        cluster = await self._writer.read_committed()
        in_memory = filter(None, map(cluster.find, range(array.id, array.id + array.size)))
        members = {job.array_index: Member(job.id, job) for job in in_memory}
        if len(members) < array.size:
            stored = await run_in_db_thread(self._history.member_states, array.id)
            for job_id, index, state in stored:
                members.setdefault(index, Member(job_id, state))
        return members

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        """Cache the attempts that have just ended."""
        for attempt in changes.attempts.values():
            if attempt.finished_at is not None and not attempt.is_revoked:
                self._last_attempts[attempt.job.id] = attempt
        while len(self._last_attempts) > _MAX_CACHED_ATTEMPTS:
            self._last_attempts.popitem(last=False)

    def reset(self) -> None:
        """Empty the cache, after a reload or after maintenance has changed stored attempts."""
        self._last_attempts.clear()

    async def _find_array(self, array_id: int) -> JobArray | None:
        cluster = await self._writer.read()
        if not 0 < array_id < self._writer.next_saved_id:
            return None
        return cluster.arrays.get(array_id) or await run_in_db_thread(self._history.array, array_id)


def check_rank(job: Job, rank: int, nodes: int | None = None) -> None:
    """Raise `NotFound` unless a job has that rank. An earlier attempt may give its own `nodes`."""
    nodes = nodes or job.spec.request.nodes
    if rank >= nodes:
        ranks = f"its ranks are 0 to {nodes - 1}" if nodes > 1 else "it has one host, of rank 0"
        raise NotFound(f"Job {job.id} has no rank {rank}; {ranks}.")


def no_such_job(job_id: int) -> NotFound:
    """Return the error for a job id that has never been given out."""
    return NotFound(f"There is no job {job_id}; `gpudeck list` shows the jobs.")
