"""The schema. A change here needs a migration; a test compares the two.

Times are seconds since 1970. A `project_key` is the project's name with its case folded.
"""

from typing import Any

from sqlalchemy import BigInteger, Index, Integer, Table, text
from sqlmodel import Field, SQLModel

# Only a key declared as INTEGER is SQLite's own row id.
_BIG: Any = BigInteger().with_variant(Integer(), "sqlite")

HOLDS_SECRETS = "env IS NOT NULL AND NOT env_erased"
HOLDS_LOG = "finished_at IS NOT NULL AND NOT log_pruned"


def _id() -> Any:
    return Field(primary_key=True, sa_type=_BIG, sa_column_kwargs={"autoincrement": False})


def _big() -> Any:
    return Field(sa_type=_BIG)


def _partial(name: str, *columns: str, where: str | None = None) -> Index:
    """By default, an index of the rows that have a value in its first column."""
    condition = text(where or f"{columns[0]} IS NOT NULL")
    return Index(name, *columns, sqlite_where=condition, postgresql_where=condition)


class BrokerRow(SQLModel, table=True):
    """One row. The next ids are floors, which keep the ids of deleted rows from coming back."""

    __tablename__ = "broker"

    id: int = _id()
    epoch: int = _big()
    next_job_id: int = _big()
    next_spec_id: int = _big()
    next_event_id: int = _big()
    ballast: str | None


class SpecRow(SQLModel, table=True):
    __tablename__ = "specs"
    __table_args__ = (
        _partial("specs_with_secrets", "unused_before", where=HOLDS_SECRETS),
        _partial("specs_by_manifest", "manifest", "id"),
    )

    id: int = _id()
    unused_before: float
    manifest: str | None
    env_erased: bool
    details: str
    request: str
    env: str | None


class JobRow(SQLModel, table=True):
    """`owner` and the project are copied from the spec, so that an index can serve a page."""

    __tablename__ = "jobs"
    __table_args__ = (
        Index("jobs_by_state", "state", "id"),
        Index("jobs_by_owner", "owner", "state", "id"),
        Index("jobs_by_spec", "spec_id"),
        _partial("jobs_by_project", "project_key", "state", "id"),
        _partial("jobs_by_worker", "worker", "state", "id"),
        _partial("jobs_by_array", "array_id", "id"),
        _partial("jobs_by_cause", "cause_id"),
        _partial("jobs_by_end", "finished_at", "id"),
        _partial("jobs_with_warning", "id", where="warning IS NOT NULL"),
    )

    id: int = _id()
    array_index: int | None
    submitted_at: float
    array_id: int | None = _big()
    array_size: int | None
    spec_id: int = _big()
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
    exit_code: int | None = _big()
    reason: str | None
    detail: str | None
    cause_id: int | None = _big()
    warning: str | None
    owner: str
    project: str | None
    project_key: str | None


class PrunedJobRow(SQLModel, table=True):
    """All that a dependant needs of a job that retention has removed."""

    __tablename__ = "pruned_jobs"
    __table_args__ = (_partial("pruned_jobs_by_array", "array_id"),)

    id: int = _id()
    state: str
    array_id: int | None = _big()


class AttemptRow(SQLModel, table=True):
    __tablename__ = "attempts"
    __table_args__ = (
        Index("attempts_by_job", "job_id"),
        Index("attempts_by_end", "finished_at"),
        _partial("attempts_with_log", "finished_at", where=HOLDS_LOG),
    )

    key: str = Field(primary_key=True)
    job_id: int = _big()
    number: int
    host: str
    claim: str
    assigned_at: float
    waited_s: float
    card_model: str | None
    gpu_share: float
    vram_reserved_gb: float
    accepted: bool
    pid: int | None = _big()
    started_at: float | None
    stop: str | None
    given_up: bool
    finished_at: float | None
    state: str
    exit_code: int | None = _big()
    reason: str | None
    detail: str | None
    peak_vram_gb: float | None
    peak_ram_gb: float | None
    mean_gpu_percent: float | None
    log_size: int = _big()
    log_pruned: bool
    timings_ms: str | None
    cpus: float


class EventRow(SQLModel, table=True):
    __tablename__ = "events"
    __table_args__ = (
        Index("events_by_job", "job_id", "id"),
        Index("events_by_name", "event", "id"),
        Index("events_by_time", "at"),
        _partial("events_by_project", "project_key", "id"),
    )

    id: int = _id()
    at: float
    event: str
    source: str
    job_id: int | None = _big()
    project: str | None
    project_key: str | None
    payload: str | None


class WorkerRow(SQLModel, table=True):
    __tablename__ = "workers"

    host: str = Field(primary_key=True)
    agent_id: str
    facts: str
    reading: str
    last_heartbeat: float
    drain_reason: str | None
    drained_cards: str


class TokenRow(SQLModel, table=True):
    __tablename__ = "tokens"

    name: str = Field(primary_key=True)
    role: str
    digest: str
    created_at: float


class ReceiptRow(SQLModel, table=True):
    __tablename__ = "receipts"
    __table_args__ = (Index("receipts_by_time", "at"),)

    owner: str = Field(primary_key=True)
    key: str = Field(primary_key=True)
    fingerprint: str
    first_job_id: int = _big()
    at: float
    warnings: str


class AttemptSamplesRow(SQLModel, table=True):
    __tablename__ = "attempt_samples"

    key: str = Field(primary_key=True)
    series: str


class WorkerSampleRow(SQLModel, table=True):
    __tablename__ = "worker_samples"
    __table_args__ = (Index("worker_samples_by_time", "at"),)

    host: str = Field(primary_key=True)
    at: float = Field(primary_key=True)
    cpu_percent: float | None
    ram_gb: float | None
    vram_gb: float | None
    gpu_percent: float | None
    cache_gb: float | None


METADATA = SQLModel.metadata


def _table(row: type[SQLModel]) -> Table:
    return METADATA.tables[str(row.__tablename__)]


broker = _table(BrokerRow)
specs = _table(SpecRow)
jobs = _table(JobRow)
pruned_jobs = _table(PrunedJobRow)
attempts = _table(AttemptRow)
events = _table(EventRow)
workers = _table(WorkerRow)
tokens = _table(TokenRow)
receipts = _table(ReceiptRow)
attempt_samples = _table(AttemptSamplesRow)
worker_samples = _table(WorkerSampleRow)
