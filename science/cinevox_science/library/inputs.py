"""Loading recordings and atlases from files."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats.atlas import read_atlas
from cinevox_science.formats.events import StimulusEventRow, read_events
from cinevox_science.formats.fingerprint import get_or_compute_fingerprint
from cinevox_science.formats.hashing import hash_file
from cinevox_science.formats.recording import ReadOptions
from cinevox_science.formats.sidecar import Sidecar, read_sidecar
from cinevox_science.geometry.regions import Atlas
from cinevox_science.timing.events import resolve_event_rows
from cinevox_science.timing.reading import read_run_file
from cinevox_science.timing.recordings import Recording
from cinevox_science.timing.shared_clips import resolve_shared_clips

type FilePath = str | PathLike[str]


def load_recording(
    file: FilePath | Array,
    subject: str,
    *,
    video: FilePath | None = None,
    onset: float = 0.0,
    events: FilePath | Sequence[Mapping[str, Any]] | None = None,
    durations: Mapping[str, float] | None = None,
    shared_clips: Mapping[str, Sequence[Mapping[str, Any]]] | None = None,
    tr: float | None = None,
    skip: int = 0,
    mask: FilePath | None = None,
    right: FilePath | None = None,
    sidecar: FilePath | None = None,
    variable: str | None = None,
    time_axis: int | None = None,
    confounds: FilePath | None = None,
    confound_columns: Sequence[str] | None = None,
) -> Recording:
    """Read one run into memory, with the formats, fields and checks of the server's upload.

    Args:
        file: A path, or an array (volume_count, voxel_count).
        video: The video that was shown from `onset`, in seconds after the first volume.
        events: In place of `video`: the path of a BIDS events table, or mappings with `video`, and
            optionally `onset`, `start` and `duration` in seconds.
        durations: Each video's duration in seconds, such as a `FeatureSet`'s. Without it, videos
            are paths, which are probed and then known by their file names.
        shared_clips: By video, the clips that recur in this or other videos: mappings with `name`,
            `onset`, `duration` and optionally `start`. Clips of equal name are kept on one side of
            every train-test split.
        tr: The repetition time in seconds, if the file or its `sidecar` lacks it.
        skip: The number of initial volumes to exclude.
        mask, right, sidecar, confounds: Paths of a volume mask, the right hemisphere, a BIDS JSON
            sidecar, and a table whose `confound_columns` are regressed out.
        variable, time_axis: The array's name in a container file, and its time axis, 0 or 1.
    """
    if (video is not None and events is not None) or (video is None and onset):
        raise InputError(
            f"Give `video` with `onset`, or `events`; got {video=}, {onset=}, {events=}."
        )
    if skip < 0 or not (tr is None or 0 < tr < math.inf):
        raise InputError(f"`skip` must be non-negative and `tr` positive; got {skip=}, {tr=}.")
    rows, notes = _parse_events([{"video": video, "onset": onset}] if video else events or [])
    videos = _resolve_videos([row.file for row in rows], durations)
    rows = [replace(row, file=videos[row.file][0]) for row in rows]
    resolved_events, event_notes = resolve_event_rows(rows, {v[0]: v for v in videos.values()})
    video_durations = dict(videos.values())
    known_durations = {**video_durations, **(durations or {})}
    if unknown_names := (shared_clips or {}).keys() - known_durations.keys():
        raise InputError(
            f"`shared_clips` names {min(unknown_names)!r}; expected {list(known_durations)[:10]}."
        )
    clips = {
        name: resolve_shared_clips(entries, name, video_durations[name])
        for name, entries in (shared_clips or {}).items()
        if name in video_durations
    }
    columns = [confound_columns] if isinstance(confound_columns, str) else confound_columns
    with TemporaryDirectory() as directory:
        if isinstance(file, str | PathLike):
            path = Path(file)
        else:
            np.save(path := Path(directory, "array.npy"), file, allow_pickle=False)
            time_axis = time_axis or 0
        options = ReadOptions(
            tr=tr,
            sidecar=read_sidecar(_read_text(sidecar)) if sidecar else Sidecar(),
            mask=Path(mask) if mask else None,
            right=Path(right) if right else None,
            variable=variable,
            time_axis=time_axis,
            filename=path.name,
            right_filename=Path(right).name if right else "",
        )
        table = (_read_text(confounds), columns) if confounds else None
        content = read_run_file(path, options, resolved_events, skip, table, np.array)
        source = f"{hash_file(path)} {content.variable}"
    # Comparisons pair runs by name, so the name covers all that determines the responses.
    run, description = content.run, content.space.to_description()
    digest = hashlib.sha256(repr((source, run.tr, skip, run.events, description)).encode())
    digest.update(b"" if run.confounds is None else run.confounds.tobytes())
    video_digests, fingerprints = {}, {}
    for reference, (name, duration) in ({} if durations else videos).items():
        video_digests[name] = video_digest = hash_file(Path(reference))
        fingerprint = get_or_compute_fingerprint(Path(reference), duration, video_digest)
        if fingerprint is not None:
            fingerprints[name] = fingerprint
    run_name = f"{path.name}#{digest.hexdigest()[:8]}"
    return Recording(
        replace(run, name=run_name, source=source, fingerprints=fingerprints, shared_clips=clips),
        subject,
        description,
        np.concatenate(content.chunks, content.axis),
        content.space,
        [f"{path.name}: {note}" for note in (*notes, *event_notes, *content.notes)],
        video_digests,
        video_durations,
    )


def load_atlas(
    file: FilePath, right: FilePath | None = None, names: FilePath | None = None
) -> Atlas:
    """Read an atlas. `right` is its right hemisphere, and `names` the path of a label table."""
    right_path, text = Path(right) if right else None, _read_text(names) if names else None
    return read_atlas(Path(file), right_path, text, Path(file).name, Path(right or "").name)


def _read_text(path: FilePath) -> str:
    return Path(path).read_text("utf-8-sig")


def _parse_events(
    events: FilePath | Sequence[Mapping[str, Any]],
) -> tuple[list[StimulusEventRow], list[str]]:
    if isinstance(events, str | PathLike):
        return read_events(Path(events).read_text("utf-8-sig", "replace"), accepts_sound=True)
    rows = []
    for event in events:
        onset, start, duration = (
            event.get("onset", 0.0),
            event.get("start", 0.0),
            event.get("duration"),
        )
        has_valid_keys = {"video"} <= event.keys() <= {"video", "onset", "start", "duration"}
        if not (
            has_valid_keys
            and math.isfinite(onset)
            and start >= 0
            and (duration is None or duration > 0)
        ):
            raise InputError(
                "An event has `video`, and optionally a finite `onset`, a non-negative `start` and "
                f"a positive `duration`; got {dict(event)}."
            )
        rows.append(StimulusEventRow(str(event["video"]), onset, start, duration, "start" in event))
    return rows, []


def _resolve_videos(
    references: Sequence[str], durations: Mapping[str, float] | None
) -> dict[str, tuple[str, float]]:
    """Map each reference to the video's name and its duration in seconds."""
    videos: dict[str, tuple[str, float]] = {}
    for reference in dict.fromkeys(references):
        name = reference if reference in (durations or ()) else PureWindowsPath(reference).name
        if name in dict(videos.values()):
            raise InputError(f"Several videos are named {name!r}; list their paths in `durations`.")
        if durations is None and Path(reference).is_file():
            from cinevox_science.formats.media import probe_timed_media

            videos[reference] = name, probe_timed_media(Path(reference)).duration
        elif durations and name in durations:
            videos[reference] = name, durations[name]
        else:
            raise InputError(
                f"The video {reference!r} is neither a file nor in `durations`, "
                f"{list(durations or ())[:10]}."
            )
    return videos
