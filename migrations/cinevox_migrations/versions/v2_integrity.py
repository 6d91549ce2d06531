"""Object checksums, upload identity, additional video names, and a limit on I/O retries."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("blobs", sa.Column("checksums", sa.LargeBinary(), nullable=True))
    op.add_column("jobs", sa.Column("io_errors", sa.Integer(), nullable=False, server_default="0"))
    reader_version = sa.Column("reader_version", sa.Integer(), nullable=False, server_default="1")
    op.add_column("recordings", reader_version)
    for table in ("recordings", "atlases"):
        op.add_column(table, sa.Column("request_key", sa.String(), nullable=True, index=True))
    video_key = sa.ForeignKey("videos.id", ondelete="CASCADE")
    op.create_table(
        "video_aliases",
        sa.Column("name", sa.String(), primary_key=True),
        sa.Column("video", sa.String(), video_key, primary_key=True, index=True),
    )
