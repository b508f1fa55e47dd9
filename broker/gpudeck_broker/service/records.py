"""Finds jobs, arrays and attempts: in memory if they are there, or else in the database."""

from collections import OrderedDict

from gpudeck.errors import Refused
from gpudeck.models.request import JobRequest
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.dependencies import Parents, parents_of
from gpudeck_broker.core.model import Array, Attempt, Job
from gpudeck_broker.service.writer import Writer, run_in_db_thread

_LAST_ATTEMPTS_KEPT = 1000


def no_such_job(job_id: int) -> Refused:
    return Refused(f"There is no job {job_id}; `gpudeck list` shows those that there are.", 404)


class Records:
    """What it returns is as committed, until the caller next awaits."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._history = writer, writer.database.history
        self._last_attempts: OrderedDict[int, Attempt] = OrderedDict()

    async def job(self, job_id: int) -> Job:
        cluster = await self._writer.readable()
        if not 0 < job_id < self._writer.next_saved_id:
            raise no_such_job(job_id)
        if job := cluster.find(job_id) or await run_in_db_thread(self._history.job, job_id):
            return job
        raise Refused(f"Job {job_id} ended so long ago that it is no longer kept.", 404)

    async def array(self, array_id: int) -> Array:
        if array := await self._find_array(array_id):
            return array
        raise Refused(f"There is no array A{array_id}; `gpudeck list` shows the arrays.", 404)

    async def attempts(self, job: Job) -> list[Attempt]:
        stored = await run_in_db_thread(self._history.attempts, job.id)
        live = (await self._writer.readable()).attempts
        return [live.get(attempt.key, attempt) for attempt in stored]

    async def attempt(self, job: Job, number: int) -> Attempt | None:
        # A job that ends in the queue never makes the attempt that its followers wait for.
        if number > job.attempt + (job.state.is_final and job.worker is None):
            raise Refused(f"Job {job.id} has no attempt {number}; its last is {job.attempt}.", 404)
        for known in (job.live, self._last_attempts.get(job.id)):
            if known and known.number == number:
                return known
        if number == job.attempt and not job.state.is_final:
            return None
        return next((a for a in await self.attempts(job) if a.number == number), None)

    async def parents(self, request: JobRequest) -> Parents:
        if not request.depends_on:
            return Parents()
        job_ids, array_ids = parents_of(request)
        cluster = await self._writer.settled()
        parents = Parents({job_id: cluster.find(job_id) for job_id in job_ids})
        if old := [n for n, job in parents.jobs.items() if not job and n < cluster.next_job_id]:
            parents.jobs.update(await run_in_db_thread(self._history.final_states, old))
        for array_id in array_ids:
            parents.arrays[array_id] = await self._find_array(array_id)
        return parents

    def committed(self, cluster: Cluster, changes: Changes) -> None:
        for attempt in changes.attempts.values():
            if attempt.finished_at is not None and not attempt.taken_back:
                self._last_attempts[attempt.job.id] = attempt
        while len(self._last_attempts) > _LAST_ATTEMPTS_KEPT:
            self._last_attempts.popitem(last=False)

    def reset(self) -> None:
        self._last_attempts.clear()

    async def _find_array(self, array_id: int) -> Array | None:
        cluster = await self._writer.readable()
        if not 0 < array_id < self._writer.next_saved_id:
            return None
        found = cluster.arrays.get(array_id)
        return found or await run_in_db_thread(self._history.array, array_id)
