"""The durable record: a SQL database, and folders of logs and staged files.

Everything here blocks, so call it from threads.
"""

from gpudeck_broker.store.blobs import Blobs, Upload
from gpudeck_broker.store.database import Database
from gpudeck_broker.store.errors import StoreUnavailable
from gpudeck_broker.store.filters import EventFilter, JobFilter
from gpudeck_broker.store.history import History
from gpudeck_broker.store.logs import LogFiles

__all__ = [
    "Blobs",
    "Database",
    "EventFilter",
    "History",
    "JobFilter",
    "LogFiles",
    "StoreUnavailable",
    "Upload",
]
