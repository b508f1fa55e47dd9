"""Builds the timeline: a bar for each attempt that has run, and for each start that is forecast."""

import asyncio
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime

from gpudeck.display import name_with_values
from gpudeck.models.state import State
from gpudeck_broker.core.arrays import ArrayMember, member_values
from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.core.scheduler import Forecast, PlannedJob
from gpudeck_broker.core.shape import command_kind_of
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.privacy import Privacy
from gpudeck_broker.service.views import (
    View,
    format_timestamp,
)

_BARS_PER_SLICE = 500
_MAX_LABEL_CHARS = 300
# A job's own progress can promise an end that no calendar has.
_LATEST_TIME = datetime(3000, 1, 1, tzinfo=UTC).timestamp()


@dataclass(frozen=True)
class TimelineScope:
    """Which attempts a timeline shows. None means no restriction."""

    since: float | None
    until: float | None
    project: str | None
    array_id: int | None

    def includes(self, job: Job) -> bool:
        """Return whether a job is of the wanted project and array, whatever its time."""
        project = (job.spec.request.project or "").casefold()
        is_of_project = self.project is None or self.project.casefold() == project
        return is_of_project and self.array_id in (None, job.array_id)


async def build_timeline(
    broker: Broker, privacy: Privacy, scope: TimelineScope, limit: int
) -> View:
    """Return a bar for each attempt of a period and, in an open period, each forecast start."""
    stored = await asyncio.to_thread(
        broker.history.attempts_between,
        scope.since,
        scope.until,
        scope.project,
        scope.array_id,
        limit,
    )
    cluster = await broker.writer.read()
    forecast = broker.forecasts.current(cluster) if scope.until is None and cluster.jobs else None
    bars: list[View] = []
    for start in range(0, len(stored), _BARS_PER_SLICE):
        for attempt in stored[start : start + _BARS_PER_SLICE]:
            bar = _attempt_bar(cluster.attempts.get(attempt.key, attempt), forecast)
            bars.append(privacy.bar(bar, attempt.job))
        await asyncio.sleep(0)
        cluster = await broker.writer.read()
    if forecast:
        for plan in forecast.planned:
            is_still_queued = plan.job.state is State.QUEUED
            if is_still_queued and plan.start < _LATEST_TIME and scope.includes(plan.job):
                bars.append(privacy.bar(_forecast_bar(plan, cluster.now), plan.job))
    return {
        "now": format_timestamp(cluster.now),
        "bars": bars[:limit],
        "truncated": len(bars) >= limit,
    }


def _attempt_bar(attempt: Attempt, forecast: Forecast | None) -> View:
    job = attempt.job
    end = forecast.finish_at(job) if forecast and attempt.is_live else attempt.finished_at
    return _bar_job_fields(job) | {
        "attempt": attempt.number,
        "rank": attempt.task.rank,
        "state": attempt.state,
        "worker": attempt.task.host,
        "gpu_indices": attempt.task.claim.gpu_indices,
        "start": format_timestamp(attempt.started_at or attempt.assigned_at),
        "end": _format_bar_end(end),
        "forecast": False,
    }


def _forecast_bar(plan: PlannedJob, now: float) -> View:
    # The forecast may be a little old, and a queued job cannot start in the past.
    delay_s = max(0, now - plan.start)
    return _bar_job_fields(plan.job) | {
        "attempt": plan.job.attempt,
        "state": State.QUEUED,
        "worker": plan.host,
        "gpu_indices": plan.gpu_indices,
        "start": format_timestamp(plan.start + delay_s),
        "end": _format_bar_end(plan.end + delay_s if plan.end else None),
        "forecast": True,
    }


def _format_bar_end(end: float | None) -> str | None:
    return format_timestamp(end) if end and end < _LATEST_TIME else None


def _bar_job_fields(job: Job) -> View:
    request = job.spec.request
    member = ArrayMember(job.spec, job.array_index)
    if request.name:
        values = {} if job.array_index is None else member_values(request, job.array_index)
        label = name_with_values(member.text(request.name), values)
    else:
        label = shlex.join(member.command())
    return {
        "job_id": job.id,
        "label": label[:_MAX_LABEL_CHARS],
        "kind": command_kind_of(job.spec),
        "owner": job.spec.owner,
    }
