"""The service's interface to the database: load the state, commit changes, prune old data."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, Table, select, update

from gpudeck.models.history import Sample
from gpudeck_broker.core.cluster import RECENT_ATTEMPTS, RECENT_JOBS, Changes, StoredState
from gpudeck_broker.core.compaction import compact
from gpudeck_broker.core.curves import Curves
from gpudeck_broker.core.environments import TextPool
from gpudeck_broker.core.model import Attempt, Job, Spec
from gpudeck_broker.store import mapping, queries, retention, tables
from gpudeck_broker.store.backends import create_backend
from gpudeck_broker.store.backends.base import WriteConnection
from gpudeck_broker.store.bookings import load_bookings, prune_bookings
from gpudeck_broker.store.environments import EnvironmentStore
from gpudeck_broker.store.history import HistoryReader, SpecCache
from gpudeck_broker.store.mapping import ResultRow, pick_column
from gpudeck_broker.store.outside_use import OutsideUse
from gpudeck_broker.store.statements import StatementBatch, WriteStatements

_SPECS_PER_PART = 500
# About as much as a few commits write, so that a last free page does not pass for free space.
_WRITE_TEST_BYTES = 256 * 1024


class Database:
    """The broker's database, on SQLite or PostgreSQL.

    A broker calls `lead` to become the only writer, then `load` once, then `commit` for each set of
    changes. Call these methods from one thread; only `history` is for any thread. Every method may
    raise StoreUnavailable.

    The methods that erase and prune do one batch, so that commits can run in between. Call them
    again for as long as they find work.
    """

    def __init__(self, url: str) -> None:
        self._backend = create_backend(url)
        self._writer = WriteConnection(self._backend)
        self._statements = WriteStatements(self._backend)
        self._spec_cache = SpecCache()
        self._environments = EnvironmentStore(self._backend)
        self.name = self._backend.name
        """The database's name for messages. It has no password."""
        self.shared = self._backend.shared
        """Whether standby brokers can use the same database."""
        self.history = HistoryReader(self._backend, self._spec_cache, self._environments)

    def lead(self) -> bool:
        """Connect if necessary and become the only writer. Return False if another broker is."""
        self._spec_cache.clear()
        return self._writer.lead()

    def ping(self) -> None:
        """Raise StoreUnavailable unless this broker is still the leader."""
        self._writer.ping()

    def check_writable(self) -> None:
        """Try a write, and raise StoreUnavailable if the write fails, as on a full disk."""
        with self._writer.transaction() as connection:
            connection.execute(update(tables.broker).values(ballast="." * _WRITE_TEST_BYTES))
            connection.execute(update(tables.broker).values(ballast=None))

    def close(self) -> None:
        """Give up leadership and close every connection."""
        self._writer.close()

    def load(self) -> StoredState:
        """Read the state that a broker starts from, and confirm that this broker still leads."""
        self._environments.reset()
        self._spec_cache.clear()
        with self._backend.snapshot() as connection:
            stored = _load_state(connection, self._environments)
        self.ping()
        return stored

    def commit(self, changes: Changes) -> None:
        """Store `changes` in one transaction, which is on the disk when this returns.

        The values of new specs, above all their environments, are replaced in memory too with
        equal ones that are shared, as `load` would return them.
        """
        if not changes.specs:
            self._execute(self._statements.for_changes(changes))
            return
        try:
            base_rows = self._environments.share(changes.specs)
            self._execute(self._statements.for_changes(changes, base_rows))
        except BaseException:
            self._environments.reset()
            raise
        for spec in changes.specs:
            compact(spec)
        self._spec_cache.invalidate(spec.id for spec in changes.specs)

    def save_samples(
        self,
        attempts: Mapping[str, Sequence[Sample]],
        workers: Mapping[str, Sequence[Sample]],
        running: Sequence[Attempt] = (),
    ) -> None:
        """Store usage samples, and the peaks, mean and idle time of the `running` attempts.

        An attempt's series replaces the old one, and a worker's is added to it.
        """
        self._execute(self._statements.for_samples(attempts, workers, running))

    def save_outside_use(self, totals: Sequence[OutsideUse]) -> None:
        """Store totals of the use of cards outside the queue."""
        self._execute(self._statements.for_outside_use(totals))

    def save_curves(self, curves: Mapping[Job, Curves]) -> None:
        """Store jobs' curves in place of the old ones."""
        self._execute(self._statements.for_curves(curves))

    def erase_env(self, ended_before: float) -> list[int]:
        """Erase the environment values of old jobs, and return the ids of the changed specs."""
        with self._environments.erasing(), self._writer.transaction() as connection:
            spec_ids = retention.erase_env(connection, ended_before, self._environments)
        if spec_ids:
            self._spec_cache.invalidate(spec_ids)
        # Always, since a reader may have blocked the last purge, and pruning does none.
        self._writer.purge_old_pages()
        return spec_ids

    def logs_to_prune(self, ended_before: float) -> list[tuple[int, str]]:
        """Return the job id and key of attempts whose logs have expired.

        Delete the files, then call `mark_logs_pruned`.
        """
        with self._writer.transaction() as connection:
            return list(retention.find_expired_logs(connection, ended_before))

    def mark_logs_pruned(self, keys: Sequence[str]) -> int:
        """Record that these attempts' logs are deleted, and return how many attempts matched."""
        with self._writer.transaction() as connection:
            return retention.mark_logs_pruned(connection, keys)

    def prune_jobs(self, ended_before: float) -> list[tuple[int, str]]:
        """Delete old jobs, and return the job id and key of each attempt deleted with them."""
        # Goes on past batches of jobs that never ran, so that an empty result means all is done.
        while True:
            with self._environments.erasing(), self._writer.transaction() as connection:
                pruned = retention.prune_jobs(connection, ended_before, self._environments)
            if pruned.deleted_rows:
                self._spec_cache.clear()
            if pruned.attempts or not pruned.deleted_rows:
                return list(pruned.attempts)

    def prune_idempotency_records(self, before: float) -> int:
        """Delete old records of idempotent submits, and return how many were deleted."""
        with self._writer.transaction() as connection:
            return retention.delete_older_than(connection, tables.receipts, before)

    def prune_worker_samples(self, before: float) -> int:
        """Delete the workers' old samples, and return how many were deleted."""
        with self._writer.transaction() as connection:
            return retention.delete_older_than(connection, tables.worker_samples, before)

    def prune_outside_use(self, before: float) -> int:
        """Delete old totals of outside use, and return how many were deleted."""
        with self._writer.transaction() as connection:
            return retention.delete_older_than(connection, tables.outside_use, before)

    def prune_bookings(self, before: float) -> int:
        """Delete the bookings that were over before a time, and return how many were deleted."""
        with self._writer.transaction() as connection:
            return prune_bookings(connection, before)

    def _execute(self, batches: list[StatementBatch]) -> None:
        if not batches:
            return
        with self._writer.transaction() as connection:
            for batch in batches:
                connection.exec_driver_sql(batch.sql, batch.parameters)


