"""The objects that the broker holds in memory: specs, jobs, attempts, workers and events.

An accepted request is a `Spec`. It has one `Job`, or one for each member of an array. Each run of
a job is an `Attempt`, whose `Task` holds resources on a `Worker`. A multi-node run has a task on
each of its hosts. Every host accepts, starts and ends its task on its own, so each task has an
`Attempt` record to itself, and `Attempt.ranks` ties those together.

Times are seconds since 1970 on the broker's clock. Each class lists first the fields that are
stored, under the names of their database columns or JSON keys, and then, after a blank line,
those that are rebuilt after a restart.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gpudeck.models.access import Role
from gpudeck.models.agent import Claim
from gpudeck.models.booking import BookingKind, BookingState
from gpudeck.models.request import JobRequest
from gpudeck.models.state import LIVE_STATES, State
from gpudeck.models.worker import AttemptUsage, HostFacts, HostReading, WorkerState
from gpudeck_broker.core.estimator import Traits
from gpudeck_broker.core.id_ranges import LiveIds
from gpudeck_broker.core.submit_timings import SubmitTimings

StopReason = Literal[
    "cancelled", "preempted", "requeued", "idle", "nan", "superseded", "peer_ended", "silent"
]
"""Why the broker ordered an attempt to stop. "superseded": a later attempt has replaced it.

A rank of a multi-node run is also stopped once another has ended ("peer_ended"), or once none has
printed for the idle timeout ("silent").
"""


@dataclass(slots=True)
class DerivedValues:
    """Values that are computed once for all the jobs that share a spec. None is stored."""

    shape: Shape | None = None
    traits: Traits | None = None
    kind: str | None = None
    """The command reduced to what identifies its program, for grouping similar runs."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Spec:
    """One accepted request, shared by the members of an array. An edit makes a new spec."""

    id: int
    nonce: str
    """A random string that keeps the jobs' folder names unique if the database is replaced."""
    owner: str
    request: JobRequest
    """The request with its project's and profile's settings applied; `vram_gb` is never "auto".

    Once the spec is stored, a large `env` is a read-only `environments.SharedEnvironment`.
    """
    given: frozenset[str] = frozenset()
    """The fields of the request that the user set."""
    priority: int = 0
    """The project's priority plus the request's `priority_delta`. Higher runs first."""
    manifest: str | None = None
    """The digest of the list of files to copy to the host, if the request sent any."""
    lacking: frozenset[str] = frozenset()
    """The hosts on which the preflight did not find the folder, program or environment."""
    expected_run_s: float | None = None
    """For a ctest command, the run time that an agent read from CTest's cost file."""
    adopt_pid: int | None = None
    """For an adopted job, the id of the process that was started outside the queue."""
    rerun_of_array: int | None = None
    """For a rerun of an array's members, that array. Each job has its member's `array_index`."""
    env_erased: bool = False
    """Whether the values of `request.env` have been erased. The names remain."""
    python_environment: str | None = None
    """The venv or conda folder, if some host has it. A host without it does not run the job."""
    plain_placeholders: bool = False
    """Whether `{key}` is replaced without shell quoting, as it was when the spec was accepted."""
    set_by_admin: dict[str, str] | None = None
    """By request field, the admin who set it for another's job. Only an admin may change it."""
    token_seed: str | None = None
    """For a job with `job_token`, a random value from which its tokens are derived."""
    owner_has_token: bool = False
    """For a job with `job_token`, whether its tokens depend on a token in its owner's name."""
    timings: SubmitTimings = field(default_factory=SubmitTimings)
    """How long the submit took. The stages that end after the commit are stored with attempts."""
    account: str | None = None
    """The Unix account that the owner had at the submit; see `login`."""

    derived: DerivedValues = field(
        default_factory=DerivedValues, init=False, repr=False, compare=False
    )

    @property
    def login(self) -> str:
        """The Unix account that the jobs run under, on a host that runs jobs as their owners."""
        return self.account or self.owner


