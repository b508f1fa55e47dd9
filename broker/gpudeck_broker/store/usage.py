"""Sums and averages over a period, worked out by the database."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, Integer, case, cast, func, or_, select

from gpudeck.models.history import Sample, UsageKey, UsageRow
from gpudeck_broker.store import rows
from gpudeck_broker.store.filters import Conditions
from gpudeck_broker.store.queries import FAILURES
from gpudeck_broker.store.tables import attempts, jobs, worker_samples
from gpudeck_broker.store.text import storable

_POINTS = 500
_GROUP_AND_LABEL = {
    "owner": (jobs.c.owner, jobs.c.owner),
    "project": (jobs.c.project_key, jobs.c.project),
    "host": (attempts.c.host, attempts.c.host),
}


def usage(
    connection: Connection, by: UsageKey, since: float | None, until: float | None, now: float
) -> list[UsageRow]:
    group, label = _GROUP_AND_LABEL[by]
    run = attempts.c
    hours = _hours_within(since, now if until is None else min(until, now))
    measured_hours = case((run.mean_gpu_percent.is_not(None), hours))
    cards = case((run.gpu_share > 1, run.gpu_share), else_=1.0)
    query = select(
        func.min(label).label("key"),
        func.count(run.job_id.distinct()).label("jobs"),
        func.count().label("attempts"),
        func.count(case((run.state.in_(FAILURES), 1))).label("failures"),
        func.sum(run.gpu_share * hours).label("gpu_hours"),
        func.sum(run.cpus * hours).label("cpu_hours"),
        func.avg(run.waited_s).label("mean_wait_s"),
        func.max(run.waited_s).label("max_wait_s"),
        func.sum(run.vram_reserved_gb * hours).label("vram_reserved_gb_hours"),
        # The peak is that of the fullest card.
        func.sum(run.peak_vram_gb * cards * hours).label("vram_used_gb_hours"),
        func.sum(run.mean_gpu_percent * hours)
        .op("/")(func.nullif(func.sum(measured_hours), 0))
        .label("mean_gpu_percent"),
    ).join_from(attempts, jobs, jobs.c.id == run.job_id)
    if since is not None:
        query = query.where(or_(run.finished_at.is_(None), run.finished_at >= since))
    if until is not None:
        query = query.where(run.assigned_at <= until)
    found = [UsageRow(**row) for row in connection.execute(query.group_by(group)).mappings()]
    return sorted(found, key=lambda row: (-row.gpu_hours, -row.cpu_hours, row.key or ""))


def _hours_within(since: float | None, until: float) -> ColumnElement[Any]:
    """Zero for an attempt that has not started."""
    run = attempts.c
    start = (
        run.started_at
        if since is None
        else case((run.started_at < since, since), else_=run.started_at)
    )
    end = case((run.finished_at < until, run.finished_at), else_=until)
    return case((end > start, (end - start) * (1 / 3600)), else_=0.0)


def thinned_samples(
    connection: Connection, host: str, since: float | None, until: float | None
) -> list[Sample]:
    at = worker_samples.c.at
    wanted: Conditions = [worker_samples.c.host == storable(host)]
    if since is not None:
        wanted.append(at >= since)
    if until is not None:
        wanted.append(at <= until)
    span = select(func.count(), func.min(at), func.max(at)).where(*wanted)
    count, first, last = connection.execute(span).one()
    bucket = at if count <= _POINTS else cast((at - first) * (_POINTS / (last - first)), Integer)
    means = [func.avg(worker_samples.c[name]) for name in rows.SAMPLE_FIELDS]
    query = select(*means).where(*wanted).group_by(bucket).order_by(means[0])
    return [rows.read_sample(row) for row in connection.execute(query)]
