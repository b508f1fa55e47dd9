"""Reads jobs, attempts, events, samples and usage from the database.

The broker keeps only live and recently ended jobs in memory. Everything older is read here.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Integer,
    String,
    case,
    cast,
    func,
    or_,
    select,
    union_all,
)

from gpudeck.models.history import Sample, UsageKey, UsageRow
from gpudeck.models.state import UNSUCCESSFUL_STATES, State
from gpudeck_broker.core.curves import Curves
from gpudeck_broker.core.environments import BaseEnvironment
from gpudeck_broker.core.model import (
    Attempt,
    Booking,
    Event,
    IdempotencyRecord,
    Job,
    JobArray,
    Spec,
)
from gpudeck_broker.store import mapping, queries
from gpudeck_broker.store.backends.base import Backend
from gpudeck_broker.store.bookings import add_booked_hours, bookings_between
from gpudeck_broker.store.environments import EnvironmentStore
from gpudeck_broker.store.mapping import ResultRow, pick_column, project_key, sanitize
from gpudeck_broker.store.outside_use import outside_usage
from gpudeck_broker.store.queries import (
    FAILURE_STATE_VALUES,
    LIVE_STATE_VALUES,
    EventFilter,
    JobFilter,
    SelectQuery,
    fetch_by_keys,
    in_keys,
)
from gpudeck_broker.store.tables import (
    attempt_samples,
    attempts,
    events,
    job_curves,
    jobs,
    pruned_jobs,
    receipts,
    specs,
    worker_samples,
)

_MAX_WORKER_SAMPLES = 500
_RECORDS_PER_PART = 1000
_SPEC_CACHE_BYTES = 16 * 2**20
# About what a parsed spec takes, apart from its request's and its environment's text.
_SPEC_OVERHEAD_BYTES = 3000

_ATTEMPTS_BY_JOB = (
    select(attempts).where(in_keys(attempts.c.job_id)).order_by(attempts.c.number, attempts.c.rank)
)
_CURVES_BY_JOB = select(job_curves).where(in_keys(job_curves.c.job_id))
_STATES_BY_JOB = select(
    union_all(
        select(jobs.c.id, jobs.c.state).where(in_keys(jobs.c.id)),
        select(pruned_jobs.c.id, pruned_jobs.c.state).where(in_keys(pruned_jobs.c.id)),
    ).subquery()
)


class HistoryReader:
    """Answers read-only questions from the database, on any thread.

    Each call returns new objects, which the caller may keep. Only specs are shared between calls.
    A call's statements do not share a transaction, so a job that is pruned meanwhile is left out.
    """

    def __init__(
        self, backend: Backend, spec_cache: "SpecCache", environments: EnvironmentStore
    ) -> None:
        self._connect = backend.read_connection
        self._spec_cache = spec_cache
        self._environments = environments

    def job(self, job_id: int) -> Job | None:
        """Return the job with this id, or None if there is none or the job was pruned."""
        found = self.jobs([job_id])
        return found[0] if found else None

    def jobs(self, ids: Iterable[int]) -> list[Job]:
        """Return the stored jobs that have these ids, ordered by id."""
        with self._connect() as connection:
            return self._build_jobs(connection, fetch_by_keys(connection, queries.JOBS_BY_ID, ids))

    def cancelled_because_of(self, ids: Iterable[int]) -> list[Job]:
        """Return the jobs that were cancelled because one of the given jobs ended badly."""
        query = select(jobs).where(in_keys(jobs.c.cause_id))
        with self._connect() as connection:
            found = self._build_jobs(connection, fetch_by_keys(connection, query, ids))
        return sorted(found, key=lambda job: job.id)

    def failures_on(self, host: str, since: float) -> list[Job]:
        """Return the jobs that failed or were orphaned since a time, with any rank on a host."""
        query = select(jobs).where(
            or_(jobs.c.worker == sanitize(host), jobs.c.tasks.is_not(None)),
            jobs.c.finished_at >= since,
            jobs.c.state.in_(FAILURE_STATE_VALUES),
        )
        with self._connect() as connection:
            found = self._build_jobs(connection, connection.execute(query.order_by(jobs.c.id)))
        return [job for job in found if not job.tasks or any(t.host == host for t in job.tasks)]

    def page(
        self, job_filter: JobFilter, limit: int, offset: int = 0, total: int | None = None
    ) -> tuple[list[Job], int]:
        """Return one page of the matching jobs, newest first, and how many jobs match in all.

        Counting takes longer the more jobs match, so pass `total` if it is already known.
        """
        conditions = job_filter.conditions()
        query = select(jobs).where(*conditions).order_by(jobs.c.id.desc())
        with self._connect() as connection:
            rows = connection.execute(query.limit(limit).offset(offset)).all()
            page = self._build_jobs(connection, rows)
            if total is not None:
                return page, total
            known_matches = offset + len(rows) if rows else 0
            is_full = len(rows) == limit
            is_past_the_end = offset > 0 and not rows
            if not is_full and not is_past_the_end:
                return page, known_matches
            count = connection.scalar(select(func.count()).select_from(jobs).where(*conditions))
        return page, max(count or 0, known_matches)

    def state_counts(self) -> Counter[State]:
        """Count the stored jobs in each state."""
        with self._connect() as connection:
            return queries.count_states(connection)

    def final_states(self, ids: Iterable[int]) -> dict[int, State]:
        """Return the state of each given job that has ended, even if the job was pruned."""
        with self._connect() as connection:
            rows = fetch_by_keys(connection, _STATES_BY_JOB, ids)
            return {row.id: State(row.state) for row in rows if row.state not in LIVE_STATE_VALUES}

    def first_in_each_final_state(self, ids: range) -> list[int] | None:
        """Return a range's lowest id in each final state, or None if some id never had a job."""
        with self._connect() as connection:
            return queries.first_in_each_final_state(connection, ids)

    def member_states(self, array_id: int) -> list[tuple[int, int, State]]:
        """Return the id, the index and the state of each member of an array."""
        query = select(jobs.c.id, jobs.c.array_index, jobs.c.state)
        with self._connect() as connection:
            rows = connection.execute(query.where(jobs.c.array_id == array_id))
            return [(row.id, row.array_index, State(row.state)) for row in rows]

    def array(self, array_id: int) -> JobArray | None:
        """Return an array's size and state counts, or None if there is no such array."""
        with self._connect() as connection:
            found = queries.load_arrays(connection, [array_id])
        return found[0] if found else None

    def reruns_of_array(self, array_id: int) -> list[Job]:
        """Return the reruns of an array's members, including reruns of reruns, ordered by id."""
        spec_ids = select(specs.c.id).where(in_keys(specs.c.rerun_of_array))
        query = select(jobs).where(jobs.c.spec_id.in_(spec_ids))
        found: list[Job] = []
        array_ids = {array_id}
        with self._connect() as connection:
            while array_ids:
                reruns = self._build_jobs(connection, fetch_by_keys(connection, query, array_ids))
                found += reruns
                array_ids = {job.array_id for job in reruns if job.array_id}
        return sorted(found, key=lambda job: job.id)

    def replaced_members(self, array_id: int) -> list[tuple[Job, Job]]:
        """Pair each member that a rerun has replaced with its latest run."""
        array = self.array(array_id)
        job_filter = JobFilter(array_id=array_id, states=UNSUCCESSFUL_STATES)
        members, _ = self.page(job_filter, array.size if array else 0, total=0)
        latest = {member.array_index: member for member in members}
        for rerun in self.reruns_of_array(array_id):
            earlier = latest.get(rerun.array_index)
            if earlier and earlier.state in UNSUCCESSFUL_STATES:
                latest[rerun.array_index] = rerun
        pairs = ((member, latest[member.array_index]) for member in members)
        return [(member, run) for member, run in pairs if run is not member]

    def attempts(self, job_id: int) -> list[Attempt]:
        """Return a job's attempts, earliest first."""
        with self._connect() as connection:
            rows = fetch_by_keys(connection, _ATTEMPTS_BY_JOB, [job_id])
            return self._build_attempts(connection, rows)

    def known_attempts(self, keys: Iterable[str]) -> set[str]:
        """Return the given attempt keys that this database has."""
        query = select(attempts.c.key).where(in_keys(attempts.c.key))
        with self._connect() as connection:
            return {row.key for row in fetch_by_keys(connection, query, map(sanitize, keys))}

    def attempts_between(
        self,
        since: float | None,
        until: float | None,
        project: str | None = None,
        array_id: int | None = None,
        limit: int = 10_000,
    ) -> list[Attempt]:
        """Return the attempts that overlap a period, oldest first.

        If there are more than `limit`, the open attempts and the last to end are returned.
        """
        query = select(attempts)
        job_conditions = queries.equality_conditions(
            jobs, array_id=array_id, project_key=project_key(project)
        )
        if job_conditions:
            query = query.join(jobs, jobs.c.id == attempts.c.job_id).where(*job_conditions)
        if until is not None:
            query = query.where(attempts.c.assigned_at <= until)
        finished_at = attempts.c.finished_at
        ended_in_period = finished_at.is_not(None) if since is None else finished_at >= since
        still_open = query.where(finished_at.is_(None)).order_by(attempts.c.assigned_at.desc())
        ended = query.where(ended_in_period).order_by(finished_at.desc())
        with self._connect() as connection:
            # By key, because an attempt that ends between the two statements is in both results.
            rows = {row.key: row for row in connection.execute(still_open.limit(limit))}
            rows |= {row.key: row for row in connection.execute(ended.limit(limit - len(rows)))}
            found = self._build_attempts(connection, rows.values())
        return sorted(found, key=lambda attempt: (attempt.assigned_at, attempt.job.id))

    def usage(
        self, by: UsageKey, since: float | None, until: float | None, now: float
    ) -> list[UsageRow]:
        """Return the resources used by each owner, project or host, most GPU hours first.

        Only the part of a run that lies inside the period counts. Use outside the queue follows.
        """
        rows = self._fetch(_usage_query(by, since, until, now))
        usage = [UsageRow(**row) for row in mapping.as_dicts(rows)]
        usage.sort(key=lambda row: (-row.gpu_hours, -row.cpu_hours, row.key or ""))
        with self._connect() as connection:
            usage = add_booked_hours(connection, usage, by, since, min(until or now, now))
            return usage + outside_usage(connection, by, since, until)

    def bookings(self, since: float | None, until: float | None) -> list[Booking]:
        """Return the bookings and maintenance that overlap a period, in order of start."""
        with self._connect() as connection:
            return bookings_between(connection, since, until)

    def events(self, event_filter: EventFilter, limit: int) -> list[Event]:
        """Return the latest matching events, or the next ones after `after_id`; oldest first."""
        order = events.c.id.desc() if event_filter.after_id is None else events.c.id
        query = select(events).where(*event_filter.conditions()).order_by(order).limit(limit)
        return sorted(mapping.read_events(self._fetch(query)), key=lambda event: event.id)

    def count_events(self, event_filter: EventFilter) -> int:
        """Count the matching events."""
        query = select(func.count()).select_from(events).where(*event_filter.conditions())
        with self._connect() as connection:
            return connection.scalar(query) or 0

    def owners(self, ids: Iterable[int]) -> dict[int, str]:
        """Return the owner of each given job that is still stored."""
        query = select(jobs.c.id, jobs.c.owner).where(in_keys(jobs.c.id))
        with self._connect() as connection:
            return {row.id: row.owner for row in fetch_by_keys(connection, query, ids)}

    def idempotency_records_since(self, at: float) -> list[IdempotencyRecord]:
        """Return the records of idempotent submits since the given time, oldest first."""
        query = select(receipts).where(receipts.c.at >= at).order_by(receipts.c.at)
        with self._connect() as connection:
            parts = connection.execute(query).partitions(_RECORDS_PER_PART)
            return [record for rows in parts for record in mapping.read_idempotency_records(rows)]

    def attempt_samples(self, keys: Iterable[str]) -> dict[str, list[Sample]]:
        """Return the samples of each given attempt that has any, by attempt key."""
        query = select(attempt_samples).where(in_keys(attempt_samples.c.key))
        with self._connect() as connection:
            rows = list(fetch_by_keys(connection, query, keys))
        return {row.key: mapping.read_sample_series(row.series) for row in rows}

    def curves(self, job_ids: Iterable[int]) -> dict[int, Curves]:
        """Return the stored curves of each given job that has any, by job id."""
        with self._connect() as connection:
            rows = list(fetch_by_keys(connection, _CURVES_BY_JOB, job_ids))
        return {row.job_id: mapping.read_curves(row.curves) for row in rows}

    def worker_samples(
        self, host: str, since: float | None = None, until: float | None = None
    ) -> list[Sample]:
        """Return a worker's samples in a period, averaged down to about 500 if there are more."""
        at = worker_samples.c.at
        conditions = [worker_samples.c.host == sanitize(host)]
        if since is not None:
            conditions.append(at >= since)
        if until is not None:
            conditions.append(at <= until)
        extent = select(func.count(), func.min(at), func.max(at)).where(*conditions)
        means = [func.avg(worker_samples.c[name]).label(name) for name in mapping.SAMPLE_FIELDS]
        with self._connect() as connection:
            count, first_at, last_at = connection.execute(extent).one()
            bucket: ColumnElement[Any] = at
            if count > _MAX_WORKER_SAMPLES:
                buckets_per_second = _MAX_WORKER_SAMPLES / (last_at - first_at)
                bucket = cast((at - first_at) * buckets_per_second, Integer)
            query = select(*means).where(*conditions).group_by(bucket).order_by(func.avg(at))
            return [Sample(**row) for row in mapping.as_dicts(connection.execute(query))]

    def manifests_in_use(self, ended_after: float) -> set[str]:
        """Return the digests of the manifests of jobs that are live or ended after that time."""
        manifest = specs.c.manifest
        query = select(manifest).where(manifest.is_not(None), queries.spec_is_in_use(ended_after))
        return {row.manifest for row in self._fetch(query.distinct())}

    def _fetch(self, query: SelectQuery) -> Sequence[ResultRow]:
        with self._connect() as connection:
            return connection.execute(query).all()

    def _build_jobs(self, connection: Connection, job_rows: Iterable[ResultRow]) -> list[Job]:
        """Build jobs from their rows, reading each spec that is not in the cache."""
        rows = list(job_rows)
        spec_ids = set(pick_column(rows, "spec_id"))
        generation = self._spec_cache.generation
        found = self._spec_cache.get_many(spec_ids)
        missing_ids = spec_ids - found.keys()
        if missing_ids:
            spec_rows = list(fetch_by_keys(connection, queries.SPECS_BY_ID, missing_ids))
            bases = self._environments.bases(connection, pick_column(spec_rows, "base_environment"))
            found |= self._spec_cache.add_rows(spec_rows, bases, generation)
        if len(found) < len(spec_ids):  # pruned since the jobs were read
            rows = [row for row in rows if row.spec_id in found]
        return mapping.read_jobs(rows, found)

    def _build_attempts(
        self, connection: Connection, attempt_rows: Iterable[ResultRow]
    ) -> list[Attempt]:
        """Build attempts from their rows, reading the job of each."""
        rows = list(attempt_rows)
        job_rows = fetch_by_keys(connection, queries.JOBS_BY_ID, pick_column(rows, "job_id"))
        found = {job.id: job for job in self._build_jobs(connection, job_rows)}
        return list(mapping.read_attempts((row for row in rows if row.job_id in found), found))


