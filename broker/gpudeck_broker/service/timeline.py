"""The attempts of a period as bars, and those that the forecast expects."""

import asyncio
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime

from gpudeck.wire.state import State
from gpudeck_broker.core.arrays import Member
from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.core.scheduling import Forecast, Planned
from gpudeck_broker.core.shape import kind_of
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.views.encoding import View, moment

_LABEL_CHARS = 300
_BARS_PER_TURN = 500
# A job's own progress can promise an end that no calendar has.
_LAST_DATE = datetime(3000, 1, 1, tzinfo=UTC).timestamp()


@dataclass(frozen=True)
class Period:
    since: float | None
    until: float | None
    project: str | None
    array_id: int | None

    def includes(self, job: Job) -> bool:
        project = (job.spec.request.project or "").casefold()
        of_project = self.project is None or self.project.casefold() == project
        return of_project and self.array_id in (None, job.array_id)


async def timeline(broker: Broker, period: Period, limit: int) -> View:
    wanted = period.since, period.until, period.project, period.array_id
    stored = await asyncio.to_thread(broker.history.attempts_between, *wanted, limit)
    cluster = await broker.writer.readable()
    forecast = broker.forecasts.current(cluster) if period.until is None and cluster.jobs else None
    bars: list[View] = []
    for at in range(0, len(stored), _BARS_PER_TURN):
        some = stored[at : at + _BARS_PER_TURN]
        bars += [_past(cluster.attempts.get(a.key, a), forecast) for a in some]
        await asyncio.sleep(0)
        cluster = await broker.writer.readable()
    plans = [p for p in forecast.planned if p.job.state is State.QUEUED] if forecast else []
    plans = [plan for plan in plans if plan.start < _LAST_DATE and period.includes(plan.job)]
    bars += [_future(plan, cluster.now) for plan in plans]
    return {"now": moment(cluster.now), "bars": bars[:limit], "truncated": len(bars) >= limit}


def _past(attempt: Attempt, forecast: Forecast | None) -> View:
    job, end = attempt.job, attempt.finished_at
    if forecast and job.live is attempt:
        end = forecast.finish_at(job)
    return _bar(job) | {
        "attempt": attempt.number,
        "state": attempt.state,
        "worker": attempt.host,
        "gpu_indices": attempt.claim.gpu_indices,
        "start": moment(attempt.started_at or attempt.assigned_at),
        "end": _foreseeable(end),
        "forecast": False,
    }


def _future(plan: Planned, now: float) -> View:
    delay = max(0, now - plan.start)
    return _bar(plan.job) | {
        "attempt": plan.job.attempt,
        "state": State.QUEUED,
        "worker": plan.host,
        "gpu_indices": plan.gpu_indices,
        "start": moment(plan.start + delay),
        "end": _foreseeable(plan.end and plan.end + delay),
        "forecast": True,
    }


def _foreseeable(end: float | None) -> str | None:
    return moment(end) if end and end < _LAST_DATE else None


def _bar(job: Job) -> View:
    request = job.spec.request
    member = Member(job.spec, job.array_index)
    label = member.text(request.name) if request.name else shlex.join(member.command())
    return {
        "job_id": job.id,
        "label": label[:_LABEL_CHARS],
        "kind": kind_of(job.spec),
        "owner": job.spec.owner,
    }
