"""Names for the ids by which the science package refers to stimuli."""

import re
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from cinevox_services.db.models import Video
from cinevox_services.db.sql import select_strings

_VIDEO_ID = re.compile(r"\b(?:video|stimulus)_[0-9a-f]{20}\b")


def insert_video_names(session: Session, notes: Sequence[str]) -> list[str]:
    """Put each video's name before its id, which commands take."""
    query = select(Video).where(Video.id.in_(select_strings(_VIDEO_ID.findall(" ".join(notes)))))
    names = {video.id: f"“{video.display_name}” ({video.id})" for video in session.scalars(query)}
    return [_VIDEO_ID.sub(lambda match: names.get(match[0], match[0]), note) for note in notes]