class Shape(NamedTuple):
    """The resources and constraints that a job needs from a host.

    Jobs of one shape fit, or fail to fit, alike, so the scheduler tests each shape only once.
    """

    gpus: int = 0
    exclusive: bool = False
    """Whether the job needs its cards to itself."""
    vram_gb: float = 0
    """On each card: the share to reserve or, if `exclusive`, the card's least size."""
    cpus: float = 1
    ram_gb: float = 0
    host: str | None = None
    """The only host allowed: the user's choice, or the host that has the job's checkpoint."""
    tags: frozenset[str] = frozenset()
    arch: str | None = None
    os: str | None = None
    gpu_vendor: str | None = None
    gpu_model: str | None = None
    """Words of the cards' name, with commas between alternatives."""
    container: bool = False
    """Whether the host must have a container runtime."""
    features: frozenset[str] = frozenset()
    """The request's fields that an older agent would ignore, and the host's must honour."""
    lacking: frozenset[str] = frozenset()
    """The hosts to avoid, because they lack the job's folder, program or environment."""
    spilled: bool = False
    """Whether the job may go to a Slurm partition without being pinned to it."""
    nodes: int = 1
    """The number of hosts that the job needs at once. The resources above are for each."""
    rank_hosts: tuple[str | None, ...] = ()
    """In place of `host` for a multi-node job: by rank, the host that the rank must have."""


class FileSource(NamedTuple):
    """Where the files of a job are, for another host to ask for."""

    job_id: int
    host: str
    job_key: str
    account: str


@dataclass(frozen=True, slots=True)
class Adjustments:
    """What a job's earlier attempts change about its next one. Stored as JSON in the job's row."""

    lacking: frozenset[str] = frozenset()
    """The hosts on which an attempt did not find the job's folder or program."""
    resume_on: str | None = None
    """The host that has the job's checkpoint or the files in its private folder."""
    rank_hosts: tuple[str | None, ...] = ()
    """For a multi-node job, the host that has each rank's files. `resume_on` is the first."""
    checkpoint_dir: str | None = None
    """The path of the checkpoint folder on `resume_on`, if that folder is not empty."""
    files_only: bool = False
    """Whether `resume_on` has files in the private folder, but no checkpoint."""
    from_crashes: bool = False
    """Whether the files on `resume_on` all come from attempts that failed within seconds."""
    may_move: bool = False
    """Whether the job need not wait for `resume_on`, as that host may have caused the crashes."""
    moves_to: str | None = None
    """The free host to which a preempted job is about to take its files."""
    move_failed: bool = False
    """Whether such a move failed, so that the job waits for `resume_on`."""
    inputs: tuple[FileSource, ...] = ()
    """Where the outputs are of the parents in `input_from` that have completed."""
    resumed_from: int | None = None
    """The ended job from which `rerun --resume` made this one."""
    resumed_key: str | None = None
    """The name of the ended job's folders, which this job uses as its own."""
    timeout_retries: int = 0
    """How often the job was requeued at its time limit. `Job.retries` does not count these."""
    starts_called_off: int = 0
    """How many of the job's attempts were put back in the queue before anything ran."""
    failed_on: tuple[str, ...] = ()
    """The last few hosts where the job failed, the latest last. A retry prefers other hosts."""
    vram_gb: float | None = None
    """The VRAM that replaces the request's, after an attempt ran out of GPU memory."""
    spilled: bool = False
    """Whether the job has waited long enough to be allowed onto a Slurm partition."""

    @property
    def required_host(self) -> str | None:
        """The host that the job must wait for because its files are there."""
        return None if self.may_move or self.rank_hosts else self.moves_to or self.resume_on

    def host_with_files(self, rank: int) -> str | None:
        """Return the host on which earlier attempts left the files of one rank, if any."""
        hosts = self.rank_hosts or (self.resume_on,)
        return hosts[rank] if rank < len(hosts) else None


NO_ADJUSTMENTS = Adjustments()
"""Shared by all the jobs that have none, so that an `is` test finds the common case."""


class TaskStatus(NamedTuple):
    """The host and outcome of one task of a multi-node job, as kept in the job's row."""

    host: str
    gpu_indices: tuple[int, ...]
    state: State
    exit_code: int | None
    is_cause: bool = False
    """Whether the job failed because this task did."""


