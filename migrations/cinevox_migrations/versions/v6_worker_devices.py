"""Each worker's host and device."""

import sqlalchemy as sa
from alembic import op

revision = "6"
down_revision = "5"


def upgrade() -> None:
    op.add_column("workers", sa.Column("host", sa.String(), nullable=True))
    op.add_column("workers", sa.Column("device", sa.String(), nullable=True))
