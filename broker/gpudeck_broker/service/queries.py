"""Answers read-only requests about jobs: one job, pages of jobs, events, a followed log.

Long answers are built in slices, with a turn for other requests between them. The cluster may
change during that turn, so each slice asks the writer for it again.
"""

import asyncio
import codecs
import heapq
import json
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from itertools import islice

from msgspec import Raw

from gpudeck import limits
from gpudeck.client.calls import LogCursor
from gpudeck.limits import KIB
from gpudeck.models.preflight import Why
from gpudeck.models.state import State, wait_code
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.eta import SharedFields, eta_fields, has_unstored_warning
from gpudeck_broker.core.model import Job
from gpudeck_broker.core.preflight import mark_hosts_waiting
from gpudeck_broker.core.scheduler import Forecast
from gpudeck_broker.service.arrays import array_outlooks, latest_runs
from gpudeck_broker.service.broker import Broker
from gpudeck_broker.service.metrics import build_timing_tree
from gpudeck_broker.service.privacy import Privacy
from gpudeck_broker.service.views import (
    View,
    attempt_view,
    encode_json,
    event_view,
    job_view,
    seconds_until,
)
from gpudeck_broker.service.writer import run_in_db_thread
from gpudeck_broker.store import EventFilter, JobFilter

_VIEWS_PER_SLICE = 100

_LOG_CHUNK_BYTES = 256 * KIB
_PING_INTERVAL_S = 4
_PARTIAL_LINE_WAIT_S = 0.3
_LINE_END = re.compile(r"\r\n|\r|\n")


# One job or array


def show_job(broker: Broker, job: Job) -> View:
    """Return a job's full view, with its forecast if it is waiting."""
    cluster = broker.writer.peek()
    return job_view(cluster, job, _forecast_if_needed(broker, cluster, [job]))


async def wait_for_job(broker: Broker, job_id: int, wait_s: float) -> View:
    """Return a job's view once the job has ended or `wait_s` is up."""
    deadline = time.monotonic() + wait_s
    while True:
        job = await broker.records.job(job_id)
        left_s = deadline - time.monotonic()
        if job.state.is_final or left_s <= 0:
            return show_job(broker, job)
        await broker.wakeups.wait(left_s, ("job", job_id))


async def explain_wait(broker: Broker, privacy: Privacy, job_id: int) -> Why:
    """Explain what a job waits for, with a verdict for each host and card."""
    if (await broker.records.job(job_id)).state is State.QUEUED:
        await broker.writer.read_scheduled()
    job = await broker.records.job(job_id)
    cluster = broker.writer.peek()
    estimates = eta_fields(cluster, job, _forecast_if_needed(broker, cluster, [job]))
    summary = estimates.get("wait_reason") or _not_waiting_summary(job, privacy)
    estimates = privacy.outlook(estimates, job.spec.owner)
    is_queued = job.state is State.QUEUED
    hosts = cluster.scheduler.host_verdicts(job, cluster.now, cards=True) if is_queued else []
    if job.held or job.id in cluster.waiting.blocked:
        mark_hosts_waiting(hosts, summary)
    return Why(job_id=job_id, state=job.state, summary=summary, hosts=hosts, **estimates)


async def list_attempts(broker: Broker, privacy: Privacy, job_id: int) -> list[View]:
    """Return each attempt of a job, with the size of its log."""
    job = await broker.records.job(job_id)
    found = await broker.records.attempts(job)
    file_sizes = await asyncio.to_thread(lambda: [broker.logs.files.size(a.key) for a in found])
    return [
        privacy.attempt(attempt_view(attempt, file_size or attempt.task.log_size), job.spec.owner)
        for attempt, file_size in zip(found, file_sizes, strict=True)
    ]


async def get_timings(broker: Broker, job_id: int) -> list[View]:
    """Return where the time went, from a job's submit to the end of its latest attempt."""
    job = await broker.records.job(job_id)
    attempt = await broker.records.attempt(job, job.attempt)
    return build_timing_tree(job, attempt, broker.writer.clock())


