"""Backing up, restoring and moving all that a broker keeps.

A backup is a folder: `backup.json`, the record as a SQLite file whichever database it came from,
and the logs and staged files as they lie in the data folder.
"""

import json
import os
import shutil
import tempfile
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import Connection, update

from gpudeck.errors import GpudeckError
from gpudeck.home import write_private
from gpudeck.models.state import State
from gpudeck.version import __version__
from gpudeck_broker.store import files, queries, sqlite, tables
from gpudeck_broker.store.backend import backend_for, insert_rows
from gpudeck_broker.store.blobs import INCOMING
from gpudeck_broker.store.copying import Source, exclusively, vacant
from gpudeck_broker.store.errors import disk_errors

FORMAT = 1
LOGS, BLOBS = "logs", "blobs"

_LABEL, _RECORD = "backup.json", "gpudeck.db"


@dataclass(frozen=True)
class Copied:
    database: str
    """Where the record now is."""
    jobs: Counter[State]
    files: int


def back_up(db_url: str, data_dir: Path, folder: Path, *, logs: bool = True) -> Copied:
    """Safe beside a running broker. The folder appears whole or not at all."""
    with disk_errors(folder), closing(backend_for(db_url)) as backend:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise GpudeckError(f"{folder} already exists; give a new folder for each backup.")
        if any(folder.resolve().is_relative_to(data_dir.resolve() / f) for f in (LOGS, BLOBS)):
            raise GpudeckError(f"{folder} lies in what is to be backed up; give another folder.")
        backend.check_exists()
        files.make_folder(folder.parent)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as name:
            draft = Path(name)
            with backend.snapshot() as source, sqlite.new_file(draft / _RECORD) as target:
                Source(source, backend.name).copy_to(target, insert_rows)
                jobs = queries.count_states(target)
            # After the record, so that every log and blob that it names is there.
            count = _copy_files(data_dir, draft, [LOGS, BLOBS] if logs else [BLOBS])
            label = {"format": FORMAT, "version": __version__, "at": datetime.now(UTC).isoformat()}
            write_private(draft / _LABEL, json.dumps(label))
            files.sync(draft)
            draft.replace(folder)
        files.sync(folder.parent)
    return Copied(str(folder / _RECORD), jobs, count)


def restore(folder: Path, db_url: str, data_dir: Path, *, hold: bool = False) -> Copied:
    _check_label(folder)
    backend = backend_for(db_url)
    with sqlite.sealed_file(folder / _RECORD) as source, vacant(backend) as target:
        count = _copy_files(folder, data_dir, [LOGS, BLOBS])
        Source(source, str(folder / _RECORD)).copy_to(target, backend.fill)
        if hold:
            _hold_queue(target)
        return Copied(backend.name, queries.count_states(target), count)


def move(db_url: str, data_dir: Path, to_url: str, to_dir: Path) -> Copied:
    """The old file stays, marked so that no broker runs its queue a second time."""
    old, new = backend_for(db_url), backend_for(to_url)
    if not isinstance(old, sqlite.Sqlite):
        raise GpudeckError(
            f"The data is already in {old.name}; from there, use `gpudeck backup` and `restore`."
        )
    if old.name == new.name:
        raise GpudeckError(f"The data is already in {old.name}; give another database.")
    old.check_exists()
    with exclusively(old):
        with old.snapshot() as source, vacant(new) as target:
            count = _copy_files(data_dir, to_dir, [LOGS, BLOBS])
            Source(source, old.name).copy_to(target, new.fill)
            jobs = queries.count_states(target)
        old.mark_moved(new.name)
    return Copied(new.name, jobs, count)


def _hold_queue(connection: Connection) -> None:
    connection.execute(update(tables.jobs).filter_by(state=State.QUEUED.value).values(held=True))


def _check_label(folder: Path) -> None:
    try:
        is_newer = json.loads((folder / _LABEL).read_bytes())["format"] > FORMAT
    except PermissionError:
        raise GpudeckError(f"Cannot read {folder}; run this as the user who made it.") from None
    except (OSError, ValueError, KeyError, TypeError):
        raise GpudeckError(
            f"{folder} is not a backup; give a folder that `gpudeck backup` made."
        ) from None
    if is_newer:
        raise GpudeckError(f"{folder} was made by a newer gpudeck; upgrade to restore it.")


def _copy_files(source: Path, target: Path, kinds: list[str]) -> int:
    count = 0
    for kind in kinds:
        for folder in _entries(source / kind):
            if folder.is_dir() and folder.name != INCOMING:
                count += _copy_folder(folder, target / kind / folder.name)
    return count


def _copy_folder(source: Path, target: Path) -> int:
    paths = _entries(source)
    with disk_errors(target):
        files.make_folder(target)
        for path in paths:
            with suppress(FileNotFoundError):  # retention has just removed it
                _copy_file(path, target / path.name)
        files.sync(target)
    return len(paths)


def _copy_file(source: Path, target: Path) -> None:
    """A log only grows and a blob never changes, so the longer of two copies is the better."""
    if target.exists() and target.stat().st_size >= source.stat().st_size:
        return
    with source.open("rb") as old, open(files.open_private(target, os.O_WRONLY), "wb") as new:
        shutil.copyfileobj(old, new, 2**20)
        new.flush()
        os.fsync(new.fileno())


def _entries(folder: Path) -> list[Path]:
    with disk_errors(folder), suppress(FileNotFoundError):
        return list(folder.iterdir())
    return []
