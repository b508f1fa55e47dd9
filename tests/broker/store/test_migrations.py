from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

from gpudeck.errors import GpudeckError
from gpudeck_broker.store import StoreUnavailable, migrations, tables
from gpudeck_broker.store.backends import create_backend
from gpudeck_broker.store.backup import exclusive_access
from tests.support.records import adding, job


def run(url, sql):
    with (
        exclusive_access(create_backend(url)) as writer,
        writer.transaction(fenced=False) as connection,
    ):
        connection.exec_driver_sql(sql)


def indexes(connection):
    """Return each index with its WHERE condition, which Alembic does not compare."""
    return {
        index["name"]: {key: str(value) for key, value in index["dialect_options"].items()}
        for found in inspect(connection).get_multi_indexes().values()
        for index in found
    }


def test_the_known_revision_is_the_last_migration():
    assert ScriptDirectory(str(migrations.FOLDER)).get_heads() == [f"{migrations.REVISION:04}"]


def test_the_migrations_give_the_schema_of_the_models(db, url):
    db.close()
    options = {"version_table": migrations.VERSION_TABLE, "compare_server_default": True}
    with (
        exclusive_access(create_backend(url)) as writer,
        writer.transaction(fenced=False) as connection,
    ):
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, tables.METADATA) == []
        migrated = indexes(connection)
        tables.METADATA.drop_all(connection)
        tables.METADATA.create_all(connection)
        assert migrated == indexes(connection) != {}


def test_a_newer_database_is_refused_untouched(db, url, connect):
    def contents():
        with closing(create_backend(url)) as backend, backend.snapshot() as connection:
            return [connection.execute(t.select()).all() for t in tables.METADATA.sorted_tables]

    db.commit(adding(job(1)))
    db.close()
    run(url, f"UPDATE {migrations.VERSION_TABLE} SET version_num = '9999'")
    before = contents()
    with pytest.raises(GpudeckError, match="written by a newer gpudeck") as refusal:
        connect(url)
    assert not isinstance(refusal.value, StoreUnavailable)
    assert contents() == before


def test_another_programs_database_is_refused(url, connect):
    run(url, "CREATE TABLE jobs (title TEXT)")
    with pytest.raises(GpudeckError, match="not gpudeck's"):
        connect(url)
