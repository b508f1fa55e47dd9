"""The SQLite backend: a private file on a local disk, and the SQLite files inside backups.

The broker that holds the lock file beside the database is the only writer.
"""

import fcntl
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import cast

from sqlalchemy import Connection, NullPool, QueuePool, Table, create_engine, insert
from sqlalchemy.dialects import sqlite

from gpudeck.errors import GpudeckError
from gpudeck.home import on_network_file_system, private_folder, write_private
from gpudeck_broker.store import files
from gpudeck_broker.store.backends.base import Backend
from gpudeck_broker.store.errors import database_errors
from gpudeck_broker.store.mapping import ResultRow, pick_columns

_BUSY_TIMEOUT_MS = 5000
_WRITER_SETTINGS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",
    "secure_delete = ON",
    f"journal_size_limit = {64 * 2**20}",
)


class SqliteBackend(Backend):
    """A database in one local file, which only one broker can use."""

    shared = False
    dialect = sqlite.dialect()

    def __init__(self, path: str) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self.name = str(self.path)
        self._moved_marker = Path(f"{self.path}.moved")
        self._lock_fd: int | None = None
        self._unpooled = create_engine("sqlite://", creator=self._connect, poolclass=NullPool)
        self.read_pool = create_engine(
            "sqlite://", creator=self._connect, poolclass=QueuePool, max_overflow=-1
        )

    def acquire_lock(self) -> Connection | None:
        if on_network_file_system(self.path):
            raise GpudeckError(
                f"{self.path} is on a network file system, where SQLite can lose data; "
                "put it on a local disk, or use PostgreSQL."
            )
        self._check_not_moved()
        private_folder(self.path.parent)
        if not self._lock_file():
            return None
        # An existing file is never opened: closing a descriptor drops this process's SQLite locks.
        with suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        return self._unpooled.connect()

    def check_exists(self) -> None:
        self._check_not_moved()
        if not self.path.exists():
            raise GpudeckError(
                f"There is no database at {self.path}; run this on the broker's host, "
                "as its user and with its GPUDECK_HOME, --db and --data-dir."
            )

    def check_not_emptied(self) -> None:
        # The lock file tells a used database from an empty file that was made for a new broker.
        was_used = os.path.exists(f"{self.path}.lock") and self._lock_fd is None
        with suppress(OSError):
            if was_used and self.path.stat().st_size == 0:
                raise GpudeckError(
                    f"The database {self.path} has 0 bytes, although a broker has used it. Put a "
                    "backup into it with `gpudeck restore`, or delete it to start with no jobs."
                )

    def mark_moved(self, new_name: str) -> None:
        """Leave a marker file that keeps brokers from running this queue a second time."""
        write_private(self._moved_marker, f"{new_name}\n")

    def configure(self, writer: Connection) -> None:
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                os.chmod(f"{self.path}{suffix}", 0o600)
        for setting in _WRITER_SETTINGS:
            _driver_connection(writer).execute(f"PRAGMA {setting}").fetchall()

    def begin(self, writer: Connection, *, fenced: bool) -> None:
        _driver_connection(writer).execute("BEGIN IMMEDIATE")

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        with database_errors(self.name), self._unpooled.connect() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    def insert(self, table: Table) -> sqlite.Insert:
        return sqlite.insert(table)

    def bulk_insert(self, writer: Connection, table: Table, rows: Sequence[ResultRow]) -> None:
        bulk_insert(writer, table, rows)

    def purge_old_pages(self, writer: Connection) -> None:
        # Old pages linger in the write-ahead log until a checkpoint. A reader delays the
        # checkpoint, and must not stall the writer meanwhile.
        driver = _driver_connection(writer)
        driver.execute("PRAGMA busy_timeout = 50")
        try:
            driver.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        finally:
            driver.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")

    def close(self) -> None:
        super().close()
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None

    def _check_not_moved(self) -> None:
        if self._moved_marker.exists():
            raise GpudeckError(
                f"The data in {self.path} has moved to {self._moved_marker.read_text().strip()}; "
                "give that with --db, or as `db` under [broker] in config.toml. "
                f"To use the old data all the same, delete {self._moved_marker}."
            )

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw",
            uri=True,
            timeout=_BUSY_TIMEOUT_MS / 1000,
            isolation_level=None,
            check_same_thread=False,
        )

    def _lock_file(self) -> bool:
        """Take the lock file, and return False if another broker holds it."""
        if self._lock_fd is None:
            lock = os.open(f"{self.path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
                return False
            self._lock_fd = lock
        return True


def bulk_insert(connection: Connection, table: Table, rows: Sequence[ResultRow]) -> None:
    """Insert rows that were read from another database into a SQLite table."""
    compiled = insert(table).inline().compile(connection)
    parameters = pick_columns(rows, compiled.positiontup or [])
    connection.exec_driver_sql(compiled.string, list(parameters))


@contextmanager
def create_backup_file(path: Path) -> Iterator[Connection]:
    """Create a database file, and yield the one transaction that fills the file.

    No other process knows of the file yet, so it needs no locks and may be on any file system.
    """
    path.touch(mode=0o600, exist_ok=False)
    with _connect_without_locks(path, "nolock=1") as connection:
        connection.exec_driver_sql("PRAGMA journal_mode = OFF")
        connection.exec_driver_sql("PRAGMA cache_size = -32768")
        connection.exec_driver_sql("BEGIN")
        yield connection
        connection.commit()
    files.fsync(path)


def open_backup_file(path: Path) -> AbstractContextManager[Connection]:
    """Open a backup's database file, which may be on a read-only disk."""
    return _connect_without_locks(path, "mode=ro&immutable=1")


@contextmanager
def _connect_without_locks(path: Path, options: str) -> Iterator[Connection]:
    def connect() -> sqlite3.Connection:
        uri = f"{path.absolute().as_uri()}?{options}"
        return sqlite3.connect(uri, uri=True, isolation_level=None)

    engine = create_engine("sqlite://", creator=connect, poolclass=NullPool)
    with database_errors(str(path)), engine.connect() as connection:
        yield connection


def _driver_connection(connection: Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.driver_connection)