@dataclass(eq=False, slots=True)
class Job:
    """One unit of work in the queue, which keeps its id through retries and preemption.

    Only `lifecycle` sets `state`. What a user has asked for (`held`, `cancel_wish`) is kept apart
    from the state, since a running job stays running until its agent reports the end.
    """

    id: int
    spec: Spec
    submitted_at: float
    state: State = State.QUEUED
    array_id: int | None = None
    """The id of the first job of its array. The members' ids are consecutive."""
    array_index: int | None = None
    """The value of `{i}`, which also selects the member's sweep values."""
    array_size: int | None = None
    held: bool = False
    cancel_wish: str | None = None
    """Set by a pending cancel: the `detail` to end the job with, once its attempt has stopped."""
    attempt: int = 0
    """The number, from 0, of the live or last attempt; for a queued job, of the next."""
    retries: int = 0
    """How often the job was requeued after a failed or lost attempt."""
    preemptions: int = 0
    retry_at: float | None = None
    """The earliest time at which the latest retry may start."""
    ready_at: float | None = None
    """When the job was last released, requeued or unblocked; None means `submitted_at`."""
    adjustments: Adjustments = NO_ADJUSTMENTS
    worker: str | None = None
    """The host of the live or last attempt; None while the job is queued."""
    gpu_indices: tuple[int, ...] = ()
    started_at: float | None = None
    finished_at: float | None = None
    exit_code: int | None = None
    reason: str | None = None
    """Why the job ended, as an `Ending` for programs."""
    detail: str | None = None
    """Why the job ended, as a sentence for people."""
    cause_id: int | None = None
    """The job whose failure cancelled this one, at the top of the chain of dependencies."""
    warning: str | None = None
    tasks: tuple[TaskStatus, ...] = ()
    """By rank, the tasks of a multi-node job's live or last attempt. Empty for other jobs."""
    held_by: str | None = None
    """The admin who holds the job against its owner. It means nothing unless `held` is set."""
    metrics: dict[str, Any] | None = None
    """The fields of the wire model `LatestMetrics`. Replaced whole, since commits read it."""

    live: Attempt | None = None
    """The current attempt. Set exactly while the job is assigned or running.

    For a multi-node job this is the lowest rank that has not ended; `live.ranks` has them all.
    """


@dataclass(eq=False, slots=True)
class Attempt:
    """One run of a job, from its assignment to a host until that host reports the end.

    An attempt is open, and holds its resources, for as long as `finished_at` is None.
    """

    key: str
    """The name, JOB.NUMBER.NONCE, that every report, order and log upload uses."""
    job: Job
    number: int
    task: Task
    assigned_at: float
    waited_s: float = 0
    """How long the job was ready to run before this assignment."""
    accepted: bool = False
    """Whether the agent has listed the attempt in a report."""
    started_at: float | None = None
    stop: StopReason | None = None
    """Set once the broker wants the attempt stopped."""
    given_up: bool = False
    """Whether the job has moved on because the host was silent. The attempt keeps its cards."""
    finished_at: float | None = None
    state: State = State.ASSIGNED
    """How the attempt went, whether or not the job was then tried again; QUEUED if revoked."""
    exit_code: int | None = None
    reason: str | None = None
    detail: str | None = None
    peak_vram_gb: float | None = None
    peak_ram_gb: float | None = None
    mean_gpu_percent: float | None = None
    idle_s: float | None = None
    """For how long its job was idle, in all. None if its cards' use was never known."""
    timings_ms: dict[str, float] = field(default_factory=dict)
    """How long each stage of the start took, by the stage's name."""
    master_port: int | None = None
    """In a multi-node run, the port of rank 0. Set once all ranks are ready and may start."""

    offered: bool = True
    """Whether an agent may have been told to start it. After a restart that must be assumed."""
    accepts: frozenset[str] = frozenset()
    """The orders ("signal", "time_limit") that the agent last said the attempt can take."""
    usage: AttemptUsage | None = None
    """The memory use and progress in the latest heartbeat, which came at `usage_at`."""
    usage_at: float = 0
    activity: Activity | None = None
    peers: tuple[Attempt, ...] = field(default=(), repr=False)
    """In a multi-node run, the record of every rank, this one included. Otherwise empty."""
    ready_port: int | None = None
    """Set once a rank is ready to start: a free port on its host."""
    is_idle: bool = False
    """Whether a rank has printed nothing for the job's idle timeout."""
    is_about_to_end: bool = False
    """Whether the scheduler may already give its CPUs to another job; see `prefetch`."""

    @property
    def ranks(self) -> tuple[Attempt, ...]:
        """The record of each task of this run, by rank. A run on one host has only this one."""
        return self.peers or (self,)

    @property
    def tasks(self) -> list[Task]:
        """The tasks of this run, by rank."""
        return [attempt.task for attempt in self.ranks]

    @property
    def progress_rank(self) -> Attempt:
        """The rank whose progress stands for the run's: the lowest that prints any."""
        for peer in self.peers:
            usage = peer.usage
            if usage and peer.is_live and (usage.progress is not None or usage.position):
                return peer
        return self

    @property
    def is_live(self) -> bool:
        """Whether the job is still waiting for this record's end."""
        return self.finished_at is None and not self.given_up

    @property
    def is_revoked(self) -> bool:
        """Whether the attempt was undone before it ran. Its row goes and its number is reused."""
        return self.state is State.QUEUED and self.finished_at is not None


