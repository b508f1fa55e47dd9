"""The database schema, as SQLModel tables.

A change here needs a migration; a test compares the two. `mapping` stores each field of the core's
objects in the column of the same name, so the order of columns means nothing.

Times are seconds since 1970. A `project_key` is the project's name with its case folded.
"""

from typing import Any

from sqlalchemy import BigInteger, Index, Integer, Table, text
from sqlmodel import Field, SQLModel

# Only a key declared as INTEGER is SQLite's own row id.
_INT64: Any = BigInteger().with_variant(Integer(), "sqlite")

# The conditions of some partial indexes. A query must repeat the condition to use the index.
HOLDS_SECRETS = "env IS NOT NULL AND NOT env_erased"
IS_LATER_RANK = "rank > 0"
HOLDS_LOG = "finished_at IS NOT NULL AND NOT log_pruned"


def _id_key() -> Any:
    """Declare a 64-bit primary key whose values the broker chooses."""
    return Field(primary_key=True, sa_type=_INT64, sa_column_kwargs={"autoincrement": False})


def _int64() -> Any:
    return Field(sa_type=_INT64)


def _partial_index(name: str, *columns: str, where: str | None = None) -> Index:
    """Index the rows that match `where`, or else the rows with a value in the first column."""
    condition = text(where or f"{columns[0]} IS NOT NULL")
    return Index(name, *columns, sqlite_where=condition, postgresql_where=condition)


class BrokerRecord(SQLModel, table=True):
    """The single row of values that belong to the database as a whole.

    The next ids are lower bounds, which keep the ids of deleted rows from being given out again.
    """

    __tablename__ = "broker"

    id: int = _id_key()
    epoch: int = _int64()
    """Raised by each new leader on PostgreSQL, to fence off the leader before."""
    next_job_id: int = _int64()
    next_spec_id: int = _int64()
    next_event_id: int = _int64()
    ballast: str | None
    """Filled and cleared in one transaction, to test whether the disk has room."""


class SpecRecord(SQLModel, table=True):
    """One accepted request, which all the members of an array share."""

    __tablename__ = "specs"
    __table_args__ = (
        _partial_index("specs_with_secrets", "unused_before", where=HOLDS_SECRETS),
        _partial_index("specs_by_manifest", "manifest", "id"),
        _partial_index("specs_by_rerun_array", "rerun_of_array"),
        _partial_index("specs_by_base_environment", "base_environment", "env_erased"),
    )

    id: int = _id_key()
    unused_before: float
    """No job used the spec before this time, so retention can skip recent specs by index."""
    manifest: str | None
    env_erased: bool
    rerun_of_array: int | None = _int64()
    details: str
    """The fields of the spec that have no column, as JSON."""
    request: str
    env: str | None
    """Kept apart from `request`, because retention erases the values.

    With a `base_environment` these are the changes to that base, in which null removes a variable.
    """
    base_environment: int | None = _int64()


class BaseEnvironmentRecord(SQLModel, table=True):
    """The variables that several specs of one owner share; see `environments`."""

    __tablename__ = "base_environments"
    __table_args__ = (Index("base_environments_by_owner", "owner", "id"),)

    id: int = _id_key()
    owner: str
    variables: str
    """As JSON, with null for a value that has been erased."""


class JobRecord(SQLModel, table=True):
    """A job and its present state.

    `owner` and the project are copied from the spec, so that an index can serve a filtered page.
    """

    __tablename__ = "jobs"
    __table_args__ = (
        Index("jobs_by_state", "state", "id"),
        Index("jobs_by_owner", "owner", "state", "id"),
        Index("jobs_by_spec", "spec_id"),
        _partial_index("jobs_by_project", "project_key", "state", "id"),
        _partial_index("jobs_by_worker", "worker", "state", "id"),
        _partial_index("jobs_by_array", "array_id", "id"),
        _partial_index("jobs_by_cause", "cause_id"),
        _partial_index("jobs_by_end", "finished_at", "id"),
        _partial_index("jobs_with_warning", "id", where="warning IS NOT NULL"),
    )

    id: int = _id_key()
    array_index: int | None
    submitted_at: float
    array_id: int | None = _int64()
    array_size: int | None
    spec_id: int = _int64()
    state: str
    held: bool
    cancel_wish: str | None
    attempt: int
    retries: int
    preemptions: int
    retry_at: float | None
    ready_at: float | None
    adjustments: str | None
    worker: str | None
    gpu_indices: str | None
    started_at: float | None
    finished_at: float | None
    exit_code: int | None = _int64()
    reason: str | None
    detail: str | None
    cause_id: int | None = _int64()
    warning: str | None
    metrics: str | None
    tasks: str | None
    held_by: str | None
    owner: str
    project: str | None
    project_key: str | None


class PrunedJobRecord(SQLModel, table=True):
    """What dependent jobs still need to know about a job that retention has deleted."""

    __tablename__ = "pruned_jobs"
    __table_args__ = (_partial_index("pruned_jobs_by_array", "array_id"),)

    id: int = _id_key()
    state: str
    array_id: int | None = _int64()


