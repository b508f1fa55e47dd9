"""The database, as the broker's service uses it."""

from collections.abc import Mapping, Sequence

from sqlalchemy import update

from gpudeck.models.history import Sample
from gpudeck_broker.core.cluster import Changes, StoredState
from gpudeck_broker.store import retention, statements, tables
from gpudeck_broker.store.backend import backend_for
from gpudeck_broker.store.history import History
from gpudeck_broker.store.loading import load
from gpudeck_broker.store.specs import SpecCache
from gpudeck_broker.store.writer import Writer

_BALLAST = "." * 256 * 1024


class Database:
    """`history` is for any thread, and the rest for one. All may raise StoreUnavailable.

    The methods that erase and prune do one batch; call them again while they find work.
    """

    def __init__(self, url: str) -> None:
        self._backend = backend_for(url)
        self._writer = Writer(self._backend)
        self._specs = SpecCache()
        self.name = self._backend.name
        self.shared = self._backend.shared
        self.history = History(self._backend, self._specs)

    def lead(self) -> bool:
        """Connects if need be, and becomes the only writer unless another broker is."""
        self._specs.drop()
        return self._writer.lead()

    def ping(self) -> None:
        """Raises StoreUnavailable unless this broker still leads."""
        self._writer.ping()

    def check_writable(self) -> None:
        # About as much as a few commits write, so that the last free page is not taken for room.
        with self._writer.transaction() as connection:
            connection.execute(update(tables.broker).values(ballast=_BALLAST))
            connection.execute(update(tables.broker).values(ballast=None))

    def close(self) -> None:
        self._writer.close()

    def load(self) -> StoredState:
        with self._backend.snapshot() as connection:
            stored = load(connection)
        self.ping()
        return stored

    def commit(self, changes: Changes) -> None:
        self._writer.run(statements.for_changes(changes))
        if changes.specs:
            self._specs.drop(spec.id for spec in changes.specs)

    def save_samples(
        self, attempts: Mapping[str, Sequence[Sample]], workers: Mapping[str, Sequence[Sample]]
    ) -> None:
        """An attempt's series replaces its last; a worker's samples are added."""
        self._writer.run(statements.for_samples(attempts, workers))

    def erase_env(self, ended_before: float) -> list[int]:
        """The ids of the specs whose values it erased."""
        with self._writer.transaction() as connection:
            erased = retention.erase_env(connection, ended_before)
        if erased:
            self._specs.drop(erased)
            self._writer.scrub()
        return erased

    def logs_to_prune(self, ended_before: float) -> list[tuple[int, str]]:
        """Job ids and attempt keys. Remove the files, then call `mark_pruned`."""
        with self._writer.transaction() as connection:
            return retention.logs_to_prune(connection, ended_before)

    def mark_pruned(self, keys: Sequence[str]) -> int:
        with self._writer.transaction() as connection:
            return retention.mark_pruned(connection, keys)

    def prune_jobs(self, ended_before: float) -> list[tuple[int, str]]:
        """The job id and key of each attempt that went with its job."""
        # Goes on past batches of jobs that never ran, so that "none" means that all is done.
        while True:
            with self._writer.transaction() as connection:
                count, attempts = retention.prune_jobs(connection, ended_before)
            if count:
                self._specs.drop()
            if attempts or not count:
                return attempts

    def prune_receipts(self, before: float) -> int:
        with self._writer.transaction() as connection:
            return retention.prune_older(connection, tables.receipts, before)

    def prune_worker_samples(self, before: float) -> int:
        with self._writer.transaction() as connection:
            return retention.prune_older(connection, tables.worker_samples, before)
