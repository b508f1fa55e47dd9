"""The one connection that writes, and the right to have it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from gpudeck_broker.store import schema
from gpudeck_broker.store.backend import Backend
from gpudeck_broker.store.errors import StoreUnavailable, database_errors
from gpudeck_broker.store.statements import Batch

_PULSE_S = 0.5


class Writer:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._connection: Connection | None = None
        self._in_use = threading.RLock()
        self._disconnected = threading.Event()

    def lead(self) -> bool:
        with self._in_use:
            with suppress(StoreUnavailable):
                self.ping()
                return True
            try:
                return self._take_lead()
            except BaseException:
                self.close()
                raise

    def claim(self) -> int | None:
        """Shuts out other writers, and gives the schema's revision; None if another has done so."""
        self._disconnect()
        with database_errors(self.backend.name):
            self._connection = connection = self.backend.claim()
            if connection is None:
                return None
            with connection.begin():
                found = schema.revision_of(connection, self.backend.name)
            self.backend.configure(connection)
        return found

    def ping(self) -> None:
        with self.transaction():
            pass

    @contextmanager
    def transaction(self, *, fenced: bool = True) -> Iterator[Connection]:
        with self._in_use:
            connection = self._connected()
            with database_errors(self.backend.name), connection.begin():
                self.backend.begin(connection, fenced=fenced)
                yield connection

    def run(self, batches: list[Batch]) -> None:
        if batches:
            with self.transaction() as connection:
                for sql, rows in batches:
                    self.backend.run(connection, sql, rows)

    def scrub(self) -> None:
        with self._in_use, suppress(StoreUnavailable), database_errors(self.backend.name):
            self.backend.scrub(self._connected())

    def close(self) -> None:
        self._disconnect()
        self.backend.close()

    def _take_lead(self) -> bool:
        found = self.claim()
        if found is None:
            return False
        if found < schema.REVISION:
            with self.transaction(fenced=False) as connection:
                schema.upgrade(connection)
        with database_errors(self.backend.name):
            self.backend.take_over(self._connected())
        if self.backend.shared:
            self._disconnected = threading.Event()
            threading.Thread(target=self._pulse, args=[self._disconnected], daemon=True).start()
        return True

    def _pulse(self, disconnected: threading.Event) -> None:
        """Shows a standby that we are not frozen, however long the broker's own work takes."""
        while not disconnected.wait(_PULSE_S):
            with suppress(StoreUnavailable):
                self.ping()

    def _connected(self) -> Connection:
        # SQLAlchemy would quietly replace a lost connection with one that holds no lock.
        if self._connection is None or self._connection.invalidated:
            raise StoreUnavailable(
                f"This broker has lost its hold on the database {self.backend.name}; "
                "try again shortly."
            )
        return self._connection

    def _disconnect(self) -> None:
        self._disconnected.set()
        with self._in_use:
            connection, self._connection = self._connection, None
            if connection is not None:
                with suppress(SQLAlchemyError):
                    connection.close()
