"""The directory in which a host's `features` jobs share decoded frames.

File names start with a video's id and a dot.
"""

from pathlib import Path

from sqlalchemy import select

from cinevox_services.backend import Backend
from cinevox_services.db.models import Job, Reference
from cinevox_services.db.sql import select_strings
from cinevox_services.schemas.enums import ACTIVE_STATES, JobKind
from cinevox_services.settings import Settings


def get_frame_directory(settings: Settings) -> Path:
    return settings.temporary_directory / "frames"


def delete_unused_frames(backend: Backend) -> None:
    """Delete the frames of videos that have no queued or running `features` job."""
    paths = {
        path: path.stem.partition(".")[0]
        for path in get_frame_directory(backend.settings).glob("*")
    }
    if not paths:
        return
    query = (
        select(Reference.input_id)
        .join(Job, Job.id == Reference.dependent_id)
        .where(Job.kind == JobKind.FEATURES, Job.state.in_(ACTIVE_STATES))
        .where(Reference.input_id.in_(select_strings(paths.values())))
    )
    with backend.database.begin_read() as session:
        used_ids = set(session.scalars(query))
    for path, video_id in paths.items():
        if video_id not in used_ids:
            path.unlink(missing_ok=True)
