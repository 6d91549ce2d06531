"""Descriptions of a model's inputs that contain no file paths, responses or confounds."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import PureWindowsPath

from cinevox_science.sharing.records import RecordingRecord
from cinevox_science.timing.recordings import RecordingInfo


def strip_directories(name: str) -> str:
    return PureWindowsPath(name).name if is_path(name) else name


def is_path(name: str) -> bool:
    return "/" in name or "\\" in name


def hash_video_name(name: str) -> str:
    """Return the entry of `VideoRecord.digests` that replaces an alias that is a path."""
    return f"name {hashlib.sha256(name.encode()).hexdigest()}"


def describe_array_origin(baseline_digest: str) -> str:
    return f"arrays with baseline {baseline_digest[:8]}"


def describe_zero_baseline(unit_count: int) -> str:
    """Return the origin of uploaded features, whose baseline is `unit_count` float32 zeros."""
    return describe_array_origin(hashlib.sha256(bytes(4 * unit_count)).hexdigest())


def describe_recordings(
    recordings: Iterable[RecordingInfo], video_keys: Mapping[str, str]
) -> list[RecordingRecord]:
    """`video_keys` maps the videos of the recordings' events to their keys in the file."""
    names = {f.name for f in fields(RecordingRecord)} - {"subject", "space", "events"}
    return [
        RecordingRecord(
            subject=recording.subject,
            space=recording.space_description,
            events=tuple(replace(e, video=video_keys[e.video]) for e in recording.run.events),
            **{name: getattr(recording.run, name) for name in names},
        )
        for recording in recordings
    ]


def redact_notes(notes: Iterable[str], filenames: Iterable[str]) -> list[str]:
    """Replace the recording's file name at the start of each note that has one."""
    prefixes = sorted({f"{name}: " for name in filenames}, key=len, reverse=True)

    def redact_note(note: str) -> str:
        prefix = next(filter(note.startswith, prefixes), None)
        return f"A training recording: {note.removeprefix(prefix)}" if prefix else note

    return list(dict.fromkeys(map(redact_note, notes)))
