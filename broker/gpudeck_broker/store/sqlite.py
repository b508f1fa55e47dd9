"""SQLite: a private file on a local disk, with a lock file beside it."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import cast

from sqlalchemy import Connection, NullPool, QueuePool, create_engine

from gpudeck.errors import GpudeckError
from gpudeck.home import on_network_file_system, private_folder, write_private
from gpudeck_broker.store import files
from gpudeck_broker.store.backend import Backend
from gpudeck_broker.store.errors import database_errors

_BUSY_MS = 5000
_WRITER_SETTINGS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",
    "secure_delete = ON",
    "cache_size = -32768",
    f"journal_size_limit = {64 * 2**20}",
)


class Sqlite(Backend):
    shared = False

    def __init__(self, path: str) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self.name = str(self.path)
        self._moved = Path(f"{self.path}.moved")
        self._lock: int | None = None
        self._writers = create_engine("sqlite://", creator=self._connect, poolclass=NullPool)
        self.readers = create_engine(
            "sqlite://", creator=self._connect, poolclass=QueuePool, max_overflow=-1
        )

    def claim(self) -> Connection | None:
        if on_network_file_system(self.path):
            raise GpudeckError(
                f"{self.path} is on a network file system, where SQLite can lose data; "
                "put it on a local disk, or use PostgreSQL."
            )
        self._check_not_moved()
        private_folder(self.path.parent)
        if not self._take_lock():
            return None
        # Never opened if it exists: closing a descriptor drops this process's SQLite locks.
        with suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        return self._writers.connect()

    def check_exists(self) -> None:
        self._check_not_moved()
        if not self.path.exists():
            raise GpudeckError(
                f"There is no database at {self.path}; run this on the broker's host, "
                "as its user and with its GPUDECK_HOME, --db and --data-dir."
            )

    def mark_moved(self, to: str) -> None:
        write_private(self._moved, f"{to}\n")

    def configure(self, writer: Connection) -> None:
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                os.chmod(f"{self.path}{suffix}", 0o600)
        for setting in _WRITER_SETTINGS:
            _driver(writer).execute(f"PRAGMA {setting}").fetchall()

    def begin(self, writer: Connection, *, fenced: bool) -> None:
        _driver(writer).execute("BEGIN IMMEDIATE")

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        with database_errors(self.name), self._writers.connect() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    def scrub(self, writer: Connection) -> None:
        # Old pages linger in the write-ahead log. A reader puts this off; it must not stall us.
        driver = _driver(writer)
        driver.execute("PRAGMA busy_timeout = 50")
        try:
            driver.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        finally:
            driver.execute(f"PRAGMA busy_timeout = {_BUSY_MS}")

    def close(self) -> None:
        super().close()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _check_not_moved(self) -> None:
        if self._moved.exists():
            raise GpudeckError(
                f"The data in {self.path} has moved to {self._moved.read_text().strip()}; "
                "give that with --db, or as `db` under [broker] in config.toml. "
                f"To use the old data all the same, delete {self._moved}."
            )

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw",
            uri=True,
            timeout=_BUSY_MS / 1000,
            isolation_level=None,
            check_same_thread=False,
        )

    def _take_lock(self) -> bool:
        if self._lock is None:
            lock = os.open(f"{self.path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
                return False
            self._lock = lock
        return True


@contextmanager
def new_file(path: Path) -> Iterator[Connection]:
    """A database that nobody else knows of yet, so it may lie on any file system."""
    path.touch(mode=0o600, exist_ok=False)
    with _unlocked(path, "nolock=1") as connection:
        connection.exec_driver_sql("PRAGMA journal_mode = OFF")
        connection.exec_driver_sql("PRAGMA cache_size = -32768")
        connection.exec_driver_sql("BEGIN")
        yield connection
        connection.commit()
    files.sync(path)


def sealed_file(path: Path) -> AbstractContextManager[Connection]:
    """What `new_file` made, which may now lie on a disk that cannot be written."""
    return _unlocked(path, "mode=ro&immutable=1")


@contextmanager
def _unlocked(path: Path, options: str) -> Iterator[Connection]:
    def connect() -> sqlite3.Connection:
        uri = f"{path.absolute().as_uri()}?{options}"
        return sqlite3.connect(uri, uri=True, isolation_level=None)

    engine = create_engine("sqlite://", creator=connect, poolclass=NullPool)
    with database_errors(str(path)), engine.connect() as connection:
        yield connection


def _driver(connection: Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.driver_connection)
