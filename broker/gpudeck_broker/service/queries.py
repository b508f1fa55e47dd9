"""Answers about jobs and arrays.

A job's log and its end as server-sent events, which carry lines of text and not bytes.

The attempts of a period as bars, and those that the forecast expects.
"""

import asyncio
import codecs
import heapq
import json
import re
import shlex
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import islice

from msgspec import Raw

from gpudeck import limits
from gpudeck.client.calls import LogCursor
from gpudeck.limits import KIB
from gpudeck.models.preflight import Why
from gpudeck.models.state import State, wait_code
from gpudeck_broker.core.arrays import Member
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.eta import outlook
from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.core.preflight import hold_back
from gpudeck_broker.core.scheduler import Forecast, Planned
from gpudeck_broker.core.shape import kind_of
from gpudeck_broker.service import timings
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.views import (
    View,
    array_view,
    attempt_view,
    encode,
    job_view,
    moment,
    seconds_until,
)
from gpudeck_broker.service.writer import run_in_db_thread
from gpudeck_broker.store import JobFilter

_VIEWS_PER_TURN = 100


def show_job(broker: Broker, job: Job) -> View:
    cluster = broker.writer.peek()
    return job_view(cluster, job, _forecast_for(broker, cluster, [job]))


async def job(broker: Broker, job_id: int, wait_s: float) -> View:
    deadline = time.monotonic() + wait_s
    while True:
        found = await broker.records.job(job_id)
        if found.state.is_final or (left_s := deadline - time.monotonic()) <= 0:
            return show_job(broker, found)
        await broker.wakeups.wait(left_s, ("job", job_id))


async def array(broker: Broker, array_id: int, wait_s: float) -> View:
    deadline = time.monotonic() + wait_s
    while True:
        found = await broker.records.array(array_id)
        if not found.is_live or (left_s := deadline - time.monotonic()) <= 0:
            cluster = broker.writer.peek()
            forecast = broker.forecasts.current(cluster) if found.is_live else None
            return array_view(cluster, found, forecast)
        await broker.wakeups.wait(left_s, ("array", array_id))


async def page(broker: Broker, wanted: JobFilter, limit: int, offset: int) -> tuple[list[Raw], int]:
    cluster = await broker.writer.readable()
    if wanted.warnings_only:
        wanted = replace(wanted, also_warned=_unreachable(cluster))
    total = _known_total(cluster, wanted, broker.writer.next_saved_id)
    jobs = _newest_in_memory(broker, cluster, limit, offset) if wanted == JobFilter() else None
    if jobs is None or total is None:
        jobs, total = await run_in_db_thread(broker.history.page, wanted, limit, offset, total)
    return await _list(broker, jobs), total


async def dependants(broker: Broker, job_id: int, limit: int) -> tuple[list[Raw], int]:
    found = await broker.records.job(job_id)
    if found.state.is_final:
        return await page(broker, JobFilter(cause_id=job_id), limit, 0)
    cluster = await broker.writer.settled()
    waiting = cluster.waiting.waiting_for(found)
    newest = [waiting[n] for n in heapq.nlargest(limit, waiting)]
    return await _list(broker, newest), len(waiting)


async def _list(broker: Broker, jobs: Sequence[Job]) -> list[Raw]:
    views: list[Raw] = []
    for at in range(0, len(jobs), _VIEWS_PER_TURN):
        if at:
            await asyncio.sleep(0)
        cluster = await broker.writer.readable()
        some = [cluster.find(job.id) or job for job in jobs[at : at + _VIEWS_PER_TURN]]
        some = [job for job in some if job.state.is_final or job.id in cluster.jobs]
        forecast = _forecast_for(broker, cluster, some)
        views += [_listed(job_view(cluster, job, forecast)) for job in some]
    return views


async def outlooks(broker: Broker, job_ids: Sequence[int], array_ids: Sequence[int]) -> View:
    cluster = await broker.writer.readable()
    forecast = broker.forecasts.current(cluster) if cluster.jobs else None
    jobs = filter(None, map(cluster.find, job_ids))
    arrays = filter(None, map(cluster.arrays.get, array_ids))
    return {
        "jobs": {job.id: outlook(cluster, job, forecast) for job in jobs},
        "arrays": {array.id: array_view(cluster, array, forecast) for array in arrays},
        "drains_in_s": seconds_until(cluster, forecast.drains_at if forecast else None),
    }


