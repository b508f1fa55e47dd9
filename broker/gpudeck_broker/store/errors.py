"""Failures of the database and the disk, as sentences that hold no password and no user's text."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy.exc import SQLAlchemyError, StatementError

from gpudeck.errors import GpudeckError

_FULL = "its disk is full; free some space there"
_LOST = "the connection to it was lost; check that it is running"
_SILENT_TOO_LONG = "it dropped this broker for being silent, so another may have taken over"
_BY_SQLSTATE = {
    "25006": "it is read-only; point the broker at the primary server",
    "25P03": _SILENT_TOO_LONG,
    "42501": "this user lacks a privilege; make it the owner of the database",
    "53100": _FULL,
    "55P03": "another session holds a lock for too long; end that session",
    "57014": "a statement took too long; check the load on its server",
    "57P01": _LOST,
    "57P05": _SILENT_TOO_LONG,
}


class StoreUnavailable(GpudeckError):
    """The database or the disk failed. Trying again may work."""


@contextmanager
def database_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (SQLAlchemyError, sqlite3.Error, OSError) as error:
        # Not chained: a driver's error may quote the values of a row.
        raise StoreUnavailable(f"Cannot use the database {name}: {_cause(error)}.") from None


@contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreUnavailable(f"Cannot use the folder {folder}: {_cause(error)}.") from None


def _cause(error: BaseException) -> str:
    if isinstance(error, StatementError) and error.orig is not None:
        error = error.orig
    if isinstance(error, OSError):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return _FULL if full else (error.strerror or str(error)).lower()
    if isinstance(error, sqlite3.Error):
        full = getattr(error, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")
        return _FULL if full else str(error)
    if code := getattr(error, "sqlstate", None):
        return _BY_SQLSTATE.get(code, f"it answered {type(error).__name__} (SQLSTATE {code})")
    # What is left never got to a statement: libpq says why there is no connection.
    reason = str(error).partition("\n")[0].rpartition("failed: ")[2]
    return reason.removeprefix("FATAL:").strip(" .") or _LOST