class _CachedSpec(NamedTuple):
    """A cache entry, with an estimate of the memory that it takes."""

    spec: Spec
    size_bytes: int


class SpecCache:
    """A thread-safe cache of the most recently used specs, bounded in bytes.

    Parsing a spec costs far more than building a job, and the jobs of a page often share specs.
    """

    def __init__(self) -> None:
        self.generation = 0
        """Raised by every invalidation."""
        self._lock = threading.Lock()
        self._entries: OrderedDict[int, _CachedSpec] = OrderedDict()
        self._size_bytes = 0

    def get_many(self, ids: Iterable[int]) -> dict[int, Spec]:
        """Return the cached specs that have these ids."""
        found = {}
        with self._lock:
            for spec_id in ids:
                if spec_id in self._entries:
                    self._entries.move_to_end(spec_id)
                    found[spec_id] = self._entries[spec_id].spec
        return found

    def add_rows(
        self, rows: Sequence[ResultRow], bases: Mapping[int, BaseEnvironment], generation: int
    ) -> dict[int, Spec]:
        """Parse and cache the specs in `rows`, and return the specs by id.

        `generation` is the cache's generation from before the rows were read. After a later
        invalidation the rows may be out of date, so they are parsed but not cached.
        """
        # A spec whose base is missing has been pruned since its row was read.
        rows = [
            row for row in rows if row.base_environment is None or row.base_environment in bases
        ]
        parsed = list(mapping.read_specs(rows, bases))
        with self._lock:
            if generation == self.generation:
                for spec, row in zip(parsed, rows, strict=True):
                    self._add(spec, _SPEC_OVERHEAD_BYTES + len(row.request) + len(row.env or ""))
        return {spec.id: spec for spec in parsed}

    def invalidate(self, ids: Iterable[int]) -> None:
        """Forget the specs that have these ids."""
        with self._lock:
            self.generation += 1
            for spec_id in ids:
                self._remove(spec_id)

    def clear(self) -> None:
        """Forget every spec."""
        with self._lock:
            self.generation += 1
            self._entries.clear()
            self._size_bytes = 0

    def _add(self, spec: Spec, size_bytes: int) -> None:
        self._remove(spec.id)
        self._entries[spec.id] = _CachedSpec(spec, size_bytes)
        self._size_bytes += size_bytes
        while self._size_bytes > _SPEC_CACHE_BYTES and len(self._entries) > 1:
            least_recently_used = next(iter(self._entries))
            self._remove(least_recently_used)

    def _remove(self, spec_id: int) -> None:
        entry = self._entries.pop(spec_id, None)
        if entry is not None:
            self._size_bytes -= entry.size_bytes


