"""Keeps the metrics that agents read from jobs' output: the latest values, and the curves.

Memory holds only the latest values and the points that are not yet stored. Those are merged into
the database now and then, and before an attempt's end is committed. A crash loses nothing for good:
an agent keeps its attempt's series, and a broker that has not seen the whole of it asks for it.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

from gpudeck.models.metrics import MetricsReport
from gpudeck_broker.core import curves
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.curves import Curves, Trend, UnsavedPoints
from gpudeck_broker.core.model import Attempt, Job
from gpudeck_broker.service.stream import UpdateStream
from gpudeck_broker.service.views import View
from gpudeck_broker.service.writer import Writer, run_in_db_thread

_SAVE_INTERVAL_S = 120
_JOBS_PER_SAVE = 10
# These rates bound the work in a large fleet; a small one never reaches them.
_RESENDS_PER_S = 10
_ROWS_PER_PUBLISH = 300
_ROWS_PER_PUBLISH_WHEN_BEHIND = 50


@dataclass(slots=True)
class _FollowedJob:
    """What is known of the metrics of a job's live attempt."""

    job: Job
    attempt: int
    rank: int
    """The lowest rank that has printed metrics. Those of other ranks are ignored."""
    save_at: float
    has_whole: bool = False
    has_ended: bool = False
    trend: Trend = field(default_factory=Trend)
    unsaved: list[UnsavedPoints] = field(default_factory=list)
    """Oldest first; there are several if an attempt was lost before its points were stored."""


class JobMetricsRecorder:
    """Records the metrics in heartbeats and ends, answers queries for them, and saves them."""

    def __init__(self, writer: Writer, stream: UpdateStream) -> None:
        self._writer = writer
        self._stream = stream
        self._jobs: dict[int, _FollowedJob] = {}
        self._unpublished: dict[int, Job] = {}
        self._saving = asyncio.Lock()
        self._next_resend_at = 0.0

    def record(self, attempt: Attempt, report: MetricsReport, now: float) -> bool:
        """Add a report, and return whether the agent is to send the whole series again.

        Call it within `Writer.write_volatile`: it also updates the job's latest values.
        """
        job, rank = attempt.job, attempt.task.rank
        if not attempt.is_live:
            return False
        followed = self._follow(attempt, now)
        if rank > followed.rank or followed.has_ended:
            return False
        followed.has_whole |= report.whole
        if report.series:
            if not followed.unsaved or followed.unsaved[-1].attempt != attempt.number:
                followed.unsaved.append(UnsavedPoints(attempt.number))
            followed.unsaved[-1].add(report, now)
            job.metrics = curves.latest_metrics(job.metrics, report, followed.trend)
            self._unpublished[job.id] = job
        if followed.has_whole or now < self._next_resend_at:
            return False
        self._next_resend_at = max(self._next_resend_at, now - 1) + 1 / _RESENDS_PER_S
        return True

    async def record_ends(self, ends: Mapping[str, MetricsReport]) -> None:
        """Store the last reports of attempts, given by key, before their ends are committed."""

        def record_all(cluster: Cluster) -> list[int]:
            job_ids = []
            for attempt in filter(None, map(cluster.attempts.get, ends)):
                self.record(attempt, ends[attempt.key], cluster.now)
                followed = self._jobs.get(attempt.job.id)
                source = (attempt.number, attempt.task.rank)
                if followed and (followed.attempt, followed.rank) == source:
                    followed.has_ended = True
                    job_ids.append(attempt.job.id)
            return job_ids

        await self._store(self._writer.write_volatile(record_all))

    async def of_job(self, job: Job) -> View:
        """Return a job's curves in the form of the wire model `JobMetrics`."""
        main = _main_metric(job)
        async with self._saving:
            stored = await run_in_db_thread(self._writer.database.history.curves, [job.id])
            found = stored.get(job.id, {})
            for unsaved in self._jobs[job.id].unsaved if job.id in self._jobs else ():
                curves.merge(found, unsaved, main)
        series = {
            name: [{"step": step, "value": value, "at": at} for step, value, at in curve.points]
            for name, curve in found.items()
        }
        return {"main": main if main in series else None, "series": series}

    def publish(self, *, is_behind: bool) -> None:
        """Send the rows whose metrics have changed to the live stream, the longest unsent first."""
        limit = _ROWS_PER_PUBLISH_WHEN_BEHIND if is_behind else _ROWS_PER_PUBLISH
        job_ids = list(islice(self._unpublished, limit))
        self._stream.rows_changed([self._unpublished.pop(job_id) for job_id in job_ids])

    async def save(self, *, everything: bool = False) -> None:
        """Store the points that are due, or at shutdown all, and forget the ended jobs."""
        now = float("inf") if everything else self._writer.clock()
        due = sorted((f.save_at, job_id) for job_id, f in self._jobs.items() if f.save_at <= now)
        for job_id in [job_id for _, job_id in due if not self._jobs[job_id].unsaved]:
            self._after_save(job_id)
        unsaved = [job_id for _, job_id in due if self._has_unsaved(job_id)]
        await self._store(unsaved if everything else unsaved[:_JOBS_PER_SAVE])

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        """Make the jobs whose attempt is over due for saving."""
        for attempt in changes.attempts.values():
            if not attempt.is_live and attempt.job.id in self._jobs:
                self._jobs[attempt.job.id].save_at = 0

    def reset(self) -> None:
        """Forget everything, since the jobs are loaded anew. The agents send their series again."""
        self._jobs.clear()
        self._unpublished.clear()

    def _follow(self, attempt: Attempt, now: float) -> _FollowedJob:
        """Return the record of an attempt, which begins anew for a lower rank."""
        known, rank = self._jobs.get(attempt.job.id), attempt.task.rank
        if known and known.attempt == attempt.number and known.rank <= rank:
            return known
        followed = _FollowedJob(attempt.job, attempt.number, rank, now + _SAVE_INTERVAL_S)
        followed.unsaved = known.unsaved if known else []
        self._jobs[attempt.job.id] = followed
        return followed

    def _has_unsaved(self, job_id: int) -> bool:
        return job_id in self._jobs and bool(self._jobs[job_id].unsaved)

    async def _store(self, job_ids: list[int]) -> None:
        if not job_ids:
            return
        async with self._saving:
            taken = {}
            for job_id in filter(self._has_unsaved, job_ids):
                followed = self._jobs[job_id]
                taken[followed.job] = followed.unsaved
                followed.unsaved = []
            try:
                await self._writer.run_between_commits(self._merge_and_save, taken)
            except BaseException:
                for job, unsaved in taken.items():
                    if job.id in self._jobs:
                        self._jobs[job.id].unsaved[:0] = unsaved
                raise
            for job in taken:
                self._after_save(job.id)

    def _merge_and_save(self, taken: dict[Job, list[UnsavedPoints]]) -> None:
        database = self._writer.database
        stored = database.history.curves([job.id for job in taken])
        merged: dict[Job, Curves] = {job: stored.get(job.id, {}) for job in taken}
        for job, parts in taken.items():
            for unsaved in parts:
                curves.merge(merged[job], unsaved, _main_metric(job))
        database.save_curves(merged)

    def _after_save(self, job_id: int) -> None:
        followed = self._jobs.get(job_id)
        if followed and (followed.job.live or followed.unsaved):
            followed.save_at = self._writer.clock() + _SAVE_INTERVAL_S
        elif followed:
            del self._jobs[job_id]


def _main_metric(job: Job) -> str | None:
    return job.metrics["main_metric"] if job.metrics else None
