"""Clips that users declare to recur in stimuli whose frames are not available."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from cinevox_science.errors import InputError
from cinevox_science.timing.runs import (
    EVENT_LOG_TOLERANCE_SECONDS,
    Run,
    SharedClip,
    VideoCopy,
    VideoInterval,
    merge_intervals,
)

_KEYS = {"name", "onset", "duration"}


def resolve_shared_clips(
    entries: Iterable[Mapping[str, Any]], stimulus_name: str, duration: float
) -> tuple[SharedClip, ...]:
    """Validate the clips of a stimulus of `duration` seconds, and sort them by onset."""
    clips = []
    for entry in entries:
        if entry.keys() - {"start"} != _KEYS:
            raise InputError(
                f"A shared clip has {sorted(_KEYS)}, and optionally 'start'; got {dict(entry)}."
            )
        clip = SharedClip(**entry)
        is_inside = 0 <= clip.onset < clip.end <= duration + EVENT_LOG_TOLERANCE_SECONDS
        if not (is_inside and 0 <= clip.start < math.inf):
            raise InputError(
                f"The shared clip {clip.name!r} spans {clip.onset:g} to {clip.end:g} s with "
                f"start={clip.start:g}, but {stimulus_name} lasts from 0 to {duration:g} s."
            )
        clips.append(clip)
    clips.sort(key=lambda clip: clip.onset)
    for earlier, later in pairwise(clips):
        if later.onset < earlier.end - EVENT_LOG_TOLERANCE_SECONDS:
            raise InputError(
                f"The shared clip {later.name!r} of {stimulus_name} begins at {later.onset:g} s, "
                f"before {earlier.name!r} ends ({earlier.end:g} s)."
            )
    return tuple(clips)


def find_declared_copies(
    runs: Sequence[Run], references: Sequence[Run] | None = None
) -> list[VideoCopy]:
    """Like `find_copies`, from the runs' `shared_clips`."""
    clips: dict[str, dict[SharedClip, None]] = defaultdict(dict)
    for table in {
        id(r.shared_clips): r.shared_clips for r in (*runs, *(references or ()))
    }.values():
        for video, video_clips in table.items():
            clips[video] |= dict.fromkeys(video_clips)
    sources = defaultdict(list)
    for name, source, shift in _iter_shown_parts(runs if references is None else references, clips):
        sources[name].append((source, shift))
    copies = []
    for name, interval, shift in _iter_shown_parts(runs, clips):
        for source, source_shift in sources[name]:
            if references is None and (source.video, source_shift) >= (interval.video, shift):
                continue
            lag = source_shift - shift
            start = max(interval.start, source.start - lag)
            if start < (stop := min(interval.stop, source.stop - lag)):
                copy = VideoInterval(interval.video, start, stop)
                copies.append(VideoCopy(copy, source.video, lag, name))
    return copies


def _iter_shown_parts(
    runs: Sequence[Run], clips: Mapping[str, Iterable[SharedClip]]
) -> Iterator[tuple[str, VideoInterval, float]]:
    """Yield a clip's name, its interval that `runs` show, and video time minus clip time."""
    for shown in merge_intervals(interval for run in runs for interval in run.intervals):
        for clip in clips.get(shown.video, ()):
            if (start := max(shown.start, clip.onset)) < (stop := min(shown.stop, clip.end)):
                yield clip.name, VideoInterval(shown.video, start, stop), clip.onset - clip.start
