"""Copying a whole database to another, of either kind, as it stood at one moment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from sqlalchemy import Connection, MetaData, Table, func, select

from gpudeck.errors import GpudeckError
from gpudeck_broker.store import schema, tables
from gpudeck_broker.store.backend import Backend
from gpudeck_broker.store.errors import database_errors
from gpudeck_broker.store.text import Row
from gpudeck_broker.store.writer import Writer

Fill = Callable[[Connection, Table, Sequence[Row]], None]

_ROWS_AT_ONCE = 2000


@dataclass(frozen=True)
class Source:
    connection: Connection
    name: str

    def copy_to(self, target: Connection, fill: Fill) -> None:
        """The copy keeps the source's revision; the next broker to lead upgrades it."""
        with database_errors(self.name):
            revision = schema.revision_of(self.connection, self.name)
            found = _reflect(self.connection)
        if not revision:
            raise GpudeckError(f"The database {self.name} is empty; no broker has used it.")
        schema.upgrade(target, revision)
        for table in found.sorted_tables:
            target.execute(table.delete())
            for rows in self._read(table):
                fill(target, table, rows)

    def _read(self, table: Table) -> Iterator[list[Row]]:
        query = select(table).execution_options(yield_per=_ROWS_AT_ONCE)
        with database_errors(self.name):
            for rows in self.connection.execute(query).partitions():
                yield list(map(tuple, rows))


@contextmanager
def exclusively(backend: Backend) -> Iterator[Writer]:
    """Keeps brokers off the database."""
    with closing(Writer(backend)) as writer:
        if writer.claim() is None:
            raise GpudeckError(
                f"A broker is using the database {backend.name}; stop it first "
                "(`gpudeck down` stops the local one). Running jobs go on meanwhile."
            )
        yield writer


@contextmanager
def vacant(backend: Backend) -> Iterator[Connection]:
    """One transaction on a database without tables. Those of a broker never used are dropped."""
    with exclusively(backend) as writer, writer.transaction(fenced=False) as connection:
        found = _reflect(connection)
        precious = (tables.jobs, tables.pruned_jobs, tables.tokens)
        if found.tables and any(count(connection, table) for table in precious):
            raise GpudeckError(
                f"The database {backend.name} already holds jobs or tokens and has been left as "
                "it is; give an empty one, or move this one out of the way."
            )
        found.drop_all(connection)
        yield connection


def count(connection: Connection, table: Table) -> int:
    return connection.scalar(select(func.count()).select_from(table)) or 0


def _reflect(connection: Connection) -> MetaData:
    found = MetaData()
    found.reflect(connection)
    return found