def _usage_query(by: UsageKey, since: float | None, until: float | None, now: float) -> SelectQuery:
    """Build the query that adds up the attempts in a period, with a column per `UsageRow` field."""
    label = {"owner": jobs.c.owner, "project": jobs.c.project, "host": attempts.c.host}[by]
    group = jobs.c.project_key if by == "project" else label
    attempt = attempts.c
    hours = _hours_run_between(since, now if until is None else min(until, now))
    # The stored peak is that of the fullest card.
    cards = case((attempt.gpu_share > 1, attempt.gpu_share), else_=1.0)
    # A multi-node run has a row for each rank, and counts once, except on each of its hosts.
    waited_s = attempt.waited_s if by == "host" else case((attempt.rank == 0, attempt.waited_s))
    run = cast(attempt.job_id, String) + "." + cast(attempt.number, String)
    failed_run = case((attempt.state.in_(FAILURE_STATE_VALUES), run))
    measured_hours = func.sum(case((attempt.mean_gpu_percent.is_not(None), hours)))
    gpu_percent_hours = func.sum(attempt.mean_gpu_percent * hours)
    # Only the total of a run's idle time is stored, so a period gets its share of that.
    run_s = func.coalesce(attempt.finished_at, now) - attempt.started_at
    idle_hours = attempt.idle_s * hours.self_group().op("/")(func.nullif(run_s, 0))
    query = select(
        func.min(label).label("key"),
        func.sum(attempt.gpu_share * idle_hours).label("idle_gpu_hours"),
        func.count(attempt.job_id.distinct()).label("jobs"),
        func.count(waited_s).label("attempts"),
        func.count(failed_run.distinct()).label("failures"),
        func.sum(attempt.gpu_share * hours).label("gpu_hours"),
        func.sum(attempt.cpus * hours).label("cpu_hours"),
        func.avg(waited_s).label("mean_wait_s"),
        func.max(attempt.waited_s).label("max_wait_s"),
        func.sum(attempt.vram_reserved_gb * hours).label("vram_reserved_gb_hours"),
        func.sum(attempt.peak_vram_gb * cards * hours).label("vram_used_gb_hours"),
        gpu_percent_hours.op("/")(func.nullif(measured_hours, 0)).label("mean_gpu_percent"),
    ).join_from(attempts, jobs, jobs.c.id == attempt.job_id)
    if since is not None:
        query = query.where(or_(attempt.finished_at.is_(None), attempt.finished_at >= since))
    if until is not None:
        query = query.where(attempt.assigned_at <= until)
    return query.group_by(group)


def _hours_run_between(since: float | None, until: float) -> ColumnElement[Any]:
    """Return the SQL for an attempt's hours inside a period, which are 0 before its start."""
    start: ColumnElement[Any] = attempts.c.started_at
    if since is not None:
        start = case((start < since, since), else_=start)
    end = case((attempts.c.finished_at < until, attempts.c.finished_at), else_=until)
    return case((end > start, (end - start) * (1 / 3600)), else_=0.0)