class AttemptRecord(SQLModel, table=True):
    """One run of a job on one host, with its task. A multi-node run has a row for each rank."""

    __tablename__ = "attempts"
    __table_args__ = (
        Index("attempts_by_job", "job_id"),
        Index("attempts_by_end", "finished_at"),
        _partial_index("attempts_with_log", "finished_at", where=HOLDS_LOG),
        _partial_index("later_ranks_by_host", "host", "job_id", "number", where=IS_LATER_RANK),
    )

    key: str = Field(primary_key=True)
    job_id: int = _int64()
    number: int
    host: str
    claim: str
    assigned_at: float
    waited_s: float
    card_model: str | None
    gpu_share: float
    vram_reserved_gb: float
    accepted: bool
    pid: int | None = _int64()
    started_at: float | None
    stop: str | None
    given_up: bool
    finished_at: float | None
    state: str
    exit_code: int | None = _int64()
    reason: str | None
    detail: str | None
    peak_vram_gb: float | None
    peak_ram_gb: float | None
    mean_gpu_percent: float | None
    idle_s: float | None
    log_size: int = _int64()
    log_pruned: bool
    timings_ms: str | None
    rank: int = Field(sa_column_kwargs={"server_default": "0"})
    master_port: int | None
    cpus: float
    """Copied from `claim`, so that SQL can add up usage."""


class EventRecord(SQLModel, table=True):
    """One entry of the event log."""

    __tablename__ = "events"
    __table_args__ = (
        Index("events_by_job", "job_id", "id"),
        Index("events_by_name", "event", "id"),
        Index("events_by_time", "at"),
        _partial_index("events_by_project", "project_key", "id"),
    )

    id: int = _id_key()
    at: float
    event: str
    source: str
    job_id: int | None = _int64()
    project: str | None
    project_key: str | None
    payload: str | None


class WorkerRecord(SQLModel, table=True):
    """A host whose agent has registered, and whether the host is drained."""

    __tablename__ = "workers"

    host: str = Field(primary_key=True)
    agent_id: str
    facts: str
    reading: str
    last_heartbeat: float
    drain_reason: str | None
    drained_cards: str


class TokenRecord(SQLModel, table=True):
    """An access token. Only the digest of the token's secret is stored."""

    __tablename__ = "tokens"

    name: str = Field(primary_key=True)
    role: str
    digest: str
    created_at: float
    account: str | None
    notify_url: str | None
    notify_only_failures: bool | None


class ReceiptRecord(SQLModel, table=True):
    """The result of a submit with an Idempotency-Key, kept to answer repeats of the submit."""

    __tablename__ = "receipts"
    __table_args__ = (Index("receipts_by_time", "at"),)

    owner: str = Field(primary_key=True)
    key: str = Field(primary_key=True)
    fingerprint: str
    first_job_id: int = _int64()
    at: float
    warnings: str


class AttemptSamplesRecord(SQLModel, table=True):
    """An attempt's resource usage over time, as one JSON series."""

    __tablename__ = "attempt_samples"

    key: str = Field(primary_key=True)
    series: str


class JobCurvesRecord(SQLModel, table=True):
    """The thinned series of a job's metrics over all its attempts, as JSON."""

    __tablename__ = "job_curves"

    job_id: int = _id_key()
    curves: str


class WorkerSampleRecord(SQLModel, table=True):
    """One reading of a worker's resource usage."""

    __tablename__ = "worker_samples"
    __table_args__ = (Index("worker_samples_by_time", "at"),)

    host: str = Field(primary_key=True)
    at: float = Field(primary_key=True)
    cpu_percent: float | None
    ram_gb: float | None
    vram_gb: float | None
    gpu_percent: float | None
    cache_gb: float | None


class OutsideUseRecord(SQLModel, table=True):
    """What one Unix account used of a host's cards outside the queue, from `at` to `until`."""

    __tablename__ = "outside_use"

    at: float = Field(primary_key=True)
    host: str = Field(primary_key=True)
    account: str = Field(primary_key=True)
    until: float
    gpu_hours: float
    vram_gb_hours: float
    mean_gpu_percent: float | None


class BookingRecord(SQLModel, table=True):
    """A booking of cards, or planned maintenance."""

    __tablename__ = "bookings"
    __table_args__ = (Index("bookings_by_end", "end"),)

    id: int = _id_key()
    kind: str
    owner: str
    project: str | None
    places: str
    start: float
    end: float | None
    reason: str | None
    created_at: float
    created_by: str
    state: str


METADATA = SQLModel.metadata


def _table(model: type[SQLModel]) -> Table:
    return METADATA.tables[str(model.__tablename__)]


# The store works with these Core tables: an ORM object for each of 100,000 jobs would be too slow.
broker = _table(BrokerRecord)
specs = _table(SpecRecord)
base_environments = _table(BaseEnvironmentRecord)
jobs = _table(JobRecord)
pruned_jobs = _table(PrunedJobRecord)
attempts = _table(AttemptRecord)
events = _table(EventRecord)
workers = _table(WorkerRecord)
tokens = _table(TokenRecord)
receipts = _table(ReceiptRecord)
attempt_samples = _table(AttemptSamplesRecord)
job_curves = _table(JobCurvesRecord)
worker_samples = _table(WorkerSampleRecord)
outside_use = _table(OutsideUseRecord)
bookings = _table(BookingRecord)
