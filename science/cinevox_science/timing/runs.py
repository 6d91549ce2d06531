"""Runs and events. Run time starts at the first volume; volume i is acquired at i × TR seconds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError

RESPONSE_TAIL_SECONDS = 16.0
MIN_VOLUME_COUNT = 10
ROUNDING_TOLERANCE = 1e-6
# In seconds. Presentation logs are accurate to one or two screen refreshes.
EVENT_LOG_TOLERANCE_SECONDS = 0.1


@dataclass(frozen=True)
class Event:
    """`duration` seconds of `video`, from video time `start`, presented at run time `onset`."""

    video: str
    onset: float
    start: float
    duration: float

    @property
    def end(self) -> float:
        return self.onset + self.duration


@dataclass(frozen=True, order=True)
class VideoInterval:
    """The interval of a video from `start` to `stop` seconds."""

    video: str
    start: float
    stop: float


@dataclass(frozen=True)
class VideoCopy:
    """`interval` shows the frames of the video `source`, where they are `lag` seconds later.
    `clip_name` is that of the `SharedClip`, if the copy was declared."""

    interval: VideoInterval
    source: str
    lag: float
    clip_name: str = ""


@dataclass(frozen=True)
class SharedClip:
    """A stimulus shows `duration` seconds of the clip `name`, from clip time `start`, at its own
    time `onset`. Equal names denote equal frames."""

    name: str
    onset: float
    duration: float
    start: float = 0.0

    @property
    def end(self) -> float:
        return self.onset + self.duration


def parse_shared_clips(
    clips: Mapping[str, Iterable[Mapping[str, Any]]],
) -> dict[str, list[SharedClip]]:
    return {video: [SharedClip(**fields) for fields in clips[video]] for video in clips}


@dataclass(frozen=True)
class Run:
    """One run, or its span from `start` to `stop` seconds. Events are in order of onset.

    `tr` is in seconds, and the first `skip` volumes are excluded. `confounds` (volume_count,
    confound_count) are regressed out wherever the run is used. `source` identifies the responses
    by content, so that one file under two names is recognized. `fingerprints` has the output of
    `compute_fingerprint` by video, where the frames are available, and `shared_clips` the
    declared ones where they are not. Volumes within the `excluded_spans`,
    which are (start, stop) in seconds, are not analyzed.
    """

    name: str
    tr: float
    volume_count: int
    events: tuple[Event, ...]
    skip: int = 0
    start: float = 0.0
    stop: float | None = None
    confounds: Array | None = field(default=None, compare=False)
    source: str = field(default="", compare=False)
    fingerprints: Mapping[str, Array] = field(default_factory=dict, compare=False, repr=False)
    excluded_spans: tuple[tuple[float, float], ...] = ()
    shared_clips: Mapping[str, Sequence[SharedClip]] = field(
        default_factory=dict, compare=False, repr=False
    )

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Run":
        return cls(**{**fields, "events": tuple(Event(**event) for event in fields["events"])})

    @property
    def volume_indices(self) -> range:
        """The volumes inside the span, except skipped ones and those after the response tail."""
        tail_end = self.events[-1].end + RESPONSE_TAIL_SECONDS if self.events else math.inf
        times = self.start, min(tail_end, self._stop_time)
        start_index, stop_index = (math.ceil(time / self.tr - ROUNDING_TOLERANCE) for time in times)
        return range(max(self.skip, start_index), stop_index)

    def is_excluded(self, volume_positions: Array) -> Array:
        """Return the mask of the `volume_positions` that lie within `excluded_spans`."""
        starts, stops = np.reshape(self.excluded_spans, (-1, 2)).T
        times = volume_positions[:, None] * self.tr
        return np.asarray(((times >= starts) & (times < stops)).any(1))

    @property
    def _stop_time(self) -> float:
        return min(self.volume_count * self.tr, math.inf if self.stop is None else self.stop)

    @property
    def intervals(self) -> list[VideoInterval]:
        """The video intervals that were presented during the span."""
        return [interval for _, interval in self.presentations]

    @property
    def presentations(self) -> list[tuple[float, VideoInterval]]:
        """Each of `intervals`, preceded by the run time at which it begins."""
        return [
            (
                event.onset + begin,
                VideoInterval(event.video, event.start + begin, event.start + end),
            )
            for event in self.events
            if (begin := max(0.0, self.start - event.onset))
            < (end := min(event.duration, self._stop_time - event.onset))
        ]


def matches_event_duration(events: Sequence[Event], volume_count: int, tr: float) -> bool:
    """Return whether a run, with `tr` in seconds, is about as long as its events. The tolerance is
    asymmetric, because scans often continue after the stimulus and seldom stop early."""
    end = events[-1].end
    return end - max(10.0, 0.05 * end) <= volume_count * tr <= end + max(30.0, 0.25 * end)


def check_events(events: Sequence[Event]) -> None:
    """Reject overlapping events."""
    for earlier, later in pairwise(events):
        if later.onset < earlier.end - EVENT_LOG_TOLERANCE_SECONDS:
            raise InputError(
                f"The event at {later.onset:g} s begins before the one at {earlier.onset:g} s "
                f"ends ({earlier.end:g} s). Set the `duration` of the earlier event."
            )


def check_run(run: Run) -> list[str]:
    """Reject a run that does not match its events. Return notes on the data that are excluded."""
    if run.skip >= run.volume_count:
        raise InputError(f"`skip` is {run.skip}, but the run has only {run.volume_count} volumes.")
    if not run.events:
        return []
    duration, end = run.volume_count * run.tr, run.events[-1].end
    if not matches_event_duration(run.events, run.volume_count, run.tr):
        raise InputError(
            f"The run lasts {duration:g} s ({run.volume_count} volumes at a TR of {run.tr:g} s), "
            f"but its video ends at {end:g} s. Check `tr`, `onset` and the video; if only part of "
            "the video was shown, send `events`."
        )
    if unused_count := run.volume_count - run.volume_indices.stop:
        return [
            f"The last {unused_count} volumes are more than {RESPONSE_TAIL_SECONDS:g} s after the "
            "video's end and are not used."
        ]
    if end - duration > run.tr:
        return [f"The run ends {end - duration:.1f} s before its video does."]
    return []


def check_span(run: Run, requires_video: bool = True) -> None:
    """Reject a run or span that has too few volumes, or no stimulus, to fit or test a model."""
    if requires_video and not run.events:
        raise InputError(f"Recording {run.name} has no video. Upload it with `video` or `events`.")
    duration, usable_count = run.volume_count * run.tr, len(run.volume_indices)
    if run.stop is not None and run.stop > duration + run.tr:
        raise InputError(f"The span stops at {run.stop:g} s, but {run.name} lasts {duration:g} s.")
    if usable_count < MIN_VOLUME_COUNT or (run.events and not run.intervals):
        raise InputError(
            f"Recording {run.name} has {usable_count} usable volumes after {run.start:g} s; at "
            f"least {MIN_VOLUME_COUNT} are required, in a span that overlaps an event."
        )


def merge_intervals(intervals: Iterable[VideoInterval]) -> list[VideoInterval]:
    """Return the union of `intervals` as sorted, disjoint intervals."""
    merged: list[VideoInterval] = []
    for interval in sorted(intervals):
        if merged and merged[-1].video == interval.video and interval.start <= merged[-1].stop:
            merged[-1] = replace(merged[-1], stop=max(merged[-1].stop, interval.stop))
        else:
            merged.append(interval)
    return merged
