"""PostgreSQL: several brokers, of which the one that holds an advisory lock leads.

The lock belongs to the session that writes, so to lose one is to lose the other. A leader is never
silent for long, and a standby ends the session of one that is. A number that each new leader
raises is checked by every transaction, in case a proxy parts a lock from its session.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import psycopg
from sqlalchemy import URL, Connection, NullPool, Table, create_engine, text
from sqlalchemy.exc import DBAPIError

from gpudeck.errors import GpudeckError
from gpudeck_broker.store.backend import Backend
from gpudeck_broker.store.errors import StoreUnavailable, database_errors
from gpudeck_broker.store.text import Row

LOCK = 0x6770756B

_LEADER = "gpudeck leader"
_DEFAULTS = {
    "application_name": "gpudeck",
    "client_encoding": "utf8",
    "connect_timeout": "3",
    # Without these, a server that vanishes from the network holds a statement for many minutes.
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
    "tcp_user_timeout": "5000",
}
# Set only where the server knows the name.
_WRITER_SETTINGS = {
    "lock_timeout": "5s",
    "statement_timeout": "0",
    # For a standby under another user, which may not end this session.
    "idle_session_timeout": "60s",
    "idle_in_transaction_session_timeout": "60s",
    # A plan is kept, and one made for an empty table would read all of a full one.
    "enable_seqscan": "off",
    "jit": "off",
}
_SET = text("SELECT set_config(name, :value, false) FROM pg_settings WHERE name = :name")
_BE_DURABLE = text(
    "SELECT set_config('synchronous_commit', 'on', false) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)
# The server's own time-outs miss a client that froze in the middle of a batch.
_END_SILENT_HOLDER = text(f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND classid = 0 AND objid = {LOCK} AND objsubid = 1
      AND datname = current_database() AND usename = session_user AND wait_event_type = 'Client'
      AND clock_timestamp() - state_change >
          CASE application_name WHEN '{_LEADER}' THEN interval '3 s' ELSE interval '60 s' END
""")


class Postgres(Backend):
    shared = True

    def __init__(self, url: URL) -> None:
        self.name = URL.create(
            "postgresql", url.username, None, url.host, url.port, url.database
        ).render_as_string()
        url = url.set(drivername="postgresql+psycopg", query=_DEFAULTS | dict(url.query))
        self._epoch: int | None = None
        self._writers = create_engine(url, poolclass=NullPool, use_native_hstore=False)
        self.readers = create_engine(
            url,
            isolation_level="AUTOCOMMIT",
            pool_pre_ping=True,
            use_native_hstore=False,
            connect_args={"prepare_threshold": None},
        )

    def claim(self) -> Connection | None:
        with ExitStack() as unless_claimed:
            connection = unless_claimed.enter_context(self._writers.connect())
            with connection.begin():
                self._check_server(connection)
                if connection.scalar(_END_SILENT_HOLDER):
                    time.sleep(0.05)  # it needs a moment to let go
                if not connection.scalar(text(f"SELECT pg_try_advisory_lock({LOCK})")):
                    return None
            unless_claimed.pop_all()
        return connection

    def configure(self, writer: Connection) -> None:
        with writer.begin():
            for name, value in _WRITER_SETTINGS.items():
                writer.execute(_SET, {"name": name, "value": value})
            writer.execute(_BE_DURABLE)

    def take_over(self, writer: Connection) -> None:
        with writer.begin():
            self._epoch = writer.scalar(text("UPDATE broker SET epoch = epoch + 1 RETURNING epoch"))
            writer.execute(_SET, {"name": "application_name", "value": _LEADER})

    def begin(self, writer: Connection, *, fenced: bool) -> None:
        # The row's lock makes a new leader wait for this transaction, and so load what it wrote.
        if fenced and writer.scalar(text("SELECT epoch FROM broker FOR SHARE")) != self._epoch:
            raise StoreUnavailable(f"Another broker has taken over the database {self.name}.")

    def run(self, writer: Connection, sql: str, rows: Sequence[Row]) -> None:
        writer.exec_driver_sql(sql.replace("?", "%s"), rows)

    def fill(self, writer: Connection, table: Table, rows: Sequence[Row]) -> None:
        driver = cast(psycopg.Connection[Any], writer.connection.driver_connection)
        statement = f"COPY {table.name} ({', '.join(table.c.keys())}) FROM STDIN"
        try:
            with driver.cursor() as cursor, cursor.copy(statement.encode()) as copy:
                for row in rows:
                    copy.write_row(row)
        except psycopg.Error as error:
            raise DBAPIError(None, None, error) from None

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        with database_errors(self.name), self._writers.connect() as connection:
            yield connection.execution_options(
                isolation_level="REPEATABLE READ", postgresql_readonly=True
            )

    def _check_server(self, connection: Connection) -> None:
        query = text("SELECT pg_is_in_recovery(), current_setting('server_encoding')")
        is_replica, encoding = connection.execute(query).one()
        if is_replica:
            raise StoreUnavailable(
                f"The database {self.name} is a read-only replica; give the primary server."
            )
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise GpudeckError(
                f"The database {self.name} stores text as {encoding}, which cannot hold every "
                "command; make one with: createdb -E UTF8 -T template0 NAME"
            )
