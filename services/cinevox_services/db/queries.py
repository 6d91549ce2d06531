"""Queries over many resources, with a constant number of statements."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from cinevox_services.db.database import build_not_found_error, is_valid_id
from cinevox_services.db.models import Recording, Resource, Video
from cinevox_services.db.sql import select_strings
from cinevox_services.schemas.base import Json


def get_all_or_raise[T: Resource](session: Session, table: type[T], ids: Sequence[str]) -> list[T]:
    """Return the rows in the order of `ids`, which may repeat."""
    query = select(table).where(table.id.in_(select_strings(filter(is_valid_id, set(ids)))))
    rows = {row.id: row for row in session.scalars(query)}
    if missing_ids := [id for id in ids if id not in rows]:
        raise build_not_found_error(table, missing_ids[0])
    return [rows[id] for id in ids]


def get_shared_clips(session: Session, recordings: Sequence[Recording]) -> dict[str, list[Json]]:
    """Return the declared clips of the stimuli that `recordings` present, by id.

    Stimuli that differ only in their clips are the same film, so each is also a clip as a whole.
    """
    ids = {event["video"] for recording in recordings for event in recording.events}
    query = select(Video).where(Video.id.in_(select_strings(ids)), ~Video.has_file)
    return {
        stimulus.id: [
            *(stimulus.shared_clips or ()),
            {
                "name": f"{stimulus.name} ({stimulus.duration:g} s)",
                "onset": 0.0,
                "duration": stimulus.duration,
            },
        ]
        for stimulus in session.scalars(query)
    }
