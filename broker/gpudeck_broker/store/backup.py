"""Backs up, restores and moves everything that a broker stores.

A backup is a folder with three parts:

    backup.json     the format's number, gpudeck's version and the time
    gpudeck.db      the database as a SQLite file, whichever backend it came from
    logs/, blobs/   the files, laid out as in the broker's data folder
"""

import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import Connection, MetaData, Table, func, select, update

from gpudeck.errors import GpudeckError
from gpudeck.home import write_private
from gpudeck.models.state import State
from gpudeck.version import __version__
from gpudeck_broker.store import files, migrations, queries, tables
from gpudeck_broker.store.backends import create_backend, sqlite
from gpudeck_broker.store.backends.base import Backend, WriteConnection
from gpudeck_broker.store.errors import database_errors, disk_errors
from gpudeck_broker.store.mapping import ResultRow

_FORMAT = 1
_METADATA_FILE = "backup.json"
_DATABASE_FILE = "gpudeck.db"
_LOGS = "logs"
_BLOBS = "blobs"
_ROWS_PER_BATCH = 2000
# Far more jobs than a broker takes between two backups.
_IDS_SKIPPED = 1_000_000

_BulkInsert = Callable[[Connection, Table, Sequence[ResultRow]], None]


@dataclass(frozen=True)
class CopyResult:
    """What a backup, restore or move copied."""

    database: str
    """The name of the database that now holds the data."""
    jobs: Counter[State]
    files: int


def back_up(db_url: str, data_dir: Path, folder: Path, *, logs: bool = True) -> CopyResult:
    """Write a backup to `folder`, which appears whole or not at all.

    This is safe while a broker runs: the database is copied as it stood at one moment.
    """
    with disk_errors(folder), closing(create_backend(db_url)) as backend:
        _check_backup_destination(folder, data_dir)
        backend.check_exists()
        files.make_folder(folder.parent)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as name:
            temp_folder = Path(name)
            with (
                backend.snapshot() as source,
                sqlite.create_backup_file(temp_folder / _DATABASE_FILE) as target,
            ):
                _copy_database(source, backend.name, target, sqlite.bulk_insert)
                jobs = queries.count_states(target)
            # The files come after the database, so that every log and blob it names is there.
            file_count = _copy_files(data_dir, temp_folder, [_LOGS, _BLOBS] if logs else [_BLOBS])
            _write_metadata(temp_folder)
            files.fsync(temp_folder)
            temp_folder.replace(folder)
        files.fsync(folder.parent)
    return CopyResult(str(folder / _DATABASE_FILE), jobs, file_count)


def restore(folder: Path, db_url: str, data_dir: Path, *, hold: bool = False) -> CopyResult:
    """Fill an unused database and a data folder from a backup, in one transaction.

    New jobs get ids well past the backup's, since users and hosts know of later ones. `hold` holds
    every live job, as any of them may have run since. For a job that has an attempt, the hold
    lasts until its agent reports that attempt; see `core/reconcile.py`.
    """
    _check_metadata(folder)
    backend = create_backend(db_url)
    path = folder / _DATABASE_FILE
    with sqlite.open_backup_file(path) as source, _empty_database(backend) as target:
        file_count = _copy_files(folder, data_dir, [_LOGS, _BLOBS])
        _copy_database(source, str(path), target, backend.bulk_insert)
        next_job_id = queries.next_ids(target)["next_job_id"] + _IDS_SKIPPED
        target.execute(update(tables.broker).values(next_job_id=next_job_id))
        if hold:
            is_live = tables.jobs.c.state.in_(queries.LIVE_STATE_VALUES)
            target.execute(update(tables.jobs).where(is_live).values(held=True))
        return CopyResult(backend.name, queries.count_states(target), file_count)


def move(db_url: str, data_dir: Path, to_url: str, to_dir: Path) -> CopyResult:
    """Copy a stopped broker's SQLite database and its files to an unused database and a folder.

    The old file stays, marked so that no broker runs its queue a second time.
    """
    old = create_backend(db_url)
    new = create_backend(to_url)
    if not isinstance(old, sqlite.SqliteBackend):
        raise GpudeckError(
            f"The data is already in {old.name}; from there, use `gpudeck backup` and `restore`."
        )
    if old.name == new.name:
        raise GpudeckError(f"The data is already in {old.name}; give another database.")
    old.check_exists()
    with exclusive_access(old):
        with old.snapshot() as source, _empty_database(new) as target:
            file_count = _copy_files(data_dir, to_dir, [_LOGS, _BLOBS])
            _copy_database(source, old.name, target, new.bulk_insert)
            jobs = queries.count_states(target)
        old.mark_moved(new.name)
    return CopyResult(new.name, jobs, file_count)


