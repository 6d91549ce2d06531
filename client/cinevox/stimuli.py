"""Upload many stimulus files at once, and replace the paths in an experiment's fields by ids."""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cinevox.connection import Connection
from cinevox.errors import Refused, convert_read_errors
from cinevox.progress import create_progress_bar
from cinevox.uploading import upload_resource
from cinevox_science.errors import InputError
from cinevox_science.formats.media_files import group_by_subdirectory, list_media_files

type StimulusSource = str | os.PathLike[str]
type StimulusSources = StimulusSource | Iterable[StimulusSource]
"""Files, or directories that stand for the media files in them and in their subdirectories."""

# `/videos/batch` takes 200 files and 16 MB.
_MAX_BATCH_FILE_COUNT = 100
_MAX_BATCH_BYTES = 2**23
# For a larger file, it is faster to look up its hash than to send it again.
_MAX_BATCHED_FILE_BYTES = 2**22
_MAX_CONCURRENCY = 4

type _NamedPath = tuple[str, Path]


def upload_videos(
    connection: Connection, sources: StimulusSources, show_progress: bool
) -> list[str]:
    """Return the id of each file."""
    files = [file for source in _to_list(sources) for file in list_files(Path(source)).items()]
    return _upload_files(connection, files, show_progress)


def resolve_stimuli(connection: Connection, value: Any, show_progress: bool) -> list[str]:
    """Return the ids of the field `stimuli`, which may also have paths of files and directories."""
    entries = [_expand_source(source) for source in _to_list(value)]
    files = [file for entry in entries if not isinstance(entry, str) for file in entry]
    ids, resolved = iter(_upload_files(connection, files, show_progress)), []
    for entry in entries:
        resolved += [entry] if isinstance(entry, str) else [next(ids) for _ in entry]
    return resolved


def resolve_sets(connection: Connection, value: Any, show_progress: bool) -> Any:
    """Return the field `sets` with ids. It may be a directory with one subdirectory per set."""
    if isinstance(value, Mapping):
        return {label: resolve_stimuli(connection, value[label], show_progress) for label in value}
    if not isinstance(value, str | os.PathLike):
        return value
    files, groups = list_files(Path(value)), list_sets(Path(value))
    ids = dict(zip(files, _upload_files(connection, [*files.items()], show_progress), strict=True))
    return {label: [ids[name] for name in names] for label, names in groups.items()}


def list_files(path: Path) -> dict[str, Path]:
    """Return the file, or the media files of the directory, by name."""
    path = path.expanduser()
    with convert_read_errors(path):
        path.stat()
    try:
        return list_media_files(path) if path.is_dir() else {path.name: path}
    except InputError as error:
        raise Refused(str(error)) from error


def list_sets(directory: Path) -> dict[str, list[str]]:
    """Group the names of `list_files` by subdirectory."""
    try:
        return group_by_subdirectory(list(list_files(directory)))
    except InputError as error:
        raise Refused(str(error)) from error


def _to_list(sources: StimulusSources) -> list[StimulusSource]:
    return [sources] if isinstance(sources, str | os.PathLike) else list(sources)


def _expand_source(source: StimulusSource) -> str | list[_NamedPath]:
    """Return an id unchanged, and the files of a path."""
    if isinstance(source, str) and source.isidentifier() and not Path(source).exists():
        return source
    return list(list_files(Path(source)).items())


def _upload_files(
    connection: Connection, files: list[_NamedPath], show_progress: bool
) -> list[str]:
    def upload_batch(batch: list[_NamedPath]) -> list[str]:
        if (path := batch[0][1]).stat().st_size > _MAX_BATCHED_FILE_BYTES:
            try:
                return [upload_resource(connection, "/videos", {"file": path}, {}, {}, False)]
            except Refused as error:
                raise Refused(f"{batch[0][0]}: {error}", error.status) from error
        parts = []
        for name, path in batch:
            with convert_read_errors(path):
                parts.append(("files", (name, path.read_bytes())))
        response = connection.request("POST", "/videos/batch", files=parts)
        return [video["id"] for video in response.json()["items"]]

    ids: list[str] = []
    label = f"Uploading stimuli ({len(files):,})"
    with (
        ThreadPoolExecutor(_MAX_CONCURRENCY) as pool,
        create_progress_bar(label, show_progress and len(files) > 1) as report_progress,
    ):
        for batch_ids in pool.map(upload_batch, _iter_batches(files), buffersize=_MAX_CONCURRENCY):
            ids += batch_ids
            report_progress(len(ids) / len(files))
    return ids


def _iter_batches(files: list[_NamedPath]) -> Iterator[list[_NamedPath]]:
    """Group consecutive small files. A large file is a batch of its own."""
    batch, batch_bytes = list[_NamedPath](), 0
    for name, path in files:
        with convert_read_errors(path):
            byte_count = path.stat().st_size
        if byte_count > _MAX_BATCHED_FILE_BYTES:
            byte_count = _MAX_BATCH_BYTES + 1
        if batch and (
            len(batch) == _MAX_BATCH_FILE_COUNT or batch_bytes + byte_count > _MAX_BATCH_BYTES
        ):
            yield batch
            batch, batch_bytes = [], 0
        batch.append((name, path))
        batch_bytes += byte_count
    if batch:
        yield batch
