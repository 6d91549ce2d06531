"""The identity of recordings, atlases and features, which store parsed content instead of the file.

A repeated upload is parsed again. It returns the stored resource with the same content, and repairs
its corrupted objects. If the parsers now produce other content, it creates a new resource.
"""

import json
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from sqlalchemy import Select, select

from cinevox_api.uploads.files import insert_resource, stage_objects
from cinevox_services.backend import Backend
from cinevox_services.db.models import Blob, ParsedUpload, Recording, generate_id
from cinevox_services.jobs.submission import compute_content_key
from cinevox_services.schemas.base import Json
from cinevox_services.storage.arrays import StagedObjects, encode_tile
from cinevox_services.storage.checksums import (
    CorruptedObjectError,
    ObjectRecord,
    compute_checksums,
    compute_zero_checksums,
)
from cinevox_services.storage.object_index import select_records

# Increment this when a change alters what is stored for a recording's files and fields. Clients
# then upload each recording once more, instead of reusing the stored resource.
RECORDING_READER_VERSION = 4

_CONTENT_COLUMNS = {
    "recordings": ("tr", "skip", "start_time", "volumes", "voxels", "events", "space"),
    "atlases": ("regions", "space"),
    "feature_uploads": ("layout",),
}
# In these arrays, zeros in place of the parsed values cannot come from an earlier parser.
_NONZERO_ARRAYS = ("responses", "positions", "features")


def select_by_request[ResourceT: ParsedUpload](
    table: type[ResourceT], request_key: str
) -> Select[ResourceT]:
    is_match = (table.key == request_key) | (table.request_key == request_key)
    return select(table).where(is_match).order_by(table.created_at)


def get_or_create_parsed_resource[ResourceT: ParsedUpload](
    backend: Backend,
    request_key: str,
    parse: Callable[[StagedObjects], ResourceT],
    video_ids: Sequence[str] = (),
) -> tuple[ResourceT, bool]:
    """Return the resource, and whether it is new. `parse` builds it without `id` and `key`."""
    with stage_objects(backend) as staged:
        parsed = parse(staged)
        query = select_by_request(type(parsed), request_key)
        is_equal: dict[str, bool] = {}
        # Objects are compared outside the write transaction, so repeat until all are compared.
        while True:
            with backend.database.begin_write() as session:
                candidates = session.scalars(query).all()
                for candidate in candidates:
                    if is_equal.get(candidate.id):
                        if isinstance(candidate, Recording):
                            candidate.reader_version = RECORDING_READER_VERSION
                        return candidate, False
                if all(resource.id in is_equal for resource in candidates):
                    _assign_identity(backend, parsed, request_key, is_first=not candidates)
                    insert_resource(session, parsed, staged, video_ids)
                    return parsed, True
            for resource in candidates:
                if resource.id not in is_equal:
                    is_equal[resource.id] = _compare_and_repair(backend, resource, parsed)


def _assign_identity(
    backend: Backend, resource: ParsedUpload, request_key: str, *, is_first: bool
) -> None:
    resource.key = request_key
    if not is_first:
        checksums = {
            name: [_get_staged_checksums(backend, key).hex() for key, *_ in manifest["tiles"]]
            for name, manifest in resource.arrays.items()
            if manifest
        }
        resource.key = compute_content_key(request_key, _describe_content(resource), checksums)
        resource.request_key = request_key
    resource.id = generate_id(type(resource).__name__.lower(), resource.key)


def _get_staged_checksums(backend: Backend, key: str) -> bytes:
    return backend.store.index.staged[key].checksums or b""


def _describe_content(resource: ParsedUpload) -> Json:
    columns = {name: getattr(resource, name) for name in _CONTENT_COLUMNS[resource.__tablename__]}
    shapes = {name: manifest["shape"] for name, manifest in resource.arrays.items() if manifest}
    # As after storage: tuples become lists.
    return dict(json.loads(json.dumps({**columns, "shapes": shapes})))


def _compare_and_repair(backend: Backend, stored: ParsedUpload, parsed: ParsedUpload) -> bool:
    """Return whether `stored` has `parsed`'s content. If so, rewrite its corrupted tiles."""
    if _describe_content(stored) != _describe_content(parsed):
        return False
    with backend.database.begin_read() as session:
        records = {row.key: row for row in select_records(session, Blob.owner == stored.id)}
    corrupted_keys, new_checksums = set(), {}
    for name, key, tile in _iter_expected_tiles(backend, stored, parsed):
        if tile is None or (record := records.get(key)) is None:
            return False
        expected = compute_checksums(tile)
        if record.checksums not in (None, expected):
            return False
        actual = _read_checksums(backend, record)
        if actual is None or (
            actual != expected
            and name in _NONZERO_ARRAYS
            and actual == compute_zero_checksums(record.size)
        ):
            corrupted_keys.add(key)
        elif actual != expected:
            return False
        if record.checksums is None:
            new_checksums[record] = expected
    if corrupted_keys:
        for _, key, tile in _iter_expected_tiles(backend, stored, parsed):
            if key in corrupted_keys and tile is not None:
                backend.store.put_object(key, tile)
    backend.store.index.add_checksums(new_checksums)
    return True


def _read_checksums(backend: Backend, record: ObjectRecord) -> bytes | None:
    """Return the checksums of the stored object, or None if it is known to be corrupted."""
    try:
        return backend.store.verify_object(record)
    except CorruptedObjectError:
        return None


def _iter_expected_tiles(
    backend: Backend, stored: ParsedUpload, parsed: ParsedUpload
) -> Iterator[tuple[str, str, memoryview | None]]:
    """Yield (array name, object key, content) for `parsed`'s values in `stored`'s tiling and dtype.

    The content is None if that dtype cannot represent the values.
    """
    for name, manifest in stored.arrays.items():
        if not manifest:
            continue
        stored_array = backend.open_array(manifest)
        parsed_array = backend.open_array(parsed.arrays[name])
        for key, (rows, columns) in stored_array.iter_tiles():
            values = parsed_array[:, columns] if manifest["axis"] else parsed_array.read_rows(rows)
            is_lossless = values.dtype == stored_array.dtype or np.array_equal(
                values.astype(stored_array.dtype), values, equal_nan=True
            )
            yield name, key, encode_tile(values, manifest["dtype"]) if is_lossless else None