def _not_waiting_summary(job: Job, privacy: Privacy) -> str:
    if job.state.is_final:
        detail = None if privacy.hides(job.spec.owner) else job.detail
        return f"The job has ended, and its state is {job.state}. {detail or ''}".strip()
    hosts = ", ".join(task.host for task in job.tasks) or job.worker
    return f"The job is running on {hosts}."


def _forecast_if_needed(broker: Broker, cluster: Cluster, jobs: Sequence[Job]) -> Forecast | None:
    any_waits = any(job.state is State.QUEUED and not job.held for job in jobs)
    return broker.forecasts.current(cluster) if any_waits else None


# Lists of jobs


async def list_jobs(
    broker: Broker, privacy: Privacy, job_filter: JobFilter, limit: int, offset: int
) -> tuple[list[Raw], int]:
    """Return one page of the matching jobs, newest first, and the number of all matches.

    Memory gives the page and the count where it can, and the database the rest.
    """
    cluster = await broker.writer.read()
    if job_filter.warnings_only:
        job_filter = replace(job_filter, unstored_warning_ids=_unstored_warning_ids(cluster))
    next_saved_id = broker.writer.next_saved_id
    total = _count_in_memory(cluster, job_filter, next_saved_id)
    jobs = None
    if job_filter == JobFilter():
        jobs = _page_in_memory(cluster, next_saved_id, limit, offset)
    if jobs is None or total is None:
        jobs, total = await run_in_db_thread(broker.history.page, job_filter, limit, offset, total)
    return await _encode_jobs(broker, privacy, jobs), total


async def list_dependants(
    broker: Broker, privacy: Privacy, job_id: int, limit: int
) -> tuple[list[Raw], int]:
    """Return the newest jobs that wait for a job or that its end cancelled, and their number."""
    job = await broker.records.job(job_id)
    if job.state.is_final:
        return await list_jobs(broker, privacy, JobFilter(cause_id=job_id), limit, 0)
    cluster = await broker.writer.read_committed()
    waiting = cluster.waiting.children_of(job)
    newest = [waiting[waiting_id] for waiting_id in heapq.nlargest(limit, waiting)]
    return await _encode_jobs(broker, privacy, newest), len(waiting)


async def list_members(
    broker: Broker, privacy: Privacy, array_id: int, limit: int, offset: int
) -> tuple[list[Raw], int]:
    """Return a page of an array's members, each as its latest run, and the array's size."""
    runs = await latest_runs(broker, array_id)
    jobs = await broker.records.jobs(runs.job_ids()[offset : offset + limit])
    return await _encode_jobs(broker, privacy, jobs), runs.tally.size


async def get_outlooks(
    broker: Broker, privacy: Privacy, job_ids: Sequence[int], array_ids: Sequence[int]
) -> View:
    """Return the ETAs, progress and wait reasons of the given jobs and arrays in memory."""
    arrays = await array_outlooks(broker, array_ids)
    cluster = await broker.writer.read()
    forecast = broker.forecasts.current(cluster) if cluster.jobs else None
    jobs = filter(None, map(cluster.find, job_ids))
    shared: SharedFields = {}
    return {
        "jobs": {
            job.id: privacy.outlook(eta_fields(cluster, job, forecast, shared), job.spec.owner)
            for job in jobs
        },
        "arrays": arrays,
        "drains_in_s": seconds_until(cluster, forecast.queue_empty_at if forecast else None),
    }


async def _encode_jobs(broker: Broker, privacy: Privacy, jobs: Sequence[Job]) -> list[Raw]:
    """Encode jobs for a list, preferring the version in memory to the stored one."""
    encoded: list[Raw] = []
    for start in range(0, len(jobs), _VIEWS_PER_SLICE):
        if start:
            await asyncio.sleep(0)
        cluster = await broker.writer.read()
        current = [cluster.find(job.id) or job for job in jobs[start : start + _VIEWS_PER_SLICE]]
        # A job that was read as live and is not in memory is out of date.
        current = [job for job in current if job.state.is_final or job.id in cluster.jobs]
        forecast = _forecast_if_needed(broker, cluster, current)
        shared: SharedFields = {}
        for job in current:
            view = privacy.job(job_view(cluster, job, forecast, shared))
            view["project"] = view["project"] or ""  # jobd's `job list` cannot show a null project
            encoded.append(Raw(encode_json(view)))
    return encoded


