"""Failures of the database and the disk, as messages that quote no password or user's text."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy.exc import SQLAlchemyError, StatementError

from gpudeck.errors import GpudeckError

_DISK_FULL = "its disk is full; free some space there"
_CONNECTION_LOST = "the connection to it was lost; check that it is running"
_SESSION_TIMED_OUT = (
    "it disconnected this broker for not responding, so another broker may have taken over"
)
_CAUSE_BY_SQLSTATE = {
    "25006": "it is read-only; point the broker at the primary server",
    "25P03": _SESSION_TIMED_OUT,
    "42501": "this user lacks a privilege; make it the owner of the database",
    "53100": _DISK_FULL,
    "55P03": "another session holds a lock for too long; end that session",
    "57014": "a statement took too long; check the load on its server",
    "57P01": _CONNECTION_LOST,
    "57P05": _SESSION_TIMED_OUT,
}


class StoreUnavailable(GpudeckError):
    """The database or the disk failed. Trying again may work."""


@contextmanager
def database_errors(name: str) -> Iterator[None]:
    """Turn any failure of the named database into StoreUnavailable."""
    try:
        yield
    except (SQLAlchemyError, sqlite3.Error, OSError) as error:
        # Not chained: a driver's error may quote the values of a row.
        raise StoreUnavailable(f"Cannot use the database {name}: {_describe(error)}.") from None


@contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    """Turn any failure to read or write under `folder` into StoreUnavailable."""
    try:
        yield
    except OSError as error:
        raise StoreUnavailable(f"Cannot use the folder {folder}: {_describe(error)}.") from None


def _describe(error: BaseException) -> str:
    """Return the cause of a failure, and the fix if one is known, as the end of a sentence."""
    if isinstance(error, StatementError) and error.orig is not None:
        error = error.orig
    if isinstance(error, OSError):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return _DISK_FULL if full else (error.strerror or str(error)).lower()
    if isinstance(error, sqlite3.Error):
        full = getattr(error, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")
        return _DISK_FULL if full else str(error)
    code = getattr(error, "sqlstate", None)
    if code:
        return _CAUSE_BY_SQLSTATE.get(code, f"it answered {type(error).__name__} (SQLSTATE {code})")
    # Any other error came before a statement was sent: libpq says why there is no connection.
    first_line = str(error).partition("\n")[0]
    reason = first_line.rpartition("failed: ")[2]
    return reason.removeprefix("FATAL:").strip(" .") or _CONNECTION_LOST
