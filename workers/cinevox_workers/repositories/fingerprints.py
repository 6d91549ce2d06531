"""Fingerprints of stored videos."""

import io
import random
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
from sqlalchemy import select

from cinevox_science.arrays import Array
from cinevox_science.formats.fingerprint import compute_fingerprint
from cinevox_services.db.models import Video, VideoFingerprint
from cinevox_services.db.sql import select_strings
from cinevox_services.runtime.temporary_directories import create_temporary_directory
from cinevox_workers.context import TaskContext


class LazyFingerprints(Mapping[str, Array]):
    """The fingerprints of `video_ids`. The first access to a value loads them, and computes and
    stores the missing ones, so a job that compares no videos decodes none."""

    def __init__(self, context: TaskContext, video_ids: Iterable[str]) -> None:
        self._context, self._video_ids = context, sorted(set(video_ids))

    def __iter__(self) -> Iterator[str]:
        return iter(self._video_ids)

    def __len__(self) -> int:
        return len(self._video_ids)

    def __getitem__(self, video_id: str) -> Array:
        return self._fingerprints[video_id]

    @cached_property
    def _fingerprints(self) -> dict[str, Array]:
        contents = self._read_contents(self._video_ids)
        missing_ids = [id for id in self._video_ids if id not in contents]
        if missing_ids:
            self._context.start_stage("fingerprinting videos")
        # Concurrent jobs on the same videos divide the work if their orders differ.
        for id in random.sample(missing_ids, len(missing_ids)):
            contents |= self._read_contents([id]) or {id: self._create_content(id)}
        return {id: np.load(io.BytesIO(content)) for id, content in contents.items()}

    def _read_contents(self, video_ids: Iterable[str]) -> dict[str, bytes]:
        query = select(VideoFingerprint).where(
            VideoFingerprint.video_id.in_(select_strings(video_ids))
        )
        with self._context.backend.database.begin_read() as session:
            return {row.video_id: row.content for row in session.scalars(query)}

    def _create_content(self, video_id: str) -> bytes:
        video = self._context.get_resource(Video, video_id)
        with create_temporary_directory(self._context.backend.settings) as directory:
            path = self._context.backend.store.fetch_file(video.object_key, Path(directory))
            fingerprint = compute_fingerprint(path, video.duration)
        return store_fingerprint(self._context, video_id, fingerprint)


class ImportedFingerprints(LazyFingerprints):
    """Those of a model file's videos, which are in the objects `keys` by video id."""

    def __init__(self, context: TaskContext, keys: Mapping[str, str]) -> None:
        super().__init__(context, keys)
        self._keys = keys

    def _read_contents(self, video_ids: Iterable[str]) -> dict[str, bytes]:
        store = self._context.backend.store
        return {id: b"".join(store.stream_object(self._keys[id])) for id in video_ids}


def store_fingerprint(context: TaskContext, video_id: str, fingerprint: Array) -> bytes:
    """Return the stored content, in .npy format."""
    np.save(buffer := io.BytesIO(), fingerprint)
    with context.backend.database.begin_write() as session:
        session.merge(VideoFingerprint(video_id=video_id, content=buffer.getvalue()))
    return buffer.getvalue()
