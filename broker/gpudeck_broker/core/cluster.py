"""Everything that the broker holds in memory, and the record of what has changed in it."""

from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Any

from gpudeck.wire.state import Ending, State
from gpudeck_broker.core.changes import Changes, Stored
from gpudeck_broker.core.estimate import Estimator
from gpudeck_broker.core.model import Array, Attempt, Event, Job, Receipt, Worker
from gpudeck_broker.core.scheduling import Policy, Scheduler
from gpudeck_broker.core.suspects import Suspects
from gpudeck_broker.core.waiting import Waiting

RECENT_JOBS = 500
RECENT_ATTEMPTS = 5000
RECEIPTS = 200_000


class Cluster:
    """Data only. The rules that change it are the functions in the modules beside this one."""

    def __init__(self, stored: Stored, now: float, nonce: Callable[[], str]) -> None:
        self.now = now
        self.nonce = nonce
        self.next_job_id = stored.next_job_id
        self.next_spec_id = stored.next_spec_id
        self.next_event_id = stored.next_event_id

        self.jobs = {job.id: job for job in stored.jobs}
        self.recent = {job.id: job for job in stored.recent_jobs}
        self.arrays: dict[int, Array] = {array.id: array for array in stored.arrays}
        self.state_counts: Counter[State] = Counter(stored.state_counts)
        self.attempts = {attempt.key: attempt for attempt in stored.open_attempts}
        # The attempts of a deleted worker may still run, and are reopened if it returns.
        ended = (a for a in stored.recent_attempts if a.reason != Ending.WORKER_GIVEN_UP)
        self.closed_keys = dict.fromkeys(attempt.key for attempt in ended)
        self.workers: dict[str, Worker] = {}
        self.tokens = {token.digest: token for token in stored.tokens}
        self.receipts: dict[tuple[str, str], Receipt] = {}

        self.waiting = Waiting()
        self.suspects = Suspects()
        self.estimator = Estimator()
        self.scheduler = Scheduler(self.workers, self.estimator, Policy())
        self.policy = Policy()
        self.changes = Changes()

    def find(self, job_id: int) -> Job | None:
        return self.jobs.get(job_id) or self.recent.get(job_id)

    def live_members(self, array: Array) -> list[Job]:
        ids = range(array.id, array.id + array.size)
        return [job for job in map(self.jobs.get, ids) if job]

    def touch(self, job: Job) -> None:
        if job.id not in self.changes.new_jobs:
            self.changes.jobs[job.id] = job

    def touch_attempt(self, attempt: Attempt) -> None:
        if attempt.key not in self.changes.new_attempts:
            self.changes.attempts[attempt.key] = attempt

    def touch_worker(self, worker: Worker) -> None:
        self.changes.workers[worker.host] = worker
        self.scheduler.worker_changed(worker.host)

    def emit(
        self, event: str, job: Job | None = None, *, source: str = "broker", **payload: Any
    ) -> None:
        job_id, project = (job.id, job.spec.request.project) if job else (None, None)
        self.changes.events.append(
            Event(self.now, event, source, job_id, project, payload, self.next_event_id)
        )
        self.next_event_id += 1

    def take_changes(self) -> Changes:
        changes, self.changes = self.changes, Changes()
        return changes

    def forget_old(self) -> None:
        """Call this only when all is committed: what leaves memory must be in the database."""
        if len(self.recent) > 2 * RECENT_JOBS:
            _keep_last(self.recent, RECENT_JOBS)
            shown = {job.array_id for job in self.recent.values()}
            self.arrays = {k: a for k, a in self.arrays.items() if k in shown or a.is_live}
        if len(self.closed_keys) > 2 * RECENT_ATTEMPTS:
            _keep_last(self.closed_keys, RECENT_ATTEMPTS)
        if len(self.receipts) > 1.1 * RECEIPTS:
            _keep_last(self.receipts, RECEIPTS)


def _keep_last(items: dict[Any, Any], count: int) -> None:
    kept = list(islice(items.items(), len(items) - count, None))
    items.clear()
    items.update(kept)
