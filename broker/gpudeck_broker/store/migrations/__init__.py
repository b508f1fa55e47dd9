"""Finds the revision of a database's schema, and upgrades the schema with Alembic."""

from pathlib import Path

from sqlalchemy import Connection, column, inspect, select, table

from gpudeck.errors import GpudeckError

REVISION = 10
"""The newest revision in `versions`. Stated here so that most starts need not import Alembic."""
VERSION_TABLE = "gpudeck_version"
FOLDER = Path(__file__).parent


def current_revision(connection: Connection, name: str) -> int:
    """Return the schema revision of the database called `name`, or 0 if the database is empty.

    Raises GpudeckError for a database that this version must not touch: another program's, or one
    that a newer gpudeck wrote.
    """
    table_names = inspect(connection).get_table_names()
    if not table_names:
        return 0
    revision = None
    if VERSION_TABLE in table_names:
        revision = connection.scalar(select(table(VERSION_TABLE, column("version_num"))))
    if revision is None:
        raise GpudeckError(
            f"The database {name} holds tables that are not gpudeck's; give an empty one."
        )
    if not revision.isdecimal() or int(revision) > REVISION:
        raise GpudeckError(
            f"The database {name} was written by a newer gpudeck and has been left as it is; "
            "upgrade gpudeck, or restore a backup made by this version."
        )
    return int(revision)


def upgrade(connection: Connection, revision: int = REVISION) -> None:
    """Apply the migrations up to `revision`, inside the caller's transaction."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
    command.upgrade(config, f"{revision:04}")