IdleFlag = Literal["idle", "stuck"]


@dataclass(eq=False, slots=True)
class Activity:
    """What the readings of an attempt with cards have shown lately; see `idle`. Not stored."""

    read_at: float = 0
    position: tuple[float | None, str | None] = (None, None)
    steps: dict[str, float] = field(default_factory=dict)
    """The latest step of each metric."""
    log_size: int | None = None
    idle_since: float | None = None
    stalled_since: float | None = None
    """Since when the attempt has written nothing, and each card has been idle or spinning."""
    spinning_since: float | None = None
    flag: IdleFlag | None = None
    counted_s: float = 0
    """The part of the present idle spell that is already in `Attempt.idle_s`."""
    unsaved_s: float = 0


@dataclass(eq=False, slots=True)
class Task:
    """The part of an attempt that runs on one host: its allocation, its process and its log."""

    host: str
    claim: Claim
    """The cards, CPUs and memory that the task was given."""
    card_model: str | None = None
    gpu_share: float = 0
    """How many cards the task counts as; a share is its part of one."""
    vram_reserved_gb: float = 0
    """The VRAM over all the task's cards; a whole card counts with its size."""
    pid: int | None = None
    log_size: int = 0
    """The log's length in bytes, set at the end. Until then the file's size tells."""
    log_pruned: bool = False
    """Whether retention has deleted the log."""
    rank: int = 0


@dataclass(frozen=True, slots=True)
class RunOutcome:
    """How an attempt or a job ended: the final state, and why."""

    state: State
    reason: str | None = None
    detail: str | None = None
    cause_id: int | None = None
    """For a job that a dependency cancelled, the job whose failure started the chain."""
    cause: str | None = None
    """How that job ended ("job 7, which failed"), for the messages further down the chain."""
    by: str | None = None
    """Who cancelled the job, for its event."""


@dataclass(eq=False, slots=True)
class JobArray:
    """The number of an array's members in each state. Counted from the members, and not stored."""

    id: int
    size: int
    states: Counter[State] = field(default_factory=Counter)
    short_runs: int = field(default=0, compare=False)
    """How many members in a row have completed almost at once; see `prefetch`."""

    @property
    def is_live(self) -> bool:
        """Whether any member has yet to end."""
        return any(self.states[state] for state in LIVE_STATES)


@dataclass(eq=False, slots=True)
class BlockedJob:
    """What keeps a queued job that is not held from being scheduled. Not stored."""

    job: Job
    parents: LiveIds
    """The ids of the unfinished jobs that it depends on, shared with its spec's `Barrier`."""
    arrays: set[int]
    """The ids of the unfinished arrays that it depends on, shared likewise."""
    until: float | None
    """The job's start time or the end of its retry delay, if that is still to come."""
    reason: str | None = None
    """Set while the host with its inputs is away. `until` is then infinite."""


