"""The broker's whole in-memory state, and the types that carry state to and from the database.

The rules change a `Cluster` in place, and mark each object that they change. The service then
takes the `Changes` and commits them in one transaction. After a restart or a failed commit,
`recovery` builds a new cluster from a `StoredState`, so a change that was not marked is lost.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from gpudeck.models.state import Ending, State
from gpudeck_broker.core.dependencies import DependencyIndex
from gpudeck_broker.core.estimator import Estimator
from gpudeck_broker.core.host_health import HostHealth
from gpudeck_broker.core.model import (
    Attempt,
    BlockedJob,
    Booking,
    Event,
    IdempotencyRecord,
    Job,
    JobArray,
    Spec,
    Token,
    Worker,
)
from gpudeck_broker.core.scheduler import Policy, Scheduler
from gpudeck_broker.core.timer_queue import TimerQueue

# How much of the past stays in memory. The database has the rest.
RECENT_JOBS = 500
RECENT_ATTEMPTS = 5000
IDEMPOTENCY_RECORDS = 200_000

# Above this, one event stands for all the jobs of a change.
EVENTS_PER_CHANGE = 1000


@dataclass
class Changes:
    """Everything that the next transaction must write.

    The objects are the cluster's own, not copies. While they are being committed, nothing in them
    changes but readings.
    """

    specs: list[Spec] = field(default_factory=list)
    new_jobs: dict[int, Job] = field(default_factory=dict)
    jobs: dict[int, Job] = field(default_factory=dict)
    """The changed jobs that are not in `new_jobs`."""
    new_attempts: dict[str, Attempt] = field(default_factory=dict)
    attempts: dict[str, Attempt] = field(default_factory=dict)
    """The changed attempts that are not in `new_attempts`."""
    workers: dict[str, Worker | None] = field(default_factory=dict)
    """The changed workers by host. None deletes the worker."""
    tokens: dict[str, Token | None] = field(default_factory=dict)
    """The changed tokens. None deletes the token."""
    bookings: dict[int, Booking] = field(default_factory=dict)
    idempotency_records: list[IdempotencyRecord] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    """The new events, which already have their ids."""

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class StoredState:
    """What a starting broker loads from the database. A job or spec is one object throughout."""

    next_job_id: int = 1
    next_spec_id: int = 1
    next_event_id: int = 1
    next_booking_id: int = 1
    jobs: list[Job] = field(default_factory=list)
    """Every live job, in order of id."""
    open_attempts: list[Attempt] = field(default_factory=list)
    """The attempts with no `finished_at`, given up or not."""
    recent_attempts: list[Attempt] = field(default_factory=list)
    """The last `RECENT_ATTEMPTS` to end, oldest first, for estimates and fair share."""
    recent_jobs: list[Job] = field(default_factory=list)
    """The last `RECENT_JOBS` to end, oldest first."""
    arrays: list[JobArray] = field(default_factory=list)
    """The arrays of `jobs` and `recent_jobs`."""
    rerun_array_ids: set[int] = field(default_factory=set)
    workers: list[Worker] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    bookings: list[Booking] = field(default_factory=list)
    """The bookings and maintenance that are planned or in progress."""
    state_counts: Counter[State] = field(default_factory=Counter)
    """The number of jobs in each state, live or ended, that have not been pruned."""


@dataclass
class WaitingJobs:
    """Indexes of the queued jobs that wait for something other than free resources.

    `admission` keeps them up to date. None is stored.
    """

    dependencies: DependencyIndex
    blocked: dict[int, BlockedJob] = field(default_factory=dict)
    """By job id, the jobs that wait for a parent or for a time."""
    timers: TimerQueue = field(default_factory=TimerQueue)
    spillable: dict[int, Job] = field(default_factory=dict)
    """By job id, the jobs that may go to Slurm once they have waited long enough."""
    movable: dict[int, Job] = field(default_factory=dict)
    """By job id, the ready jobs that were preempted and may take their files to another host."""
    with_inputs: dict[tuple[int | str, ...], dict[int, Job]] = field(default_factory=dict)
    """By `input_from` and id, the jobs that take inputs. One that runs stays until it has ended."""
    input_folders: dict[str, list[str]] = field(default_factory=dict)
    """By host, the job keys of the folders that those jobs need. `transfers` fills it in."""
    input_folders_as_of: int | None = None
    """The cluster's `next_event_id` when `input_folders` was worked out."""
    retrying: dict[int, dict[int, Job]] = field(default_factory=dict)
    """For each array with `max_failures`, the members that have failed and wait for a retry."""

    def children_of(self, parent: Job) -> dict[int, Job]:
        """Return, by id, the queued jobs that wait for `parent` or for its array."""
        return self.dependencies.children_of(parent)