def _load_state(connection: Connection, environments: EnvironmentStore) -> StoredState:
    """Read everything that is live, and enough of the recent past for estimates and listings."""
    is_live = tables.jobs.c.state.in_(queries.LIVE_STATE_VALUES)
    live_job_rows = connection.execute(select(tables.jobs).where(is_live)).all()
    ended_job_rows = _fetch_last_ended(connection, tables.jobs, RECENT_JOBS)
    attempts = tables.attempts
    open_attempts = select(attempts).where(attempts.c.finished_at.is_(None))
    open_attempt_rows = connection.execute(open_attempts.order_by(attempts.c.assigned_at)).all()
    ended_attempt_rows = _fetch_last_ended(connection, attempts, RECENT_ATTEMPTS)
    attempt_rows = [*open_attempt_rows, *ended_attempt_rows]
    jobs = _load_jobs(connection, [*live_job_rows, *ended_job_rows], attempt_rows, environments)

    live_jobs = [jobs[job_id] for job_id in sorted(pick_column(live_job_rows, "id"))]
    recent_jobs = [jobs[job_id] for job_id in pick_column(ended_job_rows, "id")]
    array_ids = {job.array_id for job in live_jobs + recent_jobs if job.array_id}
    worker_rows = connection.execute(select(tables.workers).order_by("host")).all()
    token_rows = connection.execute(select(tables.tokens).order_by("name")).all()
    next_ids = queries.next_ids(connection)
    ended_attempt_rows[:0] = _fetch_ended_peers(connection, live_jobs, ended_attempt_rows)
    bookings, next_booking_id = load_bookings(connection)
    return StoredState(
        next_job_id=next_ids["next_job_id"],
        next_spec_id=next_ids["next_spec_id"],
        next_event_id=next_ids["next_event_id"],
        next_booking_id=next_booking_id,
        bookings=bookings,
        jobs=live_jobs,
        recent_jobs=recent_jobs,
        open_attempts=list(mapping.read_attempts(open_attempt_rows, jobs)),
        recent_attempts=list(mapping.read_attempts(ended_attempt_rows, jobs)),
        arrays=queries.load_arrays(connection, array_ids),
        rerun_array_ids=queries.rerun_array_ids(connection),
        workers=list(mapping.read_workers(worker_rows)),
        tokens=list(mapping.read_tokens(token_rows)),
        state_counts=queries.count_states(connection),
    )