@dataclass(eq=False, slots=True)
class Worker:
    """A host or a Slurm partition, as reported by its agent."""

    host: str
    agent_id: str
    """Tells this agent from another that claims the same host name."""
    facts: HostFacts
    """What rarely changes: CPUs, memory, tags and the agent's version."""
    reading: HostReading
    """The latest state of the cards. Stored only when the set of cards changes."""
    last_heartbeat: float
    drain_reason: str | None = None
    """Set while the whole host is draining, and so takes no new job."""
    drained_cards: frozenset[str] = frozenset()
    """The UUIDs of the cards that are drained one by one."""

    state: WorkerState = "stale"
    attempts: dict[str, Attempt] = field(default_factory=dict)
    """The open attempts on this host, by key."""
    unknown_attempts: dict[str, Claim] = field(default_factory=dict)
    """The resources of the attempts that the agent runs and that this database never made."""
    has_unreported_attempts: bool = False
    """Whether the agent joined with unknown attempts and has yet to report what they hold."""
    busy_outsiders: dict[tuple[str, int], float] = field(default_factory=dict)
    """By card UUID and pid, when each busy process outside the queue was last seen at work."""
    is_suspect: bool = False
    """Whether the last few jobs here failed at once, so that other hosts are preferred."""
    dismissed_faults: list[str] = field(default_factory=list)
    """The ids of the cards' faults that an admin has told the agent to forget."""
    warnings: dict[str, str] = field(default_factory=dict)
    """The broker's own warnings about the host, by topic."""
    bookings: list[Booking] = field(default_factory=list)
    """The live bookings and maintenance that have a part on this host, in order of start."""

    def maintenance(self) -> list[Booking]:
        """Return the maintenance that is in progress, of the host or of any of its cards."""
        return [each for each in self.bookings if each.is_maintenance and each.state == "active"]

    def is_in_maintenance(self, card: str | None = None) -> bool:
        """Whether the whole host is out for maintenance, or else the card with a given UUID."""
        places = (booking.place_on(self.host) for booking in self.maintenance())
        return bool(self.bookings) and any(not each.cards or card in each.cards for each in places)


class BookedCards(NamedTuple):
    """The cards that a booking has on one host. Maintenance of a whole host has none."""

    host: str
    cards: tuple[str, ...]
    """UUIDs."""
    gpu_indices: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Booking:
    """A promise of cards to a person or a project for a period, or planned maintenance."""

    id: int
    kind: BookingKind
    owner: str
    project: str | None
    """If set, the project's jobs may use the cards as the owner's do."""
    places: tuple[BookedCards, ...]
    start: float
    end: float | None
    """None for maintenance that lasts until an admin ends it. An early end shortens it."""
    reason: str | None
    created_at: float
    created_by: str
    state: BookingState = "planned"

    used_at: float = 0
    """When the holder last used the booking, or else when its unused time began to count."""
    warned_at: float | None = None
    """When the holder was told that the booking stands unused and will be released."""

    @property
    def is_maintenance(self) -> bool:
        return self.kind == "maintenance"

    @property
    def is_live(self) -> bool:
        return self.state in ("planned", "active")

    @property
    def holder(self) -> str:
        """Whom the booking is for, as messages name them."""
        return f"project {self.project}" if self.project else self.owner

    @property
    def gpus(self) -> int:
        return sum(len(place.cards) for place in self.places)

    def place_on(self, host: str) -> BookedCards:
        """Return the booking's cards on one of its hosts."""
        return next(place for place in self.places if place.host == host)


@dataclass(slots=True)
class Event:
    """One entry of the event log, such as "job_started" or "worker_drained"."""

    at: float
    event: str
    source: str = "broker"
    """Who observed or decided it: "broker" or "worker"."""
    job_id: int | None = None
    project: str | None = None
    payload: dict[str, Any] = field(default_factory=dict)
    id: int = 0


@dataclass(frozen=True, slots=True)
class Token:
    """An access token. The broker keeps only the digest of its secret."""

    name: str
    role: Role
    digest: str
    created_at: float
    account: str | None = None
    """The Unix account of the person's jobs, if that is not the token's name."""
    notify_url: str | None = None
    """The Apprise URL at which the token's holder wants to hear of their jobs."""
    notify_only_failures: bool | None = None


@dataclass(frozen=True, slots=True)
class IdempotencyRecord:
    """The result of a submit with an Idempotency-Key, kept to answer a repeat of the submit."""

    owner: str
    key: str
    fingerprint: str
    """A hash of the request, which tells a repeat from another request under the same key."""
    first_job_id: int
    at: float
    warnings: tuple[str, ...] = ()
