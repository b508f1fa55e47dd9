"""What the broker holds in memory. Times are seconds since 1970 on the broker's clock.

Each class lists first the fields that are stored, then those that are rebuilt after a restart.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from gpudeck.models.access import Role
from gpudeck.models.agent import Claim
from gpudeck.models.request import JobRequest
from gpudeck.models.state import LIVE_STATES, State
from gpudeck.models.worker import AttemptUsage, HostFacts, HostReading, WorkerState
from gpudeck_broker.core.estimator import Traits

StopReason = Literal["cancelled", "preempted", "superseded"]


@dataclass(frozen=True, slots=True)
class Shape:
    gpus: int = 0
    exclusive: bool = False
    vram_gb: float = 0
    """On each card: the share to reserve or, if `exclusive`, the card's least size."""
    cpus: float = 1
    ram_gb: float = 0
    host: str | None = None
    tags: frozenset[str] = frozenset()
    arch: str | None = None
    os: str | None = None
    container: bool = False
    lacking: frozenset[str] = frozenset()
    spilled: bool = False
    """It may go to a Slurm partition without being pinned to it."""


@dataclass(slots=True)
class DerivedValues:
    """What is worked out from a spec once, for all the jobs that share it. None is stored."""

    shape: Shape | None = None
    traits: Traits | None = None
    kind: str | None = None
    late_timings_ms: dict[str, float] | None = None
    """The stages of the submit that ended after the spec was stored. Its attempts keep them."""


@dataclass(eq=False)
class Spec:
    """One accepted request, shared by the members of an array. An edit makes a new one."""

    id: int
    nonce: str
    owner: str
    request: JobRequest
    """With its project's and profile's settings applied; `vram_gb` is a number or None."""
    given: frozenset[str] = frozenset()
    """The fields that the user set."""
    priority: int = 0
    manifest: str | None = None
    lacking: frozenset[str] = frozenset()
    """Hosts without its folder or program."""
    expected_run_s: float | None = None
    adopt_pid: int | None = None
    env_erased: bool = False
    """The values of `request.env` are gone; its names remain."""
    python_environment: str | None = None
    """Its venv or conda folder, if some host has it. A host without it does not run the job."""
    plain_placeholders: bool = False
    """It was accepted when every `{key}` was replaced as plain text, and keeps that meaning."""
    timings: list[dict[str, Any]] = field(default_factory=list)

    derived: DerivedValues = field(
        default_factory=DerivedValues, init=False, repr=False, compare=False
    )


@dataclass(frozen=True, slots=True)
class Adjustments:
    """What a job's attempts have taught us about where it must run next."""

    lacking: frozenset[str] = frozenset()
    resume_on: str | None = None
    """The host that has its checkpoint or the files in its private folder."""
    checkpoint_dir: str | None = None
    """The path of its checkpoint folder on `resume_on`, if that folder is not empty."""
    files_only: bool = False
    """`resume_on` has files in its private folder, but no checkpoint."""
    from_crashes: bool = False
    """Those files all come from attempts that failed within seconds."""
    may_move: bool = False
    """It does not wait for `resume_on`, since that host may be the cause of its crashes."""
    resumed_from: int | None = None
    """The ended job that `rerun --resume` made it from."""
    resumed_key: str | None = None
    """The name of that job's folders, which this job uses as its own."""
    timeout_retries: int = 0
    failed_on: tuple[str, ...] = ()
    """The last few hosts where it failed, the latest last. A retry prefers other hosts."""
    vram_gb: float | None = None
    spilled: bool = False

    @property
    def required_host(self) -> str | None:
        """The host that the job must wait for because its files are there."""
        return None if self.may_move else self.resume_on


NO_ADJUSTMENTS = Adjustments()


@dataclass(eq=False, slots=True)
class Job:
    id: int
    spec: Spec
    submitted_at: float
    state: State = State.QUEUED
    array_id: int | None = None
    array_index: int | None = None
    array_size: int | None = None
    held: bool = False
    cancel_wish: str | None = None
    """The sentence to end it with, once its attempt has stopped."""
    attempt: int = 0
    """The number of the live or last attempt; for a queued job, of the next."""
    retries: int = 0
    preemptions: int = 0
    retry_at: float | None = None
    ready_at: float | None = None
    """When it was last released or requeued, or its parents ended; None means `submitted_at`."""
    adjustments: Adjustments = NO_ADJUSTMENTS
    worker: str | None = None
    gpu_indices: tuple[int, ...] = ()
    started_at: float | None = None
    finished_at: float | None = None
    exit_code: int | None = None
    reason: str | None = None
    detail: str | None = None
    cause_id: int | None = None
    """The job whose bad end cancelled this one."""
    warning: str | None = None

    live: Attempt | None = None


