"""Fingerprints of videos. Those of stored videos are computed on first use."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    video_key = sa.ForeignKey("videos.id", ondelete="CASCADE")
    op.create_table(
        "video_fingerprints",
        sa.Column("video", sa.String(), video_key, primary_key=True),
        sa.Column("content", sa.LargeBinary(), nullable=False),
    )
