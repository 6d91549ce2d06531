"""Uploaded features, and the shared clips of stimuli that have no video file."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("videos", sa.Column("shared_clips", sa.JSON(), nullable=True))
    op.create_table(
        "feature_uploads",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("created_at", sa.Double(), nullable=False, index=True),
        sa.Column("key", sa.String(), nullable=False, unique=True),
        sa.Column("request_key", sa.String(), nullable=True, index=True),
        sa.Column("arrays", sa.JSON(), nullable=False),
        sa.Column("name", sa.String(), nullable=False, index=True),
        sa.Column("video", sa.String(), nullable=False, index=True),
        sa.Column("is_current", sa.Boolean(), nullable=False),
        sa.Column("filename", sa.String(), nullable=False),
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("source_rate", sa.Double(), nullable=True),
        sa.Column("layout", sa.JSON(), nullable=False),
        sa.Column("notes", sa.JSON(), nullable=False),
    )
