"""Reading the record. Each call returns objects of its own, but for specs, which are shared."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, func, select, union_all

from gpudeck.models.history import Sample, UsageKey, UsageRow
from gpudeck.models.state import State
from gpudeck_broker.core.model import Array, Attempt, Event, Job, Receipt
from gpudeck_broker.store import queries, rows, usage
from gpudeck_broker.store.backend import Backend
from gpudeck_broker.store.filters import EventFilter, JobFilter, matching
from gpudeck_broker.store.queries import FAILURES, LIVE, Query, among, fetch_among
from gpudeck_broker.store.specs import SpecCache
from gpudeck_broker.store.tables import (
    attempt_samples,
    attempts,
    events,
    jobs,
    pruned_jobs,
    receipts,
    specs,
)
from gpudeck_broker.store.text import project_key, storable

Rows = Iterable[Sequence[Any]]

_JOBS = select(jobs).order_by(jobs.c.id)
_ATTEMPTS_OF = select(attempts).where(among(attempts.c.job_id)).order_by(attempts.c.number)
_STATES = select(
    union_all(
        *(
            select(table.c.id, table.c.state).where(among(table.c.id))
            for table in (jobs, pruned_jobs)
        )
    ).subquery()
)


class History:
    def __init__(self, backend: Backend, cache: SpecCache) -> None:
        self._reading = backend.reading
        self._cache = cache

    def job(self, job_id: int) -> Job | None:
        return next(iter(self.jobs([job_id])), None)

    def jobs(self, ids: Iterable[int]) -> list[Job]:
        """Those that exist, by id."""
        with self._reading() as connection:
            return self._jobs(connection, fetch_among(connection, queries.JOBS_BY_ID, ids))

    def cancelled_because_of(self, ids: Iterable[int]) -> list[Job]:
        query = select(jobs).where(among(jobs.c.cause_id))
        with self._reading() as connection:
            found = self._jobs(connection, fetch_among(connection, query, ids))
        return sorted(found, key=lambda job: job.id)

    def failures_on(self, host: str, since: float) -> list[Job]:
        there = jobs.c.worker == storable(host), jobs.c.finished_at >= since
        return self._select_jobs(_JOBS.where(*there, jobs.c.state.in_(FAILURES)))

    def page(
        self, wanted: JobFilter, limit: int, offset: int = 0, total: int | None = None
    ) -> tuple[list[Job], int]:
        """Newest first, and how many match. Counting costs by matches, so give `total` if known."""
        conditions = wanted.conditions()
        query = select(jobs).where(*conditions).order_by(jobs.c.id.desc())
        with self._reading() as connection:
            found = connection.execute(query.limit(limit).offset(offset)).all()
            page, seen = self._jobs(connection, found), offset + len(found) if found else 0
            if total is None and (len(found) == limit or (offset and not found)):
                count = select(func.count()).select_from(jobs).where(*conditions)
                total = max(connection.scalar(count) or 0, seen)
        return page, seen if total is None else total

    def state_counts(self) -> Counter[State]:
        with self._reading() as connection:
            return queries.count_states(connection)

    def final_states(self, ids: Iterable[int]) -> dict[int, State]:
        """Of those that have ended, pruned or not."""
        with self._reading() as connection:
            found = fetch_among(connection, _STATES, ids)
            return {id_: State(state) for id_, state in found if state not in LIVE}

    def array(self, array_id: int) -> Array | None:
        with self._reading() as connection:
            return next(iter(queries.count_arrays(connection, [array_id])), None)

    def attempts(self, job_id: int) -> list[Attempt]:
        with self._reading() as connection:
            return self._attempts(connection, fetch_among(connection, _ATTEMPTS_OF, [job_id]))

    def known_attempts(self, keys: Iterable[str]) -> set[str]:
        query = select(attempts.c.key).where(among(attempts.c.key))
        with self._reading() as connection:
            return {key for (key,) in fetch_among(connection, query, map(storable, keys))}

    def attempts_between(
        self,
        since: float | None,
        until: float | None,
        project: str | None = None,
        array_id: int | None = None,
        limit: int = 10_000,
    ) -> list[Attempt]:
        """Those that overlap the period, oldest first; of too many, the open and last to end."""
        query, end = select(attempts), attempts.c.finished_at
        if of_jobs := matching(jobs, array_id=array_id, project_key=project_key(project)):
            query = query.join(jobs, jobs.c.id == attempts.c.job_id).where(*of_jobs)
        if until is not None:
            query = query.where(attempts.c.assigned_at <= until)
        still_open = query.where(end.is_(None)).order_by(attempts.c.assigned_at.desc())
        ended = query.where(end.is_not(None) if since is None else end >= since).order_by(
            end.desc()
        )
        with self._reading() as connection:
            # By key, as one may end between the two statements.
            found = {row[0]: row for row in connection.execute(still_open.limit(limit))}
            found |= {row[0]: row for row in connection.execute(ended.limit(limit - len(found)))}
            kept = self._attempts(connection, found.values())
        return sorted(kept, key=lambda attempt: (attempt.assigned_at, attempt.job.id))

    def usage(
        self, by: UsageKey, since: float | None, until: float | None, now: float
    ) -> list[UsageRow]:
        """Most GPU hours first. Only the part of a run that lies in the period counts."""
        with self._reading() as connection:
            return usage.usage(connection, by, since, until, now)

    def events(self, wanted: EventFilter, limit: int) -> list[Event]:
        """The latest, or with `after_id` the next; oldest first."""
        order = events.c.id.desc() if wanted.after_id is None else events.c.id
        found = self._all(select(events).where(*wanted.conditions()).order_by(order).limit(limit))
        return sorted(map(rows.read_event, found), key=lambda event: event.id)

    def receipts_since(self, at: float) -> list[Receipt]:
        query = select(receipts).where(receipts.c.at >= at).order_by(receipts.c.at)
        return [rows.read_receipt(row) for row in self._all(query)]

    def attempt_samples(self, keys: Iterable[str]) -> dict[str, list[Sample]]:
        """Of those that have any."""
        query = select(attempt_samples).where(among(attempt_samples.c.key))
        with self._reading() as connection:
            found = list(fetch_among(connection, query, keys))
        return {key: list(map(rows.read_sample, json.loads(series))) for key, series in found}

    def worker_samples(
        self, host: str, since: float | None = None, until: float | None = None
    ) -> list[Sample]:
        """Averaged down to about 500."""
        with self._reading() as connection:
            return usage.thinned_samples(connection, host, since, until)

    def manifests_in_use(self, ended_after: float) -> set[str]:
        manifest = specs.c.manifest
        query = select(manifest).where(manifest.is_not(None), queries.spec_is_in_use(ended_after))
        return {digest for (digest,) in self._all(query.distinct())}

    def _all(self, query: Query) -> Rows:
        with self._reading() as connection:
            return connection.execute(query).all()

    def _select_jobs(self, query: Query) -> list[Job]:
        with self._reading() as connection:
            return self._jobs(connection, connection.execute(query).all())

    def _jobs(self, connection: Connection, found: Rows) -> list[Job]:
        """Leaves out a job that was pruned between the statements."""
        pairs = [(row, row[rows.SPEC_ID]) for row in found]
        ids = {spec_id for _, spec_id in pairs}
        generation = self._cache.generation
        known = self._cache.find(ids)
        if unknown := ids - known.keys():
            spec_rows = list(fetch_among(connection, queries.SPECS_BY_ID, unknown))
            known |= self._cache.parse(spec_rows, generation)
        return [rows.read_job(row, known[spec_id]) for row, spec_id in pairs if spec_id in known]

    def _attempts(self, connection: Connection, found: Rows) -> list[Attempt]:
        found = list(found)
        job_rows = fetch_among(connection, queries.JOBS_BY_ID, (row[1] for row in found))
        known = {job.id: job for job in self._jobs(connection, job_rows)}
        return [rows.read_attempt(row, known[row[1]]) for row in found if row[1] in known]
