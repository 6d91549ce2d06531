"""Resolving a run's events against the durations of their videos."""

from collections.abc import Mapping, Sequence

from cinevox_science.errors import InputError
from cinevox_science.formats.events import StimulusEventRow
from cinevox_science.timing.replays import DURATION_TOLERANCE, resolve_replays
from cinevox_science.timing.runs import Event, check_events


def resolve_event_rows(
    rows: Sequence[StimulusEventRow], videos: Mapping[str, tuple[str, float]]
) -> tuple[list[Event], list[str]]:
    """Return the events in order of onset, and notes.

    `videos` maps each row's `file` to the video's display name and its duration in seconds.
    """
    events: list[Event] = []
    notes: list[str] = []
    events_without_start: dict[str, list[Event]] = {}
    for row in sorted(rows, key=lambda row: row.onset):
        name, video_duration = videos[row.file]
        remaining = video_duration - row.start
        if remaining <= 0 or (row.duration or 0) > remaining + DURATION_TOLERANCE:
            raise InputError(
                f"The event at {row.onset:g} s shows {name} up to second "
                f"{row.start + (row.duration or 0):g}, but it lasts {video_duration:g} s."
            )
        event = Event(row.file, row.onset, row.start, min(row.duration or remaining, remaining))
        (events if row.has_start else events_without_start.setdefault(row.file, [])).append(event)
    for video, group in events_without_start.items():
        check_events(group)
        replays, replay_notes = resolve_replays(group, *videos[video], len(group) == len(rows))
        events += replays
        notes += replay_notes
    events.sort(key=lambda event: event.onset)
    check_events(events)
    return events, notes
