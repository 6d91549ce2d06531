"""Events that name one video and give no start: repetitions of it, or successive parts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from cinevox_science.errors import InputError
from cinevox_science.timing.runs import EVENT_LOG_TOLERANCE_SECONDS, Event

# Logs round durations, and include the last frame's display time.
DURATION_TOLERANCE = 0.5
# Successive blocks can total more than the video, since the last one often includes a rest.
_MAX_SUCCESSIVE_FRACTION = 1.25


def resolve_replays(
    events: Sequence[Event], video_name: str, video_duration: float, is_only_video: bool
) -> tuple[list[Event], list[str]]:
    """Return `events` with their starts resolved, and notes.

    `events` are a run's events of one video that give no start, in order of onset.
    `is_only_video` is True if the run has no other events. Raises `InputError` if the events can
    be either repetitions or successive parts.
    """
    longest_duration = max(event.duration for event in events)
    total_duration = sum(event.duration for event in events)
    if len(events) == 1 or longest_duration >= video_duration - DURATION_TOLERANCE:
        return list(events), []
    if total_duration > _MAX_SUCCESSIVE_FRACTION * video_duration:
        note = (
            f"{len(events)} events replay {video_name} from second 0; its seconds "
            f"{longest_duration:g} to {video_duration:g} are not used. To show other parts, give "
            "`stim_start` (`start` in JSON)."
        )
        return list(events), [note] * (2 * longest_duration <= video_duration)
    span = events[-1].end - events[0].onset
    is_contiguous = all(
        abs(b.onset - a.end) <= EVENT_LOG_TOLERANCE_SECONDS for a, b in pairwise(events)
    )
    if is_only_video and is_contiguous and abs(span - video_duration) <= DURATION_TOLERANCE:
        note = (
            f"{len(events)} consecutive events together last as long as {video_name}, and are "
            "read as one continuous presentation. For repetitions, set `stim_start` (`start` in "
            "JSON) to 0."
        )
        return [replace(events[0], duration=min(span, video_duration))], [note]
    raise InputError(
        f"{len(events)} events show {total_duration:g} s in total of {video_name}, which lasts "
        f"{video_duration:g} s, so they may be successive parts or repetitions of its beginning. "
        "Give each event's offset into the video as `stim_start` (`start` in JSON): 0 for a "
        "repetition. If the video played without a pause, use a single event."
    )