class Cluster:
    """All the live jobs, open attempts and workers, with the changes that await a commit.

    This class holds data only. The rules that change it are the functions in the modules beside
    this one.
    """

    def __init__(self, stored: StoredState, now: float, nonce: Callable[[], str]) -> None:
        # The core has no clock and no randomness of its own: the service supplies both.
        self.now = now
        self.nonce = nonce
        self.next_job_id = stored.next_job_id
        self.next_spec_id = stored.next_spec_id
        self.next_event_id = stored.next_event_id
        self.next_booking_id = stored.next_booking_id

        self.jobs = {job.id: job for job in stored.jobs}
        """The live jobs by id. A job that ends moves to `recent`."""
        self.recent = {job.id: job for job in stored.recent_jobs}
        self.arrays: dict[int, JobArray] = {array.id: array for array in stored.arrays}
        self.rerun_array_ids = stored.rerun_array_ids
        """The arrays, in memory or not, of which some member has been rerun."""
        self.state_counts: Counter[State] = Counter(stored.state_counts)
        self.attempts = {attempt.key: attempt for attempt in stored.open_attempts}
        """The open attempts by key."""
        # The attempts of a deleted worker may still run, and are reopened if it returns.
        ended = (a for a in stored.recent_attempts if a.reason != Ending.WORKER_GIVEN_UP)
        self.closed_attempt_keys = dict.fromkeys(attempt.key for attempt in ended)
        """The keys of recently closed attempts, as an ordered set. Agents may forget these."""
        self.preempted_by: dict[str, str] = {}
        """By attempt key, the job or user for which the attempt is being preempted. Not stored."""
        self.workers: dict[str, Worker] = {}
        self.prefetching_hosts: set[str] = set()
        """The hosts that run very short jobs, and are assigned more ahead of time. Not stored."""
        self.bookings: dict[int, Booking] = {}
        """The bookings and maintenance that are planned or in progress, by id."""
        self.tokens = {token.digest: token for token in stored.tokens}
        self.idempotency_records: dict[tuple[str, str], IdempotencyRecord] = {}
        """The results of submits, by owner and Idempotency-Key."""

        self.waiting = WaitingJobs(DependencyIndex(self.jobs, self.arrays))
        self.host_health = HostHealth()
        self.estimator = Estimator()
        self.scheduler = Scheduler(self.workers, self.estimator, Policy())
        self.policy = Policy()
        self.changes = Changes()

    def find(self, job_id: int) -> Job | None:
        """Return a live or recently ended job. An older one is only in the database."""
        return self.jobs.get(job_id) or self.recent.get(job_id)

    def live_members(self, array: JobArray) -> list[Job]:
        """Return the members of an array that have not ended."""
        ids = range(array.id, array.id + array.size)
        return [job for job in map(self.jobs.get, ids) if job]

    def mark_job_changed(self, job: Job) -> None:
        """Have the next commit write the job's row."""
        if job.id not in self.changes.new_jobs:
            self.changes.jobs[job.id] = job

    def mark_attempt_changed(self, attempt: Attempt) -> None:
        """Have the next commit write the attempt's row."""
        if attempt.key not in self.changes.new_attempts:
            self.changes.attempts[attempt.key] = attempt

    def mark_worker_changed(self, worker: Worker) -> None:
        """Have the next commit write the worker's row, and the scheduler recount its capacity."""
        self.changes.workers[worker.host] = worker
        self.scheduler.worker_changed(worker.host)

    def emit(
        self, event: str, job: Job | None = None, *, source: str = "broker", **payload: Any
    ) -> None:
        """Add an event to the log, in the same commit as the change that the event describes."""
        job_id = job.id if job else None
        project = job.spec.request.project if job else None
        self.changes.events.append(
            Event(self.now, event, source, job_id, project, payload, self.next_event_id)
        )
        self.next_event_id += 1

    def emit_for_jobs(self, event: str, jobs: Sequence[Job], **payload: Any) -> None:
        """Add an event for each job or, for a very large change, one event that counts them."""
        if len(jobs) > EVENTS_PER_CHANGE:
            self.emit(event, jobs[0], count=len(jobs), last_job_id=jobs[-1].id, **payload)
        else:
            for job in jobs:
                self.emit(event, job, **payload)

    def take_changes(self) -> Changes:
        """Return the changes to commit, and start collecting the next transaction's."""
        changes = self.changes
        self.changes = Changes()
        return changes

    def evict_old_entries(self) -> None:
        """Drop the oldest ended jobs, attempt keys and idempotency records from memory.

        Call this only when all is committed: what leaves memory must be in the database.
        """
        if len(self.recent) > 2 * RECENT_JOBS:
            _keep_last(self.recent, RECENT_JOBS)
            still_shown = {job.array_id for job in self.recent.values()}
            for array in list(self.arrays.values()):
                if array.id not in still_shown and not array.is_live:
                    del self.arrays[array.id]
        if len(self.closed_attempt_keys) > 2 * RECENT_ATTEMPTS:
            _keep_last(self.closed_attempt_keys, RECENT_ATTEMPTS)
        if len(self.idempotency_records) > 1.1 * IDEMPOTENCY_RECORDS:
            _keep_last(self.idempotency_records, IDEMPOTENCY_RECORDS)


def _keep_last(items: dict[Any, Any], count: int) -> None:
    kept = list(islice(items.items(), len(items) - count, None))
    items.clear()
    items.update(kept)
