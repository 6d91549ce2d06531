"""Deletion of unreferenced objects."""

import time

from sqlalchemy import select

from cinevox_services.backend import Backend
from cinevox_services.db.models import Blob, Job
from cinevox_services.schemas.enums import JobState


def delete_orphaned_objects(backend: Backend, grace_seconds: float) -> None:
    """Delete objects older than `grace_seconds` that no resource or running attempt references."""
    cutoff_timestamp, objects = time.time() - grace_seconds, backend.store.list_objects()
    keys = {
        entry["path"] for entry in objects if entry["last_modified"].timestamp() < cutoff_timestamp
    }
    with backend.database.begin_read() as session:
        # In this order: a job that finishes between the two queries has committed its objects.
        is_running = (Job.state == JobState.RUNNING) & (Job.lease_until > 0)
        attempts = session.execute(select(Job.id, Job.attempt).where(is_running))
        active_prefixes = {f"jobs/{job_id}/{attempt_number}" for job_id, attempt_number in attempts}
        keys -= set(session.scalars(select(Blob.key)))
    # Objects outside these prefixes may belong to other applications, and are never deleted.
    keys = {key for key in keys if key.startswith(("jobs/", "uploads/"))}
    backend.store.delete_objects(
        key for key in keys if key.rpartition("/")[0] not in active_prefixes
    )
