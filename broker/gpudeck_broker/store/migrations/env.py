"""Alembic runs this file for `schema.upgrade`, which brings the connection."""

from alembic import context

from gpudeck_broker.store.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