def _load_jobs(
    connection: Connection,
    job_rows: list[ResultRow],
    attempt_rows: list[ResultRow],
    environments: EnvironmentStore,
) -> dict[int, Job]:
    """Build the given jobs and the jobs of the given attempts, with one object for each id."""
    other_ids = set(pick_column(attempt_rows, "job_id")).difference(pick_column(job_rows, "id"))
    rows = [*job_rows, *queries.fetch_by_keys(connection, queries.JOBS_BY_ID, other_ids)]
    specs: dict[int, Spec] = {}
    spec_ids = sorted(set(pick_column(rows, "spec_id")))
    texts = TextPool()
    # A part at a time, so that the memory of one part's rows is used again for the next.
    for start in range(0, len(spec_ids), _SPECS_PER_PART):
        ids = spec_ids[start : start + _SPECS_PER_PART]
        spec_rows = list(queries.fetch_by_keys(connection, queries.SPECS_BY_ID, ids))
        bases = environments.bases(connection, pick_column(spec_rows, "base_environment"), texts)
        specs |= {spec.id: spec for spec in mapping.read_specs(spec_rows, bases, texts)}
    return {job.id: job for job in mapping.read_jobs(rows, specs)}


def _fetch_ended_peers(
    connection: Connection, live_jobs: list[Job], loaded: list[ResultRow]
) -> list[ResultRow]:
    """Return the ended ranks of running multi-node jobs that are too old to be among `loaded`."""
    job_ids = [job.id for job in live_jobs if job.tasks]
    if not job_ids:
        return []
    attempts = tables.attempts
    ended = select(attempts).where(
        queries.in_keys(attempts.c.job_id), attempts.c.finished_at.is_not(None)
    )
    keys = set(pick_column(loaded, "key"))
    return [row for row in queries.fetch_by_keys(connection, ended, job_ids) if row.key not in keys]


def _fetch_last_ended(connection: Connection, table: Table, count: int) -> list[ResultRow]:
    """Return the rows of the last `count` jobs or attempts to end, oldest first."""
    (key,) = table.primary_key
    ended = select(table).where(table.c.finished_at.is_not(None))
    newest_first = ended.order_by(table.c.finished_at.desc(), key.desc()).limit(count)
    return list(reversed(connection.execute(newest_first).all()))
