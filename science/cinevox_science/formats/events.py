"""BIDS events tables: the onset and duration of each stimulus presentation."""

import math
import re
from dataclasses import dataclass, field
from pathlib import PureWindowsPath

from cinevox_science.errors import InputError
from cinevox_science.formats.tables import parse_number, read_table

_SOUND_SUFFIX = re.compile(r"\.(aac|flac|m4a|mp3|wav)")
_NON_VIDEO_SUFFIX = re.compile(rf"\.(bmp|jpe?g|png|tiff?|txt)|{_SOUND_SUFFIX.pattern}")


class NoVideoEventsError(InputError):
    """The table is valid, but references no video."""


@dataclass(frozen=True)
class StimulusEventRow:
    """One presentation of `file`. All times are in seconds.

    `onset` is relative to the run, and `start` to the video. A `duration` of None extends to the
    end of the video. `has_start` is False if the row has no start and `start` defaults to 0.
    """

    file: str
    onset: float
    start: float
    duration: float | None
    has_start: bool = field(default=False, compare=False)


def read_events(
    text: str, *, accepts_sound: bool = False
) -> tuple[list[StimulusEventRow], list[str]]:
    """Return the rows that reference a video, and notes.

    `text` may contain U+FFFD for undecodable bytes, except in the columns that are used. With
    `accepts_sound`, sound files are the stimuli of a table that has no video. Beside videos they
    are usually cues, and are omitted.
    """
    if re.search("stim.file", text, re.IGNORECASE):
        # With a readable header, a NUL is a stray byte and does not indicate UTF-16.
        text = text.replace("\0", "\N{REPLACEMENT CHARACTER}")
    elif "onset" in text.lower():
        raise NoVideoEventsError("The events table has no `stim_file` column.")
    optional_columns = ("duration", "stim_start", "start")
    rows = read_table(text, ("onset", "stim_file"), "events table", optional_columns)
    video_rows = [(line_number, row) for line_number, row in rows if _is_video(row["stim_file"])]
    if accepts_sound and not video_rows:
        video_rows = [(number, row) for number, row in rows if _is_sound(row["stim_file"])]
    if not video_rows:
        raise NoVideoEventsError("No row of the events table references a video in `stim_file`.")
    notes = []
    if skipped_count := len(rows) - len(video_rows):
        notes.append(f"{skipped_count} events have no video, and are modeled as a gray screen.")
    start_column = "stim_start" if any(row.get("stim_start") for _, row in rows) else "start"
    events = [_parse_row(row, line_number, start_column) for line_number, row in video_rows]
    if start_column == "start" and any(event.start for event in events):
        _check_start_differs_from_onset(events)
        notes.append("The column `start` is read as `stim_start`, the offset into the video.")
    return list(dict.fromkeys(events)), notes


def _is_video(stim_file: str) -> bool:
    suffix = PureWindowsPath(stim_file).suffix.lower()
    return bool(stim_file) and not _NON_VIDEO_SUFFIX.fullmatch(suffix)


def _is_sound(stim_file: str) -> bool:
    return bool(_SOUND_SUFFIX.fullmatch(PureWindowsPath(stim_file).suffix.lower()))


def _parse_row(row: dict[str, str], line_number: int, start_column: str) -> StimulusEventRow:
    location, file = f"Line {line_number} of the events table", row["stim_file"]
    if "\N{REPLACEMENT CHARACTER}" in file:
        raise InputError(f"{location} is not UTF-8 in the stim_file {file!r:.200}. Save as UTF-8.")
    if not row["onset"]:
        raise InputError(f"{location} has no onset.")
    onset, start, duration = (
        _parse_seconds(row.get(column, ""), column, location)
        for column in ("onset", start_column, "duration")
    )
    return StimulusEventRow(file, onset, start, duration or None, bool(row.get(start_column)))


def _parse_seconds(cell: str, column: str, location: str) -> float:
    value = parse_number(cell or "0")
    if value is None or not math.isfinite(value) or (value < 0 and column != "onset"):
        raise InputError(f"{location} has the {column} {cell!r:.40}; expected seconds.")
    return value


def _check_start_differs_from_onset(events: list[StimulusEventRow]) -> None:
    """Reject a `start` column that may be relative to the run, as in presentation logs.

    For one video whose first onset is 0, run time and video time are equal.
    """
    has_one_file = len({event.file for event in events}) == 1
    has_same_origin = has_one_file and any(event.onset == 0 for event in events)
    if not has_same_origin and all(abs(event.start - event.onset) < 0.1 for event in events):
        raise InputError(
            f"The column `start` equals `onset` in every row (such as {events[-1].start:g}), so "
            "it may be a time in the run. If it is an offset into the video, rename it "
            "`stim_start`; otherwise remove it."
        )
