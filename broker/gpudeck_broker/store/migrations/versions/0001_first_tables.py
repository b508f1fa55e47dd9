"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

BIG = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _key(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _partial(name: str, table: str, columns: list[str], where: str) -> None:
    condition = sa.text(where)
    op.create_index(name, table, columns, sqlite_where=condition, postgresql_where=condition)


def upgrade() -> None:
    _broker()
    _specs()
    _jobs()
    _pruned_jobs()
    _attempts()
    _events()
    _workers()
    _tokens()
    _receipts()
    _attempt_samples()
    _worker_samples()


def _broker() -> None:
    op.create_table(
        "broker",
        _key("id", BIG),
        _required("epoch", BIG),
        _required("next_job_id", BIG),
        _required("next_spec_id", BIG),
        _required("next_event_id", BIG),
        sa.Column("ballast", sa.String),
    )
    op.execute("INSERT INTO broker VALUES (1, 0, 1, 1, 1, NULL)")


def _specs() -> None:
    op.create_table(
        "specs",
        _key("id", BIG),
        _required("unused_before", sa.Float),
        sa.Column("manifest", sa.String),
        _required("env_erased", sa.Boolean),
        _required("details", sa.String),
        _required("request", sa.String),
        sa.Column("env", sa.String),
    )
    _partial("specs_by_manifest", "specs", ["manifest", "id"], "manifest IS NOT NULL")
    _partial("specs_with_secrets", "specs", ["unused_before"], "env IS NOT NULL AND NOT env_erased")


def _jobs() -> None:
    op.create_table(
        "jobs",
        _key("id", BIG),
        sa.Column("array_index", sa.Integer),
        _required("submitted_at", sa.Float),
        sa.Column("array_id", BIG),
        sa.Column("array_size", sa.Integer),
        _required("spec_id", BIG),
        _required("state", sa.String),
        _required("held", sa.Boolean),
        sa.Column("cancel_wish", sa.String),
        _required("attempt", sa.Integer),
        _required("retries", sa.Integer),
        _required("preemptions", sa.Integer),
        sa.Column("retry_at", sa.Float),
        sa.Column("ready_at", sa.Float),
        sa.Column("adjustments", sa.String),
        sa.Column("worker", sa.String),
        sa.Column("gpu_indices", sa.String),
        sa.Column("started_at", sa.Float),
        sa.Column("finished_at", sa.Float),
        sa.Column("exit_code", BIG),
        sa.Column("reason", sa.String),
        sa.Column("detail", sa.String),
        sa.Column("cause_id", BIG),
        sa.Column("warning", sa.String),
        _required("owner", sa.String),
        sa.Column("project", sa.String),
        sa.Column("project_key", sa.String),
    )
    _partial("jobs_by_array", "jobs", ["array_id", "id"], "array_id IS NOT NULL")
    _partial("jobs_by_cause", "jobs", ["cause_id"], "cause_id IS NOT NULL")
    _partial("jobs_by_end", "jobs", ["finished_at", "id"], "finished_at IS NOT NULL")
    op.create_index("jobs_by_owner", "jobs", ["owner", "state", "id"])
    _partial("jobs_by_project", "jobs", ["project_key", "state", "id"], "project_key IS NOT NULL")
    op.create_index("jobs_by_spec", "jobs", ["spec_id"])
    op.create_index("jobs_by_state", "jobs", ["state", "id"])
    _partial("jobs_by_worker", "jobs", ["worker", "state", "id"], "worker IS NOT NULL")
    _partial("jobs_with_warning", "jobs", ["id"], "warning IS NOT NULL")


def _pruned_jobs() -> None:
    op.create_table(
        "pruned_jobs",
        _key("id", BIG),
        _required("state", sa.String),
        sa.Column("array_id", BIG),
    )
    _partial("pruned_jobs_by_array", "pruned_jobs", ["array_id"], "array_id IS NOT NULL")


def _attempts() -> None:
    op.create_table(
        "attempts",
        _key("key", sa.String),
        _required("job_id", BIG),
        _required("number", sa.Integer),
        _required("host", sa.String),
        _required("claim", sa.String),
        _required("assigned_at", sa.Float),
        _required("waited_s", sa.Float),
        sa.Column("card_model", sa.String),
        _required("gpu_share", sa.Float),
        _required("vram_reserved_gb", sa.Float),
        _required("accepted", sa.Boolean),
        sa.Column("pid", BIG),
        sa.Column("started_at", sa.Float),
        sa.Column("stop", sa.String),
        _required("given_up", sa.Boolean),
        sa.Column("finished_at", sa.Float),
        _required("state", sa.String),
        sa.Column("exit_code", BIG),
        sa.Column("reason", sa.String),
        sa.Column("detail", sa.String),
        sa.Column("peak_vram_gb", sa.Float),
        sa.Column("peak_ram_gb", sa.Float),
        sa.Column("mean_gpu_percent", sa.Float),
        _required("log_size", BIG),
        _required("log_pruned", sa.Boolean),
        sa.Column("timings_ms", sa.String),
        _required("cpus", sa.Float),
    )
    op.create_index("attempts_by_end", "attempts", ["finished_at"])
    op.create_index("attempts_by_job", "attempts", ["job_id"])
    _partial(
        "attempts_with_log",
        "attempts",
        ["finished_at"],
        "finished_at IS NOT NULL AND NOT log_pruned",
    )


def _events() -> None:
    op.create_table(
        "events",
        _key("id", BIG),
        _required("at", sa.Float),
        _required("event", sa.String),
        _required("source", sa.String),
        sa.Column("job_id", BIG),
        sa.Column("project", sa.String),
        sa.Column("project_key", sa.String),
        sa.Column("payload", sa.String),
    )
    op.create_index("events_by_job", "events", ["job_id", "id"])
    op.create_index("events_by_name", "events", ["event", "id"])
    _partial("events_by_project", "events", ["project_key", "id"], "project_key IS NOT NULL")
    op.create_index("events_by_time", "events", ["at"])


def _workers() -> None:
    op.create_table(
        "workers",
        _key("host", sa.String),
        _required("agent_id", sa.String),
        _required("facts", sa.String),
        _required("reading", sa.String),
        _required("last_heartbeat", sa.Float),
        sa.Column("drain_reason", sa.String),
        _required("drained_cards", sa.String),
    )


def _tokens() -> None:
    op.create_table(
        "tokens",
        _key("name", sa.String),
        _required("role", sa.String),
        _required("digest", sa.String),
        _required("created_at", sa.Float),
    )


def _receipts() -> None:
    op.create_table(
        "receipts",
        _key("owner", sa.String),
        _key("key", sa.String),
        _required("fingerprint", sa.String),
        _required("first_job_id", BIG),
        _required("at", sa.Float),
        _required("warnings", sa.String),
    )
    op.create_index("receipts_by_time", "receipts", ["at"])


def _attempt_samples() -> None:
    op.create_table(
        "attempt_samples",
        _key("key", sa.String),
        _required("series", sa.String),
    )


def _worker_samples() -> None:
    op.create_table(
        "worker_samples",
        _key("host", sa.String),
        _key("at", sa.Float),
        sa.Column("cpu_percent", sa.Float),
        sa.Column("ram_gb", sa.Float),
        sa.Column("vram_gb", sa.Float),
        sa.Column("gpu_percent", sa.Float),
        sa.Column("cache_gb", sa.Float),
    )
    op.create_index("worker_samples_by_time", "worker_samples", ["at"])
