"""Parses a recording's stimulus events, and validates them against the stored videos."""

from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Annotated

from pydantic import Field, TypeAdapter
from sqlalchemy.orm import Session

from cinevox_api.uploads.text_fields import parse_json_field
from cinevox_api.uploads.video_lookup import find_video_id
from cinevox_science.formats.events import StimulusEventRow, read_events
from cinevox_science.timing.events import resolve_event_rows
from cinevox_science.timing.runs import Event
from cinevox_services.db.database import get_or_raise
from cinevox_services.db.models import Video
from cinevox_services.errors import RequestError
from cinevox_services.schemas.base import Id
from cinevox_services.schemas.uploads import EventFields

_MAX_EVENT_COUNT = 20_000
_EVENT_LIST = TypeAdapter(
    Annotated[list[EventFields[Id]], Field(min_length=1, max_length=_MAX_EVENT_COUNT)]
)


def resolve_events(
    session: Session, video: str | None, onset: float | None, events_text: str | None
) -> tuple[list[Event], list[str]]:
    """Return the events sorted by onset, and notes.

    `onset` is in seconds. `events_text` is a JSON list or a BIDS table.
    """
    if onset is not None and video is None:
        raise RequestError(
            f"`onset` ({onset:g}) requires `video`. With `events`, set it per event."
        )
    if video is not None and events_text is not None:
        raise RequestError("Send either `video` or `events`, not both.")
    notes: list[str] = []
    if events_text is None:
        rows = [StimulusEventRow(video, onset or 0.0, 0.0, None)] if video else []
    elif events_text.lstrip().startswith(("[", "{")):
        rows = list(map(_convert_to_row, parse_json_field(_EVENT_LIST, events_text, "events")))
    else:
        rows, notes = _parse_table(session, events_text)
    stored_videos = [get_or_raise(session, Video, id) for id in dict.fromkeys(r.file for r in rows)]
    for stored in stored_videos:
        stored.require_duration("A recording's event")
    videos = {stored.id: (stored.name, stored.duration) for stored in stored_videos}
    events, replay_notes = resolve_event_rows(rows, videos)
    return events, notes + replay_notes


def _convert_to_row(fields: EventFields[Id]) -> StimulusEventRow:
    has_start = "start" in fields.model_fields_set
    return StimulusEventRow(fields.video, fields.onset, fields.start, fields.duration, has_start)


def _parse_table(session: Session, text: str) -> tuple[list[StimulusEventRow], list[str]]:
    """Return the rows, with video ids in place of file names, and notes."""
    rows, notes = read_events(text, accepts_sound=True)
    if len(rows) > _MAX_EVENT_COUNT:
        raise RequestError(f"`events` has {len(rows):,} rows; the limit is {_MAX_EVENT_COUNT:,}.")
    stim_files = dict.fromkeys(row.file for row in rows)
    video_ids = {stim_file: find_video_id(session, stim_file) for stim_file in stim_files}
    _check_distinct_paths(video_ids)
    return [replace(row, file=video_ids[row.file]) for row in rows], notes


def _check_distinct_paths(video_ids: dict[str, str]) -> None:
    """Reject paths such as `a/clip.mp4` and `b/clip.mp4` if they resolve to the same video."""
    longest_paths: dict[tuple[str, str], PureWindowsPath] = {}
    for stim_file in sorted(video_ids, key=lambda name: -len(PureWindowsPath(name).parts)):
        path = PureWindowsPath(stim_file)
        longest_path = longest_paths.setdefault((video_ids[stim_file], path.name), path)
        if longest_path.parts[-len(path.parts) :] != path.parts:
            raise RequestError(
                f"The events table names both {longest_path.as_posix()} and {path.as_posix()}, "
                f"which match the same video, {video_ids[stim_file]}. Upload both files and put "
                "their ids in `stim_file`."
            )
