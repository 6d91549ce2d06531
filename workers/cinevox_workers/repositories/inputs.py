"""Spaces, atlases, recordings and videos."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cinevox_science.features.extractor import Media
from cinevox_science.geometry import regions
from cinevox_science.geometry.space import Space
from cinevox_science.timing.recordings import Recording, RecordingInfo
from cinevox_science.timing.runs import Run, parse_shared_clips
from cinevox_services.db import models
from cinevox_services.db.absent_recordings import load_absent_recordings
from cinevox_services.db.queries import get_all_or_raise, get_shared_clips
from cinevox_services.schemas.base import Json
from cinevox_services.schemas.options import Span
from cinevox_workers.context import TaskContext
from cinevox_workers.repositories.fingerprints import ImportedFingerprints, LazyFingerprints
from cinevox_workers.repositories.transcripts import load_words


def load_space(context: TaskContext, geometry: Json | None) -> Space:
    """A job loads equal spaces once."""
    assert geometry is not None
    for space, known_geometry in context.geometries.items():
        if all(known_geometry.get(key) == geometry.get(key) for key in ("parcels", "space")):
            return space
    space = Space.from_stored(geometry, lambda manifest: context.open_array(manifest).load())
    context.geometries[space] = geometry
    return space


def store_space(context: TaskContext, space: Space) -> Json:
    return context.geometries.get(space) or space.to_stored(context.store_array)


def load_atlas(context: TaskContext, id: str | None) -> regions.Atlas | None:
    if id is None:
        return None
    row = context.get_resource(models.Atlas, id)
    geometry = {"space": row.space, "positions": row.arrays["positions"]}
    space = Space.from_stored(geometry, lambda manifest: context.open_array(manifest).load())
    return regions.Atlas(space, context.open_array(row.arrays["labels"]).load(), row.regions)


def load_media(
    context: TaskContext, id: str, decoding_version: int, transcript_id: str | None = None
) -> Media:
    """With `transcript_id`, the result has words only, and the video's file is not fetched."""
    video = context.get_resource(models.Video, id)
    if transcript_id:
        words = load_words(context, transcript_id)
        return Media(Path(os.devnull), video.duration, decoding_version, words)
    return Media(context.fetch_file(video.object_key), video.duration, decoding_version)


def get_recording_rows(context: TaskContext, spans: Sequence[Span]) -> list[models.Recording]:
    with context.backend.database.begin_read() as session:
        return get_all_or_raise(session, models.Recording, [span.recording for span in spans])


def _load_runs(context: TaskContext, spans: Sequence[Span]) -> list[tuple[models.Recording, Run]]:
    rows = get_recording_rows(context, spans)
    with context.backend.database.begin_read() as session:
        clips = parse_shared_clips(get_shared_clips(session, rows))
        ids = {event["video"] for row in rows for event in row.events} - clips.keys()
        video_ids = [
            v.id for v in get_all_or_raise(session, models.Video, [*ids]) if v.kind != "image"
        ]
    tables = {"fingerprints": LazyFingerprints(context, video_ids), "shared_clips": clips}
    return [
        (row, Run.from_dict(row.get_run_fields(dict(span)) | tables))
        for row, span in zip(rows, spans, strict=True)
    ]


def load_recording_infos(context: TaskContext, spans: Sequence[Span]) -> list[RecordingInfo]:
    with context.backend.database.begin_read() as session:
        absent = load_absent_recordings(session, spans)
    if absent is None:
        return [RecordingInfo(run, r.subject, r.space) for r, run in _load_runs(context, spans)]
    keys = {id: video.fingerprint for id, video in absent.videos.items() if video.fingerprint}
    clips = parse_shared_clips({id: video.shared_clips for id, video in absent.videos.items()})
    tables = {"fingerprints": ImportedFingerprints(context, keys), "shared_clips": clips}
    return [
        RecordingInfo(Run.from_dict(r.run | tables), r.subject, r.space) for r in absent.recordings
    ]


def load_recordings(context: TaskContext, spans: Sequence[Span]) -> list[Recording]:
    recordings = []
    for row, run in _load_runs(context, spans):
        manifest = row.arrays.get("confounds")
        confounds = context.open_array(manifest).load() if manifest else None
        run = replace(run, confounds=confounds)
        responses, space = (
            context.open_array(row.arrays["responses"]),
            load_space(context, row.geometry),
        )
        notes = [f"{row.name}: {note}" for note in row.notes]
        recordings.append(Recording(run, row.subject, row.space, responses, space, notes))
    return recordings
