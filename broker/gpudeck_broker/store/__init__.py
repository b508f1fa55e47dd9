"""The broker's durable storage: a SQL database, and folders of logs and staged files.

Start with `repository.Database`, which loads the broker's state and commits its changes. Every
call in this package blocks, so the service makes them from threads.

    tables       the schema, as SQLModel tables
    mapping      the core's objects as rows, and back
    statements   the statements that store one transaction's changes
    environments the bases that jobs' environments share, and their erasure
    queries      the filters and query helpers that several modules share
    history      reads of past jobs, attempts, events and usage
    bookings     bookings and maintenance, and the hours that were booked
    outside_use  the totals of the use of cards outside the queue
    retention    erasing and deleting old data
    backends/    what differs between SQLite and PostgreSQL, and which broker may write
    migrations/  the Alembic revisions
    files        logs and staged files; `staging_space` limits the size of the latter
    backup       backup, restore, and the move from SQLite to PostgreSQL
"""

from gpudeck_broker.store.errors import StoreUnavailable
from gpudeck_broker.store.files import BlobStore, LogFiles, Upload
from gpudeck_broker.store.history import HistoryReader
from gpudeck_broker.store.outside_use import OutsideUse
from gpudeck_broker.store.queries import EventFilter, JobFilter
from gpudeck_broker.store.repository import Database

__all__ = [
    "BlobStore",
    "Database",
    "EventFilter",
    "HistoryReader",
    "JobFilter",
    "LogFiles",
    "OutsideUse",
    "StoreUnavailable",
    "Upload",
]