@contextmanager
def exclusive_access(backend: Backend) -> Iterator[WriteConnection]:
    """Keep brokers off a database, or raise GpudeckError if a broker is using the database."""
    with closing(WriteConnection(backend)) as writer:
        if writer.acquire_lock() is None:
            raise GpudeckError(
                f"A broker is using the database {backend.name}; stop it first (`gpudeck down` "
                "stops the local one). Jobs keep running meanwhile."
            )
        yield writer


# The backup folder


def _check_backup_destination(folder: Path, data_dir: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise GpudeckError(f"{folder} already exists; give a new folder for each backup.")
    for name in (_LOGS, _BLOBS):
        if folder.resolve().is_relative_to(data_dir.resolve() / name):
            raise GpudeckError(
                f"{folder} is inside the data that is being backed up; give another folder."
            )


def _write_metadata(folder: Path) -> None:
    metadata = {"format": _FORMAT, "version": __version__, "at": datetime.now(UTC).isoformat()}
    write_private(folder / _METADATA_FILE, json.dumps(metadata))


def _check_metadata(folder: Path) -> None:
    """Raise GpudeckError unless `folder` is a backup in a format that this version reads."""
    try:
        is_newer = json.loads((folder / _METADATA_FILE).read_bytes())["format"] > _FORMAT
    except PermissionError:
        raise GpudeckError(f"Cannot read {folder}; run this as the user who made it.") from None
    except (OSError, ValueError, KeyError, TypeError):
        raise GpudeckError(
            f"{folder} is not a backup; give a folder that `gpudeck backup` made."
        ) from None
    if is_newer:
        raise GpudeckError(f"{folder} was made by a newer gpudeck; upgrade to restore it.")


# Copying the database


def _copy_database(
    source: Connection, source_name: str, target: Connection, bulk_insert: _BulkInsert
) -> None:
    """Create the source's schema in a database without tables, and copy every row.

    The source may be older than `tables`, so its tables are found by reflection. The copy keeps the
    source's revision, and the next broker to lead upgrades the copy.
    """
    with database_errors(source_name):
        revision = migrations.current_revision(source, source_name)
        schema = _reflect(source)
    if not revision:
        raise GpudeckError(f"The database {source_name} is empty; no broker has used it.")
    migrations.upgrade(target, revision)
    for table in schema.sorted_tables:
        target.execute(table.delete())  # the migrations insert rows of their own
        for rows in _read_batches(source, source_name, table):
            bulk_insert(target, table, rows)


def _read_batches(source: Connection, name: str, table: Table) -> Iterator[Sequence[ResultRow]]:
    query = select(table).execution_options(yield_per=_ROWS_PER_BATCH)
    with database_errors(name):
        yield from source.execute(query).partitions()


@contextmanager
def _empty_database(backend: Backend) -> Iterator[Connection]:
    """Yield one transaction on a database without tables.

    The tables of a broker that was started but never used are dropped. A database that holds jobs
    or tokens is refused.
    """
    with exclusive_access(backend) as writer, writer.transaction(fenced=False) as connection:
        schema = _reflect(connection)
        if schema.tables and _holds_jobs_or_tokens(connection):
            raise GpudeckError(
                f"The database {backend.name} already holds jobs or tokens and has been left as "
                "it is; give an empty one, or move this one out of the way."
            )
        schema.drop_all(connection)
        yield connection


def _holds_jobs_or_tokens(connection: Connection) -> bool:
    return any(
        connection.scalar(select(func.count()).select_from(table))
        for table in (tables.jobs, tables.pruned_jobs, tables.tokens)
    )


def _reflect(connection: Connection) -> MetaData:
    schema = MetaData()
    schema.reflect(connection)
    return schema


# Copying the files


def _copy_files(source: Path, target: Path, folder_names: list[str]) -> int:
    """Copy the named folders of logs or blobs, without uploads in progress; count the files."""
    count = 0
    for name in folder_names:
        for subfolder in _list_folder(source / name):
            if subfolder.is_dir() and subfolder.name != files.INCOMING:
                count += _copy_folder(subfolder, target / name / subfolder.name)
    return count


def _copy_folder(source: Path, target: Path) -> int:
    paths = _list_folder(source)
    with disk_errors(target):
        files.make_folder(target)
        for path in paths:
            with suppress(FileNotFoundError):  # retention has just deleted the file
                _copy_file(path, target / path.name)
        files.fsync(target)
    return len(paths)


def _copy_file(source: Path, target: Path) -> None:
    """Copy a file, unless the target is already at least as long.

    A log only grows and a blob never changes, so the longer of two copies is the better one.
    """
    if target.exists() and target.stat().st_size >= source.stat().st_size:
        return
    with source.open("rb") as old, open(files.open_private(target, os.O_WRONLY), "wb") as new:
        shutil.copyfileobj(old, new, 2**20)
        new.flush()
        os.fsync(new.fileno())


def _list_folder(folder: Path) -> list[Path]:
    """Return a folder's entries, or none if the folder does not exist."""
    with disk_errors(folder), suppress(FileNotFoundError):
        return list(folder.iterdir())
    return []
