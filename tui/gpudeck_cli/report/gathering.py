"""Asks the broker for all that a report shows."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from gpudeck import limits
from gpudeck.client.blocking import Client
from gpudeck.errors import GpudeckError, Refused
from gpudeck.models.history import Bar, Sample

# Each curve is a request, and more of them could not be told apart.
MOST_HOSTS = 32
MOST_ATTEMPT_CURVES = 200


@dataclass(frozen=True)
class Scope:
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
class Run:
    scope: Scope
    now: datetime
    bars: list[Bar]
    """Never empty. An attempt that is still running has no end."""
    hosts: dict[str, list[Sample]] = field(default_factory=dict)
    attempts: list[tuple[Bar, list[Sample]]] = field(default_factory=list)
    simulated: set[str] = field(default_factory=set)
    """The hosts whose cards are."""
    notes: list[str] = field(default_factory=list)
    """What was left out."""

    @property
    def job_count(self) -> int:
        return len({bar.job_id for bar in self.bars})

    def seconds(self, bar: Bar) -> float:
        """Of those that it ran, the ones in the period."""
        start, end = self._clip(bar.start, bar.end or self.now)
        return (end - start).total_seconds()

    def period(self) -> tuple[datetime, datetime]:
        starts, ends = [bar.start for bar in self.bars], [bar.end or self.now for bar in self.bars]
        return self._clip(min(starts), max(ends))

    def _clip(self, start: datetime, end: datetime) -> tuple[datetime, datetime]:
        start = max(start, self.scope.since or start)
        return start, max(start, min(end, self.scope.until or end))


def gather(client: Client, scope: Scope) -> Run:
    if scope.array_id is not None:
        client.array(scope.array_id)
    if scope.since is None:
        day_before = (scope.until or datetime.now(UTC)) - timedelta(days=1)
        ever = datetime.fromtimestamp(0, UTC)
        scope = replace(scope, since=max(ever, day_before) if scope.is_everything else ever)
    timeline = client.timeline(**vars(scope), limit=limits.PAGE_SIZE)
    bars = [
        bar if bar.state.is_final else bar.model_copy(update={"end": None})
        for bar in timeline.bars
        if not bar.forecast
    ]
    if not bars:
        raise GpudeckError(_nothing_ran(scope))
    run = Run(scope, timeline.now, bars)
    if timeline.truncated:
        run.notes.append(f"Only the latest {len(bars):,} attempts are shown; narrow the period.")
    _add_hosts(client, run)
    _add_attempts(client, run)
    return run


def _nothing_ran(scope: Scope) -> str:
    if scope.is_everything:
        return "No job ran in that period; give an earlier --since."
    return f"{scope.title} has no job that has run; check the name and the period."


def _add_hosts(client: Client, run: Run) -> None:
    busy: Counter[str] = Counter()
    for bar in run.bars:
        busy[bar.worker] += round(run.seconds(bar))
    if len(busy) > MOST_HOSTS:
        run.notes.append(f"Curves are drawn for the {MOST_HOSTS} busiest of {len(busy):,} hosts.")
    run.simulated = {worker.host for worker in client.workers() if worker.simulated}
    start, end = run.period()
    margin = timedelta(minutes=1)  # a reading on each side, so that the curves reach the edges
    for host in sorted(host for host, _ in busy.most_common(MOST_HOSTS)):
        with suppress(Refused):  # it has been deleted since
            run.hosts[host] = client.worker_samples(host, since=start - margin, until=end + margin)


def _add_attempts(client: Client, run: Run) -> None:
    if len(run.bars) > MOST_ATTEMPT_CURVES:
        run.notes.append(f"Curves are drawn for the {MOST_ATTEMPT_CURVES} longest attempts.")
    for bar in sorted(run.bars, key=run.seconds, reverse=True)[:MOST_ATTEMPT_CURVES]:
        with suppress(Refused):  # it has been pruned since
            run.attempts.append((bar, client.job_samples(bar.job_id, attempt=bar.attempt)))
