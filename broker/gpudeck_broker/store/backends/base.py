"""The interface of a database backend, and the single write connection that uses a backend.

A broker may write only while it holds the database's lock; that broker is the leader. Each backend
says how to take the lock, and `WriteConnection` takes and keeps it.
"""

# The optional hooks of `Backend` are empty on purpose.
# ruff: noqa: B027

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING

from sqlalchemy import Connection, Dialect, Engine, Table
from sqlalchemy.exc import SQLAlchemyError

from gpudeck_broker.store import migrations
from gpudeck_broker.store.errors import StoreUnavailable, database_errors
from gpudeck_broker.store.mapping import ResultRow

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql, sqlite

_HEARTBEAT_INTERVAL_S = 0.5


class Backend(ABC):
    """Everything that differs between SQLite and PostgreSQL."""

    name: str
    """The database's name for messages. It has no password."""
    shared: bool
    """Whether standby brokers can use the same database."""
    dialect: Dialect
    """Compiles statements to SQL with positional parameters."""
    read_pool: Engine
    """Pooled connections in autocommit mode."""

    @abstractmethod
    def acquire_lock(self) -> Connection | None:
        """Return the one connection that may write, or None while another broker has the lock."""

    @abstractmethod
    def configure(self, writer: Connection) -> None:
        """Set up the write connection, once the database is known to be empty or gpudeck's."""

    @abstractmethod
    def begin(self, writer: Connection, *, fenced: bool) -> None:
        """Start a write transaction. If `fenced`, fail unless this broker is the latest leader."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[Connection]:
        """Open a read connection that sees the data of one moment and delays no writer."""

    @abstractmethod
    def insert(self, table: Table) -> "sqlite.Insert | postgresql.Insert":
        """Return this database's own INSERT construct, which supports ON CONFLICT."""

    @abstractmethod
    def bulk_insert(self, writer: Connection, table: Table, rows: Sequence[ResultRow]) -> None:
        """Insert rows that were read from another database, in the fastest way available."""

    def check_exists(self) -> None:
        """Raise GpudeckError if there is no database, for callers that must not create one."""

    def check_not_emptied(self) -> None:
        """Raise GpudeckError if a database has lost its content, and so would pass for new."""

    def fence_previous_leader(self, writer: Connection) -> None:
        """Make every later transaction of the previous leader fail."""

    def purge_old_pages(self, writer: Connection) -> None:
        """Clear overwritten values from the disk, as far as the database allows."""

    def close(self) -> None:
        self.read_pool.dispose()

    @contextmanager
    def read_connection(self) -> Iterator[Connection]:
        """Borrow a pooled connection, on which each statement sees the latest commit."""
        with database_errors(self.name), self.read_pool.connect() as connection:
            yield connection


class WriteConnection:
    """The one connection that writes to a database, and the lock that keeps other writers out.

    A lost connection is never replaced silently, because another broker may have led and written
    in the meantime. Every write fails until the owner calls `lead` again.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._connection: Connection | None = None
        # The heartbeat thread shares the connection with the owner's thread.
        self._mutex = threading.RLock()
        self._disconnected = threading.Event()

    def lead(self) -> bool:
        """Become or remain the leader, and return False if another broker is the leader."""
        with self._mutex:
            with suppress(StoreUnavailable):
                self.ping()
                return True
            self.backend.check_not_emptied()
            try:
                return self._take_over()
            except BaseException:
                self.close()
                raise

    def acquire_lock(self) -> int | None:
        """Connect and lock out other writers, without upgrading the schema.

        Returns the schema's revision, or None if another broker holds the lock.
        """
        self._disconnect()
        with database_errors(self.backend.name):
            connection = self.backend.acquire_lock()
            if connection is None:
                return None
            self._connection = connection
            with connection.begin():
                revision = migrations.current_revision(connection, self.backend.name)
            self.backend.configure(connection)
        return revision

    def ping(self) -> None:
        """Raise StoreUnavailable unless this broker is still the leader."""
        with self.transaction():
            pass

    @contextmanager
    def transaction(self, *, fenced: bool = True) -> Iterator[Connection]:
        """Run one transaction. Pass `fenced=False` when holding the lock without yet leading."""
        with self._mutex:
            connection = self._live_connection()
            with database_errors(self.backend.name), connection.begin():
                self.backend.begin(connection, fenced=fenced)
                yield connection

    def purge_old_pages(self) -> None:
        """Try to clear overwritten values from the disk. A failure is ignored."""
        with self._mutex, suppress(StoreUnavailable), database_errors(self.backend.name):
            self.backend.purge_old_pages(self._live_connection())

    def close(self) -> None:
        self._disconnect()
        self.backend.close()

    def _take_over(self) -> bool:
        """Take the lock, upgrade the schema, and fence off the previous leader."""
        revision = self.acquire_lock()
        if revision is None:
            return False
        if revision < migrations.REVISION:
            with self.transaction(fenced=False) as connection:
                migrations.upgrade(connection)
        with database_errors(self.backend.name):
            self.backend.fence_previous_leader(self._live_connection())
        if self.backend.shared:
            self._disconnected = threading.Event()
            threading.Thread(
                target=self._send_heartbeats, args=[self._disconnected], daemon=True
            ).start()
        return True

    def _send_heartbeats(self, disconnected: threading.Event) -> None:
        """Show standbys that this broker is not frozen, however long its own work takes."""
        while not disconnected.wait(_HEARTBEAT_INTERVAL_S):
            with suppress(StoreUnavailable):
                self.ping()

    def _live_connection(self) -> Connection:
        # SQLAlchemy would quietly replace a lost connection with one that holds no lock.
        if self._connection is None or self._connection.invalidated:
            raise StoreUnavailable(
                f"This broker has lost its lock on the database {self.backend.name}; try again "
                "shortly."
            )
        return self._connection

    def _disconnect(self) -> None:
        self._disconnected.set()
        with self._mutex:
            connection = self._connection
            self._connection = None
            if connection is not None:
                with suppress(SQLAlchemyError):
                    connection.close()
