"""What differs between SQLite and PostgreSQL."""

# ruff: noqa: B027

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from sqlalchemy import Connection, Engine, Table, make_url
from sqlalchemy.exc import ArgumentError

from gpudeck.errors import GpudeckError, needs_extra
from gpudeck_broker.store.errors import database_errors
from gpudeck_broker.store.statements import insert_sql
from gpudeck_broker.store.text import Row


class Backend(ABC):
    name: str
    """Fit to show: it has no password."""
    shared: bool
    readers: Engine
    """Pooled connections on which each statement stands alone."""

    @abstractmethod
    def claim(self) -> Connection | None:
        """The one connection that may write, or None while another broker has it."""

    @abstractmethod
    def configure(self, writer: Connection) -> None:
        """Called once the database is known to be empty or ours."""

    @abstractmethod
    def begin(self, writer: Connection, *, fenced: bool) -> None:
        """Starts a transaction; if `fenced`, only for the broker that took over last."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[Connection]:
        """A connection that sees one moment for as long as it takes, and delays no writer."""

    def check_exists(self) -> None:
        """For those who must not make a new database."""

    def take_over(self, writer: Connection) -> None:
        """Shuts out whoever led before."""

    def run(self, writer: Connection, sql: str, rows: Sequence[Row]) -> None:
        """Runs a statement that has `?` for its parameters, once for each row."""
        writer.exec_driver_sql(sql, rows)

    def fill(self, writer: Connection, table: Table, rows: Sequence[Row]) -> None:
        """Adds many whole rows, in the fastest way."""
        insert_rows(writer, table, rows)

    def scrub(self, writer: Connection) -> None:
        """Clears overwritten values from the disk, as far as the database allows."""

    def close(self) -> None:
        self.readers.dispose()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with database_errors(self.name), self.readers.connect() as connection:
            yield connection


def insert_rows(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    connection.exec_driver_sql(insert_sql(table), rows)


def backend_for(url: str) -> Backend:
    if url.startswith("sqlite:///") and url.removeprefix("sqlite:///") not in ("", ":memory:"):
        from gpudeck_broker.store.sqlite import Sqlite

        return Sqlite(url.removeprefix("sqlite:///"))
    try:
        parts = make_url(url)
    except (ArgumentError, ValueError):
        parts = None
    if parts is None or parts.drivername not in ("postgresql", "postgres", "postgresql+psycopg"):
        raise GpudeckError(
            "That is not a database URL; give sqlite:///PATH or postgresql://USER@HOST/DATABASE."
        )
    try:
        from gpudeck_broker.store.postgres import Postgres
    except ImportError:
        raise GpudeckError(needs_extra("PostgreSQL", "postgres")) from None
    return Postgres(parts)