async def why(broker: Broker, job_id: int) -> Why:
    found = await broker.records.job(job_id)
    cluster = broker.writer.peek()
    seen = outlook(cluster, found, _forecast_for(broker, cluster, [found]))
    summary = seen.get("wait_reason") or _past_waiting(found)
    queued = found.state is State.QUEUED
    hosts = cluster.scheduler.verdicts(found, cluster.now, cards=True) if queued else []
    if found.held or found.id in cluster.waiting.blocked:
        hold_back(hosts, summary)
    return Why(job_id=job_id, state=found.state, summary=summary, hosts=hosts, **seen)


async def attempts(broker: Broker, job_id: int) -> list[View]:
    found = await broker.records.attempts(await broker.records.job(job_id))
    sizes = await asyncio.to_thread(lambda: [broker.logs.files.size(a.key) for a in found])
    return [attempt_view(a, size or a.task.log_size) for a, size in zip(found, sizes, strict=True)]


async def timing_tree(broker: Broker, job_id: int) -> list[View]:
    found = await broker.records.job(job_id)
    attempt = await broker.records.attempt(found, found.attempt)
    return timings.tree(found, attempt, broker.writer.clock())


def _listed(view: View) -> Raw:
    # jobd's `job list` cannot show a null project.
    view["project"] = view["project"] or ""
    return Raw(encode(view))


def _unreachable(cluster: Cluster) -> list[int]:
    silent = (worker for worker in cluster.workers.values() if worker.state != "online")
    attempts = (a for worker in silent for a in worker.attempts.values() if not a.given_up)
    return [attempt.job.id for attempt in islice(attempts, limits.PAGE_SIZE)]


def _past_waiting(job: Job) -> str:
    if job.state.is_final:
        return f"It has ended as {job.state}. {job.detail or ''}".strip()
    return f"It is running on {job.worker}."


def _forecast_for(broker: Broker, cluster: Cluster, jobs: Sequence[Job]) -> Forecast | None:
    waiting = any(job.state is State.QUEUED and not job.held for job in jobs)
    return broker.forecasts.current(cluster) if waiting else None


def _known_total(cluster: Cluster, wanted: JobFilter, next_saved_id: int) -> int | None:
    """Counting in the database costs by the number of matches."""
    counts = cluster.state_counts
    if wanted != JobFilter(states=wanted.states, array_id=wanted.array_id):
        return None
    if wanted.array_id is not None:
        found = cluster.arrays.get(wanted.array_id)
        if found is None or not found.is_live or found.id >= next_saved_id:
            return None
        counts = found.states
    states = set(wanted.states or State)
    unsaved = cluster.next_job_id - next_saved_id if wanted.array_id is None else 0
    return sum(counts[state] for state in states) - (unsaved if State.QUEUED in states else 0)


def _newest_in_memory(
    broker: Broker, cluster: Cluster, limit: int, offset: int
) -> list[Job] | None:
    """None unless all up to the page's end are there, for a gap may be a pruned job."""
    newest = broker.writer.next_saved_id - 1
    jobs = []
    for job_id in range(newest, max(0, newest - offset - limit), -1):
        if (found := cluster.find(job_id)) is None:
            return None
        jobs.append(found)
    return jobs[offset:]


_CHUNK_BYTES = 256 * KIB
_QUIET_S = 4
_UNFINISHED_LINE_S = 0.3
_LINE_END = re.compile(r"\r\n|\r|\n")


async def events(broker: Broker, job_id: int, allowed: Callable[[], bool]) -> AsyncIterator[bytes]:
    """Each event ends at a line's end where it can, since readers print its lines as lines."""
    cursor, rest = LogCursor(job_id, None, 0), ""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    while not cursor.done:
        if not allowed():
            return
        wait_s = _UNFINISHED_LINE_S if rest else _QUIET_S
        chunk = await broker.logs.chunk(job_id, cursor.attempt, cursor.offset, _CHUNK_BYTES, wait_s)
        data = cursor.advance(chunk)
        text = rest + decoder.decode(data, final=cursor.done)
        whole = text.rfind("\n") + 1 if data and not cursor.done else len(text)
        cut = len(text) if len(text) - whole > _CHUNK_BYTES else whole
        text, rest = text[:cut], text[cut:]
        yield _event("log", text) if text else b": ping\n\n"
    job = await broker.records.job(job_id)
    end = {"state": job.state, "exit_code": wait_code(job.state, job.exit_code)}
    yield _event("terminal", json.dumps(end))


def _event(name: str, text: str) -> bytes:
    lines = "".join(f"data: {line}\n" for line in _LINE_END.split(text))
    return f"event: {name}\n{lines}\n".encode()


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
        "worker": attempt.task.host,
        "gpu_indices": attempt.task.claim.gpu_indices,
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