@dataclass(eq=False, slots=True)
class Task:
    """The part of an attempt that runs on one host: its allocation, its process and its log.

    Every attempt has exactly one, of rank 0, which is stored in the attempt's row.
    """

    host: str
    claim: Claim
    card_model: str | None = None
    gpu_share: float = 0
    """How many cards the task counts as; a share is its part of one."""
    vram_reserved_gb: float = 0
    """Over all its cards; a whole card counts with its size."""
    pid: int | None = None
    log_size: int = 0
    """Set at the end; until then the file's size tells."""
    log_pruned: bool = False
    rank: int = 0


@dataclass(eq=False, slots=True)
class Attempt:
    key: str
    job: Job
    number: int
    task: Task
    assigned_at: float
    waited_s: float = 0
    accepted: bool = False
    """Its agent has reported it."""
    started_at: float | None = None
    stop: StopReason | None = None
    given_up: bool = False
    """Its job has moved on without it. It keeps its cards until its host reports the end."""
    finished_at: float | None = None
    state: State = State.ASSIGNED
    """How it went, whether or not the job was then tried again; QUEUED if taken back."""
    exit_code: int | None = None
    reason: str | None = None
    detail: str | None = None
    peak_vram_gb: float | None = None
    peak_ram_gb: float | None = None
    mean_gpu_percent: float | None = None
    timings_ms: dict[str, float] = field(default_factory=dict)

    offered: bool = True
    """False only while we know that no agent has been told of it."""
    accepts: frozenset[str] = frozenset()
    """The orders that its agent last said it can take while it runs."""
    usage: AttemptUsage | None = None
    usage_at: float = 0

    @property
    def taken_back(self) -> bool:
        """Whether it was undone before it ran. Its row is deleted and its number is used again."""
        return self.state is State.QUEUED and self.finished_at is not None


@dataclass(eq=False, slots=True)
class Worker:
    host: str
    agent_id: str
    facts: HostFacts
    reading: HostReading
    """Stored only when the set of cards changes."""
    last_heartbeat: float
    drain_reason: str | None = None
    """Set while the whole host is draining."""
    drained_cards: frozenset[str] = frozenset()

    state: WorkerState = "stale"
    attempts: dict[str, Attempt] = field(default_factory=dict)
    unknown_attempts: dict[str, Claim] = field(default_factory=dict)
    """Attempts that its agent holds and this database never made."""
    unaccounted: bool = False
    """It has joined with attempts unknown to us, and has yet to report what they hold."""
    is_suspect: bool = False
    """Its last few jobs failed at once, so other hosts are preferred."""
    warnings: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Array:
    """Not stored: it is counted from its members."""

    id: int
    size: int
    states: Counter[State] = field(default_factory=Counter)

    @property
    def is_live(self) -> bool:
        return any(self.states[state] for state in LIVE_STATES)


@dataclass(eq=False, slots=True)
class Blocked:
    """Not stored: what a queued job that is not held must still wait for."""

    job: Job
    parents: set[int]
    arrays: set[int]
    until: float | None


@dataclass(slots=True)
class Event:
    at: float
    event: str
    source: str = "broker"
    job_id: int | None = None
    project: str | None = None
    payload: dict[str, Any] = field(default_factory=dict)
    id: int = 0


@dataclass(frozen=True, slots=True)
class Token:
    name: str
    role: Role
    digest: str
    created_at: float


@dataclass(frozen=True, slots=True)
class Receipt:
    """What a submit with an Idempotency-Key made."""

    owner: str
    key: str
    fingerprint: str
    first_job_id: int
    at: float
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class RunOutcome:
    state: State
    reason: str | None = None
    detail: str | None = None
    cause_id: int | None = None
    cause: str | None = None
    """How the job that `cause_id` names ended, for those further down the chain."""