def _unstored_warning_ids(cluster: Cluster) -> list[int]:
    """Return the ids of the jobs whose warning the database does not have."""
    job_ids = (
        attempt.job.id
        for attempt in cluster.attempts.values()
        if attempt.is_live and has_unstored_warning(cluster, attempt)
    )
    return list(islice(job_ids, limits.PAGE_SIZE))


def _count_in_memory(cluster: Cluster, job_filter: JobFilter, next_saved_id: int) -> int | None:
    """Count the matches of a filter by state or live array; return None for any other filter.

    Counting in the database costs time for each match, while memory keeps these counts ready.
    """
    if job_filter != JobFilter(states=job_filter.states, array_id=job_filter.array_id):
        return None
    states = set(job_filter.states or State)
    if job_filter.array_id is not None:
        array = cluster.arrays.get(job_filter.array_id)
        if array is None or not array.is_live or array.id >= next_saved_id:
            return None
        return sum(array.states[state] for state in states)
    total = sum(cluster.state_counts[state] for state in states)
    if State.QUEUED in states:
        total -= cluster.next_job_id - next_saved_id  # the jobs that are not yet committed
    return total


def _page_in_memory(
    cluster: Cluster, next_saved_id: int, limit: int, offset: int
) -> list[Job] | None:
    """Return a page of all jobs, or None unless memory has every id up to the page's end.

    A missing id may be a pruned job, which would shift the page.
    """
    newest_id = next_saved_id - 1
    jobs = []
    for job_id in range(newest_id, max(0, newest_id - offset - limit), -1):
        job = cluster.find(job_id)
        if job is None:
            return None
        jobs.append(job)
    return jobs[offset:]


# Events


async def list_events(
    broker: Broker, privacy: Privacy, event_filter: EventFilter, limit: int
) -> list[View]:
    """Return the latest events that match or, with `after_id`, the next ones; oldest first."""
    events = await run_in_db_thread(broker.history.events, event_filter, limit)
    owners = {}
    if privacy.hides_any:
        job_ids = {event.job_id for event in events if event.job_id}
        owners = await run_in_db_thread(broker.history.owners, job_ids)
    return [privacy.event(event_view(event), owners) for event in events]


# Following a job to its end


async def follow_job(
    broker: Broker, job_id: int, is_authorized: Callable[[], bool], rank: int = 0
) -> AsyncIterator[bytes]:
    """Yield a job's log and then its end as server-sent events, which carry text and not bytes.

    Each event ends at a line's end where it can, since readers print its lines as lines. A partial
    line is held back until the log pauses or ends, or the line grows longer than a chunk.
    """
    cursor = LogCursor(job_id, None, 0)
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    partial_line = ""
    while not cursor.done:
        wait_s = _PARTIAL_LINE_WAIT_S if partial_line else _PING_INTERVAL_S
        chunk = await broker.logs.wait_for_chunk(
            job_id, cursor.attempt, cursor.offset, _LOG_CHUNK_BYTES, wait_s, rank
        )
        if not is_authorized():
            return
        data = cursor.advance(chunk)
        text = partial_line + decoder.decode(data, final=cursor.done)
        partial_line = ""
        if data and not cursor.done:
            lines, newline, rest = text.rpartition("\n")
            if len(rest) <= _LOG_CHUNK_BYTES:
                text = lines + newline
                partial_line = rest
        yield _server_sent_event("log", text) if text else b": ping\n\n"
    job = await broker.records.job(job_id)
    end = {"state": job.state, "exit_code": wait_code(job.state, job.exit_code)}
    yield _server_sent_event("terminal", json.dumps(end))


def _server_sent_event(name: str, text: str) -> bytes:
    lines = "".join(f"data: {line}\n" for line in _LINE_END.split(text))
    return f"event: {name}\n{lines}\n".encode()
