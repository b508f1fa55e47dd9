"""Which revision of the schema a database has, and bringing it up to ours."""

from pathlib import Path

from sqlalchemy import Connection, inspect

from gpudeck.errors import GpudeckError

REVISION = 1
"""The last in migrations/versions. Known here, so that most starts need not import Alembic."""
VERSION_TABLE = "gpudeck_version"
MIGRATIONS = Path(__file__).with_name("migrations")


def revision_of(connection: Connection, name: str) -> int:
    """0 for an empty database. Refuses one that this version must not touch."""
    found = inspect(connection).get_table_names()
    if not found:
        return 0
    revision = None
    if VERSION_TABLE in found:
        revision = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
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
    """Runs inside the caller's transaction."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, f"{revision:04}")
