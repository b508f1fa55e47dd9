"""The database backends, and the choice between them by URL."""

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from gpudeck.errors import GpudeckError, needs_extra
from gpudeck_broker.store.backends.base import Backend
from gpudeck_broker.store.backends.sqlite import SqliteBackend

_SQLITE_PREFIX = "sqlite:///"
_POSTGRES_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")


def create_backend(url: str) -> Backend:
    """Return the backend for a database URL, without connecting yet."""
    path = url.removeprefix(_SQLITE_PREFIX)
    if url.startswith(_SQLITE_PREFIX) and path not in ("", ":memory:"):
        return SqliteBackend(path)
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        parsed = None
    if parsed is None or parsed.drivername not in _POSTGRES_SCHEMES:
        raise GpudeckError(
            "That is not a database URL; give sqlite:///PATH or postgresql://USER@HOST/DATABASE."
        )
    try:
        # Imported late, because its driver is an optional extra.
        from gpudeck_broker.store.backends.postgres import PostgresBackend
    except ImportError:
        raise GpudeckError(needs_extra("PostgreSQL", "postgres")) from None
    return PostgresBackend(parsed)
