"""The names that users give to jobs, results and uploads, and round-robin scheduling."""

import sqlalchemy as sa
from alembic import op

revision = "7"
down_revision = "6"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("name", sa.String(), nullable=True))
    op.add_column("jobs", sa.Column("route", sa.String(), nullable=True))
    op.add_column("jobs", sa.Column("request_body", sa.JSON(), nullable=True))
    op.add_column("recordings", sa.Column("mask_name", sa.String(), nullable=True))
    op.add_column("results", sa.Column("name", sa.String(), nullable=True))
    op.add_column("results", sa.Column("naming", sa.JSON(), nullable=True))
    for table in ("videos", "recordings", "atlases"):
        op.add_column(table, sa.Column("custom_name", sa.String(), nullable=True))
    op.add_column("jobs", sa.Column("api_key_id", sa.String(), nullable=False, server_default=""))
    op.add_column("jobs", sa.Column("claimed_at", sa.Double(), nullable=True))
    op.create_index("ix_jobs_schedule", "jobs", ["state", "urgent", "api_key_id", "created_at"])
    op.create_index("ix_jobs_claims", "jobs", ["api_key_id", "claimed_at"])
