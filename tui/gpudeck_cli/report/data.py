"""Fetches everything that a report shows from the broker."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile

from gpudeck import limits
from gpudeck.client.blocking import Client, newest_first
from gpudeck.errors import GpudeckError, Refused
from gpudeck.leaderboard import Leaderboard
from gpudeck.models.history import Bar, Sample
from gpudeck.models.metrics import JobMetrics
from gpudeck_cli.job_refs import latest_runs

# Each curve is a request, and more of them could not be told apart.
_MAX_HOSTS = 32
_MAX_ATTEMPT_CURVES = 200
_MAX_TRAINING_CURVES = 8


@dataclass(frozen=True)
class ReportScope:
    """The jobs and the period that a report covers. None means no restriction."""

    array_id: int | None = None
    project: str | None = None
    since: datetime | None = None
    until: datetime | None = None

    @property
    def is_everything(self) -> bool:
        return self.array_id is None and self.project is None

    @property
    def title(self) -> str:
        array = f"Array A{self.array_id}" if self.array_id is not None else None
        project = f"Project {self.project}" if self.project is not None else None
        return " · ".join(filter(None, [array, project])) or "All jobs"


@dataclass
class ReportData:
    """The attempts in a report's scope, with their own and their hosts' resource readings."""

    scope: ReportScope
    now: datetime
    bars: list[Bar]
    """One for each attempt, and never empty. An attempt that is still running has no end."""
    hosts: dict[str, list[Sample]] = field(default_factory=dict)
    attempts: list[tuple[Bar, list[Sample]]] = field(default_factory=list)
    simulated: set[str] = field(default_factory=set)
    """The hosts whose cards are simulated."""
    leaderboard: Leaderboard = field(default_factory=lambda: Leaderboard([]))
    """The jobs that have metrics."""
    curves: dict[int, JobMetrics] = field(default_factory=dict)
    """By job id, the curves of the leaderboard's first few jobs."""
    notes: list[str] = field(default_factory=list)
    """Sentences that tell the reader what was left out."""

    @property
    def job_count(self) -> int:
        return len({bar.job_id for bar in self.bars})

    def seconds(self, bar: Bar) -> float:
        """Return how long an attempt ran within the report's period."""
        start, end = self._clip(bar.start, bar.end or self.now)
        return (end - start).total_seconds()

    def period(self) -> tuple[datetime, datetime]:
        """Return the time from the first start to the last end, within the scope's period."""
        starts = [bar.start for bar in self.bars]
        ends = [bar.end or self.now for bar in self.bars]
        return self._clip(min(starts), max(ends))

    def _clip(self, start: datetime, end: datetime) -> tuple[datetime, datetime]:
        start = max(start, self.scope.since or start)
        return start, max(start, min(end, self.scope.until or end))


def fetch_report_data(client: Client, scope: ReportScope) -> ReportData:
    """Fetch a report's data. With no start, that is the last day, or all of an array or project."""
    if scope.array_id is not None:
        client.array(scope.array_id)  # raises if there is no such array
    if scope.since is None:
        day_before = (scope.until or datetime.now(UTC)) - timedelta(days=1)
        epoch = datetime.fromtimestamp(0, UTC)
        scope = replace(scope, since=max(epoch, day_before) if scope.is_everything else epoch)
    timeline = client.timeline(**vars(scope), limit=limits.PAGE_SIZE)
    bars = [
        bar if bar.state.is_final else bar.model_copy(update={"end": None})
        for bar in timeline.bars
        if not bar.forecast
    ]
    if not bars:
        raise GpudeckError(_empty_report_message(scope))
    data = ReportData(scope, timeline.now, bars)
    if timeline.truncated:
        data.notes.append(f"Only the latest {len(bars):,} attempts are shown; narrow the period.")
    _fetch_host_samples(client, data)
    _fetch_attempt_samples(client, data)
    _fetch_metrics(client, data)
    return data


def _empty_report_message(scope: ReportScope) -> str:
    if scope.is_everything:
        return "No job ran in that period; give an earlier --since."
    return f"{scope.title} has no job that has run; check the name and the period."


def _fetch_host_samples(client: Client, data: ReportData) -> None:
    busy_s: Counter[str] = Counter()
    for bar in data.bars:
        busy_s[bar.worker] += round(data.seconds(bar))
    if len(busy_s) > _MAX_HOSTS:
        data.notes.append(
            f"Curves are drawn for the {_MAX_HOSTS} busiest of {len(busy_s):,} hosts."
        )
    data.simulated = {worker.host for worker in client.workers() if worker.simulated}
    start, end = data.period()
    margin = timedelta(minutes=1)  # a reading on each side, so that the curves reach the edges
    for host in sorted(host for host, _ in busy_s.most_common(_MAX_HOSTS)):
        with suppress(Refused):  # the worker has been deleted since
            data.hosts[host] = client.worker_samples(host, since=start - margin, until=end + margin)


def _fetch_attempt_samples(client: Client, data: ReportData) -> None:
    if len(data.bars) > _MAX_ATTEMPT_CURVES:
        data.notes.append(f"Curves are drawn for the {_MAX_ATTEMPT_CURVES} longest attempts.")
    for bar in sorted(data.bars, key=data.seconds, reverse=True)[:_MAX_ATTEMPT_CURVES]:
        with suppress(Refused):  # the job has been pruned since
            data.attempts.append(
                (bar, client.job_samples(bar.job_id, attempt=bar.attempt, rank=bar.rank))
            )


def _fetch_metrics(client: Client, data: ReportData) -> None:
    """Fetch the metrics of an array's latest runs, or else of the jobs that ran in the period."""
    if data.scope.array_id is not None:
        jobs = latest_runs(client, client.array(data.scope.array_id))
    else:
        ids = {bar.job_id for bar in data.bars}
        first_id = min(ids)
        older = newest_first(client, project=data.scope.project, before_id=max(ids) + 1)
        found = list(islice(takewhile(lambda job: job.id >= first_id, older), limits.PAGE_SIZE))
        if len(found) == limits.PAGE_SIZE:
            data.notes.append(f"Metrics are shown for the latest {len(found):,} jobs only.")
        jobs = [job for job in reversed(found) if job.id in ids]
    data.leaderboard = Leaderboard([job for job in jobs if job.metrics])
    for job in data.leaderboard.ranked()[:_MAX_TRAINING_CURVES]:
        with suppress(Refused):  # the job has been pruned since
            data.curves[job.id] = client.metrics(job.id)
