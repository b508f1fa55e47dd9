"""Everything that the broker holds in memory, and the record of what has changed in it.

What passes between memory and the database.

The indexes of queued jobs that wait for something other than room.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from gpudeck.models.state import Ending, State
from gpudeck_broker.core.estimator import Estimator
from gpudeck_broker.core.host_health import HostHealth
from gpudeck_broker.core.model import (
    Array,
    Attempt,
    Blocked,
    Event,
    Job,
    Receipt,
    Spec,
    Token,
    Worker,
)
from gpudeck_broker.core.scheduler import Policy, Scheduler


@dataclass
class Changes:
    """One transaction. While it is being committed, only readings change in what it names."""

    specs: list[Spec] = field(default_factory=list)
    new_jobs: dict[int, Job] = field(default_factory=dict)
    jobs: dict[int, Job] = field(default_factory=dict)
    """Changed jobs that are not in `new_jobs`."""
    new_attempts: dict[str, Attempt] = field(default_factory=dict)
    attempts: dict[str, Attempt] = field(default_factory=dict)
    workers: dict[str, Worker | None] = field(default_factory=dict)
    """None deletes."""
    tokens: dict[str, Token | None] = field(default_factory=dict)
    receipts: list[Receipt] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    """Already numbered."""

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class StoredState:
    """What a broker starts from. A job or spec that appears twice is the same object."""

    next_job_id: int = 1
    next_spec_id: int = 1
    next_event_id: int = 1
    jobs: list[Job] = field(default_factory=list)
    """Every live job, by id."""
    open_attempts: list[Attempt] = field(default_factory=list)
    """Those with no `finished_at`, given up or not."""
    recent_attempts: list[Attempt] = field(default_factory=list)
    """The last 5,000 to end, oldest first, for estimates and fair share."""
    recent_jobs: list[Job] = field(default_factory=list)
    """The last 500 to end, oldest first."""
    arrays: list[Array] = field(default_factory=list)
    """Those of `jobs` and `recent_jobs`."""
    workers: list[Worker] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    state_counts: Counter[State] = field(default_factory=Counter)
    """Of every job that has not been pruned, live or ended."""


Parent = tuple[str, int]
"""("job", 7) or ("array", 42)."""


@dataclass(eq=False)
class Gate:
    """The unfinished parents that the jobs of one spec share."""

    spec_id: int
    any_exit: bool
    parents: set[int]
    arrays: set[int]
    jobs: dict[int, Job] = field(default_factory=dict)

    def awaited(self) -> list[Parent]:
        return [("job", n) for n in self.parents] + [("array", n) for n in self.arrays]


@dataclass
class Waiting:
    blocked: dict[int, Blocked] = field(default_factory=dict)
    gates: dict[int, Gate] = field(default_factory=dict)
    gates_on: dict[Parent, dict[int, Gate]] = field(default_factory=dict)
    alarms: list[tuple[float, int]] = field(default_factory=list)
    """A heap of times at which to look at a job again. An entry may be out of date."""
    spillable: dict[int, Job] = field(default_factory=dict)
    retrying: dict[int, dict[int, Job]] = field(default_factory=dict)
    """For each array with `max_failures`, the members that have failed and wait for a retry."""

    def waiting_for(self, parent: Job) -> dict[int, Job]:
        """By id, the jobs that wait for it or for its array."""
        keys = ("job", parent.id), ("array", parent.array_id or 0)
        gates = (gate for key in keys for gate in self.gates_on.get(key, {}).values())
        return {job_id: job for gate in gates for job_id, job in gate.jobs.items()}

    def add_gate(self, gate: Gate) -> None:
        self.gates[gate.spec_id] = gate
        for key in gate.awaited():
            self.gates_on.setdefault(key, {})[gate.spec_id] = gate

    def drop_gate(self, gate: Gate) -> None:
        self.gates.pop(gate.spec_id, None)
        for key in gate.awaited():
            if gates := self.gates_on.get(key):
                gates.pop(gate.spec_id, None)
                if not gates:
                    del self.gates_on[key]


RECENT_JOBS = 500
RECENT_ATTEMPTS = 5000
RECEIPTS = 200_000


class Cluster:
    """Data only. The rules that change it are the functions in the modules beside this one."""

    def __init__(self, stored: StoredState, now: float, nonce: Callable[[], str]) -> None:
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
        self.host_health = HostHealth()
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
