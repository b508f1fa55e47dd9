"""Lets specs share a base environment. An existing spec has no base, and keeps its whole one."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    big = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "base_environments",
        sa.Column("id", big, primary_key=True, autoincrement=False),
        sa.Column("owner", sa.String(), nullable=False),
        sa.Column("variables", sa.String(), nullable=False),
    )
    op.create_index("base_environments_by_owner", "base_environments", ["owner", "id"])
    op.add_column("specs", sa.Column("base_environment", big))
    has_value = sa.text("base_environment IS NOT NULL")
    op.create_index(
        "specs_by_base_environment",
        "specs",
        ["base_environment", "env_erased"],
        sqlite_where=has_value,
        postgresql_where=has_value,
    )
