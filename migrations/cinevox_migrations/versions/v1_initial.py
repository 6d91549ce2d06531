"""The initial schema. Constraints and indexes are named by the convention of `Base.metadata`."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, Integer, String

revision = "1"
down_revision = None


def upgrade() -> None:
    _create_resource_table(
        "api_keys",
        _define_columns(String, "name", "role"),
        _define_columns(String, "sha256", "cookie_sha256", unique=True),
        _define_columns(Double, "revoked_at", nullable=True),
    )
    _create_resource_table(
        "atlases",
        _define_columns(String, "key", unique=True),
        _define_columns(String, "name", "sha256"),
        _define_columns(JSON, "regions", "space", "arrays"),
    )
    op.create_table(
        "blobs",
        Column("key", String, primary_key=True),
        Column("owner", String, nullable=False, index=True),
        Column("size", BigInteger, nullable=False),
    )
    op.create_table("identity", Column("id", String, primary_key=True))
    expires_at = Column("expires_at", Double, nullable=False)
    op.create_table("sign_in_tokens", Column("sha256", String, primary_key=True), expires_at)
    _create_resource_table(
        "recordings",
        _define_columns(String, "key", unique=True),
        _define_columns(String, "name"),
        _define_columns(String, "sha256", index=True),
        _define_columns(String, "variable", nullable=True),
        _define_columns(String, "subject"),
        _define_columns(Double, "tr"),
        _define_columns(Integer, "skip"),
        _define_columns(Double, "start_time"),
        _define_columns(JSON, "sources", "given"),
        _define_columns(Integer, "volumes", "voxels"),
        _define_columns(JSON, "events", "space", "arrays", "notes"),
    )
    _create_resource_table(
        "results",
        _define_columns(String, "kind", index=True),
        _define_columns(String, "title"),
        _define_columns(String, "digest", nullable=True, index=True),
        _define_columns(JSON, "summary", "arrays", "regions", "notes", "provenance", "details"),
    )
    op.create_table(
        "uses",
        Column("dependant", String, primary_key=True),
        Column("used", String, primary_key=True, index=True),
    )
    _create_resource_table(
        "videos",
        _define_columns(String, "name"),
        _define_columns(String, "sha256", unique=True),
        _define_columns(Double, "duration"),
        _define_columns(Integer, "width", "height"),
        _define_columns(Double, "frame_rate"),
        _define_columns(String, "object"),
    )
    op.create_table(
        "workers",
        Column("id", String, primary_key=True),
        Column("queues", JSON, nullable=False),
        Column("seen_at", Double, nullable=False),
        Column("idle_since", Double),
    )
    _create_resource_table(
        "jobs",
        _define_columns(String, "kind"),
        _define_columns(String, "key", nullable=True, unique=True),
        _define_columns(String, "label"),
        _define_columns(JSON, "parameters"),
        _define_columns(String, "queue"),
        _define_columns(Boolean, "urgent"),
        _define_columns(JSON, "checkpoint"),
        _define_columns(Double, "wanted_at", "cost"),
        _define_columns(Boolean, "requested"),
        _define_columns(String, "state"),
        _define_columns(Double, "progress"),
        _define_columns(String, "stage", "error", nullable=True),
        [Column("result", String, ForeignKey("results.id"), index=True)],
        _define_columns(Integer, "attempt", "crashes"),
        _define_columns(Double, "not_before"),
        _define_columns(Double, "published_at", "lease_until", nullable=True),
        _define_columns(Double, "started_at", "finished_at", nullable=True),
    )
    op.create_index(op.f("ix_jobs_state"), "jobs", ["state", "published_at"])
    op.create_table(
        "needs",
        Column("job", String, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        Column("dependency", String, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    )
    op.create_index(op.f("ix_needs_dependency"), "needs", ["dependency"])


def _create_resource_table(name: str, *column_groups: list[Column[Any]]) -> None:
    columns = [column for group in column_groups for column in group]
    created_at = Column("created_at", Double, nullable=False, index=True)
    op.create_table(name, *columns, Column("id", String, primary_key=True), created_at)


def _define_columns(column_type: Any, *names: str, **options: Any) -> list[Column[Any]]:
    """Define one column for each of `names`, NOT NULL unless `options` has `nullable`."""
    return [Column(name, column_type, **{"nullable": False, **options}) for name in names]
