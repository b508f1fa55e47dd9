"""Alembic's entry point, run by `migrations.upgrade`, which supplies the connection."""

from alembic import context

from gpudeck_broker.store.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
